"""A model's tokenizer, and what must hold between the two."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from maxengine.pretrained.data.template import (
    Template,
    check_is_tokenizer,
)
from maxengine.pretrained.model.files import read_json

RowReader: TypeAlias = Callable[[list[int]], np.ndarray]

_RELOAD = "Change the tokenizer first, and then pass it to load as tokenizer=."
_PLACEHOLDER = re.compile("reserved|unused|extra_id|control_", re.IGNORECASE)
# Rows that never got a gradient of their own end up parallel. In SmolLM2 their cosine is over
# 0.9997, and that of its end-of-turn token after instruction tuning is 0.991.
_PARALLEL = 0.999


def read_tokenizer(folder: Path) -> Any:
    """Returns a folder's tokenizer, or None if it has none."""
    from transformers import AutoTokenizer

    if not any((folder / name).exists() for name in ("tokenizer.json", "tokenizer_config.json")):
        return None
    # Where mistral-common is installed, a tekken.json would give a tokenizer of another kind.
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False)
    if not tokenizer.chat_template and (of_processor := folder / "chat_template.json").exists():
        tokenizer.chat_template = read_json(of_processor).get("chat_template")
    return tokenizer


def end_tokens_of(folder: Path, in_configs: tuple[int, ...], tokenizer: Any) -> tuple[int, ...]:
    """Returns the ids at which a folder's model stops.

    The small Qwen3.5 models have no generation config, and only their tokenizer names the token
    with which they end an answer. Servers stop there.
    """
    is_stated = (folder / "generation_config.json").exists()
    if is_stated or tokenizer is None or tokenizer.eos_token_id is None:
        return in_configs
    return tuple(dict.fromkeys([*in_configs, tokenizer.eos_token_id]))


def new_tokens(tokenizer: Any, base: Any, rows: int) -> list[int]:
    """Returns the ids that `tokenizer` has added to that of the base, whose table has `rows`."""
    check_is_tokenizer(tokenizer)
    given = tokenizer.get_vocab()
    if base is None:
        return sorted(id_ for id_ in given.values() if id_ >= rows)
    known, added = base.get_vocab(), tokenizer.get_added_vocab()
    new = {token: id_ for token, id_ in given.items() if known.get(token) != id_}
    for token in new.keys() - added.keys():
        raise ValueError(
            f"The tokenizer gives {token!r} the id {new[token]}, and the model's own does not, so "
            "it is another model's. Start from the model's own, and use add_tokens."
        )
    return sorted(new.values())


