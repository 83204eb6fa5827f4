"""Skips a step that would move the batch statistics far more than recent steps did.

BatchNorm hides a wrongly scaled input from the loss and the gradients, and keeps it in these.
"""

import jax
import jax.numpy as jnp

from maxengine._device.guards.guard import Evidence, Finding, Guard, Report, Setup
from maxengine._numerics.metrics import SkipReason
from maxengine._numerics.norm import PyTree, squared_norm, widen
from maxengine._runtime.graph import Values

# On a CNN, clean batches stay within 2.2 times the median, and inputs scaled by 4 exceed 8 times.
_TIMES_THE_MEDIAN = 5.0
# So that a lasting shift becomes normal once it fills a tenth of the window.
_TIMES_THE_TOP_TENTH = 2.0
_WARM_UP = 8  # A median needs far fewer steps than a standard deviation.
# Without `skip_spikes`, only a batch that would wreck the statistics is skipped.
_WRECKING_TIMES_THE_MEDIAN, _INTERVAL = 1000.0, 128


def memory(setup: Setup) -> Values:
    """The sizes of the last changes, newest first, with 0 in the places not yet filled."""
    rule = setup.options.skip_spikes
    window = jnp.zeros(rule.interval if rule else _INTERVAL, jnp.float32)
    return {"state_window": window} if setup.has_batch_stats else {}


def check(step: Evidence, memory: Values) -> tuple[Finding, Values]:
    names = [name for name in step.structure.batch_stats if name in step.writes]
    if not (names and len(window := memory.get("state_window", ()))):
        return Finding(0), {}

    def finite_parts(name: str) -> tuple[PyTree, PyTree]:
        """An entry that starts at -inf, as a running maximum may, has made no jump."""
        old, new = widen((step.state.statistics[name], step.writes[name]))
        change = jax.tree.map(lambda x, y: jnp.where(jnp.isfinite(x), y - x, 0), old, new)
        return change, jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), old)

    parts = {name: finite_parts(name) for name in names}
    squares = {name: squared_norm(change) for name, (change, _) in parts.items()}
    largest = jnp.max(jnp.stack(list(squares.values())))
    size = jnp.sqrt(sum(squares.values())).astype(jnp.float32)
    count, falling = jnp.count_nonzero(window), jnp.sort(window)[::-1]
    median, top_tenth = falling[count // 2], falling[count // 10]
    if step.structure.options.skip_spikes is not None:
        times, is_judged = _TIMES_THE_MEDIAN, count >= min(_WARM_UP, len(window))
    else:
        # After many equal batches, an ordinary one moves them by many times next to nothing.
        outweighs = [squares[name] > squared_norm(old) for name, (_, old) in parts.items()]
        is_large = jnp.stack(outweighs).any()
        times, is_judged = _WRECKING_TIMES_THE_MEDIAN, (count > 0) & is_large
    limit = jnp.maximum(times * median, _TIMES_THE_TOP_TENTH * top_tenth)
    is_spike = is_judged & (size > limit)
    records = jnp.isfinite(size) & (size > 0) & (step.loss.weight != 0)
    _, culprit = step.first({name: square == largest for name, square in squares.items()})
    finding = Finding(jnp.where(is_spike, int(SkipReason.STATE_SPIKE), 0), size, limit, culprit)
    return finding, {
        "state_window": jnp.where(records, jnp.roll(window, 1).at[0].set(size), window)
    }


def explain(report: Report) -> str:
    sizes = f"move by {report.value:.5g}, which is over their limit of {report.limit:.5g}"
    return f"the batch statistics would {sizes}"


GUARD = Guard(check, explain, memory)
