"""`reduce_once`: each group of devices adds up its own rows' gradients, and they cross at the end.

A batch shard is then a microbatch of its own, so BatchNorm sees only that shard's rows.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from maxengine._numerics.metrics import is_reduction, reduce_stack
from maxengine._numerics.norm import PyTree
from maxengine._sharding.mesh import Placement
from maxengine._state.batch import Batch
from maxengine._state.graph import Values, is_key
from maxengine._step.jaxprs import only_adds_to
from maxengine._step.loss import training_loss
from maxengine._step.microbatches import Body, scan_microbatches
from maxengine._step.structure import Structure


def scan_on_each_shard(
    structure: Structure, body: Body, values: Values, carry: PyTree, batch: Batch
) -> tuple[Values, PyTree, PyTree]:
    """As `scan_microbatches`, with no collective inside. `carry` has a leading axis of shards."""
    axes = structure.placement.axes.rows
    by_shard, replicated = PartitionSpec(axes), PartitionSpec()
    local = dataclasses.replace(structure, placement=Placement.none(), specs={}, gradient_specs={})

    def own_key(x: PyTree) -> PyTree:  # Or every shard would draw the same dropout mask.
        return fold_in(x, jax.lax.axis_index(axes)) if is_key(x) else x

    def on_one_shard(values: Values, carry: PyTree, batch: Batch) -> PyTree:
        values |= jax.tree.map(own_key, {name: values[name] for name in structure.names.rngs})
        batch = jax.tree.map(lambda x: x if jnp.ndim(x) else own_key(x), batch)
        carry = jax.tree.map(lambda x: x[0], carry)
        results = scan_microbatches(local, body, values, carry, batch)
        return jax.tree.map(lambda x: x[None], results)

    of_batch = jax.tree.map(lambda x: by_shard if jnp.ndim(x) else replicated, batch)
    specs: Values = {"in_specs": (replicated, by_shard, of_batch), "out_specs": by_shard}
    # Unchecked, or JAX would all-reduce the gradient of each replicated weight on the spot.
    run = jax.shard_map(on_one_shard, axis_names=set(axes), check_vma=False, **specs)
    try:
        written, carry, outputs = run(values, carry, batch)
    except ValueError as error:
        if "Manual" in str(error) or "manual" in str(error):
            error.add_note(f"Under reduce_once the model sees one shard, and may not name {axes}.")
        raise
    _check_counters(local, values, batch, written)
    written = {name: _merged(structure, name, values[name], x) for name, x in written.items()}

    def join(x: PyTree) -> PyTree:
        return reduce_stack(x) if is_reduction(x) else x.reshape(-1, *x.shape[2:])

    return written, carry, jax.tree.map(join, outputs, is_leaf=is_reduction)


def fold_in(keys: Array, number: ArrayLike) -> Array:
    """Like `jax.random.fold_in`, for an array of keys of any shape."""
    if keys.ndim:
        return jax.vmap(fold_in, (0, None))(keys, number)
    return jax.random.fold_in(keys, number)


def _check_counters(local: Structure, values: Values, batch: Batch, written: Values) -> None:
    """Raises on an integer that the loss does more than add to, since the shards' are summed."""
    own = {name: values[name] for name in written if name in local.names.statistics}
    dtypes = {name: jnp.result_type(*jax.tree.leaves(x)) for name, x in own.items()}
    counters = {name: x for name, x in own.items() if jnp.issubdtype(dtypes[name], jnp.integer)}
    if not counters:
        return

    def counted(counters: Values) -> Values:
        after = training_loss(local, values | counters, batch)[2]
        return {name: after[name] for name in counters}

    jaxpr = jax.make_jaxpr(counted)(counters).jaxpr
    for index, (path, _) in enumerate(jax.tree.leaves_with_path(counters)):
        if not only_adds_to(jaxpr, index, index):
            raise ValueError(
                f"The loss writes {path[0].key}, and under reduce_once each shard writes its own. "
                "Only counters can be merged: write it with += or .at[...].add, return it in aux, "
                "or leave reduce_once out."
            )


def _merged(structure: Structure, name: str, old: PyTree, by_shard: PyTree) -> PyTree:
    """Makes one value of what each shard wrote: counters add up, and statistics are averaged."""
    is_averaged = name in structure.batch_stats or name in structure.normalised
    is_averaged |= name in structure.names.weights

    def merge(old: Array, new: Array) -> Array:
        if name in structure.names.rngs:
            return new[0]
        if jnp.issubdtype(old.dtype, jnp.integer):
            return old + (new - old).sum(axis=0, dtype=old.dtype)
        if is_averaged:
            return new.mean(axis=0)
        raise ValueError(
            f"The loss writes {name}, and under reduce_once each shard writes its own. Make it an "
            "nnx.BatchStat in the model to have them averaged, or return it in aux."
        )

    return jax.tree.map(merge, old, by_shard)
