"""Applies the factor of `loss_scaling`. Its guard finds that factor."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from maxengine._device.structure import Structure
from maxengine._numerics.metrics import Mean
from maxengine._numerics.norm import PyTree, widen
from maxengine._runtime.graph import Values
from maxengine._runtime.state import State


def loss_scale(state: State) -> Array:
    return state.guards["skip_state.loss_scale"]


def with_scaled_backward(
    structure: Structure,
    state: State,
    loss_of: Callable[[Values], Mean],
    weights: Values,
    *,
    headroom: int,
) -> tuple[Array, Array]:
    """Returns the value and the weight of `loss_of(weights)`, whose backward pass is scaled.

    This is for gradients that others take, such as SAM or `diagnose`, which would otherwise vanish
    in float16. They come out unscaled.

    Args:
      loss_of: It gets the weights in the dtypes of the state's own.
      headroom: Divides the factor, which is at the edge of overflow for the step's own gradients.
    """

    def in_own_dtypes(weights: Values) -> Values:
        return jax.tree.map(lambda x, like: x.astype(like.dtype), weights, state.weights)

    if not structure.scales_loss:
        loss = loss_of(in_own_dtypes(weights))
        return loss.value, loss.weight
    factor = jnp.maximum(loss_scale(state) / headroom, 1)
    loss = loss_of(in_own_dtypes(_identity(widen(weights), 1 / factor)))
    return _identity(loss.value, factor), loss.weight


@jax.custom_vjp
def _identity(tree: PyTree, factor: Array) -> PyTree:
    """Multiplies the gradient that flows back through `tree` by `factor`."""
    return tree


def _backward(factor: Array, cotangents: PyTree) -> tuple[PyTree, None]:
    return jax.tree.map(lambda x: x * factor, cotangents), None


_identity.defvjp(lambda tree, factor: (tree, factor), _backward)
