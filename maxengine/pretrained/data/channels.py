"""gpt-oss writes its reasoning, its calls and its answer in channels, and other models in tags.

Data, rewards and `chat` use the tags for every model, so this translates both ways.
"""

import json
import re

from maxengine.pretrained.data.messages import REASONING, Message

CHANNEL = "<|channel|>"
_BODY, _END, _NEXT = "<|message|>", "<|end|>", "<|start|>assistant"


def are_used_by(template: object) -> bool:
    return f"{CHANNEL}analysis{_BODY}" in str(template)


def with_thinking(message: Message) -> Message:
    """Moves an answer's reasoning to the field in which the template expects it."""
    if message["role"] != "assistant":
        return message
    thought, _, content = message["content"].rpartition("</think>")
    fields = map(message.get, REASONING)
    thoughts = filter(None, [*fields, thought.replace("<think>", "", 1).strip()])
    if not (thinking := "\n".join(dict.fromkeys(thoughts))):
        return message | {"content": content.lstrip() if thought else content}
    if message.get("tool_calls"):  # The template writes any text before a call as reasoning.
        thinking, content = f"{thinking}\n{content.strip()}".rstrip(), ""
    return message | {"content": content.lstrip(), "thinking": thinking}


def as_tags(turn: str) -> str:
    """Rewrites what the model has written, which may have been cut off anywhere.

    >>> as_tags("<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final"
    ...         "<|message|>Yes.")
    '<think>Hm.</think>Yes.'
    """
    if CHANNEL not in turn:
        return turn
    written = []
    for part in turn.split(_NEXT):
        header, _, body = part.partition(_BODY)
        text = body.removesuffix(_END)
        if called := re.search(r"to=(?:functions\.)?([^\s<]+)", header):
            call = f'{{"name": {json.dumps(called[1])}, "arguments": {text}}}'
            text = f"<tool_call>{call}</tool_call>"
        elif f"{CHANNEL}analysis" in header:
            text = "<think>" + text + "</think>" * (text != body)
        written.append(text)
    return "".join(written)
