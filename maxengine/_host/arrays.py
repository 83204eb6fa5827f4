"""Puts state and batches on their devices."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from maxengine._device.batch import Batch
from maxengine._device.graph import Graph, Values, is_key, read
from maxengine._device.layout import own_spec
from maxengine._device.mesh import Placement, is_global
from maxengine._device.state import State
from maxengine._device.structure import Structure
from maxengine._numerics.norm import PyTree


def is_concrete(x: object) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)


def default_sharding() -> Sharding:
    with jax.set_mesh(None):
        return jnp.zeros(()).sharding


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


def place(x: PyTree, sharding: Sharding) -> PyTree:
    """Returns `x` committed to `sharding`, with a strong dtype. Copies only to move it.

    Arrays that differ in either respect compile separately.
    """
    if isinstance(x, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)
    is_strong = isinstance(x, jax.Array) and not getattr(x, "weak_type", False)
    if is_strong and x.committed and x.sharding == sharding:
        return x
    if is_key(x):
        if sharding.is_fully_addressable or is_global(x):
            return jax.device_put(x, sharding)
        with jax.set_mesh(None):
            data = place(jax.random.key_data(x), sharding)
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    if not is_global(x) and not (is_strong and sharding.is_fully_addressable):
        x = np.array(x, jnp.result_type(x))
        if not sharding.is_fully_addressable:  # device_put would gather it whole, to compare it.
            return jax.make_array_from_callback(x.shape, sharding, lambda index: x[index], x.dtype)
    return jax.device_put(x, sharding)


def duplicate(x: Array) -> Array:
    """Returns `x` in a buffer of its own."""
    if x.sharding.memory_kind == "pinned_host":  # device_put cannot copy all that jit puts there.
        with jax.set_mesh(None):
            return jax.jit(_through_the_device, out_shardings=x.sharding)(x)
    return jax.device_put(x, x.sharding, may_alias=False)


def _through_the_device(x: Array) -> Array:
    return jnp.copy(jax.device_put(x, jax.memory.Space.Device))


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
        placed[name] = jax.tree.map(place_shared if frozen else place, value, shardings[name])
        if not (frozen and isinstance(value, jax.Array) and value.sharding == shardings[name]):
            graph.assign({name: placed[name]})
    return placed


def place_batch(placement: Placement, batch: Batch, device: Sharding, ragged: bool) -> Batch:
    """Puts a batch on the mesh, or else on `device`. Each process passes its own rows.

    A `ragged` batch need not divide among the devices.
    """
    if placement.mesh is None:
        # jit moves any other leaf by itself, and faster.
        astray = [is_concrete(x) and x.committed and x.sharding != device for x in batch.leaves]
        if not any(astray):
            return batch
        pairs = zip(batch.leaves, astray, strict=True)
        return batch.replace([jax.device_put(x, device) if move else x for x, move in pairs])

    def on_mesh(x: PyTree) -> PyTree:
        if not hasattr(x, "shape"):
            return x
        shape = list(x.shape[batch.stacked :])
        if shape and not is_global(x):
            shape[0] *= placement.data_shard[1]
        spec = placement.spec_of_input(jax.ShapeDtypeStruct(shape, x.dtype))
        sharding = NamedSharding(placement.mesh, PartitionSpec(*[None] * batch.stacked, *spec))
        is_number = isinstance(x, np.ndarray) or (batch.stacked and getattr(x, "weak_type", False))
        if is_number and sharding.is_fully_addressable:
            return jax.device_put(x, sharding)
        if is_global(x) or sharding.is_fully_addressable:
            return place(x, sharding)
        if is_key(x):
            with jax.set_mesh(None):
                local = np.asarray(jax.random.key_data(x))
                whole = *x.shape[: batch.stacked], *shape, *local.shape[x.ndim :]
                data = jax.make_array_from_process_local_data(sharding, local, whole)
                return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
        whole = *x.shape[: batch.stacked], *shape
        return jax.make_array_from_process_local_data(sharding, np.asarray(x), whole)

    placement.check_batch(batch, ragged)
    return batch.replace([on_mesh(x) for x in batch.leaves])
