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

from maxengine._forest import Forest
from maxengine.pretrained.model.device import by_rows, is_cpu
from maxengine.pretrained.model.tiles import join, padded, split

CHUNK = 64
# The backward pass keeps the intermediates of only this many. On a CPU it is one, for its cache.
_CHUNKS_AT_ONCE = 16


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


def delta_rule(tokens: Tokens, order: Order, memory: Array | None) -> tuple[Array, Array]:
    """Returns what each token reads, and each row's matrices after its last token.

    Args:
      memory: [r, h, k, v], in float32. Each row's first text starts from it, if it is given.
    """
    rows, length, heads, features = tokens.value.shape
    size = min(CHUNK, length)
    spans = -(-length // (size * (1 if is_cpu() else _CHUNKS_AT_ONCE)))
    in_a_span = -(-length // (size * spans))
    links = _Links.of(order, size, spans * in_a_span * size)
    filled = padded(tokens, spans * in_a_span * size)
    chunks = jax.tree.map(lambda x: x.reshape(rows, -1, size, *x.shape[2:]).swapaxes(2, 3), filled)
    if memory is None:
        shape = rows, heads, tokens.key.shape[-1], features
        memory = jnp.zeros_like(tokens.rate, shape=shape)
    carried = jnp.repeat(memory[:, :, None], links.reads.shape[-1], axis=2)
    if spans == 1:
        carried, results = _through_chunks(carried, (chunks, links))
    else:
        by_span = split((chunks, links), in_a_span)
        carried, results = jax.lax.scan(jax.checkpoint(_through_chunks), carried, by_span)
        results = join(results)
    results = results.swapaxes(2, 3).reshape(rows, -1, heads, features)
    return by_rows(results[:, :length]), carried[:, :, 0]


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


def _through_chunks(carried: Array, inputs: tuple[Tokens, _Links]) -> tuple[Array, Array]:
    """Takes the tokens as [r, c, h, i, ...], and the matrices as [r, h, m, k, v]."""
    (query, key, value, log_decay, rate), links = inputs
    sees, reads, ends = (x[:, :, None] for x in links)
    precision = _precision_for(value.dtype)
    times, einsum = (functools.partial(f, precision=precision) for f in (jnp.matmul, jnp.einsum))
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

    by_chunk = query, key, value, scores * decays, solved, entering, kept, leaving
    carried, results = jax.lax.scan(through_chunk, carried, [x.swapaxes(0, 1) for x in by_chunk])
    return carried, results.swapaxes(0, 1)
