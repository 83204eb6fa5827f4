"""Keeps an engine's compiled programs, and frees those that are no longer used.

Each program has a jitted function of its own, so dropping that frees the executable. On a CPU one
takes hundreds of memory maps, and Linux allows a process only 65,530.
"""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from maxengine._host.out_of_memory import Need
from maxengine._host.watch import Constants
from maxengine._numerics.norm import PyTree
from maxengine._state.parts import Budget
from maxengine._step.structure import Structure

Value = TypeVar("Value")

_KEPT_FUNCTIONS = 16
_KEPT_SHAPES = 10  # For each function. With two sizes in each doubling, a range of over twentyfold.
_MOST_SHAPES = 40


@dataclasses.dataclass
class Program:
    """A step function, jitted for one signature of its arguments.

    Attributes:
      jit: Makes `jitted`, which tells the model this `budget`.
      flops: The model's FLOPs in one call.
      need: The memory that one call takes.
      is_read: Whether the program reads each argument, once that has been asked.
    """

    jit: Callable[[Budget], PyTree]
    budget: Budget
    is_compiled: bool = False
    flops: float = 0.0
    need: Need = dataclasses.field(default_factory=Need)
    is_read: list[bool] | None = None

    def __post_init__(self) -> None:
        self.jitted = self.jit(self.budget)

    def take_next_plan(self) -> None:
        """Has the model keep less, the next time that this is compiled."""
        self.budget = Budget.of(self.budget.held, self.budget.refusals + 1)
        self.jitted, self.is_compiled = self.jit(self.budget), False


class _Recent(Generic[Value]):
    """An LRU cache that grows whenever a dropped key returns, so that a cycle is compiled once."""

    def __init__(self, size: int) -> None:
        self.values: dict[Hashable, Value] = {}  # The least recently used is first.
        self._size, self._dropped = size, set[int]()  # Hashes, which keep no key alive.

    def get(self, key: Hashable, make: Callable[[], Value]) -> Value:
        if (value := self.values.pop(key, None)) is None:
            value = make()
            self._size += hash(key) in self._dropped and self._size < _MOST_SHAPES
            if len(self.values) >= self._size:
                del self.values[oldest := next(iter(self.values))]
                self._dropped.add(hash(oldest))
        self.values[key] = value
        return value


class Programs:
    """The programs for one structure of an engine.

    Attributes:
      key, settings: What must be equal for an engine to use these programs.
      read: The leaves that any of them reads, if the engine has large NumPy arrays.
    """

    def __init__(self, key: object, settings: Constants, structure: Structure) -> None:
        self.key, self.settings, self.structure, self.read = key, settings, structure, set[str]()
        self._by_function: dict[Hashable, _Recent[Program]] = {}

    @property
    def is_empty(self) -> bool:
        return not self._by_function

    def get(self, function: Hashable, signature: Hashable, make: Callable[[], Program]) -> Program:
        """Returns the program for this function and signature. If there is none, calls `make`."""
        known = self._by_function
        known[function] = shapes = known.pop(function, None) or _Recent(_KEPT_SHAPES)
        if len(known) > _KEPT_FUNCTIONS:
            del known[next(iter(known))]
        return shapes.get(signature, make)
