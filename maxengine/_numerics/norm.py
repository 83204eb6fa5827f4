"""The global gradient norm and the clip scale."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

PyTree: TypeAlias = Any  # Any tree of containers, with arrays as its leaves.

# Up to this many elements, launching a kernel costs more than copying its input.
_SMALL = 2048


def wide_dtype(dtype: DTypeLike) -> DTypeLike:
    """Returns float32 for a narrower float type, and any other type as it is."""
    narrow = jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize < 4
    return jnp.float32 if narrow else dtype


def widen(tree: PyTree) -> PyTree:
    """Casts the floats of `tree` to at least float32."""

    def cast(x: Array) -> Array:
        dtype = wide_dtype(x.dtype)
        return x if dtype == x.dtype else x.astype(dtype)

    return jax.tree.map(cast, tree)


def conjugated(grads: PyTree) -> PyTree:
    """Conjugates complex gradients. A step against JAX's own would not lower the loss."""
    return jax.tree.map(lambda x: x.conj() if jnp.iscomplexobj(x) else x, grads)


def _sum_of_squares(x: Array, axis: int | None = None) -> Array:
    x = jnp.abs(x) if jnp.iscomplexobj(x) else x
    x = widen(x) if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(jnp.float32)
    # Not jnp.vdot, which would gather a sharded array.
    return jnp.sum(x * x, axis)


def squared_norms(trees: Iterable[PyTree]) -> Array:
    """Returns a vector with the squared norm of each tree, in at least float32.

    Small arrays of one size are stacked and summed together, so none may be sharded.
    """
    alike: dict[object, list[tuple[int, PyTree]]] = {}
    for index, tree in enumerate(trees):
        is_small = isinstance(tree, jax.Array) and tree.size <= _SMALL
        alike.setdefault((tree.size, tree.dtype) if is_small else index, []).append((index, tree))
    parts = [
        _sum_of_squares(jnp.stack([x.ravel() for _, x in group]), axis=1)
        if len(group) > 1
        else squared_norm(group[0][1])[None]
        for group in alike.values()
    ]
    return jnp.concatenate(parts)[np.argsort([i for group in alike.values() for i, _ in group])]


def squared_norm(tree: PyTree) -> Array:
    squares = [_sum_of_squares(jnp.asarray(x)) for x in jax.tree.leaves(tree)]
    return sum(squares[1:], squares[0]) if squares else jnp.float32(0)


def global_norm(tree: PyTree) -> Array:
    """Returns the L2 norm of all leaves of `tree`, computed in at least float32.

    >>> float(global_norm([jnp.ones(1, jnp.bfloat16)] * 1024))
    32.0
    """
    square = squared_norm(tree)
    # The root has no slope at 0, and would put NaN in a gradient taken through clipping.
    return jnp.where(square == 0, 0, jnp.sqrt(jnp.where(square == 0, 1, square)))


def clip_scale(norm: Array, max_norm: ArrayLike | None) -> Array:
    """Returns 1 under `max_norm`, and `max_norm / norm` at or over it."""
    if max_norm is None:
        return jnp.ones_like(norm)
    # Guard the divisor, not only the result: a discarded 0/0 still trips jax.debug_nans.
    under = (norm < max_norm) | (norm == 0)
    return jnp.where(under, 1.0, max_norm / jnp.where(under, 1.0, norm))


def rescale(tree: PyTree, scale: Array) -> PyTree:
    """Returns `tree * scale`, in at least float32."""
    return jax.tree.map(lambda x: x * scale.astype(x.real.dtype), widen(tree))
