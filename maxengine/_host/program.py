"""Puts a step function under NNX's jit, in the form that is cheapest to call."""

import collections
import math
from collections.abc import Callable, Iterable

import jax
from flax import nnx

from maxengine._numerics.norm import PyTree
from maxengine._state.graph import Values
from maxengine._state.parts import BUDGET, Budget
from maxengine._step import staging, step
from maxengine._step.accumulator import gradient_dtype
from maxengine._step.structure import Structure

# jit, scan and remat cache a helper's trace with the globals that it read then. Tracing under
# another value of this context misses those caches, and leaves other programs' intact.
_TRACE_CONTEXT = jax.make_user_context(0)
_trace_version = 0


def forget_traces_of_helpers() -> None:
    global _trace_version
    _trace_version += 1


def donated_names(structure: Structure) -> list[str]:
    """Returns the leaves that a training step replaces in place. Frozen ones must outlive it."""
    return [*structure.names.weights, *structure.names.optimizer, *structure.names.guards]


def other_names(structure: Structure) -> list[str]:
    donated = set(donated_names(structure))
    return [name for name in structure.paths if name not in donated]


def jit(
    fn: step.StepFunction,
    structure: Structure,
    holder: nnx.Variable,
    budget: Budget,
    *,
    trains: bool,
    donate: bool,
) -> PyTree:
    """Returns `fn` as a function of `(other values, arguments, last argument)`.

    Flax handles each bound Variable in Python on every call, so only one is bound: `holder`. It
    passes in the values of `donated_names` and the buffers for gradients. It passes out their
    successors, the other values that changed, and the result. That is not a return value, because
    JAX gives a donated buffer to the first output that it fits, and a result would take a weight's.

    Args:
      trains: Whether `fn` replaces the holder's values.
      donate: Whether to donate those if it does, and the last argument if it does not.
    """
    inside, outside = donated_names(structure), other_names(structure)

    def program(holder: nnx.Variable, others: list[PyTree], args: PyTree, last: PyTree) -> None:
        held, buffers = holder.get_raw_value()
        values = dict(zip([*inside, *outside], [*held, *others], strict=True))
        with _TRACE_CONTEXT(_trace_version), BUDGET(budget):
            changed, result = staging.run(fn, structure, values, *args, *last)
        if trains:
            *result, total = result
            held = [changed.pop(name, values[name]) for name in inside]
            # JAX donates no buffer that is unread. `keep_unused` would do it, but makes jax 0.12
            # hold on to the executable for ever. XLA removes this select.
            buffers = {n: jax.lax.select(True, total.grads[n], x) for n, x in buffers.items()}
        holder.set_raw_value(((held, buffers) if trains else None, changed, result))

    program.__name__ = program.__qualname__ = fn.__name__  # Its name in a profile.
    given = (0 if trains else 3) if donate else ()
    return nnx.jit_partial(program, holder, donate_argnums=given, graph=False, graph_updates=False)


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


def held_bytes(structure: Structure, values: Values, shardings: Values) -> int:
    """Returns what the state takes on each device, with a float32 gradient for each weight."""
    skipped, held = structure.offloaded.union(structure.placement.repeated), {}
    for name in values.keys() - skipped:
        for x in filter(lambda x: hasattr(x, "shape"), jax.tree.leaves(values[name])):
            sharding = getattr(x, "sharding", None) or shardings[name]
            size = math.prod(sharding.shard_shape(x.shape))
            held[id(x)] = size * (x.dtype.itemsize + 4 * (name in structure.names.weights))
    return sum(held.values())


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
