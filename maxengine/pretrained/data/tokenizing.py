"""Turns a source of conversations into tokens and masks."""

import collections
import dataclasses
import functools
import hashlib
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias, TypeVar

import jax
import numpy as np

from maxengine.pretrained.data import tags
from maxengine.pretrained.data.encoder import Encoder
from maxengine.pretrained.data.forms import Example, example_in
from maxengine.pretrained.data.packing import shared_length, widths_of
from maxengine.pretrained.data.pictures import Pictures, end_of_pictures
from maxengine.pretrained.data.records import Place, Records, Source, naming, read_records
from maxengine.pretrained.data.template import Template, Text
from maxengine.pretrained.data.trees import Row, merged, whole_rows

Convert: TypeAlias = Callable[[Any], Any] | None
Item = TypeVar("Item")
Result = TypeVar("Result")

_CHARACTERS_AT_ONCE = 2**18  # The tokenizer takes these on several threads.
LONGEST_TOKEN = 256  # In characters.
MIXED_KINDS = "Pairs and other examples are mixed. Keep one kind, with convert=."


@dataclasses.dataclass
class Tokenized:
    """Examples, each as its rows. Those of a pair are its chosen and its rejected one.

    Attributes:
      kind: "examples", "pairs", or for raw text "pieces".
      fingerprint: Of the examples themselves, since a template may write today's date.
      counts: How many examples were "dropped", "cut" and "left out".
      unused: The columns that were not read.
      has_branches: Whether any row is a tree with a fork.
      lacks_base_stops: Whether answers were ended before the model's stop tokens were known.
      origins: For each conversation or pair, its index among the records, and a checksum.
      given: The source and `convert`. Few programs need the records, so they are read again.
    """

    tokenizer: Any
    template: Template
    kind: str
    examples: list[list[Row]] = dataclasses.field(default_factory=list)
    fingerprint: str = ""
    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    unused: set[str] = dataclasses.field(default_factory=set)
    has_branches: bool = False
    lacks_base_stops: bool = False
    origins: list[tuple[int, int]] = dataclasses.field(default_factory=list)
    given: tuple[Source, Convert] | None = None
    pictures: Pictures = dataclasses.field(default=None)  # type: ignore[assignment]

    def __post_init__(self) -> None:
        if self.pictures is None:
            self.pictures = Pictures(self.template)

    @functools.cached_property
    def widths(self) -> tuple[int, int]:
        return widths_of(self.examples)

    def unchanged_tokenizer(self) -> Any:
        if self.tokenizer.chat_template != self.template.source:
            raise ValueError(
                "The tokenizer's chat template has changed since these batches were made, so the "
                "model would be tuned with one and exported with the other. Make them again."
            )
        return self.tokenizer

    def records(self) -> Records:
        """Yields the examples as they were given, after any `convert`."""
        if self.given is None:
            raise ValueError("Raw text has no prompts. Pass batches of chat_batches, or examples.")
        wanted, (source, convert) = dict(self.origins), self.given
        records = converted(read_records(source), convert, collections.Counter())
        for index, (place, record) in enumerate(records):
            example = index in wanted and self.pictures.example(place, record, example_in)
            if example and wanted[index] == zlib.crc32(_described(example)):
                del wanted[index]
                yield place, record
        if wanted:
            raise ValueError(
                "These batches' examples cannot be read again: their source has changed, or was an "
                "iterator that is used up. Make the batches again, from a list or a file."
            )


def _described(example: Example) -> bytes:
    return repr(example.conversations).encode()


def converted(records: Records, convert: Convert, counts: collections.Counter[str]) -> Records:
    """Applies the user's `convert`, and counts the records that it leaves out."""
    if not (convert is None or callable(convert)):
        raise TypeError(f"convert={convert!r} cannot be called. Pass a function of one record.")
    for place, record in records:
        if convert is not None:
            try:
                record = convert(record)
            except Exception as error:
                error.add_note(f"convert raised this on: {place}")
                raise
            if record is None:
                counts["left out"] += 1
                continue
            if isinstance(place, Place) and place.again is not None:
                place = Place(place)  # Another call of `convert` could give other pictures.
        yield place, record


