"""Applies the factor of `loss_scaling`. Its guard finds that factor."""

import jax
import jax.numpy as jnp
from jax import Array

from maxengine._device.state import State
from maxengine._device.structure import Structure
from maxengine._numerics.norm import PyTree


def loss_scale(state: State) -> Array:
    return state.guards["skip_state.loss_scale"]


def scaled_backward(
    structure: Structure, state: State, tree: PyTree, *, headroom: int, undo: bool = False
) -> PyTree:
    """Returns `tree`, and scales the gradient that flows back through it.

    This is for gradients that others take, such as SAM or `diagnose`, which would otherwise vanish
    in float16. Pass the loss through it, and with `undo` the weights, in at least float32.

    Args:
      headroom: Divides the factor, which is at the edge of overflow for the step's own gradients.
    """
    if not structure.fixed.loss_scaling:
        return tree
    factor = jnp.maximum(loss_scale(state) / headroom, 1)
    return _identity(tree, 1 / factor if undo else factor)


@jax.custom_vjp
def _identity(tree: PyTree, factor: Array) -> PyTree:
    return tree


def _backward(factor: Array, cotangents: PyTree) -> tuple[PyTree, None]:
    return jax.tree.map(lambda x: x * factor, cotangents), None


_identity.defvjp(lambda tree, factor: (tree, factor), _backward)
