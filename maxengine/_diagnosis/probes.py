"""A step function that measures a batch row by row, and changes nothing."""

import jax
import jax.numpy as jnp
from jax import Array

from maxengine._device.loss import checked, in_eval_mode, on_model_axes
from maxengine._device.microbatches import scan_batches
from maxengine._device.scaling import with_scaled_backward
from maxengine._device.structure import Structure
from maxengine._numerics.metrics import Mean
from maxengine._numerics.norm import squared_norm, widen
from maxengine._runtime.batch import Batch
from maxengine._runtime.graph import Values
from maxengine._runtime.state import State


def row_by_row(
    structure: Structure, state: State, batch: Batch
) -> tuple[State, tuple[Array, Array, Array]]:
    """Returns the loss, its weight and the gradient norm of each row as a batch of its own.

    The model is in eval mode. In training, BatchNorm would spread one row's fault over all rows.
    """

    def loss_of(values: Values, batch: Batch) -> Mean:
        engine = in_eval_mode(structure.build(values))
        return checked(engine.loss(engine.model, batch.unpack()), batch.rows)[0]

    def body(_: Structure, values: Values, carry: None, row: Batch) -> tuple[Values, None, object]:
        # A copy for each batch shard, since a model may insist on splitting its rows.
        copies = structure.placement.row_shards
        pairs = zip(row.leaves, batch.shapes, strict=True)
        row = row.replace([jnp.broadcast_to(x, (copies, *s[1:])) if s else x for x, s in pairs])

        def row_loss(weights: Values) -> Mean:
            return on_model_axes(structure, loss_of)(values | weights, row)

        def mean(weights: Values) -> tuple[Array, Array]:
            headroom = 16 * batch.rows
            return with_scaled_backward(structure, state, row_loss, weights, headroom=headroom)

        (loss, weight), grads = jax.value_and_grad(mean, has_aux=True)(widen(state.weights))
        return {}, None, (loss, weight, jnp.sqrt(squared_norm(grads)))

    rows = Batch(batch.leaves, batch.treedef, stacked=True)
    return state, scan_batches(structure, body, state.flat(), None, rows)[2]
