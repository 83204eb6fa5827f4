"""Writes conversations with a model's own chat template, and says which characters to learn.

Each answer is learned after the very text that the model would be given at inference.
"""

import contextlib
import functools
import itertools
import json
import math
import os
import re
import uuid
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from maxengine.pretrained.data import channels, tags
from maxengine.pretrained.data.columns import USE_CONVERT
from maxengine.pretrained.data.dropped import refuse_unknown_fields, refuse_what_is_dropped
from maxengine.pretrained.data.encoder import Encoder
from maxengine.pretrained.data.forms import Conversation, Example
from maxengine.pretrained.data.frames import TEMPLATE_ERRORS, call_with, frames_of, in_parts
from maxengine.pretrained.data.messages import REASONING, Message, is_plain
from maxengine.pretrained.data.records import LONGEST, TOO_LONG
from maxengine.pretrained.data.turns import Turn, rows_of

_OPEN, _CLOSE, _MARKER = "<think>", "</think>", "marker0x"
_FEW_HEADERS = 16
_SHORTEST_MARKER = len("[/INST]")  # A prompt may end with a shorter one, such as "A:", by chance.
_AWKWARD = "Aa  \"b\" 'c' \\ {d} [e] > & /f\t\u00e9\u4e00\r\n\n\n# 1."
_SET_ANOTHER = "set tokenizer.chat_template to another template"


class Text(NamedTuple):
    """A row of text, and the spans of its characters that are learned.

    `Encoder` explains aliases, and `Draft` explains `shared`.
    """

    text: str
    spans: list[tuple[int, int]]
    has_aliases: bool
    shared: int = 0


def check_is_tokenizer(tokenizer: Any) -> None:
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise TypeError(
            f"tokenizer is a {type(tokenizer).__name__}. Pass model.tokenizer, model.processor "
            "for images or, if the model's folder has no tokenizer, one from "
            "transformers.AutoTokenizer.from_pretrained."
        )


