"""The form in which an array of each dtype is stored."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from maxengine._checkpoint.manifest import FORMAT_VERSION
from maxengine._runtime.graph import is_key


def _stored_dtype(dtype: DTypeLike) -> DTypeLike:
    """TensorStore lacks most dtypes of a byte or less. These hold all of their values exactly."""
    if jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize == 1:
        return jnp.bfloat16
    narrow = jnp.issubdtype(dtype, jnp.integer) and jax.dtypes.itemsize_bits(dtype) < 8
    return jnp.int8 if narrow else dtype


def storable(x: Array, version: int = FORMAT_VERSION) -> Array:
    if is_key(x):
        return jax.random.key_data(x)
    dtype = x.dtype if version == 1 else _stored_dtype(x.dtype)
    return x if dtype == x.dtype else x.astype(dtype)


def from_stored(stored: Array, dtype: np.dtype) -> Array:
    """Undoes `storable`."""
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(stored, dtype=dtype)  # type: ignore[arg-type]
    return stored if stored.dtype == dtype else stored.astype(dtype)
