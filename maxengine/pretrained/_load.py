"""Loads a model strictly, a tensor at a time, straight to its devices."""

import dataclasses
import math
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from maxengine._sharding.mesh import with_auto_axes
from maxengine.post_training import ScoreHead
from maxengine.pretrained._config import Config, read_config
from maxengine.pretrained._decoder import Decoder, Origin, base_checksum
from maxengine.pretrained._files import SMALL_FILES, WEIGHT_FILES, TensorFiles, find
from maxengine.pretrained._lora import PREFIX, Adapter, LoRA, add_adapters

_EMBEDDING, _HEAD, _SCORE = "model.embed_tokens.weight", "lm_head.weight", "score.weight"


def load(
    name_or_folder: str | os.PathLike[str],
    *,
    dtype: DTypeLike | None = None,
    lora: LoRA | None = None,
    adapter: str | os.PathLike[str] | None = None,
    mesh: Mesh | None = None,
    remat: bool = False,
) -> Decoder:
    """Loads a Llama, SmolLM, Mistral, Qwen2, Qwen3 or Gemma 3 text model.

    What it cannot reproduce, it refuses by name.

    Args:
      name_or_folder: A name on huggingface.co, or a folder. An adapter's is loaded on its base.
      dtype: Of the stored weights and of the computation. By default the file's.
      lora: New adapters to add. An engine then trains them alone.
      adapter: The name or the folder of a PEFT adapter to load instead.
      mesh: By default that of `jax.set_mesh`, if any. An axis named "model" splits the heads and
        the MLP, and the others split each weight as FSDP does.
      remat: Whether the backward pass computes each layer again, to save memory.
    """
    if not isinstance(lora, LoRA | None):
        raise TypeError(f"lora={lora!r} is not a LoRA. Pass one such as LoRA(rank=8).")
    if dtype is not None and jnp.dtype(dtype) not in (jnp.float32, jnp.bfloat16, jnp.float16):
        raise ValueError(f"dtype={dtype!r} is not implemented. Pass bfloat16, float16 or float32.")
    source, saved = _base_and_adapter(name_or_folder, adapter)
    if saved is not None and lora is not None:
        raise ValueError(
            f"{saved.folder} is an adapter, so lora= would add a second. Leave that out to train "
            "this one further, or export it with merge=True and load the result."
        )
    config = read_config(find(source, SMALL_FILES))  # First, so that no weights come in vain.
    folder = find(source, SMALL_FILES + WEIGHT_FILES)
    name = str(folder) if Path(source).expanduser().is_dir() else os.fspath(source)
    files, mesh = TensorFiles(folder, "model"), _mesh_to_load_on(mesh)
    config, aliases = _with_its_head(config, files)
    _claim_all(config, files, aliases)
    identity = files.identity()
    if saved is not None:
        saved.check_base(name, identity)
    dtype = jnp.dtype(dtype or files.dtype(aliases.get(_EMBEDDING, _EMBEDDING)))

    def read(name: str, shape: tuple[int, ...]) -> Array:
        return _read(files, aliases.get(name, name), shape, config.layers, dtype, mesh)

    def whole(x: np.ndarray) -> Array:
        x = x.astype(np.float32)
        if mesh is None:
            return jnp.asarray(x)
        return jax.make_array_from_callback(x.shape, NamedSharding(mesh, jax.P()), x.__getitem__)

    with jax.set_mesh(None):
        model = Decoder(config, read, remat=remat)
        if lora is not None:
            add_adapters(model, lora, whole)
        holder, score = files, _SCORE
        if saved is not None:
            saved.attach_to(model, whole)
            if PREFIX + _SCORE in saved.files:
                holder, score = saved.files, PREFIX + _SCORE
        if score in holder:
            holder.claim(score, (1, config.hidden_size))
            model.score = ScoreHead(config.hidden_size)
            model.score.weight.set_value(whole(holder.read(score)))
    tokenizer = folder
    if saved is not None:
        saved.files.refuse_leftovers()
        if (saved.folder / "tokenizer_config.json").exists():
            tokenizer = saved.folder
    model.mesh, model.origin = mesh, Origin(name, folder, tokenizer, identity, base_checksum(model))
    return model


