"""Ctrl-C and SIGTERM, held back until the engine's state is consistent."""

import _signal  # type: ignore[import-not-found]
import itertools
import os
import signal
import threading
from types import FrameType
from typing import Any

import jax

TERMINATED = 128 + signal.SIGTERM  # The exit status of a process that SIGTERM ends.

# Processes agree on a future value of this count, so it must never go back, as a step can.
_polls = itertools.count()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class HeldInterrupts:
    """A context in which Ctrl-C waits.

    It calls the functions behind `signal`'s, whose conversions to enums take a tenth as long as a
    small model's step.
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


class Signals:
    """While `fit` runs, Ctrl-C and SIGTERM only set a flag, which `poll` acts on between steps.

    A second Ctrl-C takes effect at once.

    Attributes:
      terminated: Whether SIGTERM has come.
      is_waiting: Whether the loop is waiting for data. Either signal ends that wait at once,
        because a loader whose workers have been terminated too may never return.
    """

    def __init__(self, can_save: bool) -> None:
        self.terminated = self.is_waiting = self._is_interrupted = False
        self._previous: dict[int, Any] = {}
        self._handlers = {signal.SIGINT: self._on_interrupt}
        # With several processes, jax.distributed has a handler of its own, which `poll` asks.
        if can_save and jax.process_count() == 1:
            self._handlers[signal.SIGTERM] = self._on_terminate

    def __enter__(self) -> "Signals":
        for number, handler in self._handlers.items() if _is_main_thread() else ():
            previous = signal.getsignal(number)
            if callable(previous) or (number == signal.SIGTERM and previous is not None):
                self._previous[number] = signal.signal(number, handler)
        _ACTIVE.append(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        _ACTIVE.remove(self)
        self.restore_handlers()
        theirs = self._previous.get(signal.SIGTERM)
        if self.terminated and callable(theirs):
            theirs(signal.SIGTERM, None)
        # A loader whose workers got SIGTERM too raises an error of its own.
        if error is None or (self.terminated and not isinstance(error, SystemExit)):
            self._raise_what_came()

    def restore_handlers(self) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _on_interrupt(self, number: int, frame: FrameType | None) -> None:
        self._is_interrupted = not (self._is_interrupted or self.is_waiting)
        if not self._is_interrupted:
            self._previous[number](number, frame)

    def _on_terminate(self, number: int, frame: FrameType | None) -> None:
        self.terminated = True
        if self.is_waiting:
            raise SystemExit(TERMINATED)

    def poll(self) -> None:
        """Raises for a signal that has come. For SIGTERM, all processes do so at one step."""
        if jax.process_count() > 1 and jax.config.jax_enable_preemption_service:  # type: ignore[attr-defined]
            from jax.experimental.multihost_utils import reached_preemption_sync_point

            self.terminated = self.terminated or reached_preemption_sync_point(next(_polls))
        self._raise_what_came()

    def _raise_what_came(self) -> None:
        if self.terminated:
            raise SystemExit(TERMINATED)
        if self._is_interrupted:
            self._is_interrupted = False
            self._previous[signal.SIGINT](signal.SIGINT, None)


_ACTIVE: list[Signals] = []


def _mask_sigterm(how: signal.Sigmasks) -> None:
    if _ACTIVE:
        signal.pthread_sigmask(how, {signal.SIGTERM})


def _after_fork_in_child() -> None:
    """A loader's forked workers must end on SIGTERM, or whoever joins them waits for ever."""
    for signals in reversed(_ACTIVE):
        signals.restore_handlers()
    _mask_sigterm(signal.SIG_UNBLOCK)
    _ACTIVE.clear()


if hasattr(os, "register_at_fork"):
    # Masked meanwhile, since Python forgets a signal that comes before the child has started.
    os.register_at_fork(
        before=lambda: _mask_sigterm(signal.SIG_BLOCK),
        after_in_parent=lambda: _mask_sigterm(signal.SIG_UNBLOCK),
        after_in_child=_after_fork_in_child,
    )
