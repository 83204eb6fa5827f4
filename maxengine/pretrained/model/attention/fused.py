"""Attention by cuDNN's fused kernel, on a GPU where that has been seen to work.

The kernel takes a mask, and reads keys up to a given number. So a long row goes to it a tile of
queries at a time, with the tiles of keys that it can see moved to the front.
"""

import functools
import logging
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxengine._sharding.axes import Axes, shards_along
from maxengine.pretrained.model import device
from maxengine.pretrained.model.attention import tiled
from maxengine.pretrained.model.attention.layout import Layout, needed_tiles, visible
from maxengine.pretrained.model.tiles import join, padded, split, tile_size

KERNEL = "cudnn"
_MULTIPLE = 64  # The kernel wants lengths that this divides.
_LARGEST_TILE, _LARGEST_MASK = 2048, 2**26  # In queries, and in entries for each row.
TOLERANCE = 0.03  # Of an array's norm. Rounding to bfloat16 gives about 0.005.


def is_usable(query: Array, key: Array) -> bool:
    """Returns whether the kernel can take these inputs, on the devices being compiled for."""
    if device.platform() != "gpu" or query.dtype.itemsize != 2:
        return False
    # On a mesh, the kernel refuses rows and heads that their axes do not divide.
    rows, length, kv_heads, features = key.shape
    axes = Axes.current()
    if rows % shards_along(axes.rows) or kv_heads % shards_along(axes.tensor):
        return False
    # Its backward pass holds the gradients of all keys and values for each head of the queries.
    # Where a long row leaves little room, the portable path is slower but fits.
    workspace = 4 * device.rows_per_device(rows) * length * query.shape[2] * features
    if length > _LARGEST_TILE and workspace > device.memory() // 64:
        return False
    return works_on(device.local_device(), query.dtype, query.shape[2], kv_heads, features)


def attend(
    query: Array,
    key: Array,
    value: Array,
    layout: Layout,
    window: Array,
    scale: float,
    largest_tile: int = _LARGEST_TILE,
) -> Array:
    """As the package's `attend`, in tiles of at most this many queries."""
    length, dtype = query.shape[1], query.dtype
    fits = max(_LARGEST_MASK // length // _MULTIPLE, 1) * _MULTIPLE
    size = tile_size(length + -length % _MULTIPLE, min(largest_tile, fits))
    query, key, value = padded((query, key, value), size)
    layout = layout.filled_to(size)
    options: dict[str, Any] = {"scale": scale, "implementation": KERNEL}
    kernel = functools.partial(jax.nn.dot_product_attention, **options)
    if query.shape[1] == size:
        mask = device.by_rows(visible(layout, layout, window)[:, None])
        return kernel(query, key, value, mask=mask, is_causal=True)[:, :length]

    # In float32, so that the gradients from all tiles of queries add up in that.
    all_keys = split((jnp.float32(key), jnp.float32(value), layout), size)

    def from_tile(tile: tuple[Array, Layout, Array]) -> Array:
        queries, own, needed = tile
        order, count = jnp.argsort(~needed, stable=True), size * needed.sum()
        *heads, keys = join(jax.tree.map(lambda x: x[order], all_keys))
        # The kernel need not write the gradients of the keys that it does not read.
        is_read = (layout.places < count)[..., None, None]
        heads = [jnp.where(is_read, x.astype(dtype), 0) for x in heads]
        # On a mesh, the kernel splits neither of these as it does the queries.
        mask = device.by_rows(visible(own, keys, window)[:, None])
        counts = device.by_rows(jnp.full(len(query), count, jnp.int32))
        return kernel(queries, *heads, mask=mask, key_value_seq_lengths=counts)

    tiles = *split((query, layout), size), needed_tiles(layout, window, size)
    return join(jax.lax.map(jax.checkpoint(from_tile), tiles))[:, :length]


@functools.cache
def works_on(card: jax.Device | None, dtype: Any, heads: int, kv_heads: int, features: int) -> bool:
    """Returns whether the kernel gives the portable path's results and gradients on this card.

    JAX cannot tell while it traces: on a T4 or a V100 the kernel fails only when it is compiled.
    """
    if card is None:
        return False
    with ThreadPoolExecutor(1) as pool:  # Another thread is outside the caller's trace and mesh.
        trial = pool.submit(largest_error, card, dtype, heads, kv_heads, features)
    fault = trial.exception()
    if fault is None and trial.result() < TOLERANCE:
        return True
    reason = fault or f"its results are off by {trial.result():.2g} of their size"
    logging.getLogger("maxengine").info("cuDNN's attention is not used on %s: %s", card, reason)
    return False


def largest_error(card: jax.Device, dtype: Any, heads: int, kv_heads: int, features: int) -> float:
    """Tries two rows of trees under a window, in one tile and in three."""
    rng, places = np.random.default_rng(0), np.arange(380)
    shapes = [(2, len(places), count, features) for count in (heads, kv_heads, kv_heads, heads)]
    arrays = jax.device_put([rng.normal(size=shape).astype(dtype) for shape in shapes], card)
    # Each tree has a trunk of 20 tokens and two branches.
    lengths = np.array([[70], [130]])
    spans = np.where(places % (2 * lengths) < 20, 2 * lengths, lengths)
    ends = np.minimum((places // spans + 1) * spans, len(places))

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def results(fn: Any, tile: int, *arrays: Array) -> list[Array]:
        layout = Layout(*jnp.broadcast_arrays(places, ends, places))
        rest = layout, 100, features**-0.5, tile
        result, pull_back = jax.vjp(lambda *heads: fn(*heads, *rest), *arrays[:3])
        return [jnp.float32(x) for x in (result, *pull_back(arrays[3]))]

    expected = jax.device_get(results(tiled.attend, 128, *arrays))
    found = [x for tile in (128, 384) for x in jax.device_get(results(attend, tile, *arrays))]
    pairs = zip(found, 2 * expected, strict=True)
    return float(np.max([np.linalg.norm(x - y) / np.linalg.norm(y) for x, y in pairs]))
