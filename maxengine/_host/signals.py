"""Ctrl-C and SIGTERM, taken at moments when the engine is whole."""

import contextlib
import itertools
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax

# Processes agree on a future value of this count, so it must never go back, as a step can.
_polls = itertools.count()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextlib.contextmanager
def holding_interrupts() -> Iterator[None]:
    """Delays Ctrl-C to the end of the block."""
    if not (_is_main_thread() and callable(handler := signal.getsignal(signal.SIGINT))):
        yield
        return
    caught: list[Any] = []
    signal.signal(signal.SIGINT, lambda *args: caught.append(args))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(*caught[0])


@contextlib.contextmanager
def watching_for_sigterm() -> Iterator[Callable[[], bool]]:
    """Yields a function to poll once a step. It turns true at the same step in all processes."""
    if jax.process_count() > 1:
        # jax.distributed has its own handler, and tells the other processes.
        from jax.experimental.multihost_utils import reached_preemption_sync_point

        config: Any = jax.config
        enabled = config.jax_enable_preemption_service
        yield lambda: enabled and reached_preemption_sync_point(next(_polls))
        return
    if not _is_main_thread() or (handler := signal.getsignal(signal.SIGTERM)) is None:
        yield lambda: False
        return
    caught: list[Any] = []
    signal.signal(signal.SIGTERM, lambda *args: caught.append(args))
    try:
        yield lambda: bool(caught)
    finally:
        signal.signal(signal.SIGTERM, handler)
    if caught and callable(handler):
        handler(*caught[0])
