"""A loop over `train_step`, with progress, evaluation, callbacks and checkpoints."""

import collections
import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

import jax

from maxengine._checkpoint.errors import in_every_process
from maxengine._device.batch import Batch, stack
from maxengine._host.processes import awaiting, gather
from maxengine._host.reporting import TrainingStalled, warn
from maxengine._host.signals import watching_for_sigterm
from maxengine._loop.data import END, Cursor
from maxengine._loop.history import History, Row
from maxengine._loop.launched import Launched, Speedometer
from maxengine._loop.plan import Plan
from maxengine._loop.progress import Progress
from maxengine._loop.recovery import Recovery
from maxengine._loop.watchers import KeepBest, StopTraining
from maxengine._numerics.metrics import SkipReason, StepMetrics
from maxengine._numerics.norm import PyTree

if TYPE_CHECKING:
    from maxengine._engine import Engine


class _WentBack(Exception):
    """The run was rolled back, so whatever the loop was doing no longer applies."""


class Loop:
    """One call of `Engine.fit`.

    Steps are read late, so that the device always has work. Before it evaluates or saves, the loop
    reads them all. A rollback drops the steps launched since the trouble and uses their batches
    again, so the run does not depend on how late the trouble was seen.
    """

    def __init__(self, engine: "Engine", plan: Plan) -> None:
        plan.check_engine(engine)
        self.engine, self.plan, self.run = engine, plan, engine._last_run
        self.recovery = Recovery(engine, self.run, plan.checkpoints, plan.watchers)
        self.history = self.run.history = History(clip_norm=engine.clip_norm)
        self._launched: collections.deque[Launched] = collections.deque()
        self._rows: collections.deque[tuple[Row, Callable[[], Batch] | None]] = collections.deque()
        self._speedometer = Speedometer()
        self._unevaluated: Launched | None = None  # The latest call, until its last step has been.
        self._stopped = False
        self._fatal: TrainingStalled | None = None  # One that is not to be recovered from.

    def fit(self, progress: bool) -> History:
        engine, store = self.engine, self.recovery.store
        with contextlib.ExitStack() as exits:
            if store is not None:
                locks = jax.process_index() == 0
                in_every_process(lambda: locks and exits.enter_context(store.locked()))
            if not self.run.start(engine, self.plan.batches, store, self.plan.until_step):
                return self.history
            assert self.run.cursor is not None
            self.cursor: Cursor = self.run.cursor
            self._go_to(int(engine.step[...]))
            terminated = exits.enter_context(watching_for_sigterm(store is not None))
            self._bar = exits.enter_context(Progress(progress, self._step, self._end))
            exits.callback(self._flush)
            self.run.interrupted = True
            self.recovery.begin(self._step, self.plan.is_past(self._step))
            if any(watcher.has_stopped for watcher in self.plan.watchers):
                self._stopped = True
                warn("EarlyStopping had ended this run. Raise its patience to go on.")
            while not self._finished(terminated):
                pass
            self.run.interrupted = self.history.preempted = self.history.preempted or terminated()
            if self.history.preempted:
                done = "saved" if store else "finished"
                warn(f"Received SIGTERM: {done} step {self._step} and stopped.")
        return self.history

    def _go_to(self, step: int) -> None:
        """Lines the count of steps up with the data, at the start and after a rollback."""
        self._step, self._offset = step, self.cursor.position - step
        ends = [] if self.plan.until_step is None else [max(self.plan.until_step, step)]
        counts = gather(self.cursor.remaining())
        if None not in counts:
            fewest = min(counts)  # type: ignore[type-var]
            if fewest != max(counts) and step + fewest < min(ends, default=math.inf):  # type: ignore[type-var,operator]
                warn(f"The processes have {counts} batches left, so all stop after {fewest}.")
            ends.append(step + fewest)  # type: ignore[operator]
        self._end = min(ends, default=None)
        # A lone loader may yield more than its length says. Several have to stop together.
        self._limit = self._end if jax.process_count() > 1 else self.plan.until_step

    def _finished(self, terminated: Callable[[], bool]) -> bool:
        """Runs to the end. Returns False if a stall or a rollback came first."""
        try:
            try:
                while not (self._stopped or self.history.preempted) and self._advance():
                    self.history.preempted = terminated()
                self._finish()
                return True
            except TrainingStalled as stall:
                if stall is self._fatal:
                    raise
                self._recover_from(stall)
        except _WentBack:
            self._stopped = False
        return False

    def _advance(self) -> bool:
        """Takes one step or one block, and does all that is due after it. False is the end."""
        if self._limit is not None and self._step >= self._limit:
            return False
        if (call := self._launch(self.plan.steps_in_call(self._step, self._end))) is None:
            return False
        self._read(leave=1 if len(call.steps) > 1 else 2)
        if self.plan.eval_sets and (self.plan.evaluates_at(self._step) or self._step == self._end):
            self._evaluate(call, is_last=self._step == self._end)
        for metrics in call.each if self.plan.callbacks else ():
            self._call_back(self.plan.callbacks, metrics)
        if self.plan.saves_at(self._step) and self._step != self._end:
            self._settle()
            self.recovery.save(self._step)
        return True

    def _launch(self, count: int) -> Launched | None:
        engine, position = self.engine, self._step + self._offset
        may_reuse = self.plan.block > 1 or self.recovery.budget > 0
        self.cursor.release(position - 4 * self.plan.block * may_reuse)
        batches: list[PyTree] = []
        for index in range(position, position + count):
            if (batch := self.cursor.get(index, copy=may_reuse)) is END:
                break
            batches.append(batch)
        if not batches:
            return None
        block = stack(batches) if len(batches) == count > 1 else None
        count, before = 1 if block is None else count, engine._host.latest
        try:
            metrics = engine.train_step(batches[0]) if block is None else engine.train_steps(block)
            self._count(count)
        except BaseException as error:
            # Ctrl-C may have come just after the step. A lone iterator's bad batch is dropped, or
            # every later call would fail on it too.
            if engine._host.latest is not before and self._step + self._offset == position:
                self._count(count)
            elif isinstance(error, TypeError | ValueError) and isinstance(
                self.plan.batches, Iterator
            ):
                self.cursor.move_to(position + 1)
            raise
        batch, report = engine._host.latest if engine._host.latest is not before else (None, None)
        has_rate = report is not None and engine._host.structure.learning_rate is not None
        steps, rate = (
            range(self._step - count + 1, self._step + 1),
            self._speedometer.rate_after(count),
        )
        call = self._unevaluated = Launched(
            steps, metrics, batch, report if has_rate else None, rate
        )
        self._launched.append(call)
        return call

    def _count(self, steps: int) -> None:
        self.cursor.move_to(self._step + self._offset + steps)
        self._step += steps

    def _read(self, leave: int = 0, until: float = math.inf) -> None:
        """Reads all but the last `leave` calls, up to step `until`, and looks at their losses."""
        while (found := self._next_row(leave, until)) is not None:
            row, fetch = found
            if row["skip_reason"] != SkipReason.EMPTY and self.run.health.observe(
                row["step"], row["loss"], not row["skipped"], fetch
            ):
                self._question(row["step"])

    def _next_row(self, leave: int, until: float) -> tuple[Row, Callable[[], Batch] | None] | None:
        if not self._rows and len(self._launched) > leave:
            with awaiting("a training step"):
                self._rows.extend(self._launched[0].rows())
            self._launched.popleft()  # Only now, in case the wait is interrupted.
        if not self._rows or self._rows[0][0]["step"] > until:
            return None
        row, fetch = self._rows.popleft()
        self.history._append(row)
        self._bar.show(row)
        return row, fetch

    def _question(self, step: int) -> None:
        self._went_back_to(self.recovery.after_high_losses(step, step + self._offset))

    def _went_back_to(self, step: int | None) -> None:
        if step is not None:
            self._launched.clear()
            self._rows.clear()
            self._unevaluated = None
            self._go_to(step)
            raise _WentBack

    def _recover_from(self, stall: TrainingStalled) -> None:
        self._read(until=stall.step)
        try:
            self._went_back_to(self.recovery.after_stall(stall, stall.step + self._offset))
        except TrainingStalled:
            self._fatal = stall
            if self.run.health.damaged_at is None:  # Bad data should cost no training.
                self.recovery.save(self._step)
                self.engine.wait()
            raise
        self._read()
        # The steps launched after the stall count towards the next, however many there were.
        reasons = self.history["skip_reason"][len(self.history) - (self._step - stall.step) :]
        streak = 0
        for reason in reasons:
            streak = streak + (reason != SkipReason.EMPTY) if reason else 0
        self.engine.skip_state.restart_streak(streak)

    def _settle(self, is_last: bool = False) -> None:
        """Waits for all steps, and deals with any trouble among them."""
        try:
            self.engine.wait()
        except TrainingStalled as stall:
            self._recover_from(stall)
        self._read()
        if is_last and self.run.health.ends_high and self.run.health.damaged_at is None:
            self._question(self._step)

    def _evaluate(self, call: Launched, is_last: bool) -> None:
        self._settle(is_last)
        if is_last:  # First, in case the evaluation fails.
            self.recovery.save(self._step, last=True)
        results = self.plan.evaluate(self.engine)
        call.each[-1].aux.update(results)
        self.history._amend(results)
        self._bar.show_evaluation(results)
        self._unevaluated = None

    def _call_back(self, callbacks: Iterable[Callable[..., object]], metrics: StepMetrics) -> None:
        for callback in callbacks:
            try:
                callback(self.engine, metrics)
            except StopTraining as stop:
                if str(stop) and not self._stopped:
                    warn(f"Stopping at step {self._step}: {stop}")
                self._stopped = True

    def _finish(self) -> None:
        preempted, health = self.history.preempted, self.run.health
        self._settle(is_last=not preempted)
        if self.plan.eval_sets and (call := self._unevaluated) and not preempted:
            self._evaluate(call, is_last=True)  # The end came without notice.
            self._call_back(self.plan.watchers, call.each[-1])
        keepers = [watcher for watcher in self.plan.watchers if isinstance(watcher, KeepBest)]
        took_no_step = self._step and not len(self.history)
        if keepers and took_no_step and not (preempted or self.plan.is_past(self._step)):
            # The last step is saved before its evaluation, which may have been cut short.
            results = self.plan.evaluate(self.engine)
            for keeper in keepers:
                keeper.show(self.engine, results)
        if health.damaged_at is not None and not preempted:
            trouble = f"The run ends with weights that were damaged by step {health.damaged_at}."
            if health.recent[-1] == math.inf:
                last_update = int(self.engine.skip_state.last_update[...])
                message = f"{trouble} Their loss is not finite. {self.recovery.advice()}"
                self._fatal = TrainingStalled(message, step=self._step, last_update=last_update)
                raise self._fatal
            warn(f"{trouble} {self.recovery.advice()}")
        self.recovery.save(self._step, last=not preempted)
        self.engine.wait()

    def _flush(self) -> None:
        """Runs however the loop ends."""
        with contextlib.suppress(RuntimeError, ValueError):  # A failed step has raised already.
            while self._next_row(0, math.inf):
                pass
        for callback in self.plan.callbacks:
            getattr(callback, "flush", lambda: None)()
