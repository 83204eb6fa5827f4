"""Callbacks for `Engine.fit`. Each is a function of `(engine, metrics)`.

If a callback has a `flush` method, `fit` calls it when it ends.
"""

import collections
import math
import os
import uuid
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax

from maxengine._loop.watchers import EarlyStopping, KeepBest, StopTraining
from maxengine._numerics.checks import whole_number
from maxengine._numerics.metrics import StepMetrics
from maxengine._numerics.norm import PyTree

if TYPE_CHECKING:
    from maxengine._engine import Engine

__all__ = ["EarlyStopping", "KeepBest", "Profile", "StopTraining", "TensorBoard", "every"]


def every(
    n: int, fn: Callable[["Engine", StepMetrics], object]
) -> Callable[["Engine", StepMetrics], None]:
    """Returns a callback that calls `fn` at the steps that are multiples of `n`.

    >>> show = every(2, lambda engine, metrics: print(metrics.step))
    >>> _ = engine.fit([batch] * 5, callbacks=[show], progress=False)
    2
    4
    """
    n = whole_number("n", n)
    if not callable(fn):
        raise TypeError(f"fn={fn!r} cannot be called. Pass a function of (engine, metrics).")

    def callback(engine: "Engine", metrics: StepMetrics) -> None:
        if int(metrics.step) % n == 0:
            fn(engine, metrics)

    if hasattr(fn, "flush"):
        callback.flush = fn.flush  # type: ignore[attr-defined]
    callback.__wrapped__ = getattr(fn, "__wrapped__", fn)  # type: ignore[attr-defined]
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
        self._writer: PyTree = None
        self._unread: collections.deque[StepMetrics] = collections.deque()

    def __call__(self, engine: "Engine", metrics: StepMetrics) -> None:
        if jax.process_index() == 0:
            self._unread.append(metrics)
            while len(self._unread) > 2:
                self._write(self._unread.popleft().to_dict())

    def _write(self, row: dict[str, PyTree]) -> None:
        self._writer = self._writer or self._open()
        step = row.pop("step")
        if not row["weight"]:  # The means of a fully masked batch are 0, and would show as dips.
            row = {key: x for key, x in row.items() if key.startswith(("eval/", "skip", "weight"))}
        for name, value in row.items():
            if isinstance(value, int | float) and math.isfinite(value):
                self._writer.add_scalar(name, value, step)

    def flush(self) -> None:
        """Writes all that is outstanding to disk."""
        while self._unread:
            self._write(self._unread.popleft().to_dict())
        if self._writer is not None:
            self._writer.close()  # Its own flush leaves events in a queue.
            self._writer = None


class Profile:
    """Writes a JAX trace of a window of steps, for XProf, TensorBoard or Perfetto.

    >>> _ = engine.fit([batch] * 6, callbacks=[Profile("trace", start=2, steps=3)], progress=False)

    Args:
      logdir: Where the trace goes. Each process writes its own.
      start: The step after which it begins. It is at least 1, so compiling stays out of it.
      steps: How many steps it covers. With `steps_per_call`, that is rounded up to whole calls.
    """

    def __init__(self, logdir: str | os.PathLike[str], *, start: int, steps: int) -> None:
        self.logdir = os.path.expanduser(logdir)
        self.start, self.steps = (
            whole_number("start", start, minimum=0),
            whole_number("steps", steps),
        )
        self._end: int | None = None  # The last step of the trace under way.
        self._done = False

    def __call__(self, engine: "Engine", metrics: StepMetrics) -> None:
        step = int(metrics.step)
        if not self._done and self.start <= step < self.start + self.steps + (not self.start):
            # Reading the step waits for it, so that no earlier work is in the trace.
            self._end, self._done = int(engine.step[...]) + self.steps, True
            jax.profiler.start_trace(self.logdir)
        elif self._end is not None and step >= self._end:
            jax.block_until_ready(metrics)
            self.flush()

    def flush(self) -> None:
        """Ends the trace, if the run ends inside the window."""
        if self._end is not None:
            self._end = None
            jax.profiler.stop_trace()
