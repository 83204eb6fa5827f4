"""Loads a model with its tokenizer and its adapters."""

import dataclasses
import os
from pathlib import Path
from typing import Any, Literal, TypeAlias

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jax.typing import DTypeLike

from maxengine._host import out_of_memory
from maxengine._numerics.checks import flag
from maxengine._sharding.mesh import with_auto_axes
from maxengine._state.graph import under_transform
from maxengine.post_training import ScoreHead
from maxengine.pretrained.model import device, quantized
from maxengine.pretrained.model import remat as rematting
from maxengine.pretrained.model.adapter import EMBEDDING, HEAD, PREFIX, Adapter
from maxengine.pretrained.model.decoder import Decoder
from maxengine.pretrained.model.families import read_config
from maxengine.pretrained.model.files import SMALL_FILES, WEIGHT_FILES, check_dtype, find
from maxengine.pretrained.model.linear import TokenRows
from maxengine.pretrained.model.lora import LoRA, add_adapters, freeze_base
from maxengine.pretrained.model.origin import PROCESSOR_FILES, Origin, checksum_of
from maxengine.pretrained.model.plan import planned, planned_bytes
from maxengine.pretrained.model.vision.families import load_tower, processor_of
from maxengine.pretrained.model.vocabulary import (
    Vocabulary,
    end_tokens_of,
    new_tokens,
    read_tokenizer,
)
from maxengine.pretrained.model.weights import SCORE, Weights

Name: TypeAlias = str | os.PathLike[str]

_FOR_SMALLER_WEIGHTS = (
    'Pass dtype="bfloat16" to load, and then quantize="nf4".',
    "Split the weights over more devices, with mesh=.",
)


def load(
    name_or_folder: Name,
    *,
    images: bool = False,
    tokenizer: Any = None,
    revision: str | None = None,
    dtype: DTypeLike | None = None,
    quantize: Literal["nf4", "int8", "fp8"] | None = None,
    lora: LoRA | None = None,
    adapter: Name | None = None,
    mesh: Mesh | None = None,
    remat: bool | Literal["offload"] | None = None,
) -> Decoder:
    """Loads the language model of a Llama, SmolLM, SmolVLM, Mistral, Qwen, Gemma or gpt-oss.

    A setting or a tensor that is not implemented is refused by name. Under `nnx.eval_shape` none
    of the base's weights are read, so that `memory_report` can say what fits before a download.

    Args:
      name_or_folder: A name on huggingface.co, or a folder. An adapter's is loaded on its base.
      images: Whether to load the vision tower too, of a SmolVLM, a Qwen3.5 or a Gemma 4. It stays
        frozen. Batches then take `model.processor` in the place of the tokenizer.
      tokenizer: The model's own with your changes, such as new tokens or a chat template. New
        tokens get rows that are trained, under LoRA too. By default the folder's.
      revision: A branch, a tag or a commit of that name.
      dtype: Of the stored weights and of the computation. By default the file's.
      quantize: Stores the layers' matrices in 4 or 8 bits. Only adapters can be trained on them.
        "fp8" also multiplies in 8 bits. An adapter that was trained so is loaded so, and so is a
        folder of bitsandbytes' NF4. One in FP8 or MXFP4 is unpacked first.
      lora: New adapters to add. An engine then trains them alone.
      adapter: The name or the folder of a PEFT adapter to load instead.
      mesh: By default that of `jax.set_mesh`, if any. An axis named "model" splits the heads and
        the MLP, and the others split each weight as FSDP does.
      remat: Whether the backward pass computes each layer again, to save memory. "offload" also
        keeps the layers' inputs in the host's memory. By default the fastest plan that fits.
    """
    if not isinstance(lora, LoRA | None):
        raise TypeError(f"lora={lora!r} is not a LoRA. Pass one such as LoRA(rank=8).")
    check_dtype(dtype)
    if revision is not None and _is_folder(name_or_folder):
        raise ValueError(f"{name_or_folder} is a folder, which has no revisions. Leave that out.")
    if quantize is not None and quantize not in quantized.KINDS:
        raise ValueError(f"quantize={quantize!r} is not implemented. Pass 'nf4', 'int8' or 'fp8'.")
    rematting.check(remat)
    mesh = _mesh_to_load_on(mesh)
    source, revision, saved = _base_and_adapter(name_or_folder, revision, adapter)
    if saved is not None and lora is not None:
        raise ValueError(
            f"{saved.folder} is an adapter, so lora= would add a second. Leave that out to train "
            "this one further, or export it with merge=True and load the result."
        )
    if saved is not None:
        quantize = saved.quantize_for(quantize)
    # The small files come first, so that no weights are downloaded in vain.
    folder = find(source, SMALL_FILES, revision)
    config, own = read_config(folder), read_tokenizer(folder)
    config = dataclasses.replace(config, end_tokens=end_tokens_of(folder, config.end_tokens, own))
    if tokenizer is None and saved is not None:
        tokenizer = read_tokenizer(saved.folder)
    new = [] if tokenizer is None else new_tokens(tokenizer, own, config.vocab_size)
    size = max(config.vocab_size, max(new, default=0) + 1, saved.vocabulary_size if saved else 0)
    vocabulary = Vocabulary(tokenizer or own, size, config.end_tokens)
    folders = [folder, saved.folder] if saved else [folder]
    if flag("images", images):
        vocabulary.processor = processor_of(folders, config, vocabulary, dtype or config.dtype)
    if under_transform():
        config = dataclasses.replace(config, vocab_size=size)
        model = planned(config, dtype or config.dtype, quantize, lora or saved, mesh)
        model.remat, model.vocabulary = remat, vocabulary
        return model

    folder = find(source, SMALL_FILES + WEIGHT_FILES, revision)
    name, commit = (str(folder), None) if _is_folder(source) else (os.fspath(source), folder.name)
    weights = Weights(folder, config, dtype, quantize, mesh)
    identity = weights.identity() if lora or saved else {}
    if saved is not None:
        saved.check_base(name, identity)
    need = _need_of(planned_bytes(weights.config, weights.dtype, quantize), mesh)
    with out_of_memory.explained(need), jax.set_mesh(None):
        need.check_host()
        model = Decoder(
            dataclasses.replace(weights.config, vocab_size=size), weights.read, remat=remat
        )
        model.vocabulary = vocabulary
        if saved is not None:
            saved.attach_to(model, weights.replicated)
        _add_score_head(model, weights, saved)
        loaded_as = checksum_of(model, nnx.Param)  # What is added next may vary with the device.
        if lora is not None:
            add_adapters(model, lora, weights.replicated)
        if lora or saved:
            _add_token_rows(model, weights, saved, [*new, *range(config.vocab_size, size)])
            freeze_base(model)
    if saved is not None:
        saved.files.refuse_leftovers()
    model.mesh = mesh
    model.origin = Origin(name, commit, weights.files, identity, model, loaded_as, quantize)
    for path in (x for each in folders[1:] for x in each.glob(PROCESSOR_FILES)):
        model.origin.files[path.name] = path.read_bytes()
        model.origin.is_tuned_on_images = True
    if images:
        with out_of_memory.explained(need), jax.set_mesh(None):
            load_tower(vocabulary.processor, model.origin.unused, weights.dtype)
    if own and tokenizer and not own.get_vocab().items() <= tokenizer.get_vocab().items():
        model.origin.files.pop("tokenizer.model", None)  # Its ids are no longer the model's.
    return model


