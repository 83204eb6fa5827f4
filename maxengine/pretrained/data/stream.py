"""Batches that are made as their source is read, a window of records at a time.

A window's examples are packed and shuffled together, and the rows that do not fill a batch are
carried into the next window. So a position is the start of a window, and a count of its batches.
"""

import copy
import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

from maxengine._checkpoint.encoding import state_methods
from maxengine._sharding.processes import warn
from maxengine._state.parts import made_by
from maxengine.pretrained.data.layout import BatchLayout
from maxengine.pretrained.data.records import Records, Source
from maxengine.pretrained.data.template import Template
from maxengine.pretrained.data.tokenizing import MIXED_KINDS, Tokenized
from maxengine.pretrained.data.trees import Row

_FEWEST_CHARACTERS = 2**20  # In a window.
_CHARACTERS_FOR_A_TOKEN = 32  # So a window has about 8 batches.
_WITH_PICTURES = 4096  # The characters that a record counts as, if it may hold any.


class Stream:
    """One epoch's batches. Called with an epoch, it returns that one's.

    Args:
      read: Returns the source's records, numbered from its second argument.
    """

    def __init__(
        self,
        source: Source,
        read: Callable[[Source, int], Records],
        tokenize: Callable[[Records, Template], Tokenized],
        template: Template,
        layout: BatchLayout,
    ) -> None:
        self.source, self.read, self.layout, self.epoch = source, read, layout, 0
        self.processor = template.processor
        self.tokenize = lambda records: tokenize(iter(records), template)
        self._empty, methods = self.tokenize([]), state_methods(source)
        self.first_state = methods and copy.deepcopy(methods[0]())

    def __call__(self, epoch: int) -> Self:
        other = copy.copy(self)
        other.epoch = epoch
        return other

    def __iter__(self) -> "_Pass":
        return _Pass(self)

    @property
    def tokenizer(self) -> Any:
        return self._empty.unchanged_tokenizer()

    @property
    def lacks_base_stops(self) -> bool:
        return self._empty.lacks_base_stops

    def split(self, held_out: float) -> None:
        raise TypeError(
            "A stream cannot be split. Make held-out batches from a source of their own, such as "
            "dataset.take(n) beside dataset.skip(n)."
        )

    def __repr__(self) -> str:
        return (
            f"A stream of batches of {self.layout.rows} rows of {self.layout.length:,} tokens. To "
            "see what is learned, print the batches of a few examples, without stream=True."
        )


class _Start(NamedTuple):
    """Where a window starts.

    Attributes:
      records: How many come before it.
      state: The source's own state there, if it has one.
      carried: The examples that the window before has left over.
    """

    number: int = 0
    records: int = 0
    state: Any = None
    carried: list[list[Row]] = []  # noqa: RUF012


class _Pass(Iterator[dict[str, Any]]):
    def __init__(self, stream: Stream) -> None:
        self._stream, self._methods = stream, state_methods(stream.source)
        self._records: Records | None = None
        self._read, self._used, self._digest, self._has_warned = 0, 0, "", False
        self._start = _Start()
        self._following: _Start | None = self._start
        self._plan: list[list[Row]] = []
        self._has_pairs: bool | None = None

    def __next__(self) -> dict[str, Any]:
        layout = self._stream.layout
        while self._used * layout.all_rows >= len(self._plan):
            if self._following is None:
                raise StopIteration
            if self._records is None:
                self._open(_Start())
            self._make(self._following, self._window())
        batch = layout.batch(self._data, self._plan, self._used)
        self._used += 1
        return made_by(self._stream, batch)

    def _open(self, start: _Start) -> None:
        """Goes to the start of a window by its state, or else to the start of the source."""
        stream, self._read = self._stream, 0
        if hasattr(stream.source, "set_epoch"):  # `datasets` then shuffles anew.
            stream.source.set_epoch(stream.epoch)
        if start.state is not None and self._methods:
            self._methods[1](copy.deepcopy(start.state))
            self._read = start.records
        elif self._methods:  # A source may start each pass at the last state that it was given.
            self._methods[1](copy.deepcopy(stream.first_state))
        self._records = stream.read(stream.source, self._read)

    def _window(self) -> list[tuple[str, Any]]:
        layout, window = self._stream.layout, []
        room = max(_CHARACTERS_FOR_A_TOKEN * layout.length * layout.all_rows, _FEWEST_CHARACTERS)
        for place, record in self._records or ():
            window.append((place, record))
            size = len(str(record)) if self._stream.processor is None else _WITH_PICTURES
            if (room := room - size) <= 0:
                break
        self._read, self._is_last = self._read + len(window), room > 0
        return window

    def _make(self, start: _Start, window: list[tuple[str, Any]]) -> None:
        """Packs a window that has just been read."""
        stream, data = self._stream, self._stream.tokenize(window)
        if data.examples:
            if self._has_pairs not in (None, data.kind == "pairs"):
                raise ValueError(f"{window[0][0]}: {MIXED_KINDS}")
            self._has_pairs = data.kind == "pairs"
        if not self._has_warned and (data.counts["dropped"] or data.counts["cut"]):
            self._has_warned = True
            warn(
                f"Of {len(window):,} examples in the stream, {data.counts['dropped']:,} were "
                f"dropped and {data.counts['cut']:,} cut. Later ones are not logged."
            )
        data = dataclasses.replace(data, examples=start.carried + data.examples)
        data.kind = "pairs" if self._has_pairs else "examples"
        data.has_branches = any(row.forks for each in data.examples for row in each)
        plan = stream.layout.plan(data, stream.epoch, start.number)
        self._start, self._following, self._data, self._used = start, None, data, 0
        self._digest = hashlib.sha256(f"{data.fingerprint} {stream.layout}".encode()).hexdigest()
        # A position cannot hold pictures, so such a window ends with a batch that is not full.
        end = (
            len(plan)
            if self._is_last or data.pictures
            else len(plan) - len(plan) % stream.layout.all_rows
        )
        self._plan = plan[:end]
        if not self._is_last:
            state = copy.deepcopy(self._methods[0]()) if self._methods else None
            self._following = _Start(start.number + 1, self._read, state, plan[end:])

    def get_state(self) -> dict[str, Any]:
        carried: Any = [list(map(tuple, rows)) for rows in self._start.carried]
        start = tuple(self._start._replace(carried=carried))
        return {
            "start": start,
            "digest": self._digest,
            "used": self._used,
            "pairs": self._has_pairs,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        start, self._has_pairs = _Start(*state["start"]), state["pairs"]
        start = start._replace(carried=[[Row(*x) for x in rows] for rows in start.carried])
        if not state["digest"]:  # Nothing had been read.
            self._records, self._plan, self._following = None, [], start
            return
        is_here = (self._start.number, self._digest) == (start.number, state["digest"])
        if not is_here and start.state is not None and self._methods:
            self._open(start)
            self._make(start, self._window())
            if not (is_here := self._digest == state["digest"]):
                warn(
                    "The source's own state has not led back to the same examples, as happens with "
                    "a buffer for shuffling. Reading it from its start instead."
                )
                self._records = None
        if not is_here:
            if self._records is None or self._read > start.records:
                self._open(_Start())
            self._read += sum(
                1 for _ in itertools.islice(self._records or (), start.records - self._read)
            )
            self._make(start, self._window())
        if self._digest != state["digest"]:
            raise ValueError(
                f"After {start.records:,} examples, this stream does not have those that the run "
                "had got to. Pass the same data in the same order and shape, or start a new run."
            )
        self._used = state["used"]
