"""A run's columns and events: in memory, and on disk as one file for each save."""

import collections
import io
import json
import zipfile
from collections.abc import Container
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeAlias

import numpy as np

from maxengine._checkpoint.encoding import decode, encode
from maxengine._checkpoint.store import Store
from maxengine._numerics.norm import PyTree
from maxengine._sharding.processes import warn

Row: TypeAlias = dict[str, PyTree]  # One step, as `StepMetrics.to_dict` gives it.

ARRAY_BYTES = 64 * 2**20  # Of the arrays in aux, only the latest are kept, up to this size.
_OVERHEAD = 256  # What Python needs to keep one array, beyond its numbers.
_BLOCK = 1024  # Rows.
_OF_THE_UPDATE = "loss", "grad_norm", "clip_scale", "weight", "throughput"


class Event(NamedTuple):
    """Something that happened in a run.

    Attributes:
      step: The step at which it happened.
      kind: "skip", "resume", "rollback", "damage" or "stop".
      message: What was logged.
    """

    step: int
    kind: str
    message: str


class Record:
    """The rows of some steps, by column, and their events.

    Attributes:
      scalars: Each column of numbers, in blocks. One array that grew would leave a trail of freed
        ones in the heap, and so take twice its size.
      arrays: Each column of arrays, by row.
    """

    def __init__(self) -> None:
        self.length = self._bytes = 0
        self.scalars: dict[str, list[np.ndarray]] = {}
        self.arrays: dict[str, dict[int, np.ndarray]] = {}
        self.events: list[Event] = []
        self._droppable: collections.deque[tuple[str, int]] = collections.deque()

    def append(self, row: Row) -> None:
        self._put(self.length, row)
        self.length += 1

    def amend(self, row: Row, back: int = 0) -> None:
        """Adds keys to the last row, or to the one that is `back` before it, if there is one."""
        if self.length > back:
            self._put(self.length - 1 - back, row)

    def extend(self, other: "Record") -> None:
        self.add(other.length, {name: other.column(name) for name in other.scalars}, other.arrays)
        self.events += other.events

    def add(self, length: int, columns: dict[str, np.ndarray], arrays: PyTree) -> None:
        """Appends `length` rows, given by column."""
        for name, values in columns.items():
            for start in range(-(self.length % _BLOCK), length, _BLOCK):
                part, offset = values[max(start, 0) : start + _BLOCK], max(-start, 0)
                self._block(name, self.length + start)[offset : offset + len(part)] = part
        by_row = [(index, name, x) for name, rows in arrays.items() for index, x in rows.items()]
        for index, name, x in sorted(by_row, key=lambda entry: entry[0]):
            self._put_array(self.length + index, name, x)
        self.length += length

    def column(self, name: str) -> np.ndarray:
        """Returns a column of numbers, with NaN in the rows that lack it."""
        known = np.concatenate([*self.scalars.get(name, ()), np.full(self.length, np.nan)])
        return known[: self.length].copy()

    def _put(self, index: int, row: Row) -> None:
        for name, value in row.items():
            if isinstance(value, np.ndarray):
                self._put_array(index, name, value)
            else:
                self._block(name, index)[index % _BLOCK] = value

    def _block(self, name: str, index: int) -> np.ndarray:
        blocks = self.scalars.setdefault(name, [])
        while len(blocks) <= index // _BLOCK:
            blocks.append(np.full(_BLOCK, np.nan))
        return blocks[index // _BLOCK]

    def _put_array(self, index: int, name: str, value: np.ndarray) -> None:
        self.arrays.setdefault(name, {})[index] = value
        if name.startswith("eval/"):
            return
        self._droppable.append((name, index))
        self._bytes += value.nbytes + _OVERHEAD
        while self._bytes > ARRAY_BYTES and self._droppable[0][1] < index:
            oldest, row = self._droppable.popleft()
            self._bytes -= self.arrays[oldest].pop(row).nbytes + _OVERHEAD


def _file_name(number: int) -> str:
    return f"record/{number}.npz"


class Journal(Record):
    """The rows and events since the last save. Of the arrays, it keeps only evaluations'.

    Attributes:
      files: How many files the run's record has.
      unwritten: The files that no save has written yet, by name.
    """

    def __init__(self, files: int) -> None:
        super().__init__()
        self.files, self.unwritten = files, dict[str, bytes]()
        self._amendment: Row = {}  # An evaluation of the last row of the files so far.

    def append(self, row: Row) -> None:
        super().append({key: x for key, x in row.items() if not isinstance(x, np.ndarray)})

    def amend(self, row: Row, back: int = 0) -> None:
        super().amend(row, back)
        self._amendment |= row if self.length == back else {}

    def close_file(self) -> None:
        """Makes a file of what has happened, if anything has, and starts afresh."""
        if not (self.length or self.events or self._amendment):
            return
        header = {"names": list(self.scalars), "events": self.events}
        header |= {"arrays": encode(self.arrays), "amendment": encode(self._amendment)}
        columns = np.reshape([self.column(name) for name in self.scalars], (-1, self.length or 1))
        file = io.BytesIO()
        np.savez(file, header=np.frombuffer(json.dumps(header).encode(), np.uint8), columns=columns)
        self.unwritten[_file_name(self.files)] = file.getvalue()
        self.files, self._amendment = self.files + 1, {}
        super().__init__()


def read_record(store: Store, files: int) -> Record:
    """Joins a run's first `files` files. Any later ones are from saves that were never finished."""

    def read(number: int) -> tuple[PyTree, np.ndarray] | None:
        path = store.root / _file_name(number)
        try:
            with np.load(io.BytesIO(path.read_bytes()), allow_pickle=False) as file:
                return json.loads(file["header"].tobytes()), file["columns"]
        except (FileNotFoundError, zipfile.BadZipFile, EOFError, KeyError, ValueError) as error:
            warn(f"{path} is damaged ({type(error).__name__}), so the history lacks its steps.")
            return None

    record = Record()
    with ThreadPoolExecutor(16) as pool:  # On a bucket, each read mostly waits.
        for header, columns in filter(None, pool.map(read, range(files))):
            record.amend(decode(header["amendment"]))
            by_name = dict(zip(header["names"], columns, strict=True))
            record.add(columns.shape[1] if by_name else 0, by_name, decode(header["arrays"]))
            record.events += [Event(*event) for event in header["events"]]
    return record


def main_metric(names: Container[str]) -> str:
    """Returns the column that shows progress. In RL the loss stays near 0, and says nothing."""
    return "reward" if "reward" in names else "loss"


def counts_when_skipped(name: str, names: Container[str]) -> bool:
    """Returns whether a column, of a run with these `names`, means something at a skipped step.

    In RL a step is skipped if its rewards are all equal. Its aux still describes those samples.
    """
    is_always_valid = name.startswith("eval/") or name in ("skipped", "skip_reason")
    return is_always_valid or ("reward" in names and name not in _OF_THE_UPDATE)
