"""Reads off a live engine what is compiled into its programs."""

from typing import Protocol

import jax
from flax import nnx

from maxengine._device.guards.skip_state import SkipState
from maxengine._device.structure import Structure, Trainable
from maxengine._numerics.norm import PyTree
from maxengine._runtime.graph import Graph, from_owner, is_variable
from maxengine._runtime.layout import gradient_layouts, lay_out
from maxengine._runtime.mesh import Placement
from maxengine._runtime.options import Options
from maxengine._runtime.state import State

# Where the update is skipped by a branch. Elsewhere it is computed and then selected, which works
# in place on accelerators, needs less memory, and never makes a GPU's host wait for a predicate.
BRANCHING_PLATFORMS = {"cpu"}


class Bindable(Trainable, Protocol):
    """All that the host's code sees of an engine."""

    loss_fn: PyTree
    optimizer: nnx.Optimizer
    skip_state: SkipState
    _options: Options
    _placement: Placement


def structure_of(engine: Bindable, graph: Graph) -> Structure:
    """Returns all that a step needs to know of `engine`, whose leaves are `graph`."""
    state, placement = State.of(graph, engine.optimizer.wrt), engine._placement
    variables, treedef = jax.tree.flatten(engine.optimizer.opt_state, is_leaf=is_variable)
    for variable in variables:
        if not is_variable(variable):
            raise TypeError(
                f"A Variable in engine.optimizer.opt_state has been replaced by {variable!r}. "
                "Put the Variable back, and change values with `variable[...] = value`."
            )
    name_by_id = {id(leaf): name for name, leaf in graph.leaves.items()}
    moments, options = [name_by_id[id(variable)] for variable in variables], engine._options
    specs = {} if placement.mesh is None else lay_out(placement, graph, state)
    normalised = _normalised(graph)
    is_statistic = (n for n in state.statistics if isinstance(graph.leaves[n], nnx.BatchStat))
    return Structure(
        graphdef=graph.graphdef,
        order=graph.order,
        paths=graph.paths,
        names=state.replace(dict.fromkeys(graph.leaves)),
        placement=placement,
        specs=specs,
        tx=engine.optimizer.tx,
        moments=moments,
        moments_treedef=treedef,
        gradient_specs=gradient_layouts(placement, state, specs),
        normalised=normalised,
        batch_stats=[
            n for n in is_statistic if graph.paths[n][0] == "model" and n not in normalised
        ],
        offloaded=frozenset(
            n for n in moments if options.offload_optimizer and state.optimizer[n].ndim
        ),
        branches=_platform(placement, state) in BRANCHING_PLATFORMS,
        options=options,
        scales_loss=bool(options.loss_scaling),
    )


def _normalised(graph: Graph) -> frozenset[str]:
    nodes = nnx.iter_graph(graph.roots, graph=True)
    wrappers = [from_owner(p) for p, x in nodes if isinstance(x, nnx.SpectralNorm | nnx.WeightNorm)]
    return frozenset(n for p in wrappers for n, path in graph.paths.items() if path[: len(p)] == p)


def _platform(placement: Placement, state: State) -> str:
    if placement.mesh is not None:
        return placement.mesh.devices.flat[0].platform
    weight = jax.tree.leaves(state.weights)[0]
    is_placed = isinstance(weight, jax.Array) and not isinstance(weight, jax.core.Tracer)
    return next(iter(weight.sharding.device_set)).platform if is_placed else jax.default_backend()


def is_in_eval_mode(model: nnx.Pytree) -> bool:
    """Returns whether a model has layers that behave otherwise in training, and none does."""
    modes = []
    for _, node in nnx.iter_graph(model, graph=True):
        if not isinstance(node, nnx.Module):
            continue
        settings = vars(node)
        if "use_running_average" in settings:
            modes.append(settings["use_running_average"])
        elif "deterministic" in settings and settings.get("rate", settings.get("dropout_rate", 1)):
            modes.append(settings["deterministic"])
    return bool(modes) and all(mode is True for mode in modes)
