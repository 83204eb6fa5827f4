"""The second half of a step: the norm, the guards, clipping and the conditional update."""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from maxengine._device.accumulator import Accumulator
from maxengine._device.graph import Values
from maxengine._device.guards.guard import Evidence, Report
from maxengine._device.guards.skip_state import judge
from maxengine._device.norm import measure
from maxengine._device.optimizer import optimize
from maxengine._device.state import State
from maxengine._device.structure import Structure
from maxengine._numerics.metrics import StepMetrics
from maxengine._numerics.norm import PyTree, clip_scale, rescale

# A step's metrics, its report, and its gradients.
Taken: TypeAlias = tuple[StepMetrics, Report, Accumulator | None]


def update(
    structure: Structure, state: State, total: Accumulator, loss_at: Callable[[Values], Array]
) -> tuple[State, Taken]:
    """Applies `total`, unless a guard objects. Then only the clock and the guards move."""
    grads, writes = total.finish(state)
    with jax.named_scope("norm"):
        squared_norm, largest_gradient = measure(structure, grads)
        norm = jnp.sqrt(squared_norm)
        scale = clip_scale(norm, structure.clip_norm)

    def clipped(grads: PyTree) -> PyTree:
        return grads if structure.clip_norm is None else rescale(grads, scale)

    def apply(old: Values) -> Values:
        new = writes | optimize(structure, old | writes, grads, clipped, total.loss.value, loss_at)
        new["optimizer.step"] = old["optimizer.step"] + 1
        # Both branches must agree on dtypes. Unpinned, ZeRO-1 would shard the weights too.
        return structure.pin(jax.tree.map(_with_dtype_of, old, old | new))

    with jax.named_scope("guards"):
        evidence = Evidence(structure, state, total.loss, squared_norm, writes)
        report, remembered = judge(evidence, largest_gradient)
        skip = jnp.not_equal(report.reason, 0)
    with jax.named_scope("update"):
        values = state.flat()
        old = state.weights | state.optimizer | {name: values[name] for name in writes}
        # One cond around the whole update, with the old state passed through its false branch,
        # lets XLA work in place. `where`, a cond around less, or swapped branches copy the state.
        new = jax.lax.cond(~skip, apply, structure.pin, old)

    if structure.learning_rate is not None:
        report = report._replace(learning_rate=new[structure.learning_rate].mean())
    step, loss, reason = remembered["step"], total.loss, jnp.asarray(report.reason, jnp.int32)
    metrics = StepMetrics(step, loss.value, norm, scale, loss.weight, skip, reason, total.aux)
    return state.replace(new | remembered), (metrics, report, total.with_(writes={}, aux={}))


def _with_dtype_of(old: Array, new: Array) -> Array:
    return new if getattr(new, "dtype", None) == old.dtype else jnp.asarray(new, old.dtype)
