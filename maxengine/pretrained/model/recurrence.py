"""A short causal convolution, and the gated delta rule (Yang et al., 2024).

For each head, the rule keeps a matrix S from keys to values. A token with the decay a and the rate
b does `S = a * S`, then `S += outer(k, b * (v - k @ S))`, and reads `q @ S`. The tokens of a chunk
are computed together, by solving a triangular system. Each tree starts from zero, and each branch
from the state at its fork, wherever in a chunk that is.

In the formulas, r counts rows, c chunks, h heads, i and j a chunk's tokens, k and v the features of
keys and values, and m and n the matrices that are carried from one chunk to the next.

The matrices are in float32, and each product names its precision, since an accelerator's default is
lower: see `_precision_for`.
"""

import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from maxengine._forest import Forest
from maxengine.pretrained.model import device, trials
from maxengine.pretrained.model.device import by_rows
from maxengine.pretrained.model.remat import MIXED
from maxengine.pretrained.model.tiles import join, padded, split

CHUNK = 64
_CHUNK_AT_ONCE = 128  # For `_all_at_once`, where fewer and larger steps are faster.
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
      at_once: Whether to take `_all_at_once`. By default a GPU does, on long rows.
    """
    rows, length, heads, features = tokens.value.shape
    if at_once is None:
        at_once = length >= _FEWEST_AT_ONCE and AT_ONCE.passes(tokens.value.dtype)
    size = min(_CHUNK_AT_ONCE if at_once else CHUNK, length)
    # The backward pass keeps the intermediates of one span. A CPU's is one chunk, for its cache.
    per_chunk = _WORKING_SET * order.levels * device.rows_per_device(rows) * size * heads * features
    fits = 1 if device.is_cpu() and not at_once else max(device.memory() // (12 * per_chunk), 1)
    spans = -(-length // (size * fits))
    in_a_span = -(-length // (size * spans))
    through = functools.partial(_through_chunks, _all_at_once if at_once else _one_by_one)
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


def _unit(x: Array) -> Array:
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + 1e-6)


def _precision_for(dtype: Any) -> jax.lax.Precision:
    """A half-precision model gets TF32 on a GPU, which has 3 more bits than its own products."""
    return jax.lax.Precision.HIGH if dtype.itemsize == 2 else jax.lax.Precision.HIGHEST


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _inverse(precision: jax.lax.Precision, below: Array) -> Array:
    """Inverts the identity plus a matrix that has entries only below its diagonal."""
    identity = jnp.broadcast_to(jnp.eye(below.shape[-1], dtype=below.dtype), below.shape)
    return jax.scipy.linalg.solve_triangular(below, identity, lower=True, unit_diagonal=True)


@_inverse.defjvp
def _change_of_inverse(precision: jax.lax.Precision, inputs: Any, changes: Any) -> Any:
    """Two products are much faster than the two further solves that JAX would derive."""
    inverse = _inverse(precision, *inputs)
    times = functools.partial(jnp.matmul, precision=precision)
    return inverse, -times(times(inverse, changes[0]), inverse)


class _Chunks(NamedTuple):
    """All that can be computed of chunks without the matrices that enter them, as [r, c, h, ...].

    Attributes:
      scores: [i, j]. How much of the correction that token `j` writes is read by `i`.
      solved: [i, j]. Maps the tokens' errors to their corrections.
      entering: [i, m]. How much is left of matrix `m` at token `i`.
      kept: [m, n]. How much of the entering matrix `n` is in the leaving matrix `m`.
      leaving: [m, i]. How much of token `i`'s correction is.
    """

    query: Array
    key: Array
    value: Array
    scores: Array
    solved: Array
    entering: Array
    kept: Array
    leaving: Array


def _through_chunks(carry: Any, carried: Array, inputs: tuple[Tokens, _Links]) -> Any:
    """Takes the tokens as [r, c, h, i, ...], and the matrices as [r, h, m, k, v]."""
    (query, key, value, log_decay, rate), links = inputs
    sees, reads, ends = (x[:, :, None] for x in links)
    precision = _precision_for(value.dtype)
    times = functools.partial(jnp.matmul, precision=precision)
    query, key = _unit(query) * query.shape[-1] ** -0.5, _unit(key)
    products = times(query, key.mT), times(key, key.mT)
    share = value.shape[2] // key.shape[2]
    query, key, scores, overlaps = (jnp.repeat(x, share, axis=2) for x in (query, key, *products))

    # Only what a token sees is summed, so that other documents cannot even change its rounding.
    faded = jnp.where(sees, log_decay[..., None, :], 0).sum(axis=-1)
    decays = jnp.exp(jnp.where(sees, faded[..., None] - faded[..., None, :], -jnp.inf))
    # A token's correction depends on the earlier ones. This maps errors to corrections.
    below = jnp.tril(rate[..., None] * overlaps * decays, -1)
    solved = _inverse(precision, below) * rate[..., None, :]
    entering = jnp.exp(faded)[..., None] * reads  # [r, c, h, i, m]
    kept = jnp.where(ends[..., None], entering[..., None, :, :], 0).sum(axis=-2)
    kept += ~ends.any(axis=-1, keepdims=True) * jnp.eye(ends.shape[-2], dtype=kept.dtype)
    leaving = jnp.where(ends[..., None], decays[..., None, :, :], 0).sum(axis=-2)
    chunks = _Chunks(query, key, value, scores * decays, solved, entering, kept, leaving)
    return carry(precision, carried, chunks)


def _one_by_one(precision: Any, carried: Array, chunks: _Chunks) -> tuple[Array, Array]:
    """Takes the fewest FLOPs, in a dozen small kernels for each chunk."""
    times, einsum = (functools.partial(f, precision=precision) for f in (jnp.matmul, jnp.einsum))

    def through_chunk(carried: Array, chunk: Any) -> tuple[Array, Array]:
        query, key, value, scores, solved, entering, kept, leaving = chunk

        read = einsum("rhik,rhmkv->rhmiv", jnp.concatenate([key, query], axis=2), carried)
        expected, recalled = (
            (entering.mT[..., None] * x).sum(axis=2) for x in jnp.split(read, 2, 3)
        )
        corrections = times(solved, value - expected)
        results = recalled + times(scores, corrections)
        written = einsum("rhmik,rhiv->rhmkv", leaving[..., None] * key[:, :, None], corrections)
        carried = (kept[..., None, None] * carried[:, :, None]).sum(axis=3) + written
        return by_rows(carried), results.astype(value.dtype)

    carried, results = jax.lax.scan(through_chunk, carried, [x.swapaxes(0, 1) for x in chunks])
    return carried, results.swapaxes(0, 1)


def _all_at_once(precision: Any, carried: Array, chunks: _Chunks) -> tuple[Array, Array]:
    """Leaves one product for each chunk in the loop, and does the rest for all chunks together.

    With a head's matrices one below the other as S, a chunk's corrections are `fresh - recall @ S`.
    So it turns S into `kept @ S - erased @ S + written`.
    """
    times = functools.partial(jnp.matmul, precision=precision)

    def for_each_matrix(shares: Array, x: Array) -> Array:
        return (shares[..., None] * x[..., None, :]).reshape(*x.shape[:-1], -1)

    fresh = times(chunks.solved, chunks.value)
    recall = times(chunks.solved, for_each_matrix(chunks.entering, chunks.key))
    writing = for_each_matrix(chunks.leaving.mT, chunks.key).mT
    steps = (x.swapaxes(0, 1) for x in (chunks.kept, times(writing, recall), times(writing, fresh)))
    last, states = _carry(
        precision, carried.reshape(*carried.shape[:2], -1, fresh.shape[-1]), *steps
    )
    states = states.swapaxes(0, 1)
    results = times(for_each_matrix(chunks.entering, chunks.query), states)
    results += times(chunks.scores, fresh - times(recall, states))
    return last.reshape(carried.shape), results.astype(chunks.value.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _carry(precision: Any, first: Array, *steps: Array) -> tuple[Array, Array]:
    """Returns the last S, and the one that enters each chunk. The chunks are the first axis."""
    return _linear_scan(precision, first, *steps, reverse=False)


def _linear_scan(precision: Any, first: Array, *steps: Array, reverse: bool) -> tuple[Array, Array]:
    def step(state: Array, chunk: Any) -> tuple[Array, Array]:
        kept, erased, written = (x.mT if reverse and x is not chunk[2] else x for x in chunk)
        # Elementwise, since a product in TF32 would round all of S again in every chunk.
        by_level = state.reshape(*kept.shape[:-2], 1, kept.shape[-1], -1)
        faded = (kept[..., None] * by_level).sum(axis=-2).reshape(state.shape)
        return by_rows(faded + written - jnp.matmul(erased, state, precision=precision)), state

    return jax.lax.scan(step, first, steps, reverse=reverse)


def _carry_and_keep(precision: Any, first: Array, *steps: Array) -> Any:
    last, states = _carry(precision, first, *steps)
    return (last, states), (*steps[:2], states)


def _carry_back(precision: Any, saved: Any, slopes: tuple[Array, Array]) -> tuple[Array, ...]:
    """The same loop with transposed matrices. JAX's own would keep the other products in it."""
    (kept, erased, states), (by_last, by_states) = saved, slopes
    by_first, by_next = _linear_scan(precision, by_last, kept, erased, by_states, reverse=True)
    after, before = (x.reshape(*kept.shape[:-1], -1) for x in (by_next, states))
    by_kept = (after[..., None, :] * before[..., None, :, :]).sum(axis=-1)
    return by_first, by_kept, -jnp.matmul(by_next, states.mT, precision=precision), by_next


_carry.defvjp(_carry_and_keep, _carry_back)


def _error(dtype: Any) -> float:
    """Tries a trunk with two branches, whose memory outlasts its chunks."""
    places = jnp.arange(600)[None]
    parents = jnp.where(places == 400, 199, places - 1)
    order = Order.of(Forest(places, places < 0, places, parents, levels=2))
    fading, rate = (jax.nn.sigmoid(x) for x in trials.normal("f4", *[(1, 600, 2)] * 2))
    tokens = Tokens(*trials.normal(dtype, *[(1, 600, 2, 128)] * 3), -fading / 50, rate)  # type: ignore[call-arg]
    paths = (functools.partial(delta_rule, order=order, memory=None, at_once=x) for x in (1, 0))
    return trials.largest_error(*paths, tokens)


AT_ONCE = trials.Trial("The delta rule for all chunks at once", _error)
