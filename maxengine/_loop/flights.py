"""The launches that `fit` has yet to read, and how they become rows of the record."""

import collections
import dataclasses
from collections.abc import Iterator
from time import perf_counter
from typing import NamedTuple

import numpy as np

from maxengine._host.launch import Launch
from maxengine._loop.history import split
from maxengine._loop.record import Row
from maxengine._numerics.metrics import StepMetrics


class Speedometer:
    """Measures steps per second from when calls return, so the device is never waited for.

    A call returns once the call before last has finished, so over several they keep its pace.
    """

    def __init__(self) -> None:
        self._marks: collections.deque[tuple[float, int]] = collections.deque(maxlen=20)
        self._total = 0

    def rate_after(self, steps: int) -> float:
        self._total += steps
        self._marks.append((perf_counter(), self._total))
        if len(self._marks) <= 3:  # The first calls compile.
            return np.nan
        (then, before), (now, _) = self._marks[0], self._marks[-1]
        return (self._total - before) / (now - then)


class Flight(NamedTuple):
    """A launch, and where in the run it was.

    Attributes:
      steps: The numbers of its steps.
      batches: How many the call of `fit` had used once it was launched.
    """

    launch: Launch
    steps: range
    epoch: int
    batches: int
    steps_per_second: float

    def metrics(self) -> list[StepMetrics]:
        """Returns those of each step. A block's come to the host, which waits for it."""
        given = self.launch.metrics
        parts = split(given) if np.ndim(given.loss) else [given]
        # With the step as a host number, a callback can test it without waiting.
        numbers = map(np.int32, self.steps)
        return [dataclasses.replace(m, step=n) for m, n in zip(parts, numbers, strict=True)]  # type: ignore[arg-type]

    def rows(self, peak: float | None) -> Iterator[Row]:
        """`peak` is the most FLOPs a second that the devices can do, if that is known."""
        flops = self.steps_per_second * self.launch.flops / self.launch.count
        for index, metrics in enumerate(self.metrics()):
            row = metrics.to_dict()
            if "epoch" in row:
                row["aux/epoch"] = row["epoch"]
            row["epoch"] = self.epoch
            if self.launch.has_rate:
                row.setdefault("learning_rate", self.launch.reports[index].learning_rate)
            row.setdefault("steps_per_second", self.steps_per_second)
            row.setdefault("throughput", self.steps_per_second * row["weight"])
            if self.launch.flops:
                row.setdefault("flops_per_second", flops)
            if self.launch.flops and peak:
                row.setdefault("mfu", flops / peak)
            yield row
