"""Stands for each image by a tag in its message's text, so that all other code sees only text."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from maxengine.pretrained.data import columns
from maxengine.pretrained.data.columns import USE_CONVERT, plain
from maxengine.pretrained.data.forms import LOOKS_LIKE_MESSAGES, Conversation
from maxengine.pretrained.data.messages import Message, from_json

_START, _END = "\ufdd3", "\ufdd4"  # Noncharacters, as `Encoder` uses.
_TAG = re.compile(f"{_START}([0-9]+){_END}")
_FROM_THE_COLUMN, _IN_TEXT = f"{_START}0{_END}", "<image>"
_IN_A_PART = "image", "image_url", "url", "path"


def with_tags(record: Any, number_of: Callable[[Any], int]) -> tuple[Any, list[str]]:
    """Returns a record with tags for the images in its messages, and the tags of its column.

    Args:
      number_of: Returns the number, above 0, by which an image is known from then on.
    """

    def tag(image: Any) -> str:
        return f"{_START}{number_of(image)}{_END}"

    def tagged(x: Any) -> Any:
        if isinstance(x, str) and _START in x:
            raise ValueError(f"It has the noncharacter {_START!r}, which is no text. Remove it.")
        if isinstance(x, list):
            return list(map(tagged, x))
        if not isinstance(x, Mapping):
            return x
        given = [x[key] for key in _IN_A_PART if x.get(key) is not None]
        if x.get("type") in _IN_A_PART[:2] or ("type" not in x and x.get("image") is not None):
            return {"type": "text", "text": tag(given[0]) if given else _FROM_THE_COLUMN}
        return {k: tagged(y) if k in ("content", "value", "messages") else y for k, y in x.items()}

    if not isinstance(record, Mapping):
        return tagged(record), []
    fields, column = {}, list[str]()
    for name, x in record.items():
        if (known := str(name).strip().lower()) in ("image", "images"):
            column += map(tag, _images_in(x))
        elif known in columns.CHAT - columns.OPTIONS:
            is_json = isinstance(x, str) and LOOKS_LIKE_MESSAGES.match(x)
            fields[name] = tagged(from_json(f'"{name}"', x) if is_json else plain(x))
        else:
            fields[name] = x
    return fields, column


def _images_in(cell: Any) -> list[Any]:
    if isinstance(cell, str) and cell.lstrip().startswith('["'):  # As a table holds a list.
        cell = from_json('"images"', cell)
    if getattr(cell, "ndim", 0) > 1:  # Pixels, which are refused by their type.
        return [cell]
    cell = plain(cell)
    if cell is None or (isinstance(cell, str) and cell.strip() in ("", "[]")):
        return []
    return list(cell) if isinstance(cell, list | tuple) else [cell]


def with_the_column(conversation: Conversation, column: list[str]) -> Conversation:
    """Puts a column's images where the messages mark them, or else before the first question."""
    messages = [dict(message) for message in conversation.messages]
    marker = _FROM_THE_COLUMN
    if column and not any(marker in x["content"] for x in messages):
        marker = _IN_TEXT
    asked = [x for x in messages if x["role"] in ("user", "tool")]
    marks, tags = sum(x["content"].count(marker) for x in asked), iter(column)
    if marks != len(column) and (marks or not asked):
        raise ValueError(
            f'Its messages have places for {marks} images, and its "images" has {len(column)}. '
            f"Give it as many, or {USE_CONVERT}."
        )
    for message in asked:
        message["content"] = re.sub(marker, lambda _: next(tags), message["content"])
    if column and not marks:
        asked[0]["content"] = "".join(column) + asked[0]["content"]
    for role in (x["role"] for x in messages if x not in asked and _START in x["content"]):
        raise ValueError(
            f'A message of the role "{role}" has an image. Move it to a user\'s, or {USE_CONVERT}.'
        )
    return conversation._replace(messages=messages)


def numbers_in(messages: list[Message]) -> list[int]:
    return [int(number) for x in messages for number in _TAG.findall(x["content"])]


def as_parts(message: Message) -> Message:
    """Returns a message as a chat template takes one with images."""
    pieces = enumerate(_TAG.split(message["content"]))
    parts = [{"type": "image"} if i % 2 else {"type": "text", "text": x} for i, x in pieces if x]
    return message | {"content": parts} if _START in message["content"] else message


def as_shown(messages: list[Message]) -> list[Message]:
    """Returns messages for rewards and logs, with "<image>" for each image."""
    return [x | {"content": _TAG.sub(_IN_TEXT, x["content"])} for x in messages]
