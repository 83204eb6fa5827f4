"""The arguments of `fit`, checked, and which steps they make special."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeAlias

from maxengine._checkpoint.paths import PathLike, open_store
from maxengine._core import Core
from maxengine._loop.roster import Roster
from maxengine._loop.watchers import KeepBest
from maxengine._numerics.checks import flag, whole_number
from maxengine._numerics.metrics import StepMetrics
from maxengine._numerics.norm import PyTree
from maxengine._runtime.batch import check_iterable

Batches: TypeAlias = Iterable[PyTree] | Callable[[int], Iterable[PyTree]]


@dataclasses.dataclass(frozen=True)
class Checkpoints:
    """Where and how often `fit` saves. With it, running the same script again resumes the run.

    Attributes:
      directory: A directory or a gs:// URL that holds this run alone.
      every: The number of steps between checkpoints. The first and the last step are saved too.
      keep: How many of the latest to keep, or None for all. While the run goes on, the last one
        that is known to be good is kept besides.
      max_rollbacks: How many times the run may recover from damaged weights or a stall.
      include_frozen: False leaves the model's frozen weights out, as in `Engine.save`.
      check_data: Whether a resume refuses batches that are not the run's. False is for loaders
        that differ on purpose, and the position in the data then still counts.
      fork_from: A checkpoint of another run, such as "run/500", from which an empty directory
        starts, with its position in the data.
    """

    directory: PathLike
    _: dataclasses.KW_ONLY
    every: int
    keep: int | None = 3
    max_rollbacks: int = 3
    include_frozen: bool = True
    check_data: bool = True
    fork_from: PathLike | None = None

    def __post_init__(self) -> None:
        open_store(self.directory)
        whole_number("every", self.every)
        whole_number("max_rollbacks", self.max_rollbacks, minimum=0)
        flag("check_data", self.check_data)
        if self.keep is not None:
            whole_number("keep", self.keep)
        if self.fork_from is not None:
            split_step(self.fork_from)


def split_step(checkpoint: PathLike) -> tuple[str, int]:
    """Returns the directory and the step of a path such as "run/500"."""
    directory, step = os.path.split(os.fspath(checkpoint).rstrip("/"))
    if not step.isdecimal():
        raise ValueError(
            f"fork_from={checkpoint!r} names no step. Pass a checkpoint, such as "
            f"{os.path.join(checkpoint, '500')!r}."
        )
    return directory, int(step)


@dataclasses.dataclass(kw_only=True)
class Plan:
    """What `Engine.fit` was asked for. It documents the fields."""

    batches: Batches
    epochs: int | None
    until_step: int | None
    checkpoints: Checkpoints | None
    eval_batches: Iterable[PyTree] | Mapping[str, Iterable[PyTree]] | None
    eval_every: int | None
    callbacks: Iterable[Callable[[PyTree, StepMetrics], object]]
    steps_per_call: int
    on_damage: str

    def __post_init__(self) -> None:
        self._check_data()
        self.steps_per_call = whole_number("steps_per_call", self.steps_per_call)
        if self.until_step is not None:
            self.until_step = whole_number("until_step", self.until_step, minimum=0)
        if self.on_damage not in ("raise", "warn"):
            raise ValueError(f"on_damage={self.on_damage!r} is unknown. Pass 'raise' or 'warn'.")
        if not isinstance(self.checkpoints, Checkpoints | None):
            raise TypeError(
                f"checkpoints={self.checkpoints!r} is not a Checkpoints. "
                "Pass Checkpoints(directory, every=...)."
            )
        self.eval_sets = self._named_sets()
        self._periods = []
        if self.checkpoints is not None:
            self._periods.append(self.checkpoints.every)
        if self.eval_every is not None:
            self._periods.append(whole_number("eval_every", self.eval_every))
            if not self.eval_sets:
                raise ValueError("eval_every has nothing to evaluate. Pass eval_batches too.")
        self.block = min([self.steps_per_call, *self._periods])
        self.calls_in_flight = 1 if self.block > 1 else 2  # Those that are not waited for.
        self.roster = Roster(self.callbacks)
        self._check_watchers()

    def _check_data(self) -> None:
        if not callable(self.batches):
            check_iterable("batches", self.batches)
        if self.epochs is not None:
            self.epochs = whole_number("epochs", self.epochs)
        if isinstance(self.batches, Iterator) and self.epochs != 1:
            raise TypeError(
                f"batches is an iterator, which the first of epochs={self.epochs} would use up. "
                "Pass a list, or a function of the epoch that returns a new iterator."
            )

    def _named_sets(self) -> dict[str, Iterable[PyTree]]:
        """Returns the batches to evaluate, by the prefix of their results."""
        given = self.eval_batches
        if given is None:
            return {}
        sets: dict[str, PyTree] = {"eval/": given}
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

    def _check_watchers(self) -> None:
        for watcher in self.roster.watchers:
            if not self.eval_sets:
                raise ValueError(f"{type(watcher).__name__} needs evaluations. Pass eval_batches.")
            run = self.checkpoints and open_store(self.checkpoints.directory).root
            if isinstance(watcher, KeepBest) and watcher.directory == run:
                raise ValueError(
                    "KeepBest would delete the run's checkpoints. Give it a directory."
                )

    def check_engine(self, engine: Core) -> None:
        for cls in type(engine).__mro__:
            if "train_steps" in vars(cls) or self.steps_per_call == 1:
                return
            if "train_step" in vars(cls):
                raise ValueError(
                    f"{cls.__name__} overrides train_step, which steps_per_call would bypass. "
                    "Override train_steps too, or leave steps_per_call at 1."
                )

    @property
    def aim(self) -> list[int | None]:
        return [self.until_step, self.epochs]

    def has_reached(self, step: int) -> bool:
        return self.until_step is not None and step >= self.until_step

    def has_used_up(self, epochs_done: int) -> bool:
        return self.epochs is not None and epochs_done >= self.epochs

    def steps_in_call(self, step: int) -> int:
        """Returns a whole block, or 1 if a block would pass an evaluation, a save or the end.

        So no more than two programs are compiled.
        """
        room = [period - step % period for period in self._periods]
        if self.until_step is not None:
            room.append(self.until_step - step)
        if min(room, default=self.block) < self.block:
            return 1
        return self.block

    def evaluates_between(self, before: int, step: int) -> bool:
        return self.eval_every is not None and _passes_multiple(before, step, self.eval_every)

    def saves_between(self, before: int, step: int) -> bool:
        if self.checkpoints is None:
            return False
        return _passes_multiple(before, step, self.checkpoints.every)

    def evaluate(self, engine: Core) -> dict[str, PyTree]:
        """Returns the results on every set, for the weights and for any average of them."""
        results: dict[str, PyTree] = {}
        for prefix, batches in self.eval_sets.items():
            results |= {prefix + name: x for name, x in engine.evaluate(batches).items()}
            if engine._options.average_weights is not None:
                averaged = engine.evaluate(batches, averaged=True)
                results |= {f"{prefix}averaged/{name}": x for name, x in averaged.items()}
        return results


def _passes_multiple(before: int, step: int, period: int) -> bool:
    """An override of `train_step` may take several steps, and so pass one without landing on it."""
    return step // period > before // period