def with_progress(records: Records, source: Source) -> Records:
    from tqdm import tqdm

    total = len(source) if isinstance(source, Sized) and not isinstance(source, str) else None
    is_hidden = jax.process_index() != 0
    return iter(tqdm(records, "Tokenizing", total, unit=" examples", delay=2, disable=is_hidden))


def in_background(
    items: Iterable[Item], size: Callable[[Item], int], encode: Callable[[list[Item]], list[Result]]
) -> Iterator[tuple[Item, Result]]:
    """Yields each item with its result, in order.

    The tokenizer lets go of the GIL. With two chunks under way, it works on one while Python
    finishes the other or reads the next.
    """

    def chunks() -> Iterator[list[Item]]:
        chunk, characters = list[Item](), 0
        for item in items:
            chunk.append(item)
            if (characters := characters + size(item)) >= _CHARACTERS_AT_ONCE:
                yield chunk
                chunk, characters = [], 0
        yield chunk

    with ThreadPoolExecutor(2) as pool:
        started = (pool.submit(lambda x: zip(x, encode(x), strict=True), x) for x in chunks())
        under_way = collections.deque(itertools.islice(started, 2))
        while under_way:
            under_way.extend(itertools.islice(started, 1))
            yield from under_way.popleft().result()


def tokenize_chats(
    records: Records,
    template: Template,
    length: int,
    overlong: str,
    convert: Convert,
    branches: bool,
) -> Tokenized:
    tokenizer, longest = template.tokenizer, length * LONGEST_TOKEN
    data, sizes = Tokenized(tokenizer, template, "examples"), set[int]()
    digest, checksums = hashlib.sha256(repr(template.source).encode()), list[int]()

    pictures = data.pictures

    def write(place: str, record: Any) -> tuple[str, list[Text], list[int]]:
        with naming(place):
            example = pictures.example(place, record, example_in)
            template.refuse_rendered(example)
            sizes.add(len(example.conversations))
            if len(sizes) > 1:
                raise ValueError(MIXED_KINDS)
            is_pair = sizes == {2}
            texts = template.rows(
                example, longest, is_scored=is_pair, shares=branches and not is_pair
            )
            if is_pair and len(texts) != 2:
                raise ValueError(
                    "The template rewrites the earlier turns of an answer. Give each one turn."
                )
        data.unused |= example.unused
        digest.update(described := _described(example))
        checksums.append(zlib.crc32(described))
        # More than this cannot fit in a row, and the tokenizer would need gigabytes for it.
        texts = [x._replace(text=x.text[:longest]) if x.text[longest:] else x for x in texts]
        return place, texts, tags.numbers_in(example.conversations[0].messages) if pictures else []

    def encode(chunk: list[tuple[str, list[Text], list[int]]]) -> list[list[Row]]:
        encoded = iter(to_rows(template.encoder, [text for _, own, _ in chunk for text in own]))
        return [list(itertools.islice(encoded, len(own))) for _, own, _ in chunk]

    written = itertools.starmap(write, converted(records, convert, data.counts))
    end = tokenizer.convert_tokens_to_ids(template.frames.end)

    def whole_of(texts: list[Text], numbers: list[int], pieces: list[Row]) -> Iterator[Row]:
        """All of a conversation's whole rows at once would take quadratic memory."""
        rows = whole_rows(pieces, [x.shared for x in texts], end)
        return (pictures.expanded(numbers, row) for row in rows)

    def rows_from(
        place: str, texts: list[Text], numbers: list[int], pieces: list[Row]
    ) -> list[Row]:
        whole, is_pair = functools.partial(whole_of, texts, numbers, pieces), sizes == {2}
        is_long = any(len(row.tokens) > length for row in whole())
        kept = _fitted(place, whole, length, overlong, is_pair) if is_long else whole()
        rows = merged(kept, length) if branches and not is_pair and pieces[1:] else list(kept)
        if is_long:
            data.counts["cut" if rows else "dropped"] += 1
        if numbers and is_pair and rows and end_of_pictures(rows[0].tokens) > shared_length(*rows):
            raise ValueError(f"{place}: Its answers differ before an image. Put it in the prompt.")
        return rows

    encoded = in_background(written, lambda x: sum(len(y.text) for y in x[1]), encode)
    for index, ((place, texts, numbers), pieces) in enumerate(encoded):
        is_ready = len(pieces) == 1 and not numbers and len(pieces[0].tokens) <= length
        rows = pieces if is_ready else rows_from(place, texts, numbers, pieces)
        if rows:
            data.examples.append(rows)
            data.origins.append((index, checksums[index]))
    data.has_branches = any(row.forks for rows in data.examples for row in rows)
    digest.update(np.array([len(row.tokens) for x in data.examples for row in x]).tobytes())
    digest.update(pictures.settings.encode() if pictures else b"")
    data.lacks_base_stops = sizes != {2} and template.base_stops is None
    data.kind, data.fingerprint = "pairs" if sizes == {2} else "examples", digest.hexdigest()
    return data


