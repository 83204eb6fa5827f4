"""An answer that is being written."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from maxengine._forest import PADDING

NOT_FINITE = "The model's logits are not finite. Restore a checkpoint."


@dataclasses.dataclass(eq=False)
class Draft:
    """The tokens of an answer so far.

    Attributes:
      limit: How many it may have, within `max_tokens` and the model's positions.
      logprobs, is_sampled: For each token. A reply's tokens are not sampled, and have 0.
      turn_start: How many tokens come before its latest turn.
      finished: Whether that turn has reached a stop.
    """

    limit: int
    tokens: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)
    is_sampled: list[bool] = dataclasses.field(default_factory=list)
    turn_start: int = 0
    finished: bool = False

    @property
    def room(self) -> int:
        return self.limit - len(self.tokens)

    def add_sampled(self, tokens: Sequence[int], logprobs: Sequence[float]) -> None:
        self.tokens += tokens
        self.logprobs += logprobs
        self.is_sampled += [True] * len(tokens)

    def add_reply(self, tokens: Sequence[int]) -> None:
        """Adds the tokens between two turns, and starts the second."""
        self.tokens += tokens
        self.logprobs += [0.0] * len(tokens)
        self.is_sampled += [False] * len(tokens)
        self.turn_start, self.finished = len(self.tokens), False

    @property
    def is_finite(self) -> bool:
        return all(map(math.isfinite, self.logprobs))


def stacked(drafts: Iterable[tuple[int, Draft]], shape: tuple[int, int]) -> Sequence[np.ndarray]:
    """Returns tokens, logprobs, is_sampled and finished, with each draft at its index."""
    arrays = np.full(shape, PADDING, np.int32), np.zeros(shape, np.float32), np.zeros(shape, bool)
    finished = np.zeros(shape[0], bool)
    for index, draft in drafts:
        columns: Any = draft.tokens, draft.logprobs, draft.is_sampled
        for array, own in zip(arrays, columns, strict=True):
            array[index, : len(own)] = own
        finished[index] = draft.finished
    return *arrays, finished
