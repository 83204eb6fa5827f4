"""Batches of conversations or of text: shuffled by epoch, resumable, and shared among hosts."""

import collections
import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Iterator
from typing import Any, Literal, Self

import numpy as np

from maxengine._numerics.checks import flag, whole_number
from maxengine._sharding.processes import warn
from maxengine._state.parts import made_by
from maxengine.pretrained.data.layout import BatchLayout
from maxengine.pretrained.data.pictures import are_pictures
from maxengine.pretrained.data.records import Records, Source, read_records
from maxengine.pretrained.data.stream import Stream
from maxengine.pretrained.data.template import Template
from maxengine.pretrained.data.text import read_documents, tokenize_texts
from maxengine.pretrained.data.tokenizing import Convert, Tokenized, tokenize_chats, with_progress
from maxengine.pretrained.data.trees import Row

_SHOWN_PARTS, _SHOWN_CHARACTERS = 8, 400


def chat_batches(
    source: Source,
    tokenizer: Any,
    *,
    length: int,
    rows: int,
    convert: Convert = None,
    overlong: Literal["raise", "drop", "cut"] = "raise",
    branches: bool = True,
    stream: bool = False,
    seed: int = 0,
    shuffle: bool = True,
    shard: tuple[int, int] | None = None,
) -> Any:
    """Reads conversations or preference pairs, and returns batches for `fit` or `evaluate`.

    The model's own template writes them, and only the assistant's messages are learned. Print the
    result to see that. Conversations are packed, and pairs come grouped, with their prompt once.

    Args:
      source: A JSON, JSON Lines, CSV, TSV or Parquet file, which may be compressed, or a list of
        files. Or a DataFrame, or a sequence of dicts such as a `datasets.Dataset`. Each example has
        messages, a prompt and a completion, Alpaca's or ShareGPT's fields, or a chosen and a
        rejected answer.
      tokenizer: `model.tokenizer`, or `model.processor` if any example has an image.
      length: The most tokens in a row, or in a prompt and one of its answers.
      rows: The rows, or the pairs, in each process's batch. The last is filled with empty ones.
      convert: A function that returns a record in one of those forms, or None to leave it out.
      overlong: What to do with an example that is longer: "raise", "drop" or "cut".
      branches: Where the template rewrites earlier turns, whether a conversation is one tree, whose
        answers share their context. The batches then have "parents". If not, it is several rows.
      stream: Whether to make batches as the source is read, in bounded memory. Only examples that
        are near each other are then shuffled, and there is no `len` or `split`.
      seed: Decides the order of each epoch.
      shuffle: Whether each epoch has a new order.
      shard: This process's part of the data, as `engine.data_shard` gives it. By default every
        process has a part of its own.
    """
    layout = BatchLayout.checked(length, rows, seed, shuffle, shard)
    if overlong not in ("raise", "drop", "cut"):
        raise ValueError(f"overlong={overlong!r} is unknown. Pass 'raise', 'drop' or 'cut'.")
    tokenize = functools.partial(
        tokenize_chats,
        length=layout.length,
        overlong=overlong,
        convert=convert,
        branches=flag("branches", branches),
    )
    if flag("stream", stream):
        return Stream(source, read_records, tokenize, Template(tokenizer), layout)
    data = tokenize(with_progress(read_records(source), source), Template(tokenizer))
    data.given = source, convert
    return _announced(data, layout)


def text_batches(
    source: Source,
    tokenizer: Any,
    *,
    length: int,
    rows: int,
    convert: Convert = None,
    stream: bool = False,
    seed: int = 0,
    shuffle: bool = True,
    shard: tuple[int, int] | None = None,
) -> Any:
    """Reads raw text, and returns packed batches for continued pretraining with `SFTEngine`.

    Each document ends with the tokenizer's end token. One that is longer than a row is cut into
    pieces, in which each of its tokens is learned once.

    Args:
      source: Records with a "text", from any source that `chat_batches` takes. Or a text file,
        which is one document, a folder of files, or a sequence of `Path`s or of strings.
      tokenizer, length, rows, convert, stream, seed, shuffle, shard: As for `chat_batches`.
    """
    layout = BatchLayout.checked(
        whole_number("length", length, minimum=2), rows, seed, shuffle, shard
    )
    tokenize = functools.partial(tokenize_texts, length=layout.length, convert=convert)
    if flag("stream", stream):
        return Stream(source, read_documents, tokenize, Template(tokenizer), layout)
    records = with_progress(read_documents(source), source)
    return _announced(tokenize(records, Template(tokenizer)), layout)


