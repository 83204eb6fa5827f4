"""Says what a process is waiting for, when that takes far longer than usual.

A stuck loader or a missing collective has no error to raise, and would look like a slow run.
"""

import logging
import socket
import threading
import time

import jax

PATIENCE = 60.0  # In seconds. No shorter wait is reported.
_TIMES_THE_USUAL = 10
_usual: dict[str, float] = {}  # The longest recent wait of each kind.
_waits: set["awaiting"] = set()
_started = threading.Lock()


class awaiting:
    """A context in which the process waits for `what`."""

    def __init__(self, what: str) -> None:
        self.what = what

    def __enter__(self) -> None:
        if _started.acquire(blocking=False):
            threading.Thread(target=_look_out, name="maxengine-lookout", daemon=True).start()
        self.since = time.monotonic()
        _waits.add(self)

    def __exit__(self, *_: object) -> None:
        _waits.discard(self)
        _usual[self.what] = max(time.monotonic() - self.since, 0.9 * _usual.get(self.what, 0))


def _look_out() -> None:
    while True:
        time.sleep(1)
        report_long_waits(time.monotonic())


def report_long_waits(now: float) -> None:
    for wait in _waits.copy():
        usual = _usual.get(wait.what)
        if now - wait.since <= max(PATIENCE, _TIMES_THE_USUAL * (usual or 0)):
            continue
        _waits.discard(wait)  # It is said once.
        message = f"Process {jax.process_index()} on {socket.gethostname()} has waited "
        message += f"{now - wait.since:.0f} s for {wait.what}"
        message += "." if usual is None else f", which usually takes up to {usual:.2g} s."
        if jax.process_count() > 1:
            message += (
                " Every process must make the same calls, on as many batches of the same shapes: "
                "one may have run out of data, or failed."
            )
        logging.getLogger("maxengine").warning(message)  # In every process, unlike other warnings.