class Vocabulary:
    """Holds the tokenizer outside the NNX graph, so that replacing it compiles nothing.

    Attributes:
      untrained: The special tokens whose rows have never been trained, and that no adapter trains.
      processor: The model's, if it was loaded with images.
    """

    def __init__(self, tokenizer: Any, rows: int, stops: tuple[int, ...]) -> None:
        self._rows, self._folder_stops = rows, stops
        self._ids: dict[str, int] = {} if tokenizer is None else tokenizer.get_vocab()
        self._agreed: tuple[Any, int] = tokenizer, len(self._ids)
        self._template: tuple[object, Any] = None, None
        self.untrained: set[int] = set()
        self.tokenizer: Any = None
        self.processor: Any = None
        if tokenizer is not None:
            self.take(tokenizer)

    def take(self, tokenizer: Any) -> None:
        self.tokenizer, stops = tokenizer, self._folder_stops
        if stops:
            first = [tokenizer.eos_token_id] if tokenizer.eos_token_id in stops else []
            tokens = tokenizer.convert_ids_to_tokens([*first, *stops])
            tokenizer.base_stops = list(filter(None, tokens))

    def check_ids(self, tokenizer: Any) -> None:
        """Raises unless every id of `tokenizer` means what it meant when the model was loaded."""
        check_is_tokenizer(tokenizer)
        if tokenizer is self._agreed[0] and len(tokenizer) == self._agreed[1]:
            return
        for token, id_ in tokenizer.get_vocab().items():
            if not (self._ids.get(token) == id_ if self._ids else id_ < self._rows):
                raise ValueError(
                    f"The tokenizer gives {token!r} the id {id_}, and the model has no row for it "
                    f"there. Use model.tokenizer. To add tokens: {_RELOAD}"
                )
        self._agreed = tokenizer, len(tokenizer)

    def check_end_can_be_learned(self, tokenizer: Any) -> None:
        if self.untrained and (end := self._end_of(tokenizer)) in self.untrained:
            raise ValueError(
                f"The chat template ends an answer with {tokenizer.convert_ids_to_tokens(end)}, "
                f"whose row was never trained, so the adapters could not learn to stop. {_RELOAD}"
            )

    def check_adapter_would_stop(self, tokenizer: Any) -> None:
        """PEFT stops only at the base's tokens, which batches can teach only if they know them."""
        end = self._end_of(tokenizer)
        if self._folder_stops and end is not None and end not in self._folder_stops:
            raise ValueError(
                f"The chat template ends an answer with {tokenizer.convert_ids_to_tokens(end)}, at "
                "which the base does not stop, so in PEFT the adapter would never stop. Pass the "
                "tokenizer to load as tokenizer=, and only then make the batches."
            )

    def _template_of(self, tokenizer: Any) -> Template:
        """Returns the template, which is made again whenever the tokenizer has been edited."""
        key = (
            id(tokenizer),
            len(tokenizer),
            str(tokenizer.chat_template),
            tokenizer.eos_token,
            self.processor,
        )
        if key != self._template[0]:
            self._template = key, Template(tokenizer, self.processor)
        return self._template[1]

    @property
    def template(self) -> Template:
        return self._template_of(self.tokenizer)

    def _end_of(self, tokenizer: Any) -> int | None:
        end = self._template_of(tokenizer).frames.end
        return None if end is None else tokenizer.convert_tokens_to_ids(end)

    @property
    def stops(self) -> tuple[int, ...]:
        ids: list[int | None] = list(self._folder_stops)
        if self.tokenizer is not None:
            ids += self.tokenizer.eos_token_id, self._end_of(self.tokenizer)
        return tuple(dict.fromkeys(x for x in ids if x is not None and x < self._rows))

    @property
    def size(self) -> int:
        """How many ids have a text. A table is often padded beyond that."""
        if self.tokenizer is None:
            return self._rows
        last_added = max(self.tokenizer.added_tokens_decoder, default=0)
        return min(max(len(self.tokenizer), last_added + 1), self._rows)

    def rows_to_train(self, head: RowReader) -> list[int]:
        """Returns the special tokens that adapters need rows for, and notes the other untrained.

        Args:
          head: Returns rows of the head. Adapters cannot tell apart two tokens with equal ones.
        """
        if (tokenizer := self.tokenizer) is None:
            return []
        added = tokenizer.added_tokens_decoder.items()
        special = {x.content: i for i, x in added if x.special and i < self._rows}
        self.untrained = _parallel_rows(head, list(special.values()), range(self.size, self._rows))
        if (
            not tokenizer.chat_template
        ):  # Any of them may end a turn in the one that is yet to come.
            return [
                i for x, i in special.items() if i in self.untrained and not _PLACEHOLDER.search(x)
            ]
        used = {special.get(token) for token in self.template.frames.used}
        end = self._end_of(tokenizer)
        never_ended = [] if end is None or end in (self._folder_stops or [end]) else [end]
        return [*self.untrained.intersection(used), *never_ended]


def _parallel_rows(head: RowReader, ids: list[int], spare: range) -> set[int]:
    """Returns those of `ids` whose row is 0, or parallel to another of theirs or a spare one."""
    if not ids:
        return set()
    rows = np.asarray(head([*ids, *spare[:64]]), np.float32)
    sizes = np.linalg.norm(rows, axis=1, keepdims=True)
    units = rows / np.maximum(sizes, 1e-30)
    twins = (units[: len(ids)] @ units.T > _PARALLEL).sum(axis=1)
    return {id_ for id_, count in zip(ids, twins, strict=True) if count != 1}
