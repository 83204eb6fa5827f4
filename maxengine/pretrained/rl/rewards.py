"""Scores answers with the user's rewards, and adds those up."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from maxengine.pretrained.data.encoder import as_text
from maxengine.pretrained.data.forms import Conversation
from maxengine.pretrained.model.decoder import Decoder
from maxengine.pretrained.rl.answers import Answer
from maxengine.pretrained.rl.calls import Processes, call_all
from maxengine.pretrained.rl.prompts import Prompt
from maxengine.pretrained.sampling.chat import check_reward_head, score_texts, template_of


@dataclasses.dataclass(frozen=True)
class Batched:
    """A reward that is called once for a whole batch, and once more for each round of `refill`.

    Attributes:
      fn: A function of two lists, the examples and the answers, with an entry for each answer.
        It returns as many rewards, and may be `async`.
    """

    fn: Callable[[list[Any], list[Answer]], Any]

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(
                f"{self.fn!r} cannot be called. Pass a function of (examples, answers)."
            )


Reward: TypeAlias = Callable[[Any, Answer], Any] | Batched | Decoder
Scores: TypeAlias = dict[str, np.ndarray]


class Rewards:
    """`rollouts` documents the arguments. A reward that is given alone has the name ""."""

    def __init__(
        self,
        reward: Reward | Mapping[str, Reward],
        weights: Mapping[str, float] | None,
        cut_off_reward: float | None,
    ) -> None:
        is_named = isinstance(reward, Mapping)
        self._by_name: dict[str, Any] = dict(reward) if is_named else {"": reward}  # type: ignore[arg-type]
        if is_named and not (reward and all(isinstance(x, str) and x for x in self._by_name)):
            raise ValueError(f"reward has the names {list(self._by_name)}. Give each a string.")
        for name, each in self._by_name.items():
            if isinstance(each, Decoder):
                template_of(each)
                check_reward_head(each)
            elif not (callable(each) or isinstance(each, Batched)):
                raise TypeError(
                    f"{_called(name)} is a {type(each).__name__}. Pass a function of (example, "
                    "answer), a Batched, a reward model that load made, or a dict of those."
                )
        if weights is not None and not (
            is_named and isinstance(weights, Mapping) and weights.keys() <= self._by_name.keys()
        ):
            raise ValueError(
                f"weights={weights!r} does not match the rewards. Pass reward as a dict, and "
                "weights as a dict with some of its names."
            )
        self._weights = dict.fromkeys(self._by_name, 1.0) | dict(weights or {})
        values = self._weights.values()
        if not (
            all(isinstance(x, numbers.Real) and math.isfinite(x) for x in values) and any(values)
        ):
            raise ValueError(
                f"weights={weights!r} is out of range. Pass finite numbers, not all 0."
            )
        self._cut_off = (
            None if cut_off_reward is None else _number("cut_off_reward", cut_off_reward)
        )

    @property
    def models(self) -> list[Decoder]:
        return [x for x in self._by_name.values() if isinstance(x, Decoder)]

    def __call__(
        self, prompts: list[Prompt], answers: list[Answer], processes: Processes
    ) -> Scores:
        """Returns each answer's total as "rewards", and its parts as "rewards/<name>"."""
        is_cut_off = np.array([self._cut_off is not None and not x.finished for x in answers], bool)
        # A named reward scores those too, or its column would flatter a model that seldom finishes.
        is_scored = ~is_cut_off | ("" not in self._by_name)
        pairs = [(prompts[index], answers[index]) for index in np.flatnonzero(is_scored)]
        results: dict[str, Any] = processes.run(functools.partial(self._call_functions, pairs))
        for name, model in self._by_name.items():
            if isinstance(model, Decoder):
                results[name] = _by_model(name, model, pairs, processes)

        parts = {name: np.full(len(answers), np.nan) for name in self._by_name}
        for name, part in parts.items():
            part[is_scored] = results[name]
        # A reward with a weight of 0 is only watched, so it cannot keep an answer in its group.
        weighted = np.array([x * parts[name] for name, x in self._weights.items() if x])
        total = np.where(np.isnan(weighted).all(axis=0), np.nan, np.nansum(weighted, axis=0))
        total[is_cut_off] = self._cut_off
        _number("The weighted sum of the rewards", abs(np.nan_to_num(total)).max(initial=0))
        return {"rewards": total} | {f"rewards/{name}": x for name, x in parts.items() if name}

    def _call_functions(self, pairs: list[tuple[Prompt, Answer]]) -> dict[str, list[float]]:
        examples, answers = [prompt.record for prompt, _ in pairs], [answer for _, answer in pairs]
        calls: dict[str, list[Callable[[], Any]]] = {}
        for name, reward in self._by_name.items():
            if isinstance(reward, Batched):
                call = functools.partial(reward.fn, [*examples], [*answers])
                calls[name] = [call] if pairs else []
            elif not isinstance(reward, Decoder):
                calls[name] = [functools.partial(reward, x.record, y) for x, y in pairs]
        returned, results = iter(call_all([x for own in calls.values() for x in own])), {}
        for name, own in calls.items():
            values = [next(returned) for _ in own]
            if isinstance(self._by_name[name], Batched) and pairs:
                values = _one_for_each(name, values[0], len(pairs))
            results[name] = [_number(f"{_called(name)}'s result", x) for x in values]
        return results


def _by_model(
    name: str, model: Decoder, pairs: list[tuple[Prompt, Answer]], processes: Processes
) -> np.ndarray:
    template, texts = template_of(model), []
    with processes.failing_together():
        for prompt, answer in pairs:
            messages = [x | {"content": as_text(x["content"])} for x in answer.messages]
            is_last = [False] * (len(messages) - 1) + [True]
            whole = Conversation(messages, is_last, prompt.example.conversations[0].options)
            texts.append(template.scored(prompt.example._replace(conversations=[whole])))
    with processes.failing_together():
        if not np.isfinite(scores := score_texts(model, texts)).all():
            raise FloatingPointError(f"{_called(name)} gives NaN or Inf. Check its weights.")
    return scores


def _called(name: str) -> str:
    return f'reward["{name}"]' if name else "reward"


def _one_for_each(name: str, returned: Any, count: int) -> list[Any]:
    is_list = isinstance(returned, Sequence) or getattr(returned, "ndim", None) == 1
    if not is_list or len(returned) != count:
        raise ValueError(
            f"{_called(name)} returned {returned!r:.60} for {count} answers. A Batched reward "
            "must return a list with an entry for each."
        )
    return list(returned)


def _number(what: str, x: Any) -> float:
    remedy = "Use a finite number, or None where the reward does not apply."
    try:
        number = math.nan if x is None else float(x)
    except (TypeError, ValueError):
        raise TypeError(f"{what} is {x!r:.60}. {remedy}") from None
    if abs(number) > float(np.finfo(np.float32).max):  # Such an answer would be left out unnoticed.
        raise ValueError(f"{what} is {number}. {remedy}")
    return number
