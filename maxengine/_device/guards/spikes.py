"""Skips a step whose loss or gradient norm is far above those of recent steps."""

import jax.numpy as jnp

from maxengine._device.guards.guard import Evidence, Finding, Guard, Report, Setup
from maxengine._numerics.metrics import SkipReason
from maxengine._numerics.spikes import Window, judge
from maxengine._runtime.graph import Values


def memory(setup: Setup) -> Values:
    rule = setup.options.skip_spikes
    window = Window.empty(rule.interval if rule else 0)
    return {"window": window.values, "recorded": window.recorded}


def check(step: Evidence, memory: Values) -> tuple[Finding, Values]:
    if (rule := step.structure.options.skip_spikes) is None:
        return Finding(0), {}
    window, norm = Window(memory["window"], memory["recorded"]), jnp.sqrt(step.squared_norm)
    reason, limit, window = judge(rule, window, step.loss.value, norm, step.cleared)
    return Finding(reason, limit=limit), {"window": window.values, "recorded": window.recorded}


def explain(report: Report) -> str:
    is_loss = report.reason == SkipReason.LOSS_SPIKE
    value = f"loss {report.loss:.5g}" if is_loss else f"gradient norm {report.norm:.5g}"
    return f"the {value} is over its limit of {report.limit:.5g}"


GUARD = Guard(check, explain, memory)
