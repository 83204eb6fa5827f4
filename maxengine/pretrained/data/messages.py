"""Reads one message, in OpenAI's form or ShareGPT's."""

import json
from collections.abc import Mapping
from typing import Any, TypeAlias

from maxengine.pretrained.data.columns import USE_CONVERT, NeedsProcessor

REASONING = "thinking", "reasoning_content", "reasoning"  # The fields that may hold it.

Message: TypeAlias = dict[str, Any]

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **{"human": "user", "gpt": "assistant", "model": "assistant", "observation": "tool"},
    "function_call": "assistant",
}
_LEARN_FLAGS = "weight", "loss_weight", "loss", "train", "training"
_SCHEMAS = "function", "parameters", "properties"
_PLAIN = {"role", "content"}


def read_message(given: Any) -> tuple[Message, bool]:
    """Returns a message as chat templates take it, and whether it is to be learned."""
    if type(given) is dict and is_plain(given) and given["role"] in ("user", "assistant"):
        role, content = given["role"], given["content"]
        if content is not None:  # Most messages are of this kind, and need none of the rest.
            return {"role": role, "content": text_of("content", content)}, role == "assistant"
    given = _if_json("A message", given)  # As pandas reads a column of JSON.
    if not isinstance(given, Mapping):
        raise ValueError(
            f"A message is a {type(given).__name__}. Give it a role and content, or {USE_CONVERT}."
        )
    message = {key: x for key, x in given.items() if x is not None}
    name, content = message.pop("role", None), message.pop("content", None)
    name, content = message.pop("from", name), message.pop("value", content)
    if name is None:
        raise ValueError(
            f"A dict with the keys {list(given)[:8]} stands where a message belongs, and has no "
            f'"role". To learn it as text, write it with json.dumps, or {USE_CONVERT}.'
        )
    if (role := _ROLES.get(name := str(name).strip().lower())) is None:
        raise ValueError(
            f"The role {name!r} is unknown. Use one of {list(_ROLES)}, or {USE_CONVERT}."
        )
    is_learned = role == "assistant" and not message.pop("masked", False)
    for key in _LEARN_FLAGS if message else ():
        flag = message.pop(key, 1)
        if flag not in (0, 1):
            raise ValueError(f'"{key}" is {flag!r}. Use true or false, or {USE_CONVERT}.')
        is_learned &= bool(flag)
    if name == "function_call":
        message["tool_calls"], content = _calls_in(content), ""
    if calls := message.pop("tool_calls", None):  # Templates take even an empty list for a call.
        message["tool_calls"] = parsed_list('"tool_calls"', calls)
    may_be_empty = calls or not (is_learned or role == "user")
    text = "" if may_be_empty and not content else text_of("content", content)
    return {"role": role, "content": text, **message}, is_learned


def is_plain(message: Message) -> bool:
    return message.keys() == _PLAIN


def is_image_part(x: Any) -> bool:
    if not isinstance(x, Mapping):
        return False
    is_bare = x.get("image") is not None and x.keys().isdisjoint({"type", "role", "from"})
    return is_bare or x.get("type") in ("image", "image_url", "input_image")


def _calls_in(content: Any) -> list[dict[str, Any]]:
    """Reads ShareGPT's form of tool calls: one or several, as JSON."""
    calls = from_json("A function_call", content)
    calls = calls if isinstance(calls, list) else [calls]
    if not (calls and all(isinstance(call, Mapping) and "name" in call for call in calls)):
        raise ValueError(f'A function_call has no "name". Give it one, or {USE_CONVERT}.')
    return [{"type": "function", "function": {"arguments": {}, **call}} for call in calls]


def from_json(name: str, x: Any) -> Any:
    """Parses a string, as which a table holds a list or a dict."""
    try:
        return json.loads(x) if isinstance(x, str) else x
    except (ValueError, RecursionError):
        raise ValueError(f"{name} is not JSON. Write it as JSON, or {USE_CONVERT}.") from None


def parsed_list(name: str, given: Any) -> Any:
    """Reads tools or calls. A table may hold the whole list as JSON, or each of its entries."""
    if isinstance(given, str):
        return from_json(name, given)
    given = without_nulls(given)
    return [_if_json(name, x) for x in given] if isinstance(given, list) else given


def with_parsed_schemas(tool: Any) -> Any:
    """pandas leaves as JSON each part of a tool's schema that differs between tools."""
    if not isinstance(tool, Mapping):
        return tool
    parsed = dict(tool)
    for key in parsed.keys() & _SCHEMAS:
        parsed[key] = with_parsed_schemas(_if_json(f'"{key}"', parsed[key]))
    return parsed


def _if_json(name: str, x: Any) -> Any:
    return from_json(name, x) if isinstance(x, str) and x.startswith(('{"', "{}")) else x


def without_nulls(x: Any) -> Any:
    """A table gives each tool and each call the keys of all the others, with null."""
    if isinstance(x, Mapping):
        return {key: without_nulls(value) for key, value in x.items() if value is not None}
    return list(map(without_nulls, x)) if isinstance(x, list) else x


def text_of(name: str, value: Any) -> str:
    if isinstance(value, list):  # OpenAI's parts.
        if not all(isinstance(x, Mapping) and isinstance(x.get("text"), str) for x in value):
            raise (NeedsProcessor if any(map(is_image_part, value)) else ValueError)(
                f'"{name}" has a part that is not text. Remove it, or {USE_CONVERT}.'
            )
        value = "".join(part["text"] for part in value)
    if not isinstance(value, str) or not value.strip():
        shown = json.dumps(value, default=repr)[:40]
        raise ValueError(f'"{name}" is {shown}. Give it some text, or {USE_CONVERT}.')
    return value
