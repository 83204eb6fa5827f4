"""The KV cache, attention to it, and the states of recurrent layers.

A prompt's keys are kept once, in a prompt's slot, and each answer's in an answer's slot. Every
array starts with an axis of shards, one for each device among which the mesh splits rows, so that
no answer ever changes device. In the formulas, r counts rows, g prompts, n a prompt's answers, k
the keys' heads, q the queries that share one, s keys and f features.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxengine._sharding.axes import Axes, shards_along
from maxengine.pretrained.model import kernels, trials
from maxengine.pretrained.model.recurrence import Order, State
from maxengine.pretrained.sampling import in_place

_SHORTEST_READ = 32
_product = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


class Cache(NamedTuple):
    """Keys and values.

    The prompts' values are [shards, layers, slots, kv heads, length, features]. Their keys have the
    last two axes swapped, or XLA would transpose them all for each token. Those of answers are
    [shards, layers, slots, capacity, kv heads, features].
    """

    key: Array
    value: Array


class Rows(NamedTuple):
    """The answers that one call computes, as [shards, rows], and a few tokens of each.

    Attributes:
      slots: Which answers they are. A row that only fills up has a slot beyond the last.
      prompts: The slot of each one's prompt. A row that fills up has -1.
      starts: How many tokens come before the first in each one's slot.
      numbers: What tells each answer's random numbers from the others'.
      places: Where in its slot each token goes, as [shards, rows, tokens]. Padding is negative.
      tokens: Their ids. A negative one stands for the token that the slot's last step drew.
      saved: How many fewer positions than tokens each one's images take.
    """

    slots: Any  # They are made on the host, and then moved to the devices.
    prompts: Any
    starts: Any
    numbers: Any
    places: Any
    tokens: Any
    saved: Any = None


class _Part(NamedTuple):
    """Attention to some of the keys, before it is normalised."""

    peak: Array
    total: Array | int
    values: Array | int


def attend_and_store(
    query: Array,
    new: Cache | None,
    caches: tuple[Cache, Cache],
    layer: Array | int,
    rows: Rows,
    window: Array,
    scale: float,
    n: int,
    sinks: Array | None = None,
) -> tuple[Array, Cache]:
    """Adds the new keys and values to the answers' cache. Returns the attention, and that cache.

    Args:
      query: [shards, rows, tokens, heads, features]. So are `new`, with the keys' heads. A layer
        that reads another's cache has no new ones.
      caches: The prompts' and the answers'.
      layer: The index along the caches' axis of layers.
      n: The most rows that may share a prompt.
      sinks: As for `attend`.
    """
    prompts, answers = caches
    capacity, kv_heads, features = answers.key.shape[3:]

    def store(cache: Array, new: Array, rows: Rows) -> Array:
        at = layer, rows.slots[:, None], jnp.where(rows.places < 0, capacity, rows.places)
        return cache.at[at].set(new, mode="drop")

    if new is not None:
        answers = jax.tree.map(lambda x, y: jax.vmap(store)(x, y, rows), answers, new)
    by_head = query.reshape(*query.shape[:3], kv_heads, -1, features).swapaxes(2, 3)
    queries = jax.lax.collapse(by_head, 3, 5)
    by_query = rows._replace(places=jnp.repeat(rows.places, by_head.shape[4], axis=2))
    if sinks is not None:  # One for each query.
        sinks = jnp.tile(jnp.float32(sinks).reshape(kv_heads, -1), query.shape[2])
        sinks = jnp.broadcast_to(sinks, queries.shape[:-1])
    inputs = queries, prompts, answers, by_query, jnp.int32(layer), jnp.int32(window), sinks
    sizes = query.dtype, queries.shape[3], features, sinks is not None
    if query.dtype.itemsize == 2 and IN_PLACE.passes_or_warns(*sizes):
        result = _by_kernel(*inputs, scale)
    else:
        result = _portable(*inputs, scale, n, is_wide=query.shape[2] > 1)
    return result.reshape(by_head.shape).swapaxes(2, 3).reshape(query.shape), answers


def heads_axes(kv_heads: int) -> tuple[str, ...]:
    """Returns the mesh's axes that split the caches' heads."""
    tensor = Axes.current().tensor
    return tensor if kv_heads % shards_along(tensor) == 0 else ()


def _by_kernel(
    queries: Array,
    prompts: Cache,
    answers: Cache,
    rows: Rows,
    layer: Array,
    window: Array,
    sinks: Array | None,
    scale: float,
) -> Array:
    shards, heads = Axes.current().rows, heads_axes(queries.shape[2])
    before = [jax.P(shards, *[None] * count, heads) for count in (1, 2, 3)]
    specs = *before, jax.P(shards), jax.P(), jax.P(), before[0]
    fn = kernels.on_each_device(functools.partial(in_place.attend, scale), specs, specs[0])
    return fn(queries, prompts, answers, rows, layer, window, sinks)


def _portable(
    queries: Array,
    prompts: Cache,
    answers: Cache,
    rows: Rows,
    layer: Array,
    window: Array,
    sinks: Array | None,
    scale: float,
    n: int,
    is_wide: bool,
) -> Array:
    """Copies the rows' slots out of the cache, up to the longest that is in use."""
    longest_prompt, longest_answer = rows.starts.max(), rows.places.max() + 1

    def on_one_shard(
        queries: Array, prompts: Cache, answers: Cache, rows: Rows, sinks: Any
    ) -> Array:
        places = rows.places[:, None, :, None]
        times = functools.partial(_with_own_prompt, prompts=rows.prompts, n=n, is_wide=is_wide)

        def to_prompt(length: int) -> _Part:
            before = rows.starts[:, None, None, None] - jnp.arange(length)
            value = prompts.value[layer, :, :, :length]
            return _part(
                scale * times(queries, prompts.key[layer, ..., :length]),
                (before > 0) & (before + places < window),
                lambda weights: times(weights.astype(value.dtype), value),
            )

        def to_own_keys(length: int) -> _Part:
            key, value = (x[layer, rows.slots, :length] for x in answers)
            distances = places - jnp.arange(length)
            return _part(
                scale * _product("rkqf,rskf->rkqs", queries, key),
                (distances >= 0) & (distances < window),
                lambda weights: _product("rkqs,rskf->rkqf", weights.astype(value.dtype), value),
            )

        width, capacity = prompts.value.shape[3], answers.key.shape[2]
        # A part of the prompts is a copy, which pays only if it is much shorter.
        widths = [width >> bits for bits in (4, 2) if width >> bits >= _SHORTEST_READ] + [width]
        powers = (_SHORTEST_READ << power for power in range(capacity.bit_length()))
        lengths = [length for length in powers if length < capacity] + [capacity]
        shared = _on_shortest(to_prompt, widths, longest_prompt)
        parts = [shared, _on_shortest(to_own_keys, lengths, longest_answer)]
        return _joined(parts if sinks is None else [*parts, _Part(sinks[..., None], 1, 0)])

    return jax.vmap(on_one_shard)(queries, prompts, answers, rows, sinks).astype(queries.dtype)


