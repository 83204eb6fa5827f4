"""Whole answers: the model's turns, and the environment's replies between them."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any, Self, TypeAlias

import numpy as np

from maxengine.pretrained.data.encoder import as_text
from maxengine.pretrained.data.messages import Message, read_message
from maxengine.pretrained.data.records import LONGEST
from maxengine.pretrained.data.tags import as_shown
from maxengine.pretrained.data.template import Template
from maxengine.pretrained.data.tokenizing import LONGEST_TOKEN
from maxengine.pretrained.rl.prompts import Prompt
from maxengine.pretrained.sampling.drafts import Draft
from maxengine.pretrained.sampling.settings import Settings, ids_and_strings

# What the environment has said, and its ids if they may fit.
Reply: TypeAlias = tuple[list[Message], list[int] | None]

_REPLY_FORM = 'Return messages, such as [{"role": "tool", "content": text}], or None to end.'
_DTYPES = {"logprobs": np.float32, "is_sampled": bool, "finished": bool}


class Answer(str):
    """What the model wrote, without its stop token. Several turns are joined by line breaks.

    Attributes:
      messages: The whole conversation, from the prompt to the model's last turn.
      tokens: The ids after the prompt, replies and stop tokens included.
      finished: False if `max_tokens` or `max_turns` cut it off.
    """

    messages: list[Message]
    tokens: list[int]
    finished: bool

    @classmethod
    def of(
        cls, turns: list[str], messages: list[Message], tokens: list[int], finished: bool
    ) -> Self:
        answer = cls("\n".join(turns))
        answer.messages, answer.tokens, answer.finished = messages, tokens, finished
        return answer


@dataclasses.dataclass(eq=False)
class Episode:
    """An answer in progress.

    Attributes:
      turns: The text of each turn that the model has ended.
      messages: Those that follow the prompt.
      total_lag: Over its sampled tokens, the sum of the batches that have been made since each.
      is_complete: Whether its last turn has ended.
    """

    prompt: Prompt
    draft: Draft
    turns: list[str] = dataclasses.field(default_factory=list)
    messages: list[Message] = dataclasses.field(default_factory=list)
    total_lag: int = 0
    is_complete: bool = False

    def get_state(self) -> dict[str, Any]:
        """Returns a copy of all but the prompt. Tokens are arrays, which are saved compactly."""
        draft = {k: np.array(x, _DTYPES.get(k, np.int32)) for k, x in vars(self.draft).items()}
        return copy.deepcopy(vars(self) | {"prompt": None, "draft": draft})

    @classmethod
    def from_state(cls, prompt: Prompt, state: dict[str, Any]) -> Self:
        draft = Draft(**{name: x.tolist() for name, x in state["draft"].items()})
        return dataclasses.replace(cls(**copy.deepcopy(state)), prompt=prompt, draft=draft)

    @property
    def lag(self) -> float:
        return self.total_lag / sum(self.draft.is_sampled)

    def conversation(self) -> list[Message]:
        """Returns a copy, so that a tool or a reward cannot change what the model has seen."""
        return copy.deepcopy(
            as_shown(self.prompt.example.conversations[0].messages) + self.messages
        )

    def answer(self) -> Answer:
        return Answer.of(self.turns, self.conversation(), [*self.draft.tokens], self.draft.finished)

    def end_turn(self, template: Template, model: Any, settings: Settings) -> str:
        """Adds the message that the model has written. Returns the text of its stop token."""
        draft, example, decode = self.draft, self.prompt.example, template.encoder.decode
        prefill, tokens = "" if self.turns else example.prefill, np.array(draft.tokens)
        end = len(tokens) - (draft.finished and _is_stop_token(tokens[-1], model, settings))
        before = np.append(self.prompt.ids, tokens[: draft.turn_start])
        text = template.read_turn(before, tokens[draft.turn_start : end], prefill)
        start = prefill and template.start_of_answer(example)
        self.turns.append(text)
        self.messages.append({"role": "assistant", "content": start + text})
        return decode(tokens[end:])

    def reply_in(self, returned: Any, template: Template, stop: str, max_tokens: int) -> Reply:
        """Reads what the environment has returned, after a turn that ended with `stop`."""
        # More than this cannot fit in an answer, and the tokenizer would need gigabytes for it.
        longest = min(max_tokens * LONGEST_TOKEN, LONGEST // 16)
        try:
            said = _messages_in(returned)
            if not said or sum(len(x["content"]) for x in said) > longest:
                return said, None
            return said, template.between_turns(self.prompt.example.conversations[0], said, stop)
        except ValueError as error:
            cause = str(error).rpartition(". ")[0] or error  # Less its remedy for examples.
            raise ValueError(
                f"The environment's reply cannot be used. {cause}. Reply with only a role and "
                'content. The role is "tool" or, if the chat template knows no tools, "user". '
                'For Gemma 4, add the tool\'s "name".'
            ) from None

    def take_reply(self, reply: Reply, max_turns: int) -> bool:
        """Returns whether the model has another turn. If not, the reply is dropped."""
        (said, ids), draft = reply, self.draft
        draft.finished = not said
        if ids is None or len(ids) >= draft.room or len(self.turns) >= max_turns:
            return False
        draft.add_reply(ids)
        self.messages += said
        return True


def _is_stop_token(token: np.integer, model: Any, settings: Settings) -> bool:
    """Returns whether the last token of a finished turn is a stop token, and no string's end."""
    ids, strings = ids_and_strings(settings.stop, getattr(model, "stop_tokens", ()))
    return token in ids or not strings


def _messages_in(returned: Any) -> list[Message]:
    given = [returned] if isinstance(returned, Mapping) else [] if returned is None else returned
    if not (isinstance(given, list | tuple) and all(isinstance(x, Mapping) for x in given)):
        raise TypeError(f"The environment returned {returned!r:.60}. {_REPLY_FORM}")
    messages = []
    for each in given:
        if not isinstance(content := each.get("content"), str):
            raise TypeError(
                f"The environment's reply has the content {content!r:.60}. {_REPLY_FORM}"
            )
        message, _ = read_message({**each, "content": "?"})  # A tool may well print nothing.
        if message["role"] == "assistant":
            raise ValueError("It has the assistant's role, which is the model's own. Use another.")
        messages.append(message | {"content": as_text(content)})
    return messages
