"""A directory as one owner knows it, and that owner's save in flight."""

import contextlib
import json
import sys
import threading
from typing import Protocol

import jax
from etils import epath

from maxengine._checkpoint.contents import Contents, Entries
from maxengine._checkpoint.errors import CheckpointError, in_every_process
from maxengine._checkpoint.manifest import Manifest, verified
from maxengine._checkpoint.paths import PathLike, open_store
from maxengine._checkpoint.store import Store
from maxengine._checkpoint.writing import UNREAD, Write, finish_writes
from maxengine._numerics.checks import check_depth, whole_number
from maxengine._numerics.norm import PyTree
from maxengine._runtime.processes import gather
from maxengine._runtime.signals import HeldInterrupts

# Orbax numbers its operations with one counter for the process, so two cannot start at once.
_STARTING = threading.Lock()


class LiveRun(Protocol):
    def describe(self) -> PyTree:
        """Returns the JSON that a checkpoint keeps under "run", or None if none may be saved."""


class Checkpointer:
    """Saves in one directory.

    Attributes:
      held: The manifest that the owner's state last was: that of its last save or restore.
      run: The run that every save here carries. Without one, it carries the directory's own.
      damaged: Steps that could not be read. The next save moves them aside.
      protected: Steps that rotation spares.
      interim: Steps that only bridge an interruption. The next save deletes them.
      files: Others that the next save writes first, by their names in the directory.
      is_supervised: Whether `fit` deals with failed writes, so that nobody else raises them.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self.held: Manifest | None = None
        self.run: LiveRun | None = None
        self.damaged: set[int] = set()
        self.protected: set[int] = set()
        self.interim: set[int] = set()
        self.files: dict[str, bytes] = {}
        self.is_supervised = False
        self._write: Write | None = None
        self._superseded: set[int] = set()  # The interim steps that this write deletes.

    def holds(self, manifest: Manifest) -> bool:
        """Returns whether the owner last saved or restored this very checkpoint."""
        keys = "step", "arrays"
        return self.held is not None and all(self.held[key] == manifest[key] for key in keys)

    def save(
        self, step: int, contents: Contents, labels: Manifest, keep: int | None, overwrite: bool
    ) -> None:
        """Starts a save. `labels` are the manifest's "extra" and "run"."""
        keep = None if keep is None else whole_number("keep", keep)
        manifest = {"step": step, **labels, "extra": _as_json(labels["extra"])}
        self.wait()
        with _STARTING, contextlib.ExitStack() as lock:
            finish_writes()
            manifest["arrays"], arrays = contents.gather()
            begun = in_every_process(lambda: self._begin(manifest, overwrite, lock))
            folder = str(gather(begun)[0])
            self.damaged.clear()
            self.interim.discard(step)
            protected, interim = set(self.protected), set(self.interim)

            def tidy() -> None:
                for other in interim:
                    self.store.remove(other)
                self.store.rotate(step, keep, protected)

            # Cut short, Orbax leaves threads that wait for ever, and the process cannot exit.
            with HeldInterrupts():
                files = dict(self.files)
                self._write = Write(self.store, manifest, folder, arrays, files, tidy, lock)
                self._superseded = interim
        if (3, 12) <= sys.version_info < (3, 12, 3):
            # These releases start no thread once a script has ended, and Orbax needs new ones.
            self._write.finished.wait()

    def _begin(self, manifest: Manifest, overwrite: bool, lock: contextlib.ExitStack) -> str | None:
        """Makes room for a save, in the first process. Returns where its arrays go."""
        if jax.process_index() != 0:
            return None
        store, step = self.store, manifest["step"]
        try:
            lock.enter_context(store.locked())
            steps = store.steps()
            for other in self.damaged.intersection(steps):
                store.set_aside(other)
                steps.remove(other)
            if not overwrite:
                self._check_room(steps, step, manifest["arrays"])
            if manifest["run"] is None and steps:
                manifest["run"] = self._inherited_run(steps[-1], overwrite)
            return store.begin(step)
        except CheckpointError:
            raise
        except Exception as error:  # A bucket's client raises more than OSError.
            message = f"Step {step} could not be saved in {store.root}: {error}."
            raise CheckpointError(message) from error

    def _inherited_run(self, latest: int, overwrite: bool) -> PyTree:
        """Returns the directory's run, unless another's state is about to replace it."""
        source = self.held
        if source is None and not overwrite:
            source = verified(self.store.path(latest))
        return None if source is None else run_in(source)

    def _check_room(self, steps: list[int], step: int, entries: Entries) -> None:
        """Raises if this save would delete something that the user did not ask to."""
        if steps and steps[-1] > step:
            raise CheckpointError(
                f"{self.store.root} holds step {steps[-1]}, which is later than this engine's "
                f"{step}. Restore from it, pass another directory, or pass overwrite=True to "
                "delete the later steps."
            )
        theirs = verified(self.store.path(step)) if step in steps else None
        if theirs is None or self.holds(theirs):
            return
        for name, entry in theirs["arrays"].items():
            if entries.get(name, {}).get("checksum") != entry["checksum"]:
                raise CheckpointError(
                    f"{self.store.path(step)} holds step {step} of another run. "
                    "Pass another directory, or overwrite=True to replace it."
                )

    def wait(self) -> None:
        """Finishes the save in flight, and raises if it failed in any process."""
        write = self._write
        if write is None:
            return
        write.finished.wait()
        self._write = None
        UNREAD.discard(write)
        for failure in gather(write.failure()):
            if failure:
                raise CheckpointError(failure) from write.error
        self.held = write.manifest
        self.interim -= self._superseded
        self.files = {name: x for name, x in self.files.items() if name not in write.files}


class Checkpointers:
    """All the directories that one owner has used."""

    def __init__(self) -> None:
        self._by_root: dict[epath.Path, Checkpointer] = {}

    def __getitem__(self, directory: PathLike) -> Checkpointer:
        store = open_store(directory)
        return self._by_root.setdefault(store.root, Checkpointer(store))

    def wait(self) -> None:
        finish_writes()
        for checkpointer in self._by_root.values():
            if not checkpointer.is_supervised:
                checkpointer.wait()

    def holds_step(self, step: int) -> bool:
        """Returns whether the owner has saved or restored this step, anywhere."""
        return any(each.held and each.held["step"] == step for each in self._by_root.values())

    def leave_all_but(self, kept: Checkpointer) -> None:
        """Notes that the owner's state no longer goes on from what the others hold."""
        for checkpointer in self._by_root.values():
            if checkpointer is not kept:
                checkpointer.held = checkpointer.run = None


def run_in(manifest: Manifest) -> PyTree:
    """Returns the run that a checkpoint carries, or None. Formats 1 and 2 had it in "extra"."""
    if "run" in manifest:
        return manifest["run"]
    extra = manifest["extra"]
    if isinstance(extra, dict) and isinstance(extra.get("fit"), dict) and "data" in extra["fit"]:
        return {"fit": extra["fit"], "step": manifest["step"]}
    return None


def _as_json(extra: PyTree) -> PyTree:
    def convert(x: PyTree) -> PyTree:
        if getattr(x, "shape", None) == ():  # Such as a loss from StepMetrics.
            return x.item()
        raise TypeError(f"{type(x).__name__} is not a JSON type")

    check_depth("extra", extra)
    try:
        return json.loads(json.dumps(extra, default=convert))
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"extra cannot be saved: {error}. Pass dicts, lists, strings and numbers, and keep "
            "arrays in Variables on the engine."
        ) from error
