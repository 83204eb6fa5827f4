"""What the host does when there may be several processes: agreeing, logging and waiting."""

import json
import logging
import socket
import threading
import time
from typing import TypeVar

import jax
import numpy as np

from maxengine._numerics.sizes import power_of_two

logger = logging.getLogger("maxengine")
Json = TypeVar("Json")


def warn(message: str) -> None:
    """Logs a warning, in the first process only."""
    if jax.process_index() == 0:
        logger.warning("%s", message)


def gather(value: Json) -> list[Json]:
    """Returns the JSON value that each process passed. It is also a barrier."""
    if jax.process_count() == 1:
        return [value]
    data = np.frombuffer(json.dumps(value).encode(), np.uint8)
    longest = int(gather_arrays(np.array(data.size, np.int32)).max())
    # Padded with spaces to a power of two, since each length compiles separately.
    padded = np.full(power_of_two(max(longest, 256)), ord(" "), np.uint8)
    padded[: data.size] = data
    return [json.loads(row.tobytes()) for row in gather_arrays(padded)]


def gather_arrays(x: np.ndarray) -> np.ndarray:
    """Returns the array that each process passed, stacked."""
    from jax.experimental.multihost_utils import process_allgather

    with jax.set_mesh(None), awaiting("the other processes to get as far as this one"):
        return np.asarray(process_allgather(x))


PATIENCE = 60.0  # In seconds. No shorter wait is reported.
_TIMES_THE_USUAL = 10
_usual: dict[str, float] = {}  # The longest recent wait of each kind.
_waits: set["awaiting"] = set()
_started = threading.Lock()


class awaiting:
    """A context in which the process waits for `what`. An unusually long wait is logged.

    A stuck loader or a missing collective raises no error, and would look like a slow run.
    """

    def __init__(self, what: str) -> None:
        self.what = what

    def __enter__(self) -> None:
        if _started.acquire(blocking=False):
            threading.Thread(
                target=_check_every_second, name="maxengine-waits", daemon=True
            ).start()
        self.since = time.monotonic()
        _waits.add(self)

    def __exit__(self, *_: object) -> None:
        _waits.discard(self)
        _usual[self.what] = max(time.monotonic() - self.since, 0.9 * _usual.get(self.what, 0))


def _check_every_second() -> None:
    while True:
        time.sleep(1)
        report_long_waits(time.monotonic())


def report_long_waits(now: float) -> None:
    for wait in _waits.copy():
        usual = _usual.get(wait.what)
        if now - wait.since <= max(PATIENCE, _TIMES_THE_USUAL * (usual or 0)):
            continue
        _waits.discard(wait)  # Each wait is reported once.
        message = f"Process {jax.process_index()} on {socket.gethostname()} has waited "
        message += f"{now - wait.since:.0f} s for {wait.what}"
        message += "." if usual is None else f", which usually takes up to {usual:.2g} s."
        if jax.process_count() > 1:
            message += (
                " Every process must make the same calls, on as many batches of the same shapes: "
                "one may have run out of data, or failed."
            )
        logger.warning(message)  # In every process, unlike other warnings.