def _on_shortest(fn: Callable[[int], _Part], lengths: list[int], needed: Array) -> _Part:
    """A program's shapes are fixed, so it has a branch for each length that it may read."""
    branch = (needed > jnp.array(lengths)).sum()
    return jax.lax.switch(branch, [functools.partial(fn, length) for length in lengths])


def recur_and_store(
    recur: Callable[..., tuple[Array, State]],
    inputs: tuple[Array, ...],
    states: State,
    layer: Array | int,
    rows: Rows,
) -> tuple[Array, State]:
    """As `attend_and_store`, for states of the shape [shards, layers, slots, ...].

    The prompts' slots are at the end of the same array, counted backwards. An answer's first token
    goes on from its prompt's state.
    """
    sources = jnp.where(rows.places[..., 0] == 0, -1 - rows.prompts, rows.slots)
    before = jax.vmap(lambda x, slots: jax.tree.map(lambda y: y[layer, slots], x))(states, sources)
    inputs, places, before = jax.tree.map(
        lambda x: jax.lax.collapse(x, 0, 2), (inputs, rows.places, before)
    )
    outputs = recur(*inputs, Order.of_texts(places >= 0), before)
    results, after = jax.tree.map(lambda x: x.reshape(*rows.slots.shape, *x.shape[1:]), outputs)

    def store(states: State, after: State, slots: Array) -> State:
        return jax.tree.map(lambda x, y: x.at[layer, slots].set(y, mode="drop"), states, after)

    return results, jax.vmap(store)(states, after, rows.slots)


