"""The ways in which a checkpoint fails, and how all processes come to see the same one."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax

from maxengine._sharding.processes import gather

Result = TypeVar("Result")

# TensorStore's codes for stored bytes that are absent, cut short or wrong.
_BAD_BYTES = re.compile("DATA_LOSS|NOT_FOUND|OUT_OF_RANGE|.*Error decoding")
_MACHINE_FAULT = re.compile(r"os_error_code='(?!2'|ENOENT)|Input/output error")
_BAD_FILE = FileNotFoundError, IsADirectoryError, NotADirectoryError
# What Orbax raises on metadata that does not parse, or that has lost a field.
_BAD_METADATA = json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError


class CheckpointError(Exception):
    """A checkpoint could not be saved or restored."""


class CheckpointDamaged(CheckpointError):
    """A checkpoint's files are not as they were written, so an older one is worth trying."""


class StateNotFinite(CheckpointError):
    """The state holds NaN, and was not saved."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"{cause}, so it was not saved in place of a good checkpoint. Restore an earlier step."
        )
        self.cause = cause


@contextlib.contextmanager
def reporting_damage(path: object) -> Iterator[None]:
    """Reports a failure to read `path` as damage if it is known to be. All else passes.

    An outage that was taken for damage would send a run back to an older step.
    """
    try:
        yield
    except Exception as error:  # Orbax, TensorStore and gcsfs raise all kinds.
        if not _is_damage(error):
            raise
        cause = str(error).partition("\n")[0][:200]
        raise CheckpointDamaged(f"{path} is damaged ({type(error).__name__}: {cause}).") from error


def _is_damage(error: BaseException) -> bool:
    if isinstance(error, _BAD_FILE) or type(error) in _BAD_METADATA:
        return True
    if type(error) is Exception and error.__cause__ is not None:  # As Orbax wraps TensorStore's.
        error = error.__cause__
    text = str(error)
    return bool(_BAD_BYTES.match(text)) and not _MACHINE_FAULT.search(text)


def in_every_process(action: Callable[[], Result], *, attempts: int = 1) -> Result:
    """Runs `action`, and again if it failed anywhere. Returns everywhere or raises everywhere.

    Otherwise one host's passing error would leave it at an older step than the others.
    """
    for _ in range(attempts):
        error = None
        try:
            result = action()
        except Exception as caught:
            error = caught
        own = None if error is None else (isinstance(error, CheckpointDamaged), str(error))
        if not (failures := sorted(filter(None, gather(own)))):
            return result
    is_damage, message = failures[0]  # Damage only if no process has another kind of failure.
    if error is not None and isinstance(error, CheckpointDamaged) == is_damage:
        raise error
    raise (CheckpointDamaged if is_damage else CheckpointError)(message)


def in_first_process(action: Callable[[], Result]) -> Result | None:
    """Runs `action` in the first process alone. If it fails, all processes raise."""
    return in_every_process(action if jax.process_index() == 0 else lambda: None)
