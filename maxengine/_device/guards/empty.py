"""Skips a step whose every row is masked, which would still apply momentum and weight decay."""

import jax.numpy as jnp

from maxengine._device.guards.guard import Evidence, Finding, Guard, Report
from maxengine._numerics.metrics import SkipReason
from maxengine._runtime.graph import Values


def check(step: Evidence, memory: Values) -> tuple[Finding, Values]:
    return Finding(jnp.where(step.loss.weight == 0, int(SkipReason.EMPTY), 0), harmless=True), {}


def explain(report: Report) -> str:
    return "the loss has a total weight of 0. Later empty steps are not logged"


GUARD = Guard(check, explain)
