"""Attention on any device: a loop over tiles with a running softmax (Dao et al., 2022).

Each tile of queries visits only the tiles of keys that it can see. JAX cannot differentiate a loop
of unknown length, so the backward pass is written out. In the formulas, r counts rows, k the keys'
heads, g the query heads that share one, q queries, s keys and f features.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from maxengine.pretrained.model.attention.layout import Layout, needed_tiles, visible
from maxengine.pretrained.model.remat import MIXED
from maxengine.pretrained.model.tiles import join, padded, split, tile_size

MASKED = -1e30  # With -inf, a query that sees nothing in a tile would get NaN.
_product = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


def attend(
    query: Array,
    key: Array,
    value: Array,
    layout: Layout,
    window: Array,
    scale: float,
    largest_tile: int,
    sinks: Array | None = None,
) -> Array:
    """As the package's `attend`, in tiles of at most this many tokens."""
    rows, length, _, features = query.shape
    size = tile_size(length, largest_tile)
    grouped = query.reshape(rows, length, key.shape[2], -1, features)
    grouped, key, value = padded((grouped, key, value), size)
    layout = layout.filled_to(size)
    sinks = None if sinks is None else jnp.float32(sinks).reshape(key.shape[2], 1, -1, 1)
    heads = grouped, key.swapaxes(1, 2), value.swapaxes(1, 2), sinks
    result = _attend(size, scale, heads, layout, window)
    return result[:, :length].reshape(query.shape)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(size: int, scale: float, heads: Any, layout: Layout, window: Array) -> Array:
    return _forward(size, scale, heads, layout, window)[0]


def _over_needed(needed: Array, size: int, visit: Callable[[Array, Any], Any], carry: Any) -> Any:
    """Calls `visit` with the first token of each tile of keys that is needed."""
    starts = size * jnp.argsort(~needed, stable=True)
    with jax.named_scope(f"up_to_{len(needed)}_times"):  # The count of FLOPs reads this scope.
        return jax.lax.fori_loop(0, needed.sum(), lambda i, x: visit(starts[i], x), carry)


def _tile(x: Array, start: Array, size: int, axis: int = 2) -> Array:
    return jax.lax.dynamic_slice_in_dim(x, start, size, axis)


def _mask(own: Layout, layout: Layout, start: Array, window: Array) -> Array:
    """Returns which keys of the tile at `start` the queries of `own` see, shaped as scores are."""
    keys = jax.tree.map(lambda x: _tile(x, start, own.places.shape[1], axis=1), layout)
    return visible(own, keys, window)[:, None, :, None, :]


def _forward(
    size: int, scale: float, heads: Any, layout: Layout, window: Array
) -> tuple[Array, Any]:
    query, key, value, sinks = heads

    def from_tile(tile: tuple[Array, Layout, Array]) -> tuple[Array, Array]:
        queries, own, needed = tile[0].swapaxes(1, 2), tile[1], tile[2]

        def visit(start: Array, running: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            peak, total, result = running
            scores = scale * _product("rkqgf,rksf->rkqgs", queries, _tile(key, start, size))
            scores = jnp.where(_mask(own, layout, start, window), scores, MASKED)
            new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
            weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            values = _tile(value, start, size)
            added = _product("rkqgs,rksf->rkqgf", weights.astype(value.dtype), values)
            total = decay * total + weights.sum(axis=-1, keepdims=True)
            return new_peak, total, decay * result + added

        zeros = jnp.zeros_like(queries, jnp.float32)
        first = zeros[..., :1] + MASKED, zeros[..., :1], zeros
        if sinks is not None:
            first = zeros[..., :1] + sinks, zeros[..., :1] + 1, zeros
        peak, total, result = _over_needed(needed, size, visit, first)
        results = (result / total).astype(query.dtype), (peak + jnp.log(total))[..., 0]
        return results[0].swapaxes(1, 2), results[1]

    needed = needed_tiles(layout, window, size)
    saved = jax.lax.map(from_tile, (*split((query, layout), size), needed))
    result, log_totals = (checkpoint_name(x, MIXED) for x in saved)
    return join(result), (heads, layout, window, needed, result, log_totals)


def _backward(size: int, scale: float, saved: Any, cotangent: Array) -> tuple[Any, ...]:
    (query, key, value, sinks), layout, window, needed, results, log_totals = saved

    def from_tile(sums: tuple[Array, Array], tile: Any) -> tuple[tuple[Array, Array], Any]:
        queries, by_result, result = (x.swapaxes(1, 2) for x in tile[:3])
        own, needed, log_total = tile[3:]
        mean_slope = jnp.sum(jnp.float32(by_result) * result, axis=-1, keepdims=True)

        def visit(start: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            def added(total: Array, part: Array) -> Array:
                part += _tile(total, start, size)
                return jax.lax.dynamic_update_slice_in_dim(total, part, start, 2)

            keys, values = _tile(key, start, size), _tile(value, start, size)
            with jax.named_scope("rematted_computation"):  # JAX's name for what is computed again.
                scores = scale * _product("rkqgf,rksf->rkqgs", queries, keys)
            scores = jnp.where(_mask(own, layout, start, window), scores, MASKED)
            weights = jnp.exp(scores - log_total[..., None])
            by_weights = _product("rkqgf,rksf->rkqgs", by_result, values)
            by_scores = (scale * weights * (by_weights - mean_slope)).astype(key.dtype)
            weights = weights.astype(value.dtype)
            return (
                sums[0] + _product("rkqgs,rksf->rkqgf", by_scores, keys),
                added(sums[1], _product("rkqgs,rkqgf->rksf", by_scores, queries)),
                added(sums[2], _product("rkqgs,rkqgf->rksf", weights, by_result)),
            )

        first = jnp.zeros_like(queries, jnp.float32), *sums
        by_queries, by_key, by_value = _over_needed(needed, size, visit, first)
        by_sinks = None
        if sinks is not None:
            by_sinks = -(jnp.exp(sinks - log_total[..., None]) * mean_slope).sum(axis=(0, 2))
        return (by_key, by_value), (by_queries.astype(query.dtype).swapaxes(1, 2), by_sinks)

    zeros = jnp.zeros_like(key, jnp.float32), jnp.zeros_like(value, jnp.float32)
    tiles = *split((query, cotangent), size), results, split(layout, size), needed, log_totals
    (by_key, by_value), (by_query, by_sinks) = jax.lax.scan(from_tile, zeros, tiles)
    by_sinks = None if sinks is None else by_sinks.sum(axis=0)[:, None]
    by_heads = join(by_query), by_key.astype(key.dtype), by_value.astype(value.dtype), by_sinks
    return by_heads, None, None


_attend.defvjp(_forward, _backward)
