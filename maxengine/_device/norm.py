"""The norm of gradients that may be sharded, and the weight that is most to blame for it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from maxengine._device.graph import Values
from maxengine._device.mesh import axes_of
from maxengine._device.plan import Plan
from maxengine._numerics.norm import squared_norms


def measure(plan: Plan, grads: Values) -> tuple[Array, Callable[[Array], Array]]:
    """Returns the squared global norm, and a function of `skip` for that of each weight."""
    trees, specs = list(grads.values()), list(plan.specs_of(grads).values())
    axes = tuple(sorted({axis for spec in jax.tree.leaves(specs) for axis in axes_of(spec)}))
    if not axes:
        squares = squared_norms(trees)
        return squares.sum(), lambda skip: squares

    def first_copy(x: Array, spec: PartitionSpec) -> Array:
        replicas = tuple(axis for axis in axes if axis not in axes_of(spec))
        return jnp.where(jax.lax.axis_index(replicas) == 0, x, 0) if replicas else x

    # Left to itself, the partitioner makes a collective for each weight. Only a skip needs that.
    @jax.shard_map(in_specs=(specs,), out_specs=PartitionSpec())
    def over_devices(shards: Any) -> Array:
        return jax.lax.psum(squared_norms(jax.tree.map(first_copy, shards, specs)).sum(), axes)

    total = over_devices(trees)
    unused = jnp.zeros(len(trees), total.dtype)
    return total, lambda skip: jax.lax.cond(skip, lambda: squared_norms(trees), lambda: unused)
