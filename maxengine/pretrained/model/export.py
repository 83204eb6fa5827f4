"""Writes a model or its adapter as a folder that transformers and PEFT load."""

import copy
import fnmatch
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.experimental import multihost_utils
from jax.typing import DTypeLike
from safetensors.numpy import save_file

from maxengine._checkpoint.errors import in_every_process
from maxengine._sharding.processes import warn
from maxengine._state.graph import name_of
from maxengine.post_training import ScoreHead
from maxengine.pretrained.data.template import Template
from maxengine.pretrained.model.adapter import EMBEDDING, PREFIX, TOKEN_ROWS
from maxengine.pretrained.model.config import Config
from maxengine.pretrained.model.decoder import Decoder
from maxengine.pretrained.model.experts import ExpertMatrices
from maxengine.pretrained.model.files import check_dtype
from maxengine.pretrained.model.folder import MARK, check_can_replace, replacing
from maxengine.pretrained.model.origin import PROCESSOR_FILES, Origin, checksum_of_base, shapes_of
from maxengine.pretrained.model.peft_names import (
    has_adapter,
    in_peft,
    joined_experts,
    targets_of,
    with_peft_names,
)
from maxengine.pretrained.model.tensors import (
    all_tensors,
    as_in_the_base,
    on_host,
    score_weight,
    tables_of,
    with_rows,
)

_SHARD_BYTES = 4 * 2**30  # A file is written from memory, so a large model goes in several.
_IN_BITSANDBYTES = (
    "In transformers, load that base with BitsAndBytesConfig(load_in_4bit=True, "
    "bnb_4bit_quant_type='nf4'), or export with merge=True."
)


def export(
    model: Decoder,
    folder: str | os.PathLike[str],
    *,
    merge: bool = False,
    dtype: DTypeLike | None = None,
    tokenizer: Any = None,
) -> None:
    """Writes a PEFT adapter if the model has one, and otherwise the whole model.

    The tokenizer, its template and the stop tokens go with it. With several processes, all must
    call this, and the first writes.

    Args:
      model: One from `load`.
      folder: One with no model in it, or with an earlier export, which is replaced. Other files
        stay where they are.
      merge: Whether to write the whole model with its adapters added in. A quantised base is
        written unpacked, with the values that were trained on.
      dtype: That of a whole model: by default float32 for a merged one, and otherwise its own. Half
        precision is rounded stochastically, since the nearest number would lose most of a small
        update. The noise is fixed, so the same weights give the same numbers.
      tokenizer: One with the same ids to write in place of `model.tokenizer`.
    """
    if not isinstance(model, Decoder) or model.origin is None:
        raise TypeError(f"model is a {type(model).__name__}. Pass one that load made.")
    target, origin = Path(folder).expanduser().resolve(), model.origin
    if target == origin.folder.resolve():
        raise ValueError(f"{target} holds the model's own base. Export to another folder.")
    in_every_process(lambda: check_can_replace(target))
    _refuse_what_would_be_lost(model, origin)
    is_adapter = model.has_adapters and not merge
    check_dtype(dtype)
    if is_adapter and dtype is not None:
        raise ValueError(
            "dtype is that of a whole model, and an adapter is always written in float32. Pass "
            "merge=True too, or leave dtype out."
        )
    if is_adapter and checksum_of_base(model) != origin.checksum:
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
            usual = jnp.float32 if model.has_adapters else model.dtype
            _write_model(model, origin, staging, token_ids, jnp.dtype(dtype or usual))
        for name in fnmatch.filter(origin.files, PROCESSOR_FILES):
            if model.processor is not None:  # Images must be resized as they were in training.
                (staging / name).write_bytes(model.processor.in_file(name, origin.files[name]))
            # Otherwise one that is there stays, since the user may have edited it.
            elif origin.is_tuned_on_images or not (is_adapter or (target / name).exists()):
                (staging / name).write_bytes(origin.files[name])
        if not hasattr(model, "score"):
            settings = origin.settings("generation_config.json")
            settings.pop("_from_model_config", None)  # Or transformers may take the config's.
            _write_json(staging / "generation_config.json", settings | token_ids)
        if tokenizer is not None:
            tokenizer.save_pretrained(staging)
            if "tokenizer.model" in origin.files:  # llama.cpp converts a Gemma from this file.
                (staging / "tokenizer.model").write_bytes(origin.files["tokenizer.model"])
    multihost_utils.sync_global_devices("export")
    if is_adapter:
        _say_what_an_adapter_needs(model, origin, target)


