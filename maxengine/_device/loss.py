"""Calls the user's loss, and checks what it returned and what it changed."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from maxengine._device.batch import Batch
from maxengine._device.graph import EngineLike, Graph, Role, Values, is_key, shapes
from maxengine._device.plan import Plan
from maxengine._numerics.metrics import Mean
from maxengine._numerics.norm import widen

Aux = dict[str, Mean | Array]

_NUMBERS = (jax.Array, np.ndarray, np.generic, int, float)


def training_loss(plan: Plan, values: Values, batch: Batch) -> tuple[Mean, Aux, Values]:
    """Returns the loss, its aux, and the values that it changed."""

    def call(before: Values, batch: Batch) -> tuple[Mean, Aux, Values]:
        engine = plan.build(before)
        loss, aux = loss_and_aux(engine, batch)
        changes = Graph.of(engine).changes(before)
        return loss, aux, {n: _checked_change(plan, n, before[n], x) for n, x in changes.items()}

    return plan.call(call, values, batch)


def in_eval_mode(engine: EngineLike) -> EngineLike:
    """Puts every module of a throwaway engine in eval mode."""
    nodes = nnx.iter_graph(engine, graph=True)
    modules = {path: node for path, node in nodes if isinstance(node, nnx.Module)}
    for path, module in modules.items():
        if not any(path[:end] in modules for end in range(len(path))):  # eval() recurses.
            module.eval(graph=True)
    return engine


def loss_and_aux(engine: EngineLike, batch: Batch) -> tuple[Mean, Aux]:
    """Calls `engine.loss`. Scalars come back as means over the batch's rows."""
    result = engine.loss(engine.model, batch.unpack())
    loss, aux = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if not isinstance(aux, Mapping) or not all(isinstance(key, str) for key in aux):
        raise TypeError(
            f"The loss returned an aux of type {type(aux).__name__}, not a dict with string "
            'keys. Return `loss, {"name": value}`, and a weighted loss as Mean(total, weight).'
        )
    rows = batch.rows
    return _as_mean("The loss", loss, rows), {k: _as_aux(k, x, rows) for k, x in aux.items()}


def _as_aux(key: str, x: Any, rows: int) -> Mean | Array:
    x = x.get_value() if isinstance(x, nnx.Variable) else x
    if isinstance(x, _NUMBERS) and jnp.ndim(x):
        return per_row(f'aux["{key}"]', x, rows)
    return _as_mean(f'aux["{key}"]', x, rows)


def per_row(name: str, x: Any, rows: int) -> Array:
    """Returns `x`, or raises unless it has one row per row of the batch."""
    if not isinstance(x, _NUMBERS) or jnp.shape(x)[:1] != (rows,):
        found = f"shape {jnp.shape(x)}" if isinstance(x, _NUMBERS) else f"type {type(x).__name__}"
        raise ValueError(
            f"{name} has {found}, but the batch has {rows} rows here. Return an array with one "
            "row per row of the batch. In aux, a scalar or a Mean also works."
        )
    return jnp.asarray(x)


def _as_mean(name: str, x: Any, rows: int) -> Mean:
    if isinstance(x, Mean):
        weight = jax.lax.stop_gradient(_as_scalar(f"{name}'s weight", x.weight))
        return Mean(_as_scalar(f"{name}'s total", x.total), weight)
    return Mean(_as_scalar(name, x) * rows, _as_scalar(name, rows))


def _as_scalar(name: str, x: Any) -> Array:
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


def _checked_change(plan: Plan, name: str, old: Any, new: Any) -> Any:
    if plan.roles[name] not in (Role.STATE, Role.RNG, Role.TRAINABLE, Role.FP8):
        raise ValueError(
            f"The loss changed {name}, which a step only reads. Keep state that the loss "
            "changes in an nnx.Variable or nnx.BatchStat, or change it between steps."
        )
    if shapes(old) != shapes(new):
        raise ValueError(
            f"The loss changed the shape of {name} from {shapes(old)} to {shapes(new)}. "
            "Create it with its final shape. If it is sown, remove it with nnx.pop first."
        )

    def like_old(x: Array, y: Any) -> Array:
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