def _need_of(weights: int, mesh: Mesh | None) -> out_of_memory.Need:
    share, local = (weights, 1) if mesh is None else (weights // mesh.size, len(mesh.local_devices))
    is_cpu = device.is_cpu() if mesh is None else mesh.devices.flat[0].platform == "cpu"
    remedies = _FOR_SMALLER_WEIGHTS, _FOR_SMALLER_WEIGHTS[:1]
    return out_of_memory.Need("The model", share, share * local * is_cpu, *remedies)


def _is_folder(name: Name) -> bool:
    return Path(name).expanduser().is_dir()


def _base_and_adapter(
    source: Name, revision: str | None, adapter: Name | None
) -> tuple[Name, str | None, Adapter | None]:
    """Returns the base, its revision, and the adapter if there is one."""
    if adapter is not None:
        saved = Adapter(find(adapter, SMALL_FILES + WEIGHT_FILES))
        return source, revision or (saved.revision if source == saved.base else None), saved
    if not (find(source, SMALL_FILES, revision) / "adapter_config.json").exists():
        return source, revision, None
    folder = find(source, SMALL_FILES + WEIGHT_FILES, revision)
    if (folder / "config.json").exists():
        has_adapter = (folder / "adapter_model.safetensors").exists()
        return source, revision, Adapter(folder) if has_adapter else None
    saved = Adapter(folder)
    if not saved.base:
        raise ValueError(f"{source} names no base. Call load(base, adapter={str(source)!r}).")
    return saved.base, saved.revision, saved


def _add_token_rows(
    model: Decoder, weights: Weights, saved: Adapter | None, new: list[int]
) -> None:
    """Makes the rows of new and of untrained tokens trainable, and takes those of an adapter."""
    readers = {EMBEDDING: weights.rows_of("embedding"), HEAD: weights.rows_of("head")}
    replaced = {x: saved.changed_rows(x, read) if saved else {} for x, read in readers.items()}
    if saved is not None and len(saved.saved_tables) == 2:
        return
    untrained = model.vocabulary.rows_to_train(readers[HEAD])
    ids = sorted({*new, *untrained, *replaced[EMBEDDING], *replaced[HEAD]})
    model.vocabulary.untrained -= set(ids)
    if not ids:
        return

    def changes(table: str) -> jax.Array:
        base = weights.as_loaded(readers[table](ids))
        rows = [replaced[table].get(id_, row) for id_, row in zip(ids, base, strict=True)]
        return weights.replicated(np.array(rows, np.float32) - base)

    is_tied = model.lm_head.weight is model.embed_tokens
    model.token_rows = TokenRows(tuple(ids), changes(EMBEDDING), None if is_tied else changes(HEAD))


def _add_score_head(model: Decoder, weights: Weights, saved: Adapter | None) -> None:
    files, name = weights.files, SCORE
    if saved is not None and PREFIX + SCORE in saved.files:
        files, name = saved.files, PREFIX + SCORE
    if name in files:
        files.claim(name, (labels := files.shape(name)[0], model.config.hidden_size))
        model.score = ScoreHead(model.config.hidden_size, labels=labels)
        model.score.weight.set_value(weights.replicated(files.read(name)))


def _mesh_to_load_on(mesh: Mesh | None) -> Mesh | None:
    """On Explicit axes, every product in the model would have to say how to shard its result."""
    with jax.core.eval_context():  # get_mesh refuses to run under a transform.
        mesh = jax.sharding.get_mesh() if mesh is None else mesh
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh is a {type(mesh).__name__}. Make one with jax.make_mesh.")
    return None if mesh.empty else with_auto_axes(mesh)
