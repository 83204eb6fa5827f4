"""The norm of gradients that may be sharded, and the weight that is most to blame for it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from maxengine._device.structure import Structure
from maxengine._numerics.norm import PyTree, squared_norm, squared_norms
from maxengine._runtime.graph import Values
from maxengine._runtime.mesh import axes_of


def measure(structure: Structure, grads: Values) -> tuple[Array, Callable[[Array], Array]]:
    """Returns the squared global norm, and a function of `skip` that blames a weight.

    That is the one with the largest gradient, or the first whose gradient is not finite.
    """
    names = list(structure.names.weights)
    trees, specs = (
        [grads[name] for name in names],
        [structure.gradient_specs.get(name) for name in names],
    )
    number = {name: index for index, name in enumerate(structure.order)}

    def largest(squares: Array) -> Array:
        return jnp.array([number[name] for name in names], jnp.int32)[squares.argmax()]

    axes = tuple(sorted({axis for spec in jax.tree.leaves(specs) for axis in axes_of(spec)}))
    if not axes:
        squares = squared_norms(trees)
        return squares.sum(), lambda skip: largest(squares)

    def first_copy(x: Array, spec: PartitionSpec) -> Array:
        replicas = tuple(axis for axis in axes if axis not in axes_of(spec))
        return jnp.where(jax.lax.axis_index(replicas) == 0, x, 0) if replicas else x

    # Left to itself, the partitioner makes a collective for each weight. Only a skip needs that.
    @jax.shard_map(in_specs=(specs,), out_specs=PartitionSpec())
    def over_devices(shards: PyTree) -> Array:
        squares = squared_norms(jax.tree.map(first_copy, shards, specs))
        return jax.lax.psum(squares.sum() if structure.branches else squares, axes)

    if not structure.branches:  # One collective of a number per weight, in place of a branch.
        squares = over_devices(trees)
        return squares.sum(), lambda skip: largest(squares)

    def blame(skip: Array) -> Array:
        def by_weight() -> Array:  # One at a time: stacking sharded gradients would move them.
            return jnp.stack([squared_norm(tree) for tree in trees])

        return jax.lax.cond(skip, lambda: largest(by_weight()), lambda: jnp.int32(0))

    return over_devices(trees), blame
