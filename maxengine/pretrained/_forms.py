"""Turns the forms that public data sets have into conversations.

Whatever would not reach the model, or would be learned against its label, is refused.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

Message: TypeAlias = dict[str, Any]

MOST_MESSAGES = 2000
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **{"human": "user", "gpt": "assistant", "model": "assistant", "observation": "tool"},
}
_PROMPTS = "prompt", "instruction", "question"
_ANSWERS = "completion", "output", "response", "answer"
_NOT_TEXT = "image", "images", "audio", "audios", "video", "videos", "functions", "function_call"
_LEARN_FLAGS = "weight", "loss", "train", "training"


class Conversation(NamedTuple):
    """Messages for a chat template, which of them to learn, and the template's options."""

    messages: list[Message]
    learned: list[bool]
    options: dict[str, Any]


Turns: TypeAlias = list[tuple[Message, bool]]


def conversations_in(record: Any) -> list[Conversation]:
    """Returns an example's one conversation, or its chosen and its rejected one."""
    record = _fields_of(record)
    if record.get("label") in (False, "false", "False") or record.get("weight", 1) != 1:
        raise ValueError(
            'Its "label" or "weight" says that it should not be learned as the others are, and it '
            "would be. Leave such examples out."
        )
    if "preferred_output" in record:  # OpenAI's form.
        answers = {
            "chosen": record["preferred_output"],
            "rejected": record.get("non_preferred_output"),
        }
        record = _fields_of(record.get("input")) | answers
    if "chosen" in record or "rejected" in record:
        return [_finished(record, turns) for turns in _pair(record)]
    answer = _only_one_of(record, _ANSWERS)
    if answer is not None and not _is_in_the_dialogue(record, answer):
        return [_finished(record, _joined(_prompt(record), _turns(record, answer, "assistant")))]
    if not {"messages", "conversations"} & record.keys():
        raise ValueError(
            f"It has the fields {list(record)}. Give it messages, a prompt and a completion, an "
            "instruction and an output, conversations, or chosen and rejected."
        )
    return [_finished(record, _dialogue(record))]


def prompt_in(record: Any) -> Conversation:
    """Returns the messages that a model is to answer. A reference answer is left for the reward."""
    record = {"prompt": record} if isinstance(record, str | list) else _fields_of(record)
    turns = _prompt(record)
    while turns and turns[-1][0]["role"] == "assistant":
        turns.pop()
    if not turns:
        raise ValueError(f'It has the fields {list(record)}. Give it a "prompt" or "messages".')
    return _conversation(record, turns)


def _is_in_the_dialogue(record: dict[str, Any], key: str) -> bool:
    """Many sets repeat the last message, or its final result, in a column of its own."""
    if not {"messages", "conversations"} & record.keys():
        return False
    last, _ = _dialogue(record)[-1]
    return last["role"] == "assistant" and str(record.get(key)).strip() in last["content"]


def _without_nulls(x: Any) -> Any:
    """A table gives each tool and each call the keys of all the others, with null."""
    if isinstance(x, Mapping):
        return {key: _without_nulls(value) for key, value in x.items() if value is not None}
    return list(map(_without_nulls, x)) if isinstance(x, list) else x


def _fields_of(record: Any) -> dict[str, Any]:
    if not isinstance(record, Mapping):
        raise ValueError(f"It is a {type(record).__name__}. Make each example a JSON object.")
    # A table that is saved as JSON has null in every column that a row does not use.
    fields = {key: x for key, x in record.items() if x is not None}
    for key in _NOT_TEXT:
        if fields.get(key):
            raise ValueError(
                f'"{key}" would not reach the model. Remove it, or use text and tools.'
            )
    return fields


def _only_one_of(record: dict[str, Any], keys: tuple[str, ...]) -> str | None:
    found = [key for key in keys if record.get(key, "") != ""]
    if any(record[key] != record[found[0]] for key in found[1:]):
        raise ValueError(f"It has {found}, and only one would reach the model. Keep one.")
    return next(iter(found), next((key for key in keys if key in record), None))


def _text(name: str, value: Any) -> str:
    if isinstance(value, list):  # OpenAI's parts.
        if not all(isinstance(x, Mapping) and isinstance(x.get("text"), str) for x in value):
            raise ValueError(f'"{name}" has a part that is not text. Remove it.')
        value = "".join(part["text"] for part in value)
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f'"{name}" is {json.dumps(value, default=repr)[:40]}. Give it some text.')
    return value


def _message(given: Any) -> tuple[Message, bool]:
    message = _fields_of(given)
    role, content = message.pop("role", None), message.pop("content", None)
    role, content = message.pop("from", role), message.pop("value", content)
    if not isinstance(role, str) or role not in _ROLES:
        raise ValueError(f"The role {role!r} is unknown. Use one of {list(_ROLES)}.")
    is_learned = _ROLES[role] == "assistant" and not message.pop("masked", False)
    for key in _LEARN_FLAGS:
        flag = message.pop(key, 1)
        if flag not in (0, 1):
            raise ValueError(f'"{key}" is {flag!r}. Use true or false, or 1 or 0.')
        is_learned &= bool(flag)
    if calls := message.pop("tool_calls", None):  # Templates take even an empty list for a call.
        message["tool_calls"] = _without_nulls(calls)
    may_be_empty = message.get("tool_calls") or not (is_learned or _ROLES[role] == "user")
    text = "" if may_be_empty and not content else _text("content", content)
    return {"role": _ROLES[role], "content": text, **message}, is_learned


