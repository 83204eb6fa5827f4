"""Reads conversations, and turns them into tokens with the model's own chat template."""

import json
import os
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # Its tokenizers need no PyTorch.

Message = dict[str, Any]
Row = dict[str, list[Any]]  # "tokens", and in "loss_mask" which of them to learn.
ROLES = "system", "developer", "user", "assistant", "tool"


def text_field(place: str, record: dict[str, Any], name: str) -> str:
    if not isinstance(value := record.get(name), str) or not value.strip():
        found = f"is {json.dumps(value)[:40]}" if name in record else f"is not among {list(record)}"
        raise SystemExit(f'{place}: "{name}" {found}. Give it some text.')
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise SystemExit(f'{place}: "{name}" has half a surrogate pair. Remove it.') from error
    return value


def exchange(prompt: str, answer: str) -> list[Message]:
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]


def messages_in(place: str, record: dict[str, Any], name: str, role: str | None) -> list[Message]:
    """Reads a field that is a list of messages, or else the text of one with this `role`."""
    given = record.get(name)
    if role is not None and not (isinstance(given, list) and given):
        return [{"role": role, "content": text_field(place, record, name)}]
    if not isinstance(given, list) or not all(isinstance(message, dict) for message in given):
        raise SystemExit(f'{place}: "{name}" must be a list of objects with role and content.')
    # A table saved as JSON has null in every column that a message does not use.
    messages = [{key: x for key, x in message.items() if x is not None} for message in given]
    for message in messages:
        if text_field(place, message, "role") not in ROLES:
            raise SystemExit(
                f'{place}: the role "{message["role"]}" is unknown. Use one of {ROLES}.'
            )
        if message.get("weight", 1) not in (0, 1):
            raise SystemExit(f'{place}: "weight" is {message["weight"]!r}. Use 0 or 1.')
        if not message.get("tool_calls") or message.setdefault("content", ""):
            text_field(place, message, "content")
    return messages


def conversation(place: str, record: dict[str, Any], answer: str) -> list[Message]:
    """Reads a line's prompt and its field `answer`. The first message carries any `tools`."""
    if answer == "messages":
        prompt, reply = [], messages_in(place, record, answer, None)
    else:
        is_whole = isinstance(record.get(answer), list) and record.get("prompt") is None
        prompt = [] if is_whole else messages_in(place, record, "prompt", "user")
        reply = messages_in(place, record, answer, "assistant")
        if reply[0]["role"] != "assistant":  # It repeats the prompt, and ends with the answer.
            if prompt and [m for m in prompt if m not in reply]:
                raise SystemExit(f'{place}: "{answer}" has another prompt than "prompt". Keep one.')
            prompt, reply = reply[:-1], reply[-1:]
    messages = [m | {"weight": 0} if m["role"] == "assistant" else m for m in prompt] + reply
    if record.get("system") and all(message["role"] != "system" for message in messages):
        messages.insert(0, {"role": "system", "content": text_field(place, record, "system")})
    elif record.get("system") and record["system"] != messages[0]["content"]:
        raise SystemExit(f'{place}: there is both a "system" field and a system message. Keep one.')
    roles = [message["role"] for message in messages]
    if not any(map(is_learned, messages)) or roles[0] == "assistant":
        raise SystemExit(
            f"{place}: the roles are {roles}. Give it an assistant's message after a prompt, "
            "with a weight that is not 0."
        )
    if record.get("tools"):
        messages[0] = messages[0] | {"tools": record["tools"]}
    return messages


def is_learned(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight", 1) != 0


class Chat:
    """A model's tokenizer and chat template."""

    def __init__(self, folder: Path) -> None:
        from transformers import AutoTokenizer

        self.tokenizer: Any = AutoTokenizer.from_pretrained(folder)
        if not self.tokenizer.chat_template:
            raise SystemExit(f"{folder} has no chat template. Use an instruction-tuned model.")
        self.end: int = self.tokenizer.eos_token_id

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def render(self, messages: list[Message], *, to_answer: bool = False) -> str:
        options = {"tools": messages[0].get("tools"), "add_generation_prompt": to_answer}
        return self.tokenizer.apply_chat_template(messages, tokenize=False, **options)

    def prompt(self, question: str) -> list[int]:
        return self.encode(self.render([{"role": "user", "content": question}], to_answer=True))

    def rows(self, place: str, messages: list[Message], max_length: int) -> list[Row]:
        """Tokenizes a conversation. Each answer is learned, up to and with its end token.

        A template may rewrite earlier turns, as by dropping their thinking. Such an answer starts
        a row of its own, with the context that the model would really be given.
        """
        try:
            self._check_nothing_is_dropped(place, messages)
            turns = [
                (self.render(messages[:index], to_answer=True), self.render(messages[: index + 1]))
                for index, message in enumerate(messages)
                if is_learned(message)
            ]
        except (TemplateError, TypeError, ValueError) as error:
            raise SystemExit(f"{place}: the model's chat template refuses it: {error}") from error
        rows, done = list[Row](), ""
        for before, after in turns:
            if not after.startswith(before):
                raise SystemExit(
                    f"{place}: the template starts an answer with {before[-30:]!r}, and does not "
                    "write this one so. Use the form of answer that the model expects."
                )
            if not rows or not before.startswith(done):
                rows, done = [*rows, {"tokens": [], "loss_mask": []}], ""
            context, answer = self.encode(before[len(done) :]), self.encode(after[len(before) :])
            trailing = answer[::-1].index(self.end) if self.end in answer else 0
            rows[-1]["tokens"] += context + answer
            rows[-1]["loss_mask"] += [False] * len(context) + [True] * (len(answer) - trailing)
            rows[-1]["loss_mask"] += [False] * trailing
            done = after
        return [_cut(place, row, max_length) for row in rows]

    def _check_nothing_is_dropped(self, place: str, messages: list[Message]) -> None:
        for key in "tools", "tool_calls":
            without = [{k: x for k, x in message.items() if k != key} for message in messages]
            if any(m.get(key) for m in messages) and self.render(without) == self.render(messages):
                raise SystemExit(
                    f'{place}: the model\'s chat template ignores "{key}". Remove them, or use a '
                    "model that was made for tools."
                )


def _cut(place: str, row: Row, max_length: int) -> Row:
    if not any(row["loss_mask"][:max_length]):
        raise SystemExit(
            f"{place}: the answer starts after {row['loss_mask'].index(True)} tokens, so none of "
            f"it is within --max-length {max_length}. Raise that, or shorten the prompt."
        )
    if len(row["tokens"]) > max_length:
        print(f"{place}: cut from {len(row['tokens'])} tokens to --max-length {max_length}.")
    return {key: x[:max_length] for key, x in row.items()}
