"""Counts a step's floating-point operations, and knows what some devices can do at most."""

import math
import re

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

from maxengine._numerics.norm import PyTree

# Dense TFLOP/s in bfloat16 (float16 where there is none), from the makers' data sheets. The first
# pattern that is found in a device's kind counts.
_PEAKS = {
    r"TPU v4$": 275,
    r"TPU v5 ?(lite|e)": 197,
    r"TPU v5p?$": 459,
    r"TPU v6 ?(lite|e)": 918,
    r"\bB200": 2250,
    r"H100 PCIe": 756,
    r"H[12]00 NVL": 835,
    r"H[12]00": 989,
    r"A100\b": 312,
    r"L40S": 362,
    r"L4$": 121,
    r"V100-SXM": 125,
    r"T4$": 65,
}
# The transpose of what is computed again is the backward pass itself.
_NOT_THE_MODELS = re.compile(r"(?<!transpose\()rematted_computation|^(update|guards)(/|$)")


def peak_flops(device_kind: str) -> float | None:
    if "MIG" in device_kind:  # Only a part of the card.
        return None
    return next((1e12 * x for name, x in _PEAKS.items() if re.search(name, device_kind)), None)


def count_flops(jaxpr: Jaxpr) -> float:
    """Counts the matrix products and convolutions of a model's passes, on all devices together.

    What remat computes again does not count, nor does the optimizer. XLA's own analysis would
    count those, and a scan's body only once.
    """
    return _count(dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0])


def _count(jaxpr: Jaxpr) -> float:
    total = 0.0
    for equation in jaxpr.eqns:
        scope = str(equation.source_info.name_stack)
        if not _NOT_THE_MODELS.search(scope):
            if equation.primitive.name == "pallas_call":  # Its body is that of one tile.
                total += getattr(equation.params["cost_estimate"], "flops", 0)
                continue
            # JAX removes no dead code from the body of a while loop.
            count_inside = count_flops if equation.primitive.name == "while" else _count
            # Of a conditional's branches, the costliest counts.
            inside = max(map(count_inside, jaxprs_in_params(equation.params)), default=0)
            total += _own_flops(equation) + inside * _repeats(equation, scope)
    return total


def _repeats(equation: JaxprEqn, scope: str) -> int:
    name, params = equation.primitive.name, equation.params
    if name == "scan":
        return params["length"]
    if name == "shard_map":
        return math.prod(params["mesh"].shape[axis] for axis in params["newly_manual_axes"])
    # A loop whose length depends on the data counts once, unless its scope states a bound.
    bound = re.search(r"up_to_(\d+)_times\W*$", scope) if name == "while" else None
    return int(bound[1]) if bound else 1


def _own_flops(equation: JaxprEqn) -> float:
    name, params = equation.primitive.name, equation.params
    if name not in ("dot_general", "conv_general_dilated") and "dot_product_attention" not in name:
        return 0
    variables: list[PyTree] = [*equation.invars[:2], equation.outvars[0]]
    first, second, result = (x.aval.shape for x in variables)
    if name == "dot_general":
        summed = math.prod(first[axis] for axis in params["dimension_numbers"][0][0])
        return 2 * math.prod(result) * summed
    if name == "conv_general_dilated":
        summed = math.prod(second) / second[params["dimension_numbers"].rhs_spec[0]]
        # The gradient of a strided convolution spreads its input out with zeros, which are free.
        spread = math.prod(params["lhs_dilation"])
        return 2 * math.prod(result) * summed / spread
    # cuDNN's attention, on [rows, length, heads, features]: two products, and four to go back.
    return (8 if "bwd" in name else 4) * math.prod(first) * second[1]


def peak_of(mesh: jax.sharding.Mesh | None) -> float | None:
    """Returns the peak of all the devices that an engine runs on."""
    devices = jax.local_devices()[:1] if mesh is None else list(mesh.devices.flat)
    peak = peak_flops(devices[0].device_kind)
    return None if peak is None else peak * len(devices)
