"""Checksums of arrays, computed where the arrays are."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxengine._checkpoint.forms import storable
from maxengine._checkpoint.manifest import FORMAT_VERSION
from maxengine._numerics.rounding import GOLDEN_STEP, row_major_index, scramble

_NAN, _INF = 1, 2


class Fingerprint(NamedTuple):
    checksum: int
    has_nan: bool
    has_inf: bool


def fingerprints(arrays: list[Array], version: int = FORMAT_VERSION) -> list[Fingerprint]:
    """Returns a checksum of each array's stored form, however the array is sharded."""
    with jax.set_mesh(None):
        launched = [_fingerprint(x, version) for x in arrays]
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


@functools.partial(jax.jit, static_argnums=1)
def _fingerprint(x: Array, version: int = FORMAT_VERSION) -> Array:
    x = jax.device_put(x, jax.memory.Space.Device)  # It may be offloaded.
    x = storable(x, version)
    # These formulas are part of the format. They are elementwise and then a sum, so nothing is
    # gathered, and each step can be undone, so a change to any one word changes the result.
    offsets, terms = row_major_index(x.shape) * GOLDEN_STEP, jnp.uint32(0)
    for words in _words(x):
        if version == 1:  # A flipped top bit always adds the same amount, so two can cancel.
            mixed = (words + offsets) * np.uint32(0x85EBCA6B)
            terms = terms * 31 + (mixed ^ (mixed >> 15))
        else:
            terms = terms * 31 + scramble(words + offsets)
    flags = (jnp.isnan(x) * _NAN | jnp.isinf(x) * _INF).astype(jnp.uint32)
    # One reduction, so that the array is read once while training waits.
    zero, axes = np.uint32(0), range(x.ndim)
    results = jax.lax.reduce(
        (terms, flags), (zero, zero), lambda a, b: (a[0] + b[0], a[1] | b[1]), tuple(axes)
    )
    return jnp.stack(results)
