"""Callbacks that follow an evaluation metric, and the way for any callback to end a run."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

from maxengine._checkpoint.errors import CheckpointError
from maxengine._checkpoint.reading import available_steps, first_that_loads
from maxengine._checkpoint.store import PathLike, open_store
from maxengine._numerics.checks import whole_number
from maxengine._numerics.metrics import StepMetrics
from maxengine._numerics.norm import PyTree

if TYPE_CHECKING:
    from maxengine._engine import Engine


class StopTraining(Exception):
    """Raise it in a callback to end `fit`, which then evaluates, saves and returns as usual."""


class Watcher:
    """A callback that acts on each evaluation. `fit` saves its state with the run."""

    def __init__(self, metric: str, mode: str) -> None:
        if mode not in ("min", "max"):
            raise ValueError(f"mode={mode!r} is unknown. Pass 'min' or 'max'.")
        self.metric, self.mode = metric, mode
        self.best: float | None = None

    def __call__(self, engine: "Engine", metrics: StepMetrics) -> None:
        self.show(engine, metrics.aux)

    def show(self, engine: "Engine", results: Mapping[str, PyTree]) -> None:
        """Acts on the results of an evaluation, if these hold any."""
        if evaluated := [key for key in results if key.startswith("eval/")]:
            if self.metric not in results:
                raise ValueError(
                    f"metric={self.metric!r} was not evaluated. Use one of {evaluated}."
                )
            self._evaluated(engine, float(results[self.metric]))

    def _evaluated(self, engine: "Engine", value: float) -> None:
        raise NotImplementedError

    def _is_gain(self, value: float) -> bool:
        if self.best is None or not math.isfinite(value):
            return math.isfinite(value)
        return value < self.best if self.mode == "min" else value > self.best

    @property
    def has_stopped(self) -> bool:
        """Whether it has ended the run, in this process or before a restart."""
        return False

    def get_state(self) -> PyTree:
        return None

    def set_state(self, state: PyTree) -> None:
        pass


class EarlyStopping(Watcher):
    """Ends `fit` after `patience` evaluations in a row with no gain. It survives a resume.

    >>> stop = EarlyStopping(patience=2)
    >>> options = {"eval_batches": [0 * batch], "eval_every": 1, "progress": False}
    >>> len(engine.fit([batch] * 99, callbacks=[stop], **options)) < 99
    True

    Args:
      metric: The result of evaluation to follow.
      patience: How many evaluations may fail to beat the best.
      mode: "min" if lower is better, and "max" if higher is.
    """

    def __init__(self, metric: str = "eval/loss", *, patience: int, mode: str = "min") -> None:
        super().__init__(metric, mode)
        self.patience, self._waited = whole_number("patience", patience), 0

    def _evaluated(self, engine: "Engine", value: float) -> None:
        gained = self._is_gain(value)
        self.best, self._waited = (value, 0) if gained else (self.best, self._waited + 1)
        if self._waited >= self.patience:
            raise StopTraining(f"{self.metric} has not improved in {self._waited} evaluations.")

    @property
    def has_stopped(self) -> bool:
        return self._waited >= self.patience

    def get_state(self) -> PyTree:
        return [self.best, self._waited]

    def set_state(self, state: PyTree) -> None:
        self.best, self._waited = state


class KeepBest(Watcher):
    """Keeps a checkpoint of the best evaluation so far. `restore_model(directory, model)` loads it.

    The score to beat is the one in `directory`, so it holds across restarts.

    >>> options = {"eval_batches": [batch], "eval_every": 2, "progress": False}
    >>> history = engine.fit([batch] * 6, callbacks=[KeepBest("best")], **options)
    >>> engine.restore("best")["value"] == float(min(history["eval/loss"][1::2]))
    True

    Args:
      directory: A directory for this checkpoint alone.
      metric: The result of evaluation to follow.
      mode: "min" if lower is better, and "max" if higher is.
    """

    def __init__(
        self, directory: PathLike, metric: str = "eval/loss", *, mode: str = "min"
    ) -> None:
        super().__init__(metric, mode)
        self.directory = open_store(directory).root

    def _evaluated(self, engine: "Engine", value: float) -> None:
        label = {"metric": self.metric, "mode": self.mode}
        if self.best is None and available_steps(store := open_store(self.directory)):
            extra = first_that_loads(store, None, lambda reader: reader.manifest["extra"])
            if not (isinstance(extra, dict) and label.items() <= extra.items()):
                raise CheckpointError(
                    f"{self.directory} holds a checkpoint that is not the best by {self.metric}, "
                    "and KeepBest would delete it. Give it a directory of its own."
                )
            self.best = extra["value"]
        if self._is_gain(value):
            engine.save(self.directory, extra=label | {"value": value}, keep=1, overwrite=True)
            self.best = value
