"""Turns the forms that public data sets have into conversations.

Whatever would not reach the model, or would be learned against its label, is refused.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from maxengine.pretrained.data import columns
from maxengine.pretrained.data.columns import USE_CONVERT, fields_of
from maxengine.pretrained.data.messages import (
    Message,
    from_json,
    is_plain,
    parsed_list,
    read_message,
    text_of,
    with_parsed_schemas,
)

MOST_MESSAGES = 2000
# Beside a prompt for rollouts, these are for the reward.
_FOR_THE_REWARD = "solution", "ground_truth", "target", "reference", "tests", "reward_model"
LOOKS_LIKE_MESSAGES = re.compile(
    r"""\s*\[\s*\{.*?['"](role|from)['"]\s*:\s*['"](system|user|human|assistant|gpt)['"]""",
    re.DOTALL | re.IGNORECASE,
)

Turns: TypeAlias = list[tuple[Message, bool]]  # Each message, and whether it is learned.


class Conversation(NamedTuple):
    """Messages for a chat template, which of them to learn, and the template's options."""

    messages: list[Message]
    learned: list[bool]
    options: dict[str, Any]


class Example(NamedTuple):
    """What a record says.

    Attributes:
      conversations: One, or a chosen and a rejected one.
      is_plain_text: Whether it was given as strings, and so needs no chat template.
      unused: The columns that were not read.
      prefill: How the answer to a prompt starts.
    """

    conversations: list[Conversation]
    is_plain_text: bool
    unused: set[str]
    prefill: str = ""


def example_in(record: Any) -> Example:
    """Reads a record to learn from."""
    fields = fields_of({"messages": record} if isinstance(record, list) else record)
    is_bad = str(fields.get("label")).lower() == "false" or fields.get("label") in (0, "0")
    if is_bad or fields.get("weight", 1) not in (1, "1", "1.0", ""):
        raise ValueError(
            'Its "label" or "weight" says that it should not be learned as the others are, and it '
            "would be. Pass convert=, and have that return None for such examples."
        )
    unused, read = fields.keys() - columns.CHAT, fields
    if "preferred_output" in fields:  # OpenAI's form.
        read = fields_of(fields.get("input"))
        read["chosen"] = fields["preferred_output"]
        read["rejected"] = fields.get("non_preferred_output")
    answer = None
    if "chosen" in read or "rejected" in read:
        each = _pair(read)
        unused |= read.keys() & set(columns.ANSWERS)
    elif (answer := _one_of(read, columns.ANSWERS)) and not _ends_the_dialogue(read, answer):
        each = [_joined(_prompt(read), _turns(read, answer, "assistant"))]
    elif _has_dialogue(read):
        each, answer = [_dialogue(read)], None
    else:
        remedy = "use text_batches" if "text" in read else "give it messages"
        raise ValueError(
            f"It has the fields {list(read)}, which are no known form: messages, a prompt and a "
            f"completion, or chosen and rejected. Rename them, {remedy}, or {USE_CONVERT}."
        )
    _refuse_guesses(fields, answer)
    return Example([_with_an_answer(read, x) for x in each], _is_plain_text(read), unused)


def prompt_in(record: Any) -> Example:
    """Reads the messages that a model is to answer.

    An assistant's message at the end of a prompt is the start of the answer. At the end of a whole
    conversation, in "messages", it is a reference answer, which is left for the reward.
    """
    fields = {"prompt": record} if isinstance(record, str | list) else fields_of(record)
    turns, answers = _prompt(fields), list[Message]()
    while turns and turns[-1][0]["role"] == "assistant":
        answers.append(turns.pop()[0])
    started = [] if _has_dialogue(fields) else answers
    if len(started) > 1 or not all(map(is_plain, started)):
        raise ValueError(
            "Its prompt ends with more of an answer than one text, which is all that can be "
            f"continued. Keep one message, with only a role and content, or {USE_CONVERT}."
        )
    if not turns:
        raise ValueError(
            f'It has the fields {list(fields)}. Give it a "prompt" or "messages", or {USE_CONVERT}.'
        )
    _refuse_guesses(fields, None, _FOR_THE_REWARD)
    prefill = started[0]["content"] if started else ""
    return Example([_conversation(fields, turns)], _is_plain_text(fields), set(), prefill)


def prompt_before_answer(record: Any) -> Example:
    """Reads a record to learn from, and holds back its last answer."""
    example = example_in(record)
    messages, _, options = example.conversations[0]
    roles = [message["role"] for message in messages]
    end = len(roles) - roles[::-1].index("assistant")
    while end and roles[end - 1] == "assistant":
        end -= 1
    if not end:
        raise ValueError("It has no message before its answer, and so no prompt. Remove it.")
    return example._replace(conversations=[Conversation(messages[:end], [False] * end, options)])


def _refuse_guesses(
    fields: dict[str, Any], answer: str | None, allowed: tuple[str, ...] = ()
) -> None:
    read = [answer]
    if not _has_dialogue(fields):
        read = [_one_of(fields, columns.PROMPTS), _one_of(fields, columns.EXTRA_INPUTS), answer]
    columns.refuse_guesses(fields, [name for name in read if name in columns.GUESSED], allowed)


def _has_dialogue(fields: dict[str, Any]) -> bool:
    return bool(fields.get("messages") or fields.get("conversations"))


def _is_plain_text(fields: dict[str, Any]) -> bool:
    return not any(isinstance(x, list) and x for key, x in fields.items() if key in columns.CHAT)


def _ends_the_dialogue(fields: dict[str, Any], key: str) -> bool:
    """Many sets repeat the last message, or its final result, in a column of its own."""
    if not _has_dialogue(fields):
        return False
    last, _ = _dialogue(fields)[-1]
    return last["role"] == "assistant" and str(fields.get(key)).strip() in last["content"]


def _one_of(fields: dict[str, Any], keys: tuple[str, ...]) -> str | None:
    """Returns which of several names for one thing the record uses."""
    present = [key for key in keys if key in fields]
    if len(present) < 2:
        return present[0] if present else None
    filled = [key for key in present if fields[key] not in ("", [])]
    if any(fields[key] != fields[filled[0]] for key in filled[1:]):
        raise ValueError(
            f"It has {filled}, and only one would reach the model. Keep one, or {USE_CONVERT}."
        )
    return (filled or present)[0]


def _turns(fields: dict[str, Any], key: str, role: str) -> Turns:
    """Reads a field that holds messages, or else the text of one with this role."""
    given = fields.get(key)
    if isinstance(given, str) and (key in columns.DIALOGUES or LOOKS_LIKE_MESSAGES.match(given)):
        given = fields[key] = from_json(f'"{key}"', given)
    if isinstance(given, Mapping):
        return [read_message(given)]
    if not (isinstance(given, list) and given):
        return [({"role": role, "content": text_of(key, given)}, role == "assistant")]
    if len(given) > MOST_MESSAGES:
        raise ValueError(f"It has over {MOST_MESSAGES:,} messages. Split it.")
    return list(map(read_message, given))


def _dialogue(fields: dict[str, Any]) -> Turns:
    key = _one_of(fields, columns.DIALOGUES)
    assert key is not None
    turns = _turns(fields, key, "user")
    if from_json('"history"', fields.get("history") or []):
        raise ValueError(f'"history" would be lost beside "{key}". Keep one, or {USE_CONVERT}.')
    for name in fields.keys() & {*columns.PROMPTS, *columns.EXTRA_INPUTS}:
        text = fields[name]
        if isinstance(text, str) and all(text.strip() not in m["content"] for m, _ in turns):
            raise ValueError(
                f'"{name}" is not among its "{key}", and would be lost. Keep one, or {USE_CONVERT}.'
            )
    return turns


def _prompt(fields: dict[str, Any]) -> Turns:
    if _has_dialogue(fields):
        return _unlearned(_dialogue(fields))
    key, extra = _one_of(fields, columns.PROMPTS), _one_of(fields, columns.EXTRA_INPUTS)
    if key is None:
        key, extra = extra, None
    if key is None:
        return []
    turns = _turns(fields, key, "user")
    if extra is not None and fields[extra] != "":  # Alpaca's, or Dolly's.
        turns[-1][0]["content"] += "\n\n" + text_of(extra, fields[extra])
    earlier: Turns = []
    for pair in from_json('"history"', fields.get("history") or []):
        if not (isinstance(pair, list) and len(pair) == 2):
            raise ValueError(f'Make "history" a list of [prompt, answer], or {USE_CONVERT}.')
        roles = zip(("user", "assistant"), pair, strict=True)
        earlier += [read_message({"role": role, "content": text}) for role, text in roles]
    return _unlearned(earlier + turns)


def _unlearned(turns: Turns) -> Turns:
    return [(message, False) for message, _ in turns]


def _joined(prompt: Turns, answer: Turns) -> Turns:
    """Puts an answer after its prompt, unless it is a conversation that repeats the prompt."""
    if answer[0][0]["role"] == "assistant":
        if prompt and prompt[-1][0]["role"] == "assistant":
            raise ValueError(
                f"Its prompt ends with an answer, and it has another. Keep one, or {USE_CONVERT}."
            )
        return prompt + answer
    messages = [message for message, _ in answer]
    if any(message not in messages for message, _ in prompt):
        raise ValueError(f'Its answer has another "prompt". Keep one, or {USE_CONVERT}.')
    end = max((messages.index(message) + 1 for message, _ in prompt), default=0)
    return _unlearned(answer[:end]) + answer[end:]


def _pair(fields: dict[str, Any]) -> list[Turns]:
    answers = [_turns(fields, key, "assistant") for key in ("chosen", "rejected")]
    if answers[0][0][0]["role"] != "assistant":  # Such sets may repeat the chosen as "messages".
        fields = {key: x for key, x in fields.items() if key != "messages"}
    prompt = _prompt(fields)
    if _ends_the_dialogue(fields, "chosen"):
        prompt.pop()
    chosen, rejected = (_joined(prompt, answer) for answer in answers)
    shared = 0  # The turns that both have are the prompt, and all after them are the answers.
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared][0] == rejected[shared][0]:
        shared += 1
    if not shared:
        raise ValueError(f'"chosen" and "rejected" share no prompt. Add one, or {USE_CONVERT}.')
    return [_unlearned(turns[:shared]) + turns[shared:] for turns in (chosen, rejected)]


def _with_an_answer(fields: dict[str, Any], turns: Turns) -> Conversation:
    if not any(is_learned for _, is_learned in turns) or turns[0][1]:
        roles = [message["role"] for message, _ in turns[:8]]
        raise ValueError(
            f"Its roles are {roles}. Give it an assistant's message to learn, after a prompt, or "
            f"{USE_CONVERT}."
        )
    return _conversation(fields, turns)


def _conversation(fields: dict[str, Any], turns: Turns) -> Conversation:
    system = _one_of(fields, columns.SYSTEMS)
    if system is not None and fields[system] != "":
        message = {"role": "system", "content": text_of(system, fields[system])}
        if turns[0][0]["role"] != "system":
            turns = [(message, False), *turns]
        elif turns[0][0] != message:
            raise ValueError(
                f'It has both "{system}" and another system message. Keep one, or {USE_CONVERT}.'
            )
    messages, learned = zip(*turns, strict=True)
    return Conversation(list(messages), list(learned), _template_options(fields))


def _template_options(fields: dict[str, Any]) -> dict[str, Any]:
    options = {}
    if given := fields.get("chat_template_kwargs"):
        options = fields_of(from_json('"chat_template_kwargs"', given))
        if {"chat_template", "tokenize", "add_generation_prompt"} & options.keys():
            raise ValueError('"chat_template_kwargs" may hold only variables of the template.')
    for key in "tools", "documents":
        if given := fields.get(key):
            parsed = parsed_list(f'"{key}"', given)
            options |= {key: parsed} if parsed else {}
    if isinstance(tools := options.get("tools"), list):
        options["tools"] = tools = list(map(with_parsed_schemas, tools))
    if "conversations" in fields and isinstance(tools, list):
        # ShareGPT lists bare functions, and templates expect OpenAI's wrapper around each.
        is_bare = [isinstance(tool, Mapping) and "function" not in tool for tool in tools]
        if all(is_bare):
            options["tools"] = [{"type": "function", "function": tool} for tool in tools]
    return options
