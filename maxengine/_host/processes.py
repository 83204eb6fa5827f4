"""The few things on which several processes must agree on the host."""

import json
from typing import TypeVar

import jax
import numpy as np

Json = TypeVar("Json")


def gather(value: Json) -> list[Json]:
    """Returns the JSON value that each process passed. It is also a barrier."""
    if jax.process_count() == 1:
        return [value]
    from jax.experimental.multihost_utils import process_allgather

    data = np.frombuffer(json.dumps(value).encode(), np.uint8)
    with jax.set_mesh(None):
        longest = int(process_allgather(np.int32(data.size)).max())
        # Padded with spaces to a power of two, since each length compiles separately.
        padded = np.full(1 << max(longest, 255).bit_length(), ord(" "), np.uint8)
        padded[: data.size] = data
        return [json.loads(row.tobytes()) for row in process_allgather(padded)]
