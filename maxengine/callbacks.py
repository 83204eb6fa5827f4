"""Callbacks for `Engine.fit`. Each is a function of `(engine, metrics)`.

If a callback has a `flush` method, `fit` calls it when it ends.
"""

import math
import os
import uuid
from collections.abc import Callable
from typing import Any

import jax

from maxengine._loop.history import LateReader
from maxengine._numerics.checks import whole_number
from maxengine._numerics.metrics import StepMetrics

__all__ = ["TensorBoard", "every"]


def every(n: int, fn: Callable[[Any, StepMetrics], Any]) -> Callable[[Any, StepMetrics], None]:
    """Returns a callback that calls `fn` at the steps that are multiples of `n`."""
    n = whole_number("n", n)
    if not callable(fn):
        raise TypeError(f"fn={fn!r} cannot be called. Pass a function of (engine, metrics).")

    def callback(engine: Any, metrics: StepMetrics) -> None:
        if int(metrics.step) % n == 0:
            fn(engine, metrics)

    if hasattr(fn, "flush"):
        callback.flush = fn.flush  # type: ignore[attr-defined]
    return callback


class TensorBoard:
    """Writes the scalar metrics to `logdir`, from the first process. It needs tensorboardX.

    Each step is written two calls later, so that the device is not kept waiting. In a loop of
    your own, call `flush` at the end.
    """

    def __init__(self, logdir: str | os.PathLike[str]) -> None:
        try:
            from tensorboardX import SummaryWriter
        except ImportError as error:
            raise ImportError("TensorBoard needs tensorboardX: pip install tensorboardX") from error
        self._open = lambda: SummaryWriter(
            os.path.expanduser(logdir), flush_secs=10, filename_suffix=f".{uuid.uuid4().hex[:8]}"
        )
        self._writer: Any = None
        self._reader = LateReader(self._write)

    def __call__(self, engine: Any, metrics: StepMetrics) -> None:
        if jax.process_index() == 0:
            self._reader.push(metrics)

    def _write(self, row: dict[str, Any]) -> None:
        self._writer = self._writer or self._open()
        step = row.pop("step")
        for name, value in row.items():
            if isinstance(value, int | float) and math.isfinite(value):
                self._writer.add_scalar(name, value, step)

    def flush(self) -> None:
        """Writes all that is outstanding to disk."""
        self._reader.flush()
        if self._writer is not None:
            self._writer.close()  # Its own flush leaves events in a queue.
            self._writer = None
