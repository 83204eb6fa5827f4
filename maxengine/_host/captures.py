"""Finds NNX state that a loss reaches without going through the engine."""

import contextlib
import dis
import functools
import types
from collections.abc import Iterator
from typing import Any

from flax import nnx

from maxengine._host.reporting import warn


def _globals_read(code: types.CodeType) -> Iterator[str]:
    # Not inspect.getclosurevars, which in Python 3.11 takes `self.model` for a global `model`.
    yield from (op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _globals_read(inner)


def _captured(fn: Any) -> Iterator[tuple[str, Any]]:
    """Yields the objects that `fn` holds or reads, with their names."""
    if isinstance(fn, functools.partial):
        yield from ((f"argument {index}", x) for index, x in enumerate(fn.args))
        yield from fn.keywords.items()
        yield from _captured(fn.func)
    elif isinstance(fn, types.MethodType):
        yield "self", fn.__self__
        yield from getattr(fn.__self__, "__dict__", {}).items()
        yield from _captured(fn.__func__)
    elif isinstance(fn, types.FunctionType):
        defaults = [*(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values()]
        yield from (("a default argument", x) for x in defaults)
        yield from ((name, fn.__globals__.get(name)) for name in _globals_read(fn.__code__))
        for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The cell is still empty.
                yield name, cell.cell_contents


def _holds_state(x: Any) -> bool:
    parts = x.values() if isinstance(x, dict) else x if isinstance(x, list | tuple) else [x]
    return any(
        isinstance(part, nnx.Variable) or (isinstance(part, nnx.Pytree) and nnx.state(part))
        for part in parts
    )


def warn_of_captured_state(loss: Any) -> None:
    """Warns if `loss` closes over Variables, which jit would silently turn into constants."""
    for name, x in _captured(loss):
        if _holds_state(x):
            warn(
                f"The loss closes over {name} (a {type(x).__name__}), whose values are compiled "
                "in as constants: they get no gradient, and later changes go unseen. Use the "
                "loss's model argument, or keep it on a subclass of Engine and read it from self."
            )
            return
