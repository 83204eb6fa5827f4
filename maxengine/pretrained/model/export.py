"""Writes a model or its adapter as a folder that transformers and PEFT load."""

import copy
import json
import os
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
from safetensors.numpy import save_file

from maxengine._checkpoint.errors import in_every_process
from maxengine._sharding.processes import warn
from maxengine.post_training import ScoreHead
from maxengine.pretrained.data.template import Template
from maxengine.pretrained.model.adapter import EMBEDDING, HEAD, PREFIX, TOKEN_ROWS
from maxengine.pretrained.model.config import FAMILIES, read_json
from maxengine.pretrained.model.decoder import Decoder, Origin, base_checksum
from maxengine.pretrained.model.folder import MARK, check_can_replace, replacing
from maxengine.pretrained.model.layers import Linear

_SHARD_BYTES = 4 * 2**30  # A file is written from memory, so a large model goes in several.
_IN_OTHER_PROGRAMS = {
    "nf4": "In transformers, load that base with BitsAndBytesConfig(load_in_4bit=True, "
    "bnb_4bit_quant_type='nf4'), or export with merge=True.",
    "int8": "For any other program, export with merge=True.",
}


def export(
    model: Decoder, folder: str | os.PathLike[str], *, merge: bool = False, tokenizer: Any = None
) -> None:
    """Writes a PEFT adapter if the model has one, and otherwise the whole model.

    The tokenizer, its template and the stop tokens go with it. With several processes, all must
    call this, and the first writes.

    Args:
      model: One from `load`.
      folder: One with no model in it, or with an earlier export, which is replaced. Other files
        stay where they are.
      merge: Whether to write the whole model with its adapters added in. That is in float32,
        since bfloat16 would round most of a small update away. A quantised base is written
        unpacked, with the values that were trained on.
      tokenizer: One with the same ids to write in place of `model.tokenizer`.
    """
    if not isinstance(model, Decoder) or model.origin is None:
        raise TypeError(f"model is a {type(model).__name__}. Pass one that load made.")
    target, origin = Path(folder).expanduser().resolve(), model.origin
    if target == origin.folder.resolve():
        raise ValueError(f"{target} holds the model's own base. Export to another folder.")
    in_every_process(lambda: check_can_replace(target))
    if not isinstance(getattr(model, "score", None), ScoreHead | None):
        raise TypeError("model.score is not the head of a RewardEngine, so it cannot be exported.")
    is_adapter = model.trainable is nnx.LoRAParam and not merge
    if is_adapter and base_checksum(model) != origin.checksum:
        raise ValueError(
            f"The base has changed since it was loaded from {origin.name}, and an adapter would "
            "lose that. Pass merge=True."
        )
    tokenizer, token_ids = _tokenizer_and_ids(model, tokenizer)
    writing = replacing(target) if jax.process_index() == 0 else tempfile.TemporaryDirectory()
    with writing as path, jax.set_mesh(None):
        staging = Path(path)
        if is_adapter:
            _write_adapter(model, origin, staging)
        else:
            _write_model(model, origin, staging, token_ids)
        if not hasattr(model, "score"):
            given = origin.folder / "generation_config.json"
            settings = read_json(given) if given.exists() else {}
            settings.pop("_from_model_config", None)  # Or transformers may take the config's.
            _write_json(staging / given.name, settings | token_ids)
        if tokenizer is not None:
            tokenizer.save_pretrained(staging)
    multihost_utils.sync_global_devices("export")
    if is_adapter and model.quantize:
        warn(
            f"The adapter in {target} needs {origin.name} with quantize={model.quantize!r}, which "
            f"load applies by itself. {_IN_OTHER_PROGRAMS[model.quantize]}"
        )


def _tokenizer_and_ids(model: Decoder, given: Any) -> tuple[Any, dict[str, Any]]:
    """Returns the tokenizer to write, and the ids of its special tokens for the configs."""
    vocabulary = copy.copy(model.vocabulary)
    vocabulary.tokenizer = tokenizer = model.tokenizer if given is None else given
    ids: dict[str, Any] = {"eos_token_id": list(vocabulary.stops)} if vocabulary.stops else {}
    if tokenizer is None:
        return None, ids
    vocabulary.check_ids(tokenizer)
    if hasattr(model, "score"):
        tokenizer = _with_safe_padding(tokenizer, model.config.vocab_size)
        ids["pad_token_id"] = tokenizer.pad_token_id
    return tokenizer, ids


def _with_safe_padding(tokenizer: Any, rows: int) -> Any:
    """transformers reads a reward at the last token that is not padding, so none may end on it."""
    exchange = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "."}]
    ending = Template(tokenizer).render(exchange, {})
    special = [
        x.content for i, x in tokenizer.added_tokens_decoder.items() if x.special and i < rows
    ]
    choices = filter(None, [tokenizer.pad_token, tokenizer.unk_token, *reversed(special)])
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.pad_token = next((x for x in choices if not ending.endswith(x)), None)
    return tokenizer


def _on_host(name: str, x: Array) -> Iterator[tuple[str, np.ndarray]]:
    """Yields a tensor, or each layer's of a stack. safetensors ignores strides, so none has any."""
    full = x if x.is_fully_addressable else multihost_utils.process_allgather(x, tiled=True)
    array = np.ascontiguousarray(full)
    if not np.isfinite(array).all():
        raise ValueError(f"{name.format('*')} holds NaN or Inf. Restore a checkpoint first.")
    if "{}" in name:
        yield from ((name.format(index), row) for index, row in enumerate(array))
    else:
        yield name, array


