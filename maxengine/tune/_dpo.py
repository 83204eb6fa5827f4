"""Direct preference optimization, from a file to an adapter."""

import functools
from typing import Any

from maxengine import History
from maxengine.post_training import DPOEngine
from maxengine.tune._job import Job
from maxengine.tune._options import (
    Dtype,
    Function,
    Name,
    Overlong,
    Quantize,
    Tracker,
    with_shared_help,
)


@with_shared_help
def dpo(
    model: Name,
    data: Any,
    *,
    out: Name,
    beta: float = 0.1,
    epochs: int | None = None,
    length: int | None = None,
    rows: int | None = None,
    overlong: Overlong = "raise",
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
    """Teaches a model to prefer chosen answers to rejected ones. The same call resumes its run.

    Args:
      beta: How closely it keeps to the model that it starts from.
      epochs: The passes over the data. By default 1, or up to 3 for small data.
      length: The most tokens in a prompt and one answer. By default all examples fit.
      rows: The pairs in a step. By default for 256 to 8,192 tokens on a device, by the data's size.
      overlong: What to do with an example that is longer than length.
    """
    job = Job("dpo", dict(locals()))
    training, evaluation = job.chat_batches()
    epochs, steps = job.epochs(training)
    # At the usual rate, a run of under 200 steps would end before its answers had moved apart.
    tx = job.adamw(4e-5 * min(max(200 / steps, 1) ** 0.5, 3), 1, steps)
    make_engine = functools.partial(DPOEngine, tx=tx, beta=beta, clip_norm=1.0)
    job.plan(make_engine, training.shapes(), steps)
    return None if dry_run else job.run(job.load(), training, evaluation, epochs=epochs)
