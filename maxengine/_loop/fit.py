"""One call of `fit`: draw, launch, read, and then evaluate, call back and save, as is due.

Steps are read late, so that the device always has work. Before it evaluates or saves, the loop
reads them all. Signals take effect between such rounds, or while the loop waits for data.
"""

import contextlib
import math
from collections.abc import Callable, Iterator

import jax

from maxengine._checkpoint.errors import CheckpointError, in_every_process
from maxengine._core import Core
from maxengine._host.launch import Launch
from maxengine._loop import settings
from maxengine._loop.flights import Flight
from maxengine._loop.history import History
from maxengine._loop.keeper import Keeper, WentBack
from maxengine._loop.plan import Plan
from maxengine._loop.progress import Progress
from maxengine._loop.record import Event
from maxengine._loop.recovery import Recovery
from maxengine._loop.run import Run, Session
from maxengine._loop.run_state import Duties
from maxengine._loop.start import Start
from maxengine._loop.step_reader import StepReader
from maxengine._loop.watchers import StopTraining
from maxengine._numerics.metrics import StepMetrics
from maxengine._numerics.norm import PyTree
from maxengine._runtime.batch import stack
from maxengine._runtime.log import warn
from maxengine._runtime.signals import TERMINATED, Signals
from maxengine._runtime.waiting import awaiting


def fit(engine: Core, plan: Plan, session: Session, progress: bool) -> History:
    plan.check_engine(engine)
    engine._refuse_pending("fit")
    if not engine._host.is_lost:
        engine.wait()
    history = History(clip_norm=engine.clip_norm)
    with _holding_the_directory(engine, plan):
        start = Start(engine, plan, session.run)
        run = session.run = start.run
        session.history = history
        run.was_replayed = start.is_replay
        run.state.callbacks |= run.roster.states() if run.checkpointer else {}
        plan.roster.load(run.state.callbacks, already=run.roster)
        run.roster = plan.roster
        if start.is_replay:
            step = int(engine.step[...])
            message = f"The run has passed the end of this call, and is at step {step}."
            warn(f"{message} Nothing was trained.")
            history.events.append(Event(step, "resume", f"{message} Nothing was trained."))
        else:
            Loop(engine, plan, run, history, progress).run(start.notes)
    return history


@contextlib.contextmanager
def _holding_the_directory(engine: Core, plan: Plan) -> Iterator[None]:
    with contextlib.ExitStack() as exits:
        if plan.checkpoints is not None:
            checkpointer = engine._checkpointers[plan.checkpoints.directory]
            if jax.process_index() == 0:
                in_every_process(lambda: exits.enter_context(checkpointer.store.locked()))
            else:
                in_every_process(lambda: None)
            checkpointer.is_supervised = True
            exits.callback(setattr, checkpointer, "is_supervised", False)
        yield


