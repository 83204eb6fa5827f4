"""The position in a run's data, and how a resume returns to it."""

import collections
import contextlib
import copy
import dataclasses
import itertools
from collections.abc import Iterable, Mapping

import jax
import numpy as np

from maxengine._checkpoint.encoding import decode, encode, state_methods
from maxengine._fit.plan import Batches
from maxengine._numerics.checks import check_depth
from maxengine._numerics.norm import PyTree
from maxengine._sharding.processes import gather, warn
from maxengine._state.batch import check_iterable, checksum, is_rng_stream
from maxengine._state.sampled import Sampled


class Cursor:
    """Hands out the batches of one epoch after another.

    Args:
      is_saved: Whether the position is saved. Only then does the cursor take checksums of batches.

    Attributes:
      current: The epoch of the last batch that was used.
      has_ended: Whether that epoch is known to have no more batches.
    """

    def __init__(self, batches: Batches, epoch: int = 0, *, is_saved: bool) -> None:
        self.batches, self.is_saved, self._has_warned = batches, is_saved, False
        self.current, self.has_ended = _Epoch(batches, epoch), False
        self._following: _Epoch | None = None  # The next epoch, until a batch of it is used.
        self._first: int | None = None  # The checksum of the run's first batch.

    @property
    def epochs_done(self) -> int:
        return self.current.number + self.has_ended

    @property
    def has_failed(self) -> bool:
        return (self._following or self.current).has_failed

    def peek(self, count: int, *, is_before_save: bool = False) -> list[PyTree]:
        """Returns the next `count` batches, or what is left of the epoch."""
        if self.has_ended and self._following is None:
            self.current.is_exhausted = True  # Stop reading the loader's state for this epoch.
            self._following = _Epoch(self.batches, self.current.number + 1)
            self._following.undo_jump_of(self.current)
        epoch = self._following or self.current
        while len(epoch.held) < count:
            # The last batch before a save gets a checksum, as does the last of an epoch.
            is_last = is_before_save and len(epoch.held) + 1 == count
            is_last |= epoch.drawn + 1 == epoch.length
            with_checksum = self.is_saved and (is_last or _gets_a_checksum(epoch.drawn))
            if not epoch.draw(with_checksum, is_used_at_once=count == 1):
                break
        if not epoch.drawn:
            raise ValueError(
                f"The data has no batch for epoch {epoch.number}. If it is a generator, it may be "
                "used up: pass a new one, a list, or a function of the epoch."
            )
        return list(itertools.islice(epoch.held, count))

    def use(self, count: int) -> None:
        """Moves past batches that `peek` returned."""
        if self._first is None:
            self._first = self.current.checksums.get(0)
        epoch = self.current = self._following or self.current
        self._following, self.has_ended = None, False
        for _ in range(count):
            epoch.held.popleft()
        epoch.used += count
        if self.is_saved and epoch.used in (count, epoch.length):
            epoch.note_state()

    def warn_if_order_is_lost(self) -> None:
        """Warns of a loader that reshuffles by itself: a restart would get its first order."""
        if self._has_warned or self.current.checksums.get(0) in (None, self._first):
            return
        can_find_it = callable(self.batches) or self.current.state_owner is not None
        if self._first is not None and not can_find_it:
            self._has_warned = True
            warn(
                f"Epoch {self.current.number} has another order than the first, which a restart "
                "could not find again, so a resume will be refused. Pass a function of the epoch "
                "that seeds the shuffle, or Checkpoints(..., check_data=False)."
            )

    def get_state(self) -> dict[str, PyTree]:
        epoch = self.current
        epoch.note_state()
        own: PyTree = {"checksums": sorted(epoch.checksums.items()), "first": self._first}
        own |= {"state": epoch.last_state, "fingerprint": epoch.fingerprint}
        position = {"epoch": epoch.number, "index": epoch.used, "ended": self.has_ended}
        return position | {"loaders": gather(own)}

    def set_state(self, state: dict[str, PyTree], verify: bool) -> bool:
        """Moves a new cursor to a saved position. Returns False if `verify` finds other data."""
        epoch, loaders = self.current, state["loaders"]
        # With another number of processes each has other rows, so only the index counts.
        saved = loaders[jax.process_index()] if len(loaders) == jax.process_count() else {}
        if isinstance(epoch.source, Sampled) and loaders and not saved:
            # Rollouts have one state in all processes, and must not be sampled again to seek.
            saved = {"state": loaders[0].get("state")}
        checksums = dict(saved.get("checksums", ())) if verify else {}
        self._first, self.has_ended = saved.get("first"), state["ended"]
        accepted = None, epoch.fingerprint, *getattr(epoch.source, "older_fingerprints", ())
        if verify and saved.get("fingerprint") not in accepted:
            return False
        if saved.get("state") and epoch.state_owner is not None:
            fresh = epoch.state()
            if 0 in checksums and epoch.fingerprint is None:
                epoch.draw(True)
                # A loader that counts its own epochs starts with the run's first batch again.
                if epoch.checksums.get(0) not in (checksums[0], self._first):
                    return False
            loader_state, index = saved["state"]
            epoch.jump(loader_state, index, fresh)
        while (index := epoch.used) < state["index"]:  # Any other loader is read up to there.
            if not epoch.draw(index in checksums):
                return not verify
            if index in checksums and epoch.checksums.get(index) != checksums[index]:
                return False
            epoch.held.popleft()
            epoch.used += 1
        if self.has_ended and epoch.fingerprint is None and epoch.draw(False) and verify:
            return False
        epoch.checksums = checksums
        return True


