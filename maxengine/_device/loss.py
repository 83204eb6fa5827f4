"""Calls the user's loss, and checks what it returned and what it wrote."""

from collections.abc import Callable, Mapping
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from maxengine._device.structure import Structure
from maxengine._numerics.metrics import Mean
from maxengine._numerics.norm import PyTree, widen
from maxengine._runtime.batch import Batch
from maxengine._runtime.graph import Graph, Values, changes, is_key, shapes
from maxengine._runtime.layout import as_written

Aux: TypeAlias = dict[str, Mean | Array]
Result = TypeVar("Result")
Node = TypeVar("Node")

_NUMBERS = (jax.Array, np.ndarray, np.generic, int, float)


def training_loss(structure: Structure, values: Values, batch: Batch) -> tuple[Mean, Aux, Values]:
    """Returns the loss, its aux, and the values that it wrote."""

    def call(values: Values, batch: Batch) -> tuple[Mean, Aux, Values]:
        engine = structure.build(values)
        loss, aux = checked(engine.loss(engine.model, batch.unpack()), batch.rows)
        written = changes(values, Graph.of(engine).values())
        # A frozen layer's normalised weight is worked out again on each call, so none is kept.
        kept = (
            n for n in written if not (n in structure.normalised and n in structure.names.frozen)
        )
        return loss, aux, {n: _checked_write(structure, n, values[n], written[n]) for n in kept}

    return on_model_axes(structure, call)(values, batch)


def on_model_axes(
    structure: Structure, fn: Callable[[Values, Batch], Result]
) -> Callable[[Values, Batch], Result]:
    """Makes `fn`, which calls the user's code, run on the axis types that it was written for."""
    placement = structure.placement

    def specs(values: Values, batch: Batch) -> tuple[Values, Batch]:
        graph = Graph.of(structure.build(values))
        written = as_written(placement, graph, structure.names, structure.specs)
        return written, jax.tree.map(placement.spec_of_input, batch)

    return placement.with_explicit_fallback(fn, specs)


def in_eval_mode(engine: Node) -> Node:
    """Puts every module of a throwaway engine or model in eval mode."""
    nodes = nnx.iter_graph(engine, graph=True)
    modules = {path: node for path, node in nodes if isinstance(node, nnx.Module)}
    for path, module in modules.items():
        if not any(path[:end] in modules for end in range(len(path))):  # eval() recurses.
            module.eval(graph=True)
    return engine


def checked(result: object, rows: int) -> tuple[Mean, Aux]:
    """Returns what a loss returned as a Mean and its aux. Scalars become means over the rows."""
    loss, aux = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if not isinstance(aux, Mapping) or not all(isinstance(key, str) for key in aux):
        raise TypeError(
            f"The loss returned an aux of type {type(aux).__name__}, not a dict with string "
            'keys. Return `loss, {"name": value}`, and a weighted loss as Mean(total, weight).'
        )
    return _as_mean("The loss", loss, rows), {k: _as_aux(k, x, rows) for k, x in aux.items()}


def _as_aux(key: str, x: object, rows: int) -> Mean | Array:
    x = x.get_value() if isinstance(x, nnx.Variable) else x
    if isinstance(x, Mean) and isinstance(x.total, _NUMBERS) and jnp.ndim(x.total):
        total = widen(jnp.asarray(x.total) * 1.0)
        return Mean(total, jnp.broadcast_to(jnp.asarray(x.weight, total.dtype), total.shape))
    if isinstance(x, _NUMBERS) and jnp.ndim(x):
        return per_row(f'aux["{key}"]', x, rows)
    return _as_mean(f'aux["{key}"]', x, rows)


def per_row(name: str, x: object, rows: int) -> Array:
    """Returns `x`, or raises unless it has one row per row of the batch."""
    if not isinstance(x, _NUMBERS) or jnp.shape(x)[:1] != (rows,):
        found = f"shape {jnp.shape(x)}" if isinstance(x, _NUMBERS) else f"type {type(x).__name__}"
        raise ValueError(
            f"{name} has {found}, but the batch has {rows} rows here. Return an array with one "
            "row per row of the batch. In aux, a scalar or a Mean of any shape also works."
        )
    return jnp.asarray(x)


def _as_mean(name: str, x: object, rows: int) -> Mean:
    if isinstance(x, Mean):
        weight = jax.lax.stop_gradient(_as_scalar(f"{name}'s weight", x.weight))
        return Mean(_as_scalar(f"{name}'s total", x.total), weight)
    return Mean(_as_scalar(name, x) * rows, _as_scalar(name, rows))


def _as_scalar(name: str, x: object) -> Array:
    if not isinstance(x, _NUMBERS) or jnp.iscomplexobj(x):
        raise TypeError(
            f"{name} is of type {getattr(x, 'dtype', type(x).__name__)}, not a real number. "
            "Return a scalar or a Mean, alone or as `(loss, aux_dict)` with a flat aux_dict."
        )
    if jnp.ndim(x):
        raise ValueError(
            f"{name} has shape {jnp.shape(x)}, but must be a scalar. "
            "Reduce it with .mean(), or with Mean.of(values, where=mask)."
        )
    is_float = isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.floating)
    return jnp.asarray(widen(x), widen(x).dtype) if is_float else jnp.asarray(x, jnp.float32)


def _checked_write(structure: Structure, name: str, old: PyTree, new: PyTree) -> PyTree:
    names = structure.names
    if not any(name in group for group in (names.statistics, names.rngs, names.weights, names.fp8)):
        raise ValueError(
            f"The loss changed {name}, which a step only reads. Keep state that the loss "
            "changes in an nnx.Variable or nnx.BatchStat, or change it between steps."
        )
    if shapes(old) != shapes(new):
        raise ValueError(
            f"The loss changed the shape of {name} from {shapes(old)} to {shapes(new)}. "
            "Create it with its final shape. If it is sown, remove it with nnx.pop first."
        )

    def like_old(x: Array, y: Array) -> Array:
        if is_key(x):
            return y
        found = jnp.result_type(y)
        if jnp.issubdtype(found, jnp.inexact) and not jnp.issubdtype(x.dtype, jnp.inexact):
            raise TypeError(
                f"The loss wrote {found} to {name}, which is {x.dtype} and would truncate it. "
                "Create it as a float, with 0.0 and not 0, or round the value yourself."
            )
        return jnp.asarray(y, x.dtype)

    return jax.tree.map(like_old, old, new)
