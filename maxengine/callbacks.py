"""Callbacks for `Engine.fit`. Each is a function of `(engine, metrics)`.

If a callback has a `flush` method, `fit` calls it when it ends. One with `get_state` and
`set_state` is part of the run: it is saved and rolled back, and starts afresh in a new run.
"""

import math
import os
from collections.abc import Callable, Mapping

import jax

from maxengine._checkpoint.errors import CheckpointError
from maxengine._checkpoint.reading import available_steps, latest_manifest
from maxengine._checkpoint.saving import wait_for_saves
from maxengine._checkpoint.store import PathLike, Store
from maxengine._engine import Engine
from maxengine._fit.callbacks import EvaluationCallback, StopTraining
from maxengine._history.record import Row
from maxengine._history.tensorboard import TensorBoard
from maxengine._history.writers import Track
from maxengine._numerics.checks import flag, whole_number
from maxengine._numerics.metrics import StepMetrics
from maxengine._numerics.norm import PyTree
from maxengine._sharding.processes import gather, warn

__all__ = ["EarlyStopping", "KeepBest", "Profile", "StopTraining", "TensorBoard", "Track", "every"]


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
        if row["step"] % n == 0 or "loss" not in row:  # An evaluation comes in a row of its own.
            fn.write_row(row)  # type: ignore[attr-defined]

    attributes = vars(callback)
    attributes["__wrapped__"] = getattr(fn, "__wrapped__", fn)
    if hasattr(fn, "flush"):
        attributes["flush"] = fn.flush
    if hasattr(fn, "write_row"):
        attributes.update(write_row=write_row, forget_after=fn.forget_after)  # type: ignore[attr-defined]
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
        self.start = whole_number("start", start, minimum=0)
        self.steps = whole_number("steps", steps)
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


class _BestSoFar(EvaluationCallback):
    """Compares each evaluation with the best before it."""

    def __init__(self, metric: str, mode: str | None) -> None:
        if mode is None and metric.rpartition("/")[2].rpartition("_")[2] != "loss":
            raise ValueError(
                f"metric={metric!r} is not a loss, so which way is better is unknown. Pass "
                "mode='max' if higher is, or mode='min' if lower is."
            )
        if mode not in (None, "min", "max"):
            raise ValueError(f"mode={mode!r} is unknown. Pass 'min' or 'max'.")
        self.metric, self.mode = metric, mode or "min"
        self.best: float | None = None
        self._held_out: int | None = None  # The checksum of the data on which that was scored.

    def _meets_other_data(self, held_out: Callable[[str], int | None]) -> bool:
        """Takes the new checksum. Data that differs at every reading cannot be compared."""
        old, self._held_out = self._held_out, held_out(self.metric)
        differs = None not in (old, self._held_out) and old != self._held_out
        return differs and held_out(self.metric) == self._held_out

    def on_evaluation(self, engine: Engine, results: Mapping[str, PyTree]) -> None:
        if self.metric not in results:
            raise ValueError(
                f"metric={self.metric!r} was not evaluated. Use one of {list(results)}."
            )
        value = float(results[self.metric])
        if not math.isfinite(value):  # It says nothing of progress, and must not use up patience.
            warn(f"{self.metric} is {value}, so {type(self).__name__} passes over it.")
        elif self.best is None or (value < self.best if self.mode == "min" else value > self.best):
            self._on_gain(engine, value)
            self.best = value
        else:
            self._on_no_gain()

    def _on_gain(self, engine: Engine, value: float) -> None:
        raise NotImplementedError

    def _on_no_gain(self) -> None:
        raise NotImplementedError


