"""Follows, by name, all that the user's code refers to, since jit would compile it in for good.

The rule: from the loss and each layer's `__call__`, follow every closure cell and global that the
code reads, and in whatever those hold, every attribute or key whose name the code mentions.
"""

import collections
import dis
import functools
import inspect
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from flax import nnx

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_HOOKS = "loss", "logits", "hidden_states", "project"
LONGEST = 256  # A longer list or dict is data, and is not searched for modules or functions.


class Reference(NamedTuple):
    """A place that the code reads.

    Attributes:
      owner, key: It is `owner[key]` if the owner is a dict, and otherwise that attribute.
      name: What the code calls it.
      is_in_helper: Whether a function reads it whose trace JAX may have cached by itself.
    """

    owner: object
    key: str
    name: str
    is_in_helper: bool

    def value(self) -> object:
        if isinstance(self.owner, dict):
            return self.owner.get(self.key)
        return getattr(self.owner, self.key, None)


class References:
    """Finds the places that a step's code reads, given all that its engine holds.

    Attributes:
      found: Those places.
      tables: The dicts, and those of objects, in which a name that it mentions may yet appear.
    """

    def __init__(self, engine_type: type, loss_fn: object, held: Iterable[object]) -> None:
        self.found: dict[tuple[int, str], Reference] = {}
        self.tables: dict[int, dict] = {}
        self._methods: dict[tuple[int, str], Reference] = {}  # Watched, and not followed.
        self._names: dict[str, bool] = dict.fromkeys(["__call__", *_HOOKS], False)
        self._holders: dict[int, tuple[object, str, bool]] = {}
        self._seen: dict[int, object] = {}  # Holding each object keeps its id unique.
        self._queue: collections.deque[tuple[object, str, bool]] = collections.deque()
        self._roots = {id(loss_fn), *(id(getattr(engine_type, hook, None)) for hook in _HOOKS)}
        for hook in _HOOKS:  # These may be inherited from this package, and then be patched.
            self._add(engine_type, hook, hook, False)
        self._queue += [(x, "loss_fn", False) for x in [loss_fn, *held]]
        while self._queue:
            while self._queue:
                self._visit(*self._queue.popleft())
            for holder in list(self._holders.values()):
                self._follow_names_in(*holder)
        self.found = self._methods | self.found

    def _add(self, owner: object, key: str, name: str, is_in_helper: bool) -> None:
        if (id(owner), key) in self.found:
            return
        reference = Reference(owner, key, name, is_in_helper)
        value = reference.value()
        if not isinstance(value, types.ModuleType):
            self.found[id(owner), key] = reference
        if id(value) not in self._seen:
            self._queue.append((value, name, is_in_helper))

    def _visit(self, x: object, name: str, is_in_helper: bool) -> None:
        if id(x) in self._seen or isinstance(x, nnx.Variable | str | int | float | None):
            return
        self._seen[id(x)] = x
        parts: Iterable[object] = ()
        if isinstance(x, types.MethodType):
            parts = x.__func__, x.__self__
        elif isinstance(x, functools.partial):
            parts = [x.func]
            self._add(x, "args", name, is_in_helper)
            for key in x.keywords:
                self._add(x.keywords, key, key, is_in_helper)
        elif isinstance(x, staticmethod | classmethod):
            parts = [x.__func__]
        elif isinstance(x, property):
            parts = [x.fget]
        elif isinstance(x, types.FunctionType):
            self._visit_function(x, is_in_helper)
        elif isinstance(x, type | types.ModuleType):
            if _is_users(x):
                self._holders[id(x)] = x, name, is_in_helper
                self._watch_methods(x)
        elif isinstance(x, dict | types.SimpleNamespace) or _is_plain_object(x):
            self._holders[id(x)] = x, name, is_in_helper
        if isinstance(x, list | tuple | dict) and len(x) <= LONGEST:
            parts = x.values() if isinstance(x, dict) else x
        if isinstance(x, nnx.Pytree):
            parts = [type(node) for _, node in nnx.iter_graph(x, graph=True)]
        self._queue += [(part, name, is_in_helper) for part in (*parts, type(x))]
        wrapped = inspect.getattr_static(x, "__wrapped__", None)  # Such as under jit or remat.
        if wrapped is not None:
            self._queue.append((wrapped, name, True))

    def _visit_function(self, fn: types.FunctionType, is_in_helper: bool) -> None:
        self.found[id(fn), "__code__"] = Reference(fn, "__code__", fn.__name__, is_in_helper)
        is_ours = (fn.__module__ or "").startswith("maxengine.")
        if is_ours or not (_is_users(fn) or id(fn) in self._roots):
            return
        is_method = "." in fn.__qualname__.rpartition("<locals>.")[2]
        is_helper = is_in_helper or not (is_method or id(fn) in self._roots)
        for name in _names_in(fn.__code__):
            self._names[name] = self._names.get(name, False) or is_helper
        for name in _globals_read(fn.__code__):
            if name in fn.__globals__:
                self._add(fn.__globals__, name, name, is_helper)
        for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
            if name != "__class__" and _is_filled(cell):
                self._add(cell, "cell_contents", name, is_helper)
        if fn.__defaults__:
            self._add(fn, "__defaults__", "a default argument", is_helper)
        for key in fn.__kwdefaults__ or ():
            self._add(fn.__kwdefaults__, key, key, is_helper)

    def _watch_methods(self, cls: object) -> None:
        """A library may call any of them, so all are watched for new code."""
        for base in filter(_is_users, getattr(cls, "__mro__", ())):
            for name, member in vars(base).items():
                if isinstance(member, types.FunctionType):
                    self.found.setdefault(
                        (id(member), "__code__"), Reference(member, "__code__", name, False)
                    )
                    self._methods[id(cls), name] = Reference(cls, name, name, False)

    def _follow_names_in(self, holder: object, path: str, is_in_helper: bool) -> None:
        if isinstance(holder, type):
            for base in filter(_is_users, holder.__mro__):  # An overridden method may be called.
                for name in [name for name in vars(base) if name in self._names]:
                    self._queue_once(vars(base)[name], name, is_in_helper)
                    if not isinstance(vars(base)[name], classmethod):  # It is bound anew each time.
                        self._add(holder, name, name, is_in_helper or self._names[name])
            return
        table = holder if isinstance(holder, dict) else getattr(holder, "__dict__", None)
        if table is not None and not isinstance(holder, types.ModuleType):
            self.tables[id(table)] = table
        for name, by_helper in self._names.items():
            if table is not None and name in table:
                self._add(table, name, f"{path}.{name}", is_in_helper or by_helper)
            elif name in getattr(type(holder), "__slots__", ()):
                self._add(holder, name, f"{path}.{name}", is_in_helper or by_helper)

    def _queue_once(self, x: object, name: str, is_in_helper: bool) -> None:
        if isinstance(x, types.FunctionType | classmethod) and id(x) not in self._seen:
            self._queue.append((x, name, is_in_helper))


