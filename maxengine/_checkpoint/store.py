"""A directory of checkpoints: its files, and the renames that make each change atomic."""

import contextlib
import errno
import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1
_MANIFEST = "manifest.json"
_STEP = re.compile(r"(0|[1-9][0-9]*)(\.replaced)?")
_SHORTAGES = errno.EMFILE, errno.ENFILE, errno.ENOMEM

PathLike = str | os.PathLike[str]


class CheckpointError(Exception):
    """A checkpoint could not be saved or restored."""


class CheckpointDamaged(CheckpointError):
    """A checkpoint's files are not as they were written, so an older one is worth trying."""


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Reports a failure to read the checkpoint at `path` as damage, unless it is the machine's."""
    try:
        yield
    except (CheckpointError, MemoryError, PermissionError):
        raise
    except Exception as error:  # Orbax and TensorStore raise all kinds.
        if "RESOURCE_EXHAUSTED" in str(error) or getattr(error, "errno", None) in _SHORTAGES:
            raise
        cause = str(error).partition("\n")[0][:200]
        raise CheckpointDamaged(f"{path} is damaged ({type(error).__name__}: {cause}).") from error


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def read_manifest(path: Path) -> dict[str, Any]:
    with reading(path):
        manifest = json.loads((path / _MANIFEST).read_text("ascii"))
        digest, version = manifest.pop("sha256"), manifest.pop("format_version")
        if version > FORMAT_VERSION:
            raise CheckpointError(
                f"{path} has format version {version}, and this maxengine reads up to "
                f"{FORMAT_VERSION}. Upgrade maxengine."
            )
        if version < 1 or digest != _digest(manifest):
            raise CheckpointDamaged(f"{path} is damaged ({_MANIFEST} does not match its checksum).")
    return manifest


class Store:
    """The checkpoints in one directory, each in a folder named after its step."""

    def __init__(self, directory: PathLike) -> None:
        if "://" in os.fspath(directory):
            raise CheckpointError(
                f"{directory} is a URL, but checkpoints rely on renaming folders atomically. "
                "Pass a path on a local or shared file system."
            )
        self.root = Path(directory).expanduser().resolve()
        if re.search(r"\[.+\]", str(self.root)):
            raise CheckpointError(
                f"{self.root} has square brackets, which Orbax reads as a pattern, and it then "
                "loses arrays without an error. Pass a path without them."
            )
        if self.root.exists() and not self.root.is_dir():
            raise CheckpointError(f"{self.root} is a file. Pass a directory for checkpoints.")
        if _STEP.fullmatch(self.root.name) and (self.root / _MANIFEST).exists():
            raise CheckpointError(
                f"{self.root} is a single step. Pass its parent, and step={self.root.name} "
                "to restore this one."
            )
        self.staging = self.root / ".saving"

    def steps(self) -> list[int]:
        """Returns the steps of the complete checkpoints, oldest first."""
        folders = filter(Path.is_dir, self.root.iterdir()) if self.root.is_dir() else ()
        return sorted({int(m[1]) for folder in folders if (m := _STEP.fullmatch(folder.name))})

    def path(self, step: int) -> Path:
        """A step that was killed while being saved again is found under its interim name."""
        final, replaced = self.root / str(step), self.root / f"{step}.replaced"
        return replaced if replaced.exists() and not final.exists() else final

    def is_checkpoint(self, step: int) -> bool:
        """Tells a checkpoint, whole or damaged, from a folder that only has a number for a name."""
        return any((self.path(step) / name).exists() for name in (_MANIFEST, "arrays"))

    def set_aside(self, step: int) -> None:
        """Moves a step that could not be read out of the way. The failure may have been passing."""
        self._remove(aside := self.root / f"{step}.damaged")
        self.path(step).rename(aside)

    def begin(self) -> None:
        """Empties the staging folder of whatever a killed save left."""
        shutil.rmtree(self.staging, ignore_errors=True)
        self.staging.mkdir(parents=True)

    def commit(self, manifest: dict[str, Any], *, keep: int | None) -> None:
        """Makes the staged arrays the latest checkpoint, then drops the ones no longer wanted."""
        sealed = {"format_version": FORMAT_VERSION, "sha256": _digest(manifest), **manifest}
        with open(self.staging / _MANIFEST, "w", encoding="ascii") as file:
            json.dump(sealed, file)
            file.flush()
            os.fsync(file.fileno())
        step = manifest["step"]
        final, replaced = self.root / str(step), self.root / f"{step}.replaced"
        if final.exists():
            self._remove(replaced)
            final.rename(replaced)
        self.staging.rename(final)
        self._remove(replaced)
        steps = [other for other in self.steps() if self.is_checkpoint(other)]
        earlier = [other for other in steps if other <= step]
        for other in [*steps[len(earlier) :][::-1], *(earlier[:-keep] if keep else ())]:
            self._remove(self.root / f"{other}.replaced")
            self._remove(self.root / str(other))

    def _remove(self, path: Path) -> None:
        """Renames first, so that a kill cannot leave half a checkpoint under a step's name."""
        if path.exists():
            trash = self.root / ".deleting"
            shutil.rmtree(trash, ignore_errors=True)
            shutil.rmtree(path.rename(trash))
