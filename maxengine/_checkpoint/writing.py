"""One save, which Orbax writes in the background."""

import contextlib
import functools
import threading
from collections.abc import Callable

import jax
from jax import Array

from maxengine._checkpoint.errors import CheckpointError
from maxengine._checkpoint.manifest import Manifest
from maxengine._checkpoint.store import Store
from maxengine._runtime.log import logger

_TIMEOUT = 7 * 24 * 3600  # Orbax would give up on a large write after 20 minutes.


class Write:
    """The arrays may be donated as soon as this has been constructed.

    Args:
      folder: Where the arrays go.
      files: Others to write first, by their names in the store.
      tidy: Called once the checkpoint is committed.
      lock: Released when all is done.
    """

    def __init__(
        self,
        store: Store,
        manifest: Manifest,
        folder: str,
        arrays: dict[str, Array],
        files: dict[str, bytes],
        tidy: Callable[[], None],
        lock: contextlib.ExitStack,
    ) -> None:
        import orbax.checkpoint as ocp

        self.store, self.manifest, self.files = store, manifest, files
        self.error: Exception | None = None
        self.finished = threading.Event()
        context = ocp.v1.Context()
        context.asynchronous.timeout_secs = _TIMEOUT
        try:
            with jax.set_mesh(None), context:
                response = ocp.v1.save_async(folder, arrays)
        except Exception as error:
            self.error = error
            raise CheckpointError(self.failure()) from error

        def finish(lock: contextlib.ExitStack) -> None:
            try:
                with lock:
                    self._commit(response.result, folder, tidy)
            finally:
                self.finished.set()

        _finish_writes_at_exit()
        UNREAD.add(self)
        threading.Thread(target=finish, args=(lock.pop_all(),)).start()

    def _commit(self, wait: Callable[[], object], folder: str, tidy: Callable[[], None]) -> None:
        try:
            wait()
            if jax.process_index() != 0:
                return
            for name, content in self.files.items():
                self.store.write_file(name, content)
            self.store.commit(self.manifest, folder)
        except Exception as error:
            self.error = error
            with contextlib.suppress(Exception):
                self.store.abandon(folder)
            return
        try:
            tidy()
        except Exception as error:  # The checkpoint stands, and the next save tidies again.
            logger.warning("Old checkpoints in %s were not deleted: %s", self.store.root, error)

    def failure(self) -> str | None:
        if self.error is None:
            return None
        cause = str(self.error).partition("\n")[0][:300]
        return (
            f"Step {self.manifest['step']} could not be saved in {self.store.root} ({cause}). "
            "Earlier checkpoints are intact. Check the disk's space and permissions."
        )


UNREAD: set[Write] = set()  # The saves whose outcome nobody has been told.


def finish_writes() -> None:
    """Waits for every save of this process."""
    for write in list(UNREAD):
        write.finished.wait()


@functools.cache
def _finish_writes_at_exit() -> None:
    def finish() -> None:
        finish_writes()
        for write in list(UNREAD):
            if write.error is not None:
                logger.error("%s", write.failure())

    # atexit is too late: by then Python has stopped the thread pools that Orbax writes with.
    threading._register_atexit(finish)  # type: ignore[attr-defined]
