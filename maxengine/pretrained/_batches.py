"""Batches of conversations: shuffled by epoch, packed, resumable, and shared among hosts."""

import bisect
import copy
import dataclasses
import functools
import logging
from collections.abc import Iterator
from typing import Any, Literal, Self

import jax
import numpy as np

from maxengine._numerics.checks import whole_number
from maxengine.post_training._groups import PADDING
from maxengine.pretrained._records import Source
from maxengine.pretrained._tokenizing import Row, Tokenized, tokenize

_IN_VIEW = 1024  # With this many examples to choose from, rows fill well.


def chat_batches(
    source: Source,
    tokenizer: Any,
    *,
    length: int,
    rows: int,
    overlong: Literal["raise", "drop", "cut"] = "raise",
    seed: int = 0,
    shuffle: bool = True,
    shard: tuple[int, int] | None = None,
) -> "ChatBatches":
    """Reads conversations or preference pairs, and returns batches for `fit` or `evaluate`.

    The model's own template writes them, and only the assistant's messages are learned.
    Conversations are packed, and pairs come grouped, with their prompt once.

    Args:
      source: A file of JSON Lines or with a JSON array, or a sequence of dicts such as a
        `datasets.Dataset`. Each has messages, a prompt and a completion, Alpaca's or ShareGPT's
        fields, or a chosen and a rejected answer.
      tokenizer: The model's, from `transformers.AutoTokenizer`.
      length: The most tokens in a row, or in a prompt and one of its answers.
      rows: The rows, or the pairs, in each process's batch. The last is filled with empty ones.
      overlong: What becomes of an example that is longer: "raise", "drop" or "cut".
      seed: Decides the order of each epoch.
      shuffle: Whether each epoch has a new order.
      shard: This process's part of the data, as `engine.data_shard` gives it. By default every
        process has a part of its own.
    """
    length, rows, seed = (
        whole_number("length", length),
        whole_number("rows", rows),
        whole_number("seed", seed, minimum=0),
    )
    if overlong not in ("raise", "drop", "cut"):
        raise ValueError(f"overlong={overlong!r} is unknown. Pass 'raise', 'drop' or 'cut'.")
    shard = shard or (jax.process_index(), jax.process_count())
    if not 0 <= shard[0] < shard[1]:
        raise ValueError(f"shard={shard} is no part of the data. Pass engine.data_shard.")
    data = tokenize(source, tokenizer, length, overlong)
    batches = ChatBatches(data, length, rows, seed, shuffle, shard)
    if jax.process_index() == 0:
        logging.getLogger("maxengine").warning("Read %s.", batches._summary())
    return batches


