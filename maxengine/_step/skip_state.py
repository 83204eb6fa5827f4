"""What the guards remember, and the function that consults them all."""

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

from maxengine._numerics.metrics import SkipReason
from maxengine._state.graph import Values
from maxengine._state.options import Options
from maxengine._step.evidence import Evidence, Finding, Report
from maxengine._step.guards import GUARDS

PREFIX = "skip_state."


class SkipState(nnx.Pytree):
    """The tally of skipped steps, and each guard's memory.

    Attributes:
      counts: The number of steps with each `SkipReason`, indexed by it.
      streak: The skips since the last update, `EMPTY` ones not counted.
      last_update: The `engine.step` of the last update.
      window: The last recorded losses (row 0) and norms (row 1), as a ring.
      recorded: How many steps were ever recorded in the window.
      origin: The first recorded loss, and the largest of the first eight norms.
      state_window: The sizes of the last changes to the batch statistics, if the model has any.
      loss_scale: The factor on the loss, where that is scaled.
    """

    def __init__(self, options: Options, *, has_batch_stats: bool) -> None:
        self.has_batch_stats = has_batch_stats
        self.counts = nnx.Variable(jnp.zeros(len(SkipReason), jnp.int32))
        self.streak = nnx.Variable(jnp.zeros((), jnp.int32))
        self.last_update = nnx.Variable(jnp.zeros((), jnp.int32))
        self.resize(options)

    def resize(self, options: Options) -> None:
        """Resets each guard's memory that has another shape than these options need."""
        for memory in self._memories(options):
            shapes = {key: getattr(vars(self).get(key), "shape", None) for key in memory}
            if shapes != {key: x.shape for key, x in memory.items()}:
                for key, x in memory.items():
                    setattr(self, key, nnx.Variable(x))

    def _memories(self, options: Options) -> list[Values]:
        return [guard.memory(options, self.has_batch_stats) for guard in GUARDS]

    def initial_memories(self, options: Options) -> list[Values]:
        """Returns what each guard remembers before the first step, by its name in the engine."""
        return [{PREFIX + key: x for key, x in each.items()} for each in self._memories(options)]

    def restart_streak(self) -> None:
        """Starts the count towards the next stall again."""
        self.streak.set_value(jnp.zeros_like(self.streak[...]))


def ask_guards(evidence: Evidence, largest_gradient: Array) -> tuple[Report, Values]:
    """Asks every guard. Returns the first objection, and the clock and the guards' new state."""
    memory = {name.removeprefix(PREFIX): x for name, x in evidence.state.guards.items()}
    finding, objector = Finding(jnp.int32(0)), jnp.int32(0)
    for index, guard in enumerate(GUARDS):
        cleared = jnp.equal(finding.reason, 0)
        new, remembered = guard.check(evidence._replace(cleared=cleared), memory)
        finding, objector = optax.tree.where(cleared, (new, index), (finding, objector))
        memory |= remembered

    step, applied = evidence.state.clock["step"] + 1, jnp.equal(finding.reason, 0)
    memory["counts"] += np.arange(len(memory["counts"])) == finding.reason
    memory["streak"] = jnp.where(applied, 0, memory["streak"] + jnp.logical_not(finding.harmless))
    memory["last_update"] = jnp.where(applied, step, memory["last_update"])
    culprit = jnp.where(jnp.less(finding.culprit, 0), largest_gradient, finding.culprit)
    fields: Values = finding._replace(culprit=culprit)._asdict() | {
        "step": step,
        "streak": memory["streak"],
        "last_update": memory["last_update"],
        "loss": evidence.loss.value,
        "norm": jnp.sqrt(evidence.squared_norm),
        "guard": objector,
    }
    return Report(**fields), {"step": step} | {PREFIX + key: x for key, x in memory.items()}
