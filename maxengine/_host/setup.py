"""Checks an engine's arguments, and creates its optimizer where it belongs."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from maxengine._device.graph import EngineLike, Graph, Role, Values, named, read, under_transform
from maxengine._device.layout import chosen_spec
from maxengine._device.plan import Plan, as_params
from maxengine._device.update import optimizer_leaves
from maxengine._host.arrays import Placer, duplicate, shardings_of, single_device
from maxengine._host.binding import Ownership
from maxengine._host.reporting import warn
from maxengine._numerics.checks import real_number, whole_number
from maxengine._numerics.norm import wide_dtype, widen
from maxengine._numerics.spikes import SpikeRule


def _grad_dtype(value: Any) -> Any:
    try:
        if jnp.issubdtype(value, jnp.floating):
            return jnp.dtype(value)
    except TypeError:
        pass
    raise TypeError(f"grad_dtype={value!r} is not a float dtype. Pass one such as jnp.bfloat16.")


def _flag(name: str, value: Any, alternative: str = "") -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name}={value!r} is not a bool. Pass True or False{alternative}.")
    return value


def spike_rule(value: Any) -> SpikeRule | None:
    if value is None or isinstance(value, SpikeRule):
        return value
    return SpikeRule() if _flag("skip_spikes", value, ", or a SpikeRule") else None


def _or_none(check: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: None if value is None else check(value)


# The options that are plain attributes. Each assignment goes through its check.
_OPTIONS: dict[str, Callable[[Any], Any]] = {
    "clip_norm": _or_none(lambda x: real_number("clip_norm", x, positive=True)),
    "max_consecutive_skips": _or_none(lambda x: whole_number("max_consecutive_skips", x)),
    "num_microbatches": lambda x: whole_number("num_microbatches", x),
    "grad_dtype": _or_none(_grad_dtype),
    "donate": lambda x: _flag("donate", x),
}


def checked_option(engine: EngineLike, name: str, value: Any) -> Any:
    """Returns the value to store for an assignment to one of the engine's attributes."""
    if name in ("tx", "wrt", "mesh", "batch_spec", "strategy") and "optimizer" in vars(engine):
        raise AttributeError(f"{name} is fixed when an engine is built. Build a new Engine.")
    return _OPTIONS[name](value) if name in _OPTIONS else value


def check_arguments(model: Any, tx: Any, loss_fn: Any, overrides_loss: bool) -> None:
    if not isinstance(model, nnx.Pytree):
        raise TypeError(
            f"model is a {type(model).__name__}, not an nnx.Module. Put several modules in an "
            "nnx.Dict, and a Linen module in nnx.bridge.ToNNX."
        )
    if isinstance(tx, nnx.Optimizer) or not (hasattr(tx, "init") and hasattr(tx, "update")):
        raise TypeError(
            f"tx is a {type(tx).__name__}, not an optax transformation. "
            "Pass one such as optax.adamw(3e-4); the engine makes the nnx.Optimizer."
        )
    if not (callable(loss_fn) or (loss_fn is None and overrides_loss)):
        raise TypeError(
            f"loss_fn={loss_fn!r} cannot be called. Pass a function of (model, batch), "
            "or override loss() in a subclass."
        )


def attach_optimizer(engine: EngineLike, tx: optax.GradientTransformation, wrt: Any) -> None:
    """Gives the engine its optimizer. On a mesh, also lays out the model."""
    wrt = tuple(wrt) if isinstance(wrt, list) else wrt  # jit hashes it.
    graph = Graph.of(engine)
    roles = graph.roles(wrt)
    weights = {name: read(graph.leaves[name]) for name in named(roles, Role.TRAINABLE)}
    _warn_of_half_precision(weights)

    def init(weights: Values) -> Any:
        # Given bare arrays, the state takes no annotations from weights of other shapes.
        return tx.init(as_params(graph.paths, widen(weights)))

    def attach(opt_state: Any) -> None:
        ready = optax.GradientTransformation(lambda _: opt_state, tx.update)
        engine.optimizer = nnx.Optimizer(engine.model, ready, wrt=wrt)
        engine.optimizer.tx = tx

    abstract = any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(weights))
    if engine._placement.mesh is None:
        single_device(graph, roles)
        # Some optimizers keep the weights that they start from, which another engine may donate.
        state = jax.eval_shape(init, weights) if abstract else init(weights)
        donated_soon = Ownership.of_any_engine()
        attach(jax.tree.map(lambda x: duplicate(x) if id(x) in donated_soon else x, state))
        return
    _record_layouts(engine, graph)
    bare = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), weights)
    attach(jax.eval_shape(init, bare))
    if not abstract:
        _fill_on_mesh(Graph.of(engine), init)


def _record_layouts(engine: EngineLike, graph: Graph) -> None:
    chosen = (
        (name, chosen_spec(engine._placement, name, leaf, read(leaf)))
        for name, leaf in graph.leaves.items()
        if hasattr(read(leaf), "shape")
    )
    known = tuple((name, spec) for name, spec in chosen if spec is not None)
    engine._placement = dataclasses.replace(engine._placement, chosen=known)


def _fill_on_mesh(graph: Graph, init: Callable[[Values], Any]) -> None:
    """Lays out the state that exists, then creates the optimizer's directly in its shards."""
    plan = Plan(graph)
    moments, treedef = optimizer_leaves(graph)
    existing = graph.leaves.keys() - set(moments)
    existing_in_order = [name for name in graph.leaves if name in existing]

    def create(weights: Values) -> tuple[Values, Any]:
        state = dict(zip(moments, treedef.flatten_up_to(init(weights)), strict=True))
        return state, plan.specs_of(state)

    if under_transform():
        values = {name: read(graph.leaves[name]) for name in existing_in_order}
        graph.assign(plan.placement.run(lambda v: (v, plan.specs_of(v)), values))
    else:
        placer, shardings = Placer(), shardings_of(plan, graph)
        for name in existing_in_order:
            frozen = plan.roles[name] is Role.FROZEN
            placer(name, graph.leaves[name], shardings[name], frozen=frozen)
    weights = {name: read(graph.leaves[name]) for name in plan.named(Role.TRAINABLE)}
    if under_transform():
        graph.assign(plan.placement.run(create, weights))
    else:
        with plan.placement.context():
            layouts = {name: shardings[name] for name in moments}
            run = jax.jit(functools.partial(plan.placement.run, create), out_shardings=layouts)
            graph.assign(run(weights))


def _warn_of_half_precision(weights: Values) -> None:
    for name, value in weights.items():
        for dtype in map(jnp.result_type, jax.tree.leaves(value)):
            if wide_dtype(dtype) != dtype:
                warn(
                    f"{name} is stored in {dtype}, which rounds small updates away. To compute "
                    f"in half precision, build layers with dtype=jnp.{dtype}, "
                    "param_dtype=jnp.float32."
                )
                return
