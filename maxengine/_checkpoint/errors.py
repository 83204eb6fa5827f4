"""The ways in which a checkpoint fails, and how all processes come to see the same one."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import TypeVar

from maxengine._host.processes import gather

Result = TypeVar("Result")

# TensorStore's codes for a failure of the machine or the network, which says nothing of the files.
_PASSING = re.compile("RESOURCE_EXHAUSTED|UNAVAILABLE|DEADLINE_EXCEEDED|PERMISSION_DENIED|ABORTED")
_MISSING = FileNotFoundError, IsADirectoryError, NotADirectoryError


class CheckpointError(Exception):
    """A checkpoint could not be saved or restored."""


class CheckpointDamaged(CheckpointError):
    """A checkpoint's files are not as they were written, so an older one is worth trying."""


class StateNotFinite(CheckpointError):
    """The state holds NaN, and was not saved."""


@contextlib.contextmanager
def reading(path: object) -> Iterator[None]:
    """Reports a failure to read the checkpoint at `path` as damage, unless it is the machine's."""
    try:
        yield
    except (CheckpointError, MemoryError):
        raise
    except Exception as error:  # Orbax and TensorStore raise all kinds.
        is_machines = isinstance(error, OSError) and not isinstance(error, _MISSING)
        if is_machines or _PASSING.search(str(error)):
            raise
        cause = str(error).partition("\n")[0][:200]
        raise CheckpointDamaged(f"{path} is damaged ({type(error).__name__}: {cause}).") from error


def in_every_process(action: Callable[[], Result], *, attempts: int = 1) -> Result:
    """Runs `action`, and again if it failed anywhere. It returns everywhere or raises everywhere.

    Otherwise one host's passing error would leave it at an older step than the others.
    """
    for _ in range(attempts):
        error = None
        try:
            result = action()
        except Exception as caught:
            error = caught
        outcomes = gather(
            None if error is None else (isinstance(error, CheckpointDamaged), str(error))
        )
        if not (failures := sorted(filter(None, outcomes))):
            return result
    is_damage, message = failures[0]  # Damage only if no process has another kind of failure.
    if error is not None and isinstance(error, CheckpointDamaged) == is_damage:
        raise error
    raise (CheckpointDamaged if is_damage else CheckpointError)(message)
