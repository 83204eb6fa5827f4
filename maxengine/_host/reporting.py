"""Reads the reports of finished steps, and turns them into warnings and errors."""

import collections
import logging
from typing import TYPE_CHECKING

import jax
import numpy as np
from jax import Array

from maxengine._device.batch import Batch
from maxengine._device.graph import under_transform
from maxengine._device.guards import GUARDS
from maxengine._device.guards.guard import Report
from maxengine._device.structure import Structure
from maxengine._host.causes import cause_of_skip
from maxengine._numerics.metrics import SkipReason

if TYPE_CHECKING:
    from maxengine._engine import Engine

logger = logging.getLogger("maxengine")

# A few shapes or settings are a choice, such as length buckets. More are usually an accident.
_MANY_COMPILATIONS = 4


def warn(message: str) -> None:
    """Logs a warning, in one process only."""
    if jax.process_index() == 0:
        logger.warning("%s", message)


def _one_batch(batches: Batch | None, index: int) -> Batch | None:
    if batches is None or under_transform():  # A dropped engine may be collected during a trace.
        return None
    with jax.set_mesh(None):
        return batches.at(index) if batches.stacked else batches


class TrainingStalled(RuntimeError):
    """Raised after `max_consecutive_skips` skipped steps with no update between them.

    Attributes:
      step: The step at which the limit was reached.
      last_update: The last step before it that was applied, or 0.
    """

    def __init__(self, message: str = "", *, step: int = 0, last_update: int = 0) -> None:
        super().__init__(message)
        self.step, self.last_update = step, last_update


class Reporter:
    """The reports that have not been read yet, and the warnings that are given only once.

    Attributes:
      last_skipped: The batch of the last skipped step that was reported.
    """

    def __init__(self) -> None:
        # With each, the names of the leaves. The structure itself may refer to the engine.
        self._unread: collections.deque[tuple[Array, list[str], Batch | None]] = collections.deque()
        self.last_skipped: Batch | None = None
        self._warned: set[str] = set()
        self._shapes: dict[tuple[tuple[int, ...], ...], None] = {}
        self._recompilations = 0
        self._stall: TrainingStalled | None = None

    def expect(self, packed: Array, structure: Structure, batch: Batch | None) -> None:
        self._unread.append((packed, structure.order, batch))

    def forget(self) -> None:
        self._unread.clear()

    def wait(self, leave: int) -> None:
        """Waits for all but the newest `leave` calls, and raises if one failed on the device."""
        for index in range(len(self._unread) - leave):
            np.asarray(self._unread[index][0])  # JAX keeps the copy for `deliver`.

    def deliver(self, engine: "Engine | None", *, leave: int = 0) -> TrainingStalled | None:
        """Logs all but the newest `leave` calls' reports, or all of them if one shows a stall."""
        stall, self._stall = self._stall, None
        max_skips = None if engine is None else engine.max_consecutive_skips
        while len(self._unread) > (0 if stall else leave):
            packed, names, batches = self._unread[0]
            reports = Report.unpack(packed)
            self._unread.popleft()  # Only now, in case the wait is interrupted.
            for index, report in enumerate(reports):
                if not report.reason or (cause := GUARDS[report.guard].explain(report)) is None:
                    continue
                skip = f"step {report.step} ({SkipReason(report.reason).name}): {cause}."
                if report.harmless:
                    self.warn_once(cause, f"Skipped {skip}")
                    continue
                self.last_skipped = _one_batch(batches, index)
                is_nonfinite = report.reason == SkipReason.NONFINITE
                source = is_nonfinite and cause_of_skip(engine, self.last_skipped)
                skip += f" {source}" if source else f" Most to blame: {names[report.culprit]}."
                warn(f"Skipped {skip}")
                if stall is None and max_skips is not None and report.streak >= max_skips:
                    stall = TrainingStalled(
                        f"{report.streak} steps were skipped with no update between them, the "
                        f"last at {skip} Check the data and the learning rate, restore an earlier "
                        "checkpoint, or raise max_consecutive_skips.",
                        step=report.step,
                        last_update=report.last_update,
                    )
        return stall

    def catch_up(self, engine: "Engine") -> None:
        """Logs all reports. A stall among them is kept for the next delivery."""
        self._stall = self.deliver(engine)

    def drain(self) -> None:
        """Logs the unread reports where nothing should be raised, as when Python exits."""
        try:
            self.deliver(None)
        except Exception:
            self.forget()
            logger.exception("One of the last steps failed on the device.")

    def warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warn(message)

    def note_recompilation(self, setting: str | None) -> None:
        """Warns once if the engine keeps changing in ways that need a new program."""
        self._recompilations += 1
        if self._recompilations >= _MANY_COMPILATIONS:
            cause = f"engine.{setting}" if setting else "the engine's structure"
            self.warn_once(
                "settings",
                f"The step keeps compiling again, this time because {cause} changed. Keep "
                "numbers that change in an nnx.Variable, and logs outside the engine.",
            )

    def note_overflow(self, batch: Batch) -> None:
        for name in map(batch.name, batch.overflowed):
            self.warn_once(
                name,
                f"{name} holds integers that do not fit in 32 bits, so the step sees other "
                "numbers. Leave it out of the batch, split it in two, or set jax_enable_x64.",
            )

    def note_shapes(self, batch: Batch) -> None:
        """Warns once if batches keep arriving in new shapes."""
        if "shapes" in self._warned or (shapes := batch.shapes) in self._shapes:
            return
        earlier = list(self._shapes)
        self._shapes[shapes] = None
        if len(self._shapes) >= _MANY_COMPILATIONS:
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
