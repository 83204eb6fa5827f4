"""Checks the arguments of `fit`, and says at which steps to evaluate and to save."""

import dataclasses
import os
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from maxengine._checkpoint.encoding import state_methods
from maxengine._checkpoint.saving import Saveable
from maxengine._checkpoint.store import PathLike, Store
from maxengine._fit.callbacks import Callbacks
from maxengine._host.interface import EngineBase, Handle
from maxengine._numerics.checks import flag, whole_number
from maxengine._numerics.norm import PyTree
from maxengine._sharding.processes import gather
from maxengine._state.batch import check_iterable, checksum_of_rows
from maxengine._state.graph import is_nnx
from maxengine._state.sampled import Sampled

Batches: TypeAlias = Iterable[PyTree] | Callable[[int], Iterable[PyTree]]


@dataclasses.dataclass(frozen=True)
class Checkpoints:
    """Where and how often `fit` saves. With it, running the same script again resumes the run.

    Attributes:
      directory: A directory or a gs:// URL that holds this run alone.
      every: The number of steps between checkpoints. The first and the last step are saved too.
      also: What else the run changes, by name: other engines, modules, and objects that have
        `get_state` and `set_state`. They are saved, resumed and rolled back with the engine.
      keep: How many of the latest to keep, or None for all. While the run goes on, the last one
        that is known to be good is kept besides.
      max_rollbacks: How many times the run may recover from damaged weights or a stall.
      include_frozen: False leaves the model's frozen weights out, as in `Engine.save`.
      check_data: Whether a resume refuses batches that are not the run's. False is for loaders
        that differ on purpose. The position in the data is then still restored.
      fork_from: A checkpoint of another run, such as "run/500", from which an empty directory
        starts, with its position in the data.
    """

    directory: PathLike
    _: dataclasses.KW_ONLY
    every: int
    also: Mapping[str, object] | None = None
    keep: int | None = 3
    max_rollbacks: int = 3
    include_frozen: bool = True
    check_data: bool = True
    fork_from: PathLike | None = None

    def __post_init__(self) -> None:
        Store(self.directory)
        whole_number("every", self.every)
        whole_number("max_rollbacks", self.max_rollbacks, minimum=0)
        flag("check_data", self.check_data)
        if self.keep is not None:
            whole_number("keep", self.keep)
        if self.fork_from is not None:
            split_step(self.fork_from)
        if self.also is not None and (not isinstance(self.also, Mapping) or is_nnx(self.also)):
            raise TypeError('also is not a dict. Name each object, as in also={"judge": judge}.')
        for name, x in (self.also or {}).items():
            if not (isinstance(name, str) and name.isidentifier()):
                raise ValueError(f"also has the key {name!r}. Use letters, digits and underscores.")
            if not (is_nnx(x) or state_methods(x)):
                raise TypeError(
                    f'also["{name}"] is a {type(x).__name__}, which cannot be saved. Pass an '
                    "engine, a module, an nnx.Variable, or an object with get_state and set_state."
                )


def _is_used_up_by_one_pass(batches: object) -> bool:
    return isinstance(batches, Iterator) and not isinstance(batches, Sampled)


def split_step(checkpoint: PathLike) -> tuple[str, int]:
    """Returns the directory and the step of a path such as "run/500"."""
    directory, step = os.path.split(os.fspath(checkpoint).rstrip("/"))
    if not step.isdecimal():
        raise ValueError(
            f"fork_from={checkpoint!r} names no step. Pass a checkpoint, such as "
            f"{os.path.join(checkpoint, '500')!r}."
        )
    return directory, int(step)


class Totals(NamedTuple):
    """How far a call of `fit` takes its run. None is no limit. `patience` is EarlyStopping's."""

    until_step: int | None
    epochs: int | None
    patience: int | None

    def are_reached(self, step: int, epochs_done: int) -> bool:
        has_steps = self.until_step is not None and step >= self.until_step
        return has_steps or (self.epochs is not None and epochs_done >= self.epochs)

    def exceed(self, earlier: Sequence[int | None]) -> bool:
        """Returns whether any limit has been raised or lifted."""
        pairs = zip(self, earlier, strict=True)
        return any(old is not None and (new is None or new > old) for new, old in pairs)