def _announced(data: Tokenized, layout: BatchLayout) -> "Batches":
    if not data.examples:
        lost = " and ".join(f"{count:,} were {what}" for what, count in (+data.counts).items())
        raise ValueError(f"The data has no example{lost and f', once {lost}'}. Pass some.")
    batches = Batches(data, layout)
    warn(f"Read {batches._summary()}.")
    return batches


def _with_their_copies(examples: list[list[Row]], order: np.ndarray, count: int) -> np.ndarray:
    """Chooses up to `count` examples in this order, each with all that equal it."""
    keys = [
        hashlib.sha1(b"".join(x.tobytes() for row in each for x in row[:2])).digest()
        for each in examples
    ]
    copies, chosen, total = collections.Counter(keys), set(), 0
    for key in dict.fromkeys(keys[index] for index in order):
        if total + copies[key] <= count:  # A much repeated example must not fill the held-out set.
            chosen.add(key)
            total += copies[key]
    chosen = chosen or {min(copies, key=copies.__getitem__)}
    return np.array([key in chosen for key in keys])


@dataclasses.dataclass(repr=False, eq=False)
class Batches:
    """One epoch's batches. Called with an epoch, it returns that one's."""

    _data: Tokenized
    _layout: BatchLayout
    _epoch: int = 0

    def __call__(self, epoch: int) -> Self:
        return self if epoch == self._epoch else dataclasses.replace(self, _epoch=epoch)

    def split(self, held_out: int | float) -> tuple["Batches", "Batches"]:
        """Returns batches to train on, and those of a random count or share of the examples.

        The copies of a repeated example stay together, so the count may not be met exactly.
        """
        examples, count = self._data.examples, held_out
        if isinstance(held_out, float | np.floating):
            if not 0 < held_out < 1:
                raise ValueError(
                    f"held_out={held_out} is no share. Pass one such as 0.1, or a count."
                )
            count = max(round(float(held_out) * len(examples)), 1)
        if (count := whole_number("held_out", count)) >= len(examples):
            raise ValueError(
                f"held_out={held_out} leaves none of {len(examples)} examples. Lower it."
            )
        order = np.random.default_rng(self._layout.seed).permutation(len(examples))
        chosen = _with_their_copies(examples, order, count)
        if chosen.all():
            raise ValueError(
                f"All {len(examples)} examples are alike, so none can be held out. Add others."
            )
        # A run on another split of the same size must not resume on this one.
        is_moved = chosen.sum() != count or not chosen[order[:count]].all()
        fingerprint = self._data.fingerprint + " with copies together" * bool(is_moved)

        def part(is_wanted: np.ndarray, shuffle: bool) -> Batches:
            data = dataclasses.replace(self._data, fingerprint=fingerprint)
            data.examples = list(itertools.compress(examples, is_wanted))
            data.origins = list(itertools.compress(data.origins, is_wanted))
            return Batches(data, dataclasses.replace(self._layout, shuffle=shuffle), self._epoch)

        return part(~chosen, self._layout.shuffle), part(chosen, False)

    def resized(self, *, length: int, rows: int) -> "Batches":
        """Returns the same examples in batches of another shape, without tokenizing them again."""
        if whole_number("length", length) < (longest := self.counts["longest"]):
            raise ValueError(f"length={length} is too short. The longest has {longest:,} tokens.")
        layout = dataclasses.replace(self._layout, length=length, rows=whole_number("rows", rows))
        return dataclasses.replace(self, _layout=layout)

    def records(self) -> Records:
        """Reads its examples from their source again, for `rollouts`."""
        return self._data.records()

    @property
    def examples(self) -> int:
        """How many examples it holds."""
        return len(self._data.examples)

    @property
    def has_pairs(self) -> bool:
        """Whether its examples are preferences."""
        return self._data.kind == "pairs"

    @functools.cached_property
    def counts(self) -> dict[str, int]:
        """Its "examples", their "tokens", those that are "learned", and those in the "longest".

        It also has how many of the source's examples were "dropped", "cut" and "left out", and
        any "images" and "tokens of images".
        """
        rows = [row for each in self._data.examples for row in each]
        sizes = [len(row.tokens) for row in rows]
        counts = {"examples": self.examples, "tokens": sum(sizes), "longest": max(sizes)}
        counts["learned"] = sum(int(np.count_nonzero(row.mask)) for row in rows)
        if pictures := self._data.pictures:
            own = [
                x.tokens
                for each in self._data.examples
                for x in each[: 1 if self.has_pairs else None]
            ]
            counts["images"] = sum(map(pictures.count, own))
            counts["tokens of images"] = sum(int(are_pictures(x).sum()) for x in own)
        return counts | {name: self._data.counts[name] for name in ("dropped", "cut", "left out")}

    @property
    def tokenizer(self) -> Any:
        """The tokenizer that made the batches, which `fit` gives to the model."""
        return self._data.unchanged_tokenizer()

    @property
    def processor(self) -> Any:
        """The processor that encodes its images, if it has any."""
        return self._data.pictures.processor if self._data.pictures else None

    def shapes(self) -> dict[str, Any]:
        """Returns the first batch with its images left blank, for `memory_report`."""
        return self._layout.batch(self._data, self._plan, 0, encodes=False)

    @property
    def lacks_base_stops(self) -> bool:
        """Whether it was made before `load` gave its tokenizer the model's stop tokens."""
        return self._data.lacks_base_stops

    @property
    def fingerprint(self) -> str:
        """What `fit` compares when it resumes."""
        return f"{self._data.fingerprint} {(self.examples, *dataclasses.astuple(self._layout))}"

    @property
    def contents(self) -> str:
        """What `KeepBest` compares of held-out data, which may come in batches of any size."""
        return f"{self._data.fingerprint} {self.examples} {self._layout.seed}"

    def __len__(self) -> int:
        return -(-len(self._plan) // self._layout.all_rows)

    def __iter__(self) -> "_Pass":
        return _Pass(self)

    def _summary(self) -> str:
        counts = self.counts
        left_out = f"; {counts['left out']:,} left out by convert" if counts["left out"] else ""
        forks = sum(len(row.forks) for each in self._data.examples for row in each)
        kind = f"{self._data.kind} with " + f"{forks:,} branches and " * bool(forks)
        images = ""
        if "images" in counts:
            images = f" and {counts['tokens of images']:,} are of {counts['images']:,} images"
        return (
            f"{self.examples:,} {kind}{counts['tokens']:,} tokens, of which {counts['learned']:,} "
            f"are learned{images}; {counts['dropped']:,} dropped and {counts['cut']:,} cut"
            f"{left_out}"
        )

    def __repr__(self) -> str:
        lines = [f"{len(self):,} batches of {self._summary()}."]
        if self._data.unused:
            lines.append(f"Columns that are not used: {sorted(map(str, self._data.unused))}")
        first = self._data.examples[0]
        titles = ["The first, chosen:", "The first, rejected:"]
        titles = titles if self._data.kind == "pairs" else ["The first:"]
        for title, row in zip(titles, first, strict=False):
            lines += [title, *itertools.islice(self._parts_of(row), _SHOWN_PARTS)]
        return "\n".join(lines)

    def _parts_of(self, row: Row) -> Iterator[str]:
        decode, half, forks = (
            self._data.pictures.decoded,
            _SHOWN_CHARACTERS // 2,
            dict(row.forks),
        )
        bounds = sorted({0, *(np.flatnonzero(np.diff(row.mask)) + 1), *forks, len(row.mask)})
        for start, end in itertools.pairwise(bounds):
            if start in forks:
                after = forks[start] + 1
                yield f"  back to  ... {decode(row.tokens[max(after - 8, 0) : after])!r}"
            text = decode(row.tokens[start:end])
            is_long = len(text) > _SHOWN_CHARACTERS
            shown = f"{text[:half]!r} ... {text[-half:]!r}" if is_long else repr(text)
            yield f"  {'learned' if row.mask[start] else 'context'}  {shown}"

    @functools.cached_property
    def _plan(self) -> list[list[Row]]:
        """What goes in each row of this epoch, for all processes together."""
        return self._layout.plan(self._data, self._epoch)


class _Pass(Iterator[dict[str, Any]]):
    def __init__(self, batches: Batches) -> None:
        self._batches, self._next = batches, 0

    def __next__(self) -> dict[str, Any]:
        if self._next >= len(batches := self._batches):
            raise StopIteration
        batch = batches._layout.batch(batches._data, batches._plan, self._next)
        self._next += 1
        return made_by(batches, batch)

    def get_state(self) -> int:
        return self._next

    def set_state(self, state: int) -> None:
        self._next = state
