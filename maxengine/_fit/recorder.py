"""Reads finished steps into the history, the progress bar, the writers and the run's losses."""

import collections
import dataclasses
import math
import time
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from maxengine._fit.losses import Outcome
from maxengine._fit.run import Run
from maxengine._history.history import unstack
from maxengine._history.progress import Progress
from maxengine._history.record import Event, Row
from maxengine._host.flops import peak_of
from maxengine._host.reporting import Launch, stall_at
from maxengine._numerics.metrics import SkipReason, StepMetrics
from maxengine._numerics.norm import PyTree
from maxengine._sharding.processes import warn


class Steps(NamedTuple):
    """One call of the step, with its step numbers, its epoch and the rate at the time."""

    launch: Launch
    numbers: range
    epoch: int
    per_second: float

    def metrics(self) -> list[StepMetrics]:
        """Returns the metrics of each step. For a block, that waits for the device."""
        given = self.launch.metrics
        parts = unstack(given) if np.ndim(given.loss) else [given]
        # With the step as a host number, a callback can test it without waiting.
        numbers: Iterable[PyTree] = map(np.int32, self.numbers)
        return [dataclasses.replace(m, step=n) for m, n in zip(parts, numbers, strict=True)]


class Recorder:
    """Follows every launch of an engine while `fit` runs.

    Attributes:
      step: The engine's step, known without waiting for the device.
      launched: The launches since the last `collect`. The engine's reporter adds them.
    """

    def __init__(self, run: Run, bar: Progress) -> None:
        self._handle, self._run, self._bar = run.plan.handle, run, bar
        self._writers, self._peak = run.plan.callbacks.writers, peak_of(self._handle.placement.mesh)
        self._records = [*run.history._records, *([run.journal] if run.plan.checkpoints else [])]
        self.step, self._logged = self._handle.current_step(), set[str]()
        self.launched: list[Launch] = []
        self._unread: collections.deque[Steps] = collections.deque()
        self._added: dict[int, StepMetrics] = {}  # By callbacks, to steps that are unread.
        self._calls: collections.deque[tuple[float, int]] = collections.deque(maxlen=20)

    def collect(self, returned: object = None) -> list[Steps]:
        """Takes in the new launches, and returns them.

        Args:
          returned: What `train_step` returned. An override may have added to the metrics. If it
            stepped under a transform of its own, these metrics are the only trace of the step.
        """
        if isinstance(returned, StepMetrics):
            if not self.launched and (step := self._handle.current_step()) > self.step:
                self.step = step - returned.loss.size
                self.launched.append(Launch(returned))
            if self.launched and self.launched[-1].metrics.loss.size == returned.loss.size:
                self.launched[-1].metrics = returned
        new = []
        for launch in self.launched:
            count, epoch = launch.metrics.loss.size, self._run.cursor.current.number
            numbers = range(self.step + 1, self.step + 1 + count)
            new.append(Steps(launch, numbers, epoch, self._rate(count)))
            self.step += count
        self.launched.clear()
        self._unread += new
        return new

    def _rate(self, steps: int) -> float:
        """Returns steps per second, from the times of recent calls. The first three may compile."""
        total = steps + (self._calls[-1][1] if self._calls else 0)
        self._calls.append((now := time.perf_counter(), total))
        then, before = self._calls[0]
        return (total - before) / (now - then) if len(self._calls) > 3 else np.nan

    def read(self, until: float = math.inf) -> None:
        """Waits for the steps up to `until`, and records them."""
        self.collect()  # A callback may have taken steps of its own.
        later = sum(steps.numbers[0] > until for steps in self._unread)
        self._handle.report(leave=later)
        while len(self._unread) > later:
            rows = [metrics.to_dict() for metrics in self._unread[0].metrics()]
            steps = self._unread.popleft()  # Only now, in case the wait is interrupted.
            for index, row in enumerate(rows):
                self._add_row(self._completed(row, steps, index), steps.launch, index)

    def _completed(self, row: Row, steps: Steps, index: int) -> Row:
        launch, flops = steps.launch, steps.per_second * steps.launch.flops / len(steps.numbers)
        if added := self._added.pop(row["step"], None):
            row |= added.to_dict()
        if "epoch" in row:
            row["aux/epoch"] = row["epoch"]
        row["epoch"] = steps.epoch
        if launch.has_rate:
            row.setdefault("learning_rate", launch.reports[index].learning_rate)
        row.setdefault("steps_per_second", steps.per_second)
        row.setdefault("throughput", steps.per_second * row["weight"])
        if launch.flops:
            row.setdefault("flops_per_second", flops)
        if launch.flops and self._peak:
            row.setdefault("mfu", flops / self._peak)
        return row

    def _add_row(self, row: Row, launch: Launch, index: int) -> None:
        for record in self._records:
            record.append(row)
        self._bar.show(row)
        for writer in self._writers:
            writer.write_row(row)
        stall, limit = None, self._handle.options.max_consecutive_skips
        if (skip := launch.skips.get(index)) is not None:  # The engine has logged it.
            self._add_event(Event(row["step"], "skip", f"Skipped {skip}"))
            # Stall at each multiple of the limit, so that going on needs no reset of the streak.
            if limit and (report := launch.reports[index]).streak % limit == 0:
                stall = str(stall_at(report, skip)), report.last_update
        if row["skip_reason"] != SkipReason.EMPTY:
            outcome = Outcome(row["step"], row["loss"], not row["skipped"], stall)
            self._run.losses.unjudged.append(outcome)

    def add_evaluation(self, results: Row) -> None:
        self._bar.show_evaluation(results)
        self._amend(self.step, results)

    def add_from_callbacks(self, metrics: StepMetrics, names: set[str]) -> None:
        """Makes columns of what callbacks have added to a step's aux under these names."""
        if not names:
            return
        added = dataclasses.replace(metrics, aux={x: metrics.aux[x] for x in sorted(names)})
        if (step := int(metrics.step)) > self._last_read:
            self._added[step] = added
        else:
            self._amend(step, {k: x for k, x in added.to_dict().items() if k not in vars(added)})

    @property
    def _last_read(self) -> int:
        return self._unread[0].numbers[0] - 1 if self._unread else self.step

    def _amend(self, step: int, row: Row) -> None:
        for record in self._records:
            record.amend(row, back=self._last_read - step)
        for writer in self._writers:
            writer.write_row({"step": step, **row})

    def tell(self, kind: str, message: str, *, logs_once: bool = False) -> None:
        """Logs an event and records it, after all steps so far, so that events stay in order."""
        self.read()
        if not (logs_once and kind in self._logged):
            warn(message)
        self._logged.add(kind)
        self._add_event(Event(self.step, kind, message))

    def _add_event(self, event: Event) -> None:
        for record in self._records:
            record.events.append(event)

    def start_at(self, step: int) -> None:
        """Has the writers drop the later steps, which a restart or a rollback has abandoned."""
        self.step = step
        for writer in self._writers:
            writer.forget_after(step)
