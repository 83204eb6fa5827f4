"""The names of columns whose meaning is known, and what is done with the others."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

USE_CONVERT = "pass convert=, a function that returns each example in a known form"

DIALOGUES = "messages", "conversations"
PROMPTS = "prompt", "instruction", "question"
EXTRA_INPUTS = "input", "context"
ANSWERS = "completion", "output", "response", "answer"
SYSTEMS = "system", "system_prompt"
# These usually mean a prompt or an answer, but may as well be one part of a larger task.
GUESSED = "question", "context", "response", "answer"
NOT_TEXT = "image", "images", "audio", "audios", "video", "videos", "functions", "function_call"
OPTIONS = {"tools", "documents", "chat_template_kwargs"}
CHAT = {
    *DIALOGUES,
    *PROMPTS,
    *EXTRA_INPUTS,
    *ANSWERS,
    *SYSTEMS,
    *("chosen", "rejected", "preferred_output", "non_preferred_output", "history"),
    *OPTIONS,
}
_KNOWN = {*CHAT, *NOT_TEXT, "text", "label", "weight"}
_WORDS_IN_A_LABEL = 6  # A "source" with more may be a passage.
_BOOKKEEPING = re.compile(
    r"(.*[_ ])?(id|idx|index|uid|uuid|source|dataset|split|category|subject|topic|type|level|"
    r"difficulty|lang|language|license|url|model|date|timestamp|score|label|weight)|_*index.*|unnamed.*"
)


class NeedsProcessor(ValueError):
    """An example has images, and is read with a tokenizer alone.

    Its argument is the problem. The remedy is apart, since the command has another.
    """

    def __str__(self) -> str:
        return (
            f"{self.args[0]} For images, load a SmolVLM, a Qwen3.5 or a Gemma 4 with images=True, "
            "and pass model.processor in the place of the tokenizer."
        )


def is_known(name: str) -> bool:
    return name.strip().lower() in _KNOWN


def plain(x: Any) -> Any:
    """Undoes what pandas does to a cell: its lists become arrays, and its nulls NaN or NA."""
    if isinstance(x, str):
        return x
    if isinstance(x, np.ndarray | np.generic) and x.dtype != object:
        x = x.tolist()
    elif isinstance(x, np.ndarray | list):
        return list(map(plain, x))
    if isinstance(x, dict):
        return {key: y if type(y) is str else plain(y) for key, y in x.items()}
    is_null = (isinstance(x, float) and math.isnan(x)) or type(x).__name__ in ("NAType", "NaTType")
    return None if is_null else x


def fields_of(record: Any) -> dict[str, Any]:
    """Returns a record's fields that are not null, with known names in lower case."""
    if not isinstance(record, Mapping):
        raise ValueError(f"It is a {type(record).__name__}. Make it a dict, or {USE_CONVERT}.")
    fields = {}
    for given, x in record.items():
        name = given if given in _KNOWN or not is_known(str(given)) else given.strip().lower()
        # An example for rollouts may hold anything in its other columns, even itself.
        x = plain(x) if name in _KNOWN or not isinstance(x, dict | list) else x
        if x is None:  # A table has a null in every cell that is not used.
            continue
        if name in fields:
            raise ValueError(f'It has "{name}" twice, in different letter case. Keep one.')
        if name in NOT_TEXT and x:
            raise (NeedsProcessor if name.startswith("image") else ValueError)(
                f'"{name}" would not reach the model. Use only text and tools, or {USE_CONVERT}.'
            )
        fields[name] = x
    return fields


def refuse_guesses(fields: dict[str, Any], guessed: list[str], allowed: tuple[str, ...]) -> None:
    """Raises if columns are read by a guess while another, such as a story, holds text."""
    for name, x in fields.items() if guessed else ():
        lower = str(name).strip().lower()
        is_a_label = _BOOKKEEPING.fullmatch(lower) and len(str(x).split()) <= _WORDS_IN_A_LABEL
        if not (name in CHAT or lower in allowed or is_a_label) and _holds_text(x):
            raise ValueError(
                f'Its column "{name}" holds text that would not reach the model, and "{guessed[0]}"'
                f" may make no sense without it. Remove that column, or {USE_CONVERT}."
            )


def _holds_text(x: Any) -> bool:
    if isinstance(x, Mapping | list | tuple):  # A question's options may all be numbers.
        return len(x) > 0
    # In a CSV file, a number is a string too.
    return isinstance(x, str) and not re.fullmatch(r"\s*[-+]?\d*[.,]?\d*\s*", x)
