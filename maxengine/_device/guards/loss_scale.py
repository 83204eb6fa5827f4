"""Finds the factor on the loss that keeps float16 gradients from vanishing or overflowing."""

import jax.numpy as jnp

from maxengine._device.guards.guard import Evidence, Finding, Guard, Report, Setup
from maxengine._numerics.metrics import SkipReason
from maxengine._runtime.graph import Values

_FIRST_SCALE = 2.0**15  # The largest power of two that float16 holds.
_LARGEST_SCALE = 2.0**32
_STEPS_BEFORE_DOUBLING = 2000


def memory(setup: Setup) -> Values:
    first = {"loss_scale": jnp.float32(_FIRST_SCALE), "steps_at_scale": jnp.int32(0)}
    return {} if setup.options.loss_scaling is False else first


def check(step: Evidence, memory: Values) -> tuple[Finding, Values]:
    if not step.structure.scales_loss:
        return Finding(0), {}
    scale, good = memory["loss_scale"], jnp.isfinite(step.squared_norm)
    # A loss that is not finite is the batch's fault, and so is an overflow with no scale left to
    # give up. Both are for the next guard, which warns.
    overflowed = ~good & jnp.isfinite(step.loss.value) & (scale > 1)
    steps = jnp.where(overflowed, 0, memory["steps_at_scale"] + good)
    doubles = steps >= _STEPS_BEFORE_DOUBLING
    scale = jnp.minimum(scale * jnp.where(overflowed, 0.5, 1.0 + doubles), _LARGEST_SCALE)
    finding = Finding(jnp.where(overflowed, int(SkipReason.NONFINITE), 0), harmless=True)
    return finding, {"loss_scale": scale, "steps_at_scale": jnp.where(doubles, 0, steps)}


def explain(report: Report) -> None:
    return None


GUARD = Guard(check, explain, memory)
