"""A directory of checkpoints. This is the only module that touches their files.

Of a step's folder, only the manifest and the arrays that it names are ours. All else is the
user's, and so is a folder whose manifest does not verify: neither is ever deleted.
"""

import contextlib
import errno
import hashlib
import itertools
import json
import os
import re
import threading
import uuid
from collections.abc import Collection, Iterator
from typing import TypeAlias

from etils import epath
from etils.epath import backend

from maxengine._checkpoint.errors import CheckpointDamaged, CheckpointError, reading
from maxengine._numerics.norm import PyTree

FORMAT_VERSION = 2
_MANIFEST, _ARRAYS = "manifest.json", "arrays"
_STEP = re.compile(r"(0|[1-9][0-9]*)(\.replaced)?")

PathLike: TypeAlias = str | os.PathLike[str]
Manifest: TypeAlias = dict[str, PyTree]


def open_store(directory: PathLike) -> "Store":
    """Returns the store at a path or a URL, or raises if no checkpoint can be kept there."""
    text = os.fspath(directory)
    if text.startswith(("gs:/", "/gs/")):  # pathlib drops one slash, and epath has its own form.
        store: Store = _Bucket(epath.Path(re.sub("^gs:/+", "gs://", text)))
    elif re.match(r"[A-Za-z][\w+.-]+:/", text):
        raise CheckpointError(
            f"{directory} is a URL, and gs:// is the only kind that is supported. "
            "Pass that, or a path on a local or shared file system."
        )
    else:
        store = Store(epath.Path(os.path.realpath(os.path.expanduser(text))))
    root = store.root
    if re.search(r"\[.+\]", str(root)):
        raise CheckpointError(
            f"{root} has square brackets, which Orbax reads as a pattern, and it then "
            "loses arrays without an error. Pass a path without them."
        )
    if root.exists() and not root.is_dir():
        raise CheckpointError(f"{root} is a file. Pass a directory for checkpoints.")
    if _STEP.fullmatch(root.name) and store.is_ours(root):
        raise CheckpointError(
            f"{root} is a single step. Pass its parent, and step={root.name} to restore this one."
        )
    return store


def _digest(content: Manifest) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _sealed(manifest: Manifest) -> str:
    return json.dumps({"format_version": FORMAT_VERSION, "sha256": _digest(manifest), **manifest})


def _read_manifest(folder: epath.Path) -> Manifest:
    with reading(folder):
        manifest = json.loads((folder / _MANIFEST).read_text())
        digest, version = manifest.pop("sha256"), manifest.pop("format_version")
        if version > FORMAT_VERSION:
            raise CheckpointError(
                f"{folder} has format version {version}, and this maxengine reads up to "
                f"{FORMAT_VERSION}. Upgrade maxengine."
            )
        if version < 1 or digest != _digest(manifest):
            raise CheckpointDamaged(f"{folder} is damaged ({_MANIFEST} fails its checksum).")
    return manifest | {"format_version": version}


def _verified(folder: epath.Path) -> Manifest | None:
    try:
        return _read_manifest(folder)
    except CheckpointError:
        return None


