"""Splits a batch, loops over its parts, and puts their outputs back together."""

import functools
import math
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from maxengine._numerics.metrics import is_reduction, reduce_stack
from maxengine._numerics.norm import PyTree
from maxengine._state.batch import Batch
from maxengine._state.graph import Values, is_key
from maxengine._step.structure import Structure

# Takes the engine's structure and values, a carry and a batch. Returns the values that it wrote,
# the next carry and its outputs.
Body: TypeAlias = Callable[[Structure, Values, PyTree, Batch], tuple[Values, PyTree, PyTree]]


def scan_batches(
    structure: Structure, body: Body, values: Values, carry: PyTree, batches: Batch
) -> tuple[Values, PyTree, PyTree]:
    """Scans `body` over stacked batches. Each sees what those before it wrote."""
    # The scan carries only what `body` writes, or it would copy the frozen weights. Under jit,
    # finding out what is written does not trace the loss a second time.
    once = jax.jit(functools.partial(body, structure), inline=True)
    written = {name: values[name] for name in once.eval_shape(values, carry, batches.at(0))[0]}

    def advance(before: tuple[Values, PyTree], leaves: list[Array | None]) -> tuple[PyTree, PyTree]:
        written, carry, outputs = once(values | before[0], before[1], batches.filled(leaves))
        return (written, carry), outputs

    stacks = [x if jnp.ndim(x) else None for x in batches.leaves]
    (written, carry), outputs = jax.lax.scan(advance, (written, carry), stacks)
    return written, carry, outputs


def scan_microbatches(
    structure: Structure, body: Body, values: Values, carry: PyTree, batch: Batch
) -> tuple[Values, PyTree, PyTree]:
    """Runs `body` on each microbatch. Reductions are combined, and rows put back in order."""
    placement, rows = structure.placement, math.gcd(*batch.row_counts)
    count = count_microbatches(rows, structure.options.num_microbatches)
    if count == 1:
        batch = placement.pin(batch, jax.tree.map(placement.spec_of_field, batch))
        return body(structure, values, carry, batch)

    def split(x: Array) -> Array:
        if not jnp.ndim(x):  # One key for all would give each microbatch the same noise.
            return jax.random.split(x, count) if is_key(x) else x
        x = jnp.asarray(x)
        # Microbatch i takes rows i, i + count, ..., so each device keeps the rows that it has.
        stacked = x.reshape(x.shape[0] // count, count, *x.shape[1:]).swapaxes(0, 1)
        return placement.pin(stacked, PartitionSpec(None, *placement.spec_of_field(x)))

    stacked = Batch([split(x) for x in batch.leaves], batch.treedef, stacked=True)
    written, carry, outputs = scan_batches(structure, body, values, carry, stacked)
    return written, carry, jax.tree.map(_join, outputs, is_leaf=is_reduction)


def count_microbatches(rows: int, most: int) -> int:
    """Returns the largest number of microbatches, up to `most`, that splits these rows.

    It does not depend on the mesh, since a loss that compares rows depends on the split.
    """
    return max(n for n in range(1, most + 1) if rows % n == 0)


def _join(x: PyTree) -> PyTree:
    if is_reduction(x):
        return reduce_stack(x)
    return x.swapaxes(0, 1).reshape(x.shape[0] * x.shape[1], *x.shape[2:])
