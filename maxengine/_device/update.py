"""The second half of a step: the norm, the guards, clipping and the conditional update."""

import functools
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from maxengine._device.accumulator import Accumulator
from maxengine._device.averaging import move_average, start_average
from maxengine._device.guards.guard import Evidence, Report
from maxengine._device.guards.skip_state import judge
from maxengine._device.norm import measure
from maxengine._device.optimizer import optimize, without_unused
from maxengine._device.structure import Structure
from maxengine._numerics.metrics import StepMetrics
from maxengine._numerics.norm import PyTree, clip_scale, rescale
from maxengine._runtime.graph import Values
from maxengine._runtime.state import State

# A step's metrics, its report, and its gradients.
Taken: TypeAlias = tuple[StepMetrics, Report, Accumulator | None]


def update(
    structure: Structure, state: State, total: Accumulator, loss_at: Callable[[Values], Array]
) -> tuple[State, Taken]:
    """Applies `total`, unless a guard objects. Then only the clock and the guards move."""
    with jax.named_scope("norm"):
        loss, grads, writes = total.finish(structure, state)
        grads = without_unused(structure, state.flat(), grads, loss_at)
        squared_norm, largest_gradient = measure(structure, grads)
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
        report, remembered = judge(evidence, largest_gradient)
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
