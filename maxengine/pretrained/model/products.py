"""The large products of a training step on a GPU, for all the layers that read one input.

A weight and its adapter go into one product, `[x, x Aᵀ] [W, B]ᵀ`. That rounds once, as adding two
float32 results would, and writes neither of those to memory.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from maxengine.pretrained.model import device, trials
from maxengine.pretrained.model.quantized import FP8, QuantizedWeight


def times_transpose(x: Array, weight: Array) -> Array:
    return jnp.einsum("ri,oi->ro", x, weight)


def whole(weight: Any) -> Array:
    """Returns a weight's values. On a mesh it is gathered first, while it is still packed."""
    weight = jax.tree.map(device.gathered, weight)
    return weight.unpacked() if isinstance(weight, QuantizedWeight) else weight[...]


# The backward pass joins the matrices again, or it would keep a copy of every layer's.
@functools.partial(jax.checkpoint, prevent_cse=False)
def joined(x: Array, weights: Sequence[Any], low: Array, up: Array) -> Array:
    """Returns `x @ W.T + low @ up.T`, where `W` is all of the weights, one below the other."""
    return _joined(x, low, jnp.concatenate([whole(weight) for weight in weights]), up)


@jax.custom_jvp
def _joined(x: Array, low: Array, weight: Array, up: Array) -> Array:
    return times_transpose(jnp.concatenate([x, low], 1), jnp.concatenate([weight, up], 1))


def _change_of_joined(inputs: Any, changes: Any) -> tuple[Array, Array]:
    """JAX's own rule would compute the gradient of a frozen weight, to get that of `up`."""
    x, low, weight, up = inputs
    pairs = zip(inputs[:2], changes[:2], strict=True)
    left = [jnp.zeros_like(a) if isinstance(b, SymbolicZero) else b for a, b in pairs]
    change = times_transpose(jnp.concatenate(left, 1), jnp.concatenate([weight, up], 1))
    for rows, of_matrix in zip((x, low), changes[2:], strict=True):
        if not isinstance(of_matrix, SymbolicZero):
            change += times_transpose(rows, of_matrix)
    return _joined(*inputs), change


_joined.defjvp(_change_of_joined, symbolic_zeros=True)


def in_fp8(x: Array, weights: Sequence[QuantizedWeight]) -> Array:
    """Returns `x @ W.T` in float32, from `x` rounded to fp8. So is the gradient that comes back."""
    codes, scales = map(jnp.concatenate, zip(*(each.as_fp8() for each in weights), strict=True))
    return _in_fp8(FP8_PRODUCT.passes_or_warns(x.dtype), x.dtype, x, codes, scales[:, 0])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _in_fp8(is_native: bool, dtype: Any, x: Array, codes: Array, scales: Array) -> Array:
    return _scaled_product(is_native, dtype, x, codes) * scales


def _backward_in_fp8(is_native: bool, dtype: Any, saved: Any, by_result: Array) -> Any:
    codes, scales = saved
    return _scaled_product(is_native, dtype, by_result * scales, codes.T).astype(dtype), None, None


_in_fp8.defvjp(lambda *inputs: (_in_fp8(*inputs), inputs[3:]), _backward_in_fp8)


def _scaled_product(is_native: bool, dtype: Any, x: Array, codes: Array) -> Array:
    """Each row of `x` has a scale of its own, so that no token's result depends on another."""
    largest = jnp.float32(jnp.abs(x).max(axis=1, keepdims=True))
    scales = jnp.maximum(largest, 1e-30) / float(jnp.finfo(FP8).max)
    rows, result = (x / scales).astype(FP8), jnp.float32 if dtype == jnp.float32 else jnp.bfloat16
    if not is_native:  # Without the barrier, XLA may leave out a rounding that is undone at once.
        rows, codes = jax.lax.optimization_barrier(rows).astype(result), codes.astype(result)
    # At the default precision, fp8 cores add up a long row with too few bits.
    options: Any = {"preferred_element_type": result, "precision": "highest" if is_native else None}
    return jnp.einsum("ri,oi->ro", rows, codes, **options) * scales


def _error_of_joined(dtype: Any) -> float:
    def apart(x: Array, weights: list[Array], low: Array, up: Array) -> Array:
        return times_transpose(x, weights[0]) + times_transpose(low, up)

    x, weight, low, up = trials.normal(dtype, (256, 128), (192, 128), (256, 16), (192, 16))
    return trials.largest_error(joined, apart, x, [weight], low, up)


def _error_of_fp8(dtype: Any) -> float:
    """Sums over as many terms as a large model does."""
    if float(getattr(device.local_device(), "compute_capability", 9)) < 8.9:
        raise NotImplementedError("The card has no fp8 cores.")
    x, weight, scales = trials.normal(dtype, (128, 16_384), (256, 16_384), (256,))
    rest = {"codes": (64 * weight).astype(FP8), "scales": jnp.float32(scales) / 64}
    native, emulated = (functools.partial(_in_fp8, each, dtype, **rest) for each in (True, False))
    return trials.largest_error(native, emulated, x)


JOINED = trials.Trial("One product for a weight and its adapter", _error_of_joined)
FP8_PRODUCT = trials.Trial("The product in fp8", _error_of_fp8)
