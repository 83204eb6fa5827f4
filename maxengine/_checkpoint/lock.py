"""Keeps a second process from saving in a directory. The system unlocks it if this one dies."""

import contextlib
import errno
import os
import threading
from collections.abc import Iterator

from maxengine._checkpoint.errors import CheckpointError
from maxengine._checkpoint.store import Store

# A process holds a POSIX lock only once, so its users are counted: (descriptor, users) by path.
_HELD: dict[str, tuple[int, int]] = {}
_CHANGING = threading.Lock()


@contextlib.contextmanager
def locked(store: Store) -> Iterator[None]:
    path = os.path.join(store.root, ".lock")
    with _CHANGING:
        descriptor, users = _HELD.get(path) or (_lock(path) if store.is_local else -1, 0)
        _HELD[path] = descriptor, users + 1
    try:
        yield
    finally:
        with _CHANGING:
            descriptor, users = _HELD.pop(path)
            if users > 1:
                _HELD[path] = descriptor, users - 1
            elif descriptor >= 0:
                (store.root / ".lock").unlink(missing_ok=True)
                os.close(descriptor)


def _lock(path: str) -> int:
    """Returns the lock file's descriptor, or -1 where nothing can be locked or written."""
    try:
        import fcntl

        os.makedirs(os.path.dirname(path), exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    except (ImportError, OSError):
        return -1
    try:
        # Not flock, which a loader's forked workers would go on holding after a kill.
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        os.close(descriptor)
        if error.errno not in (errno.EAGAIN, errno.EACCES):
            return -1
        raise CheckpointError(
            f"Another process is saving in {os.path.dirname(path)}. Give each run a directory of "
            "its own, or stop the other one first."
        ) from None
    if os.fstat(descriptor).st_nlink:
        return descriptor
    os.close(descriptor)  # Its last holder has just removed the file.
    return _lock(path)