class EarlyStopping(_BestSoFar):
    """Ends `fit` after `patience` evaluations in a row with no gain. It survives a resume.

    >>> stop = EarlyStopping(patience=2)
    >>> options = {"eval_batches": [0 * batch], "eval_every": 1, "progress": False}
    >>> len(engine.fit([batch] * 99, callbacks=[stop], **options)) < 99
    True

    Args:
      metric: The result of evaluation to follow.
      patience: How many evaluations may fail to beat the best.
      mode: "min" if lower is better, and "max" if higher is. A loss needs none.
    """

    patience: int

    def __init__(
        self, metric: str = "eval/loss", *, patience: int, mode: str | None = None
    ) -> None:
        super().__init__(metric, mode)
        self.patience, self._waited = whole_number("patience", patience), 0

    def on_start(self, run_id: str | None, held_out: Callable[[str], int | None]) -> None:
        if self._meets_other_data(held_out):  # Scores on other data cannot be compared.
            self.best, self._waited = None, 0

    def _on_gain(self, engine: Engine, value: float) -> None:
        self._waited = 0

    def _on_no_gain(self) -> None:
        self._waited += 1
        if self._waited >= self.patience:
            raise StopTraining(f"{self.metric} has not improved in {self._waited} evaluations.")

    def get_state(self) -> PyTree:
        return [self.best, self._waited, self._held_out]

    def set_state(self, state: PyTree) -> None:
        self.best, self._waited, *rest = state
        self._held_out = next(iter(rest), None)  # Older checkpoints lack it.


class KeepBest(_BestSoFar):
    """Keeps a checkpoint of the best evaluation so far. `restore_model(directory, model)` loads it.

    The score to beat is the one in `directory`, so it holds across restarts and rollbacks. A new
    run needs a new directory. It waits for each write, and tries a failed one again once.

    >>> options = {"eval_batches": [batch], "eval_every": 2, "progress": False}
    >>> history = engine.fit([batch] * 6, callbacks=[KeepBest("best")], **options)
    >>> engine.restore("best")["value"] == float(min(history["eval/loss"][1::2]))
    True

    Args:
      directory: A directory for this checkpoint alone.
      metric: The result of evaluation to follow.
      mode: "min" if lower is better, and "max" if higher is. A loss needs none.
      include_frozen: False leaves the model's frozen weights out, as in `Engine.save`.
    """

    directory: PathLike

    def __init__(
        self,
        directory: PathLike,
        metric: str = "eval/loss",
        *,
        mode: str | None = None,
        include_frozen: bool = True,
    ) -> None:
        super().__init__(metric, mode)
        self.directory = Store(directory).root
        self.include_frozen = flag("include_frozen", include_frozen)
        self._label: dict[str, PyTree] | None = None

    def on_start(self, run_id: str | None, held_out: Callable[[str], int | None]) -> None:
        self._label, self.best = {"metric": self.metric, "mode": self.mode, "run": run_id}, None
        if (manifest := latest_manifest(Store(self.directory))) is None:
            self._held_out = held_out(self.metric)
            return
        extra = manifest["extra"]
        found = {key: extra.get(key) for key in self._label} if isinstance(extra, dict) else {}
        if found | {"run": run_id} != self._label:
            raise CheckpointError(
                f"{self.directory} holds a checkpoint that is not the best by {self.metric}, "
                "and KeepBest would delete it. Give it a directory of its own."
            )
        if found["run"] != run_id:
            raise CheckpointError(
                f"{self.directory} holds the best weights of another run, which would be served "
                "as this one's. Give each run a directory of its own, or delete that one. For "
                "several epochs, make one call of fit with epochs=."
            )
        self.best, self._held_out = extra["value"], extra.get("held_out")
        if self._meets_other_data(held_out):
            raise CheckpointError(
                f"The weights in {self.directory} are the best on other held-out data, so their "
                "score cannot be compared. Pass that data, or give KeepBest a new directory."
            )
        self._on_no_gain()

    def on_evaluation(self, engine: Engine, results: Mapping[str, PyTree]) -> None:
        if self._label is None:  # It is called from a loop of the user's own.
            self.on_start(None, lambda _: None)
        super().on_evaluation(engine, results)

    def _on_gain(self, engine: Engine, value: float) -> None:
        def save() -> None:
            extra = {**(self._label or {}), "value": value, "held_out": self._held_out}
            frozen = self.include_frozen
            engine.save(self.directory, extra=extra, keep=1, include_frozen=frozen, overwrite=True)
            wait_for_saves(engine)  # After the next step, these weights could not be saved again.

        try:
            save()
        except CheckpointError as error:
            warn(f"{error} Saving the best weights again.")
            save()

    def _on_no_gain(self) -> None:
        """Raises if the only copy of the best weights has been lost."""
        store = Store(self.directory)
        steps = available_steps(store)
        if not all(gather(bool(steps) and store.is_complete(steps[-1]))):
            raise CheckpointError(
                f"The best weights so far, in {self.directory}, are damaged or gone. Put back a "
                "copy, or delete the directory and run again to keep the best from here on."
            )
