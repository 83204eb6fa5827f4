"""Puts a step function under NNX's jit, in the form that is cheapest to call."""

import collections
from collections.abc import Callable, Iterable
from typing import Protocol

import jax
from flax import nnx

from maxengine._device import staging, step
from maxengine._device.accumulator import gradient_dtype
from maxengine._device.structure import Structure
from maxengine._numerics.norm import PyTree
from maxengine._runtime.graph import Values


class Jitted(Protocol):
    def __call__(self, *args: PyTree) -> None: ...
    def trace(self, *args: PyTree) -> PyTree: ...


def donated_names(structure: Structure) -> list[str]:
    """The leaves that a training step replaces in place. Frozen weights must outlive it."""
    return [*structure.names.weights, *structure.names.optimizer, *structure.names.guards]


def other_names(structure: Structure) -> list[str]:
    donated = set(donated_names(structure))
    return [name for name in structure.paths if name not in donated]


def jit(
    fn: step.StepFunction,
    structure: Structure,
    carrier: nnx.Variable,
    *,
    trains: bool,
    donate: bool,
) -> Jitted:
    """Returns `fn` as a function of `(other values, arguments, last argument)`.

    Flax handles each bound Variable in Python on every call, so only `carrier` is bound. It goes
    in with the values of `donated_names` and the buffers for gradients. It comes out with their
    successors, the other values that changed, and the result: JAX gives a donated buffer to the
    first output that it fits, and a return value would come first and take a weight's.

    Args:
      trains: Whether `fn` replaces the carrier's values.
      donate: Whether to donate those if it does, and the last argument if it does not.
    """
    inside = donated_names(structure)
    outside = other_names(structure)

    def program(carrier: nnx.Variable, others: list[PyTree], args: PyTree, last: PyTree) -> None:
        held, buffers = carrier.get_raw_value()
        values = dict(zip([*inside, *outside], [*held, *others], strict=True))
        changed, result = staging.run(fn, structure, values, *args, *last)
        if trains:
            *result, total = result
            held = [changed.pop(name, values[name]) for name in inside]
            # JAX donates no buffer that is unread. `keep_unused` would do it, but makes jax 0.12
            # hold on to the executable for ever. XLA removes this select.
            buffers = {n: jax.lax.select(True, total.grads[n], x) for n, x in buffers.items()}
        carrier.set_raw_value(((held, buffers) if trains else None, changed, result))

    program.__name__ = program.__qualname__ = fn.__name__  # Its name in a profile.
    return nnx.jit_partial(
        program,
        carrier,
        donate_argnums=(0 if trains else 3) if donate else (),
        graph=False,
        graph_updates=False,
    )


def _fastest_access() -> tuple[Callable[[nnx.Variable], PyTree], Callable[..., None]]:
    # The public methods are Python, and `set_raw_value` checks the trace level twice for each
    # Variable, which on a small model takes longer than the step. The runner has checked it once.
    # A Flax without this private slot gets the public methods.
    slot = getattr(nnx.Variable, "_raw_value", None)
    getter = getattr(slot, "__get__", nnx.Variable.get_raw_value)
    return getter, getattr(slot, "__set__", nnx.Variable.set_raw_value)


get_value, _set = _fastest_access()


def write_back(variables: Iterable[nnx.Variable], values: Iterable[PyTree]) -> None:
    """Stores each value in its Variable."""
    collections.deque(map(_set, variables, values), maxlen=0)  # The loop runs in C.


# A global norm keeps every gradient alive at once. XLA's CPU runtime would map that memory anew
# on each step and fault it in page by page, so large gradients go to buffers that are kept.
# Accelerators pool their memory.
_KEPT_GRADIENT_SIZE = 64 * 1024


def gradient_buffers(structure: Structure, values: Values) -> Values:
    """Returns the shape of a buffer for the gradient of each large weight on one CPU device."""
    weights = {n: values[n] for n in structure.names.weights if structure.placement.mesh is None}
    return {
        name: jax.ShapeDtypeStruct(x.shape, gradient_dtype(structure, x), sharding=x.sharding)
        for name, x in weights.items()
        if getattr(x, "size", 0) >= _KEPT_GRADIENT_SIZE
        and next(iter(x.sharding.device_set)).platform == "cpu"
    }
