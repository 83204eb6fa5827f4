"""What the guards remember, and the function that consults them all."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from maxengine._device.graph import Values
from maxengine._device.guards import GUARDS
from maxengine._device.guards.guard import Evidence, Finding, Report
from maxengine._numerics.metrics import SkipReason
from maxengine._numerics.spikes import SpikeRule

PREFIX = "skip_state."


class SkipState(nnx.Pytree):
    """The tally of skipped steps, and each guard's memory.

    Attributes:
      rule: The `SpikeRule`, or None if spikes are not skipped.
      counts: The number of steps with each `SkipReason`, indexed by it.
      streak: The skips since the last update, `EMPTY` ones not counted.
      last_update: The `engine.step` of the last update.
      window: The last recorded losses (row 0) and norms (row 1), as a ring.
      recorded: How many steps were ever recorded in the window.
      state_window: The sizes of the last changes to the batch statistics, if the model has any.
      loss_scale: The factor on the loss, with `loss_scaling`.
    """

    def __init__(self, rule: SpikeRule | None, *, scales_loss: bool, has_batch_stats: bool) -> None:
        self.scales_loss, self.has_batch_stats = scales_loss, has_batch_stats
        self.counts = nnx.Variable(jnp.zeros(len(SkipReason), jnp.int32))
        self.streak = nnx.Variable(jnp.zeros((), jnp.int32))
        self.last_update = nnx.Variable(jnp.zeros((), jnp.int32))
        self.rule = rule

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name == "rule":  # A memory that no longer has the right shape starts afresh.
            for memory in (guard.memory(self) for guard in GUARDS):
                have = {key: getattr(vars(self).get(key), "shape", None) for key in memory}
                if have != {key: x.shape for key, x in memory.items()}:
                    for key, x in memory.items():
                        setattr(self, key, nnx.Variable(x))

    def initial_memories(self) -> list[Values]:
        """Returns what each guard remembers before the first step, by its name in the engine."""
        return [{PREFIX + key: x for key, x in guard.memory(self).items()} for guard in GUARDS]

    def restart_streak(self, skips: int = 0) -> None:
        """Starts to count towards the next stall."""
        self.streak.set_value(jnp.full_like(self.streak[...], skips))


def judge(evidence: Evidence, largest_gradient: Callable[[Array], Array]) -> tuple[Report, Values]:
    """Asks every guard. Returns the first objection, and the clock and the guards' new state."""
    memory = {name.removeprefix(PREFIX): x for name, x in evidence.state.guards.items()}
    finding, objector = Finding(jnp.int32(0)), jnp.int32(0)
    for index, guard in enumerate(GUARDS):
        cleared = jnp.equal(finding.reason, 0)
        new, remembered = guard.check(evidence._replace(cleared=cleared), memory)
        finding, objector = _select(cleared, (new, index), (finding, objector))
        memory |= remembered

    step, applied = evidence.state.clock["step"] + 1, jnp.equal(finding.reason, 0)
    memory["counts"] += np.arange(len(memory["counts"])) == finding.reason
    memory["streak"] = jnp.where(applied, 0, memory["streak"] + jnp.logical_not(finding.harmless))
    memory["last_update"] = jnp.where(applied, step, memory["last_update"])
    culprit = jnp.where(jnp.less(finding.culprit, 0), largest_gradient(~applied), finding.culprit)
    fields: Values = finding._replace(culprit=culprit)._asdict() | {
        "step": step,
        "streak": memory["streak"],
        "last_update": memory["last_update"],
        "loss": evidence.loss.value,
        "norm": jnp.sqrt(evidence.squared_norm),
        "guard": objector,
    }
    return Report(**fields), {"step": step} | {PREFIX + key: x for key, x in memory.items()}


def _select(
    first: Array, a: tuple[Finding, int], b: tuple[Finding, Array]
) -> tuple[Finding, Array]:
    return jax.tree.map(lambda x, y: jnp.where(first, x, y), a, b)
