"""Writes checkpoints in the background."""

import contextlib
import functools
import json
import sys
import threading
from collections.abc import Collection
from typing import TYPE_CHECKING

import jax
from etils import epath
from jax import Array

from maxengine._checkpoint.contents import Contents, Entries
from maxengine._checkpoint.errors import CheckpointDamaged, CheckpointError, in_every_process
from maxengine._checkpoint.store import FORMAT_VERSION, Manifest, PathLike, Store, open_store
from maxengine._host import calls
from maxengine._host.processes import gather
from maxengine._host.reporting import logger
from maxengine._host.signals import HeldInterrupts
from maxengine._numerics.checks import whole_number
from maxengine._numerics.norm import PyTree

if TYPE_CHECKING:
    from maxengine._engine import Engine


def contents_of(engine: "Engine", include_frozen: bool = True) -> Contents:
    calls.refuse_transform("save", "Call it outside.")
    calls.refuse_pending(engine, "save")
    runner = engine._host
    runner.bind(engine)
    if runner.abstract:
        raise CheckpointError("This engine holds shapes and no values. Restore it first.")
    if jax.process_count() > 1 and engine.mesh is None:
        raise CheckpointError("With several processes, only an engine with a mesh can save.")
    names = runner.structure.names
    in_model = {name for name, path in runner.graph.paths.items() if path[0] == "model"}
    omitted = () if include_frozen else in_model & names.frozen.keys()
    learned = in_model | names.optimizer.keys()
    return Contents(runner.graph, runner.values(), names.weights, learned, names.frozen, omitted)


def _as_json(extra: PyTree) -> PyTree:
    def convert(x: PyTree) -> PyTree:
        if getattr(x, "shape", None) == ():  # Such as a loss from StepMetrics.
            return x.item()
        raise TypeError(f"{type(x).__name__} is not a JSON type")

    try:
        return json.loads(json.dumps(extra, default=convert))
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"extra cannot be saved: {error}. Pass dicts, lists, strings and numbers, and keep "
            "arrays in Variables on the engine."
        ) from error


class Saver:
    """An engine's save in flight, and what it knows of the checkpoints on disk.

    Attributes:
      newest: For each directory, its latest step when this engine last saved or restored there.
      restored: The directory and the manifest of the last restore, until `fit` takes them.
      went_back_in: That directory, until the next save there. Its later steps are abandoned.
    """

    def __init__(self) -> None:
        self.newest: dict[epath.Path, int] = {}
        self.restored: tuple[epath.Path, Manifest] | None = None
        self.went_back_in: epath.Path | None = None
        self._own: set[tuple[epath.Path, int]] = set()  # Saved or restored, and so replaceable.
        self._damaged: set[tuple[epath.Path, int]] = set()
        self._protected: dict[epath.Path, Collection[int | None]] = {}
        self._write: _Write | None = None

    def note_restored(self, store: Store, manifest: Manifest, steps: list[int]) -> None:
        self._own.add((store.root, manifest["step"]))
        # The engine is no longer ahead of what it saved in any other directory.
        self.newest, self.restored = {store.root: steps[-1]}, (store.root, manifest)
        self.went_back_in = store.root

    def disown(self) -> None:
        """Takes all that it has saved or restored for another run's from now on."""
        self._own.clear()

    def take_restored(self) -> None:
        self.restored = None

    def note_damaged(self, store: Store, step: int) -> None:
        """The next save moves it aside, so that it neither blocks a step nor counts as kept."""
        self._damaged.add((store.root, step))

    def protect(self, store: Store, steps: Collection[int | None]) -> None:
        """Exempts steps of a directory from rotation, in place of those before."""
        self._protected[store.root] = steps

    def save(
        self,
        directory: PathLike,
        step: int,
        contents: Contents,
        extra: PyTree,
        keep: int | None,
        overwrite: bool,
    ) -> None:
        store, extra = open_store(directory), _as_json(extra)
        keep = None if keep is None else whole_number("keep", keep)
        self.wait()
        # Orbax numbers its operations with one counter for the process, so two cannot overlap.
        with _STARTING, contextlib.ExitStack() as lock:
            finish_writes()
            entries, arrays = contents.gather()

            def begin() -> str | None:
                if jax.process_index() != 0:
                    return None
                try:
                    lock.enter_context(store.locked())
                    for other in store.steps():
                        if (store.root, other) in self._damaged:
                            store.set_aside(other)
                    self._damaged = {x for x in self._damaged if x[0] != store.root}
                    if not overwrite:
                        self._check_room(store, step, contents, entries)
                    return store.begin(step)
                except OSError as error:
                    message = f"Step {step} could not be saved in {store.root}: {error}."
                    raise CheckpointError(message) from error

            folder = str(gather(in_every_process(begin))[0])
            manifest = {"step": step, "arrays": entries, "extra": extra}
            # Cut short, Orbax leaves threads that wait for ever, and the process cannot exit.
            with HeldInterrupts():
                protected = self._protected.get(store.root, ())
                self._write = _Write(store, manifest, folder, arrays, keep, protected, lock)
                self._own.add((store.root, step))
                self.newest[store.root] = step
                self.went_back_in = None if self.went_back_in == store.root else self.went_back_in
        if (3, 12) <= sys.version_info < (3, 12, 3):
            # These releases start no thread once a script has ended, and Orbax needs new ones.
            self._write.finished.wait()

    def _check_room(self, store: Store, step: int, contents: Contents, entries: Entries) -> None:
        """Raises if this save would delete something that the user did not ask to."""
        steps = store.steps()
        if steps and steps[-1] > step:
            raise CheckpointError(
                f"{store.root} holds step {steps[-1]}, which is later than this engine's "
                f"{step}. Restore from it, pass another directory, or pass overwrite=True to "
                "delete the later steps."
            )
        if step in steps and (store.root, step) not in self._own:
            try:
                theirs = store.manifest(step)
            except CheckpointDamaged:
                return
            ours = {name: entry["checksum"] for name, entry in entries.items()}
            if theirs["format_version"] != FORMAT_VERSION and jax.process_count() == 1:
                ours = contents.checksums(theirs["format_version"])
            if any(ours.get(name) != entry["checksum"] for name, entry in theirs["arrays"].items()):
                raise CheckpointError(
                    f"{store.path(step)} holds step {step} of another run. "
                    "Pass another directory, or overwrite=True to replace it."
                )

    def wait(self) -> None:
        """Finishes the save in flight, and raises if it failed in any process."""
        if (write := self._write) is None:
            return
        write.finished.wait()
        self._write = None
        _UNREAD.discard(write)
        if failure := next(filter(None, gather(write.failure())), None):
            raise CheckpointError(failure) from write.error


