"""Tokenizes text so that a special token's spelling inside a message stays text.

Otherwise a message could end its own turn, and speak as the system or the assistant.
"""

import functools
import re
from typing import Any

import numpy as np

# Unicode sets these aside for a program's own use, so no real text has them.
_HIDDEN, _TRUE, _END = "\ufdd0", "\ufdd1", "\ufdd2"


class Spelling:
    """For a conversation with such a spelling: `hide` it, write it, `respell` that and `encode`."""

    def __init__(self, backend: Any) -> None:
        self._plain = _copy(backend)
        added = backend.get_added_tokens_decoder()
        self._special = {
            token.content: (id_, token) for id_, token in added.items() if token.special
        }
        spellings = [*sorted(self._special, key=len, reverse=True), _HIDDEN, _TRUE]
        self._pattern = re.compile("|".join(map(re.escape, spellings)))
        self._by_id = {id_: text for text, (id_, _) in self._special.items()}

    def is_in(self, text: str) -> bool:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise ValueError(
                "It has half of a surrogate pair, which is no text. Remove it."
            ) from None
        return self._pattern.search(text) is not None

    def hide(self, x: Any) -> Any:
        """Replaces the spellings in all strings, so that those left are the template's own."""
        if isinstance(x, str):
            return self._pattern.sub(functools.partial(self._tag, _HIDDEN), x)
        if isinstance(x, dict):
            return {self.hide(key): self.hide(value) for key, value in x.items()}
        return [self.hide(each) for each in x] if isinstance(x, list | tuple) else x

    def _tag(self, kind: str, match: re.Match[str]) -> str:
        if match[0] in self._special:
            return f"{kind}{self._special[match[0]][0]}{_END}"
        if kind == _HIDDEN:
            raise ValueError(f"It has the noncharacter {match[0]!r}, which is no text. Remove it.")
        return match[0]

    def respell(self, text: str) -> str:
        """Gives the template's tokens other spellings, and the messages theirs back."""
        text = self._pattern.sub(functools.partial(self._tag, _TRUE), text)
        return re.sub(f"{_HIDDEN}([0-9]+){_END}", lambda match: self._by_id[int(match[1])], text)

    @functools.cached_property
    def _respelled(self) -> tuple[Any, np.ndarray]:
        """A tokenizer that knows special tokens by the other spellings alone, and its true ids."""
        from tokenizers import AddedToken

        tokenizer = _copy(self._plain)
        tokenizer.encode_special_tokens = True
        names = {id_: f"{_TRUE}{id_}{_END}" for id_ in self._by_id}
        for id_, token in self._special.values():
            options = {
                "lstrip": token.lstrip,
                "rstrip": token.rstrip,
                "normalized": token.normalized,
            }
            tokenizer.add_tokens([AddedToken(names[id_], **options)])
        true_ids = np.arange(max(tokenizer.get_vocab().values()) + 1, dtype=np.int32)
        for id_, name in names.items():
            true_ids[tokenizer.token_to_id(name)] = id_
        return tokenizer, true_ids

    def encode(self, texts: list[str], respelled: list[bool]) -> list[tuple[Any, np.ndarray]]:
        """Returns each text's encoding, which knows its characters, and its ids."""
        results = []
        encodings = self._plain.encode_batch(texts, add_special_tokens=False)
        for text, encoding, is_respelled in zip(texts, encodings, respelled, strict=True):
            if is_respelled:
                tokenizer, true_ids = self._respelled
                encoding = tokenizer.encode(text, add_special_tokens=False)
                results.append((encoding, true_ids[encoding.ids]))
            else:
                results.append((encoding, np.array(encoding.ids, np.int32)))
        return results


def _copy(backend: Any) -> Any:
    """An earlier call may have left the user's own set to truncate or to pad."""
    tokenizer = type(backend).from_str(backend.to_str())
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
