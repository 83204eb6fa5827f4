"""Refuses the parts of a conversation that a chat template would silently leave out."""

import re
from collections.abc import Callable
from typing import Any

from maxengine.pretrained.data.columns import USE_CONVERT
from maxengine.pretrained.data.forms import Conversation
from maxengine.pretrained.data.messages import REASONING, Message

_FOR_THE_MODEL = "content", *REASONING, "refusal"
_KNOWN = {*_FOR_THE_MODEL, "role", "name", "tool_calls", "tool_call_id", "id"}


def refuse_unknown_fields(messages: list[Message], template: str) -> None:
    """Raises on a message's field that neither this package nor the template knows."""
    for message in messages:
        for key in message.keys() - _KNOWN:
            is_read = re.search(rf"""[.'"]{re.escape(str(key))}\b""", template)
            if message[key] not in ("", [], {}) and not is_read:
                raise ValueError(
                    f'A message has the field "{key}", which would not reach the model. Remove '
                    f"it, or {USE_CONVERT}."
                )


def refuse_what_is_dropped(
    conversation: Conversation, write: Callable[[Conversation], str]
) -> None:
    """Adds a marker to each field, and looks for all of them in what `write` returns."""
    messages, learned, options = conversation
    markers: dict[str, str] = {}

    def marker(name: str) -> str:
        markers[text := f"marker{len(markers) + 1}x"] = name
        return text

    probe = Conversation([_marked(message, marker) for message in messages], learned, options)
    written = write(probe)
    found = set(re.findall(r"marker\d+x", written))
    lost = [name for text, name in markers.items() if text not in found]
    for key in sorted({"tools", "documents"} & options.keys()):
        if write(probe._replace(options={k: x for k, x in options.items() if k != key})) == written:
            lost.append(f'"{key}"')
    if lost:
        raise ValueError(
            f"The chat template drops {lost[0]}, which would never reach the model. Move it into "
            "a message's text with convert=, or set tokenizer.chat_template to another template."
        )


def _marked(message: Message, marker: Callable[[str], str]) -> Message:
    role, marked = message["role"], dict(message)
    for key in *_FOR_THE_MODEL, *(["name"] if role != "tool" else []):
        if message.get(key):
            marked[key] = marker(f'the "{key}" of a message of the role "{role}"')
    if role == "assistant" and "</think>" in message["content"]:
        marked["content"] = f"<think>Reasons.</think>{marked['content']}"
    if message.get("tool_calls"):
        marked["tool_calls"] = [
            _marked_call(call, marker('"tool_calls"')) for call in message["tool_calls"]
        ]
    return marked


def _marked_call(call: Any, name: str) -> Any:
    if not isinstance(call, dict):
        return name
    if isinstance(call.get("function"), dict):
        return call | {"function": call["function"] | {"name": name}}
    return call | {"name": name}
