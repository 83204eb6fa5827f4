"""How `fit` keeps a run safe: it saves it, and brings it back from damaged weights or a stall."""

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax

from maxengine._checkpoint.errors import StateNotFinite
from maxengine._checkpoint.reading import available_steps
from maxengine._checkpoint.store import open_store
from maxengine._host.reporting import TrainingStalled, warn
from maxengine._host.signals import HeldInterrupts
from maxengine._loop.examination import Verdict, examine
from maxengine._loop.resume import Checkpoints, Run, Snapshot
from maxengine._loop.watchers import Watcher
from maxengine._numerics.norm import PyTree

if TYPE_CHECKING:
    from maxengine._engine import Engine


class Recovery:
    """One call's use of its checkpoints. Without any, it can only warn."""

    def __init__(
        self, engine: "Engine", run: Run, options: Checkpoints | None, watchers: Sequence[Watcher]
    ) -> None:
        self.engine, self.run, self.options, self.watchers = engine, run, options, watchers
        self.store = open_store(options.directory) if options else None
        self.budget = options.max_rollbacks if options else 0
        self._good: int | None = None  # A checkpoint from before a damage that was not undone.

    def begin(self, step: int, is_past: bool) -> None:
        if not is_past:  # Or the saved states are those of a later call's callbacks.
            self._load_watchers()
        if self.run.resumed:
            self.run.saved = self._snapshot()
        elif self.budget and not self._snapshot().has_arrays_of(self.run.saved):
            self.save(step)  # So that no rollback has to undo what the user did before this call.

    def _load_watchers(self) -> None:
        for name, watcher in self._named_watchers().items():
            if name in self.run.callbacks:
                watcher.set_state(self.run.callbacks[name])
        self.run.callbacks = {}

    def _named_watchers(self) -> dict[str, Watcher]:
        return {f"{type(each).__name__} {each.metric}": each for each in self.watchers}

    def _watcher_states(self) -> dict[str, PyTree]:
        states = {name: each.get_state() for name, each in self._named_watchers().items()}
        return states | self.run.callbacks

    def _snapshot(self) -> Snapshot:
        assert self.run.cursor is not None
        self.engine._host.bind(self.engine)
        arrays = list(map(weakref.ref, jax.tree.leaves(self.engine._host.values())))
        rest = self.run.cursor.position, len(self.run.rollbacks), self._watcher_states()
        return Snapshot(self.store and self.store.root, arrays, rest)

    def save(self, step: int, *, last: bool = False) -> None:
        if self.options is None or self.store is None:
            return
        now, before = self._snapshot(), self.run.saved
        if before is not None and now.has_arrays_of(before) and now.rest == before.rest:
            return
        health, steps = self.run.health, available_steps(self.store)
        vouched = [other for other in steps if other <= health.vouched] or steps[:1]
        good = max(vouched, default=None) if health.damaged_at is None else self._good
        is_over = last and health.is_calm and health.damaged_at is None
        likely = (
            None
            if health.is_calm
            else max((x for x in steps if x < health.last_calm), default=None)
        )
        self.engine._saver.protect(self.store, set() if is_over else {good, likely})
        try:
            self.engine.save(
                self.store.root,
                extra={"fit": self.run.as_json(self._watcher_states())},
                keep=self.options.keep,
                include_frozen=self.options.include_frozen,
                overwrite=self.engine._saver.went_back_in == self.store.root,
            )
        except StateNotFinite as error:
            if last:
                raise
            warn(f"No checkpoint at step {step}: {error}")  # A stall follows, and says the rest.
        else:
            self.run.saved = now

    def _examine(self, onset: int, step: int) -> Verdict:
        """Judges the weights, given a trouble that began at `onset` and showed at `step`."""
        health, rollbacks = self.run.health, self.run.rollbacks
        steps = available_steps(self.store) if self.store else []
        # A trouble that is back before the run has passed it may have a cause further back.
        is_repeat = bool(rollbacks) and onset <= rollbacks[-1][0]
        before = min(onset, rollbacks[-1][1]) if is_repeat else onset
        # With nothing further back, the oldest is worth another try on new data.
        earlier = [x for x in steps if x < before] or [x for x in steps[:1] if x <= onset]
        vouched = sum(x <= health.vouched for x in earlier)
        verdict = examine(self.engine, health, self.store, earlier[max(vouched - 2, 0) :])
        health.note_answer(step, verdict.damaged)
        if verdict.damaged:
            self._good = (
                max(earlier[:vouched], default=None) if verdict.good is None else verdict.good
            )
        return verdict

    def after_high_losses(self, step: int, position: int) -> int | None:
        """Questions the weights. Returns the step that it went back to, if it did."""
        verdict = self._examine(step, step)
        if not verdict.damaged:
            return None
        trouble = f"By step {step} the weights are damaged: {verdict.evidence}."
        if verdict.good is not None and len(self.run.rollbacks) < self.budget:
            return self._roll_back(trouble, step, verdict.good, position)
        warn(f"{trouble} {self.advice()}")
        return None

    def after_stall(self, stall: TrainingStalled, position: int) -> int | None:
        """Uses up one rollback, or raises. Returns the step that it went back to, if it did."""
        if self.store is None:
            raise stall
        verdict = self._examine(stall.last_update, stall.step)
        trouble = (
            f"Training stalled at step {stall.step}, with no update since step {stall.last_update}."
        )
        if len(self.run.rollbacks) >= self.budget or (verdict.damaged and verdict.good is None):
            sound = f"The weights are sound, so the data is at fault. {self._budget_note()}"
            stall.add_note(
                f"The weights are damaged. {self.advice()}" if verdict.damaged else sound
            )
            raise stall
        if verdict.good is not None:
            return self._roll_back(trouble, stall.last_update, verdict.good, position)
        self.run.rollbacks.append([-1, stall.step])
        warn(
            f"{trouble} The weights are sound, so the data is at fault. Keeping them and going on "
            f"(rollback {len(self.run.rollbacks)} of {self.budget})."
        )
        return None

    def advice(self) -> str:
        """Says what to do about damaged weights that were not rolled back."""
        if self.store is None:
            return "To have such damage undone, pass Checkpoints(..., max_rollbacks=3) to fit."
        if self._good is None:
            return f"{self.store.root} has no whole checkpoint from before that."
        call = f"engine.restore({str(self.store.root)!r}, step={self._good})"
        return f"Step {self._good} is from before that, and is kept: {call}. {self._budget_note()}"

    def _budget_note(self) -> str:
        if self.budget and len(self.run.rollbacks) >= self.budget:
            return f"All {self.budget} rollbacks have been used."
        return "" if self.budget else "With max_rollbacks, fit would go on by itself."

    def _roll_back(self, trouble: str, onset: int, step: int, position: int) -> int:
        """Restores `step`. The data goes on from `position`, just after the trouble."""
        assert self.store is not None and self.run.cursor is not None
        run, engine = self.run, self.engine
        with HeldInterrupts():
            extra = engine.restore(self.store.root, step=step)
            engine._saver.take_restored()
            engine.skip_state.restart_streak()
            run.go_back(extra, onset, step, position)
        self._load_watchers()
        warn(
            f"{trouble} Rolled back to step {step}, and going on after batch {position} "
            f"(rollback {len(run.rollbacks)} of {self.budget})."
        )
        self.save(step)  # So that a restart does not repeat the trouble.
        return step
