"""Cuts rows into tiles along their length, so that what is computed on them fits in memory."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from maxengine.pretrained.model.sums import summing_in_float32


def tile_size(length: int, largest: int) -> int:
    """Returns the size of the fewest equal tiles, up to `largest`, that cover `length` tokens."""
    tiles = -(-length // largest)
    size = -(-length // tiles)
    return min(size + -size % 64, largest, length)  # Kernels are fastest on multiples of 64.


def padded(tree: Any, size: int) -> Any:
    """Repeats the last token of each array [rows, length, ...] until `size` divides the length."""

    def pad(x: Array) -> Array:
        widths = [(0, 0), (0, -x.shape[1] % size), *[(0, 0)] * (x.ndim - 2)]
        return jnp.pad(x, widths, mode="edge") if widths[1][1] else x

    return jax.tree.map(pad, tree)


def split(tree: Any, size: int) -> Any:
    """Turns each array [rows, length, ...] into [tiles, rows, size, ...]."""
    return jax.tree.map(lambda x: x.reshape(len(x), -1, size, *x.shape[2:]).swapaxes(0, 1), tree)


def join(tree: Any) -> Any:
    """Undoes `split`."""
    return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(x.shape[1], -1, *x.shape[3:]), tree)


def map_tiles(largest: int, fn: Callable[..., Any], *inputs: Any) -> Any:
    """Returns `fn(*inputs)`, for a function that treats each token alone.

    The backward pass computes each tile again, or it would keep the intermediates of all.
    """
    length = inputs[0].shape[1]
    if length <= largest:
        return fn(*inputs)
    size = tile_size(length, largest)
    tiles = split(padded(inputs, size), size)
    # The checkpoint is inside, or it would make a real float32 copy of each frozen weight.
    again, first = jax.checkpoint(lambda tile: fn(*tile)), jax.tree.map(lambda x: x[0], tiles)
    results = jax.lax.map(summing_in_float32(again, first), tiles)
    return jax.tree.map(lambda x: x[:, :length], join(results))
