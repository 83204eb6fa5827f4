"""A short causal convolution, and the gated delta rule (Yang et al., 2024).

For each head, the rule keeps a matrix S from keys to values. A token with the decay a and the rate
b does `S = a * S`, then `S += outer(k, b * (v - k @ S))`, and reads `q @ S`. The tokens of a chunk
are computed together, by solving a triangular system. Each tree starts from zero, and each branch
from the state at its fork, wherever in a chunk that is.

The letters of the axes are those of `chunks.py`.
"""

import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from maxengine._forest import Forest
from maxengine.pretrained.model import device, trials
from maxengine.pretrained.model.chunks import all_at_once, one_by_one, through_chunks
from maxengine.pretrained.model.device import by_rows
from maxengine.pretrained.model.remat import MIXED
from maxengine.pretrained.model.tiles import join, padded, split

CHUNK = 64
_CHUNK_AT_ONCE = 128  # For `all_at_once`, where fewer and larger steps are faster.
_FEWEST_AT_ONCE = 512  # In tokens of a row.
_WORKING_SET = 128  # About the bytes that the backward pass needs for each entry of the values.


class Order(NamedTuple):
    """Which token follows which. The arrays are [rows, length].

    Attributes:
      parents, ends: As in `Forest`.
      slots: The index of the carried matrix that each token updates, or -1 for padding. It is
        `Forest.open_forks`, so a branch leaves its trunk's matrix for the trunk to go on from.
      levels: How many matrices are carried.
    """

    parents: Array
    ends: Array
    slots: Array
    levels: int

    @classmethod
    def of(cls, forest: Forest) -> Self:
        slots = jnp.where(forest.padding, -1, forest.open_forks)
        return cls(forest.parents, forest.ends, slots, forest.levels)

    @classmethod
    def of_texts(cls, is_real: Array) -> Self:
        """Returns the order of rows that each hold one text, and then padding."""
        places = jnp.indices(is_real.shape)[1]
        ends = jnp.where(is_real, is_real.shape[1], places + 1)
        return cls(places - 1, ends, jnp.where(is_real, 0, -1), 1)


class State(NamedTuple):
    """What a row's next token needs: the convolution's last inputs, and each head's matrix."""

    recent: Array
    memory: Array


class Tokens(NamedTuple):
    """The rule's inputs, as [rows, length, heads, ...]. Queries and keys may have fewer heads."""

    query: Array
    key: Array
    value: Array
    log_decay: Array
    rate: Array


def _take(x: Array, places: Array, fill: int) -> Array:
    """Reads places of each row. Those beyond its end give `fill`."""
    return jax.vmap(lambda row, at: row.at[at].get(mode="fill", fill_value=fill))(x, places)


def _latest(is_marked: Array) -> Array:
    """Returns, for each place, the last marked one up to it, or -1."""
    return jax.lax.cummax(jnp.where(is_marked, jnp.arange(is_marked.shape[1]), -1), axis=1)


def convolve(x: Array, weight: Array, order: Order, recent: Array | None) -> tuple[Array, Array]:
    """Returns the convolution in float32, and the last inputs of rows that have one text.

    Args:
      x: [rows, length, channels].
      weight: [channels, taps], with the tap for the token itself last.
      recent: The inputs that came before each row's first text, if any did.
    """
    held, weight = weight.shape[1] - 1, weight.astype(jnp.float32)
    if recent is None:
        recent = jnp.zeros_like(x, shape=(len(x), held, x.shape[2]))
    inputs = jnp.concatenate([recent, x], axis=1)
    places, nowhere = jnp.indices(inputs.shape[:2])[1], inputs.shape[1]
    previous = jnp.pad(
        jnp.where(order.parents < 0, nowhere, order.parents + held), [(0, 0), (held, 0)]
    )
    previous = jnp.where(places <= held, places - 1, previous)  # The first text follows `recent`.

    result, earlier = x * weight[:, held], places[:, held:]
    for tap in reversed(range(held)):
        earlier = _take(previous, earlier, nowhere)
        if order.levels == 1:  # The same, as a slice, whose gradient needs no scatter.
            taken = jnp.where(earlier[..., None] == nowhere, 0, inputs[:, tap : tap + x.shape[1]])
        else:
            taken = _take(inputs, earlier, 0)
        result += taken * weight[:, tap]
    lengths = (order.slots >= 0).sum(axis=1, keepdims=True)
    return by_rows(result), _take(inputs, lengths + jnp.arange(held), 0)


