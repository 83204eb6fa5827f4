"""Turns a source of examples into tokens and masks."""

import collections
import contextlib
import dataclasses
import hashlib
import itertools
from collections.abc import Iterator, Sized
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from maxengine.pretrained._forms import conversations_in
from maxengine.pretrained._records import Source, read_records
from maxengine.pretrained._template import Template, Text

_AT_ONCE = 512  # Examples, which the tokenizer takes on several threads.
_LONGEST_TOKEN = 128  # In characters.


class Row(NamedTuple):
    tokens: np.ndarray
    mask: np.ndarray


@dataclasses.dataclass
class Tokenized:
    """Examples, each as its rows. Those of a pair are its chosen and its rejected one.

    Attributes:
      fingerprint: Of the examples themselves, since a template may write today's date.
      overlong: How many examples were "dropped" and how many "cut".
    """

    examples: list[list[Row]]
    are_pairs: bool
    fingerprint: str
    overlong: collections.Counter[str]


@contextlib.contextmanager
def naming(place: str) -> Iterator[None]:
    """Says in any error which example it is about."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None


def tokenize(source: Source, tokenizer: Any, length: int, overlong: str) -> Tokenized:
    from tqdm import tqdm

    template, digest = Template(tokenizer), hashlib.sha256(repr(tokenizer.chat_template).encode())
    result, kinds = Tokenized([], False, "", collections.Counter()), set[int]()

    def write(place: str, record: Any) -> tuple[str, list[Text]]:
        with naming(place):
            conversations = conversations_in(record)
            kinds.add(len(conversations))
            if len(kinds) > 1:
                raise ValueError("Preference pairs and other examples are mixed. Keep one kind.")
            texts = [
                text for x in conversations for text in template.rows(x, length * _LONGEST_TOKEN)
            ]
            if len(conversations) == 2 and len(texts) != 2:
                raise ValueError(
                    "The template rewrites the earlier turns of an answer. Give each one turn."
                )
        if len(conversations) == 2:
            # Up to the very end, newline and all: transformers reads a reward from that token.
            texts = [
                x._replace(spans=[*x.spans, (len(x.text.rstrip()), len(x.text))]) for x in texts
            ]
        digest.update(repr(conversations).encode())
        return place, texts

    def encode(chunk: list[tuple[str, list[Text]]]) -> None:
        texts = [text for _, own in chunk for text in own]
        encoded = iter(
            template.spelling.encode([x.text for x in texts], [x.is_respelled for x in texts])
        )
        for place, own in chunk:
            rows = [_row(text, *next(encoded)) for text in own]
            if max(len(row.tokens) for row in rows) > length:
                rows = _shortened(place, rows, length, overlong, kinds == {2})
                result.overlong["cut" if rows else "dropped"] += 1
            if rows:
                result.examples.append(rows)

    total = len(source) if isinstance(source, Sized) and not isinstance(source, str) else None
    options = {"total": total, "unit": " examples", "delay": 2, "disable": jax.process_index() != 0}
    written = itertools.starmap(write, tqdm(read_records(source), "Tokenizing", **options))  # type: ignore[call-overload]
    # The tokenizer lets go of the GIL, so one chunk is encoded while the next is written.
    with ThreadPoolExecutor(1) as pool:
        encoding = pool.submit(encode, [])
        for chunk in iter(lambda: list(itertools.islice(written, _AT_ONCE)), []):
            encoding.result()
            encoding = pool.submit(encode, chunk)
        encoding.result()
    if not result.examples:
        dropped = f" once {result.overlong['dropped']} that are too long were dropped"
        raise ValueError(f"The data has no example{dropped if result.overlong else ''}. Pass some.")
    digest.update(np.array([len(row.tokens) for x in result.examples for row in x]).tobytes())
    result.are_pairs, result.fingerprint = kinds == {2}, digest.hexdigest()
    return result


def _row(text: Text, encoding: Any, ids: np.ndarray) -> Row:
    """The whole text is tokenized at once, since its parts alone would give other tokens."""

    def token_at(character: int) -> int:
        for index in range(character, len(text.text)):  # A space may belong to no token.
            token = encoding.char_to_token(index)
            if token is not None:
                return token
        return len(ids)

    mask = np.zeros(len(ids), bool)
    for start, end in text.spans:
        mask[token_at(start) : max(token_at(end), token_at(end - 1) + 1)] = True
    return Row(ids, mask)


def _shortened(place: str, rows: list[Row], length: int, overlong: str, is_pair: bool) -> list[Row]:
    if overlong == "raise":
        raise ValueError(
            f"{place}: it has {max(len(row.tokens) for row in rows):,} tokens or more, and a row "
            f"holds length={length}. Raise that, or pass overlong='drop' or 'cut'."
        )
    cut = [Row(row.tokens[:length].copy(), row.mask[:length].copy()) for row in rows]
    kept = [row for row in cut if row.mask.any()]
    return [] if overlong == "drop" or (is_pair and len(kept) < 2) else kept
