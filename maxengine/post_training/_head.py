"""Scores tokens from hidden states a chunk at a time, so that the logits are never whole.

On each device the scored tokens move to the front, and a loop covers only the chunks that they
fill. JAX cannot differentiate a loop of unknown length, so the backward pass is written out.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from maxengine.post_training._tokens import PyTree, score_logits

Scores: TypeAlias = tuple[Array, Array, Array]  # As `score_logits` returns them.
Scorer: TypeAlias = Callable[[Sequence[Array], Array, Array], Scores]  # Of (head, hidden, targets).

# The bytes of one chunk's logits on a device. A CPU wants them near its caches, and an accelerator
# wants enough tokens to be worth reading the head for.
_BUDGETS = {"cpu": 64 * 2**20}
_ACCELERATOR_BUDGET = 512 * 2**20


def score_in_chunks(
    project: Callable[[Array], Array], hidden: Array, targets: Array, shards: int, platform: str
) -> Scores:
    """Returns what `score_all(project(hidden), targets)` would.

    Args:
      shards: Into how many equal groups the devices split the rows. No token leaves its group.
    """
    shape, width = targets.shape, hidden.shape[targets.ndim :]
    hidden, targets = hidden.reshape(shards, -1, *width), targets.reshape(shards, -1)
    tokens = targets.shape[1]

    def chunk_like(size: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((shards, size, *width), hidden.dtype)

    vocabulary = jax.eval_shape(lambda x: project(x), chunk_like(1)).shape[-1]
    fits = max(_BUDGETS.get(platform, _ACCELERATOR_BUDGET) // (4 * vocabulary), 1)
    # No more than an eighth, so that a batch with few scored tokens does little work in vain.
    size = min(1 << (fits.bit_length() - 1), max(128, tokens // 8), tokens)
    # The arrays that `project` reads become arguments, so that they can be differentiated.
    traced = jax.make_jaxpr(lambda x: project(x))(chunk_like(size))

    def scorer(head: Sequence[Array], hidden: Array, targets: Array) -> Scores:
        return score_logits(jax.core.eval_jaxpr(traced.jaxpr, head, hidden)[0], targets)

    scored = targets >= 0
    counts = scored.sum(axis=1, keepdims=True)
    order = jnp.pad(jnp.argsort(~scored, axis=1, stable=True), [(0, 0), (0, -tokens % size)])
    # Spare slots repeat a scored token. Another, such as padding, might have logits of NaN.
    order = jnp.where(jnp.arange(order.shape[1]) < counts, order, order[:, :1])
    take = jax.vmap(lambda rows, indices: rows[indices])
    front = take(hidden, order), jnp.maximum(take(targets, order), 0)
    results = _loop(scorer, size, list(traced.consts), *front, (counts.max() + size - 1) // size)
    slots = jnp.maximum(jnp.cumsum(scored, axis=1) - 1, 0)
    logprobs, entropy, correct = (
        jnp.where(scored, take(x, slots), jnp.zeros((), x.dtype)).reshape(shape) for x in results
    )
    return logprobs, entropy, correct


def _over_chunks(
    fn: Callable[..., tuple[PyTree, PyTree]],
    size: int,
    chunks: Array,
    total: PyTree,
    *inputs: Array,
) -> tuple[PyTree, PyTree]:
    """Calls `fn` on the first chunks of `inputs`. Sums its first results and joins its second."""

    def chunk(index: Array | int) -> list[Array]:
        return [jax.lax.dynamic_slice_in_dim(x, index * size, size, axis=1) for x in inputs]

    def body(index: Array, carry: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
        def insert(whole: Array, part: Array) -> Array:
            return jax.lax.dynamic_update_slice_in_dim(whole, part, index * size, axis=1)

        terms, parts = fn(*chunk(index))
        return jax.tree.map(jnp.add, carry[0], terms), jax.tree.map(insert, carry[1], parts)

    like = jax.eval_shape(fn, *chunk(0))[1]
    blank = jax.tree.map(lambda x: jnp.zeros((*inputs[0].shape[:2], *x.shape[2:]), x.dtype), like)
    return jax.lax.fori_loop(0, chunks, body, (total, blank))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _loop(
    scorer: Scorer, size: int, head: list[Array], hidden: Array, targets: Array, chunks: Array
) -> Scores:
    return _over_chunks(lambda *x: ((), scorer(head, *x)), size, chunks, (), hidden, targets)[1]


def _forward(
    scorer: Scorer, size: int, head: list[CustomVJPPrimal], *rest: CustomVJPPrimal
) -> tuple[Scores, PyTree]:
    arrays, (hidden, targets, chunks) = [x.value for x in head], [x.value for x in rest]
    trained = {index: x.value for index, x in enumerate(head) if x.perturbed}

    def with_slopes(hidden: Array, targets: Array) -> tuple[tuple[()], tuple[Scores, Array]]:
        def total(hidden: Array) -> tuple[Array, Scores]:
            scores = scorer(arrays, hidden, targets)
            return scores[0].sum(), scores

        slopes, scores = jax.grad(total, has_aux=True)(hidden)
        return (), (scores, slopes)

    # A token's log-probability depends on its own hidden state alone. With a frozen head, that
    # slope is all that any loss needs, and the logits need not be computed again.
    if trained:
        scores, slopes = _loop(scorer, size, arrays, hidden, targets, chunks), None
    else:
        scores, slopes = _over_chunks(with_slopes, size, chunks, (), hidden, targets)[1]
    return scores, (arrays, trained, hidden, targets, chunks, slopes)


def _backward(
    scorer: Scorer, size: int, saved: PyTree, cotangents: Sequence[PyTree]
) -> tuple[PyTree, ...]:
    arrays, trained, hidden, targets, chunks, slopes = saved
    used = {i: x for i, x in enumerate(cotangents[:2]) if not isinstance(x, SymbolicZero)}
    if slopes is not None and list(used) == [0]:
        scale = used[0].reshape(*targets.shape, *[1] * (hidden.ndim - 2))
        return [None] * len(arrays), (scale * slopes).astype(hidden.dtype), None, None

    def gradients(hidden: Array, targets: Array, *weights: Array) -> tuple[PyTree, Array]:
        def total(trained: dict[int, Array], hidden: Array) -> Array:
            scores = scorer([trained.get(i, x) for i, x in enumerate(arrays)], hidden, targets)
            terms = (jnp.sum(scores[i] * x) for i, x in zip(used, weights, strict=True))
            return sum(terms, jnp.zeros((), scores[0].dtype))

        return jax.grad(total, (0, 1))(trained, hidden)

    # Summed in at least float32, since a half-precision sum of many chunks stops growing.
    zeros = jax.tree.map(lambda x: jnp.zeros_like(x, jnp.promote_types(x.dtype, "f4")), trained)
    sums, slopes = _over_chunks(gradients, size, chunks, zeros, hidden, targets, *used.values())
    head = [sums[i].astype(x.dtype) if i in sums else None for i, x in enumerate(arrays)]
    return head, slopes, None, None


_loop.defvjp(_forward, _backward, symbolic_zeros=True)