class _Links(NamedTuple):
    """How the tokens of chunks depend on each other, and on the matrices that are carried.

    Matrix `m` is that of the latest token in slot `m` of the `Order`.

    Attributes:
      sees: [r, c, i, j]. Whether token `i` comes after `j`, or is `j`, in its own text.
      reads: [r, c, i, m]. Whether the text of token `i` enters the chunk with matrix `m`.
      ends: [r, c, m, i]. Whether matrix `m` leaves the chunk as that of token `i`.
    """

    sees: Array
    reads: Array
    ends: Array

    @classmethod
    def of(cls, order: Order, size: int, length: int) -> "_Links":
        """Returns the links for chunks of `size` tokens, in rows that are padded to `length`."""
        extra = [(0, 0), (0, length - order.slots.shape[1])]
        slots, places = jnp.pad(order.slots, extra, constant_values=-1), jnp.arange(length)
        text_ends = jnp.maximum(jnp.pad(order.ends, extra), places + 1)
        places = places.reshape(-1, size)
        last = jnp.stack(
            [_latest(slots == m)[:, size - 1 :: size] for m in range(order.levels)], -1
        )
        ends = last[..., None] == places[:, None]
        sees = jnp.tril(places[:, :, None] < text_ends.reshape(len(slots), -1, 1, size))

        # The token whose matrix each slot brings into the chunk. The first text gets the row's own.
        owners = (
            jnp.pad(last[:, :-1], [(0, 0), (1, 0), (0, 0)], constant_values=-1).at[:, 0, 0].set(0)
        )
        reach = jnp.where(owners < 0, 0, _take(text_ends, owners, 0))[:, :, None]
        ancestors = jnp.where(places[..., None] < reach, owners[:, :, None], -1)
        reads = (ancestors >= 0) & (ancestors == ancestors.max(axis=-1, keepdims=True))
        return cls(sees, reads, ends)


def delta_rule(
    tokens: Tokens, order: Order, memory: Array | None, *, at_once: bool | None = None
) -> tuple[Array, Array]:
    """Returns what each token reads, and each row's matrices after its last token.

    Args:
      memory: [r, h, k, v], in float32. Each row's first text starts from it, if it is given.
      at_once: Whether to take `all_at_once`. By default a GPU does, on long rows.
    """
    rows, length, heads, features = tokens.value.shape
    if at_once is None:
        at_once = length >= _FEWEST_AT_ONCE and AT_ONCE.passes_or_warns(tokens.value.dtype)
    size = min(_CHUNK_AT_ONCE if at_once else CHUNK, length)
    # The backward pass keeps the intermediates of one span. A CPU's is one chunk, for its cache.
    per_chunk = _WORKING_SET * order.levels * device.rows_per_device(rows) * size * heads * features
    fits = 1 if device.is_cpu() and not at_once else max(device.memory() // (12 * per_chunk), 1)
    spans = -(-length // (size * fits))
    in_a_span = -(-length // (size * spans))
    through = functools.partial(through_chunks, all_at_once if at_once else one_by_one)
    links = _Links.of(order, size, spans * in_a_span * size)
    filled = padded(tokens, spans * in_a_span * size)
    chunks = jax.tree.map(lambda x: x.reshape(rows, -1, size, *x.shape[2:]).swapaxes(2, 3), filled)
    if memory is None:
        shape = rows, heads, tokens.key.shape[-1], features
        memory = jnp.zeros_like(tokens.rate, shape=shape)
    carried = jnp.repeat(memory[:, :, None], links.reads.shape[-1], axis=2)
    if spans == 1:
        carried, results = through(carried, (chunks, links))
    else:

        def from_kept(carried: Array, span: Any) -> tuple[Array, Array]:
            carried, results = jax.checkpoint(through)(carried, span)
            return checkpoint_name(carried, MIXED), results

        by_span = split((chunks, links), in_a_span)
        carried, results = jax.lax.scan(from_kept, carried, by_span)
        results = join(results)
    results = results.swapaxes(2, 3).reshape(rows, -1, heads, features)
    return checkpoint_name(by_rows(results[:, :length]), MIXED), carried[:, :, 0]


def _error(dtype: Any) -> float:
    """Tries a trunk with two branches, whose memory outlasts its chunks."""
    places = jnp.arange(600)[None]
    parents = jnp.where(places == 400, 199, places - 1)
    order = Order.of(Forest(places, places < 0, places, parents, levels=2))
    fading, rate = (jax.nn.sigmoid(x) for x in trials.normal("f4", *[(1, 600, 2)] * 2))
    tokens = Tokens(*trials.normal(dtype, *[(1, 600, 2, 128)] * 3), -fading / 50, rate)  # type: ignore[call-arg]
    portable = functools.partial(delta_rule, order=order, memory=None, at_once=False)
    return trials.largest_error(functools.partial(portable, at_once=True), portable, tokens)


AT_ONCE = trials.Trial("The delta rule for all chunks at once", _error)
