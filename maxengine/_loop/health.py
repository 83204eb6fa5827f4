"""Follows a run's losses, and says when they give cause to doubt the weights.

It only raises the question. The losses alone cannot tell damaged weights from harder data.
"""

import collections
import dataclasses
import math
import statistics
from typing import NamedTuple

from maxengine._host.launch import Launch

_RECENT = 8  # The losses whose median is judged.
_FIRST_STRETCH, _STRETCH, _STRETCHES = 4, 16, 16  # The level is that of the best recent stretch.
_LONGEST_WAIT = 64  # Between two questions while the losses stay high.


class Witness(NamedTuple):
    """A step's batch, as an index into its launch, and the loss that the weights had on it."""

    launch: Launch
    index: int  # type: ignore[assignment]
    step: int
    loss: float


@dataclasses.dataclass
class Health:
    """What the losses have shown. The fields are JSON, and are saved with the run.

    Attributes:
      start: The level of the engine's first losses.
      stretches: The median and the spread of each recent stretch of applied steps.
      stretch: The losses of the one under way.
      recent: The last losses, applied or not, with `inf` for those that are not finite.
      vouched: The last step whose weights went on to give ordinary losses.
      last_calm: The last step with an ordinary loss. A sudden damage came no earlier.
      asked: How many questions the present rise has led to.
      next_question: The step before which no other is asked.
      damaged_at: The step at which the weights were found damaged, if they still are.
    """

    start: float | None = None
    stretches: list[list[float]] = dataclasses.field(default_factory=list)
    stretch: list[float] = dataclasses.field(default_factory=list)
    recent: list[float] = dataclasses.field(default_factory=list)
    vouched: int = 0
    last_calm: int = 0
    asked: int = 0
    next_question: int = 0
    damaged_at: int | None = None

    def __post_init__(self) -> None:
        self.witnesses: collections.deque[Witness] = collections.deque(maxlen=2)
        self.latest: Witness | None = None
        self._measure()

    def start_afresh(self, step: int) -> None:
        """Forgets the level of the losses, after a change that may move it on purpose."""
        self.stretches, self.stretch, self.recent = [], [], []
        self.vouched, self.asked, self.next_question, self.damaged_at = step, 0, 0, None
        self.__post_init__()

    def _measure(self) -> None:
        """Sets the ordinary `level`, its `noise`, and the `margin` over it that is far worse."""
        self.level, self.noise, self.margin = 0.0, math.inf, math.inf
        if self.start is None or not self.stretches:
            return
        self.level = min(median for median, _ in self.stretches)
        self.noise = 3 * statistics.median(spread for _, spread in self.stretches)
        # A ratio to the level is not enough: a converged classifier's loss wanders by a factor of
        # 20, and a policy loss has either sign. Damage gives back most of what the run has gained.
        size, gain = abs(self.level), max(self.start - self.level, 0)
        # Where next to nothing has been gained, as in a GAN, only a multiple of the level counts.
        floor = size / 4 if gain > size / 4 else 2 * size
        self.margin = max(self.noise, gain / 2, floor)

    @property
    def is_calm(self) -> bool:
        """Whether the last loss, and most of those before it, were ordinary."""
        limit = self.level + self.margin / 2
        return not self.recent or (
            self.recent[-1] < math.inf
            and self.recent[-1] <= self.level + self.margin
            and statistics.median_low(self.recent) <= limit
        )

    @property
    def ends_high(self) -> bool:
        return bool(self.recent) and self.recent[-1] > self.level + self.margin

    @property
    def is_high(self) -> bool:
        """Whether the last loss, and most of those before it, were far above the level."""
        return self.ends_high and statistics.median_low(self.recent) > self.level + self.margin

    def observe(self, witness: Witness, applied: bool) -> bool:
        """Takes in one step that was not empty. Returns whether to question the weights now."""
        step, loss = witness.step, witness.loss
        if self.latest is not None and self.latest.launch.objective != witness.launch.objective:
            self.start_afresh(step - 1)  # Such as a new target network, or a GAN's other player.
        if not math.isfinite(loss):
            loss = math.inf
        self.recent = [*self.recent[1 - _RECENT :], loss]
        self.latest = witness
        if applied and self.is_calm:
            # A loss speaks for the weights before its step, and a slow decline shows late.
            lag = _RECENT // 2 if self.stretches else 1
            self.vouched = max(self.vouched, step - lag)
            self.last_calm, self.asked = step, 0
            if loss <= self.level + self.noise:
                self.witnesses.append(witness)
        if applied and statistics.median_high(self.recent) <= self.level + self.margin:
            self.damaged_at = None
        if applied and self.damaged_at is None:
            self._record(loss)
        return self.is_high and self.damaged_at is None and step >= self.next_question

    def _record(self, loss: float) -> None:
        self.stretch.append(loss)
        if len(self.stretch) == (_STRETCH if self.stretches else _FIRST_STRETCH):
            median, high = statistics.median(self.stretch), sorted(self.stretch)[-2]
            if not self.stretches:
                self.start = median if self.start is None else max(self.start, median)
            self.stretches = [*self.stretches[1 - _STRETCHES :], [median, high - median]]
            self.stretch = []
            self._measure()

    def note_answer(self, step: int, damaged: bool) -> None:
        """Bad data may yet damage the weights, so the question comes back, ever more rarely."""
        self.next_question = step + min(_RECENT << min(self.asked, 8), _LONGEST_WAIT)
        self.asked += 1
        self.damaged_at = step if damaged else None

    def reopen(self) -> None:
        """Lets a known damage be questioned again, as there may now be a budget to undo it."""
        if self.damaged_at is not None:
            self.damaged_at, self.next_question, self.asked = None, 0, 0