class Store:
    """The checkpoints in a local or shared directory. Each change is one atomic rename."""

    _locks: dict[epath.Path, tuple[int, int]] = {}  # noqa: RUF012  A descriptor and its users.
    _changing_locks = threading.Lock()

    def __init__(self, root: epath.Path) -> None:
        self.root = root

    def steps(self) -> list[int]:
        """Returns the steps of the checkpoints, whole or damaged, oldest first."""
        names = (path.name for path in self.root.iterdir()) if self.root.is_dir() else ()
        numbers = {int(match[1]) for match in map(_STEP.fullmatch, names) if match}
        return sorted(step for step in numbers if self.is_ours(self.path(step)))

    def is_ours(self, folder: epath.Path) -> bool:
        """Tells a checkpoint from a folder of the user's that has a number for a name."""
        return (folder / _ARRAYS / "orbax.checkpoint").exists() or _verified(folder) is not None

    def path(self, step: int) -> epath.Path:
        """A step that was killed while being saved again is found under its interim name."""
        final, replaced = self.root / str(step), self.root / f"{step}.replaced"
        return replaced if replaced.exists() and not self.is_ours(final) else final

    def manifest(self, step: int) -> Manifest:
        return _read_manifest(self.path(step))

    def arrays(self, manifest: Manifest, step: int) -> epath.Path:
        return self.path(step) / manifest.get("folder", _ARRAYS)

    def is_whole(self, step: int) -> bool:
        """Returns False for damage that shows without reading the arrays."""
        if (manifest := _verified(self.path(step))) is None:
            return False
        folder = self.arrays(manifest, step)
        return folder.exists() and all(
            (folder / name).exists() and (folder / name).stat().length == size
            for name, size in manifest.get("files", {}).items()
        )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other processes from saving here. The system lets go if this one is killed."""
        with self._changing_locks:
            descriptor, users = self._locks.get(self.root) or (self._lock(), 0)
            self._locks[self.root] = descriptor, users + 1
        try:
            yield
        finally:
            with self._changing_locks:
                descriptor, users = self._locks.pop(self.root)
                if users > 1:
                    self._locks[self.root] = descriptor, users - 1
                elif descriptor >= 0:
                    (self.root / ".lock").unlink(missing_ok=True)
                    os.close(descriptor)

    def _lock(self) -> int:
        """Returns the lock file's descriptor, or -1 where nothing can be locked or written."""
        path, descriptor = self.root / ".lock", -1
        try:
            import fcntl

            self.root.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            # Not flock, which a loader's forked workers would go on holding after a kill.
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(descriptor).st_nlink:
                return descriptor
            os.close(descriptor)  # Its last holder has just removed it.
            return self._lock()
        except (ImportError, OSError) as error:
            if descriptor < 0:
                return -1
            os.close(descriptor)
            if getattr(error, "errno", None) in (errno.EAGAIN, errno.EACCES):
                raise CheckpointError(
                    f"Another process is saving in {self.root}. Give each run a directory of its "
                    "own, or stop the other one first."
                ) from None
            return -1

    def begin(self, step: int) -> str:
        """Makes room for a save. Returns where its arrays go."""
        final = self.root / str(step)
        if self.is_ours(final) and _verified(final) is None:
            self.set_aside(step)
        if not self.is_ours(final) and any((final / x).exists() for x in (_MANIFEST, _ARRAYS)):
            raise CheckpointError(
                f"{final} exists and is not a checkpoint. Pass another directory."
            )
        staging = self.root / ".saving"
        staging.rmtree(missing_ok=True)  # Whatever a killed save left.
        staging.mkdir(parents=True)
        return str(staging / _ARRAYS)

    def abandon(self, arrays: str) -> None:
        epath.Path(arrays).parent.rmtree(missing_ok=True)

    def commit(self, manifest: Manifest, arrays: str) -> None:
        """Makes the written arrays a checkpoint."""
        staging, step = epath.Path(arrays).parent, manifest["step"]
        paths = [os.path.join(top, name) for top, _, names in os.walk(arrays) for name in names]
        files = {os.path.relpath(path, arrays): os.path.getsize(path) for path in paths}
        with open(staging / _MANIFEST, "w", encoding="ascii") as file:
            file.write(_sealed(manifest | {"files": files}))
            file.flush()
            os.fsync(file.fileno())
        final, replaced = self.root / str(step), self.root / f"{step}.replaced"
        if self.is_ours(final):
            self._retire(replaced, final)
            os.rename(final, replaced)
        try:
            os.rename(staging, final)
        except OSError:  # The user has put files of their own there. The manifest goes in last.
            for name in _ARRAYS, _MANIFEST:
                os.rename(staging / name, final / name)
            staging.rmdir()
        self._retire(replaced, final)

    def remove(self, step: int) -> None:
        final = self.root / str(step)
        self._retire(self.root / f"{step}.replaced", final)
        if _verified(final) is not None:
            # Renamed first, so that a kill cannot leave half a checkpoint under a step's name.
            trash = self.root / ".deleting"
            self._retire(trash, self.root / f"recovered-{uuid.uuid4().hex[:8]}")
            os.rename(final, trash)
            self._retire(trash, final)

    def _retire(self, folder: epath.Path, home: epath.Path) -> None:
        """Deletes an interim folder, after moving the user's files in it to `home`."""
        if folder.exists():
            for path in list(folder.iterdir()):
                if path.name not in (_MANIFEST, _ARRAYS):
                    home.mkdir(exist_ok=True)
                    os.rename(path, home / path.name)
            folder.rmtree()

    def set_aside(self, step: int) -> None:
        """Moves a step that could not be read out of the way, for good."""
        names = (f"{step}.damaged" + f"-{n}" * (n > 1) for n in itertools.count(1))
        self.path(step).rename(next(p for name in names if not (p := self.root / name).exists()))

    def rotate(self, step: int, keep: int | None, protected: Collection[int | None]) -> None:
        """Drops the steps after `step`, and all but the last `keep` whole ones up to it."""
        steps = self.steps()
        whole = [other for other in steps if other <= step and keep and self.is_whole(other)]
        oldest = whole[-keep:][0] if keep and whole else 0
        for other in steps[::-1]:
            if other > step and _verified(self.path(other)) is None:
                self.set_aside(other)
            elif other > step or (other < oldest and other not in protected):
                self.remove(other)


