"""Saves and restores a run's settings: plain attributes, options and hyperparameters.

A value that changed during the run is restored. But if the script has been edited to start with
another value, the script's is used.
"""

import copy
import dataclasses
import re
from collections import deque
from collections.abc import Iterable
from types import ModuleType

import jax.numpy as jnp
import numpy as np
from flax import nnx

from maxengine._checkpoint.encoding import decode, encode, state_methods
from maxengine._checkpoint.errors import CheckpointError
from maxengine._checkpoint.saving import Saveable
from maxengine._host.interface import EngineBase
from maxengine._host.references import is_users_object
from maxengine._numerics.norm import PyTree
from maxengine._numerics.spikes import SpikeRule
from maxengine._state.graph import Graph, is_concrete, is_nnx, name_of
from maxengine._state.options import ASSIGNABLE
from maxengine._state.state import State

_PLAIN = bool, int, float, str, np.number, np.bool_, type(None)
# Functions and frozen configs cannot be saved. They are recorded as a description with this prefix.
_FUNCTION, _CONFIG = _OBJECTS = "the function ", "the frozen config "
_ADDRESS = r" at 0x\w+"  # In a repr. It tells two lambdas apart, but only within one process.


class RunSettings:
    """Remembers the value with which the script started each setting.

    Values are compared as text, because NaN then equals itself, and format 3 saved them as text.
    """

    def __init__(self, saveable: Saveable) -> None:
        self._start = _attributes(saveable) | _coefficients(saveable)

    def get_state(self, saveable: Saveable) -> dict[str, PyTree]:
        coefficients, start = _coefficients(saveable), self._start
        now = _attributes(saveable) | coefficients
        changed = {n: x for n, x in now.items() if n not in start or _differ(x, start[n])}
        # A Counter or a deque is stored as a dict or a list, to fill the one that the script makes.
        changed = {n: x for n, x in changed.items() if n in start or type(_stored(x)) is type(x)}
        # Leave out a model's thousands of unchanged attributes, which the script sets again.
        kept = {*changed, *coefficients, *ASSIGNABLE} & start.keys()
        state = {"start": {name: start[name] for name in sorted(kept)}, "changed": changed}
        return {key: encode(_stored(x)) for key, x in state.items()}

    def set_state(self, saveable: Saveable, state: dict[str, PyTree]) -> list[str]:
        """Restores the settings. Returns a note for each that the script has overridden."""
        start, changed, notes = decode(state["start"]), decode(state["changed"]), []
        for name in (name for name in start if name in self._start):
            old, new = start[name], self._start[name]
            if name in changed and not _differ(new, changed[name]):  # An earlier restore set it.
                self._start[name] = old
            elif _differ(*(re.sub(_ADDRESS, "", x) if type(x) is str else x for x in (new, old))):
                changed.pop(name, None)
                old, new = (f"{x:.6g}" if isinstance(x, float) else x for x in (old, new))
                notes.append(f"The run had {name}={old}, and goes on with this script's {new}.")
                if isinstance(variable := saveable.graph.leaves.get(name), nnx.Variable):
                    variable.set_value(jnp.full_like(variable.get_value(), self._start[name]))
        wanted, now = self._start | changed, _attributes(saveable)
        objects = {name for name, x in (now | wanted).items() if str(x).startswith(_OBJECTS)}
        # Ignore objects that the run only added, such as a cached function or a result.
        used = {n for n, x in start.items() if x or str(changed.get(n)).startswith(_FUNCTION)}
        for name in (n for n in objects & changed.keys() & used if now.get(n) != changed[n]):
            raise CheckpointError(
                f"The run set engine.{name} to {changed[name]}, which a checkpoint cannot hold. "
                "Set it so before you call fit. Define it with def, if it is a lambda."
            )
        modules = {name_of(path): x for path, x in saveable.graph.nodes() if _has_settings(x)}
        for name in (wanted | now).keys() - saveable.graph.leaves.keys() - objects:
            owner, _, key = name.rpartition(".")
            if name not in wanted:  # It was added after the checkpoint that the run goes back to.
                delattr(modules[owner], key)
            elif owner in modules and (name not in now or _differ(now[name], wanted[name])):
                _assign(modules[owner], key, copy.deepcopy(wanted[name]))
        return notes