@dataclasses.dataclass
class Plan:
    """What `Engine.fit` was asked for. That method documents the fields."""

    engine: EngineBase
    batches: Batches
    epochs: int | types.EllipsisType | None
    until_step: int | None
    checkpoints: Checkpoints | None
    eval_batches: Iterable[PyTree] | Mapping[str, Iterable[PyTree]] | None
    eval_every: int | None
    callbacks: Callbacks
    steps_per_call: int
    on_damage: str

    def __post_init__(self) -> None:
        if not isinstance(self.checkpoints, Checkpoints | None):
            raise TypeError(
                f"checkpoints={self.checkpoints!r} is not a Checkpoints. "
                "Pass Checkpoints(directory, every=...)."
            )
        if self.on_damage not in ("warn", "rollback", "raise"):
            raise ValueError(
                f"on_damage={self.on_damage!r} is unknown. Pass 'warn', 'rollback' or 'raise'."
            )
        self.totals = self._checked_totals()
        self.eval_sets = self._checked_eval_sets()
        if self.eval_every is not None:
            whole_number("eval_every", self.eval_every)
            if not self.eval_sets:
                raise ValueError("eval_every has nothing to evaluate. Pass eval_batches too.")
        self.handle, saving = Handle(self.engine), self.checkpoints
        self.save_every = saving.every if saving else None
        self.also = (saving.also if saving else None) or {}
        self.checkpointer: PyTree = (
            self.saveable().checkpointer(saving.directory) if saving else None
        )
        self._periods = [x for x in (self.save_every, self.eval_every) if x is not None]
        self.block = min([whole_number("steps_per_call", self.steps_per_call), *self._periods])
        # A loss is checked this many steps after its own, when reading it costs no wait.
        self.lag = max(self.block, 2)
        self.callbacks.check(
            bool(self.eval_sets), self.checkpointer.store.root if self.checkpointer else None
        )
        stepping = next(
            x for x in type(self.engine).__mro__ if {"train_step", "train_steps"} & vars(x).keys()
        )
        if self.steps_per_call > 1 and "train_steps" not in vars(stepping):
            raise ValueError(
                f"{stepping.__name__} overrides train_step, which steps_per_call would bypass. "
                "Override train_steps too, or leave steps_per_call at 1."
            )

    def saveable(self) -> Saveable:
        return Saveable(self.engine, {name: x for name, x in self.also.items() if is_nnx(x)})

    def _checked_totals(self) -> Totals:
        if not callable(self.batches):
            check_iterable("batches", self.batches)
        is_iterator = _is_used_up_by_one_pass(self.batches)
        epochs, until_step = self.epochs, self.until_step
        if isinstance(epochs, types.EllipsisType):
            epochs = 1 if until_step is None or is_iterator else None
        if is_iterator and epochs != 1:
            raise TypeError(
                f"batches is an iterator, which the first of epochs={epochs} would use up. "
                "Pass a list, or a function of the epoch that returns a new iterator."
            )
        return Totals(
            None if until_step is None else whole_number("until_step", until_step, minimum=0),
            None if epochs is None else whole_number("epochs", epochs),
            self.callbacks.patience,
        )

    def _checked_eval_sets(self) -> dict[str, Iterable[PyTree]]:
        """Returns the batches to evaluate, by the prefix of their results."""
        given = self.eval_batches
        sets: dict[str, PyTree] = {} if given is None else {"eval/": given}
        # A dict of arrays is a single batch, and is refused below.
        if isinstance(given, Mapping) and not any(hasattr(x, "ndim") for x in given.values()):
            sets = {f"eval/{name}/": batches for name, batches in given.items()}
        for prefix, batches in sets.items():
            check_iterable("eval_batches", batches)
            for callback in self.callbacks.after_evaluation:
                if isinstance(batches, Sampled) and callback.metric.startswith(prefix):
                    batches.check_can_be_followed(callback.metric)
            if _is_used_up_by_one_pass(batches):
                raise TypeError(
                    "eval_batches is an iterator, which one evaluation would use up. "
                    "Pass a list, or something else that can be iterated again."
                )
        return sets

    def steps_after(self, step: int) -> int:
        """Returns a full block, or 1 if a block would pass an evaluation, a save or the end.

        With only these two sizes, no more than two programs are compiled.
        """
        room = [period - step % period for period in self._periods]
        if self.totals.until_step is not None:
            room.append(self.totals.until_step - step)
        return 1 if min(room, default=self.block) < self.block else self.block

    def is_due(self, period: int | None, before: int, step: int) -> bool:
        """Returns whether a multiple of `period` lies among the steps since `before`."""
        return period is not None and step // period > before // period

    def checksum_of_held_out(self, metric: str) -> int | None:
        """Returns a checksum of the data on which `metric` is evaluated, if resumes check data."""
        if self.checkpoints is None or not self.checkpoints.check_data:
            return None
        sets = (batches for prefix, batches in self.eval_sets.items() if metric.startswith(prefix))
        return sum(set(gather(sum(map(checksum_of_rows, sets)))))

    def evaluate(self) -> dict[str, PyTree]:
        """Returns the results on every set, for the weights and for any EMA of them."""
        results: dict[str, PyTree] = {}
        for prefix, batches in self.eval_sets.items():
            results |= {prefix + name: x for name, x in self.engine.evaluate(batches).items()}
            if self.handle.options.average_weights is not None:
                averaged = self.engine.evaluate(batches, averaged=True)
                results |= {f"{prefix}averaged/{name}": x for name, x in averaged.items()}
        return results
