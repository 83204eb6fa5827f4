"""Where a call of `fit` starts: afresh, from a checkpoint, or where the last call stopped."""

import dataclasses
import weakref
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from maxengine._checkpoint.reading import available_steps
from maxengine._checkpoint.store import PathLike, Store, open_store
from maxengine._host.processes import gather
from maxengine._host.reporting import warn
from maxengine._host.watch import same_objects
from maxengine._loop.data import END, Cursor
from maxengine._loop.health import Health
from maxengine._loop.history import History
from maxengine._loop.settings import Settings, settings_of, warn_of_differences
from maxengine._numerics.checks import whole_number
from maxengine._numerics.norm import PyTree

if TYPE_CHECKING:
    from maxengine._engine import Engine


@dataclasses.dataclass(frozen=True)
class Checkpoints:
    """Where and how often `fit` saves. With it, running the same script again resumes the run.

    Attributes:
      directory: A directory or a gs:// URL that holds this run alone.
      every: The number of steps between checkpoints. The last step is saved too.
      keep: How many of the latest to keep, or None for all. While the run goes on, the last one
        that is known to be good is kept besides.
      max_rollbacks: How many times the run may recover from damaged weights or a stall.
      include_frozen: False leaves the model's frozen weights out, as in `Engine.save`.
    """

    directory: PathLike
    _: dataclasses.KW_ONLY
    every: int
    keep: int | None = 3
    max_rollbacks: int = 0
    include_frozen: bool = True

    def __post_init__(self) -> None:
        open_store(self.directory)
        whole_number("every", self.every)
        whole_number("max_rollbacks", self.max_rollbacks, minimum=0)
        if self.keep is not None:
            whole_number("keep", self.keep)


class Snapshot(NamedTuple):
    """What a checkpoint holds, so that nothing is saved twice. It keeps no array alive."""

    directory: object
    arrays: list[weakref.ref]
    rest: object

    def has_arrays_of(self, other: "Snapshot | None") -> bool:
        if other is None or other.directory != self.directory:
            return False
        return same_objects([ref() for ref in self.arrays], [ref() for ref in other.arrays])


