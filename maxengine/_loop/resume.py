"""How `fit` uses checkpoints: to resume a run, and to roll back one that has stalled."""

import dataclasses
from typing import Any, Protocol

from maxengine._checkpoint.restoring import available_steps
from maxengine._checkpoint.saving import StateNotFinite
from maxengine._checkpoint.store import CheckpointDamaged, PathLike, Store
from maxengine._host.reporting import TrainingStalled, warn
from maxengine._loop.data import Cursor
from maxengine._numerics.checks import whole_number


@dataclasses.dataclass(frozen=True)
class Checkpoints:
    """Where and how often `fit` saves. With it, running the same script again resumes the run.

    Attributes:
      directory: A directory that holds this run alone.
      every: The number of steps between checkpoints. The last step is saved too.
      keep: How many of the latest to keep, or None for all. At least 2 are kept for rollbacks.
      max_rollbacks: How many times a stalled run may go back to a checkpoint.
      include_frozen: False leaves frozen weights out, as in `Engine.save`.
    """

    directory: PathLike
    _: dataclasses.KW_ONLY
    every: int
    keep: int | None = 3
    max_rollbacks: int = 0
    include_frozen: bool = True

    def __post_init__(self) -> None:
        Store(self.directory)
        whole_number("every", self.every)
        whole_number("max_rollbacks", self.max_rollbacks, minimum=0)
        if self.keep is not None:
            whole_number("keep", self.keep)


class Restorable(Protocol):
    """What resuming needs of an engine."""

    step: Any
    skip_state: Any

    def save(
        self,
        directory: PathLike,
        *,
        extra: Any,
        keep: int | None,
        include_frozen: bool,
        overwrite: bool,
    ) -> None: ...
    def restore(self, directory: PathLike, *, step: int | None = None) -> Any: ...


class Keeper:
    """Saves, resumes and rolls back one run."""

    def __init__(self, engine: Restorable, options: Checkpoints, cursor: Cursor) -> None:
        self.engine = engine
        self.options, self.cursor, self.store = options, cursor, Store(options.directory)
        # For each rollback so far, the last update before the stall and the step restored.
        self.rollbacks: list[list[int]] = []
        self._saved: tuple[int, int] | None = None

    def resume(self) -> None:
        """Restores the latest checkpoint and its data position, if there is one."""
        before = int(self.engine.step[...])
        if not available_steps(self.store):
            if self.options.max_rollbacks:
                self.save(before)
            return
        extra = self.engine.restore(self.store.root)
        step = int(self.engine.step[...])
        if before > step:
            warn(f"The engine was at step {before}, and resumes from the checkpoint of {step}.")
        saved = extra.get("fit") if isinstance(extra, dict) else None
        saved = saved or {"data": {"position": step}, "rollbacks": []}  # From a plain save().
        self.cursor.seek(saved["data"])
        self.rollbacks, self._saved = saved["rollbacks"], (step, self.cursor.position)

    def save(self, step: int, *, last: bool = False, overwrite: bool = False) -> None:
        if self._saved == (step, self.cursor.position):
            return
        keep = self.options.keep
        if keep is not None and self.options.max_rollbacks:
            # A rollback needs a checkpoint from before the last update, which may be the bad one.
            keep = None if int(self.engine.skip_state.streak[...]) else max(keep, 2)
        try:
            self.engine.save(
                self.store.root,
                extra={"fit": {"data": self.cursor.tell(), "rollbacks": self.rollbacks}},
                keep=keep,
                include_frozen=self.options.include_frozen,
                overwrite=overwrite,
            )
        except StateNotFinite as error:
            if last:
                raise
            warn(f"No checkpoint at step {step}: {error}")  # A stall follows, and says the rest.
        else:
            self._saved = step, self.cursor.position

    def roll_back(self, stall: TrainingStalled) -> int:
        """Returns to a step before the trouble, and returns it. The data goes on from here."""
        budget = self.options.max_rollbacks
        if len(self.rollbacks) >= budget:
            if budget:
                stall.add_note(f"All {budget} rollbacks have been used.")
            raise stall
        before = stall.last_update
        if self.rollbacks and stall.last_update <= self.rollbacks[-1][0]:  # No progress since.
            before = min(before, self.rollbacks[-1][1])
        steps = available_steps(self.store)
        earlier = [step for step in steps if step < before]
        # With nothing further back, the oldest is worth another try on new data.
        for step in earlier[::-1] or [s for s in steps[:1] if s <= stall.last_update]:
            try:
                self.engine.restore(self.store.root, step=step)
            except CheckpointDamaged as error:
                warn(str(error))
                continue
            trouble = max([stall.last_update, *(last for last, _ in self.rollbacks[-1:])])
            self.rollbacks.append([trouble, step])
            warn(
                f"Training stalled at step {stall.step}, with no update since step "
                f"{stall.last_update}. Rolled back to step {step}, and going on after batch "
                f"{self.cursor.position} (rollback {len(self.rollbacks)} of {budget})."
            )
            self.engine.skip_state.streak[...] = 0
            self._saved = None
            self.save(step, overwrite=True)  # So that a restart does not repeat the trouble.
            return step
        stall.add_note(f"{self.store.root} has no whole checkpoint from before the stall.")
        raise stall