class Template:
    """A tokenizer's chat template. With none, a prompt and its completion are joined.

    Attributes:
      base_stops: The stop tokens of the model's folder, which `load` sets on its tokenizer under
        this name. None if the tokenizer has not been given to a model.
      processor: The model's, if messages may have images. It may be given as the tokenizer.
    """

    def __init__(self, tokenizer: Any, processor: Any = None) -> None:
        if hasattr(tokenizer, "image_id"):
            tokenizer, processor = tokenizer.tokenizer, tokenizer
        check_is_tokenizer(tokenizer)
        self.source, self.tokenizer = tokenizer.chat_template, tokenizer
        self.frames, self._has_channels = frames_of(tokenizer), channels.are_used_by(self.source)
        self.base_stops: list[str] | None = getattr(tokenizer, "base_stops", None)
        stops = self.base_stops or []
        self.processor, of_images = processor, list[str]()
        if processor is not None:
            self.image_token: str = tokenizer.convert_ids_to_tokens(processor.image_id)
            ids = tokenizer.encode(processor.written(2**10, 2**10).text, add_special_tokens=False)
            added = tokenizer.added_tokens_decoder
            of_images = [added[x].content for x in {*ids} & added.keys() if added[x].special]
            of_images.append(self.image_token)
        self.encoder = Encoder(tokenizer, {*self.frames.reserved, *stops, *of_images})
        self._start = "".join(tokenizer.convert_ids_to_tokens(self.encoder.start))
        self._checked_forms: set[object] = set()
        self._endings: dict[object, str | None] = {}  # What follows an answer, by its header.
        self._wants_text_arguments: bool | None = None
        # An adapter cannot change its base's stop tokens. So that the model stops in any program,
        # it learns to follow an end token that the base does not know with one that it does.
        self._last_token = stops[0] if stops and self.frames.end not in stops else ""

    def prompt(self, example: Example) -> Text:
        """Returns the text after which the model answers."""
        self.refuse_rendered(example)
        conversation, is_escaped = self._prepared(example, example.conversations[0])
        text = self.render(conversation.messages, conversation.options, to_answer=True)
        if (start := example.prefill) and self._has_channels:
            raise ValueError("This model's answers cannot be begun for it. End with a question.")
        if text.rstrip().endswith(_OPEN) and start.startswith(_OPEN):  # The template has opened it.
            start = start.removeprefix(_OPEN).lstrip()
        is_escaped |= self.encoder.needs_escaping(start)
        return self._text([text + self.encoder.escape(start)], is_escaped)

    def read_turn(self, before: np.ndarray, ids: np.ndarray, prefill: str) -> str:
        """Returns the text of a turn that the model has written, after the ids `before`."""
        opened = "" if prefill else self.opened_by(before)
        text = opened + self.encoder.decode(ids, goes_on=bool(opened or prefill))
        return channels.as_tags(text) if self._has_channels else text

    def opened_by(self, ids: np.ndarray) -> str:
        """Returns the `<think>` with which the template has begun the turn after these ids."""
        return self._opening_in(self.encoder.decode(ids[-16:]))

    def start_of_answer(self, example: Example) -> str:
        """Returns the example's own start of its answer, after any `<think>` of the template's."""
        text = self.prompt(example._replace(prefill="")).text
        is_lacking = not example.prefill.startswith(_OPEN)
        return self._opening_in(text) * is_lacking + example.prefill

    def _opening_in(self, text: str) -> str:
        found = self.source and re.search(rf"{_OPEN}\s*$", text)
        return found[0] if found else ""

    def refuse_rendered(self, example: Example) -> None:
        """Raises on text that a chat template has already written, whose markers would be text."""
        for messages, learned, _ in example.conversations:
            opening = messages[: 1 + (messages[0]["role"] in ("system", "developer"))]
            if any(self._is_rendered(x["content"].strip()) for x in opening):
                raise ValueError(
                    "Its prompt already holds a chat template's markers, which the model would "
                    f"get as letters. Give the bare text or the messages, or {USE_CONVERT}."
                )
            for answer in (x["content"].rstrip() for x in itertools.compress(messages, learned)):
                if self._has_channels and channels.CHANNEL in answer:
                    raise ValueError(
                        f"Its answer has {channels.CHANNEL}, which would be learned as letters. "
                        f"Write any reasoning as {_OPEN}...{_CLOSE}, or {USE_CONVERT}."
                    )
                if end := next(filter(answer.endswith, self._ends), None):
                    raise ValueError(
                        f"Its answer ends with {end}, which would be learned as letters. Every "
                        f"answer is given an end token, so remove that one, or {USE_CONVERT}."
                    )

    @functools.cached_property
    def _ends(self) -> list[str]:
        return list(filter(None, [self.frames.end, self.tokenizer.eos_token]))

    def _is_rendered(self, text: str) -> bool:
        markers = self.encoder.reserved_in(text)
        if len(markers) > 1 and text.startswith(markers[0]) and markers[0] != self.frames.end:
            return True
        return bool(self._generation_prompt) and text.endswith(self._generation_prompt)

    @functools.cached_property
    def _generation_prompt(self) -> str:
        """What the template writes after a question, for the model to answer."""
        try:
            text = self.render([{"role": "user", "content": _MARKER}], {}, to_answer=True)
        except ValueError:
            return ""
        after = text.partition(_MARKER)[2].rstrip()
        return after if len(after.strip()) >= _SHORTEST_MARKER else ""

    def between_turns(self, prompt: Conversation, replies: list[Message], stop: str) -> list[int]:
        """Returns the ids between the end of one turn of the model's and the start of its next.

        A marker stands in for the turn, so that nothing the model wrote is encoded again.

        Args:
          stop: The stop token that ended the turn, if one did. It is not written twice.
        """
        if self.source:
            text, is_escaped = self._after_a_turn(prompt, replies)
        else:
            text, is_escaped = self.encoder.escape("".join(x["content"] for x in replies)), True
        if stop and text.lstrip().startswith(stop):
            text = text.lstrip().removeprefix(stop)
        # After a token that is then dropped, since some tokenizers start a text with a space.
        end = self.frames.end or ""
        text = self._text([end + text], is_escaped).text
        [(_, ids)] = self.encoder.encode([text], [is_escaped])
        return ids[bool(end) :].tolist()

    def _after_a_turn(self, prompt: Conversation, replies: list[Message]) -> tuple[str, bool]:
        """Returns what the template writes after an answer, and whether that is escaped."""
        marker = uuid.uuid4().hex

        def after(*later: Message, to_answer: bool = True) -> tuple[str, bool]:
            messages = [*prompt.messages, *later]
            whole = Conversation(messages, [False] * len(messages), prompt.options)
            whole, is_escaped = self._prepared(Example([whole], False, set()), whole)
            written = self.render(whole.messages, whole.options, to_answer=to_answer)
            if marker not in written:
                raise ValueError(f"The chat template drops earlier answers, so {_SET_ANOTHER}.")
            return written.partition(marker)[2], is_escaped

        try:
            return after({"role": "assistant", "content": marker}, *replies)
        except ValueError:
            # Gemma 4's writes a tool's result only after a call, whose last token opens the result.
            call = call_with({"key": marker}, replies[0].get("name", "tool"))
            with contextlib.suppress(ValueError):  # The first error is the one that says why.
                (alone, _), (text, is_escaped) = after(call, to_answer=False), after(call, *replies)
                last = next((x for x in self.tokenizer.get_added_vocab() if alone.endswith(x)), "")
                if last not in ("", self.frames.end) and text.startswith(alone):
                    return text[len(alone) - len(last) :], is_escaped
            raise

    def scored(self, example: Example) -> Text:
        """Returns the text by which a reward model scores an answer that was sampled."""
        try:
            return self.rows(example, math.inf, is_scored=True)[-1]
        except ValueError:  # Training refuses reasoning that is cut off, but it needs a score too.
            conversation = example.conversations[0]
            unlearned = conversation._replace(learned=[False] * len(conversation.messages))
            (messages, _, options), is_escaped = self._prepared(example, unlearned)
            return self._text([self.render(messages, options)], is_escaped)

    def rows(
        self, example: Example, longest: float, *, is_scored: bool = False, shares: bool = False
    ) -> list[Text]:
        """Returns an example's rows.

        A template may rewrite earlier turns, as by dropping their thinking. The next answer then
        starts a row of its own.

        Args:
          longest: Of the answers that end past this many characters, only the first is written.
          is_scored: Whether each row counts to its very end, where transformers reads a reward.
          shares: Whether a row may leave out the text that it shares with the row before it.
        """
        return [
            row
            for each in example.conversations
            for row in self._rows(*self._prepared(example, each), longest, is_scored, shares)
        ]

    def _rows(
        self,
        conversation: Conversation,
        is_escaped: bool,
        longest: float,
        is_scored: bool,
        shares: bool,
    ) -> Iterator[Text]:
        messages, learned, options = conversation
        answers, size = list[int](), 0
        for index, message in enumerate(messages):
            size += len(message["content"])
            if learned[index]:
                answers.append(index)
                if size > longest:  # This one is kept, so that the row is seen to be too long.
                    break
        end = self.frames.end or "\0"  # With no end token, writing the first answer raises.
        shares = shares and len(answers) > 1 and self._can_cut_at_ends
        rows = rows_of(messages, answers, lambda x: self._turn(x, options), end, shares)
        has_more = not (is_scored or self._last_token or learned[-1])
        whole = self.render(messages, options) if has_more else ""
        for parts, shared in rows:
            if is_scored:
                parts[-2:] = parts[-2] + parts[-1], ""
            elif self._last_token:
                parts[-2:] = parts[-2] + self._last_token, ""
            elif has_more and not shared and whole.startswith(written := "".join(parts[:-1])):
                parts[-1] = whole[len(written) :]
            yield self._text(parts, is_escaped, shared)

    @functools.cached_property
    def _can_cut_at_ends(self) -> bool:
        return self.encoder.starts_afresh_at(str(self.frames.end))

    def _text(self, parts: list[str], is_escaped: bool, shared: int = 0) -> Text:
        """Joins parts that are context and learned by turns."""
        parts = list(map(self.encoder.with_aliases, parts)) if is_escaped else parts
        ends = list(itertools.accumulate(map(len, parts)))
        spans = list(zip(ends[::2], ends[1::2], strict=False))
        return Text("".join(parts), spans, is_escaped, shared)

    def _turn(self, messages: list[Message], options: dict[str, Any]) -> Turn:
        """Writes the last message as the model would, given those before it."""
        before = self.render(messages[:-1], options, to_answer=True)
        content = messages[-1]["content"]
        if options or not all(is_plain(x) and "<" not in x["content"] for x in messages):
            return self._written_turn(before, messages, options)
        # Rendering is most of the cost of reading. So if the template leaves an awkward text as
        # it is after these roles and this header, an ordinary one is not rendered a second time.
        header = before.rpartition(messages[-2]["content"].strip() or before)[2]
        awkward = _AWKWARD if content == content.strip() else f"\n {_AWKWARD} \n"
        key = header, awkward, *(message["role"] for message in messages)
        if key not in self._endings and len(self._endings) < _FEW_HEADERS:
            probe = [*messages[:-1], messages[-1] | {"content": awkward}]
            _, answer, rest = self._written_turn(before, probe, options)
            self._endings[key] = rest if answer == f"{awkward}{self.frames.end}" else None
        if (ending := self._endings.get(key)) is None:
            return self._written_turn(before, messages, options)
        return Turn(before, f"{content}{self.frames.end}", ending)

    def _written_turn(self, before: str, messages: list[Message], options: dict[str, Any]) -> Turn:
        after, message = self.render(messages, options), messages[-1]
        if after.startswith(before):
            opened, answer = "", after[len(before) :]
        else:
            opened, answer = self._aligned(messages, options)
        if opened or _CLOSE in message["content"]:
            answer = _with_reasoning(message, before, opened, answer)
        end = self.frames.end
        if end is None:
            raise ValueError("Nothing would end its answer. Set tokenizer.eos_token.")
        if end in answer:
            answer, _, rest = answer.rpartition(end)
            return Turn(before, answer + end, rest)
        text = answer.rstrip()
        if message.get("tool_calls") and self.frames.end_of_call:
            is_ended = text.endswith((*self.frames.used, "|>"))
            return Turn(before, text if is_ended else answer + self.frames.end_of_call, "")
        return Turn(before, text + end, "")

    def _aligned(self, messages: list[Message], options: dict[str, Any]) -> tuple[str, str]:
        """Finds the answer where the template writes other text before it than at inference.

        Returns:
          The end of the prompt at inference that is not written before the answer, and the answer.
        """
        *earlier, previous, message = messages
        earlier.append(previous | {"content": previous["content"] + _MARKER})
        before = self.render(earlier, options, to_answer=True)
        after = self.render([*earlier, message], options)
        if _MARKER not in before or _MARKER not in after:
            raise ValueError(
                f'The chat template drops the "{previous["role"]}" message before an answer. '
                f"Remove that message, or {_SET_ANOTHER}."
            )
        prompt, text = before.rpartition(_MARKER)[2], after.partition(_MARKER)[2]
        shared = os.path.commonprefix([prompt, text])  # noqa: RUF071
        if shared != prompt:  # Two tags may start alike.
            shared = re.sub(r"[<\[][^<>\[\]]*$", "", shared)
        return prompt[len(shared) :], text[len(shared) :]

    def render(
        self, messages: list[Message], options: dict[str, Any], *, to_answer: bool = False
    ) -> str:
        if not self.source:
            end = "" if to_answer else self.frames.end or ""
            return "".join([self._start, *(message["content"] for message in messages), end])
        given = list(map(channels.with_thinking, messages)) if self._has_channels else messages
        if images := self.processor is not None and len(tags.numbers_in(messages)):
            given = list(map(tags.as_parts, given))
        if self.frames.needs_parts:
            given = list(map(in_parts, given))
        try:
            text = self.tokenizer.apply_chat_template(
                given, tokenize=False, add_generation_prompt=to_answer, **options
            )
        except TEMPLATE_ERRORS as error:
            for role in {"developer", "system", "tool"} & {x["role"] for x in messages}:
                if role not in str(self.source):
                    instead = "system" if role == "developer" else "user"
                    raise ValueError(
                        f'The chat template knows no role "{role}" ({error}). Make it "{instead}" '
                        f"with convert=, or {_SET_ANOTHER}."
                    ) from None
            raise ValueError(
                f"The chat template refuses it ({error}). Change it with convert=, or "
                f"{_SET_ANOTHER}."
            ) from None
        if images and text.count(self.image_token) != images:
            raise ValueError(
                f"The chat template does not write one {self.image_token} for each image. Move "
                f"them to a user's message, or {_SET_ANOTHER}."
            )
        return text

    def _prepared(self, example: Example, conversation: Conversation) -> tuple[Conversation, bool]:
        """Returns a conversation that is ready for the template, and whether it was escaped."""
        messages, learned, options = conversation
        is_simple = not options and all(map(is_plain, messages))
        is_one_turn = len(messages) == 1 + learned[-1]
        is_text = example.is_plain_text and not (self.processor and tags.numbers_in(messages))
        if not (self.source or (is_text and is_simple and is_one_turn)):
            raise ValueError(
                "The tokenizer has no chat template, which messages need. Set "
                "tokenizer.chat_template, or give each example a prompt and a completion as text."
            )
        if is_simple:
            text = "".join([message["content"] for message in messages])
        else:
            refuse_unknown_fields(messages, str(self.source))
            messages = [self._with_arguments(message) for message in messages]
            text = json.dumps([messages, options], ensure_ascii=False, default=str)
        if len(text) > LONGEST:
            raise ValueError(TOO_LONG)
        form = *((m["role"], *filter(m.get, m)) for m in messages), *learned, *options
        if form not in self._checked_forms:
            refuse_what_is_dropped(Conversation(messages, learned, options), self._all_written)
            self._checked_forms.add(form)
        if is_escaped := self.encoder.needs_escaping(text):
            messages, options = self.encoder.escape([messages, options])
        return Conversation(messages, learned, options), is_escaped

    def _all_written(self, conversation: Conversation) -> str:
        """Returns all the text that the model would see of a conversation."""
        messages, learned, options = conversation
        if not any(learned):
            return self.render(messages, options, to_answer=True)
        texts = [row.text for row in self._rows(conversation, False, LONGEST, False, True)]
        return "".join(texts if learned[-1] else [*texts, self.render(messages, options)])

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
            messages: list[Message] = [{"role": "user", "content": "?"}, call_with(arguments)]
            try:
                return '{"k": "v"}' in self.render(messages, {})
            except ValueError:
                return False

        def is_parsed() -> bool:
            """Some templates write a dict in a form of their own, and a string as it is."""
            try:
                text = self.render([{"role": "user", "content": "?"}, call_with({"k": "vv"})], {})
            except ValueError:
                return False
            return "vv" in text and "{'k': 'vv'}" not in text

        if self._wants_text_arguments is None:
            self._wants_text_arguments = not is_parsed() and writes_json('{"k": "v"}')
        return self._wants_text_arguments


