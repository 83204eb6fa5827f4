"""How `fit` saves: what it protects from rotation, and what it does when a write fails."""

import jax

from maxengine._checkpoint.errors import CheckpointError, StateNotFinite, in_every_process
from maxengine._core import Core
from maxengine._loop.plan import Checkpoints
from maxengine._loop.run import Run
from maxengine._runtime.log import warn


class RunSaver:
    """One call's saves. A write that fails is tried again, and a second failure ends the call."""

    def __init__(self, engine: Core, run: Run, options: Checkpoints) -> None:
        assert run.checkpointer is not None
        self._engine, self._run, self._options = engine, run, options
        self._checkpointer = run.checkpointer

    @property
    def has_saved(self) -> bool:
        return self._checkpointer.held is not None

    def check_writable(self) -> None:
        store = self._checkpointer.store

        def probe() -> None:
            try:
                if jax.process_index() == 0:
                    store.check_writable()
            except OSError as error:
                raise CheckpointError(
                    f"Nothing can be saved in {store.root}: {error}. Check the disk's space and "
                    "permissions, or pass another directory."
                ) from error

        in_every_process(probe, attempts=2)

    def save(self, step: int, *, wait: bool = False, overwrite: bool = False) -> None:
        """Saves a regular checkpoint. `overwrite` deletes the later steps, for a rollback."""
        self._checkpointer.protected = self._steps_to_protect()
        self._save(step, self._options.keep, wait, overwrite)

    def save_interrupted(self, step: int) -> None:
        """Saves so that the directory ends as it would have without the interruption.

        Such a checkpoint pushes no other out, and the next one deletes it.
        """
        checkpointer, state = self._checkpointer, self._run.state
        held = checkpointer.held
        state.is_interim = held is not None and (
            held["step"] != step or step in checkpointer.interim
        )
        try:
            self._save(step, None, wait=True, overwrite=False)
            if state.is_interim:
                checkpointer.interim.add(step)
        finally:
            state.is_interim = False

    def finish(self) -> bool:
        """Waits for the write in flight, and returns False if it failed."""
        try:
            self._checkpointer.wait()
        except CheckpointError as error:
            warn(str(error))
            return False
        return True

    def _save(self, step: int, keep: int | None, wait: bool, overwrite: bool) -> None:
        def attempt(wait: bool) -> None:
            root, frozen = self._checkpointer.store.root, self._options.include_frozen
            self._engine.save(root, keep=keep, include_frozen=frozen, overwrite=overwrite)
            if wait:
                self._checkpointer.wait()

        if self.finish():
            try:
                return attempt(wait)
            except StateNotFinite:
                raise
            except CheckpointError as error:
                warn(f"{error} Saving step {step} again.")
        attempt(wait=True)

    def _steps_to_protect(self) -> set[int]:
        """Until the run is over and sound, rotation spares what a rollback may need."""
        state = self._run.state
        health, steps = state.health, self._run.steps_to_go_back_to()
        if health.damaged_at is not None:
            return set() if state.good is None else {state.good}
        if health.is_calm and not state.is_open:
            return set()
        vouched = [step for step in steps if step <= health.vouched] or steps[:1]
        protected = set(vouched[-1:])
        if not health.is_calm:  # A sudden damage came no earlier than the last ordinary loss.
            protected.update([step for step in steps if step < health.last_calm][-1:])
        return protected
