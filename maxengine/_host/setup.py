"""Checks an engine's arguments, and creates its optimizer where it belongs."""

import dataclasses
from collections.abc import Callable

import jax
import optax
from flax import nnx

from maxengine._host.binding import place_leaves, shardings_of, single_device
from maxengine._host.interface import Handle
from maxengine._host.runner import Runner
from maxengine._numerics.norm import PyTree, widen
from maxengine._sharding.layout import chosen_spec
from maxengine._sharding.placing import duplicate
from maxengine._sharding.replicas import check_same_weights
from maxengine._state.graph import Graph, Values, is_abstract, read, under_transform
from maxengine._state.parts import TRAINABLE, parts_of, trainable_in
from maxengine._state.state import State, name_of_average
from maxengine._step.optimizer import init_optimizer
from maxengine._step.structure import as_params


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
    handle: Handle, tx: optax.GradientTransformation, wrt: nnx.filterlib.Filter
) -> None:
    """Gives the engine its optimizer. On a mesh, also lays out the model."""
    engine: PyTree = handle.engine
    wrt = trainable_in(engine.model) if wrt is TRAINABLE else wrt
    wrt = tuple(wrt) if isinstance(wrt, list) else wrt  # jit hashes it.
    state = State.of(graph := Graph.of(engine), wrt)
    weights, options = state.weights, handle.options
    if options.reduce_once and handle.placement.strategy == "fsdp":
        raise ValueError(
            "reduce_once keeps whole gradients on each device, which strategy='fsdp' is there to "
            "avoid. Use 'ddp' or 'zero1', or leave it out."
        )
    given, parts = tx, parts_of(engine.model)
    for path, part in parts.items():
        tx = part.optimizer_for(tx, path, as_params(graph.paths, weights))

    def init(weights: Values) -> tuple[optax.OptState, Values]:
        average = {} if options.average_weights is None else widen(weights)
        return init_optimizer(tx, graph.paths, weights), average

    def attach(first: tuple[optax.OptState, Values]) -> None:
        opt_state, average = first
        ready = optax.GradientTransformation(lambda _: opt_state, tx.update)
        engine.optimizer = nnx.Optimizer(engine.model, ready, wrt=wrt)
        engine.optimizer.tx, engine.optimizer.is_adapted = tx, tx is not given
        if parts:  # Checkpoints without this mark have moments for whole stacks of layers.
            engine.optimizer.step.set_metadata(built_with="separate layers")
        if average:
            variables = {name: nnx.OptState(x) for name, x in average.items()}
            engine.optimizer.average = nnx.data(as_params(graph.paths, variables))

    abstract = is_abstract(weights)
    if handle.placement.mesh is None:
        single_device(graph, state)
        # Some optimizers keep the weights that they start from, which another engine may donate.
        first = jax.eval_shape(init, weights) if abstract else init(weights)
        donated_soon = Runner.donated_soon()
        attach(jax.tree.map(lambda x: duplicate(x) if id(x) in donated_soon else x, first))
        if options.offload_optimizer and not (abstract or under_transform()):
            structure = handle.structure(graph := Graph.of(engine))
            place_leaves(structure, graph, shardings_of(structure, graph), structure.offloaded)
        return
    _record_layouts(handle, graph)
    bare = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), weights)
    attach(jax.eval_shape(init, bare))
    if not abstract:
        _fill_on_mesh(handle, init)


def _record_layouts(handle: Handle, graph: Graph) -> None:
    arrays = {name: x for name, x in graph.values().items() if hasattr(x, "shape")}
    chosen = ((n, chosen_spec(handle.placement, n, graph.leaves[n], x)) for n, x in arrays.items())
    known = tuple((name, spec) for name, spec in chosen if spec is not None)
    handle.placement = dataclasses.replace(handle.placement, chosen=known)


def _fill_on_mesh(handle: Handle, init: Callable[[Values], tuple[optax.OptState, Values]]) -> None:
    """Lays out the state that exists, then creates the optimizer's directly in its shards."""
    graph, placement = Graph.of(handle.engine), handle.placement
    structure = handle.structure(graph)
    new = structure.names.optimizer.keys() - {"optimizer.step"}
    existing = [name for name in graph.leaves if name not in new]

    def create(weights: Values) -> Values:
        with placement.on_auto_axes(weights) as weights:
            opt_state, average = init(weights)
        created = structure.values_of(opt_state)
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


def note_shared_arrays(handle: Handle) -> None:
    """Remembers which frozen leaves hold one array, which is lost on leaving `nnx.eval_shape`."""
    first: dict[int, str] = {}
    frozen = State.of(Graph.of(handle.engine), handle.engine.optimizer.wrt).frozen
    ids = {name: list(map(id, jax.tree.leaves(value))) for name, value in frozen.items()}
    again = [name for name, own in ids.items() if own and first.setdefault(own[0], name) != name]
    handle.placement = dataclasses.replace(handle.placement, repeated=tuple(again))
