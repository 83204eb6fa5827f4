"""Writes checkpoints in the background."""

import functools
import json
import shutil
import sys
import threading
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from maxengine._checkpoint.fingerprint import fingerprints
from maxengine._checkpoint.store import (
    CheckpointDamaged,
    CheckpointError,
    PathLike,
    Store,
    read_manifest,
)
from maxengine._device.graph import is_key, read
from maxengine._host.processes import gather
from maxengine._host.reporting import logger
from maxengine._host.runner import Runner
from maxengine._numerics.checks import whole_number


class StateNotFinite(CheckpointError):
    """The state holds NaN, and was not saved."""


def named_arrays(values: dict[str, Any]) -> dict[str, tuple[str, Any]]:
    """Returns every array by its name in a checkpoint, with the name of the leaf that holds it."""
    return {
        owner + jax.tree_util.keystr(path): (owner, x)
        for owner, value in values.items()
        for path, x in jax.tree.leaves_with_path(value)
    }


def describe(x: Any) -> dict[str, Any]:
    return {"shape": list(jnp.shape(x)), "dtype": str(jnp.result_type(x))}


def storable(x: Any) -> Any:
    return jax.random.key_data(x) if is_key(x) else x


def _contents(runner: Runner, include_frozen: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the manifest's entry for each array, and the arrays to write, by key."""
    arrays = named_arrays(runner.values())
    # The leaves' own arrays show which frozen weights are one and the same.
    originals = named_arrays({name: read(leaf) for name, leaf in runner.graph.leaves.items()})
    with jax.set_mesh(None):
        data = [storable(x) for _, x in arrays.values()]
    entries, written, keys = {}, {}, dict[Any, str]()
    for (name, (owner, x)), stored, found in zip(
        arrays.items(), data, fingerprints(data), strict=True
    ):
        names = runner.structure.names
        is_learned = owner in names.optimizer or runner.structure.paths[owner][0] == "model"
        if (found.has_nan and is_learned) or (found.has_inf and owner in names.weights):
            raise StateNotFinite(
                f"{name} holds {'NaN' if found.has_nan else 'Inf'}, so it was not saved in place "
                "of a good checkpoint. Restore an earlier step."
            )
        entries[name] = describe(x) | {"checksum": found.checksum, "key": None}
        if owner in names.frozen and not include_frozen:
            entries[name]["omitted"] = True
        elif stored.size:  # Orbax refuses an empty array.
            identity = id(originals[name][1]) if owner in names.frozen else name
            entries[name]["key"] = key = keys.setdefault(identity, f"a{len(keys)}")
            written[key] = stored
    return entries, written


def _as_json(extra: Any) -> Any:
    def convert(x: Any) -> Any:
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
      replaceable: The checkpoints that this engine saved or restored, by directory and step.
      damaged: Those that it found to be damaged, which stand in no save's way.
    """

    def __init__(self) -> None:
        self.replaceable: set[tuple[Path, int]] = set()
        self.damaged: set[tuple[Path, int]] = set()
        self._write: _Write | None = None

    def save(
        self,
        runner: Runner,
        directory: PathLike,
        extra: Any,
        keep: int | None,
        include_frozen: bool,
        overwrite: bool,
    ) -> None:
        store, extra = Store(directory), _as_json(extra)
        keep = None if keep is None else whole_number("keep", keep)
        if runner.abstract:
            raise CheckpointError("This engine holds shapes and no values. Restore it first.")
        if jax.process_count() > 1 and runner.structure.placement.mesh is None:
            raise CheckpointError("With several processes, only an engine with a mesh can save.")
        self.wait()
        finish_writes_in(store)
        entries, arrays = _contents(runner, include_frozen)
        step = int(runner.values()["step"])
        manifest = {"step": step, "arrays": entries, "extra": extra}
        failure = None
        if jax.process_index() == 0:
            try:
                self._check_room(store, manifest, overwrite)
                for other in store.steps():
                    if other >= step and (store.root, other) in self.damaged:
                        store.set_aside(other)
                store.begin()
            except CheckpointError as error:
                failure = str(error)
            except OSError as error:
                failure = f"Step {step} could not be saved in {store.root}: {error}."
        if failure := gather(failure)[0]:
            raise CheckpointError(failure)
        self._write = _Write(store, manifest, arrays, keep)
        self.replaceable.add((store.root, step))
        self.damaged = {(root, s) for root, s in self.damaged if root != store.root or s < step}

    def _check_room(self, store: Store, manifest: dict[str, Any], overwrite: bool) -> None:
        """Raises if this save would delete something that the user did not ask to."""
        step, steps = manifest["step"], store.steps()
        if step in steps and not store.is_checkpoint(step):
            raise CheckpointError(
                f"{store.path(step)} exists and is not a checkpoint. Pass another directory."
            )
        if overwrite:
            return
        standing = [
            s for s in steps if store.is_checkpoint(s) and (store.root, s) not in self.damaged
        ]
        if standing and standing[-1] > step:
            raise CheckpointError(
                f"{store.root} holds step {standing[-1]}, which is later than this engine's "
                f"{step}. Restore from it, pass another directory, or pass overwrite=True to "
                "delete the later steps."
            )
        if step in standing and (store.root, step) not in self.replaceable:
            try:
                theirs = read_manifest(store.path(step))["arrays"]
            except CheckpointDamaged:
                return
            if _checksums(theirs) != _checksums(manifest["arrays"]):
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


def _checksums(entries: dict[str, Any]) -> dict[str, int]:
    return {name: entry["checksum"] for name, entry in entries.items()}


class _Write:
    """One save. The arrays may be donated as soon as it has been constructed."""

    def __init__(
        self, store: Store, manifest: dict[str, Any], arrays: dict[str, Any], keep: int | None
    ) -> None:
        import orbax.checkpoint as ocp

        self.store, self.step = store, manifest["step"]
        self.error: Exception | None = None
        self.finished = threading.Event()
        try:
            with jax.set_mesh(None):
                response = ocp.v1.save_async(store.staging / "arrays", arrays)
        except Exception as error:
            self.error = error
            raise CheckpointError(self.failure()) from error
        _finish_writes_at_exit()
        _UNREAD.add(self)
        threading.Thread(target=self._finish, args=(response, manifest, keep)).start()
        if (3, 12) <= sys.version_info < (3, 12, 3):
            # These releases start no thread once a script has ended, and Orbax needs new ones.
            self.finished.wait()

    def _finish(self, response: Any, manifest: dict[str, Any], keep: int | None) -> None:
        try:
            response.result()
            if jax.process_index() == 0:
                self.store.commit(manifest, keep=keep)
        except Exception as error:
            self.error = error
            shutil.rmtree(self.store.staging, ignore_errors=True)
        finally:
            self.finished.set()

    def failure(self) -> str | None:
        if self.error is None:
            return None
        cause = str(self.error).partition("\n")[0][:300]
        return (
            f"Step {self.step} could not be saved in {self.store.root} ({cause}). "
            "Earlier checkpoints are intact. Check the disk's space and permissions."
        )


_UNREAD: set[_Write] = set()  # The saves whose outcome nobody has been told.


def finish_writes_in(store: Store) -> None:
    """Waits for any engine of this process that is still saving in `store`."""
    for write in list(_UNREAD):
        if write.store.root == store.root:
            write.finished.wait()


@functools.cache
def _finish_writes_at_exit() -> None:
    def finish() -> None:
        for write in list(_UNREAD):
            write.finished.wait()
            if write.error is not None:
                logger.error("%s", write.failure())

    # atexit is too late: by then Python has stopped the thread pools that Orbax writes with.
    threading._register_atexit(finish)  # type: ignore[attr-defined]
