"""Lays examples out in a batch: several in each row, or pairs after a prompt that they share."""

import bisect
from typing import Any

import numpy as np

from maxengine._forest import PADDING
from maxengine._state.batch import MustRead
from maxengine.post_training._batching import assemble
from maxengine.pretrained.data.pictures import end_of_pictures
from maxengine.pretrained.data.trees import Row

_IN_VIEW = 1024  # With this many examples to choose from, rows fill well.
_EMPTY = Row(np.zeros(0, np.int32), np.zeros(0, bool))
_PARENTS = MustRead("parents")
_PARENTS.why = (
    "These conversations branch, so without it each answer would attend to text that it is not "
    "given at inference. Pass it to the model as parents=, or pass branches=False to chat_batches."
)


def fill_rows(rows: list[Row], length: int) -> list[list[Row]]:
    """Returns which examples go together in a row of `length` tokens."""
    views = (rows[start : start + _IN_VIEW] for start in range(0, len(rows), _IN_VIEW))
    return [filled for view in views for filled in _best_fit(view, length)]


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


def packed(filled: list[list[Row]], rows: int, length: int, has_branches: bool) -> dict[str, Any]:
    examples = [
        [{"tokens": x.tokens, "loss_mask": x.mask} for x in row] for row in filled or [[_EMPTY]]
    ]
    batch = assemble(examples, length, rows, packed=True)
    if has_branches:
        parents = np.where(batch["positions"] > 0, np.arange(length, dtype=np.int32) - 1, -1)
        for index, row in enumerate(filled):
            start = 0
            for tree in row:
                batch["positions"][index, start : start + len(tree.tokens)] = tree.positions()
                for place, parent in tree.forks:
                    parents[index, start + place] = start + parent
                start += len(tree.tokens)
        batch[_PARENTS] = parents
    return batch


def widths_of(pairs: list[list[Row]]) -> tuple[int, int]:
    """Returns the lengths of prompts and of answers in a batch that holds any of these pairs."""
    prompts = np.array([shared_length(*pair) for pair in pairs])
    totals = np.array([max(map(_end, pair)) for pair in pairs])

    def answers_after(width: int) -> int:
        return int((totals - np.minimum(prompts, width)).max())

    width = int(prompts.max())
    # With long prompts beside long answers, sharing less of each prompt leaves less padding.
    if width + 2 * answers_after(width) > 2 * totals.max():
        least = max(end_of_pictures(pair[0].tokens) for pair in pairs)  # They stay in prompts.
        widths = np.unique(prompts[prompts >= least]).tolist()
        width = min(widths, key=lambda x: x + 2 * answers_after(x))
    return width, answers_after(width)


def _end(row: Row) -> int:
    return len(row.mask) - int(row.mask[::-1].argmax())


def shared_length(chosen: Row, rejected: Row) -> int:
    """Returns how many tokens both start with, before either has one that is learned."""
    size = min(int(chosen.mask.argmax()), int(rejected.mask.argmax()))
    differs = np.append(chosen.tokens[:size] != rejected.tokens[:size], True)
    return int(differs.argmax())


def grouped(pairs: list[list[Row]], rows: int, width: int, length: int) -> dict[str, Any]:
    dtype = np.result_type(np.int32, *{pair[0].tokens.dtype for pair in pairs})
    batch: dict[str, Any] = {"prompt": np.full((rows, max(width, 1)), PADDING, dtype)}
    for name in "chosen", "rejected":
        tokens = np.full((rows, length), PADDING, np.int32)
        batch[name] = {"tokens": tokens, "loss_mask": np.zeros((rows, length), bool)}
    for index, pair in enumerate(pairs):
        shared = min(shared_length(*pair), width)
        batch["prompt"][index, :shared] = pair[0].tokens[:shared]
        for name, row in zip(("chosen", "rejected"), pair, strict=True):
            own, size = slice(shared, _end(row)), _end(row) - shared
            batch[name]["tokens"][index, :size] = row.tokens[own]
            batch[name]["loss_mask"][index, :size] = row.mask[own]
    return batch
