"""The default sizes of a job, and what fits in a device's memory."""

import math
from collections.abc import Callable
from typing import Any

import jax

from maxengine._host import out_of_memory
from maxengine.pretrained import Decoder

_FEWEST_TOKENS, _MOST_TOKENS = 256, 8192  # In a step, on each device.
_STEPS_IN_AN_EPOCH, _ENOUGH_STEPS, _MOST_EPOCHS = 40, 200, 3
_PACKED_ROW = 2048  # Short examples are packed into rows of up to this many tokens.
_USABLE_OF_THE_HOST = 0.8


def device_memory() -> int:
    """Returns the bytes that a step may use of one device."""
    of_the_host = int(_USABLE_OF_THE_HOST * out_of_memory.host_memory()) // jax.device_count()
    return out_of_memory.card_memory(jax.devices()[0]) or of_the_host


def usual_dtype(planned: Decoder) -> str:
    """A CPU is faster in float32, so it gets that if the weights take under half of its memory."""
    in_float32 = planned.state_bytes() * 4 // planned.dtype.itemsize
    is_better = jax.default_backend() == "cpu" and in_float32 < device_memory() / 2
    return "float32" if is_better else planned.dtype.name


def tokens_in_a_step(tokens: int) -> int:
    """Small data gets small batches, so that it still gives enough steps."""
    on_a_device = tokens // (_STEPS_IN_AN_EPOCH * jax.device_count())
    return min(max(on_a_device, _FEWEST_TOKENS), _MOST_TOKENS) * jax.device_count()


def row_length(counts: dict[str, int], context: int) -> int:
    packed = min(tokens_in_a_step(counts["tokens"]) // jax.device_count(), _PACKED_ROW)
    return min(math.ceil(max(counts["longest"], packed) / 64) * 64, context)


def rows_near(wanted: float, microbatches: int | None) -> int:
    """Returns a count that the devices can share, in any power of two of microbatches up to it."""
    unit = jax.device_count() * (microbatches or 1)
    return unit * 2 ** max(round(math.log2(wanted / unit)), 0)


def epochs_for(steps_in_one: int) -> int:
    return min(math.ceil(_ENOUGH_STEPS / steps_in_one), _MOST_EPOCHS)


def held_out_of(examples: int) -> int:
    """Returns a twentieth, within 32 and 256, and never over a fifth."""
    return max(min(max(examples // 20, 32), 256, examples // 5), 1)


def first_that_fits(
    report: Callable[[Any, int], dict[str, int]], bases: list[Any], microbatches: list[int]
) -> tuple[Any, int, int]:
    """Returns a way to store the base, a number of microbatches, and the bytes that they need.

    Args:
      report: Compiles the step with those two, and returns its `memory_report`.
      bases, microbatches: The choices, with the best first.
    """
    memory = device_memory()
    for base in bases:
        left = microbatches
        while left:
            count, need = left[0], report(base, left[0])
            if need["total"] <= memory:
                return base, count, need["total"]
            # Each try compiles, so pass over those that would fail even if all temporaries shrank.
            room = memory - need["total"] + need["temporaries"]
            left = [x for x in left[1:] if need["temporaries"] * count / x <= room]
    raise MemoryError(
        f"A step needs {need['total'] / 2**30:,.1f} GiB with quantize={base} and "
        f"microbatches={count}, and a device has {memory / 2**30:,.1f} GiB. Use a smaller model, "
        "shorter texts or more devices."
    )
