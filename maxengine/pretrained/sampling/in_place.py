"""Attention to the KV cache as a GPU kernel, which reads it where it lies.

Each program has some queries of one head of one answer. It reads that answer's prompt and then its
slot, only as far as they are filled and inside the window. XLA would first copy the slots, up to
the longest answer's length.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from maxengine.pretrained.model import kernels

MASKED = -1e30  # With -inf, a query that sees nothing in one part would get NaN.
_TILE = 8192  # The most numbers in a tile of queries or keys.
_MOST_KEYS = 64  # In a tile. This divides every slot's capacity.


def attend(
    scale: float,
    queries: Array,
    prompts: Any,
    answers: Any,
    rows: Any,
    layer: Array,
    window: Array,
    sinks: Array | None,
) -> Array:
    """Takes queries as [shards, rows, kv heads, queries, features], and the place of each.

    `cache.Cache` and `cache.Rows` describe the other arguments.
    """
    shards, height, heads, count, features = queries.shape
    side = max(_TILE // features, kernels.SMALLEST_SIDE)
    size = min(max(pl.next_power_of_2(count), kernels.SMALLEST_SIDE), side)
    added = [(0, 0)] * 2 + [(0, -count % size)]
    queries = jnp.pad(queries, [(0, 0), *added, (0, 0)])
    places = jnp.pad(rows.places, added, constant_values=-1)
    sinks = None if sinks is None else jnp.pad(sinks * math.log2(math.e), [(0, 0), *added])

    def spec(shape: tuple[int | None, ...], index: Any) -> pl.BlockSpec:
        return pl.BlockSpec(shape, lambda h, t, r: index(h, t, *_divmod(r, height)))

    own = spec((None, None, None, size, features), lambda h, t, s, r: (s, r, h, t, 0))
    by_row = spec((None, 1), lambda h, t, s, r: (s, r))
    shared = pl.BlockSpec((1,), lambda h, t, r: (0,))
    caches = [
        spec((None, *x.shape[1:]), lambda h, t, s, r: (s, 0, 0, 0, 0, 0))
        for x in (*prompts, *answers)
    ]
    by_query = spec((None, None, size), lambda h, t, s, r: (s, r, t))
    of_sinks = (
        None if sinks is None else spec((None, None, None, size), lambda h, t, s, r: (s, r, h, t))
    )
    numbers = places, rows.slots, rows.prompts, rows.starts, layer[None], window[None]
    return kernels.launch(
        functools.partial(_kernel, scale * math.log2(math.e), min(side, _MOST_KEYS)),
        name="attend_in_place",
        flops=0,
        warps=4,
        grid=(heads, queries.shape[3] // size, shards * height),
        in_specs=[own, of_sinks, *caches, by_query, by_row, by_row, by_row, shared, shared],
        out_specs=own,
        out_shape=jax.ShapeDtypeStruct(queries.shape, queries.dtype),
    )(queries, sinks, *prompts, *answers, *map(jnp.int32, numbers))[:, :, :, :count]


def _divmod(x: Array, divisor: int) -> tuple[Array, Array]:
    return jax.lax.div(x, divisor), jax.lax.rem(x, divisor)


def _kernel(scale: float, tile: int, query: Any, sinks: Any, *refs: Any) -> None:
    """Scores are in base 2, which a GPU's exponential uses."""
    prompt_keys, prompt_values, keys, values, own_places, *numbers, out = refs
    slot, prompt, start, layer, window = (x[0] for x in numbers)
    queries, places, head = query[...], own_places[...], pl.program_id(0)
    end = places.max() + 1  # It is 0 in a row that only fills up, which then reads nothing.
    earliest = jnp.where(places < 0, end, places).min() + 1 - window

    def over(first: Array, last: Array, size: int, visit: Any, running: Any) -> Any:
        """Visits the tiles that hold the places from `first` up to `last`."""

        def body(index: Array, running: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            (peak, total, result), at = running, pl.multiple_of(index * size, size)
            scores, is_visible, own_values = visit(pl.ds(at, size), at + jnp.arange(size)[None])
            scores = jnp.where(is_visible, scale * scores, MASKED)
            new_peak = jnp.maximum(peak, scores.max(axis=1))
            weights, decay = jnp.exp2(scores - new_peak[:, None]), jnp.exp2(peak - new_peak)
            added = kernels.product(weights.astype(own_values.dtype), own_values)
            return new_peak, decay * total + weights.sum(axis=1), decay[:, None] * result + added

        lower, upper = (jax.lax.div(x, size) for x in (jnp.maximum(first, 0), last + size - 1))
        return jax.lax.fori_loop(lower, upper, body, running)

    def in_prompt(at: Any, indices: Array) -> tuple[Array, Array, Array]:
        scores = kernels.product(queries, prompt_keys[layer, prompt, head, :, at])
        is_visible = (indices < start) & (start - indices + places[:, None] < window)
        return scores, is_visible, prompt_values[layer, prompt, head, at, :]

    def in_slot(at: Any, indices: Array) -> tuple[Array, Array, Array]:
        scores = kernels.product(queries, keys[layer, slot, at, head, :], (1, 1))
        distances = places[:, None] - indices
        return scores, (distances >= 0) & (distances < window), values[layer, slot, at, head, :]

    count, width = len(queries), min(tile, prompt_keys.shape[-1])
    running = jnp.full(count, MASKED, "f4"), jnp.zeros(count, "f4"), jnp.zeros(queries.shape, "f4")
    if sinks is not None:
        running = sinks[...], jnp.ones(count, "f4"), running[2]
    running = over(start + earliest, jnp.where(end > 0, start, 0), width, in_prompt, running)
    _, total, result = over(earliest, end, tile, in_slot, running)
    out[...] = (result / jnp.maximum(total, 1)[:, None]).astype(out.dtype)
