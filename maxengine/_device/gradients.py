"""The gradient of `sum(total) / sum(weight)`, over any number of microbatches."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from maxengine._device.batch import Batch
from maxengine._device.graph import Role, Values
from maxengine._device.loss import Aux, training_loss
from maxengine._device.microbatches import fold
from maxengine._device.plan import Plan
from maxengine._numerics.metrics import Mean, add_means, nonzero
from maxengine._numerics.norm import wide_dtype, widen


class Gradients(NamedTuple):
    """A loss, the gradients of its mean, and the next values of the fp8 variables."""

    loss: Mean
    grads: Values
    fp8: Values


def zero_gradients(plan: Plan, values: Values) -> Gradients:
    def zeros(role: Role, dtype: Callable[[Any], Any]) -> Values:
        like = {name: values[name] for name in plan.named(role)}
        return jax.tree.map(lambda x: jnp.zeros(x.shape, dtype(x.dtype)), like)

    zero = jnp.zeros((), jnp.result_type(float))
    grads, fp8 = zeros(Role.TRAINABLE, plan.sum_dtype), zeros(Role.FP8, wide_dtype)
    return Gradients(Mean(zero, zero), grads, fp8)


def add_gradients(total: Gradients, term: Gradients) -> Gradients:
    """Weighs `term` into `total`, whose dtypes it keeps."""
    loss = add_means(total.loss, term.loss)
    before, after = nonzero(total.loss.weight), nonzero(loss.weight)
    gained, lost = nonzero(term.loss.weight) / after, (after - before) / after

    def merge(mean: Array, x: Array) -> Array:
        # A running mean keeps the size of one gradient, where a sum could overflow float16.
        return (widen(mean) + (widen(x) * gained - widen(mean) * lost)).astype(mean.dtype)

    grads = jax.tree.map(merge, total.grads, term.grads)
    return Gradients(loss, grads, jax.tree.map(jnp.maximum, total.fp8, term.fp8))


def accumulate(
    plan: Plan, values: Values, batch: Batch, count: int, start: Gradients | None = None
) -> tuple[Gradients, tuple[Mean, Aux], Values]:
    """Returns the gradients added to `start`, the batch's own loss and aux, and its changes."""

    def differentiate(values: Values, batch: Batch) -> tuple[Gradients, Any, Values]:
        def mean_loss(weights: Values, fp8: Values) -> tuple[Array, tuple[Mean, Aux, Values]]:
            loss, aux, changes = training_loss(plan, values | weights | fp8, batch)
            # The mean and not the total, so that a half-precision backward pass has its
            # usual scale.
            return loss.total / nonzero(loss.weight), (loss, aux, changes)

        inputs = [{n: values[n] for n in plan.named(role)} for role in (Role.TRAINABLE, Role.FP8)]
        (grads, fp8), (loss, aux, changes) = jax.grad(mean_loss, (0, 1), has_aux=True)(*inputs)
        return Gradients(loss, grads, fp8), (loss, aux), changes

    def add(total: Gradients | None, term: Gradients) -> Gradients:
        if total is None:
            grads = jax.tree.map(lambda x: x.astype(plan.gradient_dtype(x.dtype)), term.grads)
            return term._replace(grads=plan.pin(grads))
        total = add_gradients(total, term)
        return total._replace(grads=plan.pin(total.grads))

    if start is None and count > 1:
        start = zero_gradients(plan, values)
    return fold(plan, differentiate, values, batch, count, start, add)
