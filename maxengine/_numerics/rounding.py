"""Stochastic rounding, with noise that is the same on every device and after every restart."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

GOLDEN_STEP = np.uint32(0x9E3779B1)  # 2**32 over the golden ratio, made odd.


def row_major_index(shape: tuple[int, ...]) -> Array:
    """Returns each element's index modulo 2**32. Unlike a reshaped range, it shards freely."""
    index, stride = jnp.zeros(shape, jnp.uint32), 1
    for axis in reversed(range(len(shape))):
        index += jax.lax.broadcasted_iota(jnp.uint32, shape, axis) * np.uint32(stride % 2**32)
        stride *= shape[axis]
    return index


def scramble(bits: Array) -> Array:
    """A one-to-one map of uint32 in which each input bit affects every output bit."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def hashed_bits(shape: tuple[int, ...], seed: ArrayLike) -> Array:
    """Returns random-looking uint32 that depend on nothing but the position and `seed`."""
    offset = scramble(jnp.asarray(seed, jnp.uint32) + GOLDEN_STEP)
    return scramble(row_major_index(shape) * GOLDEN_STEP + offset)


def round_stochastically(x: Array, dtype: DTypeLike, noise: Array) -> Array:
    """Casts to a float narrower than float32, up or down with odds that keep the expectation.

    `noise` holds a uniform uint32 for each element. To any other dtype this is a plain cast.
    """
    if not jnp.issubdtype(dtype, jnp.floating) or jnp.dtype(dtype).itemsize >= 4:
        return x.astype(dtype)
    x, limits = x.astype(jnp.float32), jnp.finfo(dtype)
    dropped, offset = 23 - limits.nmant, jnp.float32(0)
    if limits.minexp > jnp.finfo(jnp.float32).minexp:
        # Below its smallest normal number, float16 has the spacing of the numbers just above it.
        smallest = float(limits.smallest_normal)
        offset = jnp.where(jnp.abs(x) < smallest, jnp.copysign(smallest, x), 0)
    bits = jax.lax.bitcast_convert_type(x + offset, jnp.uint32) + (noise >> (32 - dropped))
    rounded = jax.lax.bitcast_convert_type(bits >> dropped << dropped, jnp.float32) - offset
    # A carry out of a NaN's bits would turn it into a zero.
    return jnp.where(jnp.isfinite(x), rounded, x).astype(dtype)