@dataclasses.dataclass(repr=False, eq=False)
class ChatBatches:
    """One epoch's batches. Called with an epoch, it returns that one's."""

    _data: Tokenized
    _length: int
    _rows: int
    _seed: int
    _shuffle: bool
    _shard: tuple[int, int]
    _epoch: int = 0

    def __call__(self, epoch: int) -> Self:
        return self if epoch == self._epoch else dataclasses.replace(self, _epoch=epoch)

    def split(self, held_out: int) -> tuple[Self, Self]:
        """Returns the batches of all but `held_out` random examples, and those of the rest."""
        examples = self._data.examples
        if whole_number("held_out", held_out) >= len(examples):
            raise ValueError(
                f"held_out={held_out} leaves none of {len(examples)} examples. Lower it."
            )
        order = np.random.default_rng(self._seed).permutation(len(examples))

        def part(indices: np.ndarray, shuffle: bool) -> Any:
            data = copy.copy(self._data)
            data.examples = [examples[index] for index in np.sort(indices)]
            return dataclasses.replace(self, _data=data, _shuffle=shuffle)

        return part(order[held_out:], self._shuffle), part(order[:held_out], False)

    @property
    def examples(self) -> int:
        """How many examples it holds."""
        return len(self._data.examples)

    @property
    def fingerprint(self) -> str:
        """What `fit` compares when it resumes."""
        options = self.examples, self._length, self._rows, self._seed, self._shuffle, self._shard
        return f"{self._data.fingerprint} {options}"

    def __len__(self) -> int:
        return -(-len(self._plan) // (self._rows * self._shard[1]))

    def __iter__(self) -> "_Pass":
        return _Pass(self)

    def _summary(self) -> str:
        rows = [row for example in self._data.examples for row in example]
        tokens, learned = (
            sum(len(x.tokens) for x in rows),
            sum(np.count_nonzero(x.mask) for x in rows),
        )
        kind, overlong = "pairs" if self._data.are_pairs else "examples", self._data.overlong
        return (
            f"{self.examples:,} {kind} with {tokens:,} tokens, of which {learned:,} are learned; "
            f"{overlong['dropped']:,} dropped and {overlong['cut']:,} cut"
        )

    def __repr__(self) -> str:
        return f"ChatBatches({len(self):,} batches of {self._summary()})"

    @functools.cached_property
    def _plan(self) -> list[list[Row]]:
        """What goes in each row of this epoch, for all processes together."""
        rng, plan = np.random.default_rng([self._seed, self._epoch]), list(self._data.examples)
        if self._shuffle:
            rng.shuffle(plan)  # type: ignore[arg-type]
        if self._data.are_pairs:
            return plan
        rows = [row for example in plan for row in example]
        views = (rows[start : start + _IN_VIEW] for start in range(0, len(rows), _IN_VIEW))
        plan = [filled for view in views for filled in _best_fit(view, self._length)]
        if self._shuffle:  # Or the longest would always come first.
            rng.shuffle(plan)  # type: ignore[arg-type]
        return plan

    @functools.cached_property
    def _widths(self) -> tuple[int, int]:
        """The lengths of a batch's prompts and answers. One shape serves all pairs."""
        prompts = np.array([_shared_length(*pair) for pair in self._data.examples])
        totals = np.array([max(map(_end, pair)) for pair in self._data.examples])

        def answers_after(width: int) -> int:
            return int((totals - np.minimum(prompts, width)).max())

        width = int(prompts.max())
        # With long prompts beside long answers, sharing less of each prompt leaves less padding.
        if width + 2 * answers_after(width) > 2 * totals.max():
            width = min(np.unique(prompts).tolist(), key=lambda x: x + 2 * answers_after(x))
        return width, answers_after(width)

    def _batch(self, number: int) -> dict[str, Any]:
        index, parts = self._shard
        size = self._rows * parts
        own = self._plan[number * size : (number + 1) * size][index::parts]
        if self._data.are_pairs:
            return _grouped(own, self._rows, *self._widths)
        return _packed(own, self._rows, self._length)


class _Pass(Iterator[dict[str, Any]]):
    def __init__(self, batches: ChatBatches) -> None:
        self._batches, self._next = batches, 0

    def __next__(self) -> dict[str, Any]:
        if self._next >= len(self._batches):
            raise StopIteration
        batch = self._batches._batch(self._next)
        self._next += 1
        return batch

    def get_state(self) -> int:
        return self._next

    def set_state(self, state: int) -> None:
        self._next = state


def _best_fit(rows: list[Row], length: int) -> list[list[Row]]:
    """Puts each example, the longest first, in the fullest row that has room for it."""
    filled: list[list[Row]] = []
    room: list[tuple[int, int]] = []
    for row in sorted(rows, key=lambda row: -len(row.tokens)):
        place = bisect.bisect_left(room, (len(row.tokens), 0))
        if place == len(room):
            room.append((length, len(filled)))
            filled.append([])
        free, index = room.pop(place)
        filled[index].append(row)
        bisect.insort(room, (free - len(row.tokens), index))
    return filled


def _packed(filled: list[list[Row]], rows: int, length: int) -> dict[str, Any]:
    batch: dict[str, Any] = {
        name: np.zeros((rows, length), np.int32) for name in ("tokens", "segment_ids", "positions")
    }
    batch["loss_mask"] = np.zeros((rows, length), bool)
    for index, examples in enumerate(filled):
        end = 0
        for segment, (tokens, mask) in enumerate(examples, 1):
            place, end = np.s_[index, end : end + len(tokens)], end + len(tokens)
            batch["tokens"][place], batch["loss_mask"][place] = tokens, mask
            batch["segment_ids"][place], batch["positions"][place] = segment, range(len(tokens))
    return batch


def _end(row: Row) -> int:
    return len(row.mask) - int(row.mask[::-1].argmax())


def _shared_length(chosen: Row, rejected: Row) -> int:
    """Returns how many tokens both start with, before either has one that is learned."""
    size = min(int(chosen.mask.argmax()), int(rejected.mask.argmax()))
    differs = np.append(chosen.tokens[:size] != rejected.tokens[:size], True)
    return int(differs.argmax())


def _grouped(pairs: list[list[Row]], rows: int, width: int, length: int) -> dict[str, Any]:
    batch: dict[str, Any] = {"prompt": np.full((rows, max(width, 1)), PADDING, np.int32)}
    for name in "chosen", "rejected":
        tokens = np.full((rows, length), PADDING, np.int32)
        batch[name] = {"tokens": tokens, "loss_mask": np.zeros((rows, length), bool)}
    for index, pair in enumerate(pairs):
        shared = min(_shared_length(*pair), width)
        batch["prompt"][index, :shared] = pair[0].tokens[:shared]
        for name, row in zip(("chosen", "rejected"), pair, strict=True):
            own, size = slice(shared, _end(row)), _end(row) - shared
            batch[name]["tokens"][index, :size] = row.tokens[own]
            batch[name]["loss_mask"][index, :size] = row.mask[own]
    return batch
