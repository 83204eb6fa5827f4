"""Tokenizes text so that a reserved token inside a message stays text.

Otherwise a message could end its own turn, and speak as the system or the assistant. Such a message
is escaped before the template writes it. The template's own tokens are then given aliases, and the
text goes to a copy of the tokenizer that knows special tokens by those aliases alone.
"""

import functools
import re
from collections.abc import Collection
from typing import Any

import numpy as np

# Unicode sets these aside for a program's own use, so no real text has them.
_ESCAPED, _ALIAS, _END = "\ufdd0", "\ufdd1", "\ufdd2"


def as_text(text: str) -> str:
    """Replaces what `Encoder` would refuse. No run should end over what a model or a tool wrote."""
    return re.sub(f"[{_ESCAPED}{_ALIAS}\ufdd3\ud800-\udfff]", "\ufffd", text)


def _any_of(texts: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "$^")


class Encoder:
    """A tokenizer as it was when this was made, with no truncation, padding or added start.

    Attributes:
      start: The ids that the tokenizer puts before a plain text.
    """

    def __init__(self, tokenizer: Any, reserved: Collection[str]) -> None:
        backend = self._backend = _copy(tokenizer.backend_tokenizer)
        backend.no_truncation()
        backend.no_padding()
        probe = backend.encode("a")
        self.start: list[int] = probe.ids[: [*probe.special_tokens_mask, 0].index(0)]
        backend.post_processor = None  # It would also trim the spaces from tokens' offsets.
        self._added = backend.get_added_tokens_decoder()
        self._ids = {x.content: i for i, x in self._added.items() if x.special}
        self._ids |= {x.content: i for i, x in self._added.items() if x.content in reserved}
        self._reserved = _any_of([*self._ids.keys() & set(reserved), _ESCAPED, _ALIAS])
        self._special = _any_of(self._ids)

    def needs_escaping(self, text: str) -> bool:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise ValueError("It has half of a surrogate pair. Remove that.") from None
        return self._reserved.search(text) is not None

    def reserved_in(self, text: str) -> list[str]:
        return self._reserved.findall(text)

    def escape(self, x: Any) -> Any:
        """Replaces the reserved tokens in all strings, so that those left are the template's."""
        if isinstance(x, str):
            return self._reserved.sub(functools.partial(self._tag, _ESCAPED), x)
        if isinstance(x, dict):
            return {self.escape(key): self.escape(value) for key, value in x.items()}
        return [self.escape(each) for each in x] if isinstance(x, list | tuple) else x

    def _tag(self, kind: str, match: re.Match[str]) -> str:
        if match[0] not in self._ids:
            raise ValueError(f"It has the noncharacter {match[0]!r}, which is no text. Remove it.")
        return f"{kind}{self._ids[match[0]]}{_END}"

    def with_aliases(self, text: str) -> str:
        """Gives the special tokens their aliases, and the escaped ones their letters back."""
        text = self._special.sub(functools.partial(self._tag, _ALIAS), text)
        return re.sub(f"{_ESCAPED}([0-9]+){_END}", lambda x: self._added[int(x[1])].content, text)

    @functools.cached_property
    def _by_alias(self) -> tuple[Any, np.ndarray]:
        """The tokenizer for texts with aliases, and the true id for each of its own."""
        from tokenizers import AddedToken

        backend = _copy(self._backend)
        backend.add_special_tokens([AddedToken(text, special=True) for text in self._ids])
        backend.encode_special_tokens = True
        aliases = {id_: f"{_ALIAS}{id_}{_END}" for id_ in self._ids.values()}
        for id_, alias in aliases.items():
            like = {x: getattr(self._added[id_], x) for x in ("lstrip", "rstrip", "normalized")}
            backend.add_tokens([AddedToken(alias, **like)])
        true_ids = np.arange(max(backend.get_vocab().values()) + 1, dtype=np.int32)
        true_ids[list(map(backend.token_to_id, aliases.values()))] = list(aliases)
        return backend, true_ids

    def encode(self, texts: list[str], have_aliases: list[bool]) -> list[tuple[Any, np.ndarray]]:
        """Returns each text's encoding, which knows its characters, and its ids."""
        plain = [text for text, aliased in zip(texts, have_aliases, strict=True) if not aliased]
        encodings, results = iter(self._backend.encode_batch(plain)), []
        for text, aliased in zip(texts, have_aliases, strict=True):
            if aliased:
                backend, true_ids = self._by_alias
                encoding = backend.encode(text)
                results.append((encoding, true_ids[encoding.ids]))
            else:
                encoding = next(encodings)
                results.append((encoding, np.array(encoding.ids, np.int32)))
        return results

    def starts_afresh_at(self, token: str) -> bool:
        """Returns whether a text may be cut just before this token without changing its ids."""

        def ids(text: str) -> list[int]:
            return self._backend.encode(text).ids

        holders = [x for x in self._added.values() if token in x.content]
        texts = ((before, token + after) for before in ("a", "a ") for after in ("b", " b", "\nb"))
        is_atomic = len(holders) == 1 and not (holders[0].single_word or holders[0].normalized)
        return is_atomic and all(ids(x + y) == ids(x) + ids(y) for x, y in texts)

    def split_token(self, id_: int, length: int) -> tuple[list[int], list[int]]:
        """Returns the ids of a token's first `length` characters, and those of the others."""
        if id_ in self._added:
            return [], [id_]
        text, model = self._backend.id_to_token(id_), self._backend.model
        first, second = (model.tokenize(part) for part in (text[:length], text[length:]))
        return [token.id for token in first], [token.id for token in second]

    def decode(self, ids: np.ndarray, *, goes_on: bool = False) -> str:
        """A text that `goes_on` from another keeps its first space, which some tokenizers drop."""
        letter = self._backend.encode("a").ids if goes_on else []
        text = self._backend.decode([*letter, *ids.tolist()], skip_special_tokens=False)
        return text.removeprefix(self._backend.decode(letter))


def _copy(backend: Any) -> Any:
    return type(backend).from_str(backend.to_str())
