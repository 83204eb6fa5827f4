"""The callbacks of one call of `fit`, and their part in the run."""

import collections
import copy
import weakref
from collections.abc import Callable, Iterable
from typing import Protocol, runtime_checkable

from maxengine._loop.encoding import decode, encode
from maxengine._loop.record import Row
from maxengine._loop.watchers import EarlyStopping, Watcher
from maxengine._numerics.checks import check_depth
from maxengine._numerics.norm import PyTree


@runtime_checkable
class Tracker(Protocol):
    """A callback that `fit` gives the rows of its record, late, in place of calling it."""

    def write_row(self, row: Row) -> None: ...
    def forget_after(self, step: int) -> None: ...


# The state in which `fit` first met each callback, by its id, for a new run to start from.
_FIRST_STATES: dict[int, PyTree] = {}


def _first_state(callback: PyTree) -> PyTree:
    if id(callback) not in _FIRST_STATES:
        kept = None
        if hasattr(callback, "__weakref__"):
            weakref.finalize(callback, _FIRST_STATES.pop, id(callback))
        else:
            kept = callback  # Or another object could come to have its id.
        _FIRST_STATES[id(callback)] = copy.deepcopy(callback.get_state()), kept
    return copy.deepcopy(_FIRST_STATES[id(callback)][0])


def _inner(callback: PyTree) -> PyTree:
    """Returns what `every` has wrapped."""
    return getattr(callback, "__wrapped__", callback)


def _name(callback: PyTree) -> str:
    inner = _inner(callback)
    if isinstance(inner, Watcher):
        return f"{type(inner).__name__} {inner.metric}"
    return getattr(inner, "__qualname__", type(inner).__name__)


class Roster:
    """Sorts callbacks by what they need.

    Attributes:
      called: Those to call after each step.
      trackers: Those to give rows.
      watchers: Those that follow evaluations.
      stateful: Those with `get_state` and `set_state`, by their names in a checkpoint.
    """

    def __init__(self, callbacks: Iterable[Callable[..., object]]) -> None:
        if callable(callbacks):
            raise TypeError("callbacks is one function. Put it in a list: callbacks=[callback].")
        self._all: list[PyTree] = list(callbacks)
        if not all(map(callable, self._all)):
            raise TypeError("Each of callbacks must be a function of (engine, metrics).")
        self.trackers: list[Tracker] = [each for each in self._all if isinstance(each, Tracker)]
        self.called = [each for each in self._all if not isinstance(each, Tracker)]
        self.watchers = [x for x in map(_inner, self._all) if isinstance(x, Watcher)]
        self.stateful: dict[str, PyTree] = {}
        seen: collections.Counter[str] = collections.Counter()
        for callback in map(_inner, self._all):
            if hasattr(callback, "get_state") and hasattr(callback, "set_state"):
                name = _name(callback)
                seen[name] += 1
                self.stateful[name if seen[name] == 1 else f"{name} {seen[name]}"] = callback

    def states(self) -> dict[str, PyTree]:
        """Returns each callback's state, as JSON."""
        states = {}
        for name, callback in self.stateful.items():
            state = callback.get_state()
            check_depth(f"The state of {name}", state)
            try:
                states[name] = encode(state)
            except TypeError as error:
                raise TypeError(
                    f"The state of {name} {error} Have get_state return numbers, strings, arrays "
                    "and plain containers."
                ) from None
        return states

    def load(self, states: dict[str, PyTree], already: "Roster | None" = None) -> None:
        """Gives each callback its state in the run, or its first, unless it is `already` in it."""
        for name, callback in self.stateful.items():
            first = _first_state(callback)
            if already is None or already.stateful.get(name) is not callback:
                callback.set_state(decode(states[name]) if name in states else first)

    @staticmethod
    def stop_key(callback: PyTree, aim: list[int | None]) -> list[PyTree]:
        """Spells a stop so that it stands until what led to it is changed."""
        inner = _inner(callback)
        return [_name(callback), inner.patience if isinstance(inner, EarlyStopping) else aim]

    def made_any_of(self, stops: list[PyTree], aim: list[int | None]) -> bool:
        return any(self.stop_key(callback, aim) in stops for callback in self._all)

    def flush(self) -> None:
        for callback in self._all:
            if hasattr(callback, "flush"):
                callback.flush()
