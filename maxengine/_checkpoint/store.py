"""A directory of checkpoints. Only a store touches their files.

Of a step's folder, only the manifest and the arrays that it names are ours. All else is the
user's, and so is a folder whose manifest does not verify: neither is ever deleted.
"""

import contextlib
import errno
import itertools
import os
import re
import threading
import uuid
from collections.abc import Collection, Iterator

from etils import epath

from maxengine._checkpoint.errors import CheckpointError
from maxengine._checkpoint.manifest import MANIFEST, Manifest, read_manifest, sealed, verified

ARRAYS = "arrays"
STEP = re.compile(r"(0|[1-9][0-9]*)(\.replaced)?")


def _write_durably(path: epath.Path, content: bytes) -> None:
    with open(path, "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


class Store:
    """The checkpoints in a local or shared directory. Each change is one atomic rename."""

    _locks: dict[epath.Path, tuple[int, int]] = {}  # noqa: RUF012  A descriptor and its users.
    _changing_locks = threading.Lock()

    def __init__(self, root: epath.Path) -> None:
        self.root = root

    def steps(self) -> list[int]:
        """Returns the steps of the checkpoints, whole or damaged, oldest first."""
        return [step for step in self._numbered() if self.is_ours(self.path(step))]

    def _numbered(self) -> list[int]:
        # Not is_dir first, which on a bucket answers False in an outage.
        try:
            names = [path.name for path in self.root.iterdir()]
        except FileNotFoundError:
            return []
        return sorted({int(match[1]) for match in map(STEP.fullmatch, names) if match})

    def write_file(self, name: str, content: bytes) -> None:
        """Writes a file beside the steps, whole or not at all."""
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.parent / ".writing"
        _write_durably(partial, content)
        os.replace(partial, path)

    def check_writable(self) -> None:
        self.write_file(".writable", b"")
        (self.root / ".writable").unlink()

    def is_ours(self, folder: epath.Path) -> bool:
        """Tells a checkpoint from a folder of the user's that has a number for a name."""
        return (folder / ARRAYS / "orbax.checkpoint").exists() or verified(folder) is not None

    def path(self, step: int) -> epath.Path:
        """A step that was killed while being saved again is found under its interim name."""
        final, replaced = self.root / str(step), self.root / f"{step}.replaced"
        return replaced if replaced.exists() and not self.is_ours(final) else final

    def manifest(self, step: int) -> Manifest:
        return read_manifest(self.path(step))

    def arrays(self, manifest: Manifest, step: int) -> epath.Path:
        return self.path(step) / manifest.get("folder", ARRAYS)

    def is_whole(self, step: int) -> bool:
        """Returns False for damage that shows without reading the arrays."""
        if (manifest := verified(self.path(step))) is None:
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
        if self.is_ours(final) and verified(final) is None:
            self.set_aside(step)
        if not self.is_ours(final) and any((final / x).exists() for x in (MANIFEST, ARRAYS)):
            raise CheckpointError(
                f"{final} exists and is not a checkpoint. Pass another directory."
            )
        staging = self.root / ".saving"
        staging.rmtree(missing_ok=True)  # Whatever a killed save left.
        staging.mkdir(parents=True)
        return str(staging / ARRAYS)

    def abandon(self, arrays: str) -> None:
        epath.Path(arrays).parent.rmtree(missing_ok=True)

    def commit(self, manifest: Manifest, arrays: str) -> None:
        """Makes the written arrays a checkpoint."""
        staging, step = epath.Path(arrays).parent, manifest["step"]
        paths = [os.path.join(top, name) for top, _, names in os.walk(arrays) for name in names]
        files = {os.path.relpath(path, arrays): os.path.getsize(path) for path in paths}
        _write_durably(staging / MANIFEST, sealed(manifest | {"files": files}).encode())
        final, replaced = self.root / str(step), self.root / f"{step}.replaced"
        if self.is_ours(final):
            self._retire(replaced, final)
            os.rename(final, replaced)
        try:
            os.rename(staging, final)
        except OSError:  # The user has put files of their own there. The manifest goes in last.
            for name in ARRAYS, MANIFEST:
                os.rename(staging / name, final / name)
            staging.rmdir()
        self._retire(replaced, final)

    def remove(self, step: int) -> None:
        final = self.root / str(step)
        self._retire(self.root / f"{step}.replaced", final)
        if verified(final) is not None:
            # Renamed first, so that a kill cannot leave half a checkpoint under a step's name.
            trash = self.root / ".deleting"
            self._retire(trash, self.root / f"recovered-{uuid.uuid4().hex[:8]}")
            os.rename(final, trash)
            self._retire(trash, final)

    def _retire(self, folder: epath.Path, home: epath.Path) -> None:
        """Deletes an interim folder, after moving the user's files in it to `home`."""
        if os.path.islink(folder):  # What it points to, such as an archive, is the user's.
            os.unlink(folder)
        elif folder.exists():
            for path in list(folder.iterdir()):
                if path.name not in (MANIFEST, ARRAYS):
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
        oldest = 0
        if keep is not None:
            whole = (x for x in steps[::-1] if x <= step and self.is_whole(x))
            oldest = min(itertools.islice(whole, keep), default=0)
        for other in steps[::-1]:
            if other > step and verified(self.path(other)) is None:
                self.set_aside(other)
            elif other > step or (other < oldest and other not in protected):
                self.remove(other)
