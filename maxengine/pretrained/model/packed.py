"""Unpacks the tensors of folders that are already quantised: NF4, FP8 in blocks, and MXFP4.

Each matrix is stored as several tensors. A class here makes one matrix of them, when it is read.
"""

import abc
import json
import math
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from maxengine.pretrained.model import quantized

_NF4_STATE = ".quant_state.bitsandbytes__nf4"
_MXFP4_BLOCK, _MXFP4_BIAS = 32, 127


class Stored(NamedTuple):
    """How to get at a folder's tensors as they are stored, by name."""

    shape: Callable[[str], tuple[int, ...]]
    read: Callable[[str], np.ndarray]


def settings_of(folder: Path, config: dict[str, Any], others: dict[str, Any] | None) -> Any:
    """Returns a folder's `quantization_config`, or None. Raises on any that is not implemented.

    Args:
      others: The contents of hf_quant_config.json, in which NVIDIA's folders say it instead.
    """
    parts, where = (config, config.get("text_config") or {}), "quantization_config"
    if not (found := next(filter(None, (x.get(where) for x in parts)), None)) and others is None:
        return None
    if not found:
        found, where = (others or {}).get("quantization"), "hf_quant_config.json"
    found = found if isinstance(found, dict) else {}
    method = found.get("quant_algo") or found.get("quant_method") or "unknown"
    if method == "bitsandbytes":
        kind = found.get("bnb_4bit_quant_type", "fp4") if found.get("load_in_4bit") else "int8"
        method = f"bitsandbytes {kind}"
    elif method == "fp8" and not found.get("weight_block_size"):
        method = "fp8 without blocks"
    if method not in ("bitsandbytes nf4", "fp8", "mxfp4"):
        raise ValueError(
            f"{folder} is quantised, as {method!s:.30} by its {where}, which is not implemented. "
            "Load a release in NF4, block FP8 or MXFP4, or in bfloat16 with quantize='nf4'."
        )
    return found


def matrices_in(names: Collection[str], stored: Stored, settings: Any) -> Iterator["Packed"]:
    """Yields the packed matrices among these tensors, going by the method in `settings`."""
    method = settings and settings["quant_method"]
    for name in names:
        if method == "bitsandbytes" and name.endswith(_NF4_STATE):
            yield NF4(name.removesuffix(_NF4_STATE), stored)
        elif method == "fp8" and name.endswith("_scale_inv"):
            yield BlockFP8(name.removesuffix("_scale_inv"), stored, settings["weight_block_size"])
        elif method == "mxfp4" and name.endswith("_blocks"):
            yield MXFP4(name.removesuffix("_blocks"), stored)


class Packed(abc.ABC):
    """A matrix, or one for each expert.

    Attributes:
      name: The one that it would have if it were not quantised.
      parts: The names of the tensors that hold it. The first has its codes, and the second scales.
      dtype: That of `unpacked`.
    """

    name: str
    parts: list[str]
    shape: tuple[int, ...]
    dtype: Any

    @abc.abstractmethod
    def unpacked(self) -> np.ndarray: ...

    def _check(self, is_right: bool) -> None:
        if not is_right:
            raise ValueError(
                f"The scales of {self.name} do not fit its shape, so its folder is damaged or of "
                "an unknown layout. Download it again, or load the model's bfloat16 release."
            )


class NF4(Packed):
    """bitsandbytes' codes, two to a byte. Its blocks run on across rows."""

    dtype = jnp.float32

    def __init__(self, name: str, stored: Stored) -> None:
        self.name, self._read = name, stored.read
        self._state = state = json.loads(stored.read(name + _NF4_STATE).tobytes())
        nested = [".nested_absmax", ".nested_quant_map"] if "nested_offset" in state else []
        self.parts = [name + x for x in ("", ".absmax", ".quant_map", _NF4_STATE, *nested)]
        self.shape, size = tuple(state["shape"]), state["blocksize"]
        self._check(stored.shape(self.parts[1]) == (math.ceil(math.prod(self.shape) / size),))
        self._check(size % quantized.BLOCK == 0)

    def as_ours(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the very codes and scales, laid out as `quantized.pack` would."""
        state, scales = self._state, self._read(f"{self.name}.absmax")
        if "nested_offset" in state:  # The scales are themselves quantised, to 8 bits.
            factors = self._read(f"{self.name}.nested_absmax").repeat(state["nested_blocksize"])
            scales = self._read(f"{self.name}.nested_quant_map")[scales] * factors[: len(scales)]
            scales += np.float32(state["nested_offset"])
        of_codes, of_scales = quantized.packed_shapes("nf4", self.shape)
        scales = scales.repeat(state["blocksize"] * of_scales[-1] // self.shape[-1])
        codes = self._read(self.name).view(np.uint8)  # They may be stored as any dtype.
        return codes.reshape(of_codes), scales[: math.prod(of_scales)].reshape(of_scales)

    def unpacked(self) -> np.ndarray:
        codes, scales = self.as_ours()
        units = quantized.NF4_VALUES[np.stack([codes >> 4, codes & 15], axis=-1)]
        return (units.reshape(*scales.shape, -1) * scales[..., None]).reshape(self.shape)


class BlockFP8(Packed):
    """8-bit floats, with a factor for each block of rows and columns."""

    dtype = jnp.float32

    def __init__(self, name: str, stored: Stored, block: list[int]) -> None:
        self.name, self.parts, self.shape = name, [name, f"{name}_scale_inv"], stored.shape(name)
        self._read, self._block = stored.read, block
        blocks = (math.ceil(x / size) for x, size in zip(self.shape[-2:], block, strict=True))
        self._check(stored.shape(self.parts[1]) == (*self.shape[:-2], *blocks))

    def unpacked(self) -> np.ndarray:
        codes, factors = map(self._read, self.parts)
        self._check(codes.dtype == quantized.FP8 and factors.dtype != np.uint8)
        (rows, columns), values = self._block, codes.astype(np.float32)
        factors = np.float32(factors).repeat(columns, axis=-1)[..., : self.shape[-1]]
        for index in range(factors.shape[-2]):
            values[..., index * rows : (index + 1) * rows, :] *= factors[..., index, None, :]
        return values


class MXFP4(Packed):
    """4-bit floats, the low half of a byte first, with a power of two for each 32 inputs."""

    dtype = jnp.bfloat16  # It holds every value exactly.

    def __init__(self, name: str, stored: Stored) -> None:
        self.name, self.parts, self._read = name, [f"{name}_blocks", f"{name}_scales"], stored.read
        of_codes, of_scales = map(stored.shape, self.parts)
        self._check(len(of_scales) == 3 and of_codes == (*of_scales, _MXFP4_BLOCK // 2))
        self.shape = of_scales[0], _MXFP4_BLOCK * of_scales[2], of_scales[1]

    def unpacked(self) -> np.ndarray:
        codes, powers = map(self._read, self.parts)
        byte = np.arange(256, dtype=np.uint8)
        pairs = np.stack([byte & 15, byte >> 4], axis=-1).view(jnp.float4_e2m1fn).astype("f4")
        values = np.empty((*codes.shape, 2), self.dtype)
        for expert, own in enumerate(powers):  # All at once would take gigabytes more.
            exponents = own.astype(np.int32)[..., None, None] - _MXFP4_BIAS
            values[expert] = np.ldexp(pairs.take(codes[expert], axis=0), exponents)
        return values.reshape(*codes.shape[:2], -1).mT
