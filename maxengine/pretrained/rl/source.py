"""The source of batches that `rollouts` returns: which prompts come next, and what is recorded."""

import dataclasses
import functools
import hashlib
import itertools
import math
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from maxengine._host.interface import Handle
from maxengine._sharding.processes import gather
from maxengine._state.parts import made_by
from maxengine._state.sampled import Sampled
from maxengine.post_training import DistillEngine, GRPOEngine
from maxengine.pretrained.rl.answers import Answer, Answering
from maxengine.pretrained.rl.batches import Arrays, grouped, with_advantages, with_old_logprobs
from maxengine.pretrained.rl.log import Log
from maxengine.pretrained.rl.prompts import Prompt, Prompts
from maxengine.pretrained.rl.rewards import Rewards
from maxengine.pretrained.sampling.generate import generate
from maxengine.pretrained.sampling.settings import Settings

_EVALUATION_KEYS = 2**31  # Training counts up from 0, and never gets this far.


class Rollouts(Sampled):
    """Its state is the number of the next batch, which decides that one's prompts and key."""

    engine: GRPOEngine | DistillEngine

    def __init__(
        self,
        engine: GRPOEngine | DistillEngine,
        prompts: Prompts,
        answering: Answering,
        rewards: Rewards | None,
        settings: Settings,
        rows: int,
        seed: int,
        normalize: bool,
        log: str | os.PathLike[str] | None,
    ) -> None:
        self.engine, self._prompts, self._answering = engine, prompts.kept, answering
        self._rewards, self._settings, self._normalize = rewards, settings, normalize
        self._rows, self._seed, self._next = rows, seed, 0
        self._processes, self._order = answering.processes, functools.lru_cache(2)(self._shuffled)
        self._prompt_width = max(len(prompt.ids) for prompt in self._prompts)
        self._latest: list[dict[str, Any]] = []
        first = f"{prompts.of_prompts} {len(prompts.kept), settings.n, rows, seed}"
        second = f"{first} {prompts.of_records}"
        self.fingerprint = f"{second} {prompts.of_the_rest}"
        self.older_fingerprints = first, second
        # One log may hold the same examples twice, as with a tool and without.
        task = second, settings, getattr(answering.environment, "__qualname__", None)
        source = hashlib.sha256(repr(task).encode()).hexdigest()[:8]
        self._log = None if log is None else Log(log, source)
        if self._log is not None:
            self._in_first_process(self._log.create)

    def get_state(self) -> int | tuple[int, int]:
        stage = self._log.stage if self._log else 0
        return (self._next, stage) if stage else self._next

    def set_state(self, state: int | tuple[int, int]) -> None:
        self._next, stage = state if isinstance(state, tuple) else (state, 0)
        if self._log is not None and self._next:
            self._log.resume(stage)

    @property
    def has_failed_everywhere(self) -> bool:  # type: ignore[override]
        return self._processes.have_failed

    def batches_in(self, epoch: int) -> int:
        """The batch that ends a pass is filled up from the next one."""
        size = self._rows * self.engine.data_shard[1]
        examples = max(len(self._prompts), size)
        return math.ceil((epoch + 1) * examples / size) - math.ceil(epoch * examples / size)

    def check_can_be_followed(self, metric: str) -> None:
        if isinstance(self.engine, GRPOEngine) and re.fullmatch("(?!.*reward/).*/loss", metric):
            raise ValueError(
                f"{metric} is near 0 on fresh rollouts, however good the model is. Pass "
                f"metric={metric.removesuffix('loss') + 'reward'!r} and mode='max'."
            )

    def __next__(self) -> Arrays:
        return self._for_training(is_used_once=False)

    def for_one_step_each(self) -> Iterator[Arrays]:
        kind = type(self.engine)  # A subclass may take several steps on a batch.
        is_plain = kind.train_step is GRPOEngine.train_step and kind.loss is GRPOEngine.loss
        return (self._for_training(is_used_once=is_plain) for _ in itertools.count())

    def for_evaluation(self, averaged: bool) -> Iterator[Arrays]:
        """Uses the same keys every time, so that two evaluations differ by their weights alone."""
        model = self.engine.copy_model(averaged=True) if averaged else self.engine.model
        part, parts = self.engine.data_shard
        for number in range(self.batches_in(0)):
            first = (number * parts + part) * self._rows
            chosen = self._prompts[first : first + self._rows]
            batch, records = self._sample(model, chosen, _EVALUATION_KEYS + number)
            self._record("averaged" if averaged else "evaluation", number, records)
            yield batch

    def _for_training(self, is_used_once: bool) -> Arrays:
        engine, (part, parts) = self.engine, self.engine.data_shard
        if isinstance(engine, GRPOEngine) and self._settings.n == 1:
            raise ValueError("GRPO compares a prompt's answers. To train, pass n=2 or more.")
        first = (self._next * parts + part) * self._rows
        places = (divmod(first + row, len(self._prompts)) for row in range(self._rows))
        chosen = [self._prompts[self._order(epoch)[index]] for epoch, index in places]
        batch, records = self._sample(engine.model, chosen, self._next)
        is_off_policy = self._answering.sample is not generate
        # In the first step on a batch every ratio is 1, so one step needs no pass to find that out.
        if isinstance(engine, GRPOEngine) and (is_off_policy or not is_used_once):
            batch = with_old_logprobs(batch, engine, is_off_policy)
        self._record("training", self._next, records)
        self._next += 1  # Only now, so that after an error this batch comes again.
        return made_by(self, batch)

    def _shuffled(self, epoch: int) -> np.ndarray:
        return np.random.default_rng([self._seed, epoch]).permutation(len(self._prompts))

    def _sample(
        self, model: Any, prompts: list[Prompt], number: int
    ) -> tuple[Arrays, list[dict[str, Any]]]:
        """Returns a batch, and a record of each answer."""
        self._processes.have_failed, n = False, self._settings.n
        with jax.set_mesh(None):
            key = jax.random.fold_in(jax.random.key(self._seed), np.uint32(number))
        temperature = self.engine.temperature
        if isinstance(self.engine, DistillEngine):  # There it is a Variable.
            temperature = float(self.engine.temperature.get_raw_value())
        settings = dataclasses.replace(self._settings, temperature=temperature)  # type: ignore[arg-type]
        with Handle(self.engine).placement.axes.in_use():  # Rows are split as in training.
            answers, drafts = self._answering(model, prompts, settings, key)
        owners = [prompt for prompt in prompts for _ in range(n)]
        scores = self._rewards(owners, answers, self._processes) if self._rewards else {}
        records = [
            _record_of(prompt, answer, {name: x[index] for name, x in scores.items()})
            for index, (prompt, answer) in enumerate(zip(owners, answers, strict=True))
        ]
        if self._answering.environment is not None:
            turns = ([m["role"] for m in x["messages"]].count("assistant") for x in records)
            scores["turns"] = np.fromiter(turns, int)
        batch = grouped(prompts, drafts, scores, (self._rows, n, self._prompt_width))
        if isinstance(self.engine, GRPOEngine):
            batch = with_advantages(batch, self._normalize)
        return batch, records

    def _record(self, kind: str, number: int, records: list[dict[str, Any]]) -> None:
        self._latest = records[-self._settings.n :] or self._latest
        if self._log is not None:
            everyones, step = gather(records), Handle(self.engine).current_step()
            lines = [x for process in self._processes.leaders for x in everyones[process]]
            self._in_first_process(functools.partial(self._log.write, kind, step, number, lines))

    def _in_first_process(self, fn: Callable[[], None]) -> None:
        with self._processes.failing_together():
            if jax.process_index() == 0:
                fn()

    def __repr__(self) -> str:
        """Quotes all text, so that a model's control characters cannot act on a terminal."""
        lines = [
            f"Rollouts of {len(self._prompts):,} prompts. A batch has {self._settings.n} answers "
            f"to each of {self._rows}, and {self._next:,} have been drawn for training."
        ]
        if self._latest:
            lines.append("The latest prompt:")
            lines += (f"  {x['role']}: {x['content']!r}" for x in self._latest[0]["prompt"])
        for number, record in enumerate(self._latest, 1):
            facts = [
                f"{name} {_brief(x)}" for name, x in record.items() if name.startswith("reward")
            ]
            facts += [] if record["finished"] else ["cut off"]
            lines.append(", ".join([f"Answer {number}", *facts]))
            lines += (f"  {x['role']}: {x['content']!r}" for x in record["messages"])
        return "\n".join(lines)


def _record_of(prompt: Prompt, answer: Answer, scores: dict[str, float]) -> dict[str, Any]:
    """Returns what the log and `print` show of an answer. Its rewards have their columns' names."""
    given = prompt.example.conversations[0].messages
    rewards = {name.replace("rewards", "reward", 1): float(x) for name, x in scores.items()}
    return {
        "prompt": given,
        "answer": str(answer),
        "messages": answer.messages[len(given) :],
        "finished": answer.finished,
        **{name: None if math.isnan(x) else x for name, x in rewards.items()},
    }


def _brief(reward: float | None) -> str:
    return "none" if reward is None else f"{reward:.3g}"
