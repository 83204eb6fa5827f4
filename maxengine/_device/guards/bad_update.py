"""Skips a step whose update would leave a weight or the optimizer's state NaN or infinite."""

import functools

import jax
import jax.numpy as jnp

from maxengine._device.guards.guard import Evidence, Finding, Guard, Report
from maxengine._device.guards.nonfinite import turned_nonfinite
from maxengine._numerics.metrics import SkipReason
from maxengine._runtime.graph import Values
from maxengine._runtime.layout import weight_finder
from maxengine._runtime.state import AVERAGE


def check(step: Evidence, memory: Values) -> tuple[Finding, Values]:
    if not step.structure.options.check_updates:
        return Finding(0), {}
    new, weight_behind = step.dry_run(), weight_finder(step.structure.paths, step.state.weights)
    # A weight and its moments are tested together, and as bytes. On a CPU, a reduction of booleans
    # for each takes three times as long.
    flags: dict[str, list[jax.Array]] = {}
    for name, old in (step.state.weights | step.state.optimizer).items():
        if not name.startswith(AVERAGE):  # It lies between weights that are finite.
            for flag in turned_nonfinite(old, new[name]):
                weight = weight_behind(name, flag)
                flags.setdefault(weight or name, []).append(flag if weight else flag.any())
    spoiled, culprit = step.first(
        {
            name: functools.reduce(jnp.logical_or, parts).astype(jnp.uint8).max(initial=0) > 0
            for name, parts in flags.items()
        }
    )
    return Finding(jnp.where(spoiled, int(SkipReason.BAD_UPDATE), 0), culprit=culprit), {}


def explain(report: Report) -> str:
    return "the gradients are finite, but the optimizer's update is not"


GUARD = Guard(check, explain)
