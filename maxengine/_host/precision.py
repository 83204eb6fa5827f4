"""Warns of half precision that will not learn."""

import jax
import jax.extend.core
import jax.numpy as jnp

from maxengine._numerics.norm import wide_dtype
from maxengine._runtime.graph import Values
from maxengine._runtime.log import warn

UNSCALED_FLOAT16 = (
    "The loss computes in float16, in which small gradients become 0 without an error. "
    "Pass loss_scaling=True, or compute in bfloat16."
)
_ARITHMETIC = {"dot_general", "conv_general_dilated", "mul", "integer_pow", "square"}


def warn_of_half_precision_weights(weights: Values) -> None:
    for name, value in weights.items():
        for dtype in map(jnp.result_type, jax.tree.leaves(value)):
            if wide_dtype(dtype) != dtype:
                warn(
                    f"{name} is stored in {dtype}, which rounds small updates away. Pass "
                    f"stochastic_rounding=True, or build layers with dtype=jnp.{dtype}, "
                    "param_dtype=jnp.float32. Computing in float16 also needs loss_scaling=True."
                )
                return


def computes_in_float16(jaxpr: jax.extend.core.Jaxpr) -> bool:
    """Returns whether a program does arithmetic in float16, rather than only storing it."""
    return any(
        equation.primitive.name in _ARITHMETIC and equation.outvars[0].aval.dtype == jnp.float16  # type: ignore[attr-defined]
        for equation in jaxpr.eqns
    ) or any(map(computes_in_float16, jax.extend.core.subjaxprs(jaxpr)))
