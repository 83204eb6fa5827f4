"""Scores tokens from hidden states a chunk at a time, so that all logits never exist at once.

On each device the scored tokens move to the front, and a loop covers only the chunks that they
fill. JAX cannot differentiate a loop of unknown length, so the backward pass is written out.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from maxengine._forest import take
from maxengine._sharding.axes import Axes, shards_along
from maxengine.post_training._tokens import PyTree

Scores: TypeAlias = tuple[Array, Array, Array]  # As `score_logits` returns them.
Score: TypeAlias = Callable[[Array, Array], Scores]  # Of hidden states and targets.

# The bytes of one chunk's logits on a device. A CPU wants them near its caches, and an accelerator
# wants enough tokens to be worth reading the head for.
_BUDGETS = {"cpu": 64 * 2**20}
_ACCELERATOR_BUDGET = 512 * 2**20


class Sharing(NamedTuple):
    """How the devices share the work.

    Attributes:
      number, axes: The rows are split into this many equal groups, along these axes of the mesh.
      head_axes: If the weights are sharded, the axes along which the head is split by vocabulary.
        Each chunk's tokens then go to all devices, which is far less than gathering the head.
    """

    number: int
    axes: tuple[str, ...]
    platform: str
    head_axes: tuple[str, ...]

    @classmethod
    def of(cls, rows: int, mesh: jax.sharding.Mesh | None, has_split_head: bool) -> "Sharing":
        count = shards_along(axes := Axes.current().rows)
        platform = (jax.devices() if mesh is None else mesh.devices.flat)[0].platform
        head_axes = jax.sharding.get_abstract_mesh().auto_axes if has_split_head else ()
        return cls(1 if rows % count else count, axes, platform, tuple(head_axes) * (count > 1))

    @property
    def workers(self) -> int:
        """How many chunks are scored apart, each with a whole head."""
        return 1 if self.head_axes else self.number

    def on_each(self, fn: Callable[..., PyTree], *chunks: Array) -> PyTree:
        """Calls `fn` on each device's chunk, and joins the results along their first axis."""
        if self.workers == 1:
            return fn(*chunks)
        return jax.tree.map(lambda x: x[:, 0], jax.vmap(fn)(*(x[:, None] for x in chunks)))

    def zeros_on_each(self, x: Array) -> Array:
        """Returns a float32 sum for each device. A shared one would be reduced for every chunk."""
        zeros = jnp.zeros((self.workers, *x.shape), jnp.promote_types(x.dtype, "f4"))
        if self.workers == 1:
            return self.by_vocabulary(zeros[0])[None]
        spec = jax.P(self.axes, *[jax.P.UNCONSTRAINED] * x.ndim)
        return jax.lax.with_sharding_constraint(zeros, spec)

    def by_vocabulary(self, x: Array) -> Array:
        """Splits a matrix of a sharded head along its longer axis."""
        if not self.head_axes or jnp.ndim(x) != 2:
            return x
        spec = (self.head_axes, None) if x.shape[0] >= x.shape[1] else (None, self.head_axes)
        return jax.lax.with_sharding_constraint(x, jax.P(*spec))


class Scorer(NamedTuple):
    """Scores chunks of `size` tokens, given a device's function of `(head, hidden, targets)`."""

    one_shard: Callable[[Sequence[Array], Array, Array], Scores]
    devices: Sharing
    size: int

    def __call__(self, head: Sequence[Array], hidden: Array, targets: Array) -> Scores:
        return self.devices.on_each(functools.partial(self.one_shard, head), hidden, targets)


