"""Weights in 4 or 8 bits. Each block of 64 inputs has a scale, its largest magnitude.

In fp8 a whole row has one scale, so that the scales can be applied outside a product.
"""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, TypeAlias, get_args

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

Kind: TypeAlias = Literal["nf4", "int8", "fp8"]

KINDS = get_args(Kind)
FP8 = jnp.float8_e4m3fn
_LARGEST_FP8 = float(jnp.finfo(FP8).max)
BLOCK = 64
_WEIGHTS_AT_ONCE = 2**18  # These stay in a CPU's cache while they are packed.
# The 16 values of NormalFloat (Dettmers et al., 2023), which are quantiles of a Gaussian.
NF4_VALUES = np.array(
    [
        *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
    ],
    np.float32,
)
_UNTRAINABLE = (
    "It is quantised. Pass lora=LoRA(rank=16) to load and leave wrt out, to train adapters on top "
    "of it, or load the model without quantize=."
)


def packed_shapes(kind: str, shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns the shapes of a weight's codes and scales. Blocks are smaller if 64 does not fit."""
    *outputs, inputs = shape
    if kind == "nf4" and inputs % 2:
        raise ValueError(f"NF4 packs weights in pairs, and a layer has {inputs} inputs. Use int8.")
    if kind == "fp8":
        return shape, (*outputs, 1)
    per_byte = 2 if kind == "nf4" else 1
    return (*outputs, inputs // per_byte), (*outputs, inputs // math.gcd(inputs, BLOCK))


def split_as(kind: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the shape of the smallest pieces into which a mesh may split a weight."""
    return shape if kind == "fp8" else packed_shapes(kind, shape)[1]


def pack(kind: str, weight: np.ndarray, blocks: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the codes and the scales of a matrix with this many blocks in each row.

    It uses NumPy, so that the codes do not depend on how a device rounds a division.
    """

    def pack_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values = rows.astype(np.float32).reshape(len(rows), blocks, -1)
        scales = np.abs(values).max(axis=-1)
        units = (values / np.where(scales == 0, 1, scales)[..., None]).reshape(rows.shape)
        if kind == "int8":
            return (np.rint(127 * units) + 128).astype(np.uint8), scales
        if kind == "fp8":
            return (_LARGEST_FP8 * units).astype(FP8).view(np.uint8), scales
        nearest = np.zeros(rows.shape, np.uint8)
        for boundary in (NF4_VALUES[:-1] + NF4_VALUES[1:]) / 2:
            nearest += units > boundary
        return nearest[:, ::2] << 4 | nearest[:, 1::2], scales

    count = min(-(-weight.size // _WEIGHTS_AT_ONCE), len(weight))
    with ThreadPoolExecutor() as pool:
        codes, scales = zip(*pool.map(pack_rows, np.array_split(weight, count)), strict=True)
    return np.concatenate(codes), np.concatenate(scales)


class QuantizedWeight(nnx.Module):
    """A frozen matrix, or a stack of them, as bytes of codes and float32 scales."""

    def __init__(self, kind: str, dtype: Any, codes: Array, scales: Array) -> None:
        self.kind, self.dtype = kind, dtype
        self.codes = nnx.Param(codes, untrainable=_UNTRAINABLE, built_with=f"quantize={kind!r}")
        self.scales = nnx.Param(scales, untrainable=_UNTRAINABLE)

    @property
    def shape(self) -> tuple[int, ...]:
        *outputs, width = self.codes.shape
        return *outputs, width * (2 if self.kind == "nf4" else 1)

    def as_fp8(self) -> tuple[Array, Array]:
        """Returns two arrays whose product is the weight, if its kind is "fp8"."""
        return jax.lax.bitcast_convert_type(self.codes[...], FP8), self.scales[...] / _LARGEST_FP8

    def unpacked(self) -> Array:
        if self.kind == "fp8":
            units, scales = self.as_fp8()
            return (jnp.float32(units) * scales).astype(self.dtype)
        codes, scales = self.codes[...], self.scales[...]
        if self.kind == "int8":
            units = (codes.astype(jnp.float32) - 128) * (1 / 127)
        else:
            units = jnp.take(NF4_VALUES, jnp.stack([codes >> 4, codes & 15], axis=-1), mode="clip")
        values = units.reshape(*scales.shape, -1) * scales[..., None]
        return values.astype(self.dtype).reshape(self.shape)