class _Write:
    """One save. The arrays may be donated as soon as it has been constructed."""

    def __init__(
        self,
        store: Store,
        manifest: Manifest,
        folder: str,
        arrays: dict[str, Array],
        keep: int | None,
        protected: Collection[int | None],
        lock: contextlib.ExitStack,
    ) -> None:
        import orbax.checkpoint as ocp

        self.store, self.step = store, manifest["step"]
        self.error: Exception | None = None
        self.finished = threading.Event()
        try:
            with jax.set_mesh(None):
                response = ocp.v1.save_async(folder, arrays)
        except Exception as error:
            self.error = error
            raise CheckpointError(self.failure()) from error

        def finish(lock: contextlib.ExitStack) -> None:
            try:
                response.result()
                if jax.process_index() == 0:
                    store.commit(manifest, folder)
                    store.rotate(self.step, keep, protected)
            except Exception as error:
                self.error = error
                with contextlib.suppress(Exception):
                    store.abandon(folder)
            finally:
                lock.close()
                self.finished.set()

        _finish_writes_at_exit()
        _UNREAD.add(self)
        threading.Thread(target=finish, args=(lock.pop_all(),)).start()

    def failure(self) -> str | None:
        if self.error is None:
            return None
        cause = str(self.error).partition("\n")[0][:300]
        return (
            f"Step {self.step} could not be saved in {self.store.root} ({cause}). "
            "Earlier checkpoints are intact. Check the disk's space and permissions."
        )


_UNREAD: set[_Write] = set()  # The saves whose outcome nobody has been told.
_STARTING = threading.Lock()


def finish_writes() -> None:
    """Waits for every engine of this process that is still saving."""
    for write in list(_UNREAD):
        write.finished.wait()


@functools.cache
def _finish_writes_at_exit() -> None:
    def finish() -> None:
        finish_writes()
        for write in list(_UNREAD):
            if write.error is not None:
                logger.error("%s", write.failure())

    # atexit is too late: by then Python has stopped the thread pools that Orbax writes with.
    threading._register_atexit(finish)  # type: ignore[attr-defined]
