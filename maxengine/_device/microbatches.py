"""Runs a function over the microbatches of a batch, and puts the results together."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from maxengine._device.batch import Batch
from maxengine._device.graph import Values, is_key
from maxengine._device.plan import Plan
from maxengine._numerics.metrics import Mean

# Takes the engine's values and a microbatch. Returns a term for the caller to add up, a tree
# of Means and per-row arrays, and the values that it changed.
MicrobatchFunction = Callable[[Values, Batch], tuple[Any, Any, Values]]


def fitting_count(plan: Plan, batch: Batch) -> int:
    """Returns the largest number of microbatches, up to the engine's, that splits the batch."""
    rows = max(1, batch.rows // plan.placement.row_shards)
    return max(count for count in range(1, plan.num_microbatches + 1) if rows % count == 0)


def fold(
    plan: Plan,
    fn: MicrobatchFunction,
    values: Values,
    batch: Batch,
    count: int,
    total: Any = None,
    add: Callable[[Any, Any], Any] = lambda total, term: term,
) -> tuple[Any, Any, Values]:
    """Returns what `fn` would for the whole batch, with its terms added to `total`.

    Each microbatch sees the changes of those before it.
    """
    placement = plan.placement
    if count == 1:
        batch = placement.pin(batch, jax.tree.map(placement.spec_of_field, batch))
        term, outputs, changes = fn(values, batch)
        return add(total, term), outputs, changes

    def split(x: Any) -> Array | None:
        if not jnp.ndim(x):  # One key for all would give each microbatch the same noise.
            return jax.random.split(x, count) if is_key(x) else None
        x = jnp.asarray(x)
        # Microbatch i takes rows i, i + count, ..., so each device keeps the rows that it has.
        stacked = x.reshape(x.shape[0] // count, count, *x.shape[1:]).swapaxes(0, 1)
        return placement.pin(stacked, PartitionSpec(None, *placement.spec_of_field(x)))

    def with_scalars(parts: list[Array | None]) -> Batch:
        pairs = zip(parts, batch.leaves, strict=True)
        return batch.replace([scalar if part is None else part for part, scalar in pairs])

    def body(carry: tuple[Any, Values], parts: list[Array | None]) -> tuple[Any, Any]:
        total, state = carry
        term, outputs, changes = traced_once(values | state, with_scalars(parts))
        return (add(total, term), changes), outputs

    stacks = [split(x) for x in batch.leaves]
    # The scan has to know what `fn` changes. Under jit, finding out costs no second trace.
    traced_once = jax.jit(fn, inline=True)
    first = with_scalars(jax.tree.map(lambda x: x[0], stacks))
    state = {name: values[name] for name in traced_once.eval_shape(values, first)[2]}
    (total, changes), outputs = jax.lax.scan(body, (total, state), stacks)
    return total, jax.tree.map(_join, outputs, is_leaf=lambda x: isinstance(x, Mean)), changes


def _join(x: Any) -> Mean | Array:
    if isinstance(x, Mean):
        return Mean(x.total.sum(), x.weight.sum())
    return x.swapaxes(0, 1).reshape(x.shape[0] * x.shape[1], *x.shape[2:])
