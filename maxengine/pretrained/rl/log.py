"""Writes each answer and its rewards to a file, as JSON Lines."""

import json
import os
from pathlib import Path
from typing import Any

from maxengine._sharding.processes import warn


class Log:
    """Appends lines, and takes out those of batches that are sampled again, as after a resume.

    Several sources may share a file. The lines that are taken out go to a second file, since they
    may be all that is left of an earlier run.

    Args:
      source: Tells this source's lines from those of others.
    """

    def __init__(self, path: str | os.PathLike[str], source: str) -> None:
        if "://" in os.fspath(path):
            raise ValueError(f"log={path!r} is a URL. Pass the path of a local file.")
        self._path, self._source = Path(path).expanduser().resolve(), source
        self._last: dict[str, tuple[int, int]] = {}  # Where each kind of line has come to.

    def check_is_writable(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.open("ab").close()

    def write(self, kind: str, step: int, batch: int, records: list[dict[str, Any]]) -> None:
        """Writes the records of one batch, whose `kind` is "training" or that of an evaluation."""
        head = {"source": self._source, "kind": kind, "step": step, "batch": batch}
        position = _position(head)
        if kind not in self._last or position <= self._last[kind]:
            self._take_out(kind, position)
        self._last[kind] = position
        lines = (json.dumps(head | x, ensure_ascii=False, default=repr) + "\n" for x in records)
        _append(self._path, "".join(lines).encode(errors="backslashreplace"))

    def _take_out(self, kind: str, position: tuple[int, int]) -> None:
        start = json.dumps({"source": self._source, "kind": kind}).removesuffix("}").encode()
        kept, aside = (self._path.with_name(self._path.name + x) for x in (".tmp", ".replaced"))

        def is_replaced(line: bytes) -> bool:
            if not line.endswith(b"\n"):  # A kill has cut it short.
                return True
            return line.startswith(start) and _position(json.loads(line)) >= position

        self.check_is_writable()
        with self._path.open("rb") as lines:
            if not any(map(is_replaced, lines)):
                return
            lines.seek(0)
            with kept.open("wb") as others, aside.open("ab") as replaced:
                for line in lines:
                    (replaced if is_replaced(line) else others).write(line.rstrip(b"\n") + b"\n")
                others.flush()
                os.fsync(others.fileno())
        kept.replace(self._path)
        warn(f"{self._path} had lines of batches that are now sampled again. They are in {aside}.")


def _position(line: dict[str, Any]) -> tuple[int, int]:
    """Training counts its batches, which go on after a rollback. An evaluation counts from 0."""
    return 0 if line["kind"] == "training" else line["step"], line["batch"]


def _append(path: Path, data: bytes) -> None:
    with path.open("ab") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())  # A checkpoint must never be further on than the log.
