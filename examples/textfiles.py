"""Reads a user's text and JSON Lines files, and says where one is wrong."""

import codecs
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def read_text(path: Path) -> str:
    """Returns a file's text. A byte-order mark and the kind of line ending change nothing."""
    try:
        data = path.read_bytes()
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16") if is_utf16 else data.decode("utf-8").removeprefix("\ufeff")
    except OSError as error:
        raise SystemExit(f"{path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SystemExit(f"{path}, line {line}: this is not UTF-8. Save it as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_jsonl(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each line's place, for use in errors, and its object. Blank lines are passed over."""
    # Not splitlines, which also splits at characters that a JSON string may hold.
    for number, line in enumerate(read_text(path).split("\n"), 1):
        place = f"{path}, line {number}"
        if line := line.removeprefix("\ufeff").strip():  # Joined files have a mark in each part.
            try:
                record = json.loads(line)
            except json.JSONDecodeError as error:
                cause = f"{error.msg} (column {error.colno})"
                raise SystemExit(f"{place}: {cause}. Put one JSON object on each line.") from error
            if not isinstance(record, dict):
                raise SystemExit(f"{place}: this is no object. Put one JSON object on each line.")
            yield place, record