def _refuse_what_would_be_lost(model: Decoder, origin: Origin) -> None:
    """Raises on an array that the model has gained or resized, and that no loader would read."""
    head = getattr(model, "score", None)
    known = {("lm_head", "weight")}  # It may have been untied.
    known |= {("score", "weight")} if isinstance(head, ScoreHead) else set()
    known |= {("score", "kernel")} if type(head) is nnx.Linear else set()
    shapes = shapes_of(model)
    lost = [
        path for path, x in shapes.items() if path not in known and origin.shapes.get(path) != x
    ]
    if head is not None and not any(path[0] == "score" for path in shapes):
        lost.append(("score",))
    if lost:
        raise ValueError(
            f"transformers has no place for model.{name_of(lost[0])}, so the export would lose it. "
            "The one head that it takes is model.score, as a ScoreHead or an nnx.Linear with "
            "use_bias=False. Save anything else with maxengine.save, and then remove it with del."
        )


def _say_what_an_adapter_needs(model: Decoder, origin: Origin, target: Path) -> None:
    if origin.has_changed:
        warn(
            f"The adapter in {target} needs the base that was in {origin.name}, which has been "
            "changed or removed since. Put it back, or export with merge=True."
        )
    tables = model.embed_tokens, model.lm_head.weight
    if model.token_rows is not None or any(isinstance(x, nnx.LoRAParam) for x in tables):
        warn(
            f"The adapter in {target} has trained rows of the embedding or the head. PEFT and load "
            "read it, but vLLM and llama.cpp refuse it. For those, export with merge=True."
        )
    if origin.quantize:
        is_portable = model.quantize == "nf4" and not model.has_experts
        remedy = (
            _IN_BITSANDBYTES if is_portable else "For any other program, export with merge=True."
        )
        warn(
            f"The adapter in {target} needs {origin.name} with quantize={model.quantize!r}, which "
            f"load applies by itself. {remedy}"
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
        tokenizer = _with_safe_padding(tokenizer, model.config)
        ids["pad_token_id"] = tokenizer.pad_token_id
    return tokenizer, ids


def _with_safe_padding(tokenizer: Any, config: Config) -> Any:
    """transformers reads a reward at the last token that is not padding, so none may end on it."""
    rows, in_base = config.vocab_size, config.given.get("pad_token_id")
    exchange = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "."}]
    ending = Template(tokenizer).render(exchange, {})
    special = [
        x.content for i, x in tokenizer.added_tokens_decoder.items() if x.special and i < rows
    ]
    # The base's own comes first, since that is the one that PEFT goes by.
    first = tokenizer.added_tokens_decoder.get(in_base)
    choices = filter(
        None,
        [first and first.content, tokenizer.pad_token, tokenizer.unk_token, *reversed(special)],
    )
    tokenizer = copy.deepcopy(tokenizer)
    usable = (x for x in choices if tokenizer.convert_tokens_to_ids(x) < rows)
    tokenizer.pad_token = next((x for x in usable if not ending.endswith(x)), None)
    return tokenizer


