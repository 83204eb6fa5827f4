"""The arguments of `fit`, checked, and which steps they make special."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from maxengine._checkpoint.store import open_store
from maxengine._device.batch import check_iterable
from maxengine._loop.resume import Checkpoints
from maxengine._loop.watchers import KeepBest, Watcher
from maxengine._numerics.checks import whole_number
from maxengine._numerics.metrics import StepMetrics
from maxengine._numerics.norm import PyTree

if TYPE_CHECKING:
    from maxengine._engine import Engine


@dataclasses.dataclass
class Plan:
    """What `Engine.fit` was asked for. It documents the fields."""

    batches: Iterable[PyTree]
    until_step: int | None
    checkpoints: Checkpoints | None
    eval_batches: Iterable[PyTree] | Mapping[str, Iterable[PyTree]] | None
    eval_every: int | None
    callbacks: Iterable[Callable[[PyTree, StepMetrics], object]]
    steps_per_call: int

    def __post_init__(self) -> None:
        check_iterable("batches", self.batches)
        self.steps_per_call = whole_number("steps_per_call", self.steps_per_call)
        if self.until_step is not None:
            self.until_step = whole_number("until_step", self.until_step, minimum=0)
        if not isinstance(self.checkpoints, Checkpoints | None):
            raise TypeError(
                f"checkpoints={self.checkpoints!r} is not a Checkpoints. "
                "Pass Checkpoints(directory, every=...)."
            )
        self.eval_sets = self._named_sets()
        if self.eval_every is not None:
            whole_number("eval_every", self.eval_every)
            if not self.eval_sets:
                raise ValueError("eval_every has nothing to evaluate. Pass eval_batches too.")
        self.callbacks = [self.callbacks] if callable(self.callbacks) else list(self.callbacks)
        if not all(map(callable, self.callbacks)):
            raise TypeError("Each of callbacks must be a function of (engine, metrics).")
        inner = (getattr(callback, "__wrapped__", callback) for callback in self.callbacks)
        self.watchers = [callback for callback in inner if isinstance(callback, Watcher)]
        for watcher in self.watchers:
            if not self.eval_sets:
                raise ValueError(f"{type(watcher).__name__} needs evaluations. Pass eval_batches.")
            run = self.checkpoints and open_store(self.checkpoints.directory).root
            if isinstance(watcher, KeepBest) and watcher.directory == run:
                raise ValueError(
                    "KeepBest would delete the run's checkpoints. Give it a directory."
                )
        self._periods = [
            n for n in (self.eval_every, self.checkpoints and self.checkpoints.every) if n
        ]
        self.block = min([self.steps_per_call, *self._periods])

    def _named_sets(self) -> dict[str, Iterable[PyTree]]:
        """Returns the batches to evaluate, by the prefix of their results."""
        given = self.eval_batches
        sets: dict[str, PyTree] = {} if given is None else {"eval/": given}
        # A dict of arrays is a single batch, and is refused below.
        if isinstance(given, Mapping) and not any(hasattr(x, "ndim") for x in given.values()):
            sets = {f"eval/{name}/": batches for name, batches in given.items()}
        for batches in sets.values():
            check_iterable("eval_batches", batches)
            if isinstance(batches, Iterator):
                raise TypeError(
                    "eval_batches is an iterator, which one evaluation would use up. "
                    "Pass a list, or something else that can be iterated again."
                )
        return sets

    def check_engine(self, engine: "Engine") -> None:
        for cls in type(engine).__mro__:
            if "train_steps" in vars(cls) or self.steps_per_call == 1:
                return
            if "train_step" in vars(cls):
                raise ValueError(
                    f"{cls.__name__} overrides train_step, which steps_per_call would bypass. "
                    "Override train_steps too, or leave steps_per_call at 1."
                )

    def steps_in_call(self, step: int, end: int | None) -> int:
        """Returns a whole block, or 1 if a block would pass an evaluation, a save or the end.

        So no more than two programs are compiled.
        """
        room = [period - step % period for period in self._periods]
        room += [] if end is None else [end - step]
        return self.block if min(room, default=self.block) >= self.block else 1

    def evaluates_at(self, step: int) -> bool:
        return self.eval_every is not None and step % self.eval_every == 0

    def saves_at(self, step: int) -> bool:
        return self.checkpoints is not None and step % self.checkpoints.every == 0

    def is_past(self, step: int) -> bool:
        """Returns whether a later call of the script has taken the run beyond this one's end."""
        return self.until_step is not None and self.until_step < step

    def evaluate(self, engine: "Engine") -> dict[str, PyTree]:
        """Returns the results on every set, for the weights and for any average of them."""
        results: dict[str, PyTree] = {}
        for prefix, batches in self.eval_sets.items():
            results |= {prefix + name: x for name, x in engine.evaluate(batches).items()}
            if engine._fixed_options.average_weights is not None:
                averaged = engine.evaluate(batches, averaged=True)
                results |= {f"{prefix}averaged/{name}": x for name, x in averaged.items()}
        return results
