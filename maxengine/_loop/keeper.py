"""Keeps a run safe during one call of `fit`: it saves it, rolls it back, or ends it."""

import contextlib

import jax

from maxengine._checkpoint.errors import CheckpointError, StateNotFinite
from maxengine._core import Core
from maxengine._host.causes import nonfinite_among
from maxengine._loop.plan import Plan
from maxengine._loop.recovery import Decision, Recovery
from maxengine._loop.run import Run
from maxengine._loop.saving import RunSaver
from maxengine._loop.step_reader import StepReader, Trouble
from maxengine._runtime.log import logger


class WentBack(Exception):
    """The run was rolled back, so whatever the loop was doing no longer applies."""


class Keeper:
    """Acts on what `Recovery` decides. Whatever reads or saves may raise `WentBack`.

    Attributes:
      is_whole: Whether the engine and the run's state belong together, and so may be saved.
    """

    def __init__(
        self, engine: Core, run: Run, plan: Plan, recovery: Recovery, reader: StepReader
    ) -> None:
        self._engine, self._run, self._state, self._plan = engine, run, run.state, plan
        self._recovery, self._reader = recovery, reader
        self._saver = None if plan.checkpoints is None else RunSaver(engine, run, plan.checkpoints)
        self.is_whole = True
        self._has_given_up = False
        self._saved: object = None  # The run's progress at the last save.
        self._masks: set[str] = set()  # The weights that were not finite from the start.

    def begin(self) -> None:
        """Saves the edits since the last call, so that no rollback undoes them."""
        state, step = self._state, self._reader.step
        edits, names = self._run.edits(self._engine), self._engine._host.structure.names
        if edits & {*names.weights, *names.frozen}:  # The losses may now be higher on purpose.
            state.health.start_afresh(step)
        self._masks = set(self._nonfinite_weights())
        self._recovery.reconsider()
        if self._saver is None:
            return
        self._plan.roster.states()  # It raises on one that cannot be saved.
        self._saver.check_writable()
        if edits:
            state.edited = step
        if edits or not self._saver.has_saved:
            self._saver.save(step)
            self._saved = self._progress()

    def read(self, leave: int = 0) -> None:
        """Reads all but the last `leave` launches, and deals with any trouble among them."""
        while (trouble := self._reader.read(leave)) is not None:
            self._act(trouble)

    def make_sure_of_the_weights(self) -> None:
        """No loss has been seen after the last update, and too few after those before it."""
        self.read()
        recovery, health, step = self._recovery, self._state.health, self._reader.step
        ruined = [name for name in self._nonfinite_weights() if name not in self._masks]
        if ruined:
            self._act_now(recovery.after_nonfinite(step, f"{ruined[0]} holds NaN or Inf"))
        if health.ends_high and health.damaged_at is None:
            self._act_now(recovery.after_high_losses(step))
        self._act_now(recovery.on_lasting_damage(step, is_end=True))

    def save(self, *, wait: bool = False) -> None:
        if self._saver is None:
            return
        step = self._reader.step
        try:
            self._saver.save(step, wait=wait)
        except StateNotFinite as error:
            self._act_now(self._recovery.after_nonfinite(step, error.cause))
        except CheckpointError:
            self.is_whole = False  # It has been tried twice.
            raise
        self._saved = self._progress()

    def save_the_end(self) -> None:
        self._state.is_open = False
        try:
            self.save(wait=True)
            self._engine.wait()
        except BaseException:
            self._state.is_open = True  # So that the next call saves it.
            raise

    def save_what_there_is(self, is_terminated: bool) -> None:
        """Rule 7: an interruption costs no step."""
        # Only SIGTERM and a stall come to all processes at once. Alone, a save would hang.
        is_everywhere = jax.process_count() == 1 or is_terminated or self._has_given_up
        if self._saver is None or self._engine._host.is_lost or not is_everywhere:
            return
        if not self.is_whole:
            self._saver.finish()
            return
        with contextlib.suppress(WentBack):
            self.read()
        step = self._reader.step
        if is_terminated:
            self._reader.tell(step, "stop", f"Received SIGTERM: saving step {step}.")
        try:
            has_failed = not self._saver.finish()
            if is_terminated or has_failed or self._progress() != self._saved:
                self._saver.save_interrupted(step)
        except (CheckpointError, RuntimeError) as failure:  # The first error is the one to raise.
            logger.error("The interrupted run could not be saved: %s", failure)

    def _nonfinite_weights(self) -> list[str]:
        self._engine._host.bind(self._engine)
        return nonfinite_among(self._engine._host.state().weights)

    def _progress(self) -> object:
        state, position = self._state, self._state.position
        place = position.epoch, position.index, position.ended, position.to_drop
        return self._reader.step, place, state.evaluated, state.duties is None

    def _act_now(self, decision: Decision) -> None:
        if decision.kind:
            self._act(Trouble(decision, self._reader.step, self._reader.batches))

    def _act(self, trouble: Trouble) -> None:
        decision = trouble.decision
        self._reader.tell(trouble.step, decision.kind, decision.message)
        if decision.back_to is not None:
            self._roll_back(decision.back_to, trouble.batches)
        if decision.error is not None:
            # Bad data should cost no training, and damaged weights must not be resumed from.
            self.is_whole, self._has_given_up = self._state.health.damaged_at is None, True
            self._reader.catch_up()
            self._engine.skip_state.restart_streak()
            raise decision.error

    def _roll_back(self, step: int, batches_at_trouble: int) -> None:
        """Rule 8: restores the engine, the health and the callbacks, and nothing else."""
        engine, state, checkpointer = self._engine, self._state, self._run.checkpointer
        assert checkpointer is not None and self._saver is not None
        self.is_whole = False
        self._saver.finish()
        restoration = engine._verify(checkpointer, step)
        engine._become(checkpointer, restoration)
        checkpointer.run = self._run
        engine.skip_state.restart_streak()
        state.go_back(restoration.manifest)
        self._plan.roster.load(state.callbacks)
        self._reader.go_back_to(step)
        # The data goes on after all that may have been launched before the trouble was seen, so
        # that the run does not depend on whether an interruption made the loop read it sooner.
        goes_on_at = batches_at_trouble + self._plan.calls_in_flight * self._plan.block
        state.position.to_drop = max(goes_on_at - self._reader.batches, 0)
        self._saver.save(step, wait=True, overwrite=True)  # Or a restart would meet it again.
        self._saved, self.is_whole = self._progress(), True
        raise WentBack
