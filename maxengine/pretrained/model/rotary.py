"""Rotary embeddings, and the ways in which configs stretch them over longer texts."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

Rope: TypeAlias = Mapping[str, Any]  # A config's `rope_parameters`, for one type of layer.


class Rotation(NamedTuple):
    """The cosines and the sines of each token's angles."""

    cos: Array
    sin: Array


def rotate(x: Array, rotation: Rotation) -> Array:
    """Turns the features `i` and `i + angles` of every head by angle `i`. Any others stay."""
    cos, sin = (part[..., None, :] for part in rotation)
    first, second, rest = jnp.split(x, [cos.shape[-1], 2 * cos.shape[-1]], axis=-1)
    turned = first * cos - second * sin, second * cos + first * sin
    return jnp.concatenate([*turned, rest], axis=-1).astype(x.dtype)


def frequencies(rope: Rope, features: int) -> np.ndarray:
    """Returns the angle by which each pair of these features turns from a position to the next."""
    # In float32, as the models were trained: far along, the rounding of these shows in the angles.
    exponents = np.arange(0, features, 2, dtype=np.float32) / np.float32(features)
    plain = 1 / np.float32(rope["rope_theta"]) ** exponents
    return SCALINGS[rope["rope_type"]](rope, plain).astype(np.float32)


def gain(rope: Rope) -> float:
    """Returns the factor by which YaRN lengthens the features that it turns."""
    if rope["rope_type"] != "yarn":
        return 1.0
    if rope.get("attention_factor") is not None:
        return rope["attention_factor"]
    growth = 0.1 * math.log(max(rope["factor"], 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return (1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"])
    return 1 + growth


def longest(rope: Rope, named: int) -> int:
    """Returns how many positions a model has, whose config names this many."""
    if rope["rope_type"] == "yarn":
        return max(named, int(rope["original_max_position_embeddings"] * rope["factor"]))
    return int(named * rope["factor"]) if rope["rope_type"] == "linear" else named


def _slowed(plain: np.ndarray, share: np.ndarray, factor: float) -> np.ndarray:
    share = np.clip(share, 0, 1)
    return plain * (1 - share + share / factor)


def _llama3(rope: Rope, plain: np.ndarray) -> np.ndarray:
    """Keeps those that turn often within the original context, and stretches the slow ones."""
    turns = rope["original_max_position_embeddings"] * plain / (2 * np.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    return _slowed(plain, (high - turns) / (high - low), rope["factor"])


def _yarn(rope: Rope, plain: np.ndarray) -> np.ndarray:
    """As `_llama3`, with a ramp over the features' indices (Peng et al., 2023)."""

    def index_that_turns(times: float) -> float:
        wavelength = rope["original_max_position_embeddings"] / times
        return len(plain) * math.log(wavelength / (2 * math.pi), rope["rope_theta"])

    low = index_that_turns(rope.get("beta_fast") or 32)
    high = index_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * len(plain) - 1)
    return _slowed(plain, (np.arange(len(plain)) - low) / (high - low or 0.001), rope["factor"])


def _proportional(rope: Rope, plain: np.ndarray) -> np.ndarray:
    """Turns only the fastest share of the pairs."""
    count = int(rope.get("partial_rotary_factor", 1) * len(plain))
    return np.where(np.arange(len(plain)) < count, plain, 0) / rope.get("factor", 1)


SCALINGS: dict[str, Callable[[Rope, np.ndarray], np.ndarray]] = {
    "default": lambda rope, plain: plain,
    "linear": lambda rope, plain: plain / rope["factor"],
    "llama3": _llama3,
    "yarn": _yarn,
    "proportional": _proportional,
}
