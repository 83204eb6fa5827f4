"""Stands for each image by a tag in its message's text, so that all other code sees only text."""

import ast
import contextlib
import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from maxengine.pretrained.data import columns
from maxengine.pretrained.data.columns import USE_CONVERT, plain
from maxengine.pretrained.data.forms import LOOKS_LIKE_MESSAGES, Conversation
from maxengine.pretrained.data.messages import Message, from_json, is_image_part

_START, _END = "\ufdd3", "\ufdd4"  # Noncharacters, as `Encoder` uses.
_TAG = re.compile(f"{_START}([0-9]+){_END}")
_FROM_THE_COLUMN, _IN_TEXT = f"{_START}0{_END}", "<image>"
_COLUMNS, _WITH_MESSAGES = ("image", "images"), columns.CHAT - columns.OPTIONS
_IN_A_PART = "image", "image_url", "url", "path"
_PART_AS_TEXT = re.compile(r'\[\{.*"type": ?"image(_url)?"', re.DOTALL)
_FILE = re.compile(r"[^\n]{1,300}\.(png|jpe?g|webp)", re.IGNORECASE)


class Tagged(NamedTuple):
    """A record with tags for the images in its messages.

    Attributes:
      column: The tags of the images in its column for those, or None if it has no such column.
      others: The names of other columns that seem to hold an image.
    """

    record: Any
    column: list[str] | None
    others: list[str]


def with_tags(record: Any, number_of: Callable[[Any], int]) -> Tagged:
    """`number_of` returns the number, above 0, by which an image is known from then on."""

    def tag(image: Any) -> str:
        return f"{_START}{number_of(image)}{_END}"

    def tag_of_part(part: Mapping[str, Any]) -> str:
        if given := [part[key] for key in _IN_A_PART if part.get(key) is not None]:
            return tag(given[0])
        if (index := part.get("index")) is None:
            return _FROM_THE_COLUMN
        if index not in range(len(column or ())):
            raise ValueError(f'Its "images" has no entry of the index {index!r}. Mend that.')
        return (column or [])[int(index)]

    def tagged(x: Any) -> Any:
        if isinstance(x, str):
            return tagged_text(x)
        if isinstance(x, list):
            return list(map(tagged, x))
        if not isinstance(x, Mapping):
            return x
        if is_image_part(x):
            return {"type": "text", "text": tag_of_part(x)}
        return {k: tagged(y) if k in ("content", "value", "messages") else y for k, y in x.items()}

    def tagged_text(text: str) -> Any:
        if _START in text:
            raise ValueError(f"It has the noncharacter {_START!r}, which is no text. Remove it.")
        if not _PART_AS_TEXT.match(text):
            return text
        if not LOOKS_LIKE_MESSAGES.match(text):  # Its other texts would be in quotes, too.
            raise ValueError(
                "A message has its image in parts that are written as JSON, as pandas reads some "
                f"Parquet files. Pass the file itself, or {USE_CONVERT}."
            )
        return tagged(from_json("A list of messages", text))  # As a table holds them.

    column: list[str] | None = None
    if not isinstance(record, Mapping):
        return Tagged(tagged(record), None, [])
    known = {name: str(name).strip().lower() for name in record}
    for name in (x for x in record if known[x] in _COLUMNS):
        own = list(map(tag, _images_in(record[name])))
        column = (column or []) + [x for x in own if x not in (column or ())]
    fields = {name: x for name, x in record.items() if known[name] not in _COLUMNS}
    others = [str(k) for k, x in fields.items() if known[k] not in columns.CHAT and _is_image(x)]
    fields |= {k: tagged(plain(x)) for k, x in fields.items() if known[k] in _WITH_MESSAGES}
    return Tagged(fields, column, others)


def columns_with_images(record: Any) -> tuple[Any, dict[Any, Any] | None]:
    """Returns the part of a record that may hold images, and the record with None for that part."""
    if not isinstance(record, Mapping):
        return record, None
    known = {*_COLUMNS, *_WITH_MESSAGES}
    part = {name: x for name, x in record.items() if str(name).strip().lower() in known}
    return part, dict(record) | dict.fromkeys(part)


def _is_image(cell: Any) -> bool:
    cell = cell[0] if isinstance(cell, list) and cell else cell
    if isinstance(cell, str):
        return bool(_FILE.fullmatch(cell))
    return hasattr(cell, "getpixel") or (
        isinstance(cell, dict) and cell.keys() == {"bytes", "path"}
    )


def _images_in(cell: Any) -> list[Any]:
    if isinstance(cell, str) and cell.lstrip().startswith(('["', "['")):  # As a table holds a list.
        with contextlib.suppress(ValueError, SyntaxError):
            cell = json.loads(cell) if cell.lstrip()[1] == '"' else ast.literal_eval(cell)
    if getattr(cell, "ndim", 0) > 1:  # Pixels, which are refused by their type.
        return [cell]
    cell = plain(cell)
    if cell is None or (isinstance(cell, str) and cell.strip() in ("", "[]")):
        return []
    return list(cell) if isinstance(cell, list | tuple) else [cell]


def with_the_column(conversation: Conversation, tagged: Tagged) -> Conversation:
    """Puts a column's images where the messages mark them, or else before the first question."""
    messages, column = [dict(x) for x in conversation.messages], tagged.column or []
    asked = [x for x in messages if x["role"] in ("user", "tool")]
    for role in (x["role"] for x in messages if x not in asked and _START in x["content"]):
        raise ValueError(
            f'A message of the role "{role}" has an image. Move it to a user\'s, or {USE_CONVERT}.'
        )
    text, marker = "".join(x["content"] for x in asked), _FROM_THE_COLUMN
    if tagged.others and not (column or _START in text):
        raise ValueError(
            f'Its column "{tagged.others[0]}" has an image, which would not reach the model. Name '
            f'it "image" or remove it, or {USE_CONVERT}.'
        )
    if marker not in text:
        column = [x for x in column if x not in text]  # It may repeat what the messages have.
        marker = (
            _IN_TEXT if tagged.column is not None and (column or _START not in text) else marker
        )
    marks, tags = text.count(marker), iter(column)
    if marks != len(column) and (marks or not asked):
        raise ValueError(
            f'Its messages have places for {marks} images, and its "images" has {len(column)}. '
            f"Give it as many, or {USE_CONVERT}."
        )
    for message in asked:
        message["content"] = re.sub(marker, lambda _: next(tags), message["content"])
    if column and not marks:
        asked[0]["content"] = "".join(column) + asked[0]["content"]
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