@dataclasses.dataclass
class Run:
    """What an engine remembers from one call of `fit` to the next. Most of it is also saved.

    Attributes:
      directory: That of the last call's checkpoints.
      resumed: Whether the present call began by restoring the latest checkpoint.
      saved: What that checkpoint holds.
      interrupted: Whether an error, Ctrl-C or SIGTERM ended the last call.
      rollbacks: For each so far, the step at which its trouble began, and the step restored.
      passes: For each earlier pass over some data, its fingerprints, last step and length.
      to_repeat: After a restart, the passes that the script will ask for again, which are done.
      saved_position: The data's position in the checkpoint, until a call has returned to it.
      callbacks: The states of the callbacks in the checkpoint, until they have been given them.
    """

    history: History | None = None
    cursor: Cursor | None = None
    directory: object = None
    resumed: bool = False
    saved: Snapshot | None = None
    interrupted: bool = False
    health: Health = dataclasses.field(default_factory=Health)
    rollbacks: list[list[int]] = dataclasses.field(default_factory=list)
    settings: Settings = dataclasses.field(default_factory=dict)
    passes: list[PyTree] = dataclasses.field(default_factory=list)
    to_repeat: list[PyTree] = dataclasses.field(default_factory=list)
    saved_position: PyTree = None
    callbacks: dict[str, PyTree] = dataclasses.field(default_factory=dict)

    def as_json(self, callbacks: dict[str, PyTree]) -> dict[str, PyTree]:
        assert self.cursor is not None
        fields = {name: getattr(self, name) for name in ("rollbacks", "settings", "passes")}
        health = dataclasses.asdict(self.health)
        return fields | {"data": self.cursor.tell(), "health": health, "callbacks": callbacks}

    def start(
        self, engine: "Engine", batches: Iterable[PyTree], store: Store | None, end: int | None
    ) -> bool:
        """Readies the engine and the cursor. Returns False if the run had finished this call."""
        steps, saver, script = available_steps(store) if store else [], engine._saver, None
        # A live engine is ahead of its own checkpoints, and may have been edited since.
        if store and steps and steps[-1] > saver.newest.get(store.root, -1):
            before, script = int(engine.step[...]), settings_of(engine)
            engine.restore(store.root)
            if before > int(engine.step[...]):
                warn(f"The engine was at step {before}, and goes back to its directory's latest.")
        self.resumed, self.saved = script is not None, self.saved if steps else None
        is_same_run = store is not None and store.root == self.directory
        self.directory = store and store.root
        if not is_same_run:
            self.passes, self.saved_position = [], None
        if saver.restored is not None:
            root, manifest = saver.restored
            self._adopt(manifest if store and root == store.root else None)
            saver.take_restored()
            if store and script is not None:
                warn_of_differences(script, self.settings, settings_of(engine), store.root)
            if store and root == store.root and manifest["step"] < steps[-1] and script is None:
                warn(
                    f"Going on from step {manifest['step']} will delete the later steps in {root}."
                )
        options = {name: x for name, x in settings_of(engine).items() if isinstance(x, str)}
        self.settings = settings_of(engine) | self.settings | options
        self.health.reopen()
        if self.saved_position is None:
            self._go_on(batches, is_same_run, int(engine.step[...]))
            return True
        return self._return_to_saved_position(batches, int(engine.step[...]), store, end)

    def _adopt(self, manifest: PyTree) -> None:
        """Takes over the run of a checkpoint. None stands for weights from somewhere else."""
        saved = _saved_run(manifest and manifest["extra"])
        self.health = Health(
            **saved.get("health", {"vouched": manifest["step"] if manifest else 0})
        )
        self.rollbacks, self.settings = saved.get("rollbacks", []), saved.get("settings", {})
        self.passes, self.callbacks = saved.get("passes", []), saved.get("callbacks", {})
        self.to_repeat, self.interrupted = list(self.passes), False
        # After a plain save(), each step had one batch.
        self.saved_position = manifest and saved.get("data", {"position": manifest["step"]})

    def go_back(self, extra: PyTree, onset: int, step: int, position: int) -> None:
        """Records a rollback to `step`, whose checkpoint has this `extra`."""
        assert self.cursor is not None
        saved = _saved_run(extra)
        self.health = Health(**saved.get("health", {}) | {"vouched": step, "next_question": 0})
        self.health.reopen()
        self.callbacks = saved.get("callbacks", {})
        self.rollbacks.append([max([onset, *(last for last, _ in self.rollbacks[-1:])]), step])
        self.cursor.move_to(position)

    def _go_on(self, batches: Iterable[PyTree], is_same_run: bool, step: int) -> None:
        """Continues the last call's pass if these are its batches, and otherwise starts one."""
        if (last := self.cursor) is None:
            self.cursor = Cursor(batches)
            return
        wanted = not last.ended and (self.interrupted or is_same_run)
        # One process may have had more batches than another. All must take the same path.
        everyones = gather([wanted, last.source is batches, last.is_live])
        wanted, is_same, is_live = map(all, zip(*everyones, strict=True))
        if is_same and isinstance(batches, Iterator):
            last.reopen()
            return

        def has_more() -> bool:  # until_step may have come just at the end of unsized data.
            return not is_live or all(gather(last.get(last.position, copy=True) is not END))

        if wanted and is_same and is_live and has_more():
            return
        cursor = Cursor(batches)
        if last.position and (wanted or is_same_run):
            saved = last.tell()
            if wanted and (is_same or cursor.starts_like(saved)) and has_more():
                self.cursor = cursor
                cursor.seek(saved)
                return
            self.passes += [[saved["fingerprints"], step, last.position]] * is_same_run
        self.cursor, self.rollbacks = cursor, []

    def _return_to_saved_position(
        self, batches: Iterable[PyTree], step: int, store: Store | None, end: int | None
    ) -> bool:
        is_own_iterator = (
            self.cursor and self.cursor.source is batches and isinstance(batches, Iterator)
        )
        cursor = self.cursor = self.cursor if is_own_iterator and self.cursor else Cursor(batches)
        message = f"Resumed from step {step}" + (f" in {store.root}." if store else ".")
        if self.to_repeat:
            fingerprints, last_step, length = self.to_repeat[0]
            if cursor.starts_like({"position": 1, "fingerprints": fingerprints}):
                if end is None or end >= last_step:
                    del self.to_repeat[0]
                    if isinstance(batches, Iterator):  # The next call's may draw on its source.
                        cursor.seek({"position": length})
                warn(f"{message} The run had finished this call of fit at step {last_step}.")
                return False
        saved, self.to_repeat = self.saved_position, []
        # An iterator that is already past the position cannot go back, and goes on from there.
        if cursor.position <= saved["position"] and not cursor.seek(saved):
            message += (
                " These batches are not that run's, or are in another order, so some may be "
                f"repeated or missed: the first {saved['position']} are passed over. Seed the "
                "shuffle, or give a new run a directory of its own."
            )
        self.saved_position = None
        if end is not None and end <= step:
            message += f" That has reached until_step={end}, so nothing is left to do."
        elif cursor.get(cursor.position, copy=True) is END:
            message += (
                f" The checkpoint had used {cursor.position} batches, and the data has no more, so "
                "nothing is left to train on."
            )
        warn(message)
        return True


def _saved_run(extra: PyTree) -> dict[str, PyTree]:
    return (extra.get("fit") if isinstance(extra, dict) else None) or {}
