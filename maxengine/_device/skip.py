"""The engine's memory of recent steps, and its decision to skip one."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from maxengine._numerics.metrics import Mean, SkipReason
from maxengine._numerics.spikes import SpikeRule, Window, judge


class SkipState(nnx.Pytree):
    """What the guards remember.

    Attributes:
      rule: The `SpikeRule`, or None if spikes are not skipped.
      window: The last recorded losses (row 0) and norms (row 1), as a ring.
      recorded: How many steps were ever recorded in the window.
      counts: The number of steps with each `SkipReason`, indexed by it.
      streak: The skips since the last update, `EMPTY` ones not counted.
      last_update: The `engine.step` of the last update.
    """

    def __init__(self, rule: SpikeRule | None) -> None:
        self.counts = nnx.Variable(jnp.zeros(len(SkipReason), jnp.int32))
        self.streak = nnx.Variable(jnp.zeros((), jnp.int32))
        self.last_update = nnx.Variable(jnp.zeros((), jnp.int32))
        self.window, self.recorded = map(nnx.Variable, Window.empty(rule.interval if rule else 0))
        self.rule = rule

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name == "rule" and self.window.shape[-1] != getattr(value, "interval", 0):
            self._store(Window.empty(getattr(value, "interval", 0)))

    def initial_memories(self) -> list[dict[str, Array]]:
        """Returns what each guard remembers before the first step, by its name in the engine."""
        window = Window.empty(self.rule.interval if self.rule else 0)
        return [{"skip_state.window": window.values, "skip_state.recorded": window.recorded}]

    def _store(self, window: Window) -> None:
        self.window.set_value(window.values)
        self.recorded.set_value(window.recorded)

    def judge(self, step: Array, loss: Mean, norm: Array, sound: Array) -> tuple[Array, Array]:
        """Records a step. Returns its `SkipReason`, and the limit that a spike broke."""
        finite = sound & jnp.isfinite(loss.value) & jnp.isfinite(loss.weight) & jnp.isfinite(norm)
        window, empty = Window(self.window[...], self.recorded[...]), loss.weight == 0
        reason, limit, window = judge(self.rule, window, loss.value, norm, finite, empty)
        applied, counted = reason == SkipReason.NONE, reason != SkipReason.EMPTY
        self._store(window)
        self.counts.set_value(self.counts[...] + (np.arange(len(SkipReason)) == reason))
        self.streak.set_value(jnp.where(applied, 0, self.streak[...] + counted))
        self.last_update.set_value(jnp.where(applied, step, self.last_update[...]))
        return reason, limit


class Verdict(NamedTuple):
    """A `Report`, read."""

    step: int
    reason: SkipReason
    streak: int
    last_update: int
    culprit: str
    loss: float
    norm: float
    limit: float


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Report:
    """All that the host needs to warn of a step, packed for a single transfer."""

    packed: Array
    suspects: tuple[str, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, integers: list[Array], floats: list[Array], suspects: list[str]) -> "Report":
        """Takes the numbers of a `Verdict` in order, with the culprit as an index."""
        bits = [jax.lax.bitcast_convert_type(x.astype(jnp.float32), jnp.int32) for x in floats]
        return cls(jnp.stack([x.astype(jnp.int32) for x in integers] + bits), tuple(suspects))

    def read(self) -> Verdict | None:
        """Waits for the step. Returns None if it was applied."""
        packed = np.asarray(self.packed)
        if packed[1] == 0:
            return None
        step, reason, streak, last_update, culprit = packed[:5].tolist()
        floats = packed[5:].view(np.float32).tolist()
        return Verdict(
            step, SkipReason(reason), streak, last_update, self.suspects[culprit], *floats
        )
