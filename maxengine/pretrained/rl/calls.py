"""Calls the user's rewards and environment: `async` ones together, and in step across processes."""

import asyncio
import contextlib
import functools
import inspect
import os
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax

from maxengine._sharding.processes import gather

Json = TypeVar("Json")


def call_all(calls: Sequence[Callable[[], Any]]) -> list[Any]:
    """Returns the result of each call. Plain functions run here, in turn, as signals need."""
    results: list[Any] = []
    try:
        for call in calls:
            results.append(call())
    except BaseException as error:
        for each in filter(inspect.iscoroutine, results):
            each.close()  # Or Python would warn that it was never awaited.
        if isinstance(error, StopIteration):  # It would pass for the end of the data.
            raise RuntimeError("A reward or the environment raised StopIteration.") from error
        raise
    waiting = {index: x for index, x in enumerate(results) if inspect.isawaitable(x)}
    if waiting:
        together = _await_all(list(waiting.values()))
        future = asyncio.run_coroutine_threadsafe(together, _event_loop(os.getpid()))
        try:
            awaited = future.result()
        finally:
            future.cancel()  # After Ctrl-C, nothing goes on in the background.
        for index, result in zip(waiting, awaited, strict=True):
            results[index] = result
    return results


def is_async(fn: Callable[..., Any]) -> bool:
    return any(map(inspect.iscoroutinefunction, (fn, type(fn).__call__)))


def started(call: Callable[[], Any], exits: contextlib.ExitStack) -> Callable[[], Awaitable[Any]]:
    """Starts an `async` call now. Returns one that awaits its result, unless `exits` cancels it."""

    async def run() -> Any:
        return (await _await_all([call()]))[0]

    async def result() -> Any:
        return await asyncio.wrap_future(future)

    future = asyncio.run_coroutine_threadsafe(run(), _event_loop(os.getpid()))
    exits.callback(future.cancel)
    return result


@functools.cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """Returns this process's one loop, to which clients and semaphores can stay bound.

    It has a thread of its own, because in a notebook this thread already runs a loop.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="maxengine-rollouts", daemon=True).start()
    return loop


async def _await_all(awaitables: list[Awaitable[Any]]) -> list[Any]:
    async def without_exit(awaitable: Awaitable[Any]) -> Any:
        try:
            return await awaitable
        except (SystemExit, KeyboardInterrupt) as error:  # These would end the loop for good.
            raise RuntimeError(f"A reward or the environment raised {error!r}.") from error

    tasks = [asyncio.ensure_future(without_exit(each)) for each in awaitables]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


class Processes:
    """Keeps the processes in step around code that may fail in only one of them.

    Attributes:
      leaders: The first process of each part of the data.
      have_failed: Whether an error has been raised in all of them.
    """

    def __init__(self, part: int) -> None:
        parts = gather(part)
        self.leaders, self._leader = sorted(map(parts.index, set(parts))), parts.index(part)
        self.have_failed = False

    @property
    def is_leader(self) -> bool:
        return jax.process_index() == self._leader

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """Raises in all processes if its block raises in any, so that none waits for ever."""
        try:
            yield
        except Exception as error:
            gather(repr(error))
            self.have_failed = True
            raise
        for process, failure in enumerate(gather("")):
            if failure:
                self.have_failed = True
                raise RuntimeError(f"Process {process} has failed: {failure}")

    def run(self, fn: Callable[[], Json]) -> Json:
        """Returns `fn()`. Processes with the same rows must agree, so only their first calls it."""
        with self.failing_together():
            result: Any = fn() if self.is_leader else None
        return gather(result)[self._leader] if len(self.leaders) < jax.process_count() else result
