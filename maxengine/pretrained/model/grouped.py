"""A grouped product for experts, as a GPU kernel: each tile of rows times its own expert's matrix.

The matrices are read where they lie, so no tile needs a copy of one. Tiles that are not in use cost
only the zeros that are written for them.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from maxengine._sharding.axes import Axes, shards_along
from maxengine.pretrained.model import kernels, trials
from maxengine.pretrained.model.kernels import SMALLEST_SIDE, product

LARGEST_TILE = 128


def times_own(tiles: Array, matrices: Array, owners: Array, added: Array | None = None) -> Array:
    """Returns `tile @ matrices[owner].T` for each tile, or zeros if there is no such owner.

    Args:
      tiles: [shards, tiles, size, inputs], where `size` is a power of two from 16 to 128.
      matrices: [experts, outputs, inputs].
      owners: [shards, tiles], in ascending order.
      added: Is added to the result before that is rounded.
    """

    def on_own_shards(matrices: Array, inputs: Any) -> Array:
        shards = (jax.tree.map(lambda x, i=i: x[i], inputs) for i in range(len(inputs[0])))
        return jnp.stack([_times_own(matrices, *shard) for shard in shards])

    axes = Axes.current().rows
    split = jax.P(axes if len(tiles) % shards_along(axes) == 0 else ())
    fn = kernels.on_each_device(on_own_shards, (jax.P(), split), split)
    inputs = _aligned(tiles, 1), owners, None if added is None else _aligned(added, 1)
    return fn(_aligned(matrices, 2), inputs)[..., : matrices.shape[1]]


def _aligned(x: Array, last_axes: int) -> Array:
    added = [(0, -size % SMALLEST_SIDE) for size in x.shape[-last_axes:]]
    return jnp.pad(x, [(0, 0)] * (x.ndim - last_axes) + added) if any(map(any, added)) else x


@jax.custom_vjp
def _times_own(matrices: Array, tiles: Array, owners: Array, added: Array | None) -> Array:
    return _by_tile(tiles, matrices, owners, added, summed=2)


def _forward(matrices: Array, tiles: Array, owners: Array, added: Array | None) -> Any:
    was_added = None if added is None else ()  # As a tree with no array, so that none is kept.
    return _times_own(matrices, tiles, owners, added), (matrices, tiles, owners, was_added)


def _backward(saved: Any, by_result: Array) -> Any:
    """Where the matrices are frozen, their gradient is dead code, and is dropped."""
    matrices, tiles, owners, was_added = saved
    by_tiles = _by_tile(by_result, matrices, owners, None, summed=1)
    by_matrices = _by_expert(by_result, tiles, owners, len(matrices))
    return by_matrices, by_tiles, None, None if was_added is None else by_result


_times_own.defvjp(_forward, _backward)


def _by_tile(tiles: Array, matrices: Array, owners: Array, added: Any, summed: int) -> Array:
    """Multiplies along the axis `summed` of the matrices. A program makes one block of a tile."""
    (count, size, depth), experts, width = tiles.shape, len(matrices), matrices.shape[3 - summed]
    block, part = math.gcd(width, 128), math.gcd(depth, 64)

    def kernel(owner: Any, tile: Any, matrices: Any, added: Any, out: Any) -> None:
        own, columns = owner[0], pl.ds(pl.program_id(0) * block, block)

        def add(index: Array, total: Array) -> Array:
            at = pl.ds(index * part, part)
            weights = matrices[own, columns, at] if summed == 2 else matrices[own, at, columns]
            return total + product(tile[:, at], weights, (1, summed - 1))

        steps = (own < experts).astype(jnp.int32) * (depth // part)
        total = jax.lax.fori_loop(0, steps, add, jnp.zeros(out.shape, "f4"))
        out[...] = (total if added is None else total + added[...]).astype(out.dtype)

    own_block = pl.BlockSpec((None, size, block), lambda column, tile: (tile, 0, column))
    return kernels.launch(
        kernel,
        name="grouped_by_tile",
        flops=2 * tiles.size * width,
        warps=8 if size * block >= 128 * 128 else 4,
        grid=(width // block, count),
        in_specs=[
            pl.BlockSpec((1,), lambda _, tile: (tile,)),
            pl.BlockSpec((None, size, depth), lambda _, tile: (tile, 0, 0)),
            pl.BlockSpec(matrices.shape, lambda *_: (0, 0, 0)),
            None if added is None else own_block,
        ],
        out_specs=own_block,
        out_shape=jax.ShapeDtypeStruct((count, size, width), tiles.dtype),
    )(jnp.int32(owners), tiles, matrices, added)


def _by_expert(left: Array, right: Array, owners: Array, experts: int) -> Array:
    """Sums `left.T @ right` over each expert's tiles, in float32 and in a fixed order."""
    size, widths = left.shape[1], (left.shape[2], right.shape[2])
    blocks, part = [math.gcd(x, 128) for x in widths], min(size, 32)

    def kernel(firsts: Any, left: Any, right: Any, out: Any) -> None:
        def add(index: Array, total: Array) -> Array:
            at = pl.ds(index * part, part)
            return total + product(left[at, :], right[at, :], (0, 0))

        first, last = (firsts[pl.program_id(2) + x] * (size // part) for x in (0, 1))
        out[...] = jax.lax.fori_loop(first, last, add, jnp.zeros(out.shape, "f4")).astype(out.dtype)

    firsts, rows = (owners < jnp.arange(experts + 1)[:, None]).sum(axis=1), len(left) * size
    return kernels.launch(
        kernel,
        name="grouped_by_expert",
        flops=2 * left.size * widths[1],
        warps=8 if math.prod(blocks) >= 128 * 128 else 4,
        grid=(widths[0] // blocks[0], widths[1] // blocks[1], experts),
        in_specs=[
            pl.BlockSpec(firsts.shape, lambda *_: (0,)),
            pl.BlockSpec((rows, blocks[0]), lambda i, j, expert: (0, i)),
            pl.BlockSpec((rows, blocks[1]), lambda i, j, expert: (0, j)),
        ],
        out_specs=pl.BlockSpec((None, *blocks), lambda i, j, expert: (expert, i, j)),
        out_shape=jax.ShapeDtypeStruct((experts, *widths), left.dtype),
    )(jnp.int32(firsts), left.reshape(rows, -1), right.reshape(rows, -1))


def _error(dtype: Any, size: int) -> float:
    """Tries wide matrices and an adapter's narrow ones, with an idle expert and a spare tile."""
    owners = jnp.array([[0, 0, 2, 3]])

    def portable(tiles: Array, matrices: Array, owners: Array, added: Any = 0) -> Array:
        own = jnp.take(matrices, owners, axis=0, mode="fill", fill_value=0)
        return jnp.einsum("stri,stoi->stro", tiles, own) + added

    def both(fn: Any, tiles: Array, wide: Array, narrow: Array, added: Array) -> Array:
        return fn(fn(tiles / 16, wide, owners, added), narrow, owners)

    inputs = trials.normal(dtype, (1, 4, size, 256), (3, 384, 256), (3, 16, 384), (1, 4, size, 384))
    return trials.largest_error(
        *(functools.partial(both, x) for x in (times_own, portable)), *inputs
    )


GROUPED = trials.Trial("The experts' grouped product", _error)
