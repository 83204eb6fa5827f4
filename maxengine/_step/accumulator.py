"""The gradient of `sum(total) / sum(weight)`, over any number of microbatches."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax.linen.fp8_ops import fp32_max_grad
from jax import Array
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from maxengine._numerics.metrics import Mean, combine, nonzero
from maxengine._numerics.norm import PyTree, conjugated, rescale, wide_dtype, widen
from maxengine._numerics.rounding import GOLDEN_STEP, hashed_bits, round_stochastically
from maxengine._sharding.mesh import restrict
from maxengine._state.batch import Batch
from maxengine._state.graph import Values
from maxengine._state.state import State
from maxengine._step.loss import Aux, check_rows_of_aux, loss_scale, training_loss
from maxengine._step.microbatches import scan_microbatches
from maxengine._step.per_shard import scan_on_each_shard
from maxengine._step.structure import Structure


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Accumulator:
    """What the microbatches since the last update add up to.

    Under `reduce_once`, the first four fields have a leading axis of batch shards.

    Attributes:
      loss: The loss of all of them.
      grads: The gradient of that loss, for each weight.
      fp8: The next scales of the fp8 layers.
      count: How many were added.
      writes: What the loss wrote to the state. It takes effect only if the update does.
      aux: The aux of the latest batch.
    """

    loss: Mean
    grads: Values
    fp8: Values
    count: Array
    writes: Values = dataclasses.field(default_factory=dict)
    aux: Aux = dataclasses.field(default_factory=dict)

    @classmethod
    def zeros(cls, structure: Structure, state: State) -> "Accumulator":
        shards = (structure.placement.row_shards,) if _is_per_shard(structure) else ()
        zero = jnp.zeros(shards, jnp.result_type(float))
        dtype = functools.partial(_sum_dtype, structure)
        grads = jax.tree.map(lambda x: jnp.zeros(shards + x.shape, dtype(x)), state.weights)
        fp8 = jax.tree.map(lambda x: jnp.zeros(shards + x.shape, wide_dtype(x.dtype)), state.fp8)
        return cls(Mean(zero, zero), grads, fp8, jnp.zeros(shards, jnp.uint32))

    def add(self, structure: Structure, loss: Mean, grads: Values, fp8: Values) -> "Accumulator":
        """Adds one microbatch, in proportion to its weight."""
        total = combine(self.loss, loss)
        before, after = nonzero(self.loss.weight), nonzero(total.weight)
        gained, lost = nonzero(loss.weight) / after, (after - before) / after

        def merge(mean: Array, x: Array) -> Array:
            # A running mean keeps the size of one gradient, where a sum could overflow float16.
            merged = widen(mean) + (widen(x.astype(mean.dtype)) * gained - widen(mean) * lost)
            # Rounded to the nearest, a half-precision mean stops moving once each microbatch's
            # share is small. Thresholds a golden ratio apart make the errors cancel.
            noise = hashed_bits(x.shape, 0) + self.count * GOLDEN_STEP
            return round_stochastically(merged, mean.dtype, noise)

        merged = structure.pin_gradients(jax.tree.map(merge, self.grads, grads))
        return Accumulator(total, merged, jax.tree.map(jnp.maximum, self.fp8, fp8), self.count + 1)

    def finish(self, structure: Structure, state: State) -> tuple[Mean, Values, Values]:
        """Returns the loss, its true gradients, and all else that an update would write."""
        loss, grads, fp8 = self.loss, self.grads, self.fp8
        if self.count.ndim:  # The one place where gradients then cross devices.
            loss = Mean(loss.total.sum(), loss.weight.sum())
            # A shard whose weight is 0 has kept the gradient of its total.
            shares = nonzero(self.loss.weight) / nonzero(loss.weight)

            def reduce(x: Array) -> Array:
                weighed = x * jnp.expand_dims(shares, range(1, x.ndim)).astype(x.dtype)
                return weighed.sum(axis=0)

            grads = structure.pin_gradients(jax.tree.map(reduce, grads))
            fp8 = jax.tree.map(lambda x: x.max(axis=0), fp8)
        if structure.scales_loss:
            grads = rescale(grads, 1 / loss_scale(state))
        # An fp8 layer that the loss did not use has a zero gradient, which is not a new scale.
        scales = {name: jnp.where(x.any(), x, state.fp8[name]) for name, x in fp8.items()}
        return loss, grads, self.writes | scales

    def specs(self, structure: Structure) -> "Accumulator":
        """Returns the layout of each field on a mesh."""
        placement, grads, others = structure.placement, structure.gradient_specs, PartitionSpec()
        if self.count.ndim:
            axes, others = placement.axes.rows, PartitionSpec(placement.axes.rows)
            rest = set(placement.mesh.axis_names) - set(axes)
            grads = jax.tree.map(lambda spec: PartitionSpec(axes, *restrict(spec, rest)), grads)
        return jax.tree.map(lambda _: others, self).with_(
            grads={name: grads.get(name) for name in self.grads},
            writes=structure.specs_of(self.writes),
            aux=placement.specs_of_outputs(self.aux),
        )

    def with_(self, **fields: Values) -> "Accumulator":
        return dataclasses.replace(self, **fields)  # type: ignore[arg-type]


def _is_per_shard(structure: Structure) -> bool:
    return structure.options.reduce_once and structure.placement.row_shards > 1


def training_scan(structure: Structure) -> Callable[..., tuple[Values, PyTree, PyTree]]:
    """Returns the loop that splits a batch as training does."""
    return scan_on_each_shard if _is_per_shard(structure) else scan_microbatches


def _sum_dtype(structure: Structure, weight: Array) -> DTypeLike:
    if structure.options.grad_dtype is not None and jnp.issubdtype(weight.dtype, jnp.floating):
        return structure.options.grad_dtype
    return wide_dtype(weight.dtype)


def gradient_dtype(structure: Structure, weight: Array) -> DTypeLike:
    """Returns the dtype of `train_step`'s gradients. With nothing to sum, none is widened."""
    as_computed = structure.options.num_microbatches == 1 and structure.options.grad_dtype is None
    return weight.dtype if as_computed else _sum_dtype(structure, weight)


