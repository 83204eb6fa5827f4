"""Turns a stream of tokenized examples into batches of one shape."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from maxengine._numerics.checks import whole_number
from maxengine.post_training._tokens import Fields, PyTree

Example: TypeAlias = dict[str, PyTree]  # Arrays, or for a pair, such dicts.

_BATCHES_IN_VIEW = 8  # With this many batches' worth of tokens to choose from, rows fill well.


def pad(examples: Iterable[Fields], *, length: int, rows: int) -> Iterator[Example]:
    """Puts each example in a row of its own, in order.

    >>> example = {"tokens": [5, 6], "loss_mask": [0, 1], "advantages": 0.5}
    >>> [batch] = pad([example], length=3, rows=2)
    >>> batch["tokens"].tolist(), batch["advantages"].tolist()
    ([[5, 6, 0], [0, 0, 0]], [0.5, 0.0])

    Args:
      examples: Dicts with `tokens` and `loss_mask`. Any other field has one entry per token, or is
        a number, which becomes one per row. A dict of such dicts, as a DPO pair is, also works.
      length: The tokens in a row. A longer example raises `ValueError`.
      rows: The rows in a batch. The last is filled up with empty ones.

    Returns:
      Batches with those fields, `segment_ids` (0 for padding) and `positions`.
    """
    stream = _checked(examples, length, rows)
    groups = iter(lambda: list(itertools.islice(stream, rows)), [])
    return (assemble([[x] for x in group], length, rows, packed=False) for group in groups)


def pack(examples: Iterable[Fields], *, length: int, rows: int) -> Iterator[Example]:
    """Puts as many whole examples in each row as fit. It reads eight batches' worth ahead.

    >>> examples = [{"tokens": t, "loss_mask": [True] * len(t)} for t in ([5, 6], [7, 8, 9])]
    >>> [batch] = pack(examples, length=6, rows=1)
    >>> batch["segment_ids"].tolist(), batch["positions"].tolist()
    ([[1, 1, 2, 2, 2, 0]], [[0, 1, 0, 1, 2, 0]])

    Args:
      examples: As for `pad`, but no pairs. A number is repeated for each of its example's tokens.
      length, rows: As for `pad`.

    Returns:
      Batches in which `segment_ids` numbers a row's documents from 1, and `positions` counts the
      tokens of each from 0.
    """
    return _packed(_checked(examples, length, rows), length, rows)


def _packed(stream: Iterator[Example], length: int, rows: int) -> Iterator[Example]:
    waiting: list[Example] = []
    while True:
        tokens = sum(len(example["tokens"]) for example in waiting)
        while tokens < _BATCHES_IN_VIEW * rows * length and (example := next(stream, None)):
            if "tokens" not in example:
                raise ValueError(f"Pairs of {list(example)} cannot be packed. Use pad.")
            waiting.append(example)
            tokens += len(example["tokens"])
        if not waiting:
            return
        filled: list[list[Example]] = [[] for _ in range(rows)]
        room, left = np.full(rows, length), []
        # Long ones first fills best. The oldest come before them, so that none waits for ever.
        later = sorted(range(rows, len(waiting)), key=lambda i: -len(waiting[i]["tokens"]))
        for index in [*range(len(waiting))[:rows], *later]:
            example = waiting[index]
            spare = np.where(room >= len(example["tokens"]), room, length + 1)
            if spare[row := spare.argmin()] <= length:
                filled[row].append(example)
                room[row] -= len(example["tokens"])
            else:
                left.append(index)
        waiting = [waiting[index] for index in sorted(left)]
        yield assemble(filled, length, rows, packed=True)


def _checked(examples: Iterable[Fields], length: int, rows: int) -> Iterator[Example]:
    whole_number("length", length)
    whole_number("rows", rows)
    kinds: dict[str, object] = {}

    def convert(place: str, example: Fields, part: str = "") -> Example:
        is_mapping = isinstance(example, Mapping) and len(example) > 0
        if is_mapping and not part and all(isinstance(x, Mapping) for x in example.values()):
            return {key: convert(f'{place}["{key}"]', x, key) for key, x in example.items()}
        if not (is_mapping and "tokens" in example and "loss_mask" in example):
            raise ValueError(f'{place} is not a dict with "tokens" and "loss_mask". Give it both.')
        arrays = {key: np.asarray(x) for key, x in example.items()}
        tokens = arrays["tokens"]
        if tokens.ndim != 1 or not len(tokens) or tokens.dtype.kind not in "iu":
            raise ValueError(
                f'{place} has "tokens" of {tokens.dtype}{tokens.shape}. Pass some ids.'
            )
        if len(tokens) > length:
            raise ValueError(
                f"{place} has {len(tokens)} tokens, and a row holds length={length}. "
                "Raise length, or cut or drop such examples first."
            )
        for key, x in arrays.items():
            fits = x.shape[:1] == tokens.shape or (not x.ndim and key != "loss_mask")
            if key in ("segment_ids", "positions") or x.dtype.kind not in "biuf" or not fits:
                raise ValueError(
                    f'{place} has "{key}" of {x.dtype}{x.shape}, for {len(tokens)} tokens. '
                    "Give each field one number or one per token, and no segment_ids or positions."
                )
        kind = {key: x.ndim for key, x in arrays.items()}
        if kinds.setdefault(part, kind) != kind:
            raise ValueError(
                f"{place} has fields with the ranks {kind}, and the first example "
                f"{kinds[part]}. Give all the same fields."
            )
        return arrays

    return (convert(f"Example {index}", example) for index, example in enumerate(examples))


def assemble(filled: Sequence[list[Example]], length: int, rows: int, packed: bool) -> Example:
    """Writes each row's examples into the arrays of one batch."""
    examples = [example for row in filled for example in row]
    if "tokens" not in examples[0]:
        parts = {key: [[x[key] for x in row] for row in filled] for key in examples[0]}
        return {key: assemble(part, length, rows, packed) for key, part in parts.items()}
    batch = {name: np.zeros((rows, length), np.int32) for name in ("segment_ids", "positions")}
    for key, first in examples[0].items():
        shape = (rows, length, *first.shape[1:]) if packed or first.ndim else (rows,)
        batch[key] = np.zeros(shape, np.result_type(*{example[key].dtype for example in examples}))
    for index, row in enumerate(filled):
        end = 0
        for segment, example in enumerate(row, 1):
            start, end = end, end + len(example["tokens"])
            numbering: Example = {"segment_ids": segment, "positions": np.arange(end - start)}
            for key, x in (example | numbering).items():
                batch[key][(index, slice(start, end))[: batch[key].ndim]] = x
    return batch
