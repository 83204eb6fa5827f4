"""Skips a step whose update would leave a weight or the optimizer's state NaN or infinite."""

import jax.numpy as jnp

from maxengine._device.graph import Values
from maxengine._device.guards.guard import Evidence, Finding, Guard, Report
from maxengine._device.guards.nonfinite import newly_nonfinite
from maxengine._numerics.metrics import SkipReason


def check(step: Evidence, memory: Values) -> tuple[Finding, Values]:
    if not step.structure.fixed.check_updates:
        return Finding(0), {}
    old, new = step.state.weights | step.state.optimizer, step.dry_run()
    spoiled, culprit = step.first({name: newly_nonfinite(x, new[name]) for name, x in old.items()})
    return Finding(jnp.where(spoiled, int(SkipReason.BAD_UPDATE), 0), culprit=culprit), {}


def explain(report: Report) -> str:
    return "the gradients are finite, but the optimizer's update is not"


GUARD = Guard(check, explain)
