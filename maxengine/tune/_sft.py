"""Supervised fine-tuning, from a file to an adapter."""

import functools
from typing import Any

from maxengine import History
from maxengine.post_training import SFTEngine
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
def sft(
    model: Name,
    data: Any,
    *,
    out: Name,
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
    """Teaches a model the answers in conversations. The same call resumes its run.

    Args:
      epochs: The passes over the data. By default 1, or up to 3 for small data.
      length: The tokens in a row, into which examples are packed. By default all examples fit.
      rows: The rows in a step. By default for 256 to 8,192 tokens on a device, by the data's size.
      overlong: What to do with an example that is longer than length.
    """
    job = Job("sft", dict(locals()))
    training, evaluation = job.chat_batches()
    epochs, steps = job.epochs(training)
    make_engine = functools.partial(SFTEngine, tx=job.adamw(2e-4, 0.5, steps), clip_norm=1.0)
    job.plan(make_engine, training.shapes(), steps)
    return None if dry_run else job.run(job.load(), training, evaluation, epochs=epochs)