def _base_and_adapter(
    source: str | os.PathLike[str], adapter: str | os.PathLike[str] | None
) -> tuple[str | os.PathLike[str], Adapter | None]:
    folder = find(source, SMALL_FILES)
    if adapter is None and (folder / "adapter_config.json").exists():
        folder = find(source, SMALL_FILES + WEIGHT_FILES)
        has_model = (folder / "config.json").exists()
        if has_model and not (folder / "adapter_model.safetensors").exists():
            return source, None
        saved = Adapter(folder)
        if not (has_model or saved.base):
            raise ValueError(f"{source} names no base. Call load(base, adapter={str(source)!r}).")
        return source if has_model else saved.base, saved
    return source, None if adapter is None else Adapter(find(adapter, SMALL_FILES + WEIGHT_FILES))


def _with_its_head(config: Config, files: TensorFiles) -> tuple[Config, dict[str, str]]:
    """Ties the head as transformers does. Also returns which tensors stand for missing ones."""
    if not config.is_tied and _HEAD not in files and _SCORE in files:  # A reward model has none.
        return dataclasses.replace(config, is_tied=True), {}
    if not config.is_tied or _HEAD not in files:
        return config, {}
    if _EMBEDDING not in files:
        return config, {_EMBEDDING: _HEAD}
    if not files.are_equal(_EMBEDDING, _HEAD):
        return dataclasses.replace(config, is_tied=False), {}
    files.claim(_HEAD, files.shape(_EMBEDDING))
    return config, {}


def _claim_all(config: Config, files: TensorFiles, aliases: dict[str, str]) -> None:
    """Raises on a tensor that is missing, of another shape or left over, before any is read."""

    def claim(name: str, shape: tuple[int, ...]) -> Array:
        for index in range(config.layers if "{}" in name else 1):
            files.claim(aliases.get(name, name).format(index), shape)
        return np.zeros(())  # type: ignore[return-value]

    Decoder(config, claim)
    if _SCORE in files:
        files.claim(_SCORE, (1, config.hidden_size))
    files.refuse_leftovers()


def _mesh_to_load_on(mesh: Mesh | None) -> Mesh | None:
    """On Explicit axes, every product in the model would have to say how to shard its result."""
    mesh = jax.sharding.get_mesh() if mesh is None else mesh
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh is a {type(mesh).__name__}. Make one with jax.make_mesh.")
    return None if mesh.empty else with_auto_axes(mesh)


def _spec(name: str, shape: tuple[int, ...], mesh: Mesh) -> PartitionSpec:
    """Splits a matrix where its size allows. Vectors are whole."""
    if len(shape) == 1:
        return PartitionSpec(None)
    tensor = tuple(axis for axis in mesh.axis_names if axis == "model")
    others = tuple(axis for axis in mesh.axis_names if axis != "model")
    # These two take in what the layers before them have split.
    axes = (others, tensor) if "o_proj" in name or "down_proj" in name else (tensor, others)
    fits = [
        size % math.prod(mesh.shape[a] for a in x) == 0 for size, x in zip(shape, axes, strict=True)
    ]
    return PartitionSpec(*(x if x and fit else None for x, fit in zip(axes, fits, strict=True)))


def _read(
    files: TensorFiles,
    name: str,
    shape: tuple[int, ...],
    layers: int,
    dtype: np.dtype,
    mesh: Mesh | None,
) -> Array:
    """Each device's part is read by itself, so no host ever holds more than one."""
    is_stacked = "{}" in name

    def part(index: tuple[slice, ...]) -> np.ndarray:
        index = tuple(
            slice(*x.indices(n)[:2]) for x, n in zip(index[-len(shape) :], shape, strict=True)
        )
        if not is_stacked:
            return files.read(name, index).astype(dtype, copy=False)
        stack = np.empty((layers, *(x.stop - x.start for x in index)), dtype)
        for layer in range(layers):
            stack[layer] = files.read(name.format(layer), index)
        return stack

    if mesh is None:
        return jax.device_put(part((slice(None),) * len(shape))).block_until_ready()
    spec = _spec(name, shape, mesh)
    sharding = NamedSharding(mesh, PartitionSpec(None, *spec) if is_stacked else spec)
    whole = (layers, *shape) if is_stacked else shape
    return jax.make_array_from_callback(whole, sharding, part).block_until_ready()  # type: ignore[arg-type]
