"""Turns raw text into tokens, for continued pretraining."""

import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from maxengine.pretrained.data.columns import USE_CONVERT, fields_of
from maxengine.pretrained.data.records import (
    FORMATS,
    Records,
    Source,
    format_of,
    open_text,
    read_records,
)
from maxengine.pretrained.data.template import Template
from maxengine.pretrained.data.tokenizing import (
    Convert,
    Tokenized,
    converted,
    in_background,
    naming,
)
from maxengine.pretrained.data.trees import Row

# The tokenizer needs hundreds of bytes for each character, so a long text goes in sections. Each
# has a margin of its neighbours' text, so that its own tokens are those of the whole.
_SECTION, _MARGIN = 2**16, 256
_END_OF_WORD = re.compile(r"(?<=\S)\s")


class _Section(NamedTuple):
    text: str
    own: tuple[int, int]  # The characters that are not margin.
    has_aliases: bool
    is_last: bool


def tokenize_texts(
    records: Records, template: Template, length: int, convert: Convert
) -> Tokenized:
    tokenizer = template.tokenizer
    if tokenizer.eos_token_id is None:
        raise ValueError("The tokenizer has no token to end a text. Set tokenizer.eos_token.")
    data, encoder = Tokenized(tokenizer, template, "pieces"), template.encoder
    digest, mask = hashlib.sha256(), np.arange(length) > 0
    parts = [np.array(encoder.start, np.int32)]

    def sections() -> Iterator[_Section]:
        for place, record in converted(records, convert, data.counts):
            with naming(place):
                if text := _text_in(record, data):
                    yield from _sections_of(text, template)

    def encode(chunk: list[_Section]) -> list[np.ndarray]:
        encoded = encoder.encode([x.text for x in chunk], [x.has_aliases for x in chunk])
        return [_own_ids(section, *each) for section, each in zip(chunk, encoded, strict=True)]

    for section, ids in in_background(sections(), lambda section: len(section.text), encode):
        parts.append(ids)
        if section.is_last:
            tokens = np.concatenate([*parts, [tokenizer.eos_token_id]], dtype=np.int32)
            del parts[1:]
            digest.update(tokens.tobytes())
            # A row's first token is not learned, so it is the last of the piece before.
            for start in range(0, len(tokens) - 1, length - 1):
                piece = tokens[start : start + length]
                data.examples.append([Row(piece, mask[: len(piece)])])
    data.fingerprint = digest.hexdigest()
    return data


def _own_ids(section: _Section, encoding: Any, ids: np.ndarray) -> np.ndarray:
    if section.own == (0, len(section.text)):
        return ids
    starts = np.array(encoding.offsets).reshape(-1, 2)[:, 0]
    return ids[(section.own[0] <= starts) & (starts < section.own[1])]


def read_documents(source: Source, first: int = 0) -> Records:
    if isinstance(source, str | os.PathLike):
        yield from _read_path(Path(source).expanduser())
        return
    for place, record in read_records(source, first):
        if isinstance(record, str) and len(record) < 4096 and os.path.isfile(record):
            raise ValueError(
                f"{place} is the name of a file. Pass a pathlib.Path to read that file, or "
                '{"text": ...} to learn these very letters.'
            )
        if isinstance(record, os.PathLike):
            yield from _read_path(Path(record).expanduser())
        else:
            yield place, {"text": record} if isinstance(record, str) else record


def _read_path(path: Path) -> Records:
    if path.is_dir():
        for child in sorted(path.iterdir()):
            if not child.name.startswith("."):
                yield from _read_path(child)
    elif format_of(path) in FORMATS:
        yield from read_records(path)
    else:
        with open_text(path) as file:
            text = file.read()
        yield str(path), {"text": text}


def _text_in(record: Any, data: Tokenized) -> str:
    fields = fields_of({"text": record} if isinstance(record, str) else record)
    text = fields.pop("text", None)
    if not isinstance(text, str):
        raise ValueError(
            f'It has the fields {list(fields)}, and no "text". Use chat_batches for '
            f"conversations, or {USE_CONVERT}."
        )
    if text.startswith(tuple(data.template.frames.used)):
        raise ValueError(
            "It starts with a token of the chat template, which would be learned as letters. "
            "Pass its messages to chat_batches."
        )
    data.unused |= fields.keys()
    data.counts["dropped"] += not text.strip()
    return text if text.strip() else ""


def _sections_of(text: str, template: Template) -> Iterator[_Section]:
    encoder, start = template.encoder, 0
    while start < len(text):
        found = _END_OF_WORD.search(text, start + _SECTION, start + 2 * _SECTION)
        end = found.start() if found else start + 2 * _SECTION
        parts = [text[max(start - _MARGIN, 0) : start], text[start:end], text[end : end + _MARGIN]]
        if has_aliases := encoder.needs_escaping("".join(parts)):
            parts = [encoder.with_aliases(encoder.escape(part)) for part in parts]
        own = len(parts[0]), len(parts[0]) + len(parts[1])
        yield _Section("".join(parts), own, has_aliases, is_last=end >= len(text))
        start = end