def _save(tensors: dict[str, np.ndarray], path: Path, **metadata: str) -> None:
    if jax.process_index() == 0:
        save_file(tensors, path, MARK | metadata)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def _tables(model: Decoder) -> Iterator[tuple[str, nnx.Param, nnx.Param | None]]:
    """Yields the embedding and any head for tokens, each with the changes to its rows."""
    rows = model.token_rows
    yield EMBEDDING, model.embed_tokens, None if rows is None else rows.embedding
    if not hasattr(model, "score"):
        yield HEAD, model.lm_head.weight, None if rows is None else rows.head


def _with_rows(model: Decoder, table: Array, changes: nnx.Param | None) -> Array:
    if model.token_rows is None or changes is None:
        return table
    return table.astype(jnp.float32).at[np.array(model.token_rows.ids)].add(changes[...])


def _write_adapter(model: Decoder, origin: Origin, folder: Path) -> None:
    tensors: dict[str, np.ndarray] = {}
    targets, saved, indices = [], [], {}
    for name, layer in model.linear_layers():
        if layer.lora_A is not None and layer.lora_B is not None:
            tensors.update(_on_host(f"{PREFIX}{name}.lora_A.weight", layer.lora_A[...]))
            tensors.update(_on_host(f"{PREFIX}{name}.lora_B.weight", layer.lora_B[...]))
            targets.append(name.rpartition(".")[2])
            rank, scale = layer.lora_A.shape[-2], layer.scale
    for name, table, changes in _tables(model):
        if isinstance(table, nnx.LoRAParam):
            tensors.update(
                _on_host(f"{PREFIX}{name}.weight", _with_rows(model, table[...], changes))
            )
            saved.append(name.rpartition(".")[2])
        elif model.token_rows is not None and changes is not None:
            if HEAD in targets:
                raise ValueError(
                    "PEFT cannot load both an adapter on lm_head and trained rows of tokens. Pass "
                    "merge=True."
                )
            if name == EMBEDDING or table is not model.embed_tokens:  # PEFT ties the others.
                rows = table[...][np.array(model.token_rows.ids)] + changes[...]
                tensors.update(_on_host(f"{PREFIX}{name}.{TOKEN_ROWS}", rows))
                indices[name.rpartition(".")[2]] = list(model.token_rows.ids)
    if hasattr(model, "score"):
        tensors.update(_on_host(f"{PREFIX}score.weight", model.score.weight[...]))
        saved.append("score")
    alpha = round(rank * scale, 9)
    settings = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if hasattr(model, "score") else "CAUSAL_LM",
        "base_model_name_or_path": origin.name,
        "revision": origin.revision,
        "r": rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "target_modules": targets,
        "modules_to_save": saved,
        "trainable_token_indices": indices,
    }
    base = dict(origin.identity) | ({"quantize": model.quantize} if model.quantize else {})
    _save(tensors, folder / "adapter_model.safetensors", **base)
    _write_json(folder / "adapter_config.json", {key: x for key, x in settings.items() if x})


def _write_model(model: Decoder, origin: Origin, folder: Path, token_ids: dict[str, Any]) -> None:
    dtype = jnp.dtype(jnp.float32 if model.trainable is nnx.LoRAParam else model.dtype)
    is_tied = model.lm_head.weight is model.embed_tokens and model.lm_head.lora_A is None
    places: dict[str, str] = {}
    shard: dict[str, np.ndarray] = {}

    def next_file() -> str:
        return f"model-{len(set(places.values())) + 1:05}.safetensors"

    for name, x in _all_tensors(model, is_tied):
        if sum(each.nbytes for each in shard.values()) > _SHARD_BYTES:
            _save(shard, folder / (file := next_file()))
            places, shard = places | dict.fromkeys(shard, file), {}
        shard.update(_on_host(name, x if name == "score.weight" else x.astype(dtype)))
    _save(shard, folder / (file := next_file() if places else "model.safetensors"))
    if places:
        index = {"metadata": {}, "weight_map": places | dict.fromkeys(shard, file)}
        _write_json(folder / "model.safetensors.index.json", index)
    _write_json(folder / "config.json", _config_of(model, origin, dtype.name, is_tied) | token_ids)


@jax.jit
def _merged_layer(stack: Linear, index: int) -> Array:
    return jax.tree.map(lambda x: x[index], stack).merged()


def _all_tensors(model: Decoder, is_tied: bool) -> Iterator[tuple[str, Array]]:
    for name, table, changes in _tables(model):
        if name == EMBEDDING or not is_tied:
            is_adapted = name == HEAD and model.lm_head.lora_A is not None
            weight = jax.jit(Linear.merged)(model.lm_head) if is_adapted else table[...]
            yield f"{name}.weight", _with_rows(model, weight, changes)
    for path, module in nnx.iter_modules(model.layers):
        name = ".".join(["model.layers.{}", *map(str, path)])
        if isinstance(module, Linear):
            for index in range(model.config.layers):  # All at once may not fit on the device.
                yield f"{name.format(index)}.weight", _merged_layer(module, index)
            if module.bias is not None:
                yield f"{name}.bias", module.bias[...]
        elif hasattr(module, "weight"):
            yield f"{name}.weight", module.weight[...]
    yield "model.norm.weight", model.norm.weight[...]
    if hasattr(model, "score"):
        yield "score.weight", model.score.weight[...]


def _config_of(model: Decoder, origin: Origin, dtype: str, is_tied: bool) -> dict[str, Any]:
    config, family = read_json(origin.folder / "config.json"), FAMILIES[model.config.family]
    config |= {"dtype": dtype, "torch_dtype": dtype, "tie_word_embeddings": is_tied}
    config["vocab_size"] = model.config.vocab_size
    if not hasattr(model, "score"):
        return config | {"architectures": [f"{family}ForCausalLM"]}
    text = "Text" if model.config.is_gemma else ""
    labels = {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
    return config | labels | {"architectures": [f"{family}{text}ForSequenceClassification"]}