def _turns(record: dict[str, Any], key: str, role: str) -> Turns:
    """Reads a field that holds messages, or else the text of one with this role."""
    given = record.get(key)
    if isinstance(given, Mapping):
        return [_message(given)]
    if not (isinstance(given, list) and given):
        return [({"role": role, "content": _text(key, given)}, role == "assistant")]
    if len(given) > MOST_MESSAGES:
        raise ValueError(f"It has over {MOST_MESSAGES:,} messages. Split it.")
    return [_message(each) for each in given]


def _dialogue(record: dict[str, Any]) -> Turns:
    key = _only_one_of(record, ("messages", "conversations"))
    assert key is not None
    if not isinstance(record[key], list):
        raise ValueError(f'"{key}" must be a list of objects with a role and content.')
    turns, prompt = _turns(record, key, "user"), record.get("prompt")
    if isinstance(prompt, str) and all(prompt.strip() not in m["content"] for m, _ in turns):
        raise ValueError(f'"prompt" is not among its "{key}", and would be lost. Keep one.')
    return turns


def _prompt(record: dict[str, Any]) -> Turns:
    if {"messages", "conversations"} & record.keys():
        return _unlearned(_dialogue(record))
    key = _only_one_of(record, _PROMPTS)
    extra = _only_one_of(record, ("input", "context"))
    if key is None:
        return [] if extra is None else _unlearned(_turns(record, extra, "user"))
    turns = _turns(record, key, "user")
    if extra is not None and record[extra] != "":  # Alpaca's, or Dolly's.
        turns[-1][0]["content"] += "\n\n" + _text(extra, record[extra])
    earlier: Turns = []
    for pair in record.get("history", ()):
        if not (isinstance(pair, list) and len(pair) == 2):
            raise ValueError('"history" must be a list of [prompt, answer].')
        roles = zip(("user", "assistant"), pair, strict=True)
        earlier += [_message({"role": role, "content": text}) for role, text in roles]
    return _unlearned(earlier + turns)


def _unlearned(turns: Turns) -> Turns:
    return [(message, False) for message, _ in turns]


def _joined(prompt: Turns, answer: Turns) -> Turns:
    """Puts an answer after its prompt, unless it is a whole conversation that repeats that."""
    if answer[0][0]["role"] == "assistant":
        if prompt and prompt[-1][0]["role"] == "assistant":
            raise ValueError("Its prompt ends with an answer, and it has another. Keep one.")
        return prompt + answer
    messages = [message for message, _ in answer]
    if any(message not in messages for message, _ in prompt):
        raise ValueError('Its answer has another prompt than "prompt". Keep one.')
    end = max((messages.index(message) + 1 for message, _ in prompt), default=0)
    return _unlearned(answer[:end]) + answer[end:]


def _pair(record: dict[str, Any]) -> list[Turns]:
    answers = [_turns(record, key, "assistant") for key in ("chosen", "rejected")]
    are_whole = answers[0][0][0]["role"] != "assistant"
    if are_whole:  # Such sets may repeat the chosen conversation as "messages".
        record = {key: x for key, x in record.items() if key != "messages"}
    prompt = _prompt(record)
    if _is_in_the_dialogue(record, "chosen"):
        prompt.pop()
    chosen, rejected = (_joined(prompt, answer) for answer in answers)
    shared = 0  # The turns that both have are the prompt, and all after them are the answers.
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared][0] == rejected[shared][0]:
        shared += 1
    if not shared:
        raise ValueError('"chosen" and "rejected" share no prompt. Give the pair one.')
    return [_unlearned(turns[:shared]) + turns[shared:] for turns in (chosen, rejected)]


def _finished(record: dict[str, Any], turns: Turns) -> Conversation:
    roles = [message["role"] for message, _ in turns]
    if not any(is_learned for _, is_learned in turns) or turns[0][1]:
        raise ValueError(
            f"Its roles are {roles[:8]}. Give it an assistant's message to learn, after a prompt."
        )
    return _conversation(record, turns)


def _conversation(record: dict[str, Any], turns: Turns) -> Conversation:
    system = _only_one_of(record, ("system", "system_prompt"))
    if system is not None and record[system] != "":
        message = {"role": "system", "content": _text(system, record[system])}
        if turns[0][0]["role"] != "system":
            turns = [(message, False), *turns]
        elif turns[0][0] != message:
            raise ValueError(f'It has both "{system}" and another system message. Keep one.')
    options = _fields_of(record.get("chat_template_kwargs", {}))
    if {"chat_template", "tokenize", "add_generation_prompt"} & options.keys():
        raise ValueError('"chat_template_kwargs" may hold only variables of the template.')
    for key in "tools", "documents":
        given = record.get(key) or []
        if parsed := json.loads(given) if isinstance(given, str) else _without_nulls(given):
            options[key] = parsed
    return Conversation([m for m, _ in turns], [is_learned for _, is_learned in turns], options)