def _with_reasoning(message: Message, before: str, opened: str, answer: str) -> str:
    """Returns the answer with the reasoning that the message has, whatever the template drops."""
    thought, _, visible = message["content"].rpartition(_CLOSE)
    thought, visible = thought.replace(_OPEN, "").strip(), visible.strip()
    if thought and thought not in answer:
        if (start := answer.find(visible)) < 0:
            raise ValueError(
                f"The chat template drops an answer's text. Use convert=, or {_SET_ANOTHER}."
            )
        answer = message["content"].rstrip() + answer[start + len(visible) :]
    elif thought:  # A template that expects reasoning in a field writes an empty block before it.
        answer = re.sub(rf"^\s*({_OPEN})?\s*{_CLOSE}\s*", "", answer)
    if before.rstrip().endswith(_OPEN):
        if _CLOSE not in answer:
            raise ValueError(
                f"The chat template starts every answer with {_OPEN}, and this one has no "
                f"reasoning. Write it as {_OPEN}...{_CLOSE} and the answer, or {_SET_ANOTHER}."
            )
        return answer.lstrip().removeprefix(_OPEN).lstrip() if _OPEN in answer else answer
    has_reasoning = thought or any(map(message.get, REASONING))
    if has_reasoning and (opened.strip() or before.rstrip().endswith(_CLOSE)):
        raise ValueError(
            "The chat template starts an answer with thinking switched off, and this one has "
            'reasoning. Switch it on in the example\'s "chat_template_kwargs", as most do by '
            f'{{"enable_thinking": true}}, or {_SET_ANOTHER}.'
        )
    return answer
