"""Writes conversations with a model's own chat template, and says which characters to learn."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from jinja2 import TemplateError

from maxengine.pretrained._forms import Conversation, Message
from maxengine.pretrained._spelling import Spelling

# The fields of a message that are meant for the model. Others, such as ids, are for bookkeeping.
_FOR_THE_MODEL = "content", "reasoning_content", "reasoning", "thinking", "refusal"
_PLAIN = {"role", "content"}


class Text(NamedTuple):
    """A row of text, and the spans of its characters that are learned.

    Attributes:
      is_respelled: Whether its special tokens have other spellings, since a message has theirs.
    """

    text: str
    spans: list[tuple[int, int]]
    is_respelled: bool


class Template:
    def __init__(self, tokenizer: Any) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise TypeError(
                f"tokenizer is a {type(tokenizer).__name__}. Pass the model's own, from "
                "transformers.AutoTokenizer.from_pretrained."
            )
        if not tokenizer.chat_template:
            raise ValueError(
                "The tokenizer has no chat template. Use an instruction-tuned model's, or set "
                "tokenizer.chat_template, and later pass tokenizer= to export."
            )
        self._tokenizer, self.spelling = tokenizer, Spelling(tokenizer.backend_tokenizer)
        self._whole_forms: set[object] = set()
        self._wants_text_arguments: bool | None = None

    def prompt(self, conversation: Conversation) -> Text:
        """Returns the text after which the model answers."""
        conversation, finish, is_respelled = self._prepared(conversation)
        return Text(
            finish(self._render([conversation.messages], conversation, True)[0]), [], is_respelled
        )

    def rows(self, conversation: Conversation, longest: int) -> list[Text]:
        """Returns a conversation's rows. Past `longest` characters, later answers are left out.

        A template may rewrite earlier turns, as by dropping their thinking. Such an answer starts
        a row of its own, with the context that the model would really be given.
        """
        conversation, finish, is_respelled = self._prepared(conversation)
        rows: list[Text] = []
        befores, afters = self._around_answers(conversation, longest)
        for before, after in zip(map(finish, befores), map(finish, afters), strict=True):
            if not after.startswith(before):
                raise ValueError(
                    f"The template starts an answer with {before[-30:]!r}, and does not write this "
                    "one so. Use the form of answer that the model expects."
                )
            spans = rows.pop().spans if rows and before.startswith(rows[-1].text) else []
            # What follows the end token, such as a newline, is never sampled.
            rows.append(Text(after, [*spans, (len(before), len(after.rstrip()))], is_respelled))
        if not conversation.learned[-1]:
            whole = finish(self._render([conversation.messages], conversation, False)[0])
            if whole.startswith(rows[-1].text):
                rows[-1] = rows[-1]._replace(text=whole)
        return rows

    def _around_answers(self, conversation: Conversation, longest: float) -> list[list[str]]:
        """Returns the texts up to the start of each learned answer, and those up to its end."""
        messages, ends, size = conversation.messages, [], 0
        for index, (message, is_learned) in enumerate(
            zip(messages, conversation.learned, strict=True)
        ):
            size += len(message["content"])
            if is_learned:
                ends.append(index)
                if size > longest:  # Or the time would grow with the square of such a line.
                    break
        befores = self._render([messages[:end] for end in ends], conversation, True)
        return [befores, self._render([messages[: end + 1] for end in ends], conversation, False)]

    def _render(
        self, parts: list[list[Message]], whole: Conversation, to_answer: bool
    ) -> list[str]:
        try:
            return self._tokenizer.apply_chat_template(
                parts, tokenize=False, add_generation_prompt=to_answer, **whole.options
            )
        except (TemplateError, TypeError, ValueError, KeyError) as error:
            raise ValueError(f"The model's chat template refuses it: {error}") from None

    def _prepared(
        self, conversation: Conversation
    ) -> tuple[Conversation, Callable[[str], str], bool]:
        """Also returns what makes the template's text ready for the tokenizer."""
        messages = conversation.messages
        is_plain = not conversation.options and all(m.keys() == _PLAIN for m in messages)
        if not is_plain:
            messages = [self._with_arguments(message) for message in messages]
            conversation = conversation._replace(messages=messages)
        self._refuse_what_is_dropped(conversation)
        text = (
            "".join([m["content"] for m in messages])
            if is_plain
            else json.dumps(conversation, ensure_ascii=False, default=str)
        )
        if not self.spelling.is_in(text):
            return conversation, str, False
        messages, options = self.spelling.hide([messages, conversation.options])
        return Conversation(messages, conversation.learned, options), self.spelling.respell, True

    def _with_arguments(self, message: Message) -> Message:
        """Gives the arguments of tool calls the type with which the template encodes them once."""
        if not message.get("tool_calls"):
            return message
        calls = json.loads(json.dumps(message["tool_calls"]))
        for call in calls:
            function = call.get("function", call) if isinstance(call, dict) else {}
            if isinstance(function.get("arguments"), str):
                try:
                    function["arguments"] = json.loads(function["arguments"] or "{}")
                except (ValueError, RecursionError):
                    raise ValueError("A tool call's arguments are not JSON. Mend them.") from None
            if "arguments" in function and self._takes_arguments_as_text():
                function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        return message | {"tool_calls": calls}

    def _takes_arguments_as_text(self) -> bool:
        def writes_json(arguments: object) -> bool:
            function = {"name": "f", "arguments": arguments}
            call = {"id": "abcdefghi", "type": "function", "function": function, **function}
            messages: list[Message] = [
                {"role": "user", "content": "?"},
                {"role": "assistant", "content": "", "tool_calls": [call]},
            ]
            try:
                return '{"k": "v"}' in self._render([messages], Conversation([], [], {}), False)[0]
            except ValueError:
                return False

        if self._wants_text_arguments is None:
            self._wants_text_arguments = not writes_json({"k": "v"}) and writes_json('{"k": "v"}')
        return self._wants_text_arguments

    def _refuse_what_is_dropped(self, conversation: Conversation) -> None:
        """Puts a marker in each field, once for each form of conversation, and looks for them."""
        messages, learned, options = conversation
        form = *((m["role"], *(k for k in m if m[k])) for m in messages), *learned, *options
        if form in self._whole_forms:
            return
        markers: dict[str, str] = {}

        def marker(name: str) -> str:
            markers[text := f"marker{len(markers)}x"] = name
            return text

        marked = [_marked(message, marker) for message in messages]
        probe = Conversation(marked, learned, options)
        written = self._render([marked], probe, not any(learned))[0]
        if any(learned) and not all(text in written for text in markers):
            written += "".join(self._around_answers(probe, float("inf"))[1])
        lost = [name for text, name in markers.items() if text not in written]
        for key in {"tools", "documents"} & options.keys():
            without = probe._replace(options={k: x for k, x in options.items() if k != key})
            if self._render([marked], without, False) == self._render([marked], probe, False):
                lost.append(f'"{key}"')
        if lost:
            raise ValueError(
                f"The model's chat template drops {lost[0]}, which would never reach the model. "
                "Remove it, or use a model that was made for it."
            )
        self._whole_forms.add(form)


def _marked(message: Message, marker: Callable[[str], str]) -> Message:
    role, marked = message["role"], dict(message)
    for key in *_FOR_THE_MODEL, *(["name"] if role != "tool" else []):
        if message.get(key):
            marked[key] = marker(f'the "{key}" of a message of the role "{role}"')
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
