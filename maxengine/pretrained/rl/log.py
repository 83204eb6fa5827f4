"""Writes each answer and its rewards to a file, as JSON Lines."""

import functools
import json
import os
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

Key: TypeAlias = tuple[str, int, int]  # A batch's kind, the step of an evaluation, and its number.


class Log:
    """Holds each batch once, however often it is sampled, as it is again after a resume.

    Lines that are replaced go to a second file, since they may be all that is left of a run.

    Args:
      source: Tells this source's lines from those of others in the same file.
    """

    def __init__(self, path: str | os.PathLike[str], source: str) -> None:
        if "://" in os.fspath(path):
            raise ValueError(f"log={path!r} is a URL. Pass the path of a local file.")
        self._path, self._source = Path(path).expanduser().resolve(), source
        head = rf'{{"source": "{source}", "kind": "(\w+)", "step": (\d+), "batch": (\d+),'
        self._head = re.compile(head.encode())

    def create(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.open("ab").close()

    def write(self, kind: str, step: int, batch: int, records: list[dict[str, Any]]) -> None:
        """Writes the records of one batch, whose `kind` is "training" or that of an evaluation."""
        head = {"source": self._source, "kind": kind, "step": step, "batch": batch}
        lines = (json.dumps(head | x, ensure_ascii=False, default=repr) + "\n" for x in records)
        data, key = "".join(lines).encode(errors="backslashreplace"), _key(kind, step, batch)
        self.create()
        if key not in self._checksums:
            with self._path.open("ab") as file:
                file.write(data)
                _sync(file)
            self._checksums[key] = zlib.crc32(data)
        elif self._checksums[key] != zlib.crc32(data):
            # The later batches came from weights that this run will not have. The first is an
            # exception, because scripts look at it before `fit` has restored their run.
            is_a_fork = kind == "training" and batch > 0
            self._replace(lambda x: x == key or (is_a_fork and x[0] == kind and x > key), data)
            del self._checksums

    @functools.cached_property
    def _checksums(self) -> dict[Key, int]:
        """Reads those of the file's batches, and drops a last line that a kill has cut short."""
        checksums, line = dict[Key, int](), b"\n"
        with self._path.open("r+b") as file:
            for line in file:
                if key := self._key_of(line):
                    checksums[key] = zlib.crc32(line, checksums.get(key, 0))
            if not line.endswith(b"\n"):
                if b'{"source": "'.startswith(line[:12]):
                    file.truncate(file.tell() - len(line))
                else:  # It is the user's own.
                    file.write(b"\n")
        return checksums

    def _key_of(self, line: bytes) -> Key | None:
        found = self._head.match(line)
        return _key(found[1].decode(), int(found[2]), int(found[3])) if found else None

    def _replace(self, is_replaced: Callable[[Key], bool], data: bytes) -> None:
        """Sets batches aside, and writes `data` where the first of them was."""
        new, aside = (self._path.with_name(self._path.name + x) for x in (".tmp", ".replaced"))
        with self._path.open("rb") as lines, new.open("wb") as kept, aside.open("ab") as replaced:
            for line in lines:
                if (key := self._key_of(line)) and is_replaced(key):
                    replaced.write(line)
                    kept.write(data)
                    data = b""
                else:
                    kept.write(line)
            kept.write(data)
            _sync(kept)
        new.replace(self._path)


def _key(kind: str, step: int, batch: int) -> Key:
    """Training counts its batches, which go on after a rollback. Each evaluation counts from 0."""
    return kind, 0 if kind == "training" else step, batch


def _sync(file: Any) -> None:
    file.flush()
    os.fsync(file.fileno())  # A checkpoint must never be further on than the log.
