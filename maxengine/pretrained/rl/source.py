"""The source of batches that `rollouts` returns: which prompts come next, and what is recorded."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import math
import os
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from maxengine._host.interface import Handle
from maxengine._sharding.processes import gather, warn
from maxengine._state.parts import made_by
from maxengine._state.sampled import Sampled
from maxengine.post_training import DistillEngine, GRPOEngine, TokenEngine
from maxengine.pretrained.rl import refill
from maxengine.pretrained.rl.answering import Answering, Writing
from maxengine.pretrained.rl.answers import Episode
from maxengine.pretrained.rl.batches import (
    Arrays,
    grouped,
    with_advantages,
    with_old_logprobs,
)
from maxengine.pretrained.rl.log import Log
from maxengine.pretrained.rl.position import Position, Share
from maxengine.pretrained.rl.prompts import Prompt, Prompts
from maxengine.pretrained.rl.refill import Scored
from maxengine.pretrained.rl.rewards import Rewards
from maxengine.pretrained.rl.schedule import Group, Schedule
from maxengine.pretrained.rl.shown import Record, lines_of, records_of
from maxengine.pretrained.sampling.drafts import Draft
from maxengine.pretrained.sampling.generate import generate
from maxengine.pretrained.sampling.settings import Settings
from maxengine.pretrained.sampling.sizes import Demand, mebibytes_beside

_EVALUATION_KEYS = 2**31  # Training counts up from 0, and never gets this far.
_MOST_OVERLAP = 4  # Batches of prompts that have a slot. More are seldom in progress at once.


class Options(NamedTuple):
    """`rollouts` documents the fields."""

    rows: int
    seed: int
    normalize: bool
    max_lag: int
    refill: bool
    temperature: float | None


class Rollouts(Sampled):
    """Batches of answers. Its state is its `Position`, or only the next batch's number."""

    engine: TokenEngine

    def __init__(
        self,
        engine: TokenEngine,
        prompts: Prompts,
        answering: Answering,
        rewards: Rewards | None,
        settings: Settings,
        options: Options,
        log: str | os.PathLike[str] | None,
    ) -> None:
        self.engine, self._prompts, self._answering = engine, prompts.kept, answering
        self._rewards, self._settings, self._options = rewards, settings, options
        self._position, self._share = Position(), Share(*engine.data_shard, options.rows)
        self._processes, self._order = answering.processes, functools.lru_cache(8)(self._shuffled)
        self._prompt_width = max(len(prompt.ids) for prompt in self._prompts)
        self._latest: list[Record] = []
        self._has_said_why_idle = False
        first = f"{prompts.of_prompts} {len(prompts.kept), settings.n, options.rows, options.seed}"
        second = f"{first} {prompts.of_records}"
        self.fingerprint = f"{second} {prompts.of_the_rest}"
        self.older_fingerprints = first, second
        self.has_a_loss = isinstance(engine, GRPOEngine | DistillEngine)
        # One log may hold the same examples twice, as with a tool and without.
        task = second, settings, getattr(answering.environment, "__qualname__", None)
        self._task = repr((task, prompts.of_the_rest, options.max_lag))
        source = hashlib.sha256(repr(task).encode()).hexdigest()[:8]
        self._log = None if log is None else Log(log, source)
        if self._log is not None:
            self._in_first_process(self._log.create)

    def get_state(self) -> int | tuple[Any, int] | dict[str, Any]:
        position, stage = self._position, self._log.stage if self._log else 0
        is_plain = not self._options.refill and position.is_told_by_its_batch(self._share)
        state = position.batch if is_plain else position.get_state(self._share, self._task)
        return (state, stage) if stage else state

    def set_state(self, state: int | tuple[Any, int] | dict[str, Any]) -> None:
        own, stage = state if isinstance(state, tuple) else (state, 0)
        if isinstance(own, dict):
            self._position = Position.from_state(own, self._share, self._task)
        else:
            self._position = Position.at(own, self._share)
        if self._log is not None and self._position.batch:
            self._log.resume(stage)

    @property
    def has_failed_everywhere(self) -> bool:  # type: ignore[override]
        return self._processes.have_failed

    def batches_in(self, epoch: int) -> int | None:
        return None if self._options.refill else self._batches_without_refill(epoch)

    def has_ended(self, epoch: int, drawn: int) -> bool:
        if self._options.refill:
            return drawn > 0 and self._position.ends_epoch
        return drawn >= self._batches_without_refill(epoch)

    def _batches_without_refill(self, epoch: int) -> int:
        """The batch that ends a pass is filled up from the next one."""
        size = self._share.rows * self._share.parts
        examples = max(len(self._prompts), size)
        return math.ceil((epoch + 1) * examples / size) - math.ceil(epoch * examples / size)

    def check_can_be_followed(self, metric: str) -> None:
        is_loss = re.fullmatch("(?!.*reward/).*/loss", metric)
        if is_loss and not isinstance(self.engine, DistillEngine):
            fault = "is near 0 on fresh rollouts" if self.has_a_loss else "is not taken on rollouts"
            raise ValueError(
                f"{metric} {fault}, however good the model is. Pass "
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
        for number in range(self._batches_without_refill(0)):
            first = self._share.place_of(number * self._share.rows)
            groups = list(map(self._unanswered, self._prompts[first : first + self._share.rows]))
            with self._writing(model, _EVALUATION_KEYS + number, overlaps=False) as writing:
                for group in groups:
                    writing.add(group)
                writing.write_until(writing.is_done)
            scored, scores = self._scored(groups)
            records = [record for group in scored for record in records_of(group)]
            self._record("averaged" if averaged else "evaluation", number, records)
            batch = self._batch([episode for group in groups for episode in group], scores)
            if self._temperature != self._temperature_of_the_engine:
                del batch["sampler_logprobs"]  # They are not comparable with the trainer's.
            yield batch

    def _for_training(self, is_used_once: bool) -> Arrays:
        self._check_can_train()
        engine, options, position = self.engine, self._options, self._position
        step, backlog = Handle(engine).current_step(), position.backlog
        if step < position.step:  # The weights that wrote those answers have been rolled back.
            backlog = backlog.restarted()
        with self._writing(engine.model, position.batch, options.max_lag > 0) as writing:
            schedule = Schedule(backlog, self._group, writing, options.rows, options.max_lag)
            tries = refill.refilled(
                lambda count: self._scored([x.episodes for x in schedule.take(count)])[0],
                options.rows,
                refill.REFILLS if options.refill else 0,
            )
            backlog = schedule.backlog()
            busy = writing.sampler.busy_share

        batch = self._training_batch(tries, busy)
        is_off_policy = self._answering.sample is not generate or options.max_lag > 0
        # In the first step on a batch every ratio is 1, so one step needs no pass to find that out.
        if isinstance(engine, GRPOEngine) and (is_off_policy or not is_used_once):
            batch = with_old_logprobs(batch, engine, is_off_policy)
        records = [
            record | ({"refilled": group is not groups[-1]} if options.refill else {})
            for groups in tries
            for group in groups
            for record in records_of(group)
        ]
        self._record("training", position.batch, records)
        settled = min(gather(self._share.place_of(backlog.first)))
        ends_epoch = settled // len(self._prompts) > position.settled // len(self._prompts)
        # Only now, so that after an error this batch comes again.
        self._position = Position(position.batch + 1, backlog, step, settled, ends_epoch)
        return made_by(self, batch)

    def _check_can_train(self) -> None:
        if not self.has_a_loss:
            raise TypeError(
                f"A {type(self.engine).__name__} can only be evaluated on rollouts. Pass them as "
                "eval_batches, or train on them with a GRPOEngine."
            )
        if isinstance(self.engine, GRPOEngine) and self._settings.n == 1:
            raise ValueError("GRPO compares a prompt's answers. To train, pass n=2 or more.")
        if self._temperature != self._temperature_of_the_engine:
            raise ValueError(
                f"temperature={self._temperature} is for evaluation, and the engine scores its "
                f"answers at {self._temperature_of_the_engine}. To train at another temperature, "
                "pass it to the engine, and leave it out of rollouts."
            )

    @property
    def _temperature_of_the_engine(self) -> float:
        if isinstance(self.engine, DistillEngine):  # There it is a Variable.
            return float(self.engine.temperature.get_raw_value())
        return self.engine.temperature if isinstance(self.engine, GRPOEngine) else 1.0

    @property
    def _temperature(self) -> float:
        given = self._options.temperature
        return self._temperature_of_the_engine if given is None else given

    def _shuffled(self, epoch: int) -> np.ndarray:
        return np.random.default_rng([self._options.seed, epoch]).permutation(len(self._prompts))

    def _group(self, number: int) -> Group:
        epoch, index = divmod(self._share.place_of(number), len(self._prompts))
        return Group(number, epoch, self._unanswered(self._prompts[self._order(epoch)[index]]))

    def _unanswered(self, prompt: Prompt) -> list[Episode]:
        limit = self._settings.limit_after(prompt.ids, self.engine.model)
        return [Episode(prompt, Draft(limit)) for _ in range(self._settings.n)]

    @contextlib.contextmanager
    def _writing(self, model: Any, number: int, overlaps: bool) -> Iterator[Writing]:
        self._processes.have_failed, options = False, self._options
        with jax.set_mesh(None):
            key = jax.random.fold_in(jax.random.key(options.seed), np.uint32(number))
        settings = dataclasses.replace(self._settings, temperature=self._temperature)
        others = [getattr(self.engine, name, None) for name in ("teacher", "reference")]
        others += self._rewards.models if self._rewards else []
        overlap, beside = min(options.max_lag + 1, _MOST_OVERLAP), mebibytes_beside(model, others)
        demand = Demand(options.rows, self._prompt_width, overlap, beside)
        with Handle(self.engine).placement.axes.in_use():  # Rows are split as in training.
            sampler = self._answering.sampler(model, settings, demand, key)
            with Writing(self._answering, sampler, model, settings, overlaps) as writing:
                yield writing

    def _scored(self, groups: list[list[Episode]]) -> tuple[list[Scored], Arrays]:
        """Returns each group with its rewards, and the rewards of all answers."""
        episodes, n = [episode for group in groups for episode in group], self._settings.n
        asked = [x.prompt for x in episodes], [x.answer() for x in episodes], self._processes
        scores = self._rewards(*asked) if self._rewards else {}
        by_group = (
            {k: x[i * n : (i + 1) * n] for k, x in scores.items()} for i in itertools.count()
        )
        return list(map(Scored, groups, by_group)), scores

    def _batch(self, episodes: list[Episode], by_answer: Arrays) -> Arrays:
        if self._answering.environment is not None:
            by_answer = by_answer | {"turns": np.array([len(x.turns) for x in episodes])}
        shape = self._share.rows, self._settings.n, self._prompt_width, self._settings.max_tokens
        batch = self._answering.pictures.in_batch(grouped(episodes, by_answer, shape))
        if isinstance(self.engine, GRPOEngine):
            batch = with_advantages(batch, self._options.normalize)
        return batch

    def _training_batch(self, tries: list[list[Scored]], busy: float | None) -> Arrays:
        groups = [each[-1] for each in tries]
        episodes = [episode for group in groups for episode in group.episodes]
        by_answer = {k: np.concatenate([x.scores[k] for x in groups]) for k in groups[0].scores}
        if busy is not None:
            by_answer["lag"] = np.array([x.lag for x in episodes])
            by_answer["busy_slots"] = np.full(len(episodes), busy)
        batch = self._batch(episodes, by_answer)
        if not self._options.refill:
            return batch
        if not (self._has_said_why_idle or any(gather(bool(batch["loss_mask"].any())))):
            warn(refill.why_nothing_differs(tries))
            self._has_said_why_idle = True
        return batch | refill.fields_of_replaced(tries)

    def _record(self, kind: str, number: int, records: list[Record]) -> None:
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
        summary = (
            f"Rollouts of {len(self._prompts):,} prompts. A batch has {self._settings.n} answers "
            f"to each of {self._share.rows}, and {self._position.batch:,} have been drawn for "
            "training."
        )
        return "\n".join([summary, *lines_of(self._latest)])
