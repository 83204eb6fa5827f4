"""Reads the examples of a JSON Lines file, a JSON array or a sequence, each with its place."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO, TypeAlias

from maxengine._numerics.checks import DEEPEST, check_depth

Source: TypeAlias = str | os.PathLike[str] | Iterable[Any]

LONGEST = 16 * 2**20  # Characters in one example: some four million tokens.
_SEPARATOR = re.compile(r"\s*(,?)\s*")


def read_records(source: Source) -> Iterator[tuple[str, Any]]:
    """Yields each example, after the words with which an error names it."""
    if isinstance(source, Mapping):
        raise TypeError(
            f"The data is a {type(source).__name__} of {list(source)[:5]}. Pass one of its splits, "
            "a list of examples, or a file."
        )
    if not isinstance(source, str | os.PathLike):
        for index, record in enumerate(source):
            yield f"Example {index}", _shallow(f"Example {index}", record)
        return
    path = Path(source).expanduser()
    with open(path, "rb") as binary:
        encoding = json.detect_encoding(binary.read(4))
    # Bytes that do not decode are kept, so that the error can name their line.
    errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
    with open(path, encoding=encoding, errors=errors) as file:
        is_array = file.read(4096).lstrip().startswith("[")
        file.seek(0)
        yield from _from_array(path, file.read()) if is_array else _from_lines(path, file)


def _from_lines(path: Path, file: TextIO) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(iter(lambda: file.readline(LONGEST + 2), ""), 1):
        place = f"{path}, line {number}"
        _check_text(place, line)
        line = line.removeprefix("\ufeff").strip()  # Joined files have a mark in each part.
        if not line:
            continue
        try:
            record = json.loads(line)
        except RecursionError:
            raise _too_deep(place) from None
        except ValueError as error:
            cause = getattr(error, "msg", error)
            raise ValueError(f"{place}: {cause}. Put one JSON object on each line.") from None
        yield (
            place,
            _shallow(place, record) if line.count("{") + line.count("[") > DEEPEST else record,
        )


def _from_array(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    decoder, end, line, counted, number = json.JSONDecoder(), text.index("[") + 1, 1, 0, 0
    while True:
        gap = _SEPARATOR.match(text, end)
        assert gap is not None
        start = gap.end()
        line, counted = line + text.count("\n", counted, start), start
        place, number = f"{path}, line {line} (example {number + 1})", number + 1
        if text.startswith("]", start) and not text[start + 1 :].strip():
            return
        try:
            if number > 1 and not gap[1]:
                raise json.JSONDecodeError("Expecting ',' or the end of the array", text, start)
            record, end = decoder.raw_decode(text, start)
        except RecursionError:
            raise _too_deep(place) from None
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{path}, line {error.lineno}: {error.msg}. Save one JSON array of objects, or one "
                "object on each line."
            ) from None
        _check_text(place, text[start:end])
        yield place, _shallow(place, record)


def _check_text(place: str, text: str) -> None:
    if len(text) > LONGEST + 1:
        raise ValueError(f"{place}: it has over {LONGEST:,} characters. Split or remove it.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{place}: this is not UTF-8. Save the file as UTF-8.") from None


def _shallow(place: str, record: Any) -> Any:
    try:
        check_depth(place, record)
    except ValueError:
        raise _too_deep(place) from None
    return record


def _too_deep(place: str) -> ValueError:
    return ValueError(f"{place}: it is nested more than {DEEPEST} deep. Flatten or remove it.")
