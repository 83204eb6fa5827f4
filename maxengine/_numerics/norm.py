"""The global gradient norm and the clip scale."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike


def wide_dtype(dtype: DTypeLike) -> DTypeLike:
    """Returns float32 for a narrower float type, and any other type as it is."""
    narrow = jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize < 4
    return jnp.float32 if narrow else dtype


def widen(tree: Any) -> Any:
    """Casts the floats of `tree` to at least float32."""

    def cast(x: Array) -> Array:
        dtype = wide_dtype(x.dtype)
        return x if dtype == x.dtype else x.astype(dtype)

    return jax.tree.map(cast, tree)


def _sum_of_squares(leaf: ArrayLike) -> Array:
    x = jnp.asarray(leaf)
    x = jnp.abs(x) if jnp.iscomplexobj(x) else x
    x = widen(x) if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(jnp.float32)
    # Not jnp.vdot, which would gather a sharded array.
    return jnp.sum(x * x)


def squared_norms(trees: Iterable[Any]) -> Array:
    """Returns a vector with the squared norm of each tree, in at least float32."""
    squares = [[_sum_of_squares(x) for x in jax.tree.leaves(tree)] for tree in trees]
    return jnp.stack([sum(s[1:], s[0]) if s else jnp.float32(0) for s in squares])


def global_norm(tree: Any) -> Array:
    """Returns the L2 norm of all leaves of `tree`, computed in at least float32.

    >>> float(global_norm([jnp.ones(1, jnp.bfloat16)] * 1024))
    32.0
    """
    return jnp.sqrt(squared_norms([tree])[0])


def clip_scale(norm: Array, max_norm: ArrayLike | None) -> Array:
    """Returns 1 under `max_norm`, and `max_norm / norm` at or over it."""
    if max_norm is None:
        return jnp.ones_like(norm)
    # Guard the divisor, not only the result: a discarded 0/0 still trips jax.debug_nans.
    under = (norm < max_norm) | (norm == 0)
    return jnp.where(under, 1.0, max_norm / jnp.where(under, 1.0, norm))


def rescale(tree: Any, scale: Array) -> Any:
    """Returns `tree * scale`, in at least float32."""
    return jax.tree.map(lambda x: x * scale.astype(x.real.dtype), widen(tree))
