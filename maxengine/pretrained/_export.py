"""Writes a model or its adapter as a folder that transformers and PEFT load."""

import fnmatch
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.experimental import multihost_utils
from safetensors import safe_open
from safetensors.numpy import save_file

from maxengine.post_training import ScoreHead
from maxengine.pretrained._config import FAMILIES, read_json
from maxengine.pretrained._decoder import Decoder, Origin, base_checksum
from maxengine.pretrained._layers import Linear
from maxengine.pretrained._lora import PREFIX

_SHARD_BYTES = 4 * 2**30  # A file is written from memory, so a large model goes in several.
_TOKENIZER = (
    *(
        "tokenizer.json",
        "tokenizer.model",
        "tokenizer_config.json",
        "vocab.json",
        "merges.txt",
        "special_tokens_map.json",
        "added_tokens.json",
    ),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates"),
)
# What a loader may read. A new export replaces these, and keeps a user's other files.
_OF_A_MODEL = (
    *_TOKENIZER,
    *("config.json", "generation_config.json", "adapter_config.json", "adapter_model.safetensors"),
    *("model.safetensors", "model-[0-9][0-9][0-9][0-9][0-9].safetensors"),
    "model.safetensors.index.json",
)
_MARK = {"format": "pt", "writer": "maxengine"}


def export(
    model: Decoder, folder: str | os.PathLike[str], *, merge: bool = False, tokenizer: Any = None
) -> None:
    """Writes a PEFT adapter if the model has one, and otherwise the whole model.

    The tokenizer and its template go with it. The folder appears whole or not at all. With
    several processes, all must call this, and the first writes.

    Args:
      model: One from `load`.
      folder: A new or empty one, or an earlier export, which is replaced.
      merge: Whether to write the whole model with its adapters added in. That is in float32,
        since bfloat16 would round most of a small update away.
      tokenizer: One that you have changed, as by setting its template. By default the model's own.
    """
    if not isinstance(model, Decoder) or model.origin is None:
        raise TypeError(
            f"model is a {type(model).__name__} that load did not make. Pass one it did."
        )
    target, origin = Path(folder).expanduser().resolve(), model.origin
    _check_target(target, origin)
    if not isinstance(getattr(model, "score", None), ScoreHead | None):
        raise TypeError("model.score is not the head of a RewardEngine, so it cannot be exported.")
    is_adapter = model.trainable is nnx.LoRAParam and not merge
    if is_adapter and base_checksum(model) != origin.checksum:
        raise ValueError(
            f"The base has changed since it was loaded from {origin.name}, and an adapter would "
            "lose that. Pass merge=True."
        )
    writes = jax.process_index() == 0
    if writes:
        target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(
        prefix=".export-", dir=target.parent if writes else None
    ) as scratch:
        staging = Path(scratch, "new")
        staging.mkdir()
        with jax.set_mesh(None):
            (_write_adapter if is_adapter else _write_model)(model, origin, staging)
        if writes:
            if tokenizer is None:
                _copy(origin.tokenizer_folder, _TOKENIZER, staging)
            else:
                tokenizer.save_pretrained(staging)
            _swap(staging, target)
    multihost_utils.sync_global_devices("export")


def _check_target(target: Path, origin: Origin) -> None:
    if target == origin.folder.resolve():
        raise ValueError(f"{target} holds the model's own base. Export to another folder.")
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return
    for path in target.glob("*.safetensors"):
        with safe_open(path, "numpy") as file:
            if _MARK.items() <= (file.metadata() or {}).items():
                return
    raise FileExistsError(
        f"{target} holds something else than an earlier export, which would be replaced. Pass a "
        "new or empty folder."
    )


def _swap(staging: Path, target: Path) -> None:
    if target.exists():
        own = [path.name for path in target.iterdir() if not _matches(path.name, _OF_A_MODEL)]
        for name in own:
            copy = shutil.copytree if (target / name).is_dir() else shutil.copy2
            copy(target / name, staging / name)
        target.rename(staging.with_name("old"))
    try:
        staging.rename(target)
    except BaseException:
        if staging.with_name("old").exists():
            staging.with_name("old").rename(target)
        raise


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatch(name, pattern) for pattern in patterns)


def _copy(source: Path, patterns: tuple[str, ...], target: Path) -> None:
    for path in source.iterdir():
        if _matches(path.name, patterns):
            (shutil.copytree if path.is_dir() else shutil.copyfile)(path, target / path.name)