class Loop:
    def __init__(
        self, engine: Core, plan: Plan, run: Run, history: History, progress: bool
    ) -> None:
        self._engine, self._plan, self._run, self._history = engine, plan, run, history
        self._state, self._cursor, self._position = run.state, run.cursor, run.state.position
        self._signals = Signals(can_save=plan.checkpoints is not None)
        step = int(engine.step[...])
        self._bar = Progress(progress, step, self._last_step(step))
        recovery = Recovery(engine, run, plan)
        self._reader = StepReader(engine, run, recovery, history, self._bar)
        self._keeper = Keeper(engine, run, plan, recovery, self._reader)
        self._has_begun = False

    def run(self, notes: list[str]) -> None:
        for watcher in self._plan.roster.watchers:
            watcher.join(self._state.id)
        for note in notes:
            self._reader.tell(self._reader.step, "resume", note)
        with self._following_the_engine(), self._signals, self._bar:
            try:
                self._train_to_the_end()
            except BaseException as error:
                is_terminated = self._signals.terminated
                if self._has_begun:
                    self._keeper.save_what_there_is(is_terminated)
                if is_terminated and not isinstance(error, SystemExit):
                    raise SystemExit(TERMINATED) from error  # The loader's workers got it too.
                raise
        self._run.has_returned = True

    @contextlib.contextmanager
    def _following_the_engine(self) -> Iterator[None]:
        reporter = self._engine._host.reporter
        reporter.follower, self._run.catch_up = self._reader.launched, self._reader.catch_up
        try:
            yield
        finally:
            self._history.preempted = self._signals.terminated
            reporter.follower = self._run.catch_up = None
            if self._has_begun and not self._engine._host.is_lost:
                self._reader.catch_up()
                self._run.note_arrays(self._engine)
            self._plan.roster.flush()

    def _train_to_the_end(self) -> None:
        while True:
            with contextlib.suppress(WentBack):
                return self._train()

    def _train(self) -> None:
        if self._state.is_open and not self._has_begun:  # An interrupted call is taken up.
            self._begin()
        self._do_duties()
        while not self._is_over():
            self._signals.poll()
            self._advance()
        if self._has_begun:
            self._close()
        else:
            self._explain_idleness()

    def _is_halted(self) -> bool:
        """Returns whether a callback has stopped the run, in this process or before a restart."""
        state, roster = self._state, self._plan.roster
        if self._has_begun:
            return state.is_stopped
        if any(watcher.has_stopped for watcher in roster.watchers):
            return True
        return self._run.checkpointer is not None and roster.made_any_of(
            state.stops, self._plan.aim
        )

    def _is_over(self) -> bool:
        plan = self._plan
        is_done = plan.has_reached(self._reader.step) or plan.has_used_up(
            self._position.epochs_done
        )
        return is_done or self._is_halted()

    def _explain_idleness(self) -> None:
        """Rule 3: says why a call has trained nothing, or refuses it."""
        plan, step = self._plan, self._reader.step
        if self._is_halted():
            reason = "A callback has stopped the run. To go on, change or remove it"
            reason += ", or raise its patience, until_step or epochs"
        elif plan.has_reached(step):
            reason = f"The run has reached until_step={plan.until_step}"
        elif self._run.has_returned:
            raise CheckpointError(
                f"The run has used up its epochs={plan.epochs}, so this call would train nothing. "
                "epochs is a total: in place of a loop of fit calls, make one with epochs=, or "
                "raise it. Give another stage, or other data, a directory of its own."
            )
        else:
            reason = f"The run has finished its epochs={plan.epochs}"
        self._reader.tell(step, "resume", f"{reason}. Nothing was trained.")

    def _begin(self) -> None:
        """Opens the call, once it is known to have work to do."""
        engine, state, step = self._engine, self._state, self._reader.step
        state.is_stopped = state.is_stopped and self._is_halted()
        options = settings.options_of(engine)
        for name, value in settings.differences({**options}, state.settings).items():
            change = settings.describe_change(name, state.settings[name], value)
            self._reader.tell(step, "resume", change)
        state.settings |= options
        state.aim, state.is_open, state.clip_norm = self._plan.aim, True, engine.clip_norm
        for tracker in self._plan.roster.trackers:
            tracker.forget_after(step)
        self._keeper.begin()
        self._has_begun = True

    def _advance(self) -> None:
        """Takes one step or one block, and does all that is due after it."""
        plan, before = self._plan, self._reader.step
        count = 1 if self._position.to_drop else plan.steps_in_call(before)
        after = before + count
        is_saved_after = plan.saves_between(before, after) or plan.has_reached(after)
        with self._waiting(), awaiting("the data loader"):
            batches = self._cursor.peek(count, mark=is_saved_after)
        if not batches:
            self._end_epoch()
        elif self._position.to_drop:
            self._use(1)
            self._position.to_drop -= 1
        else:
            if not self._has_begun:
                self._begin()
            self._state.duties = self._duties_after(before, self._launch(batches, count))
            self._keeper.read(leave=plan.calls_in_flight)
            self._do_duties()

    def _duties_after(self, before: int, flights: list[Flight]) -> Duties:
        plan, step = self._plan, self._reader.step
        ends_epoch = self._position.index == self._cursor.length
        ends_epochs = ends_epoch and plan.has_used_up(self._position.epoch + 1)
        is_last = ends_epochs or plan.has_reached(step)
        is_due = ends_epoch if plan.eval_every is None else plan.evaluates_between(before, step)
        metrics = []
        if plan.roster.called:  # Otherwise a block would be waited for in vain.
            metrics = [each for flight in flights for each in flight.metrics()]
        save = plan.saves_between(before, step) and not is_last  # The end is saved anyway.
        return Duties(metrics, evaluate=is_due or is_last, save=save)

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        self._signals.is_waiting = True
        try:
            yield
        finally:
            self._signals.is_waiting = False

    def _use(self, count: int) -> None:
        self._cursor.use(count)
        self._reader.batches += count
        checkpoints = self._plan.checkpoints
        if checkpoints is not None and checkpoints.check_data and self._position.index == count:
            self._cursor.warn_if_order_is_lost()

    def _launch(self, batches: list[PyTree], count: int) -> list[Flight]:
        engine, reader = self._engine, self._reader
        block = stack(batches) if len(batches) == count > 1 else None
        reader.collect()
        # Compiling may take minutes, and until the first launch nothing has changed.
        self._signals.may_interrupt = lambda: not reader.launched
        try:
            metrics = engine.train_step(batches[0]) if block is None else engine.train_steps(block)
        except BaseException:
            self._keeper.is_whole = not reader.launched
            raise
        finally:
            self._signals.may_interrupt = lambda: False
        self._use(1 if block is None else count)
        if isinstance(metrics, StepMetrics):
            self._note_result(metrics)
        return reader.collect()

    def _note_result(self, metrics: StepMetrics) -> None:
        """An override may have added to the metrics, or stepped under a transform of its own."""
        reader = self._reader
        if reader.launched:
            if reader.launched[-1].count == metrics.loss.size:
                reader.launched[-1].metrics = metrics
            return
        step = int(self._engine.step[...])
        if step > reader.step:
            reader.step = step - metrics.loss.size
            reader.launched.append(Launch(metrics))

    def _do_duties(self) -> None:
        duties, callbacks = self._state.duties, self._plan.roster.called
        if duties is None:
            return
        if duties.evaluate and self._plan.eval_sets:
            results = self._evaluate()
            for metrics in duties.metrics[-1:]:
                metrics.aux.update(results)
            duties.evaluate = False
        while duties.called < len(duties.metrics) * len(callbacks):
            index, which = divmod(duties.called, len(callbacks))
            duties.called += 1  # First, so that a callback which saves is not called again.
            self._call_back(callbacks[which], self._engine, duties.metrics[index])
        if duties.save:
            self._keeper.read()
        self._state.duties = None
        if duties.save:
            self._keeper.save()

    def _call_back(self, callback: Callable[..., object], *arguments: PyTree) -> None:
        state, step = self._state, self._reader.step
        try:
            callback(*arguments)
        except StopTraining as stop:
            if not state.is_stopped:
                state.is_stopped = True
                state.stops.append(
                    self._plan.roster.stop_key(
                        getattr(callback, "__self__", callback), self._plan.aim
                    )
                )
                self._keeper.read()  # So that the events stay in the order of their steps.
                reason = f": {stop}" if str(stop) else "."
                self._reader.tell(step, "stop", f"Stopping at step {step}{reason}")
        except Exception:
            self._keeper.is_whole = False  # It may have made half of an edit.
            raise

    def _evaluate(self) -> dict[str, PyTree]:
        self._keeper.read()
        with self._waiting():
            results = self._plan.evaluate(self._engine)
        self._state.evaluated = self._reader.step
        self._reader.add_evaluation(results)
        return results

    def _evaluate_unannounced(self) -> None:
        """Evaluates a step whose callbacks have been called, since its end came without notice."""
        if self._plan.eval_sets and self._state.evaluated != self._reader.step:
            results = self._evaluate()
            for watcher in self._plan.roster.watchers:
                self._call_back(watcher.show, self._engine, results)

    def _end_epoch(self) -> None:
        if self._has_begun and self._plan.eval_every is None:
            self._evaluate_unannounced()
        self._position.ended = True

    def _close(self) -> None:
        """Makes sure that the weights are sound, and then evaluates and saves them."""
        self._keeper.make_sure_of_the_weights()
        self._evaluate_unannounced()
        self._keeper.save_the_end()

    def _last_step(self, step: int) -> int | None:
        """Returns where the call will end, if that is known, for the progress bar."""
        plan, position, length = self._plan, self._position, self._cursor.length
        ends = [math.inf if plan.until_step is None else plan.until_step]
        if length is not None and plan.epochs is not None:
            ends.append(step + (plan.epochs - position.epoch) * length - position.index)
        return None if min(ends) == math.inf else max(int(min(ends)), step)
