"""Skips a step whose loss or gradient norm is far above those of recent steps."""

import jax.numpy as jnp

from maxengine._device.guards.guard import Evidence, Finding, Guard, Report, Setup
from maxengine._numerics.metrics import SkipReason
from maxengine._numerics.spikes import Window, judge, no_origin
from maxengine._runtime.graph import Values


def memory(setup: Setup) -> Values:
    rule = setup.options.skip_spikes
    window = Window.empty(rule.interval if rule else 0)
    return {"window": window.values, "recorded": window.recorded, "origin": no_origin()}


def check(step: Evidence, memory: Values) -> tuple[Finding, Values]:
    rule = step.structure.options.skip_spikes
    if rule is None:
        return Finding(0), {}
    window, norm = Window(memory["window"], memory["recorded"]), jnp.sqrt(step.squared_norm)
    loss, origin = step.loss.value, memory["origin"]
    reason, limit, window, origin = judge(rule, window, origin, loss, norm, step.cleared)
    remembered = {"window": window.values, "recorded": window.recorded, "origin": origin}
    return Finding(reason, limit=limit), remembered


def explain(report: Report) -> str:
    is_loss = report.reason == SkipReason.LOSS_SPIKE
    value = f"loss {report.loss:.5g}" if is_loss else f"gradient norm {report.norm:.5g}"
    return f"the {value} is over its limit of {report.limit:.5g}"


GUARD = Guard(check, explain, memory)
