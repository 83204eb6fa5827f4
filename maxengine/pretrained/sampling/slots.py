"""Which prompt and which answer has which slot of the caches. Any answer can take any slot."""

import collections
import dataclasses

import numpy as np

from maxengine._forest import PADDING
from maxengine.pretrained.sampling.cache import Rows
from maxengine.pretrained.sampling.decoding import Packed
from maxengine.pretrained.sampling.drafts import Draft
from maxengine.pretrained.sampling.sizes import Sizes

_NO_SLOT = 2**30


@dataclasses.dataclass(eq=False)
class _Prompt:
    """A prompt and its numbered answers. It keeps its slot while any of them is `open`."""

    ids: np.ndarray
    drafts: list[tuple[int, Draft]]
    open: int
    saved: int
    slot: int = -1


@dataclasses.dataclass(eq=False)
class Seat:
    """An answer in its slot.

    A slot's first place holds the prompt's last token, so that the first token of an answer is
    sampled like any other. Place `i` holds the token before the answer's token `i`.

    Attributes:
      cached: How many places are filled, or will be by the steps that have been launched.
      is_running: False between two turns.
    """

    draft: Draft
    number: int
    prompt: _Prompt
    shard: int
    slot: int = _NO_SLOT
    cached: int = 0
    is_running: bool = True

    def token_at(self, place: int) -> int:
        """Returns -1 for a token that the host has yet to read."""
        if place > len(self.draft.tokens):
            return -1
        return self.draft.tokens[place - 1] if place else self.prompt.ids[-1]


class _Shard:
    """The free slots on one device, and the answers that wait for one, after their prefill."""

    def __init__(self, sizes: Sizes) -> None:
        self.slots, self.prompts = (list(range(x))[::-1] for x in (sizes.slots, sizes.prompts))
        self.waiting = collections.deque[Seat]()

    @property
    def spare(self) -> int:
        return len(self.slots) - len(self.waiting)


class Slots:
    """Hands out slots, in the order in which the prompts were added.

    Args:
      packs: Whether prompts may share a row in the prefill. A recurrent layer returns only a row's
        last state, so then each has its own.

    Attributes:
      seats: The answers that have a slot.
    """

    def __init__(self, sizes: Sizes, shards: int, packs: bool) -> None:
        self._sizes, self._packs = sizes, packs
        self._shards = [_Shard(sizes) for _ in range(shards)]
        self._queue, self.seats = collections.deque[_Prompt](), dict[Draft, Seat]()

    def add(self, ids: np.ndarray, drafts: list[tuple[int, Draft]], saved: int = 0) -> None:
        """Queues a prompt. `saved` is as for `Rows`."""
        self._queue.append(_Prompt(ids, drafts, len(drafts), saved))

    def release(self, draft: Draft) -> None:
        seat = self.seats.pop(draft)
        seat.prompt.open -= 1
        self._shards[seat.shard].slots.append(seat.slot)
        if not seat.prompt.open:
            self._shards[seat.shard].prompts.append(seat.prompt.slot)

    def fill(self) -> bool:
        """Seats the answers that wait. Returns whether more could start, after a prefill."""
        for shard in self._shards:
            while shard.waiting and shard.slots:
                seat = shard.waiting.popleft()
                seat.slot, self.seats[seat.draft] = shard.slots.pop(), seat
        return bool(self._queue) and any(x.slots and x.prompts for x in self._shards)

    def next_prompts(self) -> Packed:
        """Gives slots to as many prompts as one prefill holds, even if their answers must wait."""
        sizes, count = self._sizes, len(self._shards)
        tokens = np.full((count, sizes.prefill_rows, sizes.width), PADDING, np.int64)
        segments = np.full_like(tokens, sizes.prompts, np.int32)
        packed = Packed(tokens, segments, *np.full((3, count, sizes.prompts), -1, np.int32))
        ends, taken = [(0, 0)] * count, [0] * count  # Where each shard's next prompt may start.
        while self._queue and (free := [i for i, x in enumerate(self._shards) if x.prompts]):
            index = max(free, key=lambda i: self._shards[i].spare)
            prompt, shard, (row, offset) = self._queue[0], self._shards[index], ends[index]
            size = len(prompt.ids) - 1
            if taken[index] and (offset + size > sizes.width or not self._packs):
                row, offset = row + 1, 0
            if row == sizes.prefill_rows:
                break
            prompt.slot, at = shard.prompts.pop(), (index, row, slice(offset, offset + size))
            tokens[at], segments[at] = prompt.ids[:-1], taken[index]
            for array, value in zip(packed[2:5], (prompt.slot, row, offset), strict=True):
                array[index, taken[index]] = value
            ends[index], taken[index] = (row, offset + size), taken[index] + 1
            shard.waiting += (Seat(draft, i, prompt, index) for i, draft in prompt.drafts)
            self._queue.popleft()
        return packed

    def by_shard(self, seats: list[Seat]) -> list[list[Seat]]:
        own: list[list[Seat]] = [[] for _ in self._shards]
        for seat in seats:
            own[seat.shard].append(seat)
        return own


def next_rows(by_shard: list[list[Seat]], height: int, width: int) -> Rows:
    """Lays out the next tokens that these slots lack, and counts them as cached.

    With a `width` of 1 that is the token to sample from. Otherwise it is those before that one.
    """
    shape = len(by_shard), height
    rows = Rows(
        *(np.full(shape, filler, np.int32) for filler in (_NO_SLOT, -1, 0, 0)),
        *(np.full((*shape, width), filler, np.int32) for filler in (-1, 0)),
    )._replace(saved=np.zeros(shape, np.int32))
    for shard, seats in enumerate(by_shard):
        for row, seat in enumerate(seats):
            at, prompt = (shard, row), seat.prompt
            rows.slots[at], rows.prompts[at] = seat.slot, prompt.slot
            rows.starts[at], rows.numbers[at] = len(prompt.ids) - 1, seat.number
            rows.saved[at] = prompt.saved
            count = 1 if width == 1 else min(len(seat.draft.tokens) - seat.cached, width)
            for offset, place in enumerate(range(seat.cached, seat.cached + count)):
                rows.places[*at, offset], rows.tokens[*at, offset] = place, seat.token_at(place)
            seat.cached += count
    return rows