def _with_own_prompt(x: Array, of_prompts: Array, prompts: Array, n: int, is_wide: bool) -> Array:
    """Multiplies each row's matrices by those of its prompt."""
    if is_wide or len(x) <= len(of_prompts):
        return _product("rkqi,rkio->rkqo", x, of_prompts[prompts])
    # Copying a prompt's keys for each of its answers would take longer than all the rest.
    spread = jnp.zeros((len(of_prompts) * n, *x.shape[1:]), x.dtype)
    ranks = jnp.tril(prompts[:, None] == prompts, -1).sum(axis=1)
    at = jnp.where(prompts < 0, len(spread), n * prompts + ranks)
    spread = spread.at[at].set(x, mode="drop").reshape(-1, n, *x.shape[1:])
    return jax.lax.collapse(_product("gnkqi,gkio->gnkqo", spread, of_prompts), 0, 2)[at]


def _part(scores: Array, is_visible: Array, weigh_values: Callable[[Array], Array]) -> _Part:
    scores = jnp.where(is_visible, scores, in_place.MASKED)
    peak = scores.max(axis=-1, keepdims=True)
    weights = jnp.exp(scores - peak)
    return _Part(peak, weights.sum(axis=-1, keepdims=True), weigh_values(weights))


def _joined(parts: list[_Part]) -> Array:
    peak = functools.reduce(jnp.maximum, [part.peak for part in parts])
    shares = [(jnp.exp(part.peak - peak), part) for part in parts]
    values = functools.reduce(jnp.add, [share * part.values for share, part in shares])
    return values / functools.reduce(jnp.add, [share * part.total for share, part in shares])


def _error_in_place(dtype: Any, count: int, features: int, has_sinks: bool = False) -> float:
    """Attends from `count` queries of each head, in two layers, with a window that hides some."""
    shapes = (1, 2, 2, 2, features, 128), (1, 2, 2, 2, 128, features), (1, 2, 4, 256, 2, features)
    queries, *arrays = trials.normal(dtype, (1, 3, 2, count, features), *shapes, shapes[-1])
    caches = Cache(*arrays[:2]), Cache(arrays[2], arrays[3])
    places = np.array([[[0], [70], [240]]]) + np.arange(count) % 16
    slots, prompts, starts = np.array([[[3, 0, 2]], [[1, 0, 1]], [[100, 0, 100]]])
    rows = Rows(slots, prompts, starts, None, places, None)
    sinks = 4 + jnp.float32(queries[..., 0]) if has_sinks else None
    inputs = queries, *caches, rows, np.int32(1), np.int32(200), sinks
    portable = functools.partial(_portable, scale=features**-0.5, n=2, is_wide=True)
    fused = functools.partial(in_place.attend, features**-0.5)
    found, expected = (np.asarray(jax.jit(fn)(*inputs), np.float32) for fn in (fused, portable))
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


IN_PLACE = trials.Trial("Reading the KV cache in place", _error_in_place)