def score_in_chunks(
    score: Score, vocabulary: int, hidden: Array, targets: Array, devices: Sharing
) -> Scores:
    """Returns `score(hidden, targets)`, with zeros where a target is negative.

    Each token's scores must depend on its own hidden state alone.
    """
    if jax.sharding.get_abstract_mesh().explicit_axes:  # A gather could not say how to shard.
        ids = targets.reshape(hidden.shape[:2])
        scores = score(jnp.where(ids[..., None] >= 0, hidden, 0), jnp.maximum(ids, 0))
        return jax.tree.map(lambda x: _where_scored(x, targets), scores)
    shards, shape, width = devices.number, targets.shape, hidden.shape[-1]
    hidden, targets = hidden.reshape(shards, -1, width), targets.reshape(shards, -1)
    tokens = targets.shape[1]
    together = shards // devices.workers
    widest = max(vocabulary, together * width)  # A device's logits, or the tokens it is sent.
    fits = max(_BUDGETS.get(devices.platform, _ACCELERATOR_BUDGET) // (4 * widest), 1)
    # No more than an eighth, so that a batch with few scored tokens does little work in vain.
    size = min(1 << (fits.bit_length() - 1), max(128, tokens // 8), tokens)

    # The arrays that `score` reads become arguments, so that they can be differentiated.
    chunk = jax.ShapeDtypeStruct((together, size, width), hidden.dtype)
    traced = jax.make_jaxpr(lambda *inputs: score(*inputs))(chunk, targets[:together, :size])
    head = [devices.by_vocabulary(x) for x in traced.consts]

    def one_shard(head: Sequence[Array], hidden: Array, targets: Array) -> Scores:
        if devices.head_axes:
            hidden, targets = jax.lax.with_sharding_constraint((hidden, targets), jax.P())
        return tuple(jax.core.eval_jaxpr(traced.jaxpr, head, hidden, targets))  # type: ignore[return-value]

    scorer, scored = Scorer(one_shard, devices, size), targets >= 0
    counts = scored.sum(axis=1, keepdims=True)
    order = jnp.pad(jnp.argsort(~scored, axis=1, stable=True), [(0, 0), (0, -tokens % size)])
    # Spare slots repeat a scored token. Another, such as padding, might have logits of NaN.
    order = jnp.where(jnp.arange(order.shape[1]) < counts, order, order[:, :1])
    front = take(hidden, order), jnp.maximum(take(targets, order), 0)
    results = _loop(scorer, head, *front, (counts.max() + size - 1) // size)
    slots = jnp.maximum(jnp.cumsum(scored, axis=1) - 1, 0)
    return jax.tree.map(lambda x: _where_scored(take(x, slots), targets.reshape(shape)), results)


def _where_scored(x: Array, targets: Array) -> Array:
    return jnp.where(targets >= 0, x.reshape(targets.shape), jnp.zeros((), x.dtype))


def _over_chunks(
    fn: Callable[..., PyTree], size: int, chunks: Array, total: PyTree, *inputs: Array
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
    # The count of FLOPs reads this scope. As is usual, it takes every token to be scored.
    with jax.named_scope(f"up_to_{inputs[0].shape[1] // size}_times"):
        return jax.lax.fori_loop(0, chunks, body, (total, blank))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _loop(scorer: Scorer, head: list[Array], hidden: Array, ids: Array, chunks: Array) -> Scores:
    return _over_chunks(lambda *x: ((), scorer(head, *x)), scorer.size, chunks, (), hidden, ids)[1]


def _forward(scorer: Scorer, head: list[CustomVJPPrimal], *rest: CustomVJPPrimal) -> PyTree:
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
        scores, slopes = _loop(scorer, arrays, hidden, targets, chunks), None
    else:
        scores, slopes = _over_chunks(with_slopes, scorer.size, chunks, (), hidden, targets)[1]
    return scores, (arrays, trained, hidden, targets, chunks, slopes)


def _backward(scorer: Scorer, saved: PyTree, cotangents: Sequence[PyTree]) -> tuple[PyTree, ...]:
    arrays, trained, hidden, targets, chunks, slopes = saved
    used = {i: x for i, x in enumerate(cotangents[:2]) if not isinstance(x, SymbolicZero)}
    if slopes is not None and list(used) == [0]:
        return [None] * len(arrays), (used[0][..., None] * slopes).astype(hidden.dtype), None, None

    def gradients(hidden: Array, targets: Array, *weights: Array) -> tuple[PyTree, Array]:
        def total(trained: dict[int, Array], hidden: Array) -> Array:
            head = [trained.get(i, x) for i, x in enumerate(arrays)]
            scores = scorer.one_shard(head, hidden, targets)
            terms = (jnp.sum(scores[i] * x) for i, x in zip(used, weights, strict=True))
            return sum(terms, jnp.zeros((), scores[0].dtype))

        with jax.named_scope("rematted_computation"):  # JAX's name for what is computed again.
            value, pull_back = jax.vjp(total, trained, hidden)
        by_head, by_hidden = pull_back(jnp.ones_like(value))
        return jax.tree.map(lambda x: x[None], by_head), by_hidden

    on_each = functools.partial(scorer.devices.on_each, gradients)
    zeros, inputs = jax.tree.map(scorer.devices.zeros_on_each, trained), (hidden, targets)
    sums, slopes = _over_chunks(on_each, scorer.size, chunks, zeros, *inputs, *used.values())
    sums = {i: x.sum(axis=0).astype(arrays[i].dtype) for i, x in sums.items()}
    return [sums.get(i) for i in range(len(arrays))], slopes, None, None


_loop.defvjp(_forward, _backward, symbolic_zeros=True)
