"""Checksums of arrays, computed where the arrays are."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_NAN, _INF = 1, 2


class Fingerprint(NamedTuple):
    checksum: int
    has_nan: bool
    has_inf: bool


def fingerprints(arrays: list[Array]) -> list[Fingerprint]:
    """Returns a checksum of each array that does not depend on how it is sharded."""
    with jax.set_mesh(None):
        launched = [_fingerprint(x) for x in arrays]
    pairs = (x.tolist() for x in jax.device_get(launched))
    return [Fingerprint(total, bool(flags & _NAN), bool(flags & _INF)) for total, flags in pairs]


def _words(x: Array) -> list[Array]:
    """Returns the bits of `x` as arrays of uint32, each of its shape."""
    if jnp.iscomplexobj(x):
        return _words(x.real) + _words(x.imag)
    if x.dtype == jnp.bool_:
        return [x.astype(jnp.uint32)]
    bits = jax.dtypes.itemsize_bits(x.dtype)
    unsigned = jax.lax.bitcast_convert_type(x, jnp.dtype(f"uint{bits}"))
    return [
        part.astype(jnp.uint32)
        for part in ([unsigned, unsigned >> 32] if bits > 32 else [unsigned])
    ]


@jax.jit
def _fingerprint(x: Array) -> Array:
    # This formula is part of the checkpoint format. It is elementwise and then a sum, so nothing
    # is gathered, and each step can be undone, so a change to any one word changes the result.
    index, stride = jnp.uint32(0), 1
    for axis in reversed(range(x.ndim)):
        index += jax.lax.broadcasted_iota(jnp.uint32, x.shape, axis) * np.uint32(stride % 2**32)
        stride *= x.shape[axis]
    terms = jnp.uint32(0)
    for words in _words(x):
        mixed = (words + index * np.uint32(0x9E3779B1)) * np.uint32(0x85EBCA6B)
        terms = terms * 31 + (mixed ^ (mixed >> 15))
    flags = (jnp.isnan(x) * _NAN | jnp.isinf(x) * _INF).astype(jnp.uint32)
    # One reduction, so that the array is read once while training waits.
    zero, axes = np.uint32(0), range(x.ndim)
    results = jax.lax.reduce(
        (terms, flags), (zero, zero), lambda a, b: (a[0] + b[0], a[1] | b[1]), tuple(axes)
    )
    return jnp.stack(results)