def _is_filled(cell: types.CellType) -> bool:
    try:
        _ = cell.cell_contents
    except ValueError:
        return False
    return True


def _code_within(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _code_within(inner)


@functools.lru_cache(4096)
def _globals_read(code: types.CodeType) -> list[str]:
    # Not inspect.getclosurevars, which in Python 3.11 takes `self.model` for a global `model`.
    instructions = (op for each in _code_within(code) for op in dis.get_instructions(each))
    return [op.argval for op in instructions if op.opname == "LOAD_GLOBAL"]


def _names_in(code: types.CodeType) -> Iterator[str]:
    """Yields the attributes and the strings that some code mentions."""
    for each in _code_within(code):
        yield from each.co_names
        yield from (constant for constant in each.co_consts if isinstance(constant, str))


def _is_plain_object(x: object) -> bool:
    """NNX objects are watched whole. Of a library's others, only argparse's hold settings."""
    is_namespace = type(x).__module__ == "argparse"
    return not isinstance(x, nnx.Pytree) and (is_namespace or _is_users(type(x)))


def _is_users(x: type | types.FunctionType | types.ModuleType) -> bool:
    """Tells code that may be edited while it runs from that of a library."""
    module = x.__name__ if isinstance(x, types.ModuleType) else x.__module__ or ""
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    package = module.partition(".")[0]
    is_library = package == "maxengine" or package in sys.builtin_module_names
    return not (is_library or file.startswith(_INSTALLED))
