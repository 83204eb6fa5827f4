"""Skips a step whose loss, gradients or new statistics are NaN or infinite."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from maxengine._device.guards.guard import Evidence, Finding, Guard, Report
from maxengine._numerics.metrics import SkipReason
from maxengine._numerics.norm import PyTree
from maxengine._runtime.graph import Values


def turned_nonfinite(old: PyTree, new: PyTree) -> list[Array]:
    """Returns, for each array of floats, where `new` has a NaN or an Inf and `old` had none."""
    pairs = zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True)
    floats = [(x, y) for x, y in pairs if jnp.issubdtype(x.dtype, jnp.inexact)]
    return [jnp.isfinite(x) & ~jnp.isfinite(y) for x, y in floats]


def check(step: Evidence, memory: Values) -> tuple[Finding, Values]:
    # A huge input can overflow a variance or an fp8 maximum and still give a finite loss.
    old = step.state.flat()
    flags = {n: [x.any() for x in turned_nonfinite(old[n], new)] for n, new in step.writes.items()}
    spoiled, culprit = step.first({name: jnp.array(each).any() for name, each in flags.items()})
    good_gradients = jnp.isfinite(step.squared_norm)
    good = good_gradients & jnp.isfinite(step.loss.value) & jnp.isfinite(step.loss.weight)
    reason = jnp.where(good & ~spoiled, 0, int(SkipReason.NONFINITE))
    return Finding(reason, culprit=jnp.where(good_gradients, culprit, -1)), {}


def explain(report: Report) -> str:
    if math.isfinite(report.loss) and math.isfinite(report.norm):
        return "the loss's weight, or state that the loss changed, is not finite"
    numbers = f"the loss is {report.loss:.5g} and the gradient norm {report.norm:.5g}"
    return f"{numbers}; both must be finite"


GUARD = Guard(check, explain)
