"""Checks an engine's arguments, and creates its optimizer where it belongs."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from maxengine._device.averaging import name_of_average
from maxengine._device.graph import Graph, Values, read, under_transform
from maxengine._device.layout import chosen_spec
from maxengine._device.optimizer import init_optimizer
from maxengine._device.state import State
from maxengine._device.structure import Structure, as_params
from maxengine._host.arrays import duplicate, place_leaves, shardings_of, single_device
from maxengine._host.precision import warn_of_half_precision_weights
from maxengine._host.replicas import check_same_weights
from maxengine._host.runner import Runner
from maxengine._numerics.checks import flag, real_number, whole_number
from maxengine._numerics.norm import PyTree, widen
from maxengine._numerics.spikes import SpikeRule

if TYPE_CHECKING:
    from maxengine._engine import Engine


def _grad_dtype(value: PyTree) -> jnp.dtype:
    try:
        if jnp.issubdtype(value, jnp.floating):
            return jnp.dtype(value)
    except TypeError:
        pass
    raise TypeError(f"grad_dtype={value!r} is not a float dtype. Pass one such as jnp.bfloat16.")


def spike_rule(value: object) -> SpikeRule | None:
    if value is None or isinstance(value, SpikeRule):
        return value
    return SpikeRule() if flag("skip_spikes", value, ", or a SpikeRule") else None


def _or_none(check: Callable[[object], object]) -> Callable[[object], object]:
    return lambda value: None if value is None else check(value)


# The options that are plain attributes. Each assignment goes through its check.
_OPTIONS: dict[str, Callable[[object], object]] = {
    "clip_norm": _or_none(lambda x: real_number("clip_norm", x, positive=True)),
    "max_consecutive_skips": _or_none(lambda x: whole_number("max_consecutive_skips", x)),
    "num_microbatches": lambda x: whole_number("num_microbatches", x),
    "grad_dtype": _or_none(_grad_dtype),
    "donate": lambda x: flag("donate", x),
}


def checked_option(engine: "Engine", name: str, value: object) -> object:
    """Returns the value to store for an assignment to one of the engine's attributes."""
    if name in ("tx", "wrt", "mesh", "batch_spec", "strategy") and "optimizer" in vars(engine):
        raise AttributeError(f"{name} is fixed when an engine is built. Build a new Engine.")
    return _OPTIONS[name](value) if name in _OPTIONS else value


def has_batch_stats(model: nnx.Pytree) -> bool:
    return any(isinstance(leaf, nnx.BatchStat) for leaf in Graph(model).leaves.values())


def check_arguments(model: object, tx: object, loss_fn: object, overrides_loss: bool) -> None:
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


def attach_optimizer(
    engine: "Engine", tx: optax.GradientTransformation, wrt: nnx.filterlib.Filter
) -> None:
    """Gives the engine its optimizer. On a mesh, also lays out the model."""
    wrt = tuple(wrt) if isinstance(wrt, list) else wrt  # jit hashes it.
    graph = Graph.of(engine)
    state = State.of(graph, wrt)
    weights = state.weights
    fixed = engine._fixed_options
    if not fixed.stochastic_rounding:
        warn_of_half_precision_weights(weights)
    if fixed.reduce_once and engine._placement.strategy == "fsdp":
        raise ValueError(
            "reduce_once keeps whole gradients on each device, which strategy='fsdp' is there to "
            "avoid. Use 'ddp' or 'zero1', or leave it out."
        )

    def init(weights: Values) -> tuple[optax.OptState, Values]:
        average = {} if fixed.average_weights is None else widen(weights)
        return init_optimizer(tx, graph.paths, weights), average

    def attach(first: tuple[optax.OptState, Values]) -> None:
        opt_state, average = first
        ready = optax.GradientTransformation(lambda _: opt_state, tx.update)
        engine.optimizer = nnx.Optimizer(engine.model, ready, wrt=wrt)
        engine.optimizer.tx = tx
        if average:
            variables = {name: nnx.OptState(x) for name, x in average.items()}
            engine.optimizer.average = nnx.data(as_params(graph.paths, variables))  # type: ignore[attr-defined]

    abstract = any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(weights))
    if engine._placement.mesh is None:
        single_device(graph, state)
        # Some optimizers keep the weights that they start from, which another engine may donate.
        first = jax.eval_shape(init, weights) if abstract else init(weights)
        donated_soon = Runner.donated_soon()
        attach(jax.tree.map(lambda x: duplicate(x) if id(x) in donated_soon else x, first))
        if fixed.offload_optimizer and not (abstract or under_transform()):
            structure = Structure.of(engine, graph := Graph.of(engine))
            place_leaves(structure, graph, shardings_of(structure, graph), structure.offloaded)
        return
    _record_layouts(engine, graph)
    bare = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), weights)
    attach(jax.eval_shape(init, bare))
    if not abstract:
        _fill_on_mesh(engine, init)


def _record_layouts(engine: "Engine", graph: Graph) -> None:
    chosen = (
        (name, chosen_spec(engine._placement, name, leaf, read(leaf)))
        for name, leaf in graph.leaves.items()
        if hasattr(read(leaf), "shape")
    )
    known = tuple((name, spec) for name, spec in chosen if spec is not None)
    engine._placement = dataclasses.replace(engine._placement, chosen=known)


def _fill_on_mesh(
    engine: "Engine", init: Callable[[Values], tuple[optax.OptState, Values]]
) -> None:
    """Lays out the state that exists, then creates the optimizer's directly in its shards."""
    graph, placement = Graph.of(engine), engine._placement
    structure = Structure.of(engine, graph)
    new = structure.names.optimizer.keys() - {"optimizer.step"}
    existing = [name for name in graph.leaves if name not in new]

    def create(weights: Values) -> Values:
        with placement.on_auto_axes(weights) as weights:
            opt_state, average = init(weights)
        created = dict(
            zip(structure.moments, structure.moments_treedef.flatten_up_to(opt_state), strict=True)
        )
        created |= {name_of_average(name): x for name, x in average.items()}
        return placement.hand_back(created, structure.specs_of(created))

    def weights() -> Values:
        return {name: read(graph.leaves[name]) for name in structure.names.weights}

    if under_transform():
        with placement.on_auto_axes({n: read(graph.leaves[n]) for n in existing}) as values:
            graph.assign(placement.hand_back(values, structure.specs_of(values)))
        graph.assign(create(weights()))
        return
    shardings = shardings_of(structure, graph)
    if placement.spans_processes:
        check_same_weights({name: read(graph.leaves[name]) for name in existing})
    place_leaves(structure, graph, shardings, existing)
    with placement.context():
        layouts = {name: shardings[name] for name in new}
        graph.assign(jax.jit(create, out_shardings=layouts)(weights()))


def note_shared_arrays(engine: "Engine") -> None:
    """Remembers which frozen leaves hold one array, which is lost on leaving `nnx.eval_shape`."""
    first: dict[int, str] = {}
    frozen = State.of(Graph.of(engine), engine.optimizer.wrt).frozen
    ids = {name: list(map(id, jax.tree.leaves(value))) for name, value in frozen.items()}
    again = [name for name, own in ids.items() if own and first.setdefault(own[0], name) != name]
    engine._placement = dataclasses.replace(engine._placement, repeated=tuple(again))
