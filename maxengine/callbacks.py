"""Callbacks for `Engine.fit`. Each is a function of `(engine, metrics)`.

If a callback has a `flush` method, `fit` calls it when it ends. One with `get_state` and
`set_state` is part of the run: it is saved and rolled back, and starts afresh in a new run.
"""

import os
from collections.abc import Callable

import jax

from maxengine._engine import Engine
from maxengine._loop.record import Row
from maxengine._loop.roster import Tracker
from maxengine._loop.tensorboard import TensorBoard
from maxengine._loop.watchers import EarlyStopping, KeepBest, StopTraining
from maxengine._numerics.checks import whole_number
from maxengine._numerics.metrics import StepMetrics

__all__ = ["EarlyStopping", "KeepBest", "Profile", "StopTraining", "TensorBoard", "every"]


def every(
    n: int, fn: Callable[[Engine, StepMetrics], object]
) -> Callable[[Engine, StepMetrics], None]:
    """Returns a callback that calls `fn` at the steps that are multiples of `n`.

    >>> show = every(2, lambda engine, metrics: print(metrics.step))
    >>> _ = engine.fit([batch] * 5, callbacks=[show], progress=False)
    2
    4
    """
    n = whole_number("n", n)
    if not callable(fn):
        raise TypeError(f"fn={fn!r} cannot be called. Pass a function of (engine, metrics).")

    def callback(engine: Engine, metrics: StepMetrics) -> None:
        if int(metrics.step) % n == 0:
            fn(engine, metrics)

    def write_row(row: Row) -> None:
        assert isinstance(fn, Tracker)
        if row["step"] % n == 0 or "loss" not in row:  # An evaluation comes in a row of its own.
            fn.write_row(row)

    attributes = vars(callback)
    attributes["__wrapped__"] = getattr(fn, "__wrapped__", fn)
    if hasattr(fn, "flush"):
        attributes["flush"] = fn.flush
    if isinstance(fn, Tracker):
        attributes.update(write_row=write_row, forget_after=fn.forget_after)
    return callback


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

    def __call__(self, engine: Engine, metrics: StepMetrics) -> None:
        step = int(metrics.step)
        first = max(self.start, 1)
        if not self._done and first <= step < first + self.steps:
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