def _save(tensors: dict[str, np.ndarray], path: Path, **metadata: str) -> None:
    if jax.process_index() == 0:
        save_file(tensors, path, MARK | metadata)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def _write_adapter(model: Decoder, origin: Origin, folder: Path) -> None:
    tensors: dict[str, np.ndarray] = {}
    saved, indices = [], {}
    adapted = [x for x in with_peft_names(model, has_adapter) if has_adapter(x)]
    for name, numbers, layer in adapted:
        for matrix in "lora_A", "lora_B":
            array = getattr(layer, matrix)[...]
            for key, x in on_host(f"{PREFIX}{name}.{matrix}.weight", array, numbers):
                tensors[key] = joined_experts(matrix, x) if isinstance(layer, ExpertMatrices) else x
        rank, scale = layer.lora_A.shape[-2], layer.scale
    for name, table, changes in tables_of(model):
        if isinstance(table, nnx.LoRAParam):
            tensors.update(on_host(f"{PREFIX}{name}.weight", with_rows(model, table[...], changes)))
            saved.append(name.rpartition(".")[2])
        elif model.token_rows is not None and changes is not None:
            if model.lm_head.lora_A is not None:
                raise ValueError(
                    "PEFT cannot load both an adapter on lm_head and trained rows of tokens. Pass "
                    "merge=True."
                )
            if name == EMBEDDING or table is not model.embed_tokens:  # PEFT ties the others.
                rows = table[...][np.array(model.token_rows.ids)] + changes[...]
                tensors.update(on_host(f"{PREFIX}{name}.{TOKEN_ROWS}", rows))
                indices[name.rpartition(".")[2]] = list(model.token_rows.ids)
    if hasattr(model, "score"):
        tensors.update(on_host(f"{PREFIX}score.weight", score_weight(model)))
        saved.append("score")
    alpha = round(rank * scale, 9)
    settings = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if hasattr(model, "score") else "CAUSAL_LM",
        "base_model_name_or_path": origin.name,
        "revision": origin.revision,
        "r": rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "modules_to_save": saved,
        "trainable_token_indices": indices,
    }
    base = origin.identity | ({"quantize": origin.quantize} if origin.quantize else {})
    tensors = {PREFIX + in_peft(model, key.removeprefix(PREFIX)): x for key, x in tensors.items()}
    _save(tensors, folder / "adapter_model.safetensors", **base)
    settings = {key: x for key, x in settings.items() if x} | targets_of(model)
    _write_json(folder / "adapter_config.json", settings)


def _write_model(
    model: Decoder, origin: Origin, folder: Path, token_ids: dict[str, Any], dtype: np.dtype
) -> None:
    is_tied = model.lm_head.weight is model.embed_tokens and model.lm_head.lora_A is None
    places: dict[str, str] = {}
    shard: dict[str, np.ndarray] = {}

    def next_file() -> str:
        return f"model-{len(set(places.values())) + 1:05}.safetensors"

    tensors = all_tensors(model, is_tied, dtype)
    if model.config.is_multimodal or model.has_experts:
        tensors = as_in_the_base(origin, tensors)
    size = 0
    for name, x in tensors:
        if size > _SHARD_BYTES:
            _save(shard, folder / (file := next_file()))
            places, shard, size = places | dict.fromkeys(shard, file), {}, 0
        shard[name], size = x, size + x.nbytes
    _save(shard, folder / (file := next_file() if places else "model.safetensors"))
    if places:
        index = {"metadata": {}, "weight_map": places | dict.fromkeys(shard, file)}
        _write_json(folder / "model.safetensors.index.json", index)
    config = _config_of(model, origin, dtype.name, is_tied) | token_ids
    config.get("text_config", {}).update(token_ids)
    _write_json(folder / "config.json", config)


def _config_of(model: Decoder, origin: Origin, dtype: str, is_tied: bool) -> dict[str, Any]:
    config, written = model.config, origin.settings("config.json")
    text = written.setdefault("text_config", {}) if config.is_multimodal else written
    for each in written, text:
        each.pop("quantization_config", None)
        each |= {"dtype": dtype, "torch_dtype": dtype, "tie_word_embeddings": is_tied}
    text["vocab_size"] = config.vocab_size
    if rows := config.given.get("vocab_size_per_layer_input"):
        text["vocab_size_per_layer_input"] = max(rows, config.vocab_size)
    task = "ForConditionalGeneration" if config.is_multimodal else "ForCausalLM"
    if hasattr(model, "score"):
        task = "Text" * config.family.endswith("_text") + "ForSequenceClassification"
        if len(written.get("id2label") or ()) != (labels := len(score_weight(model))):
            written["id2label"] = {str(index): f"LABEL_{index}" for index in range(labels)}
            written["label2id"] = {f"LABEL_{index}": index for index in range(labels)}
    return written | {"architectures": [config.architecture + task]}
