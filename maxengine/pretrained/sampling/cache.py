"""The keys and values that sampling keeps, attention to them, and the states of recurrent layers.

A prompt's keys are kept once for all of its answers, and each answer has a slot for its own. Every
array starts with an axis of shards, one for each device among which the mesh splits rows, so that
no answer ever changes device. In the formulas, r counts rows, g prompts, n a prompt's answers,
k the keys' heads, q the queries that share one, s keys and f features.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from maxengine.pretrained.model.recurrence import Order, State

_MASKED = -1e30  # With -inf, a query that sees nothing in one part would get NaN.
_SHORTEST_READ = 32
_product = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


class Cache(NamedTuple):
    """Keys and values.

    For one layer, the prompts' values are [shards, prompts, kv heads, length, features]. Their keys
    have the last two axes swapped, or XLA would transpose them all for each token on a GPU. Those
    of answers are [shards, layers, slots, capacity, kv heads, features].
    """

    key: Array
    value: Array


class Rows(NamedTuple):
    """The answers that one call computes, as [shards, rows], and a few tokens of each.

    Attributes:
      slots: Which answers they are. A row that only fills up has a slot beyond the last.
      starts: The length of each one's prompt, which is the position of the first in its slot.
      places: Where in its slot each token goes, as [shards, rows, tokens]. Padding is negative.
    """

    slots: Any  # They are made on the host, and then moved to the devices.
    starts: Any
    places: Any


class _Part(NamedTuple):
    """Attention to some of the keys, before it is normalised."""

    peak: Array
    total: Array
    values: Array


def attend_and_store(
    query: Array,
    new: Cache | None,
    prompts: Cache,
    answers: Cache,
    layer: Array | int,
    rows: Rows,
    window: Array,
    scale: float,
) -> tuple[Array, Cache]:
    """Adds the new keys and values to the answers' cache. Returns the attention, and that cache.

    Args:
      query: [shards, rows, tokens, heads, features]. So are `new`, with the keys' heads. A layer
        that reads another's cache has no new ones.
      layer: The index along the cache's axis of layers.
    """
    capacity, kv_heads = answers.key.shape[3:5]
    # A program's shapes are fixed, so it has a branch for each of a few lengths that it may read.
    powers = (_SHORTEST_READ << power for power in range(capacity.bit_length()))
    lengths = [length for length in powers if length < capacity] + [capacity]
    branch = (rows.places.max() >= jnp.array(lengths)).sum()

    def on_one_shard(
        query: Array, new: Cache | None, prompts: Cache, answers: Cache, rows: Rows
    ) -> tuple[Array, Cache]:
        at = layer, rows.slots[:, None], jnp.where(rows.places < 0, capacity, rows.places)
        if new is not None:
            answers = jax.tree.map(lambda x, y: x.at[at].set(y, mode="drop"), answers, new)
        count, tokens, heads, features = query.shape
        by_head = query.reshape(count, tokens, kv_heads, -1, features).swapaxes(1, 2)
        queries = by_head.reshape(count, kv_heads, -1, features)
        places = jnp.repeat(rows.places, heads // kv_heads, axis=1)[:, None, :, None]

        def to_own_keys(length: int) -> _Part:
            key, value = (x[layer, rows.slots, :length] for x in answers)
            distances = places - jnp.arange(length)
            return _part(
                scale * _product("rkqf,rskf->rkqs", queries, key),
                (distances >= 0) & (distances < window),
                lambda weights: _product("rkqs,rskf->rkqf", weights.astype(value.dtype), value),
            )

        n = answers.key.shape[1] // len(prompts.key)
        times = functools.partial(_with_own_prompt, slots=rows.slots, n=n, is_wide=tokens > 1)
        before = rows.starts[:, None, None, None] - jnp.arange(prompts.value.shape[2])
        shared = _part(
            scale * times(queries, prompts.key),
            (before > 0) & (before + places < window),
            lambda weights: times(weights.astype(query.dtype), prompts.value),
        )
        own = jax.lax.switch(branch, [functools.partial(to_own_keys, x) for x in lengths])
        result = _joined(shared, own).reshape(by_head.shape).swapaxes(1, 2)
        return result.reshape(query.shape).astype(query.dtype), answers

    return jax.vmap(on_one_shard)(query, new, prompts, answers, rows)


def recur_and_store(
    recur: Callable[..., tuple[Array, State]],
    inputs: tuple[Array, ...],
    answers: State,
    layer: Array | int,
    rows: Rows,
) -> tuple[Array, State]:
    """As `attend_and_store`, for states of the shape [shards, layers, slots, ...]."""
    before = jax.vmap(lambda x, slots: jax.tree.map(lambda y: y[layer, slots], x))(
        answers, rows.slots
    )
    inputs, places, before = jax.tree.map(
        lambda x: jax.lax.collapse(x, 0, 2), (inputs, rows.places, before)
    )
    outputs = recur(*inputs, Order.of_texts(places >= 0), before)
    results, after = jax.tree.map(lambda x: x.reshape(*rows.slots.shape, *x.shape[1:]), outputs)

    def store(answers: State, after: State, slots: Array) -> State:
        return jax.tree.map(lambda x, y: x.at[layer, slots].set(y, mode="drop"), answers, after)

    return results, jax.vmap(store)(answers, after, rows.slots)


def _with_own_prompt(x: Array, of_prompts: Array, slots: Array, n: int, is_wide: bool) -> Array:
    """Multiplies each row's matrices by those of its prompt."""
    if is_wide or len(x) <= len(of_prompts):
        return _product("rkqi,rkio->rkqo", x, of_prompts[slots // n])
    # Copying a prompt's keys for each of its answers would take longer than all the rest.
    spread = jnp.zeros((len(of_prompts) * n, *x.shape[1:]), x.dtype).at[slots].set(x, mode="drop")
    results = _product("gnkqi,gkio->gnkqo", spread.reshape(-1, n, *x.shape[1:]), of_prompts)
    return results.reshape(-1, *results.shape[2:])[slots]


def _part(scores: Array, is_visible: Array, weigh_values: Callable[[Array], Array]) -> _Part:
    scores = jnp.where(is_visible, scores, _MASKED)
    peak = scores.max(axis=-1, keepdims=True)
    weights = jnp.exp(scores - peak)
    return _Part(peak, weights.sum(axis=-1, keepdims=True), weigh_values(weights))


def _joined(first: _Part, second: _Part) -> Array:
    peak = jnp.maximum(first.peak, second.peak)
    one, other = jnp.exp(first.peak - peak), jnp.exp(second.peak - peak)
    return (one * first.values + other * second.values) / (one * first.total + other * second.total)