class _Bucket(Store):
    """Checkpoints on `gs://`, where nothing can be renamed or locked.

    Each save writes its arrays under a new name. The manifest, which names them, is written last
    and deleted first, so a step without one is unfinished and not damaged.
    """

    def __init__(self, root: epath.Path) -> None:
        super().__init__(root)
        self._refresh()

    def _refresh(self) -> None:
        """gcsfs remembers listings, and would miss what TensorStore or another host has written."""
        backend.fsspec_backend.fs(self.root).invalidate_cache()

    def steps(self) -> list[int]:
        self._refresh()
        return super().steps()

    def is_ours(self, folder: epath.Path) -> bool:
        manifest = folder / _MANIFEST
        return manifest.exists() and b'"format_version"' in manifest.read_bytes()[:20]

    def path(self, step: int) -> epath.Path:
        return self.root / str(step)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        yield

    def begin(self, step: int) -> str:
        final, marker = self.path(step), self.root / ".saving"
        if (final / _MANIFEST).exists() and not self.is_ours(final):
            raise CheckpointError(
                f"{final} exists and is not a checkpoint. Pass another directory."
            )
        # The marker names the save under way. One that is still there was killed, or is another
        # process's, which will see that it has been overtaken and commit nothing.
        if marker.exists():
            self.abandon(str(self.root / marker.read_text()))
        marker.write_text(name := f"{step}/{_ARRAYS}-{uuid.uuid4().hex[:12]}")
        return str(self.root / name)

    def abandon(self, arrays: str) -> None:
        self._refresh()
        folder = epath.Path(arrays)
        if (_verified(folder.parent) or {}).get("folder") != folder.name:
            folder.rmtree(missing_ok=True)

    def commit(self, manifest: Manifest, arrays: str) -> None:
        self._refresh()
        folder, marker = epath.Path(arrays), self.root / ".saving"
        if not (marker.exists() and marker.read_text().endswith(folder.name)):
            raise CheckpointError("another process is saving there too")
        old = _verified(folder.parent)
        (folder.parent / _MANIFEST).write_text(_sealed(manifest | {"folder": folder.name}))
        marker.unlink()
        if old is not None:
            self.arrays(old, manifest["step"]).rmtree(missing_ok=True)

    def remove(self, step: int) -> None:
        if (manifest := _verified(self.path(step))) is not None:
            (self.path(step) / _MANIFEST).unlink()
            self.arrays(manifest, step).rmtree(missing_ok=True)

    def set_aside(self, step: int) -> None:
        manifest = self.path(step) / _MANIFEST
        manifest.copy(self.path(step) / f"damaged-{uuid.uuid4().hex[:8]}.json")
        manifest.unlink()
