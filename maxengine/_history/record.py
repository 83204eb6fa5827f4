"""A run's columns and events: in memory, and on disk as one file for each save."""

import array
import collections
import dataclasses
import io
import json
import zipfile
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


@dataclasses.dataclass
class Record:
    """The rows of some steps, by column. A column may be shorter than `length`: the rest is NaN."""

    length: int = 0
    scalars: dict[str, array.array] = dataclasses.field(default_factory=dict)
    arrays: dict[str, dict[int, np.ndarray]] = dataclasses.field(default_factory=dict)
    events: list[Event] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self._droppable: collections.deque[tuple[str, int]] = collections.deque()
        self._bytes = 0

    def append(self, row: Row) -> None:
        self._put(self.length, row)
        self.length += 1

    def amend(self, row: Row) -> None:
        """Adds keys to the last row, if there is one."""
        if self.length:
            self._put(self.length - 1, row)

    def extend(self, other: "Record") -> None:
        start, length = self.length, other.length
        for name, column in list(other.scalars.items()):
            values = column[:length]
            self._column_up_to(name, start).extend(values)
        arrays = [(i, name, x) for name, rows in other.arrays.items() for i, x in rows.items()]
        for index, name, x in sorted(arrays, key=lambda entry: entry[0]):
            self._put_array(start + index, name, x)
        self.events += other.events
        self.length += length

    def column(self, name: str) -> np.ndarray:
        values = np.full(self.length, np.nan)
        known = self.scalars.get(name, ())[: self.length]
        values[: len(known)] = known
        return values

    def _put(self, index: int, row: Row) -> None:
        for name, value in row.items():
            if isinstance(value, np.ndarray):
                self._put_array(index, name, value)
            else:
                self._column_up_to(name, index).append(value)

    def _column_up_to(self, name: str, length: int) -> array.array:
        if name not in self.scalars:
            self.scalars[name] = array.array("d")
        column = self.scalars[name]
        if len(column) != length:
            column[length:] = array.array("d", [np.nan]) * (length - len(column))
        return column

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

    def amend(self, row: Row) -> None:
        super().amend(row)
        self._amendment |= {} if self.length else row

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

    def read(number: int) -> tuple[Row, Record]:
        path = store.root / _file_name(number)
        try:
            return _parse(path.read_bytes())
        except (FileNotFoundError, zipfile.BadZipFile, EOFError, KeyError, ValueError) as error:
            warn(f"{path} is damaged ({type(error).__name__}), so the history lacks its steps.")
            return {}, Record()

    joined = Record()
    with ThreadPoolExecutor(16) as pool:  # On a bucket, each read mostly waits.
        for amendment, part in pool.map(read, range(files)):
            joined.amend(amendment)
            joined.extend(part)
    return joined


def _parse(content: bytes) -> tuple[Row, Record]:
    with np.load(io.BytesIO(content), allow_pickle=False) as file:
        header, columns = json.loads(file["header"].tobytes()), file["columns"]
    pairs = zip(header["names"], columns, strict=True)
    scalars = {name: array.array("d", column.tobytes()) for name, column in pairs}
    length = columns.shape[1] if scalars else 0
    events = [Event(*event) for event in header["events"]]
    return decode(header["amendment"]), Record(length, scalars, decode(header["arrays"]), events)
