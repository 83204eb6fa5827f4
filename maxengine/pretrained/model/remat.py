"""Chooses what the backward pass keeps: everything, each layer's input, or that on the host."""

import functools
import logging
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import jax
from jax import Array

from maxengine._sharding.processes import warn
from maxengine._state.graph import notes_on
from maxengine.pretrained.model import device
from maxengine.pretrained.model.config import Config
from maxengine.pretrained.model.tiles import map_tiles

Remat: TypeAlias = bool | Literal["offload"]

LAYER_INPUT = "layer_input"  # The name under which a layer's input is offloaded.
_WIDEST_TILE = 2**25  # The entries of an MLP's intermediate on one device.
_TILES_AND_HEAD = 3 * 2**29  # About the bytes that one tile, or one chunk of the head, works in.
_WHAT_IT_DOES = {
    False: "all activations are kept",
    True: "each layer is computed again in the backward pass",
    "offload": "each layer is computed again, from an input that waits in the host's memory",
}


def check(remat: object) -> None:
    if not (remat is None or isinstance(remat, bool) or remat == "offload"):
        raise ValueError(f"remat={remat!r} is unknown. Pass None, False, True or 'offload'.")


def choose(
    config: Config, widths: int, shape: tuple[int, ...], itemsize: int, state_bytes: int
) -> Remat:
    """Returns the fastest setting that leaves a margin, by an estimate.

    Args:
      widths: The sum of those of all layers' MLPs and mixers.
      shape: That of the tokens.
      itemsize: The bytes of an activation.
      state_bytes: What the weights, their gradients and Adam's moments take on each device.
    """
    tokens, free = device.rows_per_device(shape[0]) * shape[1], device.memory() - state_bytes
    hidden = tokens * config.hidden_size * itemsize
    everything = config.layers * 10 * hidden + 4 * tokens * widths * itemsize
    inputs = (config.layers + 10) * hidden + _TILES_AND_HEAD
    if everything <= free / 3:  # A loss may run the model twice, as DPO does on flat pairs.
        return False
    return True if inputs <= 0.8 * free or device.is_cpu() else "offload"


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def announced(config: Config, choice: Remat, x: Array) -> Array:
    """Returns `x`, and logs the choice the first time that a gradient is traced through it."""
    return x


@announced.defjvp
def _announce(config: Config, choice: Remat, inputs: Any, changes: Any) -> tuple[Array, Array]:
    if choice not in (told := notes_on(config).setdefault("remat", set())):
        told.add(choice)
        say = warn if choice else logging.getLogger("maxengine").info
        say(
            f"Chose remat={choice!r} for a device with {device.memory() / 2**30:.0f} GiB: "
            f"{_WHAT_IT_DOES[choice]}. Pass remat= to load to choose for yourself."
        )
    return inputs[0], changes[0]


def rematerialised(layer: Callable[..., Any], remat: Remat) -> Callable[..., Any]:
    if remat != "offload":
        return jax.checkpoint(layer) if remat else layer
    policy = jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=[LAYER_INPUT],
        offload_src="device",
        offload_dst="pinned_host",
    )
    return jax.checkpoint(layer, policy=policy)


def tiling(width: int, rows: int) -> Callable[..., Any]:
    """Returns a function that runs a layer's parts in tiles, if they would be too wide."""
    fits = _WIDEST_TILE // (width * device.rows_per_device(rows))
    return functools.partial(map_tiles, 1 << max(fits.bit_length() - 1, 6))
