"""The shapes of sampling's programs, and how many slots fit on a device."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from maxengine._numerics.sizes import power_of_two, two_in_a_doubling
from maxengine._sharding.axes import shards_along
from maxengine._sharding.placing import bytes_on_a_device
from maxengine.pretrained.model import device
from maxengine.pretrained.model.decoder import Decoder
from maxengine.pretrained.model.inputs import forest_of
from maxengine.pretrained.model.recurrence import State
from maxengine.pretrained.sampling.cache import heads_axes
from maxengine.pretrained.sampling.placing import SHORTEST
from maxengine.pretrained.sampling.weights import Flat, merged_bytes

_SMALLEST_CACHE = 64  # Every capacity is a multiple of this.
_FEWEST_ROWS = 8  # With fewer, a step takes as long: it still reads every weight.
_MOST_SLOTS, _MOST_ON_A_CPU = 256, 64  # With more, a token costs no less.
_WORTH_MORE_THAN_MERGING = 64  # Slots.
_PREFILL = 512  # This many tokens make up for reading the weights.
_USABLE = 0.8  # Of a device's memory. The rest is for the programs' temporaries.


class Demand(NamedTuple):
    """What one process has to sample.

    Attributes:
      prompts: How many prompts would best be answered at once.
      longest: The tokens in the longest prompt.
      overlap: How many times that many prompts may have an answer in progress, as slots refill.
      mebibytes_beside: What other models take of each device, such as a teacher.
      has_images: Whether any prompt has one.
    """

    prompts: int
    longest: int
    overlap: int = 1
    mebibytes_beside: int = 0
    has_images: bool = False


class Sizes(NamedTuple):
    """What each shard holds.

    Attributes:
      slots, capacity: The answers' slots, and the tokens in each.
      prompts, width: The same for prompts.
      n: The most slots that one prompt's answers can have.
      merges: Whether there is room for a merged copy of the weights.
    """

    slots: int
    capacity: int
    prompts: int
    width: int
    n: int
    merges: bool

    @property
    def heights(self) -> list[int]:
        """The rows that a step may have, in rising order. Each is a program."""
        fewest = min(_FEWEST_ROWS, self.slots)
        middle = fewest * round(math.sqrt(self.slots / fewest))
        return sorted({fewest, middle, self.slots})

    @property
    def prefill_rows(self) -> int:
        """How many rows of `width` tokens the prefill reads in one call."""
        return min(self.prompts, max(_PREFILL // self.width, 1))


def sizes_for(model: Decoder, demand: Demand, shards: int, n: int, max_tokens: int) -> Sizes:
    """Goes by the device's size and never by what is free, so that resumes and hosts agree."""
    capacity = two_in_a_doubling(min(max_tokens, model.config.positions), _SMALLEST_CACHE)
    width, prompts = power_of_two(max(demand.longest - 1, SHORTEST)), -(-demand.prompts // shards)
    for_a_token, for_a_slot = _cache_bytes(model)

    def fitted(room: float, merges: bool) -> Sizes:
        slots = min(prompts * n, _MOST_ON_A_CPU if device.is_cpu() else _MOST_SLOTS)
        while True:
            overlap = max(demand.overlap, 1 + (slots < prompts * n))
            own = min(-(-slots // n) * overlap, prompts * demand.overlap)
            needed = for_a_token * (slots * capacity + own * width) + for_a_slot * (slots + own)
            if needed <= room or slots == 1:
                return Sizes(slots, capacity, own, width, min(n, slots), merges and needed <= room)
            slots //= 2

    room = _USABLE * device.memory() - model.state_bytes() - demand.mebibytes_beside * 2**20
    room -= model.tower_bytes
    plain, with_copy = fitted(room, False), fitted(room - merged_bytes(model), True)
    is_enough = with_copy.slots >= min(plain.slots, _WORTH_MORE_THAN_MERGING)
    return with_copy if is_enough else plain


def mebibytes_beside(model: Any, others: list[Any]) -> int:
    """Returns what `others` take of a device, less the arrays that they share with the model."""
    own, theirs = ({id(x): x for x in jax.tree.leaves(nnx.state(y))} for y in (model, others))
    arrays = (x for key, x in theirs.items() if key not in own and isinstance(x, jax.Array))
    return sum(bytes_on_a_device(x, x.sharding) for x in arrays) >> 20


@jax.jit
def _kept(flat: Flat) -> dict[int, Any]:
    return flat.module().run(forest_of(np.zeros((1, 1), np.int32))[0])[1]


def kept_of_one_token(flat: Flat) -> dict[int, Any]:
    """Returns the shapes of each stack's keys and values, or states, as [layers, 1, ...]."""
    return {number: x for number, x in _kept.eval_shape(flat).items() if x}


def _cache_bytes(model: Decoder) -> tuple[int, int]:
    """Returns what a device keeps for each token, and for each slot of recurrent layers."""
    for_a_token = for_a_slot = 0
    for kept in kept_of_one_token(Flat.of(model)).values():
        size = sum(math.prod(x.shape) * x.dtype.itemsize for x in kept)
        if isinstance(kept, State):
            for_a_slot += size
        else:
            for_a_token += size // shards_along(heads_axes(kept[0].shape[3]))
    return for_a_token, for_a_slot
