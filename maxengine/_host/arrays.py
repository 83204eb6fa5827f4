"""Puts state and batches on their devices."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, Sharding

from maxengine._device.batch import Batch
from maxengine._device.graph import Graph, Role, is_key, named, read
from maxengine._device.mesh import Placement, is_global
from maxengine._device.plan import Plan


def is_concrete(x: Any) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)


def default_sharding() -> Sharding:
    with jax.set_mesh(None):
        return jnp.zeros(()).sharding


def single_device(graph: Graph, roles: dict[str, Role]) -> Sharding | None:
    """Returns where the weights of an engine without a mesh are, if they are anywhere yet."""
    found = None
    for name in named(roles, Role.TRAINABLE, Role.FROZEN):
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


def shardings_of(plan: Plan, graph: Graph) -> dict[str, Any]:
    """Returns the sharding that each array of the graph must have."""
    if (mesh := plan.placement.mesh) is not None:
        return jax.tree.map(lambda spec: NamedSharding(mesh, spec), plan.specs)
    device = single_device(graph, plan.roles) or default_sharding()
    return jax.tree.map(lambda _: device, graph.values())


def place(x: Any, sharding: Sharding) -> Any:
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
    return jax.device_put(x, sharding)


def duplicate(x: Array) -> Array:
    """Returns `x` in a buffer of its own."""
    return jax.device_put(x, x.sharding, may_alias=False)


class Placer:
    """Places the values of Variables. An array that several of them share is moved once."""

    def __init__(self) -> None:
        self._moved: dict[tuple[int, Sharding], tuple[Any, Any]] = {}

    def __call__(self, name: str, leaf: Any, shardings: Any, *, frozen: bool) -> Any:
        """Returns the leaf's value placed. The leaf keeps its own unless that had to move."""
        value = read(leaf)
        if any(isinstance(x, jax.Array) and x.is_deleted() for x in jax.tree.leaves(value)):
            raise ValueError(
                f"{name} holds an array that a training step has donated and deleted. Take "
                "snapshots with engine.copy_model(), or build the engine with donate=False."
            )
        placed = jax.tree.map(self._place_shared if frozen else place, value, shardings)
        stayed = isinstance(value, jax.Array) and value.sharding == shardings
        if value is not leaf and not (frozen and stayed):
            leaf.set_raw_value(placed)
        return placed

    def _place_shared(self, x: Any, sharding: Sharding) -> Any:
        key = id(x), sharding
        if key not in self._moved:
            self._moved[key] = x, place(x, sharding)  # Holding `x` keeps its id unique.
        return self._moved[key][1]


def place_batch(placement: Placement, batch: Batch, device: Sharding) -> Batch:
    """Puts a batch on the mesh, or else on `device`. Each process passes its own rows."""
    if placement.mesh is None:
        # jit moves any other leaf by itself, and faster.
        astray = [is_concrete(x) and x.committed and x.sharding != device for x in batch.leaves]
        if not any(astray):
            return batch
        pairs = zip(batch.leaves, astray, strict=True)
        return batch.replace([jax.device_put(x, device) if move else x for x, move in pairs])

    def on_mesh(x: Any) -> Any:
        if not hasattr(x, "shape"):
            return x
        sharding = NamedSharding(placement.mesh, placement.spec_of_field(x))
        if isinstance(x, np.ndarray) and sharding.is_fully_addressable:
            return jax.device_put(x, sharding)
        if is_global(x) or sharding.is_fully_addressable:
            return place(x, sharding)
        if is_key(x):
            with jax.set_mesh(None):
                data = on_mesh(jax.random.key_data(x))
                return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
        return jax.make_array_from_process_local_data(sharding, np.asarray(x))

    placement.check_batch(batch)
    return batch.replace([on_mesh(x) for x in batch.leaves])
