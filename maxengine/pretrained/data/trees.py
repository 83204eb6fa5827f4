"""Merges the rows of a conversation into trees, so that what they share is computed once."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np


class Row(NamedTuple):
    """The tokens of an example, and which are learned.

    Attributes:
      forks: For each token that does not follow the one before it, its place and its parent's.
    """

    tokens: np.ndarray
    mask: np.ndarray
    forks: tuple[tuple[int, int], ...] = ()

    def positions(self) -> np.ndarray:
        """Returns each token's position in its own text."""
        positions, starts = np.arange(len(self.tokens)), [*dict(self.forks), len(self.tokens)]
        for (start, parent), end in zip(self.forks, starts[1:], strict=True):
            positions[start:end] += positions[parent] + 1 - start
        return positions


def whole_rows(rows: Iterable[Row], shared: Iterable[int], end: int) -> Iterator[Row]:
    """Puts before each row the context that it shares with the last. See `Draft.shared`."""
    tokens = np.zeros(0, np.int32)
    for row, count in zip(rows, shared, strict=True):
        if count:  # A row that was cut off for its length may have fewer end tokens.
            context = tokens[: np.append(np.flatnonzero(tokens == end), len(tokens))[:count][-1]]
            row = Row(np.concatenate([context, row.tokens]), np.pad(row.mask, (len(context), 0)))
        tokens = row.tokens
        yield row


def merged(rows: Iterable[Row], length: int) -> list[Row]:
    """Returns trees of at most `length` tokens. Each row forks from the one before it.

    A learned token always comes right after its parent, so logits can be shifted as for any row.
    """
    trees: list[list[Row]] = []
    last, places, size = np.zeros(0, np.int32), np.zeros(0, int), 0
    for row in rows:
        most = min(len(last), int(row.mask.argmax()) - 1)
        shared = int(np.append(last[:most] != row.tokens[:most], True).argmax()) if most > 0 else 0
        if not shared or size + len(row.tokens) - shared > length:
            trees.append([])
            shared = size = 0
        is_fork = shared and places[shared - 1] != size - 1
        forks = ((size, int(places[shared - 1])),) if is_fork else ()
        trees[-1].append(Row(row.tokens[shared:].copy(), row.mask[shared:].copy(), forks))
        added = np.arange(size, size := size + len(row.tokens) - shared)
        last, places = row.tokens, np.concatenate([places[:shared], added])
    return [_joined(*zip(*branches, strict=True)) for branches in trees]


def _joined(tokens: tuple[np.ndarray, ...], masks: tuple[np.ndarray, ...], forks: tuple) -> Row:
    return Row(np.concatenate(tokens), np.concatenate(masks), sum(forks, ()))
