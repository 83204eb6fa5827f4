"""What `fit` does with its callbacks. The built-in ones are in `maxengine.callbacks`."""

import collections
import copy
from collections.abc import Callable, Collection, Iterable, Mapping

from maxengine._checkpoint.encoding import decode, encoded_state
from maxengine._checkpoint.store import PathLike
from maxengine._history.writers import Track
from maxengine._numerics.metrics import StepMetrics
from maxengine._numerics.norm import PyTree
from maxengine._state.graph import notes_on


class StopTraining(Exception):
    """Raise it in a callback to end `fit`, which then evaluates, saves and returns as usual."""


class EvaluationCallback:
    """A callback that acts on evaluations, even on one that comes after its step's callbacks.

    Attributes:
      metric: The result of evaluation that it follows.
      patience: After how many evaluations with no gain it stops the run, if it does.
      directory: Where it saves, if it does.
    """

    metric: str
    patience: int | None = None
    directory: PathLike | None = None

    def __call__(self, engine: PyTree, metrics: StepMetrics) -> None:
        if results := {key: x for key, x in metrics.aux.items() if key.startswith("eval/")}:
            self.on_evaluation(engine, results)

    def on_start(self, run_id: str | None, held_out: Callable[[str], int | None]) -> None:
        """Called as `fit` starts. `held_out(metric)` takes a checksum of that metric's data."""

    def on_evaluation(self, engine: PyTree, results: Mapping[str, PyTree]) -> None:
        raise NotImplementedError


class Callbacks:
    """The callbacks of one call of `fit`, sorted by what they need.

    Attributes:
      after_step: The callbacks to call after each step.
      writers: Those, such as TensorBoard, that are given the history's rows instead.
      after_evaluation, trackers: The `EvaluationCallback`s, and the `Track`s.
    """

    def __init__(self, callbacks: Iterable[Callable[..., object]]) -> None:
        if callable(callbacks):
            raise TypeError("callbacks is one function. Put it in a list: callbacks=[callback].")
        self._all: list[PyTree] = list(callbacks)
        if not all(map(callable, self._all)):
            raise TypeError("Each of callbacks must be a function of (engine, metrics).")
        self.writers = [x for x in self._all if hasattr(x, "write_row")]
        self.after_step = [x for x in self._all if not hasattr(x, "write_row")]
        unwrapped = [getattr(x, "__wrapped__", x) for x in self._all]  # Such as by `every`.
        self.after_evaluation = [x for x in unwrapped if isinstance(x, EvaluationCallback)]
        self.trackers = [x for x in unwrapped if isinstance(x, Track)]
        self.patience = sum(x.patience or 0 for x in self.after_evaluation) or None
        self._stateful: dict[str, PyTree] = {}  # By their names in a checkpoint.
        self._states: dict[str, PyTree] = {}
        seen: collections.Counter[str] = collections.Counter()
        for x in unwrapped:
            if hasattr(x, "get_state") and hasattr(x, "set_state"):
                name = type(x).__name__
                if isinstance(x, EvaluationCallback):
                    name += f" {x.metric}"
                seen[name] += 1
                self._stateful[name if seen[name] == 1 else f"{name} {seen[name]}"] = x

    def check(self, evaluates: bool, directory: PathLike | None) -> None:
        for callback in self.after_evaluation:
            name = type(callback).__name__
            if not evaluates:
                raise ValueError(f"{name} needs evaluations. Pass eval_batches.")
            if directory is not None and callback.directory == directory:
                raise ValueError(f"{name} would delete the run's checkpoints. Give it a directory.")

    def get_state(self) -> dict[str, PyTree]:
        states = {name: encoded_state(name, x.get_state()) for name, x in self._stateful.items()}
        return self._states | states  # Keep absent callbacks' states, for a later call.

    def set_state(self, states: dict[str, PyTree], unchanged: Collection[int] = ()) -> None:
        """Gives each callback its saved state, or else the state that it had at its first `fit`."""
        self._states = states
        for name, callback in self._stateful.items():
            if "first state" not in (notes := notes_on(callback)):
                notes["first state"] = copy.deepcopy(callback.get_state())
            if id(callback) not in unchanged:
                first = copy.deepcopy(notes["first state"])
                callback.set_state(decode(states[name]) if name in states else first)

    def take_over_from(self, earlier: "Callbacks", is_saved: bool) -> None:
        """Carries the callbacks' states over from the run's previous call of `fit`."""
        same_objects = list(map(id, earlier._stateful.values()))
        self.set_state(earlier.get_state() if is_saved else {}, unchanged=same_objects)

    def flush(self) -> None:
        for callback in self._all:
            if hasattr(callback, "flush"):
                callback.flush()
