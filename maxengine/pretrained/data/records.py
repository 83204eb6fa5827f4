"""Reads the records of a file or a sequence, each with the words by which an error names it."""

import contextlib
import csv
import functools
import io
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO, TypeAlias

from maxengine._numerics.checks import DEEPEST, check_depth
from maxengine.pretrained.data.columns import NeedsProcessor, is_known

Source: TypeAlias = str | os.PathLike[str] | Iterable[Any]
Records: TypeAlias = Iterator[tuple[str, Any]]

LONGEST = 16 * 2**20  # Characters in one example: some four million tokens.
TOO_LONG = f"It has over {LONGEST:,} characters. Split or remove it."
FORMATS = ".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet"
_COMPRESSED = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_SEPARATORS = ",", "\t", ";", "|"
_TITLE_LINES = 20  # A table's header must be among this many first lines.


class Place(str):
    """The words by which an error names a record, and what its pictures are found by.

    Attributes:
      folder: That of its file, in which relative paths start.
      again: Returns the record anew, if that saves holding its pictures.
    """

    folder = Path()
    again: Callable[[], Any] | None = None


class Located(NamedTuple):
    """A record that has been read before. In a source, it keeps its place.

    Attributes:
      held: The record, or None if its place reads it anew.
    """

    place: str
    held: Any

    @property
    def record(self) -> Any:
        return self.place.again() if self.held is None else self.held  # type: ignore[attr-defined]


@contextlib.contextmanager
def naming(place: str) -> Iterator[None]:
    """Says in any error which example it is about."""
    try:
        yield
    except NeedsProcessor as error:
        raise NeedsProcessor(f"{place}: {error.args[0]}") from None
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None


def read_records(source: Source, first: int = 0) -> Records:
    """Reads a file, a list of files, a DataFrame, or records, which are numbered from `first`."""
    if isinstance(source, Mapping):
        raise TypeError(
            f"The data is a {type(source).__name__} of {list(source)[:5]}. Pass one of its splits, "
            "a list of examples, or a file."
        )
    if isinstance(source, str | os.PathLike):
        yield from _from_file(Path(source).expanduser())
        return
    are_names = isinstance(source, list | tuple) and _are_names_of_files(source)
    records = source.to_dict("records") if hasattr(source, "iterrows") else source  # type: ignore[union-attr]
    for index, record in enumerate(records, first):
        if are_names or (isinstance(record, os.PathLike) and format_of(record) in FORMATS):
            yield from _from_file(Path(record).expanduser())
        elif isinstance(record, Located):
            yield record.place, record.record
        else:
            place = Place(f"Example {index}")
            if hasattr(source, "flatten_indices"):  # A `datasets.Dataset`, which cannot change.
                place.again = functools.partial(source.__getitem__, index - first)  # type: ignore[index]
            yield place, _not_too_deep(place, record)


def _are_names_of_files(entries: Sequence[Any]) -> bool:
    """A list of strings may also be prompts or documents, one of which may end in ".json"."""
    are_names = all(isinstance(x, str | os.PathLike) and format_of(x) in FORMATS for x in entries)
    return are_names and any(os.path.isfile(x) or " " not in os.fspath(x) for x in entries)


def format_of(path: str | os.PathLike[str]) -> str:
    """Returns the suffix of a file's name, or the one before it if the file is compressed."""
    stem, suffix = os.path.splitext(os.fspath(path))
    return (os.path.splitext(stem)[1] if suffix in _COMPRESSED else suffix).lower()


def _from_file(path: Path) -> Records:
    folder = path.parent.absolute()
    for words, record in _in_its_format(path):
        (place := Place(words)).folder = folder
        yield place, record


def _in_its_format(path: Path) -> Records:
    """Any unknown suffix means JSON."""
    if format_of(path) == ".parquet":
        yield from _from_parquet(path)
        return
    with open_text(path) as file:
        yield from (_from_table if format_of(path) in (".csv", ".tsv") else _from_json)(path, file)


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    with open(path, "rb") as file:
        try:
            if codec := _COMPRESSED.get(path.suffix):
                import pyarrow

                file = io.BufferedReader(pyarrow.input_stream(file, codec))
            yield io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]))
        except UnicodeError:
            raise ValueError(
                f"{path} is not UTF-8 text. Save it as UTF-8. If it is compressed, its name must "
                f"end in one of {list(_COMPRESSED)}."
            ) from None
        except OSError as error:
            raise _unreadable(path, error) from None


def _unreadable(path: Path, error: Exception) -> ValueError:
    return ValueError(f"{path} cannot be read ({error}). Download or save it again.")


def _from_parquet(path: Path) -> Records:
    import pyarrow
    import pyarrow.parquet

    try:
        # Rows may hold pictures, so neither many of them nor a whole column are read at once.
        file = pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
        decode = _decoder_for(pyarrow.struct(file.schema_arrow))
        records = (x for part in file.iter_batches(64) for x in part.to_pylist())
        for number, record in enumerate(records, 1):
            yield f"{path}, row {number}", decode(record) if decode else record
    except pyarrow.ArrowInvalid as error:
        raise _unreadable(path, error) from None


def _decoder_for(kind: Any) -> Callable[[Any], Any] | None:
    """Returns what parses the JSON in a value of this Arrow type, if it can hold any.

    `datasets` stores as JSON whatever differs between rows in its fields, as tools do.
    """
    import pyarrow

    if isinstance(kind, pyarrow.JsonType):
        return lambda x: x and json.loads(x)
    if isinstance(kind, pyarrow.ListType | pyarrow.LargeListType):
        decode = _decoder_for(kind.value_type)
        return decode and (lambda x: x and list(map(decode, x)))
    fields = kind if isinstance(kind, pyarrow.StructType) else ()
    decoders = {field.name: found for field in fields if (found := _decoder_for(field.type))}
    if not decoders:
        return None
    return lambda x: x and x | {name: decode(x[name]) for name, decode in decoders.items()}


def _from_json(path: Path, file: TextIO) -> Records:
    # Files that were joined have a byte-order mark in each part.
    lines = (x.removeprefix("\ufeff").strip() for x in iter(lambda: file.readline(LONGEST + 2), ""))
    numbered = ((number, line) for number, line in enumerate(lines, 1) if line)
    start = list(itertools.islice(numbered, 2))
    # In JSON Lines, each line may be an array too: that of one conversation's messages.
    is_one_of_many = len(start) == 2 and start[0][1].endswith("]") and start[1][1][0] in "[{"
    if start and start[0][1].startswith("[") and not is_one_of_many:
        with open_text(path) as whole:
            records = _parsed(str(path), whole.read())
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