def prompt_rows(
    pictures: Pictures, encoder: Encoder, examples: list[Example], texts: list[Text]
) -> list[np.ndarray]:
    """Returns the tokens of prompts, with those of their pictures."""
    numbers = (tags.numbers_in(x.conversations[0].messages) if pictures else [] for x in examples)
    return [row.tokens for row in map(pictures.expanded, numbers, to_rows(encoder, texts))]


def to_rows(encoder: Encoder, texts: list[Text]) -> list[Row]:
    encoded = encoder.encode([x.text for x in texts], [x.has_aliases for x in texts])
    return [_row(encoder, text, *each) for text, each in zip(texts, encoded, strict=True)]


def _row(encoder: Encoder, text: Text, encoding: Any, ids: np.ndarray) -> Row:
    """The text is tokenized at once, since its parts alone would give other tokens."""
    if len(text.spans) > 4:  # char_to_token searches from the start each time.
        ends = np.array(encoding.offsets)[:, 1]
        bounds = np.searchsorted(ends, text.spans, side="right").tolist()
    else:
        bounds = [[_token_at(encoding, x, text.text) for x in span] for span in text.spans]
    mask = np.zeros(len(ids), bool)
    for first, last in bounds:
        mask[first:last] = True
    for (start, _), (first, _) in reversed(list(zip(text.spans, bounds, strict=True))):
        shared = text.text[encoding.token_to_chars(first)[0] : start] if first < len(ids) else ""
        # At inference the prompt ends here, so no token can span both it and the answer.
        if shared and shared.isascii():
            given, learned = encoder.split_token(int(ids[first]), len(shared))
            flags = [False] * len(given) + [True] * len(learned)
            ids = np.concatenate([ids[:first], given + learned, ids[first + 1 :]], dtype=np.int32)
            mask = np.concatenate([mask[:first], flags, mask[first + 1 :]])
    return Row(ids, mask)


def _token_at(encoding: Any, character: int, text: str) -> int:
    for index in range(character, len(text)):  # A space may belong to no token.
        if (token := encoding.char_to_token(index)) is not None:
            return token
    return len(encoding)


def _fitted(
    place: str, rows: Callable[[], Iterator[Row]], length: int, overlong: str, is_pair: bool
) -> Iterable[Row]:
    """Returns what is kept of an example that is too long."""
    if overlong == "raise":
        raise ValueError(
            f"{place}: It has {max(len(row.tokens) for row in rows()):,} tokens or more, and a row "
            f"holds length={length}. Raise that, or pass overlong='drop' or 'cut'."
        )
    cut = (_cut(row, length) for row in rows())
    kept: Iterable[Row] = (row for row in cut if row.mask.any() and overlong == "cut")
    if is_pair:
        kept = pair = list(kept)
        if len(pair) < 2 or np.array_equal(pair[0].tokens, pair[1].tokens):
            return []  # No preference is left.
    return kept


def _cut(row: Row, length: int) -> Row:
    """A row with pictures ends with a token that is learned, and so never inside a picture."""
    if end_of_pictures(row.tokens) > length:
        length = int(np.flatnonzero(row.mask[:length]).max(initial=-1)) + 1
    return Row(row.tokens[:length].copy(), row.mask[:length].copy())
