"""Reads off a live engine what is compiled into its programs, and puts its state in place."""

from collections.abc import Iterable

import jax
from flax import nnx
from jax.sharding import NamedSharding, Sharding

from maxengine._host.out_of_memory import check_pinned
from maxengine._numerics.norm import PyTree
from maxengine._sharding.layout import gradient_layouts, lay_out, own_spec
from maxengine._sharding.mesh import Placement
from maxengine._sharding.placing import bytes_on_a_device, default_sharding, place, refuse_narrowing
from maxengine._state.graph import Graph, Values, is_concrete, is_variable, read
from maxengine._state.options import Options
from maxengine._state.state import State
from maxengine._step.structure import Structure

# Where the update is skipped by a branch. Elsewhere it is computed and then selected, which works
# in place on accelerators, needs less memory, and never makes a GPU's host wait for a predicate.
BRANCHING_PLATFORMS = {"cpu"}


def structure_of(
    optimizer: nnx.Optimizer, graph: Graph, placement: Placement, options: Options
) -> Structure:
    """Returns all that a step needs to know of an engine whose leaves are `graph`."""
    state = State.of(graph, optimizer.wrt)
    variables, treedef = jax.tree.flatten(optimizer.opt_state, is_leaf=is_variable)
    for variable in variables:
        if not is_variable(variable):
            raise TypeError(
                f"A Variable in engine.optimizer.opt_state has been replaced by {variable!r}. "
                "Put the Variable back, and change values with `variable[...] = value`."
            )
    name_by_id = {id(leaf): name for name, leaf in graph.leaves.items()}
    opt_state = [name_by_id[id(variable)] for variable in variables]
    specs = {} if placement.mesh is None else lay_out(placement, graph, state)
    normalised = _normalised(graph)
    in_model = (n for n in state.statistics if graph.paths[n][0] == "model" and n not in normalised)
    moments = (n for n in opt_state if options.offload_optimizer and state.optimizer[n].ndim)
    return Structure(
        graphdef=graph.graphdef,
        order=graph.order,
        paths=graph.paths,
        names=state.replace(dict.fromkeys(graph.leaves)),
        placement=placement,
        specs=specs,
        tx=optimizer.tx,
        opt_state=opt_state,
        opt_state_treedef=treedef,
        gradient_specs=gradient_layouts(placement, state, specs),
        normalised=normalised,
        batch_stats=[n for n in in_model if isinstance(graph.leaves[n], nnx.BatchStat)],
        offloaded=frozenset(moments),
        branches=_platform(placement, state) in BRANCHING_PLATFORMS,
        options=options,
        scales_loss=bool(options.loss_scaling),
    )


def _normalised(graph: Graph) -> frozenset[str]:
    wrappers = [p for p, x in graph.nodes() if isinstance(x, nnx.SpectralNorm | nnx.WeightNorm)]
    return frozenset(n for p in wrappers for n, path in graph.paths.items() if path[: len(p)] == p)


def _platform(placement: Placement, state: State) -> str:
    if placement.mesh is not None:
        return placement.mesh.devices.flat[0].platform
    weight = jax.tree.leaves(state.weights)[0]
    if is_concrete(weight):
        return next(iter(weight.sharding.device_set)).platform
    return jax.default_backend()


def is_in_eval_mode(model: nnx.Pytree) -> bool:
    """Returns whether a model has layers with a training mode, and all are in eval mode."""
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


def single_device(graph: Graph, state: State) -> Sharding | None:
    """Returns where the weights of an engine without a mesh are, if they are anywhere yet."""
    found = None
    for name in state.weights | state.frozen:
        for x in filter(is_concrete, jax.tree.leaves(read(graph.leaves[name]))):
            if len(x.sharding.device_set) > 1:
                raise ValueError(
                    f"{name} is spread over {len(x.sharding.device_set)} devices, but the engine "
                    "has no mesh. Pass mesh=, or build the engine under jax.set_mesh."
                )
            if found is None or (x.committed and not found.committed):
                found = x
    if found is None:
        return None
    return jax.sharding.make_single_device_sharding(next(iter(found.sharding.device_set)))


def shardings_of(structure: Structure, graph: Graph) -> Values:
    """Returns the sharding that each array of the graph must have."""
    if (mesh := structure.placement.mesh) is not None:
        shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), structure.specs)
    else:
        device = single_device(graph, structure.names) or default_sharding()
        shardings = jax.tree.map(lambda _: device, graph.values())
    pinned = {n: shardings[n].with_memory_kind("pinned_host") for n in structure.offloaded}
    size = sum(bytes_on_a_device(read(graph.leaves[n]), x) for n, x in pinned.items())
    check_pinned(size, _platform(structure.placement, structure.names.replace(graph.values())))
    return shardings | pinned


def fits_layout(structure: Structure, value: PyTree, shardings: PyTree) -> bool:
    """Returns False if an assigned value brings a layout of its own, which then wins."""
    return (placement := structure.placement).mesh is None or all(
        own_spec(placement, x) is None or x.sharding.is_equivalent_to(sharding, x.ndim)
        for x, sharding in zip(jax.tree.leaves(value), jax.tree.leaves(shardings), strict=True)
    )


def place_leaves(
    structure: Structure, graph: Graph, shardings: Values, names: Iterable[str]
) -> Values:
    """Places the named leaves, and returns their values. A frozen array is moved only if needed.

    Frozen leaves that share an array, as a model and its reference do, go on sharing it.
    """
    moved: dict[tuple[int, Sharding], tuple[PyTree, PyTree]] = {}

    def place_shared(x: PyTree, sharding: Sharding) -> PyTree:
        if (id(x), sharding) not in moved:
            moved[id(x), sharding] = x, place(x, sharding)  # Holding `x` keeps its id unique.
        return moved[id(x), sharding][1]

    placed = {}
    for name in names:
        value, frozen = read(graph.leaves[name]), name in structure.names.frozen
        if any(isinstance(x, jax.Array) and x.is_deleted() for x in jax.tree.leaves(value)):
            raise ValueError(
                f"{name} holds an array that a training step has donated and deleted. Take "
                "snapshots with engine.copy_model(), or build the engine with donate=False."
            )
        for x in jax.tree.leaves(value):
            refuse_narrowing(name, x)
        placed[name] = jax.tree.map(place_shared if frozen else place, value, shardings[name])
        if not (frozen and isinstance(value, jax.Array) and value.sharding == shardings[name]):
            graph.assign({name: placed[name]})
    return placed
