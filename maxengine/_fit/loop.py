"""The loop of one call of `fit`.

A checkpoint never falls between two callbacks of one step, so a resume neither repeats nor omits
any. It is normally taken after them. If the step's evaluation fails it is taken before them, and
the resume starts with that evaluation. SIGTERM and Ctrl-C only set a flag, which is read between
steps, except that they interrupt a wait for data.
"""

import contextlib
from collections.abc import Callable, Iterator

import jax

from maxengine._checkpoint.errors import CheckpointError, StateNotFinite
from maxengine._fit.callbacks import StopTraining
from maxengine._fit.health import Health, RolledBack
from maxengine._fit.recorder import Recorder
from maxengine._fit.run import Run, Unfinished
from maxengine._history.progress import Progress
from maxengine._host.interface import Handle
from maxengine._host.signals import Signals
from maxengine._numerics.metrics import StepMetrics
from maxengine._numerics.norm import PyTree
from maxengine._sharding.processes import awaiting, logger
from maxengine._state.batch import stack
from maxengine._state.sampled import Sampled

_HOW_TO_GO_ON = "To go on, raise until_step, epochs, or the patience of EarlyStopping."


class Loop:
    """Trains a run until it reaches the totals of this call, or is stopped."""

    def __init__(self, run: Run, shows_progress: bool) -> None:
        self._run, self._plan, self._engine = run, run.plan, run.plan.engine
        self._handle = run.plan.handle
        self._status, self._cursor, self._totals = run.status, run.cursor, run.plan.totals
        self._saves = run.plan.checkpoints is not None
        self._signals = Signals(can_save=self._saves)
        self._bar = Progress(shows_progress, self._handle.current_step(), self._last_step())
        self._recorder = Recorder(run, self._bar)
        self._health = Health(run, self._recorder)
        self._runners = [Handle(x).runner for x in run.plan.saveable().engines.values()]
        self._is_between_steps = False  # True wherever a checkpoint would resume exactly.
        self._has_trained = False
        # A saved run that a callback stopped stays stopped, until its limits are raised.
        if not self._saves or (self._status.totals and self._totals.exceed(self._status.totals)):
            self._status.is_stopped = False

    def train(self) -> None:
        for callback in self._plan.callbacks.after_evaluation:
            callback.on_start(self._status.id, self._plan.checksum_of_held_out)
        with self._signals, self._bar, self._following_the_engine():
            while self._run.notes:
                self._recorder.tell("resume", self._run.notes.pop(0))
            if self._status.is_finished and self._is_over():
                self._explain_why_nothing_is_trained()
            else:
                self._begin()
            while not self._status.is_finished:
                with contextlib.suppress(RolledBack):
                    if self._run.unfinished:
                        self._finish_step(*self._run.unfinished)
                    elif self._is_over():
                        self._finish()
                    else:
                        self._advance()
            self._run.has_returned = True

    def _advance(self) -> None:
        """Takes one step or one block, and does all that is due after it."""
        plan, before = self._plan, self._recorder.step
        self._is_between_steps = True
        self._signals.poll()
        batches = self._draw(count := plan.steps_after(before))
        if not batches:
            return self._end_epoch()
        each_step = self._train(batches, is_block=len(batches) == count > 1)
        self._health.check(batches[-1])
        self._finish_step(before, each_step, batches[-1])

    def _finish_step(self, before: int, each_step: list[StepMetrics], batch: PyTree) -> None:
        """Evaluates, calls back and saves, as is due after the steps since `before`."""
        plan, step, epoch = self._plan, self._recorder.step, self._cursor.current
        ends_epoch, self._has_trained = epoch.used == epoch.length, True
        is_last = self._totals.are_reached(step, epoch.number + ends_epoch)
        is_due = plan.is_due(plan.eval_every, before, step) if plan.eval_every else ends_epoch
        if (is_due or is_last) and plan.eval_sets:
            self._run.unfinished = Unfinished(before, each_step, self._health.needed(batch))
            results = self._evaluate()
            for metrics in each_step[-1:]:
                metrics.aux.update(results)
        self._run.unfinished = None
        self._restart_noise(0)
        for metrics in each_step:
            known = set(metrics.aux)
            for callback in plan.callbacks.after_step:
                self._call(callback, metrics)
            self._recorder.add_from_callbacks(metrics, metrics.aux.keys() - known)
        self._recorder.collect()
        if is_last or self._status.is_stopped:
            self._health.check(batch, is_end=True)
        elif plan.is_due(plan.save_every, before, step) or not self._run.recovery.good:
            self._save()
        if self._health.stall is not None:
            self._is_between_steps = not self._status.is_stopped
            raise self._health.stall

    def _is_over(self) -> bool:
        is_done = self._totals.are_reached(self._recorder.step, self._cursor.epochs_done)
        return is_done or self._status.is_stopped

    def _begin(self) -> None:
        """Records this call's totals. Saving at once reveals a directory that cannot be written."""
        status, recovery, step = self._status, self._run.recovery, self._recorder.step
        if status.is_finished and status.totals not in ([], list(self._totals)):
            status.passed.append(status.totals)
        status.totals, status.is_finished = list(self._totals), False
        self._recorder.start_at(step)
        if not self._saves:
            return
        for tracker in self._plan.callbacks.trackers:
            tracker.remember_in(self._plan.checkpointer.store.root / f"tracked-{status.id}")
        self._plan.saveable().leave_all_but(self._plan.checkpointer)
        is_saved, was_edited = self._run.is_saved(step), self._handle.runner.was_edited
        if was_edited:  # A rollback must not undo the user's edit, so forget earlier checkpoints.
            recovery.good, recovery.unconfirmed = [], None
        if not (recovery.good or self._run.unfinished or (was_edited and is_saved)):
            recovery.note_save(step)
        self._run.save(step, wait=is_saved, keeps_arrays=True)

    def _draw(self, count: int) -> list[PyTree]:
        plan, before = self._plan, self._recorder.step
        is_before_save = plan.is_due(plan.save_every, before, before + count)
        is_before_save |= self._totals.are_reached(before + count, 0)
        self._restart_noise()
        if self._saves and plan.callbacks.after_step:  # Separate their edits from the loader's.
            self._handle.bind()
            self._run.note_edits(before)
        # Drawing a batch may change the objects in `also`, so it then counts as part of the step.
        self._is_between_steps = self._signals.is_waiting = not plan.also
        try:
            with awaiting("the data loader"):
                return self._cursor.peek(count, is_before_save=is_before_save)
        except BaseException:
            self._signals.is_waiting = False
            # If the loader has edited the engine, do not save: a resume would repeat the edit.
            self._is_between_steps &= not self._handle.bind().was_edited
            raise
        finally:
            self._signals.is_waiting = False

    def _restart_noise(self, count: int = 2**31) -> None:
        """Resets the counter that seeds `predict`, so that a resume draws the same random numbers.

        Callbacks count up from 0, and all other callers from 2**31.
        """
        for runner in self._runners:
            runner.forward_calls = count

    def _train(self, batches: list[PyTree], is_block: bool) -> list[StepMetrics]:
        """Trains on the batches, in one call if they stack. Returns the callbacks' metrics."""
        recorder, launched = self._recorder, []
        block = stack(batches) if is_block else None
        train = self._engine.train_step if block is None else self._engine.train_steps
        recorder.collect()
        for batch in batches if block is None else [block]:
            try:
                returned = train(batch)
            finally:  # A batch that is refused has changed nothing.
                self._is_between_steps &= not recorder.launched
            self._is_between_steps, self._has_trained = False, True
            self._cursor.use(1 if block is None else len(batches))
            self._run.note_edits(recorder.step)
            launched += recorder.collect(returned)
        if self._plan.checkpoints and self._plan.checkpoints.check_data:
            self._cursor.warn_if_order_is_lost()
        # Avoid a device sync when there are no callbacks.
        return [x for steps in launched if self._plan.callbacks.after_step for x in steps.metrics()]

    def _evaluate(self) -> dict[str, PyTree]:
        if not self._plan.eval_sets or self._status.evaluated == self._recorder.step:
            return {}
        self._recorder.read()
        try:
            results = self._plan.evaluate()
        except Exception:
            self._is_between_steps = True  # An evaluation changes nothing.
            raise
        self._status.evaluated = self._recorder.step
        self._recorder.add_evaluation(results)
        return results

    def _evaluate_after_callbacks(self) -> None:
        """Evaluates a step that has turned out to be the last of its epoch or of the run."""
        if results := self._evaluate():
            for callback in self._plan.callbacks.after_evaluation:
                self._call(callback.on_evaluation, results)

    def _call(self, callback: Callable[..., object], argument: PyTree) -> None:
        try:
            callback(self._engine, argument)
        except StopTraining as stop:
            if not self._status.is_stopped:
                self._status.is_stopped = True
                reason = f": {stop}" if str(stop) else "."
                said = f"Stopping at step {self._recorder.step}{reason}"
                self._recorder.tell("stop", f"{said} {_HOW_TO_GO_ON}" if self._saves else said)

    def _end_epoch(self) -> None:
        self._is_between_steps = False
        if self._plan.eval_every is None:
            self._evaluate_after_callbacks()
        self._cursor.has_ended = True

    def _finish(self) -> None:
        """Makes sure of the weights, and then evaluates and saves them."""
        step, lost = self._recorder.step, self._run.recovery.steps_lost
        self._health.check(None, is_end=True)
        self._evaluate_after_callbacks()
        if lost and not (self._status.is_stopped or self._totals.are_reached(step, 0)):
            self._recorder.tell(
                "stop",
                f"The data has ended at step {step}, {lost} steps short, because a rollback uses "
                "no batch again. Raise epochs to make them up.",
            )
        self._status.is_finished = True
        self._save()
        if self._health.stall is not None:
            raise self._health.stall

    def _explain_why_nothing_is_trained(self) -> None:
        if self._status.is_stopped:
            reason = f"A callback has stopped the run. {_HOW_TO_GO_ON}"
        elif self._totals.are_reached(self._recorder.step, 0):
            reason = f"The run has reached until_step={self._totals.until_step}."
        elif self._run.has_returned:
            raise CheckpointError(
                f"The run has used up its epochs={self._totals.epochs}, so this call would train "
                "nothing. epochs is a total: in place of a loop of fit calls, make one with "
                "epochs=, or raise it. Give another stage, or other data, a directory of its own."
            )
        else:
            reason = f"The run has finished its epochs={self._totals.epochs}."
        anew = " To train with other settings, give the new run a new directory." * self._saves
        self._recorder.tell("resume", f"{reason} Nothing was trained.{anew}")

    def _save(self) -> None:
        if not self._saves:
            return
        recovery, step, is_last = self._run.recovery, self._recorder.step, self._status.is_finished
        self._recorder.read()
        before = recovery.good, recovery.unconfirmed
        if is_last and self._has_trained and self._run.losses.are_usual:
            recovery.good, recovery.unconfirmed = (
                [],
                None,
            )  # The run ended well, so keep no fallback.
        recovery.note_save(step)
        try:
            self._run.save(step, wait=is_last, keeps_arrays=not self._has_trained)
        except BaseException as error:
            recovery.good, recovery.unconfirmed = before
            self._status.is_finished = False
            if isinstance(error, StateNotFinite):
                self._health.undo(error.cause)
            raise

    def _save_interrupted(self) -> None:
        """Saves the steps since the last checkpoint, so that an interruption costs none."""
        step, is_terminated = self._recorder.step, self._signals.terminated
        # Saving needs every process, so save only after an error that all of them have met.
        sources = self._cursor.current.source, *self._plan.eval_sets.values()
        is_shared = any(isinstance(x, Sampled) and x.has_failed_everywhere for x in sources)
        is_everywhere = jax.process_count() == 1 or is_terminated or is_shared or self._health.stall
        can_save = self._saves and is_everywhere and self._is_between_steps
        if not can_save or self._run.is_saved(step):
            return
        if is_terminated:
            self._recorder.tell("stop", f"Received SIGTERM: saving step {step}.")
        try:
            self._run.save(step, wait=True)
        except (CheckpointError, RuntimeError) as failure:  # The first error is the one to raise.
            logger.error("The interrupted run could not be saved: %s", failure)

    @contextlib.contextmanager
    def _following_the_engine(self) -> Iterator[None]:
        """Records every step that the engine takes, and saves if an error ends the loop."""
        runner = self._handle.runner
        self._run.history.clip_norm = self._handle.options.clip_norm
        runner.reporter.follower = self._recorder.launched
        try:
            yield
        except BaseException:
            if not runner.is_lost:
                self._recorder.read()
                self._save_interrupted()
            raise
        finally:
            runner.reporter.follower = None
            self._restart_noise()
            self._plan.callbacks.flush()

    def _last_step(self) -> int | None:
        """Returns where the call will end, if that is known, for the progress bar."""
        until_step, epochs, _ = self._totals
        step, epoch = self._handle.current_step(), self._cursor.current
        ends = [] if until_step is None else [until_step]
        if epoch.length is not None and epochs is not None:
            ends.append(step + (epochs - epoch.number) * epoch.length - epoch.used)
        return max(min(ends), step) if ends else None
