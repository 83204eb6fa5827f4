"""Runs a step function on the engine's mesh, and prepares its results for the host."""

import dataclasses
import functools

import jax
from jax.sharding import PartitionSpec

from maxengine._numerics.metrics import EvalMetrics, Reduction, StepMetrics, resolve
from maxengine._numerics.norm import PyTree
from maxengine._state.graph import Values, changes
from maxengine._state.state import State
from maxengine._step.accumulator import Accumulator
from maxengine._step.evidence import Report
from maxengine._step.jaxprs import computes_in_float16
from maxengine._step.step import DIFFERENTIATING, StepFunction, train_steps
from maxengine._step.structure import Structure


def run(fn: StepFunction, structure: Structure, values: Values, *args: PyTree) -> PyTree:
    """Traces a step function. Returns the values that it changed, and its result."""
    placement = structure.placement
    values = _moved(structure, values, jax.memory.Space.Device)
    with placement.on_auto_axes((values, args)) as (values, args):
        state, result = fn(structure, structure.names.replace(values), *args)
        outputs = changes(values, state.flat()), result
    specs = structure.specs_of(outputs[0]), _specs(structure, result, stacked=fn is train_steps)
    changed, result = placement.hand_back(outputs, specs)
    parts = StepMetrics, EvalMetrics, Report
    result = jax.tree.map(_finished, result, is_leaf=lambda x: isinstance(x, parts))
    return _moved(structure, changed, jax.memory.Space.Host), result


def run_inline(fn: StepFunction, structure: Structure, values: Values, *args: PyTree) -> PyTree:
    """As `run`, inside the caller's own transform, with the loss scaled if it needs that."""
    if structure.may_scale_loss and fn in DIFFERENTIATING:
        # Under jit, looking at the program costs no second trace of the loss.
        unscaled = jax.jit(functools.partial(run, fn, structure), inline=True)
        if not computes_in_float16(unscaled.trace(values, *args).jaxpr.jaxpr):
            return unscaled(values, *args)
        structure = structure.with_loss_scaling()
    return run(fn, structure, values, *args)


def _moved(structure: Structure, values: Values, space: object) -> Values:
    """Moves the offloaded leaves. XLA puts each copy beside its use, and drops unused ones."""
    return values | {
        n: jax.device_put(values[n], space) for n in values if n in structure.offloaded
    }


def _specs(structure: Structure, result: PyTree, stacked: bool) -> PyTree:
    if stacked:
        one_step = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), result)
        return jax.tree.map(lambda s: PartitionSpec(None, *s), _specs(structure, one_step, False))

    def of_part(x: PyTree) -> PyTree:
        if isinstance(x, State):
            return x.replace(structure.specs_of(x.flat()))
        is_gradients = isinstance(x, Accumulator)
        return x.specs(structure) if is_gradients else structure.placement.specs_of_outputs(x)

    return jax.tree.map(
        of_part, result, is_leaf=lambda x: isinstance(x, Accumulator | Reduction | State)
    )


def _finished(x: PyTree) -> PyTree:
    if isinstance(x, StepMetrics | EvalMetrics):
        return dataclasses.replace(x, aux=resolve(x.aux))
    return x.pack() if isinstance(x, Report) else x
