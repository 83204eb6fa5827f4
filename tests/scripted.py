"""Rollouts whose answers a test dictates, and a small run with a tool that can be killed."""

import asyncio
import functools
import os
import random
import signal
import sys

import numpy as np
import optax

from helpers import configure_jax, saving
from maxengine.post_training import GRPOEngine
from maxengine.pretrained import Samples, rollouts
from tiny import make_tokenizer, tuned


def says(tokenizer, *turns):
    """A sampler whose answer i, in its turn t, is `turns[t][i]`. One with <end> has finished."""

    def sample(model, prompts, *, n, max_tokens, **options):
        texts = turns[len(sample.prompts) % len(turns)]
        sample.prompts.append([tokenizer.decode(ids) for ids in prompts])
        tokens = np.full((len(prompts) * n, max_tokens), -100)
        for index, row in enumerate(tokens):
            ids = tokenizer.encode(texts[index % len(texts)])[:max_tokens]
            row[: len(ids)] = ids
        tokens = tokens.reshape(len(prompts), n, -1)
        return Samples(tokens, np.where(tokens < 0, 0, -3.0), np.isin(tokens, [2, 3]).any(axis=-1))

    sample.prompts = []
    return sample


@functools.cache
def idle_engine():
    """Tests that take no step share it, and so its programs."""
    return GRPOEngine(tuned(), optax.sgd(0.0), reference=False)


def scripted(reward, *turns, examples=("q",), tokenizer=None, engine=None, **options):
    tokenizer = tokenizer or make_tokenizer()
    usual = {"n": len(turns[0]), "rows": 1, "max_tokens": 32, "sample": says(tokenizer, *turns)}
    examples = list(examples) if isinstance(examples, str) else examples
    return rollouts(engine or idle_engine(), examples, tokenizer, reward, **usual | options)


def drawn(batches):
    """Returns a first batch without the trainer's log-probabilities, so that nothing compiles."""
    return next(batches.for_evaluation(averaged=False))


async def echo(example, messages):
    await asyncio.sleep(random.SystemRandom().random() / 200)  # No result may depend on this.
    text = messages[-1]["content"]
    return [{"role": "tool", "content": text[:2]}] if len(text) % 3 else None


def run_with_a_tool(folder, before_each_reward=lambda: None, is_lagging=False, **options):
    def short(example, answer):
        before_each_reward()
        return None if is_lagging and example == "b" else -len(answer) / 10

    def turns(example, answer):
        return 0 if is_lagging and example == "b" else len(answer.messages)

    engine = GRPOEngine(tuned(**options), optax.adam(0.03), reference=False)
    task = {
        "reward": {"short": short, "turns": turns},
        "tokenizer": make_tokenizer(),
        "environment": echo,
        "stop": list(range(2, 12)),
        "max_tokens": 16,
        "rows": 2,
        "log": f"{folder}/log.jsonl",
    }
    lagging = {"max_lag": 2, "refill": True, "max_tokens": 48} if is_lagging else {}
    batches = rollouts(engine, list("abcde"), n=4, **task | lagging)
    held_out = rollouts(engine, list("xyzwv"), n=4, **task)
    steps, every = (15, 2) if is_lagging else (7, 4)
    engine.evaluate(held_out)  # A baseline, which every restart takes again.
    evaluating = {"eval_batches": held_out, "eval_every": 3}
    saves = saving(f"{folder}/run", every)
    return engine, engine.fit(batches, until_step=steps, **evaluating, **saves)


if __name__ == "__main__":
    configure_jax(devices=8)
    left = iter(range(int(sys.argv[2])))

    def count_down():
        if next(left, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)

    run_with_a_tool(sys.argv[1], count_down, is_lagging=len(sys.argv) > 3)
