"""Callbacks that are given the history's rows, late, so that the device is never kept waiting."""

import collections
import contextlib
import math
from collections.abc import Callable

import jax
from etils import epath

from maxengine._history.record import Row
from maxengine._numerics.metrics import StepMetrics
from maxengine._sharding.processes import warn


class Writer:
    """`fit` calls `write_row` itself. In a loop of the user's own, a call queues the metrics."""

    def __init__(self) -> None:
        self._unread: collections.deque[StepMetrics] = collections.deque()

    def __call__(self, engine: object, metrics: StepMetrics) -> None:
        self._unread.append(metrics)
        while len(self._unread) > 2:
            self.write_row(self._unread.popleft().to_dict())

    def write_row(self, row: Row) -> None:
        """Writes the numbers of one step, or those that have been added to it since."""
        raise NotImplementedError

    def flush(self) -> None:
        """Writes all that is outstanding."""
        while self._unread:
            self.write_row(self._unread.popleft().to_dict())


def numbers_in(row: Row) -> dict[str, float]:
    """Returns the values that can be plotted against the step."""
    # The means of a fully masked batch are 0, and would show as dips.
    shown = ("eval/", "skip", "weight") if row.get("weight") == 0 else ""
    scalars = {name: x for name, x in row.items() if isinstance(x, int | float) and name != "step"}
    return {k: float(x) for k, x in scalars.items() if k.startswith(shown) and math.isfinite(x)}


class Track(Writer):
    """Calls `fn(row, step=step)` with every column of the history, from the first process.

    `wandb.log`, `trackio.log` and `mlflow.log_metrics` all take that. A row has only finite floats,
    and an evaluation comes in a row of its own. If `fn` raises, training goes on with a warning. A
    resumed run sends nothing again up to its last evaluation that was sent. In a loop of your own,
    call it after each step, and call `flush` at the end.

    >>> track = Track(lambda row, step: print(step, "loss" in row))
    >>> _ = engine.fit([batch] * 2, callbacks=[track], progress=False)
    1 True
    2 True
    """

    def __init__(self, fn: Callable[..., object]) -> None:
        if not callable(fn):
            raise TypeError(f"fn={fn!r} cannot be called. Pass a function such as wandb.log.")
        super().__init__()
        self._fn, self._has_failed, self._sent_until = fn, False, -1
        self._file: epath.Path | None = None

    def remember_in(self, file: epath.Path) -> None:
        """Keeps the step of the last evaluation in a file, since a checkpoint may be older."""
        self._file = file
        with contextlib.suppress(FileNotFoundError, ValueError):
            self._sent_until = int(file.read_text())

    def write_row(self, row: Row) -> None:
        numbers, step = numbers_in(row), int(row["step"])
        if jax.process_index() != 0 or step <= self._sent_until or not numbers:
            return
        try:
            self._fn(numbers, step=step)  # In this thread, which alone knows MLflow's active run.
            if any(name.startswith("eval/") for name in numbers):
                self._remember(step)
        except Exception as error:
            if not self._has_failed:
                warn(f"Track failed at step {step} ({error!r}). Training goes on.")
            self._has_failed = True

    def forget_after(self, step: int) -> None:
        """After a rollback the later steps are new ones, and so are sent."""
        self._sent_until = -1
        with contextlib.suppress(OSError):
            self._remember(step)

    def _remember(self, step: int) -> None:
        if self._file is not None and jax.process_index() == 0:
            self._file.write_text(str(step))

    def flush(self) -> None:
        super().flush()
        self._file, self._sent_until = None, -1
