"""Group relative policy optimization, from a file of prompts to an adapter."""

import functools
from typing import Any

from maxengine import History
from maxengine.post_training import GRPOEngine
from maxengine.pretrained import rollouts
from maxengine.tune._job import Job
from maxengine.tune._options import Dtype, Function, Name, Quantize, Tracker, with_shared_help
from maxengine.tune._prompts import task_of


@with_shared_help
def grpo(
    model: Name,
    data: Any,
    *,
    out: Name,
    reward: Function | None = None,
    steps: int | None = None,
    n: int = 8,
    rows: int | None = None,
    max_tokens: int | None = None,
    learning_rate: float | None = None,
    rank: int | None = None,
    convert: Function | None = None,
    image_tokens: int | None = None,
    held_out: float | None = None,
    microbatches: int | None = None,
    quantize: Quantize | None = None,
    dtype: Dtype | None = None,
    seed: int = 0,
    track: Tracker | None = None,
    dry_run: bool = False,
) -> History | None:
    """Moves a model towards its own better answers to prompts. The same call resumes its run.

    Args:
      reward: file.py:function, of (example, answer). By default 1 for the example's own answer.
      steps: By default one pass over the prompts, within 30 and 1,000.
      n: The answers to each prompt.
      rows: The prompts in a step. Those whose answers all get the same reward are replaced.
      max_tokens: The most in an answer. By default it goes by the reward and the model.
    """
    job = Job("grpo", dict(locals()))
    if n < 2:
        raise ValueError("GRPO compares a prompt's answers. Pass n=2 or more.")
    task = task_of(job, reward, seed)
    prompts = len(task.training)
    rows = job.rows(min(max(prompts / 40, 2), 16), "small data gets small batches")
    steps = job.choose(
        "steps", min(max(prompts // rows, 30), 1000), "about one pass, or at least 30"
    )
    tx = job.adamw(4e-5, 1, steps)
    make_engine = functools.partial(GRPOEngine, tx=tx, clip_norm=1.0, reference=False)
    job.plan(make_engine, task.shapes(rows, n), steps)
    if dry_run:
        return None

    engine = job.load()
    options = {
        "tokenizer": engine.model.processor or engine.model.tokenizer,
        "reward": task.reward,
        "seed": seed,
    }
    options["max_tokens"] = task.max_tokens
    training = rollouts(engine, task.training, n=n, rows=rows, refill=True, **options)
    # Each of these rows has a prompt of its own, so fewer fit than a step has answers.
    height = rows * max(n * task.max_tokens // (task.longest + task.max_tokens), 1)
    greedy = rollouts(engine, task.held_out, n=1, rows=height, temperature=0, **options)
    return job.run(engine, training, greedy, until_step=steps)
