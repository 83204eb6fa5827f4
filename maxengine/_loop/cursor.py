"""The position in a run's data, and how to return to it."""

import dataclasses

import jax

from maxengine._checkpoint.errors import CheckpointError
from maxengine._loop.epoch import Epoch, is_landmark
from maxengine._loop.plan import Batches
from maxengine._numerics.norm import PyTree
from maxengine._runtime.log import warn
from maxengine._runtime.processes import gather


@dataclasses.dataclass
class Position:
    """Where a run is in its data. The fields are JSON.

    Attributes:
      epoch: That of the last batch used.
      index: How many of its batches have been used.
      ended: Whether it is known to have no more.
      to_drop: How many batches a rollback has yet to pass over.
      bookmarks: For each process, its `Epoch`'s "marks", "anchor" and "fingerprint", and the
        mark of the run's "first" batch.
    """

    epoch: int = 0
    index: int = 0
    ended: bool = False
    to_drop: int = 0
    bookmarks: list[dict[str, PyTree]] = dataclasses.field(default_factory=list)

    @property
    def epochs_done(self) -> int:
        return self.epoch + 1 if self.ended else self.epoch


class Cursor:
    """Hands out the batches of one epoch after another, and moves a `Position` along.

    Args:
      is_saved: Whether the position is. Only then are batches marked and states asked for.
    """

    def __init__(self, batches: Batches, position: Position, *, is_saved: bool) -> None:
        self.batches, self.position, self.is_saved = batches, position, is_saved
        self._current = self._open(position.epoch)
        self._following: Epoch | None = None  # Until a batch of it has been used.
        self._first: int | None = None
        self._after_jump: tuple[PyTree, int | None] | None = None
        self._has_warned = False

    def _open(self, number: int) -> Epoch:
        return Epoch(self.batches(number) if callable(self.batches) else self.batches, number)

    @property
    def has_failed(self) -> bool:
        return (self._following or self._current).has_failed

    @property
    def length(self) -> int | None:
        """The number of batches in this epoch, if that is known."""
        return self._current.length

    def peek(self, count: int, *, mark: bool = False) -> list[PyTree]:
        """Returns the next `count` batches, or what is left of the epoch. `mark` marks the last."""
        epoch = self._next_epoch() if self.position.ended else self._current
        while len(epoch.held) < count:
            is_last = (mark and len(epoch.held) + 1 == count) or epoch.drawn + 1 == epoch.length
            if not epoch.draw(mark=self.is_saved and (is_last or is_landmark(epoch.drawn))):
                break
        if not epoch.drawn:
            raise ValueError(
                f"The data has no batch for epoch {epoch.number}. If it is a generator, it may be "
                "used up: pass a new one, a list, or a function of the epoch."
            )
        return [epoch.held[index] for index in range(min(count, len(epoch.held)))]

    def _next_epoch(self) -> Epoch:
        if self._following is not None:
            return self._following
        epoch = self._open(self.position.epoch + 1)
        if self.is_saved:
            epoch.draw(mark=True)
        if self._after_jump is not None and epoch.source is self._current.source:
            fresh, mark = self._after_jump
            # Some loaders, such as Hugging Face's, start every pass from the last state given.
            if epoch.marks.get(0) == mark:
                epoch.jump(fresh, 0)
                epoch.anchor = None
        self._following, self._after_jump = epoch, None
        return epoch

    def use(self, count: int) -> None:
        """Moves past batches that `peek` returned."""
        if self._first is None:
            self._first = self._current.marks.get(0)
        if self._following is not None:
            self._current, self._following = self._following, None
        epoch, position = self._current, self.position
        epoch.use(count)
        position.epoch, position.index, position.ended = epoch.number, epoch.used, False
        if self.is_saved and (epoch.used == count or epoch.used == epoch.length):
            epoch.note_state()

    def warn_if_order_is_lost(self) -> None:
        """A loader that reshuffles by itself gives a restart the order of the first epoch."""
        epoch = self._current
        is_known = callable(self.batches) or epoch.has_state or self._first is None
        if not (is_known or self._has_warned or epoch.marks.get(0) in (None, self._first)):
            self._has_warned = True
            warn(
                f"Epoch {epoch.number} has another order than the first, which a restart could "
                "not find again, so a resume will be refused. Pass a function of the epoch that "
                "seeds the shuffle, or Checkpoints(..., check_data=False)."
            )

    def bookmark(self) -> None:
        """Puts in the position what each process needs to return to it."""
        epoch = self._current
        epoch.note_state()
        own = {
            "marks": sorted(epoch.marks.items()),
            "anchor": epoch.anchor,
            "fingerprint": epoch.fingerprint,
            "first": self._first,
        }
        self.position.bookmarks = gather(own)

    def seek(self, *, verify: bool, run: object) -> None:
        """Moves a new cursor to its position. With `verify`, raises on data that is not `run`'s."""
        saved = self._own_bookmark()
        epoch, marks = self._current, dict(saved.get("marks", ()))
        self._first = saved.get("first")
        is_same = saved.get("fingerprint") in (None, epoch.fingerprint)
        if is_same and saved.get("anchor") and epoch.has_state:
            is_same = self._jump(saved["anchor"], marks.get(0), verify)
        elif saved.get("anchor") and epoch.has_state and not verify:
            epoch.jump(*saved["anchor"])
        if is_same or not verify:
            is_same = self._read_up_to_position(marks, verify)
        if verify and not all(gather(is_same)):
            raise CheckpointError(
                f"These batches are not those of the run in {run}, which has used "
                f"{self.position.index} of epoch {self.position.epoch}. A directory holds one run "
                "over one source of data: give another stage a directory of its own, and repeat "
                "data with epochs=. If the loader differs on purpose, as an unseeded shuffle "
                "does, pass Checkpoints(..., check_data=False)."
            )
        epoch.marks = marks if verify else {}

    def _own_bookmark(self) -> dict[str, PyTree]:
        bookmarks = self.position.bookmarks
        if len(bookmarks) == jax.process_count():
            return bookmarks[jax.process_index()]
        return {}  # Other processes hold other rows, so only the index counts.

    def _jump(self, anchor: PyTree, first_of_epoch: int | None, verify: bool) -> bool:
        """Gives the loader its saved state. Returns False if its first batch is not the run's."""
        epoch = self._current
        fresh = epoch.state()
        if verify and epoch.fingerprint is None and first_of_epoch is not None:
            epoch.draw(mark=True)
            # A loader that counts its own epochs starts at the first again.
            if epoch.marks.get(0) not in (first_of_epoch, self._first):
                return False
        epoch.jump(*anchor)
        if epoch.fingerprint is None and fresh is not None and anchor[1]:
            epoch.draw(mark=True)
            self._after_jump = fresh, epoch.marks.get(anchor[1])
        return True

    def _read_up_to_position(self, marks: dict[int, int], verify: bool) -> bool:
        """Passes over the batches that were used. Returns False if they are other ones."""
        epoch, position = self._current, self.position
        while epoch.used < position.index:
            index = epoch.used
            if not (epoch.held or epoch.draw(mark=verify and index in marks)):
                return False
            if verify and index in marks and epoch.marks.get(index) != marks[index]:
                return False
            epoch.use(1)
        if position.ended and epoch.fingerprint is None:
            has_more = bool(epoch.held) or epoch.draw(mark=False)
            epoch.is_exhausted = True
            return not has_more
        return True
