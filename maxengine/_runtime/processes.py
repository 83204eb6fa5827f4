"""The few things on which several processes must agree on the host."""

import json
from typing import TypeVar

import jax
import numpy as np

from maxengine._runtime.waiting import awaiting

Json = TypeVar("Json")


def gather(value: Json) -> list[Json]:
    """Returns the JSON value that each process passed. It is also a barrier."""
    if jax.process_count() == 1:
        return [value]
    data = np.frombuffer(json.dumps(value).encode(), np.uint8)
    longest = int(gather_arrays(np.array(data.size, np.int32)).max())
    # Padded with spaces to a power of two, since each length compiles separately.
    padded = np.full(1 << max(longest, 255).bit_length(), ord(" "), np.uint8)
    padded[: data.size] = data
    return [json.loads(row.tobytes()) for row in gather_arrays(padded)]


def gather_arrays(x: np.ndarray) -> np.ndarray:
    """Returns the array that each process passed, stacked."""
    from jax.experimental.multihost_utils import process_allgather

    with jax.set_mesh(None), awaiting("the other processes to get as far as this one"):
        return np.asarray(process_allgather(x))
