"""Writes a run's record as TensorBoard's event files."""

import contextlib
import os
import time
from collections.abc import Iterator

import jax

from maxengine._history.record import Row
from maxengine._history.writers import Writer, numbers_in
from maxengine._numerics.norm import PyTree
from maxengine._sharding.processes import warn

_SECONDS_BETWEEN_FLUSHES = 10


class TensorBoard(Writer):
    """Writes every scalar column of the history to `logdir`, from the first process.

    It needs tensorboardX. Steps are written late, so that the device is not kept waiting, and
    those that a restart or a rollback abandons are purged. In a loop of your own, call it after
    each step, and call `flush` at the end.
    """

    def __init__(self, logdir: str | os.PathLike[str]) -> None:
        try:
            # Not its SummaryWriter, whose thread dies on a full disk and then blocks the caller.
            from tensorboardX.proto import event_pb2
            from tensorboardX.record_writer import RecordWriter, directory_check
        except ImportError as error:
            raise ImportError("TensorBoard needs tensorboardX: pip install tensorboardX") from error
        super().__init__()
        self._protos: PyTree = event_pb2
        self._make_directory, self._open_file = directory_check, RecordWriter
        self.logdir = os.path.expanduser(logdir)
        self._file: PyTree = None
        self._flushed = time.monotonic()
        self._has_failed = False

    def write_row(self, row: Row) -> None:
        event = self._protos.Event(step=row["step"])
        for name, value in numbers_in(row).items():
            event.summary.value.add(tag=name, simple_value=value)
        self._write(event)

    def forget_after(self, step: int) -> None:
        """Has TensorBoard drop what it was given for later steps."""
        restart = self._protos.SessionLog(status=self._protos.SessionLog.START)
        self._write(self._protos.Event(step=step + 1, session_log=restart))

    def _write(self, event: PyTree) -> None:
        if jax.process_index() != 0:
            return
        with self._surviving_failure():
            if self._file is None:
                self._make_directory(self.logdir)
                # TensorBoard reads the files in the order of their names.
                name = f"events.out.tfevents.{time.time_ns()}.maxengine"
                self._file = self._open_file(os.path.join(self.logdir, name))
                version = self._protos.Event(wall_time=time.time(), file_version="brain.Event:2")
                self._file.write(version.SerializeToString())
            event.wall_time = time.time()
            self._file.write(event.SerializeToString())
            if time.monotonic() - self._flushed > _SECONDS_BETWEEN_FLUSHES:
                self._file.flush()
                self._flushed = time.monotonic()

    @contextlib.contextmanager
    def _surviving_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._has_failed:
                warn(f"TensorBoard cannot write in {self.logdir} ({error}). Training goes on.")
            self._has_failed = True

    def flush(self) -> None:
        super().flush()
        file, self._file = self._file, None
        if file is not None:
            with self._surviving_failure():
                file.close()
