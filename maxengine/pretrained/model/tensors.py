"""A model's weights on the host, one tensor at a time, under the names that transformers uses."""

import functools
import zlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.experimental import multihost_utils

from maxengine._numerics.rounding import hashed_bits, round_stochastically
from maxengine.post_training import ScoreHead
from maxengine.pretrained.model.adapter import EMBEDDING, HEAD
from maxengine.pretrained.model.decoder import Decoder, Named
from maxengine.pretrained.model.experts import ExpertMatrices
from maxengine.pretrained.model.files import pieces_of
from maxengine.pretrained.model.linear import Linear
from maxengine.pretrained.model.origin import Origin
from maxengine.pretrained.model.parts import names_in


def score_weight(model: Decoder) -> Array:
    """Returns the head of a classifier or a reward model, as [labels, width]."""
    return (
        model.score.weight[...] if isinstance(model.score, ScoreHead) else model.score.kernel[...].T
    )


def on_host(name: str, x: Array, layers: range | None = None) -> Iterator[tuple[str, np.ndarray]]:
    """Yields a tensor, or each layer's of a stack. safetensors ignores strides, so none has any."""
    full = x if x.is_fully_addressable else multihost_utils.process_allgather(x, tiled=True)
    array = np.ascontiguousarray(full)
    if not np.isfinite(array).all():
        raise ValueError(f"{name.format('*')} holds NaN or Inf. Restore a checkpoint first.")
    yield from zip(names_in(name, layers), [array] if layers is None else array, strict=True)


def tables_of(model: Decoder) -> Iterator[tuple[str, nnx.Param, nnx.Param | None]]:
    """Yields the embedding and any head for tokens, each with the changes to its rows."""
    rows = model.token_rows
    yield EMBEDDING, model.embed_tokens, None if rows is None else rows.embedding
    if not hasattr(model, "score"):
        yield HEAD, model.lm_head.weight, None if rows is None else rows.head


def with_rows(model: Decoder, table: Array, changes: nnx.Param | None) -> Array:
    if model.token_rows is None or changes is None:
        return table
    return table.astype(jnp.float32).at[np.array(model.token_rows.ids)].add(changes[...])


@jax.jit
def _merged_layer(stack: Linear, index: int | None) -> Array:
    return (stack if index is None else jax.tree.map(lambda x: x[index], stack)).merged()


@functools.partial(jax.jit, static_argnums=1)
def _rounded(x: Array, dtype: Any, seed: Array) -> Array:
    return round_stochastically(x, dtype, hashed_bits(x.shape, seed))


def _in_dtype(
    name: str, x: Array, dtype: Any, layers: range | None = None
) -> Iterator[tuple[str, np.ndarray]]:
    if jnp.promote_types(x.dtype, dtype) != dtype:
        if dtype == jnp.float16 and jnp.finfo(dtype).max < jnp.abs(x).max() < jnp.inf:
            raise ValueError(f"{name.format('*')} is too large for float16. Export in bfloat16.")
        x = _rounded(x, dtype, np.uint32(zlib.crc32(name.encode())))
    # Widened on the host, since Gemma 4's table for its layers may not fit on the device.
    return ((key, y.astype(dtype, copy=False)) for key, y in on_host(name, x, layers))


def all_tensors(model: Decoder, is_tied: bool, dtype: Any) -> Iterator[tuple[str, np.ndarray]]:
    for name, table, changes in tables_of(model):
        if name == EMBEDDING or not is_tied:
            is_adapted = name == HEAD and model.lm_head.lora_A is not None
            weight = _merged_layer(model.lm_head, None) if is_adapted else table[...]
            yield from _in_dtype(f"{name}.weight", with_rows(model, weight, changes), dtype)
    nodes = [*model.inner_nodes(), Named("model.norm.weight", None, model.norm.weight)]
    linear = [x for x in nodes if isinstance(x.node, Linear)]
    for each in linear:
        suffix = "" if isinstance(each.node, ExpertMatrices) else ".weight"
        for index, name in enumerate(each.names):  # All at once may not fit on the device.
            merged = _merged_layer(each.node, None if each.layers is None else index)
            merged = merged.mT if name.endswith(model.config.transposed) else merged
            yield from _in_dtype(name + suffix, merged, dtype)
    written = tuple(f"{x.name}.{part}" for x in linear for part in ("weight", "lora_"))
    for name, numbers, node in nodes:
        if isinstance(node, nnx.Variable) and not name.startswith(written):
            # Vectors cost nothing to keep exact, and what is stored in float32 needs it.
            is_exact = node.ndim - (numbers is not None) < 2 or node.dtype != model.dtype
            own = jnp.promote_types(node.dtype, dtype) if is_exact else dtype
            yield from _in_dtype(name, node[...], own, numbers)
    if hasattr(model, "score"):
        yield from on_host("score.weight", score_weight(model))


def as_in_the_base(
    origin: Origin, tensors: Iterator[tuple[str, np.ndarray]]
) -> Iterator[tuple[str, np.ndarray]]:
    """Names and splits the tensors as the base's folder does, and adds those that were not used."""
    stored = origin.stored_names
    for name, x in tensors:
        if name in stored or x.ndim != 3:
            yield stored.get(name, name), x
            continue
        for pieces, matrix in zip(pieces_of(name, len(x)), x, strict=True):
            yield from zip(
                map(stored.__getitem__, pieces), np.split(matrix, len(pieces)), strict=True
            )
    yield from origin.unused.items()
