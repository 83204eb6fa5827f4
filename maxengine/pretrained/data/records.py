"""Reads the records of a file or a sequence, each with the words by which an error names it."""

import csv
import itertools
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO, TypeAlias

from maxengine._numerics.checks import DEEPEST, check_depth
from maxengine.pretrained.data.columns import is_known

Source: TypeAlias = str | os.PathLike[str] | Iterable[Any]
Records: TypeAlias = Iterator[tuple[str, Any]]

LONGEST = 16 * 2**20  # Characters in one example: some four million tokens.
TOO_LONG = f"It has over {LONGEST:,} characters. Split or remove it."
_SEPARATORS = ",", "\t", ";", "|"
_TITLE_LINES = 20  # A table's header must be among this many first lines.


def read_records(source: Source) -> Records:
    """Reads a sequence, or a file in the format of its suffix. Any unknown suffix means JSON."""
    if isinstance(source, Mapping):
        raise TypeError(
            f"The data is a {type(source).__name__} of {list(source)[:5]}. Pass one of its splits, "
            "a list of examples, or a file."
        )
    if not isinstance(source, str | os.PathLike):
        if hasattr(source, "iterrows"):  # Iterating over it would give the columns' names.
            raise TypeError('The data is a DataFrame. Pass its to_dict("records").')
        for index, record in enumerate(source):
            yield f"Example {index}", _not_too_deep(f"Example {index}", record)
        return
    path = Path(source).expanduser()
    if path.suffix.lower() == ".parquet":
        yield from _from_parquet(path)
        return
    read = _from_table if path.suffix.lower() in (".csv", ".tsv") else _from_json
    try:
        with open_text(path) as file:
            yield from read(path, file)
    except UnicodeError:
        raise not_utf8(path) from None


def open_text(path: Path) -> TextIO:
    with open(path, "rb") as file:
        return open(path, encoding=json.detect_encoding(file.read(4)))


def not_utf8(path: Path) -> ValueError:
    return ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.")


def _from_parquet(path: Path) -> Records:
    import pyarrow
    import pyarrow.parquet

    try:
        parts = pyarrow.parquet.ParquetFile(path).iter_batches(1024)
        for number, record in enumerate((x for part in parts for x in part.to_pylist()), 1):
            yield f"{path}, row {number}", record
    except pyarrow.ArrowInvalid as error:
        raise ValueError(f"{path} cannot be read ({error}). Download or save it again.") from None


def _from_json(path: Path, file: TextIO) -> Records:
    # Files that were joined have a byte-order mark in each part.
    lines = (x.removeprefix("\ufeff").strip() for x in iter(lambda: file.readline(LONGEST + 2), ""))
    numbered = ((number, line) for number, line in enumerate(lines, 1) if line)
    start = list(itertools.islice(numbered, 2))
    # In JSON Lines, each line may be an array too: that of one conversation's messages.
    is_one_of_many = len(start) == 2 and start[0][1].endswith("]") and start[1][1][0] in "[{"
    if start and start[0][1].startswith("[") and not is_one_of_many:
        file.seek(0)
        records = _parsed(str(path), file.read())
        first = records[0] if records and isinstance(records[0], dict) else {}
        if {"role", "from"} & first.keys() and not any(map(is_known, first.keys() - {"weight"})):
            records = [records]
        for number, record in enumerate(records, 1):
            place = f"{path}, example {number}"
            yield place, _not_too_deep(place, record)
        return
    for number, line in itertools.chain(start, numbered):
        place = f"{path}, line {number}"
        if len(line) > LONGEST:
            raise ValueError(f"{place}: {TOO_LONG}")
        record, may_be_deep = _parsed(place, line), line.count("{") + line.count("[") > DEEPEST
        yield place, _not_too_deep(place, record) if may_be_deep else record


def _parsed(place: str, text: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise _too_deep(place) from None
    except json.JSONDecodeError as error:
        place += f", line {error.lineno}" if "\n" in text else ""
        raise ValueError(
            f"{place}: This is not JSON ({error.msg}). Put one JSON object on each line, or all in "
            "one array. A table's name must end in .csv, .tsv or .parquet."
        ) from None


def _from_table(path: Path, file: TextIO) -> Records:
    start = list(itertools.islice(file, _TITLE_LINES))
    separator, skipped = _find_header(start)
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST))
    lines = itertools.chain(start[skipped:], file)
    # Only the header can show that a space after a separator is no part of a cell's text.
    is_spaced = f"{separator} " in "".join(start[skipped : skipped + 1])
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=is_spaced, strict=True)
    names, place = list[str](), f"{path}, line {skipped + 1}"
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                if not names:
                    names = _names_in(place, cells)
                elif [cell.strip() for cell in cells] != names:  # Joined files repeat the header.
                    yield place, _row(place, names, cells, separator)
            place = f"{path}, line {skipped + reader.line_num + 1}"
    except csv.Error as error:
        raise ValueError(
            f"{place}: The table cannot be read ({error}). Put a cell that has a quotation mark in "
            "quotation marks, and double those inside it."
        ) from None


def _find_header(lines: list[str]) -> tuple[str, int]:
    """Returns the separator that gives the most known columns, and the lines above their names."""
    candidates = []
    for separator in _SEPARATORS:
        for index, line in enumerate(lines):
            cells = [x for x in next(csv.reader([line[:4096]], delimiter=separator)) if x.strip()]
            known = sum(map(is_known, cells))
            # Only a header with a known name can be told from a title, or from a row of data.
            if known or not any(map(str.strip, lines[:index])):
                candidates.append(((known, -index, len(cells)), separator, index))
            if known or len(cells) > 1:
                break
    return max(candidates, key=lambda x: x[0], default=(0, ",", 0))[1:]


def _names_in(place: str, header: list[str]) -> list[str]:
    names = [cell.strip() for cell in header]
    for name in filter(None, names):
        if names.count(name) > 1:
            raise ValueError(f'{place}: Two columns are named "{name}". Rename one.')
    return names


def _row(place: str, names: list[str], cells: list[str], separator: str) -> dict[str, str]:
    if any(map(str.strip, cells[len(names) :])):
        raise ValueError(
            f"{place}: It has {len(cells)} cells, and the header {names[:8]} has {len(names)}. "
            f"Start with the columns' names, and put quotation marks around a {separator!r}."
        )
    pairs = list(itertools.zip_longest(names, cells[: len(names)], fillvalue=""))
    # pandas writes the rows' numbers with no name.
    if any(cell.strip() and not (name or cell.isdecimal()) for name, cell in pairs):
        raise ValueError(f"{place}: It has text in a column with no name. Name it in the header.")
    return {name: cell for name, cell in pairs if name}


def _not_too_deep(place: str, record: Any) -> Any:
    try:
        check_depth(place, record)
    except ValueError:
        raise _too_deep(place) from None
    return record


def _too_deep(place: str) -> ValueError:
    return ValueError(f"{place}: It is nested more than {DEEPEST} deep. Flatten or remove it.")
