"""Finds the tokens with which a chat template frames a turn, by trying it on a few messages."""

import contextlib
import re
from typing import Any, NamedTuple

from jinja2 import TemplateError

from maxengine.pretrained.data.messages import Message

TEMPLATE_ERRORS = TemplateError, TypeError, ValueError, KeyError, IndexError
_NAMED = "bos_token", "eos_token", "pad_token", "unk_token"
_QUESTION = {"role": "user", "content": "Question."}
_ANSWER = {"role": "assistant", "content": "Answer."}


class Frames(NamedTuple):
    """The tokens of a template, as text.

    Attributes:
      used: Those that it writes around turns.
      reserved: Those that stay text inside a message: the used ones, and the tokenizer's named.
      end: The one that ends an answer. It may be the first of the next turn. If the template has
        none, it is the tokenizer's end token.
      end_of_call: The one that follows a tool call, if the template can write a call.
      needs_parts: Whether it writes a text only if that is given as a list of parts.
    """

    used: frozenset[str]
    reserved: frozenset[str]
    end: str | None
    end_of_call: str | None
    needs_parts: bool


def call_with(arguments: object, name: str = "lookup") -> Message:
    """Returns a message that calls a tool, in a form that every template takes."""
    function = {"name": name, "arguments": arguments}
    call = {"id": "abcdefghi", "type": "function", "function": function, **function}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def in_parts(message: Message) -> Message:
    if not isinstance(text := message["content"], str):
        return message
    return message | {"content": [{"type": "text", "text": text}]}


def frames_of(tokenizer: Any) -> Frames:
    added = tokenizer.backend_tokenizer.get_added_tokens_decoder().values()
    special = {token.content for token in added if token.special}
    # Some templates write tags for thinking in every turn, but messages are meant to have those.
    names = [x.content for x in added if x.content.strip() and "think" not in x.content.lower()]
    pattern = re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "$^")

    def as_given(*messages: Message) -> str:
        with contextlib.suppress(*TEMPLATE_ERRORS):  # It may take no system message, or no tools.
            return tokenizer.apply_chat_template(list(messages), tokenize=False)
        return ""

    needs_parts = "Question." not in as_given(_QUESTION, _ANSWER)
    needs_parts = needs_parts and "Question." in as_given(*map(in_parts, (_QUESTION, _ANSWER)))

    def written(*messages: Message) -> str:
        return as_given(*map(in_parts, messages) if needs_parts else messages)

    def tokens_after(marker: str, text: str) -> list[str]:
        return pattern.findall(text.rpartition(marker)[2]) if marker in text else []

    one_turn, two_turns = written(_QUESTION, _ANSWER), written(_QUESTION, _ANSWER, _QUESTION)
    with_system = written({"role": "system", "content": "Rules."}, _QUESTION, _ANSWER, _QUESTION)
    ends = tokens_after("Answer.", one_turn) or tokens_after("Answer.", two_turns)
    used = {*pattern.findall(two_turns + with_system), *ends}

    call, end_of_call = call_with({"key": "Value."}), None
    result = {"role": "tool", "name": "lookup", "tool_call_id": "abcdefghi", "content": "Result."}
    called, answered = written(_QUESTION, call), written(_QUESTION, call, result)
    if "Value." in called and "Result." in answered:
        in_call = set(tokens_after("Value.", called))
        following = [x for x in tokens_after("Value.", answered) if x not in in_call]
        used |= special.intersection(following)
        end_of_call = next(iter(following), None)

    named = {str(token) for name in _NAMED if (token := getattr(tokenizer, name, None))}
    end = ends[0] if ends else tokenizer.eos_token
    return Frames(frozenset(used), frozenset(used | named), end, end_of_call, needs_parts)
