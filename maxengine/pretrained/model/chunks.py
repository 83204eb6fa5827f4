"""The gated delta rule on chunks of tokens, each of which solves a triangular system.

In the formulas, r counts rows, c chunks, h heads, i and j a chunk's tokens, k and v the features of
keys and values, and m and n the matrices that are carried from one chunk to the next.

The matrices are in float32, and each product names its precision, since an accelerator's default is
lower: see `_precision_for`.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from maxengine.pretrained.model.device import by_rows
from maxengine.pretrained.model.remat import PRODUCT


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
    inverse = checkpoint_name(_inverse(precision, *inputs), PRODUCT)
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


def through_chunks(carry: Any, carried: Array, inputs: Any) -> Any:
    """Returns the matrices after these chunks, and what their tokens read.

    Args:
      carry: `one_by_one` or `all_at_once`.
      carried: The matrices, as [r, h, m, k, v].
      inputs: The `Tokens` as [r, c, h, i, ...], and their links.
    """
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


def one_by_one(precision: Any, carried: Array, chunks: _Chunks) -> tuple[Array, Array]:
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


def all_at_once(precision: Any, carried: Array, chunks: _Chunks) -> tuple[Array, Array]:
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

    return jax.lax.scan(step, first, steps, reverse=reverse, unroll=2)


def _carry_and_keep(precision: Any, first: Array, *steps: Array) -> Any:
    last, states = (checkpoint_name(x, PRODUCT) for x in _carry(precision, first, *steps))
    return (last, states), (*steps[:2], states)


def _carry_back(precision: Any, saved: Any, slopes: tuple[Array, Array]) -> tuple[Array, ...]:
    """The same loop with transposed matrices. JAX's own would keep the other products in it."""
    (kept, erased, states), (by_last, by_states) = saved, slopes
    by_first, by_next = _linear_scan(precision, by_last, kept, erased, by_states, reverse=True)
    after, before = (x.reshape(*kept.shape[:-1], -1) for x in (by_next, states))
    by_kept = (after[..., None, :] * before[..., None, :, :]).sum(axis=-1)
    return by_first, by_kept, -jnp.matmul(by_next, states.mT, precision=precision), by_next


_carry.defvjp(_carry_and_keep, _carry_back)
