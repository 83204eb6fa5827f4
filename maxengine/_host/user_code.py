"""Looks into the user's functions: which code they run, and which state they close over."""

import contextlib
import dis
import functools
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator

from flax import nnx

from maxengine._runtime.log import warn

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def _globals_read(code: types.CodeType) -> Iterator[str]:
    # Not inspect.getclosurevars, which in Python 3.11 takes `self.model` for a global `model`.
    yield from (op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _globals_read(inner)


def _captured(fn: object) -> Iterator[tuple[str, object]]:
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


def _is_users(x: type | types.FunctionType) -> bool:
    """Tells code that may be edited while it runs from that of a library."""
    module = x.__module__ or ""
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return not (
        file.startswith(_INSTALLED) or module.partition(".")[0] in ("builtins", "maxengine")
    )


def code_behind(engine_type: type, settings: Iterable[object]) -> list[tuple[object, str]]:
    """Returns the attributes that change when code that a step runs is patched or reloaded.

    They are the methods of the user's classes, and the `__code__` of those, of the functions among
    `settings`, and of the user's functions that any of them calls by name.
    """
    # These may be inherited from this package, and then patched onto the engine's class.
    hooks = "loss", "logits", "hidden_states", "project"
    attributes: dict[tuple[int, str], tuple[object, str]] = {
        (id(engine_type), name): (engine_type, name) for name in hooks
    }
    seen: dict[int, object] = {}

    def visit(x: object) -> None:
        if id(x) in seen:
            return
        seen[id(x)] = x  # Holding `x` keeps its id unique.
        if isinstance(x, types.MethodType):
            visit(x.__func__)
        elif isinstance(x, functools.partial):
            visit(x.func)
        elif isinstance(x, types.FunctionType):
            attributes[id(x), "__code__"] = x, "__code__"
            for _, used in _captured(x) if _is_users(x) else ():
                if isinstance(used, types.FunctionType) and _is_users(used):
                    visit(used)
        elif isinstance(x, type):
            bases = filter(_is_users, x.__mro__)
            for name, member in (item for base in bases for item in vars(base).items()):
                if isinstance(member, types.FunctionType) and getattr(x, name) is member:
                    attributes[id(x), name] = x, name
                if isinstance(member, types.FunctionType | staticmethod | classmethod):
                    visit(getattr(member, "__func__", member))
        elif callable(x):
            visit(type(x))

    for setting in settings:
        visit(setting)
    return list(attributes.values())


def _holds_state(x: object) -> bool:
    parts = x.values() if isinstance(x, dict) else x if isinstance(x, list | tuple) else [x]
    return any(
        isinstance(part, nnx.Variable) or (isinstance(part, nnx.Pytree) and nnx.state(part))
        for part in parts
    )


def warn_of_captured_state(loss: object) -> None:
    """Warns if `loss` closes over Variables, which jit would silently turn into constants."""
    for name, x in _captured(loss):
        if _holds_state(x):
            warn(
                f"The loss closes over {name} (a {type(x).__name__}), whose values are compiled "
                "in as constants: they get no gradient, and later changes go unseen. Use the "
                "loss's model argument, or keep it on a subclass of Engine and read it from self."
            )
            return
