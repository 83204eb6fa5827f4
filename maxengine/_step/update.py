"""The second half of a step: the norm, the guards, clipping and the conditional update."""

import functools
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from maxengine._numerics.metrics import StepMetrics
from maxengine._numerics.norm import PyTree, clip_scale, rescale, squared_norms
from maxengine._sharding.axes import axes_of
from maxengine._state.graph import Values
from maxengine._state.state import State
from maxengine._step.accumulator import Accumulator
from maxengine._step.averaging import move_average, start_average
from maxengine._step.evidence import Evidence, Report
from maxengine._step.optimizer import optimize, without_unused
from maxengine._step.skip_state import ask_guards
from maxengine._step.structure import Structure

# A step's metrics, its report, and its gradients.
StepResult: TypeAlias = tuple[StepMetrics, Report, Accumulator | None]


def update(
    structure: Structure, state: State, total: Accumulator, loss_at: Callable[[Values], Array]
) -> tuple[State, StepResult]:
    """Applies `total`, unless a guard objects. Then only the clock and the guards move."""
    with jax.named_scope("norm"):
        loss, grads, writes = total.finish(structure, state)
        grads = without_unused(structure, state.flat(), grads, loss_at)
        squared_norm, largest_gradient = _measure_gradients(structure, grads)
        norm = jnp.sqrt(squared_norm)
        scale = clip_scale(norm, structure.options.clip_norm)
    values = state.flat()
    before = state.weights | state.optimizer | {name: values[name] for name in writes}
    before |= structure.pin(start_average(structure, before))

    def clipped(grads: PyTree) -> PyTree:
        return grads if structure.options.clip_norm is None else rescale(grads, scale)

    def apply(old: Values, grads: Values = grads) -> Values:
        new = old | writes | optimize(structure, old | writes, grads, clipped, loss.value, loss_at)
        counted = {"optimizer.step": old["optimizer.step"] + 1}
        return new | move_average(structure, new) | counted

    @functools.cache
    def dry_run() -> Values:
        # Zeros stand in for gradients that are not finite, on which a search might never end.
        # With a literal 0, XLA's GPU compiler may hold an array of them as large as an embedding.
        ok = jnp.isfinite(squared_norm)
        return apply(before, jax.tree.map(lambda x: jnp.where(ok, x, ok.astype(x.dtype)), grads))

    with jax.named_scope("guards"):
        evidence = Evidence(structure, state, loss, squared_norm, writes, dry_run)
        report, remembered = ask_guards(evidence, largest_gradient)
        skip = jnp.not_equal(report.reason, 0)
    with jax.named_scope("update"):
        if structure.branches:
            # With the old state passed through the false branch, XLA's CPU compiler works in
            # place. `where`, a cond around less, or swapped branches copy the state.
            # Both are pinned, or ZeRO-1 would shard the weights too.
            after = jax.lax.cond(~skip, lambda x: structure.pin(apply(x)), structure.pin, before)
        else:
            after = jax.tree.map(lambda old, x: jnp.where(skip, old, x), before, dry_run())
            # Under ZeRO-1 each device selects in its own part, and the result is gathered.
            after |= structure.pin_gradients({name: after[name] for name in grads})
            after = structure.pin(after)

    if structure.learning_rate is not None:
        report = report._replace(learning_rate=after[structure.learning_rate].mean())
    step, reason = remembered["step"], jnp.asarray(report.reason, jnp.int32)
    metrics = StepMetrics(step, loss.value, norm, scale, loss.weight, skip, reason, total.aux)
    return state.replace(after | remembered), (metrics, report, total.with_(writes={}, aux={}))


def _measure_gradients(structure: Structure, grads: Values) -> tuple[Array, Array]:
    """Returns the squared global norm, and the index of the weight to blame for it.

    That is the weight with the largest gradient, or the first whose gradient is not finite.
    """
    names = list(structure.names.weights)
    specs = [structure.gradient_specs.get(name) for name in names]
    axes = tuple(sorted({axis for spec in jax.tree.leaves(specs) for axis in axes_of(spec)}))

    def first_replica(x: Array, spec: PartitionSpec) -> Array:
        replicas = tuple(axis for axis in axes if axis not in axes_of(spec))
        return jnp.where(jax.lax.axis_index(replicas) == 0, x, 0) if replicas else x

    def over_devices(shards: PyTree) -> Array:
        return jax.lax.psum(squared_norms(jax.tree.map(first_replica, shards, specs)), axes)

    trees = [grads[name] for name in names]
    if axes:  # One collective. Left to itself, the partitioner makes one for each weight.
        squares = jax.shard_map(over_devices, in_specs=(specs,), out_specs=PartitionSpec())(trees)
    else:
        squares = squared_norms(trees)
    return squares.sum(), structure.indices_of(names)[squares.argmax()]
