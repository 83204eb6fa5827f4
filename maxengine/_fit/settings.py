"""A run's settings: plain attributes, options and hyperparameters.

What the run changed is restored. Where the script now starts a value elsewhere, the script wins.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np
from flax import nnx

from maxengine._checkpoint.encoding import decode, encode
from maxengine._checkpoint.saving import Saveable
from maxengine._host.runner import HasRunner
from maxengine._numerics.norm import PyTree
from maxengine._numerics.spikes import SpikeRule
from maxengine._state.graph import Graph, is_concrete, name_of
from maxengine._state.options import ASSIGNABLE
from maxengine._state.state import State

_PLAIN = bool, int, float, str, np.number, np.bool_, type(None)


class Settings:
    """Remembers the value with which the script started each setting.

    Values are compared as text, in which NaN equals itself, and in which format 3 saved them.
    """

    def __init__(self, saveable: Saveable) -> None:
        self._start = _attributes(saveable) | _coefficients(saveable)

    def get_state(self, saveable: Saveable) -> dict[str, PyTree]:
        coefficients, start = _coefficients(saveable), self._start
        now = _attributes(saveable) | coefficients
        changed = {
            name: x for name, x in now.items() if name not in start or str(x) != str(start[name])
        }
        # A model has thousands of other attributes, and those are the script's affair.
        kept = {*changed, *coefficients, *ASSIGNABLE} & start.keys()
        return {
            "start": encode({name: start[name] for name in sorted(kept)}),
            "changed": encode(changed),
        }

    def set_state(self, saveable: Saveable, state: dict[str, PyTree]) -> list[str]:
        """Restores the settings. Returns a sentence for each in which the script wins."""
        start, changed, notes = decode(state["start"]), decode(state["changed"]), []
        for name in (name for name in start if name in self._start):
            old, new = start[name], self._start[name]
            if name in changed and str(new) == str(changed[name]):  # It came from a checkpoint.
                self._start[name] = old
            elif str(new) != str(old):
                changed.pop(name, None)
                old, new = (f"{x:.6g}" if isinstance(x, float) else x for x in (old, new))
                notes.append(f"The run had {name}={old}, and goes on with this script's {new}.")
                if isinstance(variable := saveable.graph.leaves.get(name), nnx.Variable):
                    variable.set_value(jnp.full_like(variable.get_value(), self._start[name]))
        wanted, now = self._start | changed, _attributes(saveable)
        modules = {
            name_of(path): x for path, x in saveable.graph.nodes() if isinstance(x, nnx.Pytree)
        }
        for name in (wanted | now).keys() - saveable.graph.leaves.keys():
            owner, _, key = name.rpartition(".")
            if name not in wanted:  # It was added after the checkpoint that the run goes back to.
                delattr(modules[owner], key)
            elif owner in modules and (name not in now or str(now[name]) != str(wanted[name])):
                is_rule = isinstance(value := wanted[name], tuple)
                setattr(modules[owner], key, SpikeRule(*value) if is_rule else value)
        return notes


def _attributes(saveable: Saveable) -> dict[str, PyTree]:
    """Returns each module's plain attributes, and each engine's assignable options, by name."""
    found: dict[str, PyTree] = {}
    for path, node in saveable.graph.nodes():
        own = vars(node) if isinstance(node, nnx.Pytree) else {}
        own = {key: x for key, x in own.items() if isinstance(x, _PLAIN) and "_pytree__" not in key}
        if isinstance(node, HasRunner):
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
