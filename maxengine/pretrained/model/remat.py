"""Gradient checkpointing: chooses what the backward pass keeps, and what it computes again."""

import functools
import logging
import operator
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
from jax import Array

from maxengine._sharding.processes import warn
from maxengine._state.graph import notes_on
from maxengine._state.parts import Budget
from maxengine.pretrained.model import device
from maxengine.pretrained.model.tiles import map_tiles

Remat: TypeAlias = bool | Literal["offload"]

# What a layer names with `checkpoint_name`: its input, what its attention or its recurrence gives,
# and the result of each linear layer.
LAYER_INPUT, MIXED, PRODUCT = "layer_input", "mixed", "product"
COPIES_WEIGHTS = jax.make_user_context(True)  # That of the plan under which a layer is traced.

_LARGE_TILE, _SMALL_TILE = 2**27, 2**25  # The entries of an MLP's intermediate on one device.
_WORKING_ARRAYS = 7  # How many arrays of that size the backward pass holds at once.
_HEAD = 3 * 2**29  # About the bytes that a chunk of the head, or a layer's joined weights, take.
_MARGIN = 0.92  # The share of a device that a plan may be estimated to fill.
_WHAT_IT_DOES = {
    "everything": "all activations are kept",
    "products": "the results of products and of attention are kept",
    "mixed": "attention's result is kept, and the rest of each layer is computed again",
    "inputs": "each layer is computed again in the backward pass",
    "offload": "each layer is computed again, from an input that waits in the host's memory",
}


class Widths(NamedTuple):
    """A model's sizes, in entries for one token.

    Attributes:
      hidden: Of one layer's input.
      inputs, mixed, products: Of all that its layers name so.
      all_inner, inner: Of the MLPs and the mixers of all layers, and of the widest layer.
      mlp: Of the widest MLP, by which tiles are sized.
      block: How many layers the longest body of a scan has.
    """

    hidden: int
    inputs: int
    mixed: int
    products: int
    all_inner: int
    inner: int
    mlp: int
    block: int


class Plan(NamedTuple):
    """How a step spends memory.

    Attributes:
      keeps: A key of `_WHAT_IT_DOES`.
      tile: The size of the tiles that a layer's parts run in, or 0.
      copies_weights: Whether faster products may work on a joined or unpacked copy of a layer's.
    """

    keeps: str
    tile: int = 0
    copies_weights: bool = True

    def entries(self, widths: Widths, tokens: int) -> int:
        """Returns about how many activations a device holds at the backward pass's peak."""
        if self.keeps == "everything":  # A loss may run the model twice, as DPO does on flat pairs.
            return 3 * tokens * (10 * widths.inputs + 4 * widths.all_inner)
        kept = widths.inputs * (self.keeps != "offload") + widths.mixed * (MIXED in self.names)
        kept += widths.products * (PRODUCT in self.names)
        # XLA computes about half of a block's layers again at once, unless tiles keep them apart.
        at_once = 1 if PRODUCT in self.names else max(widths.block // 2, 1)
        is_tiled = self.tile and self._tokens_in_a_tile(widths.mlp) < tokens
        working = self.tile if is_tiled else at_once * tokens * widths.inner
        return tokens * (kept + 10 * widths.hidden) + _WORKING_ARRAYS * working

    @property
    def names(self) -> list[str]:
        return {"products": [MIXED, PRODUCT], "mixed": [MIXED]}.get(self.keeps, [])

    def checkpointed(self, layer: Callable[..., Any], repeats: int) -> Callable[..., Any]:
        """Returns the layer under this plan, as the body of a scan of this length."""
        if self.keeps == "everything":
            return layer
        policy = jax.checkpoint_policies.save_and_offload_only_these_names(
            names_which_can_be_saved=self.names,
            names_which_can_be_offloaded=[LAYER_INPUT] * (self.keeps == "offload"),
            offload_src="device",
            offload_dst="pinned_host",
        )
        # A loop keeps the two passes apart by itself, and a barrier would copy all that it reads.
        return jax.checkpoint(layer, policy=policy, prevent_cse=repeats == 1 or self.tile > 0)

    def runner(self, width: int, rows: int) -> Callable[..., Any]:
        """Returns a function that runs a layer's parts, in tiles if the plan has them."""
        if not self.tile:
            return operator.call
        size = self._tokens_in_a_tile(width * device.rows_per_device(rows))

        def in_tiles(*inputs: Any) -> Any:
            with COPIES_WEIGHTS(self.copies_weights):
                return map_tiles(size, *inputs)

        return in_tiles

    def _tokens_in_a_tile(self, width: int) -> int:
        return 1 << max((self.tile // width).bit_length() - 1, 6)


def check(remat: object) -> None:
    if not (remat is None or isinstance(remat, bool) or remat == "offload"):
        raise ValueError(f"remat={remat!r} is unknown. Pass None, False, True or 'offload'.")


def plans_for(remat: Remat | None) -> list[Plan]:
    """Returns the plans that a setting allows, the fastest first."""
    if remat is False:
        return [Plan("everything")]
    keeps = "offload" if remat == "offload" else "inputs"
    if device.is_cpu():  # Tiles stay in its caches, and it has no other memory to offload to.
        return [Plan("everything")] * (remat is None) + [Plan(keeps, _SMALL_TILE)]
    plans = [Plan(keeps, tile) for tile in (0, _LARGE_TILE, _SMALL_TILE)]
    if remat is None:  # A GPU computes elementwise parts again faster than it stores them.
        return [Plan("products"), Plan("mixed"), *plans, *plans_for("offload")[1:]]
    return [*plans, Plan(keeps, _SMALL_TILE, copies_weights=False)]


def choose(
    remat: Remat | None, widths: Widths, tokens: int, itemsize: int, budget: Budget, beside: int = 0
) -> Plan:
    """Returns the fastest plan that is estimated to fit, or a later one if that did not.

    Args:
      tokens: How many a device has.
      itemsize: The bytes of an activation.
      beside: The bytes on a device that the budget does not know of.
    """
    plans, free = plans_for(remat), device.memory() - budget.held - beside
    if not device.is_cpu():
        free -= int((1 - _MARGIN) * device.memory()) + _HEAD
    fits = [plan.entries(widths, tokens) * itemsize <= free for plan in plans]
    # The estimate is high for the longest rows. So a step gives up the faster products unseen only
    # if the state alone leaves no room for them.
    is_full = budget.held + _HEAD + _WORKING_ARRAYS * _SMALL_TILE * itemsize > device.memory()
    last = len(plans) - 1 if is_full else sum(x.copies_weights for x in plans) - 1
    first = min([*fits, True].index(True), last)
    index = min(first + budget.refusals, len(plans) - 1)
    budget.could_take_less |= index < len(plans) - 1
    return plans[index]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def announced(config: object, plan: Plan, x: Array) -> Array:
    """Returns `x`, and logs the plan the first time that a gradient is traced through it."""
    return x


@announced.defjvp
def _announce(config: object, plan: Plan, inputs: Any, changes: Any) -> tuple[Array, Array]:
    if plan.keeps not in (told := notes_on(config).setdefault("remat", set())):
        told.add(plan.keeps)
        is_fastest = plan.keeps in ("everything", "products")
        say = logging.getLogger("maxengine").info if is_fastest else warn
        say(
            f"To fit a device with {device.memory() / 2**30:.0f} GiB, {_WHAT_IT_DOES[plan.keeps]}. "
            "Pass remat= to load to choose for yourself."
        )
    return inputs[0], changes[0]
