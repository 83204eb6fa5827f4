"""Ctrl-C and SIGTERM, taken at moments when the engine is whole."""

import _signal  # type: ignore[import-not-found]
import contextlib
import itertools
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

import jax

# Processes agree on a future value of this count, so it must never go back, as a step can.
_polls = itertools.count()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class HeldInterrupts:
    """A context in which Ctrl-C waits.

    It calls the functions behind `signal`'s, whose conversions to enums take a tenth as long as a
    small model's whole step.
    """

    def __enter__(self) -> None:
        self._caught: list[tuple[int, FrameType | None]] = []
        self._handler = _signal.getsignal(_signal.SIGINT) if _is_main_thread() else None
        if callable(self._handler):
            _signal.signal(_signal.SIGINT, lambda *args: self._caught.append(args))

    def __exit__(self, *_: object) -> None:
        if callable(self._handler):
            _signal.signal(_signal.SIGINT, self._handler)
            if self._caught:
                self._handler(*self._caught[0])


@contextlib.contextmanager
def watching_for_sigterm(can_save: bool) -> Iterator[Callable[[], bool]]:
    """Yields a function to poll once a step. It turns true at the same step in all processes."""
    if jax.process_count() > 1:
        # jax.distributed has its own handler, which would swallow the signal if nobody polled.
        from jax.experimental.multihost_utils import reached_preemption_sync_point

        enabled = jax.config.jax_enable_preemption_service  # type: ignore[attr-defined]
        yield lambda: enabled and reached_preemption_sync_point(next(_polls))
        return
    handler = signal.getsignal(signal.SIGTERM)
    if not (can_save and _is_main_thread()) or handler is None:
        yield lambda: False
        return
    caught: list[tuple[int, FrameType | None]] = []
    signal.signal(signal.SIGTERM, lambda *args: caught.append(args))
    try:
        yield lambda: bool(caught)
    finally:
        signal.signal(signal.SIGTERM, handler)
    if caught and callable(handler):
        handler(*caught[0])
