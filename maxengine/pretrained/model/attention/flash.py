"""FlashAttention (Dao et al., 2022) as a GPU kernel that visits only the tiles that can be seen.

It takes any forest, window and width of head, and needs no memory but its results. Each program
owns one tile of one head, and loops over the tiles on the other side, a part of one at a time.
Scores are in base 2, which a GPU's exponential uses.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from maxengine.pretrained.model import kernels
from maxengine.pretrained.model.attention.layout import Layout, needed_by_row
from maxengine.pretrained.model.attention.tiled import MASKED
from maxengine.pretrained.model.kernels import product

_TRANSPOSED, _LOG2_E = (1, 1), math.log2(math.e)


def tile_sizes(features: int) -> list[int]:
    """Returns the sizes to try. The second is for cards with little shared memory."""
    largest = min(max(128 * 128 // pl.next_power_of_2(features), 32), 128)
    return [largest, largest // 2]


class _Row(NamedTuple):
    """A program's references to its row's `Layout`, and to the list of tiles that it visits."""

    ends: Any
    positions: Any
    window: Any
    tiles: Any
    count: Any
    reach: Any

    def sees(self, query: Array, queries: int, key: Array, keys: int, key_axis: int) -> Array:
        """Returns `layout.visible` for the tokens from these two places on."""
        as_query = functools.partial(jnp.expand_dims, axis=key_axis)
        as_key = functools.partial(jnp.expand_dims, axis=1 - key_axis)
        places, own = as_query(query + jnp.arange(queries)), as_key(key + jnp.arange(keys))
        last = places if self.reach is None else as_query(self.reach[pl.ds(query, queries)])
        is_in_its_text = (own <= last) & (places < as_key(self.ends[pl.ds(key, keys)]))
        earliest = as_query(self.positions[pl.ds(query, queries)] - self.window[0])
        return is_in_its_text & (as_key(self.positions[pl.ds(key, keys)]) > earliest)

    def over_tiles(self, size: int, part: int, visit: Callable[..., Any], carry: Any) -> Any:
        """Calls `visit` with the first place of each `part` tokens in the listed tiles."""
        parts = size // part

        def body(index: Array, carry: Any) -> Any:
            tile = self.tiles[jax.lax.div(index, parts)]
            return visit(
                pl.multiple_of(tile * size + jax.lax.rem(index, parts) * part, part), carry
            )

        return jax.lax.fori_loop(0, self.count[0] * parts, body, carry)


def _forward_kernel(scale: float, row: _Row, query: Any, key: Any, value: Any, *out: Any) -> None:
    queries, size = query[...], query.shape[0]
    own, part = pl.program_id(0) * size, max(size // 2, kernels.SMALLEST_SIDE)

    def visit(start: Array, running: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (peak, total, result), at = running, pl.ds(start, part)
        scores = scale * _LOG2_E * product(queries, key[at, :], _TRANSPOSED)
        scores = jnp.where(row.sees(own, size, start, part, key_axis=1), scores, MASKED)
        new_peak = jnp.maximum(peak, scores.max(axis=1))
        weights, decay = jnp.exp2(scores - new_peak[:, None]), jnp.exp2(peak - new_peak)
        result = decay[:, None] * result + product(weights.astype(value.dtype), value[at, :])
        return new_peak, decay * total + weights.sum(axis=1), result

    first = jnp.full(size, MASKED, "f4"), jnp.zeros(size, "f4"), jnp.zeros(queries.shape, "f4")
    peak, total, result = row.over_tiles(size, part, visit, first)
    out[0][...] = (result / total[:, None]).astype(query.dtype)
    out[1][...] = peak + jnp.log2(total)


def _by_query_kernel(scale: float, row: _Row, query: Any, key: Any, value: Any, *rest: Any) -> None:
    queries, by_result, log_totals, mean_slopes = (x[...] for x in (query, *rest[:3]))
    size = query.shape[0]
    own, part = pl.program_id(0) * size, max(size // 4, kernels.SMALLEST_SIDE)

    def visit(start: Array, total: Array) -> Array:
        keys, values = key[pl.ds(start, part), :], value[pl.ds(start, part), :]
        scores = scale * _LOG2_E * product(queries, keys, _TRANSPOSED) - log_totals[:, None]
        weights = jnp.exp2(jnp.where(row.sees(own, size, start, part, key_axis=1), scores, MASKED))
        by_scores = weights * (product(by_result, values, _TRANSPOSED) - mean_slopes[:, None])
        return total + product(by_scores.astype(keys.dtype), keys)

    total = row.over_tiles(size, part, visit, jnp.zeros(queries.shape, "f4"))
    rest[3][...] = (scale * total).astype(query.dtype)


def _by_key_kernel(scale: float, row: _Row, query: Any, key: Any, value: Any, *rest: Any) -> None:
    """Sums over the heads that share this one's keys, so that no two programs write one place."""
    by_result, log_totals, mean_slopes, by_key, by_value = rest
    keys, values, size = key[...], value[...], key.shape[0]
    own, part = pl.program_id(0) * size, max(size // 4, kernels.SMALLEST_SIDE)

    def visit(head: Array, start: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        at = pl.ds(start, part)
        queries, slopes = query[at, head, :], by_result[at, head, :]
        scores = scale * _LOG2_E * product(keys, queries, _TRANSPOSED) - log_totals[head, at][None]
        weights = jnp.exp2(jnp.where(row.sees(start, part, own, size, key_axis=0), scores, MASKED))
        by_scores = weights * (product(values, slopes, _TRANSPOSED) - mean_slopes[head, at][None])
        return (
            sums[0] + product(by_scores.astype(keys.dtype), queries),
            sums[1] + product(weights.astype(keys.dtype), slopes),
        )

    def from_head(head: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        return row.over_tiles(size, part, functools.partial(visit, head), sums)

    zeros, shared = jnp.zeros(keys.shape, "f4"), query.shape[1] // pl.num_programs(1)
    first = pl.program_id(1) * shared
    sums = jax.lax.fori_loop(first, first + shared, from_head, (zeros, zeros))
    by_key[...], by_value[...] = (scale * sums[0]).astype(key.dtype), sums[1].astype(key.dtype)


class Flash(NamedTuple):
    """The kernel, with tiles of `size` tokens. Its methods are those of `cudnn.Cudnn`."""

    size: int

    @property
    def log_of_e(self) -> float:
        return _LOG2_E

    def forward(self, heads: Any, layout: Layout, window: Array, scale: float) -> Any:
        query, key, value = _widened(heads)
        like = [query, jax.ShapeDtypeStruct((len(query), query.shape[2], query.shape[1]), "f4")]
        own, others, numbers = self._specs_for_queries(query, key)
        run = self._launcher(_forward_kernel, query, layout, window, scale)
        result, log_totals = run([own, others, others], [own, numbers], like, query, key, value)
        return result[..., : heads[0].shape[-1]], log_totals

    def backward(self, heads: Any, layout: Layout, window: Array, scale: float, *saved: Any) -> Any:
        result, log_totals, by_result = saved
        mean_slopes = jnp.sum(jnp.float32(by_result) * result, axis=-1).swapaxes(1, 2)
        query, key, value, by_result = _widened((*heads, by_result))
        inputs = query, key, value, by_result, log_totals, mean_slopes

        own, others, numbers = self._specs_for_queries(query, key)
        run = self._launcher(_by_query_kernel, query, layout, window, scale)
        [by_query] = run([own, others, others, own, numbers, numbers], [own], [query], *inputs)

        others, numbers = (
            pl.BlockSpec(
                (None, *x.shape[1:]), lambda tile, head, row, x=x: (row, 0, 0, 0)[: x.ndim]
            )
            for x in (query, log_totals)
        )
        run = self._launcher(_by_key_kernel, query, layout, window, scale)
        specs = [others, own, own, others, numbers, numbers]
        by_key, by_value = run(specs, [own, own], [key, value], *inputs)
        return tuple(x[..., : heads[0].shape[-1]] for x in (by_query, by_key, by_value))

    def _specs_for_queries(self, query: Array, key: Array) -> list[pl.BlockSpec]:
        """Returns those of a program's tile, of all its keys, and of a number for each query."""
        (_, length, _, features), shared = query.shape, query.shape[2] // key.shape[2]
        return [
            pl.BlockSpec((None, self.size, None, features), lambda t, h, r: (r, t, h, 0)),
            pl.BlockSpec((None, length, None, features), lambda t, h, r: (r, 0, h // shared, 0)),
            pl.BlockSpec((None, None, self.size), lambda t, h, r: (r, h, t)),
        ]

    def _launcher(
        self, kernel: Any, query: Array, layout: Layout, window: Array, scale: float
    ) -> Callable[..., Any]:
        """Returns a function that runs a program for each tile, head and row of its result."""
        needed, length = needed_by_row(layout, window, self.size), query.shape[1]
        needed = needed.mT if kernel is _by_key_kernel else needed
        tiles, counts = jnp.argsort(~needed, stable=True), needed.sum(axis=-1, keepdims=True)
        row = _Row(layout.ends, layout.positions, window[None], tiles, counts, layout.reach)
        whole = pl.BlockSpec((None, length), lambda t, h, r: (r, 0))
        lists = (
            pl.BlockSpec((None, None, x.shape[2]), lambda t, h, r: (r, t, 0)) for x in row[3:5]
        )
        specs = whole, whole, pl.BlockSpec((1,), lambda t, h, r: (0,)), *lists
        row_specs = _Row._make([*specs, None if layout.reach is None else whole])

        def run(in_specs: list[Any], out_specs: list[Any], like: list[Any], *inputs: Array) -> Any:
            return kernels.launch(
                functools.partial(kernel, scale),
                name=f"flash{kernel.__name__.removesuffix('_kernel')}",
                flops=4 * query.size * length,  # As for cuDNN: two products, and four to go back.
                warps=8 if self.size * query.shape[-1] >= 128 * 128 else 4,
                grid=(length // self.size, like[0].shape[2], len(query)),
                in_specs=[row_specs, *in_specs],
                out_specs=out_specs,
                out_shape=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in like],
            )(jax.tree.map(jnp.int32, row), *inputs)

        return run


def _widened(arrays: Any) -> list[Array]:
    """Pads the features with zeros to a power of two."""
    features = arrays[0].shape[-1]
    added = max(pl.next_power_of_2(features), kernels.SMALLEST_SIDE) - features
    return [jnp.pad(x, [(0, 0)] * 3 + [(0, added)]) if added else x for x in arrays]
