"""Batches for GRPO, sampled from an engine's live weights and scored by a function."""

import collections
import functools
import hashlib
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from maxengine._numerics.checks import whole_number
from maxengine.post_training import GRPOEngine, group_advantages
from maxengine.post_training._groups import PADDING
from maxengine.pretrained.data.forms import prompt_in
from maxengine.pretrained.data.records import Source, read_records
from maxengine.pretrained.data.template import Template
from maxengine.pretrained.data.tokenizing import Convert, converted, naming, to_rows
from maxengine.pretrained.sampling.generate import Samples, generate


def rollouts(
    engine: GRPOEngine,
    examples: Source,
    tokenizer: Any,
    reward: Callable[[Any, str], float],
    *,
    n: int,
    rows: int,
    max_tokens: int,
    convert: Convert = None,
    seed: int = 0,
    max_prompt_tokens: int | None = None,
    top_p: float = 1.0,
    stop: int | Sequence[int] | None = None,
    cut_off_reward: float | None = None,
    sample: Callable[..., Samples] = generate,
) -> "Rollouts":
    """Returns an endless iterator of grouped batches, for `fit` or a loop of your own.

    Each samples `n` answers to `rows` prompts, at the engine's temperature. Groups whose rewards
    are all equal are masked, and so is an answer whose reward is NaN. A resume samples nothing
    again.

    Args:
      engine: Its model is sampled, and its `data_shard` says which prompts are this process's.
      examples: As for `chat_batches`, each with a "prompt" or "messages". Plain strings work too.
      tokenizer: `model.tokenizer`.
      reward: A function of an example, as it was given, and an answer's text.
      n: How many answers each prompt gets.
      rows: The prompts in each process's batch.
      max_tokens: The most tokens in an answer.
      convert: As for `chat_batches`. The reward is given what it returns.
      seed: Decides the order of the examples, and the sampling.
      max_prompt_tokens: Longer prompts are dropped. Every batch is as wide as the longest left.
      top_p, stop: As for `generate`.
      cut_off_reward: Given in place of `reward` to an answer that reaches `max_tokens`.
      sample: Another sampler, with the arguments and the result of `generate`.
    """
    if not isinstance(engine, GRPOEngine):
        raise TypeError(f"engine is a {type(engine).__name__}. Pass a GRPOEngine, or a subclass.")
    if not callable(reward):
        raise TypeError(f"reward={reward!r} cannot be called. Pass a function of (example, text).")
    sizes = {
        "n": whole_number("n", n, minimum=2),
        "max_tokens": whole_number("max_tokens", max_tokens),
    }
    template, records, texts = Template(tokenizer), [], []
    for place, record in converted(read_records(examples), convert, collections.Counter()):
        with naming(place):
            example = prompt_in(record)
            texts.append((example.conversations[0], template.prompt(example)))
        records.append(record)
    if not records:
        raise ValueError("There are no examples. Pass some, each with a prompt.")
    encoded = to_rows(template.encoder, [text for _, text in texts])
    # Of the conversations, since a template may write today's date, and a record hold any object.
    digest = hashlib.sha256(repr([conversation for conversation, _ in texts]).encode()).hexdigest()

    engine._take_tokenizer(tokenizer)
    kept = _short_enough(records, [row.tokens for row in encoded], max_prompt_tokens)

    def score(example: Any, answer: np.ndarray, is_finished: bool) -> float:
        if not is_finished and cut_off_reward is not None:
            return cut_off_reward
        ids = answer[answer >= 0].tolist()
        text = tokenizer.decode(ids[:-1] if is_finished else ids, skip_special_tokens=True)
        return float(reward(example, text))

    return Rollouts(
        engine,
        kept,
        functools.partial(sample, top_p=top_p, stop=stop, **sizes),
        score,
        rows=whole_number("rows", rows),
        seed=whole_number("seed", seed, minimum=0),
        fingerprint=f"{digest} {len(kept), n, rows, seed}",
    )


def _short_enough(
    records: list[Any], prompts: list[np.ndarray], limit: int | None
) -> list[tuple[Any, np.ndarray]]:
    kept = list(zip(records, prompts, strict=True))
    if limit is not None:
        kept = [(record, ids) for record, ids in kept if len(ids) <= limit]
    if not kept:
        raise ValueError(f"No prompt fits max_prompt_tokens={limit}. Raise it.")
    if jax.process_index() == 0:
        lengths = [len(ids) for _, ids in kept]
        logging.getLogger("maxengine").warning(
            f"Read {len(kept):,} prompts of {np.mean(lengths):,.0f} tokens on average, padded to "
            f"{max(lengths):,}; {len(records) - len(kept):,} dropped by max_prompt_tokens."
        )
    return kept


class Rollouts(Iterator[dict[str, np.ndarray]]):
    """Its state is the number of the next batch, which decides that one's prompts and key.

    Attributes:
      fingerprint: What `fit` compares when it resumes, in place of batches.
    """

    def __init__(
        self,
        engine: GRPOEngine,
        examples: list[tuple[Any, np.ndarray]],
        sample: Callable[..., Samples],
        score: Callable[[Any, np.ndarray, bool], float],
        *,
        rows: int,
        seed: int,
        fingerprint: str,
    ) -> None:
        self._engine, self._examples, self._sample, self._score = engine, examples, sample, score
        self._rows, self._seed, self.fingerprint = rows, seed, fingerprint
        self._width = max(len(ids) for _, ids in examples)  # One shape, so that one step compiles.
        self._next = 0
        self._order = functools.lru_cache(2)(self._shuffled)

    def get_state(self) -> int:
        return self._next

    def set_state(self, state: int) -> None:
        self._next = state

    def _shuffled(self, epoch: int) -> np.ndarray:
        return np.random.default_rng([self._seed, epoch]).permutation(len(self._examples))

    def __next__(self) -> dict[str, np.ndarray]:
        part, parts = self._engine.data_shard
        first = (self._next * parts + part) * self._rows
        places = (divmod(first + row, len(self._examples)) for row in range(self._rows))
        chosen = [self._examples[self._order(epoch)[index]] for epoch, index in places]
        with jax.set_mesh(None):
            key = jax.random.fold_in(jax.random.key(self._seed), self._next)
        prompts = [ids.tolist() for _, ids in chosen]
        sampled = self._sample(
            self._engine.model, prompts, key=key, temperature=self._engine.temperature
        )
        tokens, logprobs, finished = map(np.asarray, sampled)
        rewards = np.zeros(finished.shape, np.float32)
        for row, answer in np.ndindex(rewards.shape):
            rewards[row, answer] = self._score(
                chosen[row][0], tokens[row, answer], bool(finished[row, answer])
            )
        with jax.set_mesh(None):
            advantages = np.asarray(group_advantages(rewards))
        teaches = np.isfinite(rewards) & advantages.any(axis=1, keepdims=True)
        prompt = np.full((self._rows, self._width), PADDING, np.int32)
        for row, ids in enumerate(prompts):
            prompt[row, : len(ids)] = ids
        self._next += 1  # Only now, so that after an error in the reward this batch comes again.
        return {
            "prompt": prompt,
            "tokens": tokens,
            "loss_mask": (tokens >= 0) & teaches[..., None],
            "advantages": advantages,
            "old_logprobs": logprobs,
            "rewards": rewards,
            "finished": finished,
        }