def accumulate(
    structure: Structure, state: State, batch: Batch, total: Accumulator | None = None
) -> tuple[Accumulator, Mean, State]:
    """Adds a batch to `total`. Also returns its own loss, and the state with RNGs advanced."""
    values = state.flat() | ({} if total is None else total.writes)
    if total is not None:
        total = total.with_(writes={}, aux={})
    elif structure.options.num_microbatches > 1 or _is_per_shard(structure):
        total = Accumulator.zeros(structure, state)
    scan = training_scan(structure)
    written, added, (loss, aux) = scan(structure, _add_microbatch, values, total, batch)
    if total is not None:  # The aux of several microbatches, shards or calls is joined.
        check_rows_of_aux(structure, values, batch, aux)
    rngs = {name: written.pop(name) for name in state.rngs if name in written}
    return added.with_(writes=written, aux=aux), loss, state.replace(rngs)


def _add_microbatch(
    structure: Structure, values: Values, total: Accumulator | None, batch: Batch
) -> tuple[Values, Accumulator, tuple[Mean, Aux]]:
    state = structure.names.replace(values)

    def mean_loss(weights: Values, fp8: Values) -> tuple[Array, tuple[Mean, Aux, Values]]:
        # A new scale comes as a gradient. In this dtype, two calls of a layer give the larger.
        fp8 = {name: jax.lax.convert_element_type(x, fp32_max_grad) for name, x in fp8.items()}
        loss, aux, written = training_loss(structure, values | weights | fp8, batch)
        # The mean and not the total, so that a half-precision backward pass has its usual scale.
        mean = loss.total / nonzero(loss.weight)
        scaled = mean * loss_scale(state) if structure.scales_loss else mean
        return scaled, (loss, aux, written)

    with jax.named_scope("forward_backward"):
        differentiate = jax.grad(mean_loss, (0, 1), has_aux=True)
        (grads, fp8), (loss, aux, written) = differentiate(state.weights, state.fp8)
    with jax.named_scope("accumulate"):
        grads = conjugated(grads)
        if total is not None:
            return written, total.add(structure, loss, grads, fp8), (loss, aux)
        grads = jax.tree.map(lambda x: x.astype(gradient_dtype(structure, x)), grads)
        first = Accumulator(loss, structure.pin_gradients(grads), fp8, jnp.uint32(1))
        return written, first, (loss, aux)
