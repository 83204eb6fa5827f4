"""Calls our own GPU kernels, which Pallas compiles through Triton for Ampere and later cards."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from maxengine.pretrained.model import device

SMALLEST_SIDE = 16  # Of a product in a kernel. Every side is a power of two.


def launch(kernel: Callable[..., None], *, name: str, flops: int, warps: int, **call: Any) -> Any:
    """Returns `pl.pallas_call(kernel, **call)`. With no GPU it is interpreted, which tests use.

    Args:
      flops: What the kernel adds to the step's count of the model's FLOPs.
    """
    return pl.pallas_call(
        kernel,
        name=name,
        cost_estimate=pl.CostEstimate(flops=flops, transcendentals=0, bytes_accessed=0),
        compiler_params=triton.CompilerParams(num_warps=warps, num_stages=3 if warps > 4 else 2),
        interpret=device.is_cpu(),
        **call,
    )


def product(a: Array, b: Array, summed: tuple[int, int] = (1, 0)) -> Array:
    """Multiplies two tiles along these axes of theirs, into float32."""
    axes = ((summed[0],), (summed[1],)), ((), ())
    return jax.lax.dot_general(a, b, axes, preferred_element_type=jnp.float32)


def on_each_device(fn: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
    """Returns `fn` for each device's own part of its arguments. XLA cannot split a kernel."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.size <= 1 or not mesh.auto_axes:
        return fn
    specs = {"in_specs": in_specs, "out_specs": out_specs}
    return jax.shard_map(fn, axis_names=set(mesh.auto_axes), check_vma=False, **specs)
