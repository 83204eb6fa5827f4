"""An exponential average of the trained weights, kept as `engine.optimizer.average`.

There it is donated, laid out, saved and rolled back with the optimizer's own state.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from maxengine._device.graph import Values
from maxengine._device.state import State
from maxengine._device.structure import Structure
from maxengine._numerics.norm import PyTree, widen

PREFIX = "optimizer.average"


def name_of_average(weight: str) -> str:
    return PREFIX + weight.removeprefix("model")


def _averages(values: Values, weights: Values) -> Values:
    """Until the first update it is the weights, which may be loaded after the engine is built."""
    started = values["optimizer.step"] > 0
    averages = {name: values[name_of_average(name)] for name in weights}
    return jax.tree.map(lambda x, w: jnp.where(started, x, widen(w)), averages, weights)


def move_average(structure: Structure, old: Values, new: Values) -> Values:
    """Returns the average after an update from the values `old` to the weights in `new`."""
    if (decay := structure.fixed.average_weights) is None:
        return {}
    before, after = ({name: each[name] for name in structure.names.weights} for each in (old, new))
    moved = jax.tree.map(
        lambda x, w: x + (1 - decay) * (widen(w) - x), _averages(old, before), after
    )
    return {name_of_average(name): x for name, x in moved.items()}


def averaged_weights(state: State) -> Values:
    """Returns the average in the weights' own dtypes. No gradient flows through it."""
    if not any(name.startswith(PREFIX) for name in state.optimizer):
        raise ValueError("This engine keeps no average. Build it with average_weights=0.999 or so.")
    averages = _averages(state.optimizer, state.weights)
    return jax.lax.stop_gradient(
        jax.tree.map(lambda x, w: x.astype(w.dtype), averages, state.weights)
    )


def read_average(structure: Structure, state: State) -> tuple[State, State]:
    """Returns a state that has nothing but the average, as its weights."""
    return state, State(averaged_weights(state), {}, {}, {}, {}, {}, {}, {})


@dataclasses.dataclass(frozen=True)
class OnAverage:
    """Runs a step function that changes nothing with the average in place of the weights."""

    fn: Callable[..., tuple[State, PyTree]]
    __name__ = "on_averaged_weights"

    def __call__(self, structure: Structure, state: State, *args: PyTree) -> tuple[State, PyTree]:
        return state, self.fn(structure, state.replace(averaged_weights(state)), *args)[1]