def _on_host(name: str, x: Array) -> Iterator[tuple[str, np.ndarray]]:
    """Yields a tensor, or each layer's of a stack. safetensors ignores strides, so none has any."""
    whole = x if x.is_fully_addressable else multihost_utils.process_allgather(x, tiled=True)
    array = np.ascontiguousarray(whole)
    if not np.isfinite(array).all():
        raise ValueError(f"{name.format('*')} holds NaN or Inf. Restore a checkpoint first.")
    if "{}" in name:
        yield from ((name.format(index), row) for index, row in enumerate(array))
    else:
        yield name, array


def _save(tensors: dict[str, np.ndarray], path: Path, **metadata: str) -> None:
    if jax.process_index() == 0:
        save_file(tensors, path, _MARK | metadata)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def _write_adapter(model: Decoder, origin: Origin, folder: Path) -> None:
    tensors: dict[str, np.ndarray] = {}
    targets = []
    for name, layer in model.linear_layers():
        if layer.lora_A is not None and layer.lora_B is not None:
            tensors.update(_on_host(f"{PREFIX}{name}.lora_A.weight", layer.lora_A[...]))
            tensors.update(_on_host(f"{PREFIX}{name}.lora_B.weight", layer.lora_B[...]))
            targets.append(name.rpartition(".")[2])
            rank, scale = layer.lora_A.shape[-2], layer.scale
    alpha = round(rank * scale, 9)
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": origin.name,
        "r": rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "target_modules": targets,
    }
    if hasattr(model, "score"):
        tensors.update(_on_host(f"{PREFIX}score.weight", model.score.weight[...]))
        settings |= {"task_type": "SEQ_CLS", "modules_to_save": ["score"]}
    _save(tensors, folder / "adapter_model.safetensors", base=origin.identity)
    _write_json(folder / "adapter_config.json", settings)


def _write_model(model: Decoder, origin: Origin, folder: Path) -> None:
    dtype = jnp.dtype(jnp.float32 if model.trainable is nnx.LoRAParam else model.embed_tokens.dtype)
    is_tied = model.lm_head.weight is model.embed_tokens and model.lm_head.lora_A is None
    places: dict[str, str] = {}
    shard: dict[str, np.ndarray] = {}
    for name, x in _whole_tensors(model, is_tied):
        if sum(each.nbytes for each in shard.values()) > _SHARD_BYTES:
            file = f"model-{len(set(places.values())) + 1:05}.safetensors"
            _save(shard, folder / file)
            places, shard = places | dict.fromkeys(shard, file), {}
        shard.update(_on_host(name, x if name == "score.weight" else x.astype(dtype)))
    file = (
        f"model-{len(set(places.values())) + 1:05}.safetensors" if places else "model.safetensors"
    )
    _save(shard, folder / file)
    if places:
        index = {"metadata": {}, "weight_map": places | dict.fromkeys(shard, file)}
        _write_json(folder / "model.safetensors.index.json", index)
    _write_json(folder / "config.json", _config_of(model, origin, dtype.name, is_tied))
    _copy(origin.folder, ("generation_config.json",), folder)


def _whole_tensors(model: Decoder, is_tied: bool) -> Iterator[tuple[str, Array]]:
    def merged(layer: Linear) -> Array:
        return layer.weight[...] if layer.lora_A is None else jax.jit(Linear.merged)(layer)

    yield "model.embed_tokens.weight", model.embed_tokens[...]
    for path, module in nnx.iter_modules(model.layers):
        name = ".".join(["model.layers.{}", *map(str, path)])
        if isinstance(module, Linear):
            yield f"{name}.weight", merged(module)
            if module.bias is not None:
                yield f"{name}.bias", module.bias[...]
        elif hasattr(module, "weight"):
            yield f"{name}.weight", module.weight[...]
    yield "model.norm.weight", model.norm.weight[...]
    if hasattr(model, "score"):
        yield "score.weight", model.score.weight[...]
    elif not is_tied:
        yield "lm_head.weight", merged(model.lm_head)


def _config_of(model: Decoder, origin: Origin, dtype: str, is_tied: bool) -> dict[str, Any]:
    config, family = read_json(origin.folder / "config.json"), FAMILIES[model.config.family]
    config |= {"dtype": dtype, "torch_dtype": dtype, "tie_word_embeddings": is_tied}
    if not hasattr(model, "score"):
        return config | {"architectures": [f"{family}ForCausalLM"]}
    text = "Text" if model.config.is_gemma else ""
    labels = {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
    return config | labels | {"architectures": [f"{family}{text}ForSequenceClassification"]}
