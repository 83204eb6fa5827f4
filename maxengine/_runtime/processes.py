"""The few things on which several processes must agree on the host."""

import contextlib
import json
import logging
import threading
import time
from collections.abc import Iterator
from typing import TypeVar

import jax
import numpy as np

Json = TypeVar("Json")

PATIENCE = 120.0  # Seconds of waiting for the other processes before saying so.
_waits: dict[object, tuple[str, float]] = {}
_watching = threading.Lock()


def awaiting(what: str) -> contextlib.AbstractContextManager[None]:
    """Says what is awaited if the block takes long. A missing collective has no error to raise."""
    return _awaiting(what) if jax.process_count() > 1 else _ALONE


_ALONE = contextlib.nullcontext()


@contextlib.contextmanager
def _awaiting(what: str) -> Iterator[None]:
    if _watching.acquire(blocking=False):
        threading.Thread(target=_report_long_waits, daemon=True).start()
    _waits[key := object()] = what, time.monotonic()
    try:
        yield
    finally:
        _waits.pop(key, None)


def _report_long_waits() -> None:
    while True:
        time.sleep(1)
        for key, (what, since) in list(_waits.items()):
            if time.monotonic() - since > PATIENCE:
                _waits.pop(key, None)  # It is said once.
                logging.getLogger("maxengine").warning(
                    f"Process {jax.process_index()} has waited {PATIENCE:.0f} s for {what}. Every "
                    "process must make the same calls, on as many batches of the same shapes: one "
                    "may have run out of data, or failed."
                )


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
