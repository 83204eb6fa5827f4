"""Steps that have been launched, and how they become rows of a history when they are read."""

import collections
import dataclasses
import functools
from collections.abc import Callable
from time import perf_counter

import jax
import numpy as np
from jax import Array

from maxengine._device.batch import Batch
from maxengine._device.guards.guard import Report
from maxengine._loop.history import Row, split_steps
from maxengine._numerics.metrics import StepMetrics


class Speedometer:
    """Measures steps per second from when calls return, so the device is never waited for.

    A call returns once the call before last has finished, so over several they keep its pace.
    """

    def __init__(self) -> None:
        self._marks: collections.deque[tuple[float, int]] = collections.deque(maxlen=20)

    def rate_after(self, steps: int) -> float:
        now, total = perf_counter(), steps + (self._marks[-1][1] if self._marks else 0)
        self._marks.append((now, total))
        then, before = self._marks[0]
        return (total - before) / (now - then) if len(self._marks) > 3 else np.nan


@dataclasses.dataclass
class Launched:
    """One call of `train_step` or `train_steps`.

    Attributes:
      steps: The numbers of its steps.
      batch: What it trained on, as the engine holds it.
      report: Its packed report, if that has a learning rate.
    """

    steps: range
    metrics: StepMetrics
    batch: Batch | None
    report: Array | None
    steps_per_second: float

    @functools.cached_property
    def each(self) -> list[StepMetrics]:
        """The metrics of each step. Those of a block come to the host, which waits for it."""
        parts = split_steps(self.metrics) if len(self.steps) > 1 else [self.metrics]
        # With the step as a host number, a callback can test it without waiting.
        numbers = map(np.int32, self.steps)
        return [dataclasses.replace(m, step=n) for m, n in zip(parts, numbers, strict=True)]  # type: ignore[arg-type]

    def rows(self) -> list[tuple[Row, Callable[[], Batch] | None]]:
        """Waits for the steps. Returns each one's row, and a way to get its batch."""
        rows = [metrics.to_dict() for metrics in self.each]
        for index, report in enumerate(() if self.report is None else Report.unpack(self.report)):
            rows[index].setdefault("learning_rate", report.learning_rate)
        for row in rows:
            row.setdefault("steps_per_second", self.steps_per_second)
            row.setdefault("throughput", self.steps_per_second * row["weight"])
        return [(row, self._fetcher(index)) for index, row in enumerate(rows)]

    def _fetcher(self, index: int) -> Callable[[], Batch] | None:
        if (batch := self.batch) is None:
            return None

        def fetch() -> Batch:
            with jax.set_mesh(None):
                return batch.at(index) if batch.stacked else batch

        return fetch
