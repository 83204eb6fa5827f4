"""A loop over `train_step`, with progress, evaluation, callbacks and checkpoints."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, Protocol

import numpy as np

from maxengine._device.batch import check_iterable
from maxengine._host.reporting import TrainingStalled, warn
from maxengine._host.signals import watching_for_sigterm
from maxengine._loop.data import END, Cursor
from maxengine._loop.history import History, LateReader
from maxengine._loop.progress import Progress
from maxengine._loop.resume import Checkpoints, Keeper, Restorable
from maxengine._numerics.checks import whole_number
from maxengine._numerics.metrics import StepMetrics

Callback = Callable[[Any, StepMetrics], Any]


class Trainable(Restorable, Protocol):
    """What the loop needs of an engine."""

    clip_norm: float | None

    def train_step(self, batch: Any) -> StepMetrics: ...
    def evaluate(self, batches: Iterable[Any]) -> dict[str, float]: ...
    def wait(self) -> None: ...


@dataclasses.dataclass
class LastRun:
    """What a call of `fit` leaves behind, for the user after Ctrl-C and for the next call."""

    history: History | None = None
    cursor: Cursor | None = None  # Over the user's own iterator, if that is what they passed.
    rollbacks: list[list[int]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Loop:
    """One call of `Engine.fit`, which documents the fields."""

    engine: Trainable
    batches: Iterable[Any]
    until_step: int | None
    checkpoints: Checkpoints | None
    eval_batches: Iterable[Any] | None
    eval_every: int | None
    callbacks: Iterable[Callback]
    steps_per_call: int

    def __post_init__(self) -> None:
        check_iterable("batches", self.batches)
        if self.until_step is not None:
            self.until_step = whole_number("until_step", self.until_step, minimum=0)
        if not isinstance(self.checkpoints, Checkpoints | None):
            raise TypeError(
                f"checkpoints={self.checkpoints!r} is not a Checkpoints. "
                "Pass Checkpoints(directory, every=...)."
            )
        if self.eval_every is not None:
            whole_number("eval_every", self.eval_every)
            if self.eval_batches is None:
                raise ValueError("eval_every has nothing to evaluate. Pass eval_batches too.")
        if self.eval_batches is not None:
            check_iterable("eval_batches", self.eval_batches)
            if isinstance(self.eval_batches, Iterator):
                raise TypeError(
                    "eval_batches is an iterator, which one evaluation would use up. "
                    "Pass a list, or something else that can be iterated again."
                )
        self.callbacks = [self.callbacks] if callable(self.callbacks) else list(self.callbacks)
        if not all(map(callable, self.callbacks)):
            raise TypeError("Each of callbacks must be a function of (engine, metrics).")

    def run(self, record: LastRun, progress: bool) -> History:
        history = record.history = History(clip_norm=self.engine.clip_norm)
        cursor, keeper = self._start(record)
        self._step = int(self.engine.step[...])
        self._end = self._last_step(cursor)
        with contextlib.ExitStack() as stack:
            terminated = stack.enter_context(watching_for_sigterm()) if keeper else lambda: False
            bar = Progress(shown=progress, start=self._step, total=self._end)
            reader = LateReader(history._append, stack.enter_context(bar).show)
            stack.callback(self._flush, reader)
            while True:
                try:
                    while not history.preempted and self._take_step(cursor, keeper, reader):
                        history.preempted = terminated()
                    self.engine.wait()
                    break
                except TrainingStalled as stall:
                    if keeper is None:
                        raise
                    self._step = keeper.roll_back(stall)
            if keeper is not None:
                keeper.save(self._step, last=True)
                self.engine.wait()
            if not (self.eval_every or history.preempted or self._step == self._end):
                for metrics in reader.newest():  # The data ended without notice.
                    self._evaluate(metrics)
            history.preempted = history.preempted or terminated()
            if history.preempted:
                warn(f"Received SIGTERM: saved step {self._step} and stopped.")
        return history

    def _start(self, record: LastRun) -> tuple[Cursor, Keeper | None]:
        """Resumes from a checkpoint, unless this call goes on with the last one's iterator."""
        last = record.cursor
        if last and last.iterator is self.batches:
            cursor = last
        else:
            cursor, record.rollbacks = Cursor(self.batches), []
        record.cursor = cursor if cursor.iterator is self.batches else None
        if self.checkpoints is None:
            return cursor, None
        keeper = Keeper(self.engine, self.checkpoints, cursor)
        keeper.rollbacks = record.rollbacks
        if cursor is not last:
            keeper.resume()
        record.rollbacks = keeper.rollbacks
        return cursor, keeper

    def _last_step(self, cursor: Cursor) -> int | None:
        ends = [] if self.until_step is None else [max(self.until_step, self._step)]
        if isinstance(self.batches, Sized):
            with contextlib.suppress(TypeError):  # A loader over a stream has a __len__ that fails.
                ends.append(self._step + max(len(self.batches) - cursor.position, 0))
        return min(ends, default=None)

    def _take_step(self, cursor: Cursor, keeper: Keeper | None, reader: LateReader) -> bool:
        """Takes one step and does all that is due after it. Returns False at the end."""
        if self.until_step is not None and self._step >= self.until_step:
            return False
        if (batch := cursor.next()) is END:
            return False
        metrics = self.engine.train_step(batch)
        self._step += 1
        try:
            if self._step % self.eval_every == 0 if self.eval_every else self._step == self._end:
                self._evaluate(metrics)
        finally:
            # With the step as a host number, a callback can test it without waiting.
            reader.push(metrics := dataclasses.replace(metrics, step=np.int32(self._step)))
        for callback in self.callbacks:
            callback(self.engine, metrics)
        if keeper is not None and self._step % keeper.options.every == 0:
            keeper.save(self._step)
        return True

    def _evaluate(self, metrics: StepMetrics) -> None:
        if self.eval_batches is not None:
            results = self.engine.evaluate(self.eval_batches)
            metrics.aux.update({f"eval/{name}": value for name, value in results.items()})

    def _flush(self, reader: LateReader) -> None:
        """Runs however the loop ends."""
        with contextlib.suppress(RuntimeError, ValueError):  # A failed step has raised already.
            reader.flush()
        for callback in self.callbacks:
            getattr(callback, "flush", lambda: None)()
