"""Columns and events, appended in constant time."""

import array
import collections
import dataclasses
from typing import NamedTuple, TypeAlias

import numpy as np

from maxengine._numerics.norm import PyTree

Row: TypeAlias = dict[str, PyTree]  # One step, as `StepMetrics.to_dict` gives it.

ARRAY_BYTES = 64 * 2**20  # Of the arrays in the steps' aux, the latest this many are kept.
_OVERHEAD = 256  # What Python needs to keep one array, beyond its numbers.


class Event(NamedTuple):
    """Something that happened in a run.

    Attributes:
      step: Where it did.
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
