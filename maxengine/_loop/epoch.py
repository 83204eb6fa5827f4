"""One pass over the data: drawing its batches, marking them, and asking the loader's state."""

import collections
import contextlib
import dataclasses
import itertools
import zlib
from collections.abc import Iterable, Mapping, Sized
from copy import deepcopy

import jax
import numpy as np
from flax import nnx

from maxengine._loop.encoding import decode, encode
from maxengine._numerics.checks import check_depth
from maxengine._numerics.norm import PyTree
from maxengine._runtime.batch import check_iterable
from maxengine._runtime.graph import is_key
from maxengine._runtime.log import warn
from maxengine._runtime.processes import gather

_STATE_METHODS = ("get_state", "set_state"), ("state_dict", "load_state_dict")


class Epoch:
    """A pass that holds each batch until it has been trained on, so that Ctrl-C loses none.

    Attributes:
      fingerprint: A source that has one is verified by it, and no batch is ever drawn twice.
      used: How many batches have been trained on.
      held: Those drawn since.
      length: How many there are, if the source says so.
      marks: The checksums of a few batches, by index, which tell this data from other data.
      anchor: The loader's last known state, as JSON, and the index of the batch that came next.
      has_failed: Whether the last draw raised, which may have ended the iterator for good.
    """

    def __init__(self, source: Iterable[PyTree], number: int) -> None:
        check_iterable(f"The data of epoch {number}", source)
        self.source, self.number = source, number
        given = getattr(source, "fingerprint", None)
        self.fingerprint = given if isinstance(given, str) else None
        self._iterator = iter(source)
        self.used = 0
        self.held: collections.deque[PyTree] = collections.deque()
        self.length = _agreed_length(source)
        self.marks: dict[int, int] = {}
        self.anchor: tuple[PyTree, int] | None = None
        self.is_exhausted = self.has_failed = False
        self._can_encode_state = True

    @property
    def drawn(self) -> int:
        return self.used + len(self.held)

    def draw(self, *, mark: bool) -> bool:
        """Adds the next batch to `held`. Returns False if there is none."""
        # A lone loader may yield more than its length says. Several have to stop together.
        if self.drawn == self.length and jax.process_count() > 1:
            self.is_exhausted = True
        if self.is_exhausted:  # Asked again, some loaders would start another epoch.
            return False
        if self.fingerprint is not None:
            self.note_state()
        if self.held:  # The loader may reuse its buffers.
            self.held[-1] = _copied(self.held[-1])
        index, had_failed = self.drawn, self.has_failed
        self.has_failed = True
        # In one call into C, so that Ctrl-C cannot come between drawing a batch and holding it.
        self.held.extend(itertools.islice(self._iterator, 1))
        if self.drawn == index and had_failed:
            raise ValueError(
                "An error or Ctrl-C has ended this iterator, so it would pass for the end of the "
                "data. Pass a new one, which with Checkpoints goes on where this one stopped."
            )
        self.has_failed = False
        self.is_exhausted = self.drawn == index
        if mark and not self.is_exhausted and self.fingerprint is None:
            check_depth("The batch", self.held[-1])
            self.marks = {i: x for i, x in self.marks.items() if is_landmark(i)}
            self.marks[index] = checksum(self.held[-1])
        return not self.is_exhausted

    def use(self, count: int) -> None:
        for _ in range(count):
            self.held.popleft()
        self.used += count

    def _stateful(self) -> tuple[PyTree, str, str] | None:
        """Returns what has the state, and the names of its getter and its setter."""
        for getter, setter in _STATE_METHODS:
            for owner in self._iterator, self.source:
                if hasattr(owner, getter) and hasattr(owner, setter):
                    return owner, getter, setter
        return None

    @property
    def has_state(self) -> bool:
        return self._stateful() is not None

    def state(self) -> PyTree:
        """Returns the loader's state as JSON, in a list of one, or None."""
        stateful = self._stateful()
        if stateful is None or not self._can_encode_state:
            return None
        state = getattr(stateful[0], stateful[1])()
        try:
            return [encode(state)]
        except TypeError as error:
            self._can_encode_state = False
            warn(f"The data's state {error} A resume will read through the epoch instead.")
            return None

    def note_state(self) -> None:
        """A loader that has run ahead, failed or ended is not asked: an earlier state will do."""
        if not (self.held or self.has_failed or self.is_exhausted):
            state = self.state()
            if state is not None:
                self.anchor = state, self.used

    def jump(self, state: PyTree, index: int) -> None:
        """Gives the loader a state in which its next batch is the one at `index`."""
        stateful = self._stateful()
        assert stateful is not None
        owner, _, setter = stateful
        getattr(owner, setter)(decode(state[0]))
        if owner is not self._iterator:  # A loader takes its state first, and then iterates.
            self._iterator = iter(self.source)
        self.held.clear()
        self.used, self.anchor, self.is_exhausted = index, (state, index), False


def is_landmark(index: int) -> bool:
    """Whether a batch is always marked: the first eight, and then ever fewer."""
    return index < 8 or index.bit_count() == 1


def _agreed_length(source: Iterable[PyTree]) -> int | None:
    length = None
    if isinstance(source, Sized):
        with contextlib.suppress(TypeError):  # A loader over a stream has a __len__ that fails.
            length = len(source)
    everyones = gather(length)
    lengths = [each for each in everyones if each is not None]
    if lengths != everyones:
        return None
    if len(set(lengths)) > 1:
        warn(f"The processes have {lengths} batches, so all stop after {min(lengths)}.")
    return min(lengths)


def _is_stream(x: object) -> bool:
    return isinstance(x, nnx.Rngs | nnx.RngStream)


def checksum(batch: PyTree, seed: int = 0) -> int:
    """Returns a checksum of the numbers in a batch. It is part of the checkpoints' format."""
    for x in jax.tree.leaves(batch, is_leaf=_is_stream):
        if isinstance(x, Mapping):
            seed = checksum(dict(x), seed)
        elif dataclasses.is_dataclass(x):
            seed = checksum([getattr(x, field.name) for field in dataclasses.fields(x)], seed)
        elif _is_stream(x) or (isinstance(x, jax.Array) and (is_key(x) or x.is_deleted())):
            continue
        elif isinstance(x, jax.Array) and not x.is_fully_addressable:
            seed = checksum([shard.data for shard in x.addressable_shards], seed)
        elif np.asarray(x).dtype != object:
            seed = zlib.crc32(np.asarray(x).tobytes(), seed)
    return seed


def _copied(batch: PyTree) -> PyTree:
    def copy(x: PyTree) -> PyTree:
        if isinstance(x, Mapping):
            return _copied(dict(x))
        if dataclasses.is_dataclass(x):
            return deepcopy(x)
        return x.copy() if isinstance(x, np.ndarray) else x

    check_depth("The batch", batch)
    return jax.tree.map(copy, batch, is_leaf=_is_stream)  # The user's own stream has to advance.
