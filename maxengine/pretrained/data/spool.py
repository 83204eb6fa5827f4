"""Keeps bytes in a temporary file, so that memory does not grow with the data."""

import functools
import os
import tempfile
import weakref
from collections.abc import Callable


class Spool:
    """Its file lasts for as long as anything can still read from it."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def add(self, stored: bytes) -> Callable[[], bytes]:
        """Returns a function that reads `stored` back."""
        start = self._file.tell()
        self._file.write(stored)
        self._file.flush()
        return functools.partial(self._read, start, len(stored))

    def _read(self, start: int, size: int) -> bytes:
        return os.pread(self._file.fileno(), size, start)