def _stored(x: PyTree) -> PyTree:
    is_dict = isinstance(x, dict)
    return {k: _stored(x[k]) for k in x} if is_dict else list(x) if isinstance(x, deque) else x


def _differ(x: PyTree, y: PyTree) -> bool:
    return x != y if isinstance(x, set) else str(_stored(x)) != str(_stored(y))


def _assign(owner: object, key: str, value: PyTree) -> None:
    old: PyTree = getattr(owner, key, None)
    if isinstance(value, list | dict | set | deque) and type(_stored(old)) is type(_stored(value)):
        old.clear()  # In place, since the script may hold it too, and it may be a Counter.
        getattr(old, "extend" if hasattr(old, "extend") else "update")(value)
    else:
        setattr(owner, key, SpikeRule(*value) if key == "skip_spikes" and value else value)


def _has_settings(x: PyTree) -> bool:
    """Returns whether an object's plain attributes are settings.

    A user's own object qualifies only if all are plain: a flag beside an open file is no setting.
    """
    if isinstance(x, type | ModuleType) or not hasattr(x, "__dict__"):
        return False
    if dataclasses.is_dataclass(x):
        return not x.__dataclass_params__.frozen  # type: ignore[union-attr]
    is_own = is_users_object(x) and not (isinstance(x, Iterable) or state_methods(x))
    return isinstance(x, nnx.Pytree) or (is_own and _is_plain(vars(x)))


def _is_plain(x: PyTree) -> bool:
    if isinstance(x, dict) or type(x) in (list, tuple, set):
        return all(map(_is_plain, x.items() if isinstance(x, dict) else x))
    return isinstance(x, _PLAIN)


def _attributes(saveable: Saveable) -> dict[str, PyTree]:
    """Returns each module's plain attributes, and each engine's assignable options, by name."""
    found: dict[str, PyTree] = {}
    for path, node in saveable.graph.nodes():
        own = vars(node) if _has_settings(node) else {}
        is_object = (callable(node) or dataclasses.is_dataclass(node)) and not own
        if is_object and not (is_nnx(node) or str(path[-1]).startswith("_")):
            kind = _FUNCTION if callable(node) else _CONFIG
            found[name_of(path)] = kind + re.sub(f"(?<!<lambda>){_ADDRESS}", "", repr(node))
        own = {key: x for key, x in own.items() if "_pytree__" not in key}
        own = {key: copy.deepcopy(x) for key, x in own.items() if _is_plain(_stored(x))}
        if isinstance(node, EngineBase):
            own |= {key: getattr(node, key) for key in ASSIGNABLE}
            own["skip_spikes"] = own["skip_spikes"] and dataclasses.astuple(own["skip_spikes"])
            own["grad_dtype"] = getattr(own["grad_dtype"], "name", None)
        found |= {name_of((*path, key)): x for key, x in own.items() if key.isidentifier()}
    return found


def _coefficients(saveable: Saveable) -> dict[str, float]:
    """Returns the injected hyperparameters, and a subclass's Variables of one float."""
    found: dict[str, PyTree] = {}
    for prefix, engine in saveable.engines.items():
        graph = Graph.of(engine)
        state = State.of(graph, engine.optimizer.wrt)
        found |= {
            prefix + n: x for n, x in state.statistics.items() if graph.paths[n][0] != "model"
        }
        for name, x in state.optimizer.items():
            head, is_injected, key = name.partition(".hyperparams.")
            schedule = f"{head}.hyperparams_states.{key}"  # It sets the value at every step.
            if is_injected and not any(other.startswith(schedule) for other in state.optimizer):
                found[prefix + name] = x
    return {name: float(np.float32(x)) for name, x in found.items() if _is_float(x)}


def _is_float(x: PyTree) -> bool:
    is_number = is_concrete(x) and not x.ndim and not x.is_deleted()
    return isinstance(x, float) or (is_number and jnp.issubdtype(x.dtype, jnp.floating))
