"""Callbacks that follow an evaluation metric, and the way for any callback to end a run."""

import math
from collections.abc import Mapping

from maxengine._checkpoint.errors import CheckpointError
from maxengine._checkpoint.paths import PathLike, open_store
from maxengine._checkpoint.reading import first_that_loads, has_step
from maxengine._core import Core
from maxengine._numerics.checks import flag, whole_number
from maxengine._numerics.metrics import StepMetrics
from maxengine._numerics.norm import PyTree
from maxengine._runtime.log import warn


class StopTraining(Exception):
    """Raise it in a callback to end `fit`, which then evaluates, saves and returns as usual."""


class Watcher:
    """A callback that acts on each evaluation."""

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

    def __call__(self, engine: Core, metrics: StepMetrics) -> None:
        self.show(engine, metrics.aux)

    def join(self, run: str | None) -> None:
        """Called before each call of `fit` trains, with the id of its run."""

    def show(self, engine: Core, results: Mapping[str, PyTree]) -> None:
        """Acts on the results of an evaluation, if these hold any."""
        evaluated = [key for key in results if key.startswith("eval/")]
        if not evaluated:
            return
        if self.metric not in results:
            raise ValueError(f"metric={self.metric!r} was not evaluated. Use one of {evaluated}.")
        value = float(results[self.metric])
        if math.isfinite(value):
            self._evaluated(engine, value)
        else:  # It says nothing of progress, and must not use up patience.
            warn(f"{self.metric} is {value}, so {type(self).__name__} passes over it.")

    def _evaluated(self, engine: Core, value: float) -> None:
        raise NotImplementedError

    def _is_gain(self, value: float) -> bool:
        if self.best is None:
            return True
        return value < self.best if self.mode == "min" else value > self.best

    @property
    def has_stopped(self) -> bool:
        """Whether it has ended the run, in this process or before a restart."""
        return False


class EarlyStopping(Watcher):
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

    def __init__(
        self, metric: str = "eval/loss", *, patience: int, mode: str | None = None
    ) -> None:
        super().__init__(metric, mode)
        self.patience, self._waited = whole_number("patience", patience), 0

    def _evaluated(self, engine: Core, value: float) -> None:
        self._waited += 1
        if self._is_gain(value):
            self.best, self._waited = value, 0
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

    The score to beat is the one in `directory`, so it holds across restarts and rollbacks. A new
    run needs a new directory.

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

    def __init__(
        self,
        directory: PathLike,
        metric: str = "eval/loss",
        *,
        mode: str | None = None,
        include_frozen: bool = True,
    ) -> None:
        super().__init__(metric, mode)
        self.directory = open_store(directory).root
        self.include_frozen = flag("include_frozen", include_frozen)
        self._label: dict[str, PyTree] | None = None

    def join(self, run: str | None) -> None:
        self._label, self.best = {"metric": self.metric, "mode": self.mode, "run": run}, None
        store = open_store(self.directory)
        if not has_step(store, None):
            return
        extra = first_that_loads(store, None, lambda reader: reader.manifest["extra"])
        found = {key: extra.get(key) for key in self._label} if isinstance(extra, dict) else {}
        if found | {"run": run} != self._label:
            raise CheckpointError(
                f"{self.directory} holds a checkpoint that is not the best by {self.metric}, "
                "and KeepBest would delete it. Give it a directory of its own."
            )
        if found["run"] != run:
            raise CheckpointError(
                f"{self.directory} holds the best weights of another run, which would be served "
                "as this one's. Give each run a directory of its own, or delete that one. For "
                "several epochs, make one call of fit with epochs=."
            )
        self.best = extra["value"]

    def _evaluated(self, engine: Core, value: float) -> None:
        if self._label is None:  # In a loop of the user's own.
            self.join(None)
        if self._is_gain(value):
            extra = {**(self._label or {}), "value": value}
            frozen = self.include_frozen
            engine.save(self.directory, extra=extra, keep=1, include_frozen=frozen, overwrite=True)
            self.best = value
