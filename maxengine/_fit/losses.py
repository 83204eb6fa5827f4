"""What a run remembers to detect damage: the usual level of its loss, and its good checkpoints."""

import dataclasses
import math
import statistics
from collections.abc import Iterator
from typing import NamedTuple

from maxengine._numerics.norm import PyTree

_RECENT = 8  # A rise counts once most of this many losses are high.
_FIRST_WINDOW, _WINDOW, _WINDOWS = 4, 16, 16  # The level is the lowest median of the last windows.


class Outcome(NamedTuple):
    """What a step showed. `stall` is the error's message and `last_update`, if it ended a stall."""

    step: int
    loss: float
    is_applied: bool
    stall: tuple[str, int] | None


@dataclasses.dataclass
class Losses:
    """Statistics of the recent losses. The fields are JSON, and a rollback restores them.

    Attributes:
      unjudged: Steps that have been read and not yet judged. An interruption reads steps early,
        and judging them early would change what the run decides.
      edits: The steps after which the user changed the weights or the loss, until they are judged.
      first: The level of the engine's first losses.
      windows: The median and the spread of each recent window of applied steps.
      window: The losses of the window under way.
      recent: The last losses, applied or not, with `inf` for those that are not finite.
      high_since: The step from which the losses have been far above their level, if they are.
    """

    unjudged: list[Outcome] = dataclasses.field(default_factory=list)
    edits: list[int] = dataclasses.field(default_factory=list)
    first: float | None = None
    windows: list[list[float]] = dataclasses.field(default_factory=list)
    window: list[float] = dataclasses.field(default_factory=list)
    recent: list[float] = dataclasses.field(default_factory=list)
    high_since: int | None = None

    def __post_init__(self) -> None:
        self.unjudged = [Outcome(*each) for each in self.unjudged]
        self._measure()

    def _measure(self) -> None:
        """Sets the usual `level`, and the `margin` above it from which a loss is suspicious."""
        self.level, self.margin = 0.0, math.inf
        if self.first is None or not self.windows:
            return
        self.level = min(median for median, _ in self.windows)
        noise = 3 * statistics.median(spread for _, spread in self.windows)
        # A ratio to the level will not do, since a converged classifier's loss wanders by a factor
        # of 20. A loss is suspicious once it has climbed halfway back to its value at the start.
        size, gain = abs(self.level), max(self.first - self.level, 0)
        # Where the loss has hardly fallen, as in a GAN, it must reach a multiple of its level.
        self.margin = max(noise, gain / 2, size / 4 if gain > size / 4 else 2 * size)

    def is_high(self, loss: float) -> bool:
        return loss >= self.level + self.margin and loss != self.level

    @property
    def are_usual(self) -> bool:
        """Whether the last loss, and most of those before it, were near the level."""
        recent = self.recent or [self.level]
        most_are = statistics.median_low(recent) <= self.level + self.margin / 2
        return most_are and not self.is_high(recent[-1])

    def judge(self, until: float) -> Iterator[Outcome]:
        """Adds the steps up to `until` to the statistics, and yields each after adding it."""
        while self.unjudged and self.unjudged[0].step <= until:
            outcome = self.unjudged.pop(0)
            if self.edits and self.edits[0] < outcome.step:  # The losses may be higher on purpose.
                self.edits = [step for step in self.edits if step >= outcome.step]
                self.windows, self.window, self.recent, self.high_since = [], [], [], None
                self._measure()
            loss = outcome.loss if math.isfinite(outcome.loss) else math.inf
            self.recent = [*self.recent[1 - _RECENT :], loss]
            if self.is_high(loss) and sum(map(self.is_high, self.recent)) > _RECENT // 2:
                self.high_since = self.high_since or outcome.step
            elif self.are_usual:
                self.high_since = None
            if outcome.is_applied:
                self._add_to_window(loss)
            yield outcome

    def _add_to_window(self, loss: float) -> None:
        self.window.append(loss)
        if len(self.window) == (_WINDOW if self.windows else _FIRST_WINDOW):
            median, high = statistics.median(self.window), sorted(self.window)[-2]
            if not self.windows:
                self.first = median if self.first is None else max(self.first, median)
            self.windows, self.window = [*self.windows[1 - _WINDOWS :], [median, high - median]], []
            self._measure()


@dataclasses.dataclass
class Recovery:
    """The checkpoints that a run can go back to. The fields are JSON, and outlast a rollback.

    Attributes:
      good: The latest checkpoints that were followed by usual losses, oldest first.
      unconfirmed: A later one, of which that is not yet known.
      spared: The last checkpoint from before a rise that was only warned of, and the loss under
        which the run has recovered and no longer needs it.
      rollbacks: For each so far, the step of the damage and the step restored. None for both if
        one was used up by a stall on bad data.
      next_comparison: The step before which the weights are not compared with a checkpoint again.
    """

    good: list[int] = dataclasses.field(default_factory=list)
    unconfirmed: int | None = None
    spared: list[PyTree] | None = None
    rollbacks: list[list[PyTree]] = dataclasses.field(default_factory=list)
    next_comparison: int = 0

    def note_save(self, step: int) -> None:
        if not self.good:
            self.good = [step]
        elif self.unconfirmed is None and step not in self.good:
            self.unconfirmed = step

    @property
    def protected(self) -> set[int]:
        """The steps whose checkpoints `keep` must not delete."""
        others = self.unconfirmed, self.spared[0] if self.spared else None
        return {*self.good, *(step for step in others if step is not None)}

    def note_rollback(self, step: int, restored: int) -> None:
        self.rollbacks.append([step, restored])
        self.good = [x for x in self.good if x <= restored]
        self.unconfirmed, self.spared, self.next_comparison = None, None, 0

    @property
    def steps_lost(self) -> int:
        return sum(step - restored for step, restored in self.rollbacks if step is not None)
