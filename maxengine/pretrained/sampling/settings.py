"""How to sample and where to stop: the options of `generate`, checked."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeAlias

import numpy as np

from maxengine._numerics.checks import whole_number
from maxengine.pretrained.model.decoder import Decoder

Stop: TypeAlias = int | str | Sequence[int | str] | None

MOST_TOKENS = 2**20


@dataclasses.dataclass(frozen=True)
class Stops:
    """The ids and the strings that end an answer."""

    ids: tuple[int, ...]
    strings: tuple[str, ...]
    decode: Callable[[np.ndarray], str] | None

    @classmethod
    def of(cls, model: Decoder, stop: Stop) -> Self:
        ids, strings = ids_and_strings(stop, model.stop_tokens)
        for id_ in ids:
            if not 0 <= id_ < model.config.vocab_size:
                raise ValueError(
                    f"stop has the id {id_}, and the vocabulary has {model.config.vocab_size}, so "
                    "it would never be sampled. Pass ids of the model's own tokenizer."
                )
        if strings and model.tokenizer is None:
            raise ValueError("A stop string needs a tokenizer. Pass one to load, as tokenizer=.")
        return cls(ids, strings, model.vocabulary.template.encoder.decode if strings else None)

    def has_string(self, tokens: list[int], turn_start: int) -> bool:
        """Returns whether the last of these tokens has completed a stop string in its turn."""
        assert self.decode is not None
        # Each token has at least a byte. One more keeps a tokenizer from dropping a first space.
        longest = 1 + max(len(string.encode()) for string in self.strings)
        text = self.decode(np.array(tokens[max(len(tokens) - longest, turn_start) :]))
        return any(string in text for string in self.strings)


def ids_and_strings(stop: Stop, usual: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """Splits `stop`. Ids replace the `usual` ones, and strings alone come besides those."""
    given: list[Any] = [] if stop is None else np.ravel(np.array(stop, object)).tolist()
    strings = tuple(x for x in given if isinstance(x, str) and x)
    ids = tuple(int(x) for x in given if isinstance(x, numbers.Integral))
    if len(strings) + len(ids) < len(given):
        raise ValueError(f"stop={stop!r} is not understood. Pass a list of token ids or strings.")
    return usual if stop is None or (strings and not ids) else ids, strings


@dataclasses.dataclass(frozen=True)
class Settings:
    """`generate` documents the fields."""

    n: int
    max_tokens: int
    temperature: float
    top_k: int | None
    top_p: float
    stop: Stop

    def __post_init__(self) -> None:
        whole_number("n", self.n)
        if whole_number("max_tokens", self.max_tokens) > MOST_TOKENS:
            raise ValueError(f"max_tokens={self.max_tokens} is over {MOST_TOKENS:,}. Lower it.")
        if not 0 <= self.temperature < math.inf:
            raise ValueError(
                f"temperature={self.temperature} is out of range. Pass a number of 0 or more."
            )
        if self.top_k is not None:
            whole_number("top_k", self.top_k)
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p={self.top_p} is out of range. Pass a number above 0, up to 1.")

    def limit_after(self, prompt: np.ndarray, model: object) -> int:
        """Returns the most tokens that an answer to this prompt may have."""
        positions = model.config.positions if isinstance(model, Decoder) else 2**31
        return min(self.max_tokens, positions - len(prompt))


def check_positions(model: Decoder, length: int, remedy: str) -> None:
    """Raises unless a prompt of this length leaves the model a position to answer at."""
    if length >= model.config.positions:
        raise ValueError(
            f"It has {length:,} tokens, and the model has {model.config.positions:,} positions for "
            f"a prompt and its answer. {remedy}"
        )
