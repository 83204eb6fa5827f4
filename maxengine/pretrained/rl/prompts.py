"""Reads the examples that rollouts answer."""

import collections
import dataclasses
import datetime
import hashlib
import numbers
import os
import re
from collections.abc import Mapping, Set
from typing import Any, NamedTuple

import numpy as np

from maxengine._numerics.checks import whole_number
from maxengine._sharding.processes import warn
from maxengine.pretrained.data.batches import Batches
from maxengine.pretrained.data.forms import Example, prompt_before_answer, prompt_in
from maxengine.pretrained.data.pictures import Pictures
from maxengine.pretrained.data.records import Located, Source, naming, read_records
from maxengine.pretrained.data.template import Template
from maxengine.pretrained.data.tokenizing import Convert, converted, prompt_rows
from maxengine.pretrained.model.decoder import Decoder
from maxengine.pretrained.sampling.settings import check_positions

_DEEPEST = 32  # Below this depth an example is not compared. It may even contain itself.


class Prompt(NamedTuple):
    """An example: as the user's functions get it, as it was read, and as token ids.

    Attributes:
      tokens: As `ids`, but with its pictures' numbers. `Pictures` explains those.
    """

    given: Located
    example: Example
    ids: np.ndarray
    tokens: np.ndarray

    @property
    def record(self) -> Any:
        return self.given.record

    @property
    def place(self) -> str:
        """The words by which an error names it."""
        return self.given.place


class Prompts(NamedTuple):
    """The examples that are short enough.

    Attributes:
      of_prompts: A digest of their conversations, since a template may write today's date.
      of_records: A digest of all their columns, on which the rewards depend.
      of_the_rest: A digest of the chat template, and of the objects that `of_records` cannot read.
    """

    kept: list[Prompt]
    of_prompts: str
    of_records: str
    of_the_rest: str
    pictures: Pictures


def read_prompts(
    source: Source | Batches, template: Template, convert: Convert, limit: int | None, model: object
) -> Prompts:
    records, examples, texts, pictures = [], [], [], Pictures(template)
    given = source.records() if isinstance(source, Batches) else read_records(source)
    read = prompt_before_answer if isinstance(source, Batches) and not convert else prompt_in
    in_the_callers_list = set(map(id, source if isinstance(source, list | tuple) else ()))
    for place, record in converted(given, convert, collections.Counter()):
        with naming(place):
            examples.append(pictures.example(place, record, read))
            texts.append(template.prompt(examples[-1]))
        is_held = id(record) in in_the_callers_list
        records.append(Located(place, record) if is_held else pictures.set_aside(place, record))
    if not records:
        raise ValueError("There are no examples. Pass some, each with a prompt.")
    kept, rows = [], prompt_rows(pictures, template.encoder, examples, texts)
    for located, example, tokens in zip(records, examples, rows, strict=True):
        ids = pictures.ids(tokens)
        if limit is not None and len(ids) > whole_number("max_prompt_tokens", limit):
            continue
        with naming(located.place):
            if not len(ids):
                raise ValueError("The tokenizer has no ids for its text. Remove it.")
            if isinstance(model, Decoder):
                check_positions(model, len(ids), "Drop such prompts with max_prompt_tokens=.")
        kept.append(Prompt(located, example, ids, tokens))
    if not kept:
        raise ValueError(f"No prompt fits max_prompt_tokens={limit}. Raise it.")
    lengths = [len(prompt.ids) for prompt in kept]
    warn(
        f"Read {len(kept):,} prompts of {np.mean(lengths):,.0f} tokens on average, padded to "
        f"{max(lengths):,}; {len(records) - len(kept):,} dropped by max_prompt_tokens."
    )
    of_prompts = hashlib.sha256(repr([x.conversations[0] for x in examples]).encode())
    of_records, objects = hashlib.sha256(), list[str]()
    for prompt in kept:
        of_records.update(repr(_comparable(prompt.record, _DEEPEST, objects)).encode())
    of_the_rest = hashlib.sha256(repr((template.source, sorted(objects))).encode())
    of_prompts.update(pictures.settings.encode() if pictures else b"")
    digests = of_prompts.hexdigest(), of_records.hexdigest(), of_the_rest.hexdigest()
    return Prompts(kept, *digests, pictures)


def _comparable(x: Any, depth: int, objects: list[str]) -> Any:
    """Returns what is the same of a value in every process: of an unknown object, its type.

    Such an object's `repr` is added to `objects` if it has a value, by which it is compared.
    """
    if not depth:
        return None
    if isinstance(x, str | bytes | None):
        return x
    if isinstance(x, np.ndarray | np.generic):
        return _comparable(x.tolist(), depth - 1, objects)
    if isinstance(x, numbers.Number | datetime.date | os.PathLike):
        return str(x)
    if dataclasses.is_dataclass(x) and not isinstance(x, type):
        x = {field.name: getattr(x, field.name) for field in dataclasses.fields(x)}
    if isinstance(x, Mapping | Set):
        entries = x.items() if isinstance(x, Mapping) else x
        return sorted(repr(_comparable(entry, depth - 1, objects)) for entry in entries)
    if isinstance(x, list | tuple):
        return [_comparable(each, depth - 1, objects) for each in x]
    if type(x).__eq__ is not object.__eq__:
        text = re.sub(r"0x[0-9a-fA-F]+", "", repr(x))
        # The order of a set differs between processes.
        objects.append(" ".join(sorted(re.findall(r"\w+|\S", text))) if "{" in text else text)
    return type(x).__name__
