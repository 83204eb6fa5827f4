"""Checkpoints on `gs://`."""

import contextlib
import uuid
from collections.abc import Iterator

from etils import epath
from etils.epath import backend

from maxengine._checkpoint.errors import CheckpointError
from maxengine._checkpoint.manifest import MANIFEST, Manifest, sealed, verified
from maxengine._checkpoint.store import ARRAYS, Store


class Bucket(Store):
    """Checkpoints on `gs://`, where nothing can be renamed or locked.

    Each save writes its arrays under a new name. The manifest, which names them, is written last
    and deleted first, so a step without one is unfinished and not damaged.
    """

    def __init__(self, root: epath.Path) -> None:
        super().__init__(root)
        self._known: set[int] = set()  # So that a long run does not read every manifest each time.
        self._refresh()

    def _refresh(self) -> None:
        """gcsfs remembers listings, and would miss what TensorStore or another host has written."""
        backend.fsspec_backend.fs(self.root).invalidate_cache()

    def steps(self) -> list[int]:
        self._refresh()
        numbered = self._numbered()
        self._known -= {max(self._known, default=-1)}  # Another process's rollback begins here.
        self._known = {x for x in numbered if x in self._known or self.is_ours(self.path(x))}
        return sorted(self._known)

    def write_file(self, name: str, content: bytes) -> None:
        (self.root / name).write_bytes(content)

    def is_ours(self, folder: epath.Path) -> bool:
        try:
            return b'"format_version"' in (folder / MANIFEST).read_bytes()[:20]
        except FileNotFoundError:
            return False

    def path(self, step: int) -> epath.Path:
        return self.root / str(step)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        yield

    def begin(self, step: int) -> str:
        final, marker = self.path(step), self.root / ".saving"
        if (final / MANIFEST).exists() and not self.is_ours(final):
            raise CheckpointError(
                f"{final} exists and is not a checkpoint. Pass another directory."
            )
        # The marker names the save under way. One that is still there was killed, or is another
        # process's, which will see that it has been overtaken and commit nothing.
        if marker.exists():
            self.abandon(str(self.root / marker.read_text()))
        marker.write_text(name := f"{step}/{ARRAYS}-{uuid.uuid4().hex[:12]}")
        return str(self.root / name)

    def abandon(self, arrays: str) -> None:
        self._refresh()
        folder = epath.Path(arrays)
        if (verified(folder.parent) or {}).get("folder") != folder.name:
            folder.rmtree(missing_ok=True)

    def commit(self, manifest: Manifest, arrays: str) -> None:
        self._refresh()
        folder, marker = epath.Path(arrays), self.root / ".saving"
        if not (marker.exists() and marker.read_text().endswith(folder.name)):
            raise CheckpointError("another process is saving there too")
        old = verified(folder.parent)
        (folder.parent / MANIFEST).write_text(sealed(manifest | {"folder": folder.name}))
        marker.unlink()
        if old is not None:
            self.arrays(old, manifest["step"]).rmtree(missing_ok=True)

    def remove(self, step: int) -> None:
        if (manifest := verified(self.path(step))) is not None:
            self._known.discard(step)
            (self.path(step) / MANIFEST).unlink()
            self.arrays(manifest, step).rmtree(missing_ok=True)

    def set_aside(self, step: int) -> None:
        manifest = self.path(step) / MANIFEST
        manifest.copy(self.path(step) / f"damaged-{uuid.uuid4().hex[:8]}.json")
        manifest.unlink()
        self._known.discard(step)
