"""Puts an engine's state where its layout says."""

from collections.abc import Iterable

import jax
from jax.sharding import NamedSharding, Sharding

from maxengine._device.structure import Structure
from maxengine._numerics.norm import PyTree
from maxengine._runtime.arrays import default_sharding, is_concrete, place, refuse_narrowing
from maxengine._runtime.graph import Graph, Values, read
from maxengine._runtime.layout import own_spec
from maxengine._runtime.mesh import Placement
from maxengine._runtime.state import State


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
    return shardings | {
        n: shardings[n].with_memory_kind("pinned_host") for n in structure.offloaded
    }


def fits(placement: Placement, value: PyTree, shardings: PyTree) -> bool:
    """Returns False if an assigned value brings a layout of its own, which then wins."""
    return placement.mesh is None or all(
        own_spec(placement, x) is None or x.sharding.is_equivalent_to(sharding, x.ndim)
        for x, sharding in zip(jax.tree.leaves(value), jax.tree.leaves(shardings), strict=True)
    )


def place_leaves(
    structure: Structure, graph: Graph, shardings: Values, names: Iterable[str]
) -> Values:
    """Returns the named leaves' values placed. A frozen leaf keeps its own unless that had to move.

    So frozen leaves that share an array, as a model and its reference do, go on sharing it.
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
