"""Reads the reports of finished steps, and turns them into warnings and errors."""

import collections
from collections.abc import Callable

from maxengine._device.guards import GUARDS
from maxengine._device.guards.guard import Report
from maxengine._host.launch import Launch
from maxengine._host.watch import IN_A_HELPER, OUTSIDE
from maxengine._numerics.metrics import SkipReason
from maxengine._runtime.batch import Batch
from maxengine._runtime.faults import nonfinite_input, on_host
from maxengine._runtime.graph import Path, name_of, under_transform
from maxengine._runtime.log import logger, warn

# Returns a sentence on why the step on a batch was not finite.
Explain = Callable[[Batch | None], str | None]

# A few shapes or settings are a choice, such as length buckets. More are usually an accident.
_MANY_COMPILATIONS = 4
_KEEP_IN_VARIABLES = "Keep numbers that change in an nnx.Variable, and logs outside the engine."
_PUT_ON_THE_ENGINE = (
    "Put it on the engine, as a module or an nnx.Variable, and read it from self in a subclass."
)


class TrainingStalled(RuntimeError):
    """Raised after `max_consecutive_skips` skips in a row, or by `fit` on damaged weights.

    Attributes:
      step: The step at which the limit was reached, or the damage was found.
      last_update: The last step before it that was applied, or 0.
    """

    def __init__(self, message: str = "", *, step: int = 0, last_update: int = 0) -> None:
        super().__init__(message)
        self.step, self.last_update = step, last_update


def stall_at(report: Report, skip: str) -> TrainingStalled:
    return TrainingStalled(
        f"{report.streak} steps were skipped with no update between them, the last at {skip} "
        "Check the data and the learning rate, restore an earlier checkpoint, or raise "
        "max_consecutive_skips.",
        step=report.step,
        last_update=report.last_update,
    )


def _explain_from_the_batch(batch: Batch | None) -> str | None:
    local = None if batch is None else on_host(batch)
    return None if local is None else nonfinite_input(local)


class Reporter:
    """The launches that have not been reported yet, and the warnings that are given only once.

    Attributes:
      has_skipped: Whether a skip has been reported.
      last_skipped: The batch of the last, unless it was an update over several.
      follower: While `fit` runs, the list to which each launch is added. Stalls are then its own.
      stall: One that has been found, and not yet raised.
    """

    def __init__(self) -> None:
        self._unread: collections.deque[Launch] = collections.deque()
        self.has_skipped = False
        self.last_skipped: Batch | None = None
        self.follower: list[Launch] | None = None
        self.stall: TrainingStalled | None = None
        self._warned: set[str] = set()
        self._shapes: dict[tuple[tuple[int, ...], ...], None] = {}
        self._recompilations = 0

    def expect(self, launch: Launch) -> None:
        self._unread.append(launch)
        if self.follower is not None:
            self.follower.append(launch)

    def forget(self) -> None:
        self._unread.clear()

    def wait(self, leave: int) -> None:
        """Waits for all but the newest `leave` launches, and raises if one failed on the device."""
        for index in range(len(self._unread) - leave):
            _ = self._unread[index].reports

    def deliver(self, explain: Explain, max_skips: int | None, *, leave: int = 0) -> None:
        """Logs the skips of all but the newest `leave` launches, or of all after a stall."""
        while len(self._unread) > (0 if self.stall else leave):
            launch = self._unread[0]
            reports = launch.reports
            self._unread.popleft()  # Only now, in case the wait is interrupted.
            launch.is_reported = True
            for index, report in enumerate(reports):
                if report.reason:
                    self._log_skip(launch, index, explain, max_skips)

    def _log_skip(
        self, launch: Launch, index: int, explain: Explain, max_skips: int | None
    ) -> None:
        report = launch.reports[index]
        cause = GUARDS[report.guard].explain(report)
        if cause is None:
            return
        skip = f"step {report.step} ({SkipReason(report.reason).name}): {cause}."
        if report.harmless:
            self.warn_once(cause, f"Skipped {skip}")
            return
        # A dropped engine may be collected during a trace, where no batch can be sliced.
        self.last_skipped = None if under_transform() else launch.batch_at(index)
        self.has_skipped, source = True, None
        if report.reason == SkipReason.NONFINITE:
            source = explain(self.last_skipped)
        source = source or f"Most to blame: {launch.names[report.culprit]}."
        launch.skips[index] = skip = f"{skip} {source}"
        warn(f"Skipped {skip}")
        is_stall = max_skips is not None and report.streak >= max_skips
        if is_stall and self.stall is None and self.follower is None:
            self.stall = stall_at(report, skip)

    def drain(self) -> None:
        """Logs the unread reports where nothing should be raised, as when Python exits."""
        self.stall = None
        try:
            self.deliver(_explain_from_the_batch, None)
        except Exception:
            self.forget()
            logger.exception("One of the last steps failed on the device.")

    def warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warn(message)

    def note_recompilation(self, setting: Path | None) -> None:
        """Warns once if the engine keeps changing in ways that need a new program."""
        self._recompilations += 1
        if self._recompilations < _MANY_COMPILATIONS:
            return
        cause, remedy = "the engine's structure", _KEEP_IN_VARIABLES
        if setting and setting[0] in (OUTSIDE, IN_A_HELPER):
            cause, remedy = f"`{setting[1]}`, which the loss refers to,", _PUT_ON_THE_ENGINE
        elif setting:
            cause = f"engine.{name_of(setting).removeprefix('_options.')}"
        message = f"The step keeps compiling again, this time because {cause} changed. {remedy}"
        self.warn_once("settings", message)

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
