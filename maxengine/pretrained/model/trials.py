"""Tries each fused path on the user's GPU, and allows it only if it matches the portable one.

JAX cannot tell while it traces whether a card has a kernel: one that is missing fails only when it
is compiled. So a small case is run first, in its results and its gradients. The verdict depends on
the card and never on a timing, so hosts and resumed runs agree.
"""

import functools
import logging
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxengine._sharding.processes import warn
from maxengine.pretrained.model import device

TOLERANCE = 0.03  # Of an array's norm. Rounding to bfloat16 gives about 0.005.
IN_FLOAT32 = 'the model is in float32. Pass dtype="bfloat16" to load for speed'


class Trial(NamedTuple):
    """A fused path's name, and a function from its sizes to its error on the default device."""

    name: str
    error: Callable[..., float]

    def passes(self, *sizes: Hashable) -> bool:
        return device.platform() == "gpu" and self.fault(*sizes) is None

    def fault(self, *sizes: Hashable) -> str | None:
        """Returns why the path cannot be used on the card that is being compiled for, or None."""
        card = device.local_device()
        return "there is no card to try it on" if card is None else _fault_on(card, self, sizes)

    def passes_or_warns(self, *sizes: Hashable) -> bool:
        """As `passes`, for a path without which a GPU is much slower."""
        if not (passes := self.passes(*sizes)) and device.platform() == "gpu":
            self.warn_of_fallback(self.fault(*sizes))
        return passes

    def warn_of_fallback(self, reason: str | None) -> None:
        if device.platform() == "gpu" and (card := device.local_device()) is not None:
            _warn_once(f"{self.name} is not used on this {card.device_kind}, because {reason}.")


@functools.cache
def _warn_once(message: str) -> None:
    warn(f"{message} A much slower path gives the same results.")


@functools.cache
def _fault_on(card: jax.Device, trial: Trial, sizes: tuple[Hashable, ...]) -> str | None:
    def run() -> float:
        with jax.default_device(card):
            return trial.error(*sizes)

    with ThreadPoolExecutor(1) as pool:  # Another thread is outside the caller's trace and mesh.
        attempt = pool.submit(run)
    if (error := attempt.exception()) is not None:
        fault = f"it failed with {type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
    elif attempt.result() < TOLERANCE:
        return None
    else:
        fault = f"its results are off by {attempt.result():.2g} of their size"
    logging.getLogger("maxengine").info("%s is not used for %s: %s", trial.name, sizes, fault)
    return fault


def normal(dtype: Any, *shapes: tuple[int, ...]) -> list[Array]:
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.normal(size=shape).astype(dtype)) for shape in shapes]


def largest_error(fused: Callable[..., Any], portable: Callable[..., Any], *inputs: Any) -> float:
    """Compares two functions' results and gradients, each relative to its norm."""

    def with_gradients(fn: Callable[..., Any], *inputs: Any) -> list[Array]:
        result, pull_back = jax.vjp(fn, *inputs)
        slopes = jax.tree.map(lambda x: normal(x.dtype, x.shape)[0], result)
        return [jnp.float32(x) for x in jax.tree.leaves((result, pull_back(slopes)))]

    found, expected = (
        jax.device_get(jax.jit(functools.partial(with_gradients, fn))(*inputs))
        for fn in (fused, portable)
    )
    pairs = zip(found, expected, strict=True)
    return float(np.max([np.linalg.norm(x - y) / np.linalg.norm(y) for x, y in pairs]))