class _Epoch:
    """One pass over the data. Each batch is held until it is used, so that Ctrl-C loses none.

    Attributes:
      fingerprint: The source's own string for its data, which is compared instead of batches.
      used: How many batches have been trained on.
      held: The batches drawn since.
      length: How many batches there are, if the source says so.
      checksums: The checksums of a few batches, by index, with which a resume detects other data.
      last_state: The loader's last known state, and the index of the batch that came next.
      has_failed: Whether the last draw raised, which may have ended the iterator for good.
    """

    def __init__(self, batches: Batches, number: int) -> None:
        self.source = source = batches(number) if callable(batches) else batches
        check_iterable(f"The data of epoch {number}", source)
        given = getattr(source, "fingerprint", None)
        self.fingerprint = given if isinstance(given, str) else None
        self._iterator, self.length = iter(source), _agreed_length(source, number)
        self.number, self.used = number, 0
        self.held: collections.deque[PyTree] = collections.deque()
        self.checksums: dict[int, int] = {}
        self.last_state: tuple[PyTree, int] | None = None
        self.has_failed = self.is_exhausted = self._has_unsavable_state = False
        # After a jump: the loader's state before it, the index, and that batch's checksum.
        self._jump: list[PyTree] = [None, None, None]

    @property
    def drawn(self) -> int:
        return self.used + len(self.held)

    def draw(self, with_checksum: bool, is_used_at_once: bool = False) -> bool:
        """Adds the next batch to `held`. Returns False if there is none."""
        # Never read a loader after its end, where some start another epoch. With several processes,
        # stop at the agreed length, even if this loader has more.
        if self.is_exhausted or (self.drawn == self.length and jax.process_count() > 1):
            return False
        if (
            self.fingerprint is not None
        ):  # Such a source resumes from its state alone, so keep that.
            self.note_state()
        iterator = self._iterator
        if isinstance(self.source, Sampled):
            if self.source.has_ended(self.number, self.drawn):
                return False
            iterator = self.source.for_one_step_each() if is_used_at_once else iterator
        if self.held:  # The loader may reuse its buffers.
            self.held[-1] = _copied(self.held[-1])
        index, had_failed, self.has_failed = self.drawn, self.has_failed, True
        # One call into C, so that Ctrl-C cannot come between drawing a batch and holding it.
        self.held.extend(itertools.islice(iterator, 1))
        if self.drawn == index and had_failed:
            raise ValueError(
                "An error or Ctrl-C has ended this iterator, so it would pass for the end of the "
                "data. Pass a new one, which with Checkpoints goes on where this one stopped."
            )
        self.has_failed, self.is_exhausted = False, self.drawn == index
        if self.is_exhausted:
            return False
        if (with_checksum or index == self._jump[1]) and self.fingerprint is None:
            check_depth("The batch", self.held[-1])
            self.checksums = {i: x for i, x in self.checksums.items() if _gets_a_checksum(i)}
            self.checksums[index] = checksum(self.held[-1])
            if index == self._jump[1]:
                self._jump[2] = self.checksums[index]
        return True

    @property
    def state_owner(self) -> object:
        return next((x for x in (self._iterator, self.source) if state_methods(x)), None)

    def state(self) -> PyTree:
        """Returns the loader's state as JSON, in a list of one, or None if it has none to save."""
        methods = state_methods(self.state_owner)
        if methods is None or self._has_unsavable_state:
            return None
        state = methods[0]()
        try:
            return [encode(state)]
        except TypeError as error:
            self._has_unsavable_state = True
            warn(f"The data's state {error} A resume will read through the epoch instead.")
            return None

    def note_state(self) -> None:
        """Records the loader's state, unless the loader has run ahead, failed or ended."""
        if not (self.held or self.has_failed or self.is_exhausted) and (state := self.state()):
            self.last_state = state, self.used

    def jump(self, state: PyTree, index: int, fresh: PyTree = None) -> None:
        """Gives the loader a state in which its next batch is the one at `index`."""
        owner = self.state_owner
        state_methods(owner)[1](decode(state[0]))  # type: ignore[index]
        if owner is not self._iterator:  # A loader takes its state first, and then iterates.
            self._iterator = iter(self.source)
        self.held.clear()
        self.used, self.last_state, self.is_exhausted = index, (state, index), False
        if index and fresh and self.fingerprint is None:
            self._jump = [fresh, index, None]

    def undo_jump_of(self, previous: "_Epoch") -> None:
        """Rewinds a loader that starts every pass from its last restored state, as HF's do."""
        fresh, _, first_after_jump = previous._jump
        if fresh and self.source is previous.source:
            self.draw(True)
            if self.checksums.get(0) == first_after_jump:
                self.jump(fresh, 0)
                self.last_state = None


def _gets_a_checksum(index: int) -> bool:
    """Returns whether a batch always gets a checksum: the first eight do, and then ever fewer."""
    return index < 8 or index.bit_count() == 1


def _agreed_length(source: Iterable[PyTree], epoch: int) -> int | None:
    if isinstance(source, Sampled):
        return source.batches_in(epoch)
    length = None
    with contextlib.suppress(TypeError):  # A loader over a stream has a __len__ that fails.
        length = len(source)  # type: ignore[arg-type]
    lengths: list[PyTree] = gather(length)
    if None in lengths:
        return None
    if len(set(lengths)) > 1:
        warn(f"The processes have {lengths} batches, so all stop after {min(lengths)}.")
    return min(lengths)


def _copied(batch: PyTree) -> PyTree:
    def copied(x: PyTree) -> PyTree:
        if isinstance(x, Mapping):
            return _copied(dict(x))
        if dataclasses.is_dataclass(x):
            return copy.deepcopy(x)
        return x.copy() if isinstance(x, np.ndarray) else x

    check_depth("The batch", batch)
    return jax.tree.map(copied, batch, is_leaf=is_rng_stream)  # The user's own stream must advance.
