"""Creates the optimizer's state, and updates it together with the model."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

from maxengine._device.gradients import Gradients
from maxengine._device.graph import Graph, Role, Values, name_of, read, shapes
from maxengine._device.plan import Plan, as_params, from_params
from maxengine._numerics.norm import rescale, widen


def is_variable(x: Any) -> bool:
    return isinstance(x, nnx.Variable)


def optimizer_leaves(graph: Graph) -> tuple[list[str], Any]:
    """Returns the names of the optax state's leaves, and the treedef that they fill."""
    variables, treedef = jax.tree.flatten(graph.engine.optimizer.opt_state, is_leaf=is_variable)
    for variable in variables:
        if not is_variable(variable):
            raise TypeError(
                f"A Variable in engine.optimizer.opt_state has been replaced by {variable!r}. "
                "Put the Variable back, and change values with `variable[...] = value`."
            )
    names = {id(leaf): name for name, leaf in graph.leaves.items()}
    return [names[id(variable)] for variable in variables], treedef


def update_unless(
    skip: Array,
    plan: Plan,
    graph: Graph,
    total: Gradients,
    scale: Array,
    staged: Values,
    value_fn: Callable[[Values], Array],
) -> None:
    """Applies the scaled gradients and commits `staged`, or leaves every bit as it is."""
    optimizer, trainable = graph.engine.optimizer, plan.named(Role.TRAINABLE)
    moments, treedef = optimizer_leaves(graph)

    def optimize(old: Values) -> Values:
        params = as_params(plan.paths, widen({n: staged.get(n, old[n]) for n in trainable}))
        grads = as_params(plan.paths, widen(total.grads))
        updates, opt_state = optax.with_extra_args_support(optimizer.tx).update(
            grads if graph.engine.clip_norm is None else rescale(grads, scale),
            treedef.unflatten([old[name] for name in moments]),
            params,
            value=total.loss.value,
            grad=grads,
            value_fn=lambda params: value_fn(from_params(plan.paths, params, trainable)),
        )
        new = staged | from_params(plan.paths, optax.apply_updates(params, updates), trainable)
        new |= zip(moments, treedef.flatten_up_to(opt_state), strict=True)
        for name in new:
            if shapes(new[name]) != shapes(old[name]):
                raise ValueError(f"The optimizer changed the shape of {name}.")
        return new

    def apply(old: Values) -> Values:
        try:
            new = optimize(old)
        except Exception:
            _check_optimizer_fits(plan, graph)
            raise
        # Both branches must agree on dtypes. Unpinned, ZeRO-1 would shard the weights too.
        return plan.pin(jax.tree.map(_with_dtype_of, old, new))

    old = {name: read(graph.leaves[name]) for name in [*trainable, *moments, *staged]}
    # One cond around the whole update, with the old state passed through its false branch, lets
    # XLA work in place. `where`, a cond around less, or swapped branches copy the state.
    graph.assign(jax.lax.cond(~skip, apply, plan.pin, old))
    optimizer.step.set_value(optimizer.step[...] + ~skip)


def _with_dtype_of(old: Array, new: Any) -> Array:
    return new if getattr(new, "dtype", None) == old.dtype else jnp.asarray(new, old.dtype)


def _check_optimizer_fits(plan: Plan, graph: Graph) -> None:
    """Raises if the optimizer's state was made for other weights or another `tx`."""
    optimizer = graph.engine.optimizer
    weights = {name: read(graph.leaves[name]) for name in plan.named(Role.TRAINABLE)}
    needed = jax.eval_shape(optimizer.tx.init, as_params(plan.paths, weights))

    def by_name(tree: Any) -> dict[str, Any]:
        return {name_of(path): shapes(read(x)) for path, x in nnx.flatten(tree, graph=True)[1]}

    blanks = jax.tree.map(lambda x: jnp.empty(x.shape, x.dtype), needed)
    have, need = by_name(optimizer.opt_state), by_name(blanks)
    for name in have | need:
        if have.get(name) != need.get(name):
            raise ValueError(
                "The optimizer's state no longer fits the model or tx: "
                f"opt_state{name} has shape {have.get(name)} and needs {need.get(name)}. "
                "After adding, removing or resizing trainable weights, build a new Engine."
            ) from None
