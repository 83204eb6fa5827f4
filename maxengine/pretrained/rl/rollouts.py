"""The options of `rollouts`, checked."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any

from maxengine._numerics.checks import flag, whole_number
from maxengine.post_training import DistillEngine, GRPOEngine, TokenEngine
from maxengine.pretrained.data.batches import Batches
from maxengine.pretrained.data.records import Source
from maxengine.pretrained.data.template import Template
from maxengine.pretrained.data.tokenizing import Convert
from maxengine.pretrained.model.decoder import Decoder
from maxengine.pretrained.rl.answering import Answering, Environment
from maxengine.pretrained.rl.calls import Processes
from maxengine.pretrained.rl.prompts import read_prompts
from maxengine.pretrained.rl.rewards import Reward, Rewards
from maxengine.pretrained.rl.source import Options, Rollouts
from maxengine.pretrained.sampling.generate import Samples, generate
from maxengine.pretrained.sampling.settings import Settings, Stop, Stops

_LONGEST_LAG = 64


def rollouts(
    engine: TokenEngine,
    examples: Source | Batches,
    tokenizer: Any,
    reward: Reward | Mapping[str, Reward] | None = None,
    *,
    n: int,
    rows: int,
    max_tokens: int,
    weights: Mapping[str, float] | None = None,
    environment: Environment | None = None,
    max_turns: int = 8,
    normalize: bool = True,
    log: str | os.PathLike[str] | None = None,
    convert: Convert = None,
    seed: int = 0,
    max_prompt_tokens: int | None = None,
    top_k: int | None = None,
    top_p: float = 1.0,
    stop: Stop = None,
    cut_off_reward: float | None = None,
    sample: Callable[..., Samples] = generate,
    max_lag: int = 0,
    refill: bool = False,
    temperature: float | None = None,
) -> Rollouts:
    """Returns batches that are sampled from an engine's live weights, at its temperature.

    `next` never ends. For `fit` an epoch is one pass over the examples, and so is an evaluation.

    Args:
      engine: Its model is sampled, and its `data_shard` says which prompts are this process's.
        A `GRPOEngine` or a `DistillEngine` can train on the batches, and any can evaluate them.
      examples: As for `chat_batches`, each with a "prompt" or "messages". Plain strings work too.
        So does the result of `chat_batches` or of its `split`, whose last answers are held back.
      tokenizer: `model.tokenizer`.
      reward: A function of `(example, answer)` that may be `async`, a `Batched`, a reward model,
        or a dict of those by name. None and NaN mean that it does not apply. The answer is a
        string that also has `messages`, `tokens` and `finished`. Distillation needs no reward.
      n: How many answers each prompt gets.
      rows: The prompts in each process's batch.
      max_tokens: The most tokens in an answer, with all of its turns and replies.
      weights: By name, what each reward is multiplied by in their sum. By default 1.
      environment: A function of `(example, messages)` that may be `async`, and is called when the
        model ends a turn. It returns the messages that come next, or None to end the answer.
      max_turns: The most turns that the model takes in an answer.
      normalize: Whether advantages are divided by their group's standard deviation.
      log: A file to which each answer and its rewards are added, as JSON Lines.
      convert: As for `chat_batches`. The rewards and the environment are given what it returns.
      seed: Decides the order of the examples, and the sampling.
      max_prompt_tokens: Longer prompts are dropped. Every batch is as wide as the longest left.
      top_k, top_p, stop: As for `generate`. A stop ends a turn.
      cut_off_reward: Given in place of the rewards to an answer that is not `finished`.
      sample: Another sampler, with the arguments and the result of `generate`.
      max_lag: Through how many batches an answer may run on. Above 0, new groups take the slots of
        answers that have ended, and each token is weighted for the weights that drew it.
      refill: Whether a group whose rewards are all equal is replaced by a further prompt's, up to
        three times for each row.
      temperature: For evaluation, in place of the engine's, or else of 1. 0 is greedy.
    """
    if not isinstance(engine, TokenEngine):
        raise TypeError(
            f"engine is a {type(engine).__name__}. Pass a GRPOEngine, or another TokenEngine."
        )
    rewards = None
    is_wanted = not isinstance(engine, DistillEngine) or (weights, cut_off_reward) != (None, None)
    if reward is not None or is_wanted:
        rewards = Rewards(reward, weights, cut_off_reward)  # type: ignore[arg-type]
    if not (environment is None or callable(environment)):
        raise TypeError("environment cannot be called. Pass a function of (example, messages).")
    if not callable(sample) or (sample is generate and not isinstance(engine.model, Decoder)):
        raise TypeError(
            "The model cannot be sampled. Pass one that load made, or a function as sample=."
        )
    settings = Settings(n, max_tokens, 1.0, top_k, top_p, stop)
    if temperature is not None:
        dataclasses.replace(settings, temperature=temperature)  # This checks it.
    options = Options(
        whole_number("rows", rows),
        whole_number("seed", seed, minimum=0),
        flag("normalize", normalize),
        whole_number("max_lag", max_lag, minimum=0),
        flag("refill", refill),
        temperature,
    )
    _check_can_be_scheduled(options, engine, sample)

    template, max_turns = Template(tokenizer), whole_number("max_turns", max_turns)
    prompts = read_prompts(examples, template, convert, max_prompt_tokens, engine.model)
    if prompts.pictures and (sample is not generate or (rewards and rewards.models)):
        raise ValueError(
            "A sampler of your own and a reward model are given only text, and these prompts have "
            "images. Leave sample out, and give a function as the reward."
        )
    if prompts.pictures and isinstance(engine, DistillEngine):
        raise ValueError("A teacher cannot be given the student's images. Distil on text.")
    engine.check_data_source(template, trains=True)  # A template has its tokenizer, as batches do.
    if isinstance(engine.model, Decoder):
        Stops.of(engine.model, stop)
    processes = Processes(engine.data_shard[0])
    answering = Answering(template, sample, environment, max_turns, processes, prompts.pictures)
    return Rollouts(engine, prompts, answering, rewards, settings, options, log)


def _check_can_be_scheduled(options: Options, engine: TokenEngine, sample: object) -> None:
    if options.max_lag > _LONGEST_LAG:
        raise ValueError(f"max_lag={options.max_lag} is over {_LONGEST_LAG}. About 4 is enough.")
    if options.max_lag and sample is not generate:
        raise ValueError(
            "max_lag lets answers run on, and a sampler of your own returns only whole ones. "
            "Leave out max_lag or sample."
        )
    if options.refill and not isinstance(engine, GRPOEngine):
        raise ValueError(
            f"refill replaces the groups that teach GRPO nothing, and the engine is a "
            f"{type(engine).__name__}. Leave it out."
        )
