"""Reads the reports of finished steps, and turns them into warnings and errors."""

import collections
import logging
import math

import jax

from maxengine._device.batch import Batch
from maxengine._device.skip import Report, Verdict
from maxengine._numerics.metrics import SkipReason

logger = logging.getLogger("maxengine")

# A few shapes or settings are a choice, such as length buckets. More are usually an accident.
MANY_COMPILATIONS = 4


def warn(message: str) -> None:
    """Logs a warning, in one process only."""
    if jax.process_index() == 0:
        logger.warning("%s", message)


class TrainingStalled(RuntimeError):
    """Raised after `max_consecutive_skips` skipped steps with no update between them.

    Attributes:
      step: The step at which the limit was reached.
      last_update: The last step before it that was applied, or 0.
    """

    def __init__(self, message: str = "", *, step: int = 0, last_update: int = 0) -> None:
        super().__init__(message)
        self.step, self.last_update = step, last_update


def describe(verdict: Verdict) -> str:
    _, reason, _, _, culprit, loss, norm, limit = verdict
    if reason is SkipReason.EMPTY:
        return "the loss has a total weight of 0. Later empty steps are not logged."
    if reason is SkipReason.LOSS_SPIKE:
        cause = f"the loss {loss:.5g} is over its limit of {limit:.5g}"
    elif reason is SkipReason.GRAD_SPIKE:
        cause = f"the gradient norm {norm:.5g} is over its limit of {limit:.5g}"
    elif math.isfinite(loss) and math.isfinite(norm):
        cause = "the loss's weight, or state that the loss changed, is not finite"
    else:
        cause = f"the loss is {loss:.5g} and the gradient norm {norm:.5g}; both must be finite"
    return f"{cause}. Most to blame: {culprit}."


class Reporter:
    """The reports that have not been read yet, and the warnings that are given only once."""

    def __init__(self) -> None:
        self.reports: collections.deque[Report] = collections.deque()
        self._warned: set[str] = set()
        self._shapes: dict[tuple[tuple[int, ...], ...], None] = {}

    def warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warn(message)

    def deliver(self, max_skips: int | None, *, leave: int = 0) -> TrainingStalled | None:
        """Logs all but the newest `leave` reports, or all of them if one shows a stall."""
        stall = None
        while len(self.reports) > (0 if stall else leave):
            verdict = self.reports[0].read()
            self.reports.popleft()  # Only now, in case the wait is interrupted.
            if verdict is None:
                continue
            message = f"Skipped step {verdict.step} ({verdict.reason.name}): {describe(verdict)}"
            if verdict.reason is SkipReason.EMPTY:
                self.warn_once("empty", message)
                continue
            warn(message)
            if stall is None and max_skips is not None and verdict.streak >= max_skips:
                stall = TrainingStalled(
                    f"{verdict.streak} steps were skipped with no update between them, the last "
                    f"at step {verdict.step} ({verdict.reason.name}): {describe(verdict)} Check "
                    "the data and the learning rate, restore an earlier checkpoint, or raise "
                    "max_consecutive_skips.",
                    step=verdict.step,
                    last_update=verdict.last_update,
                )
        return stall

    def note_shapes(self, batch: Batch) -> None:
        """Warns once if batches keep arriving in new shapes."""
        if "shapes" in self._warned or (shapes := batch.shapes) in self._shapes:
            return
        earlier = list(self._shapes)
        self._shapes[shapes] = None
        if len(self._shapes) >= MANY_COMPILATIONS:
            changes = [
                f"{batch.name(index)} went from {old} to {new}"
                for index, (old, new) in enumerate(zip(earlier[-1], shapes, strict=False))
                if old != new
            ]
            self.warn_once(
                "shapes",
                f"Batches have come in {len(self._shapes)} shapes, and each compiles the step "
                f"again: {', '.join(changes) or 'the fields changed'}. Pad to a few fixed shapes.",
            )
