"""The position in a stream of batches, and how to return to it."""

import base64
import collections
import contextlib
import dataclasses
import itertools
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sized
from copy import deepcopy

import jax
import numpy as np

from maxengine._device.graph import is_key
from maxengine._host.processes import gather
from maxengine._host.reporting import warn
from maxengine._loop.encoding import decode, encode
from maxengine._numerics.norm import PyTree

END = object()


def fingerprint(batch: PyTree, seed: int = 0) -> int:
    """Returns a checksum of the arrays in a batch, to tell one run's data from another's."""
    for x in jax.tree.leaves(batch):
        if isinstance(x, Mapping):
            seed = fingerprint(dict(x), seed)
        elif dataclasses.is_dataclass(x):
            seed = fingerprint([getattr(x, field.name) for field in dataclasses.fields(x)], seed)
        elif isinstance(x, jax.Array) and (is_key(x) or x.is_deleted()):
            continue
        elif isinstance(x, jax.Array) and not x.is_fully_addressable:
            seed = fingerprint([shard.data for shard in x.addressable_shards], seed)
        elif (array := np.asarray(x)).dtype != object:
            seed = zlib.crc32(array.tobytes(), seed)
    return seed


class Cursor:
    """One pass over some batches. It holds on to each until the loop has moved past it.

    So a batch that was fetched and not trained on, because of Ctrl-C or a stall, is not lost.

    Attributes:
      position: The number of batches that have been used.
      first: The fingerprint of the first batch, once that has been fetched.
    """

    def __init__(self, source: Iterable[PyTree]) -> None:
        self.source, self.position = source, 0
        self._length: int | None = None  # Once the batches have run out.
        self._can_save_state = True
        self.first: int | None = None
        self._start(0, iter(source))
        # The last known state of the loader: its position, and the state in each process.
        self._anchor: tuple[int, list[PyTree]] | None = None
        self._first_state: PyTree = None
        self._rewind: PyTree = None

    def _start(self, position: int, iterator: Iterator[PyTree]) -> None:
        self._iterator, self._numbered = iterator, enumerate(iterator, position)
        self._held = collections.deque([(position - 1, END)])
        self._interrupted = False

    @property
    def is_live(self) -> bool:
        """Whether passing `source` again should go on with this cursor's own iterator."""
        # A generator that was interrupted is finished, so a source that can start over must.
        return self._iterator is self.source or not self._interrupted

    @property
    def ended(self) -> bool:
        """Whether every batch is known to have been used."""
        return self.remaining() == 0 or (self._length is not None and self.position >= self._length)

    def reopen(self) -> None:
        """Lets a new call ask the iterator again. A queue's may have more by now."""
        self._length = None

    def get(self, index: int, *, copy: bool = False) -> PyTree:
        """Returns the batch at `index`, or `END`. `copy` it if the loader may reuse its buffers."""
        while self._held[-1][0] < index:
            if self._length is not None:  # Asked again, some loaders would start another epoch.
                return END
            last, self._interrupted = self._held[-1][0], True
            # In one call into C, so that Ctrl-C cannot come between fetching and keeping it.
            self._held.extend(itertools.islice(self._numbered, 1))
            self._interrupted = False
            if self._held[-1][0] == last:
                self._length = last + 1
                if self._rewind is not None:  # Or its next pass would start where this one did.
                    self._set_state(self._rewind)
                return END
            number, batch = self._held[-1]
            if number == 0:
                self.first = fingerprint(batch)
            if copy:
                self._held[-1] = number, jax.tree.map(_copied, batch)
            if number < self.position:  # A fast-forward.
                self.release(number + 1)
        return self._held[index - self._held[0][0]][1]

    def release(self, position: int) -> None:
        """Lets go of the batches before `position`, but for the last."""
        while len(self._held) > 1 and self._held[0][0] < position - 1:
            self._held.popleft()

    def move_to(self, position: int) -> None:
        self.position = position

    def remaining(self) -> int | None:
        if isinstance(self.source, Sized):
            with contextlib.suppress(TypeError):  # A loader over a stream has a __len__ that fails.
                return max(len(self.source) - self.position, 0)
        return None

    def _owner(self) -> tuple[PyTree, str, str] | None:
        """Returns what has the state, and the names of its getter and its setter."""
        for getter, setter in ("get_state", "set_state"), ("state_dict", "load_state_dict"):
            for owner in self._iterator, self.source:
                if hasattr(owner, getter) and hasattr(owner, setter):
                    return owner, getter, setter
        return None

    def _get_state(self) -> PyTree:
        if (owner := self._owner()) is None or not self._can_save_state:
            return None
        state = getattr(owner[0], owner[1])()
        try:
            return {"state": encode(state)}
        except TypeError as error:
            self._can_save_state = False
            warn(f"{error} A resume will fast-forward the data instead.")
            return None

    def _set_state(self, saved: PyTree) -> None:
        owner = self._owner()
        assert owner is not None
        if "base64" in saved:  # As format 1 has it.
            state = base64.b64decode(saved["base64"])
        else:
            state = saved["json"] if "json" in saved else decode(saved["state"])
        getattr(owner[0], owner[2])(state)

    def tell(self) -> dict[str, PyTree]:
        """Returns the position as JSON, with what each process needs to return to it."""
        # A loader that has run ahead, or has ended and perhaps reset itself, cannot be asked. An
        # earlier state and a fast-forward will do.
        is_level = self._held[-1][0] + 1 == self.position and not self._interrupted
        state = self._get_state() if is_level and self._length is None else None
        index = self.position - 1 - self._held[0][0]
        last = self._held[index][1] if 0 <= index < len(self._held) else END
        marks = gather([self.first, None if last is END else fingerprint(last), state])
        if all(mark[2] for mark in marks):
            self._anchor = self.position, [mark[2] for mark in marks]
        saved = {"position": self.position, "fingerprints": [mark[:2] for mark in marks]}
        return saved | dict(zip(("states_at", "states"), self._anchor or (), strict=False))

    def starts_like(self, saved: dict[str, PyTree]) -> bool:
        """Returns False if the first batch is known to differ from that of a saved position."""
        if self._held[-1][0] < 0 and saved["position"]:
            self._first_state = self._get_state() if "states" in saved else None
            self.get(0)
        return self._agrees(saved, 0, self.first)

    def _agrees(self, saved: dict[str, PyTree], which: int, found: int | None) -> bool:
        marks = saved.get("fingerprints", ())
        known = marks[jax.process_index()][which] if len(marks) == jax.process_count() else None
        return all(gather(None in (known, found) or known == found))

    def seek(self, saved: dict[str, PyTree]) -> bool:
        """Moves on to where `tell` was called. Returns False if the data is not what it was."""
        alike, position, states = (
            self.starts_like(saved),
            saved["position"],
            saved.get("states", ()),
        )
        if (owner := self._owner()) and len(states) == jax.process_count():
            known: int = saved.get("states_at", position) or 0
            self._anchor = known, states
            if owner[0] is self._iterator:
                self._set_state(states[jax.process_index()])
                self._start(known, self._iterator)
            else:  # A loader takes its state first, and then makes an iterator.
                self._rewind = self._first_state
                self._set_state(states[jax.process_index()])
                self._start(known, iter(self.source))
        self.position = position
        last = self.get(position - 1) if position else END
        return self._agrees(saved, 1, None if last is END else fingerprint(last)) and alike


def _copied(x: PyTree) -> PyTree:
    if isinstance(x, Mapping):
        return jax.tree.map(_copied, dict(x))
    if dataclasses.is_dataclass(x):
        return deepcopy(x)
    return x.copy() if isinstance(x, np.ndarray) else x
