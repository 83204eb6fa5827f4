"""Reads finished steps into a run's record, and looks for trouble in them."""

import collections
from typing import NamedTuple

from maxengine._core import Core
from maxengine._host.launch import Launch
from maxengine._host.reporting import stall_at
from maxengine._loop.flights import Flight, Speedometer
from maxengine._loop.health import Witness
from maxengine._loop.history import History
from maxengine._loop.progress import Progress
from maxengine._loop.record import Event, Row
from maxengine._loop.recovery import Decision, Recovery
from maxengine._loop.run import Run
from maxengine._numerics.metrics import SkipReason
from maxengine._runtime.flops import peak_of
from maxengine._runtime.log import warn


class Trouble(NamedTuple):
    """What to do about the step `step`, after which `batches` had been used."""

    decision: Decision
    step: int
    batches: int


class StepReader:
    """Follows every launch of an engine while `fit` runs.

    Attributes:
      step: The engine's, known without waiting for it.
      batches: How many this call of `fit` has used.
      launched: The launches since the last `collect`, which the engine's reporter adds.
    """

    def __init__(
        self, engine: Core, run: Run, recovery: Recovery, history: History, bar: Progress
    ) -> None:
        self._engine, self._run, self._recovery, self._bar = engine, run, recovery, bar
        self._record = history._records[0]
        self.step = int(engine.step[...])
        self.launched: list[Launch] = []
        self._flights: collections.deque[Flight] = collections.deque()
        self._rows: collections.deque[tuple[Flight, int, Row]] = collections.deque()
        self._speedometer, self._peak = Speedometer(), peak_of(engine.mesh)
        self.batches = 0

    def collect(self) -> list[Flight]:
        """Takes in the new launches, and returns them."""
        flights, epoch = [], self._run.state.position.epoch
        for launch in self.launched:
            steps = range(self.step + 1, self.step + 1 + launch.count)
            rate = self._speedometer.rate_after(launch.count)
            flights.append(Flight(launch, steps, epoch, self.batches, rate))
            self.step += launch.count
        self.launched.clear()
        self._flights += flights
        return flights

    def read(self, leave: int = 0, *, judge: bool = True) -> Trouble | None:
        """Reads all but the last `leave` launches, up to the first step that needs a decision."""
        self.collect()  # A callback may have taken steps of its own.
        self._engine._report(leave)
        while self._rows or len(self._flights) > leave:
            if not self._rows:
                flight = self._flights[0]
                self._rows += [
                    (flight, index, row) for index, row in enumerate(flight.rows(self._peak))
                ]
                self._flights.popleft()  # Only now, in case the wait is interrupted.
            flight, index, row = self._rows.popleft()
            self._write(row, flight.launch.skips.get(index))
            decision = self._judge(flight.launch, index, row, judge)
            if decision.kind:
                return Trouble(decision, row["step"], flight.batches)
        return None

    def catch_up(self) -> None:
        """Reads all launches where nothing can be done about them, as inside a callback."""
        self.read(judge=False)

    def go_back_to(self, step: int) -> None:
        """Drops the steps after a trouble, which would make the record depend on its lateness."""
        self._flights.clear()
        self._rows.clear()
        self.step = step
        for tracker in self._run.roster.trackers:
            tracker.forget_after(step)

    def _write(self, row: Row, skip: str | None) -> None:
        self._record.append(row)
        if self._run.checkpointer is not None:
            self._run.journal.append(row)
        if skip is not None:  # The engine has logged it.
            self._add(Event(row["step"], "skip", f"Skipped {skip}"))
        self._bar.show(row)
        for tracker in self._run.roster.trackers:
            tracker.write_row(row)

    def _judge(self, launch: Launch, index: int, row: Row, decides: bool) -> Decision:
        if row["skip_reason"] == SkipReason.EMPTY:
            return Decision()
        step, health = row["step"], self._run.state.health
        is_in_doubt = health.observe(Witness(launch, index, step, row["loss"]), not row["skipped"])
        if not decides:
            return Decision()
        limit = self._engine.max_consecutive_skips
        # At each multiple, so that a run which goes on after a stall needs nothing reset.
        if limit and index in launch.skips and launch.reports[index].streak % limit == 0:
            return self._recovery.after_stall(stall_at(launch.reports[index], launch.skips[index]))
        if is_in_doubt:
            return self._recovery.after_high_losses(step)
        return self._recovery.on_lasting_damage(step, is_end=False)

    def add_evaluation(self, results: Row) -> None:
        self._record.amend(results)
        if self._run.checkpointer is not None:
            self._run.journal.amend(results)
        self._bar.show_evaluation(results)
        for tracker in self._run.roster.trackers:
            tracker.write_row({"step": self.step, **results})

    def tell(self, step: int, kind: str, message: str) -> None:
        """Logs an event, and records it."""
        warn(message)
        self._add(Event(step, kind, message))

    def _add(self, event: Event) -> None:
        self._record.events.append(event)
        if self._run.checkpointer is not None:
            self._run.journal.record.events.append(event)
