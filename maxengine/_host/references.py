"""Follows all that the user's code refers to by name, since jit would compile it in for good.

The search starts at the loss, the layers and the optimizer's schedules. It reads each function's
bytecode for expressions such as `cfg.weights["kl"]`, and follows them as far as they go. The value
at the end is used in some unknown way, so all of a container counts, and of any other object each
attribute that some function reads.
"""

import collections
import functools
import inspect
import operator
import os
import sys
import sysconfig
import types
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized

import numpy as np
from flax import nnx

from maxengine._host.bytecode import read_bytecode
from maxengine._numerics.norm import PyTree

# A library that is taken for the user's code takes a minute to search, and slows every step.
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_FOLDERS_OF_LIBRARIES = {"site-packages", "dist-packages"}
# These count wherever they are, since containers install them from source.
_LIBRARIES = {"maxengine", "jax", "jaxlib", "flax", "optax", "numpy", "transformers"}
_CONTAINERS = list, tuple, set, frozenset, dict
# Code that uses only these does not depend on what a container or an array holds.
_BLIND_TO_CONTENTS = {"shape", "dtype", "ndim", "size", "append", "extend", "add", "__setitem__"}


class References:
    """Finds what a step's code reads outside its arguments.

    Args:
      held: Pairs of a name and a value in the engine. Unless the name is None, the value is
        searched only if some function reads an attribute of that name.

    Attributes:
      places: A function that reads each global, cell, attribute or entry, and its name in the code.
      values: Each value whose contents count, with its name.
      sized: Each container of which only the length counts, with its name.
    """

    def __init__(self, engine_type: type, loss_fn: object, held: Sequence[PyTree]) -> None:
        self.places: dict[tuple[int, object], tuple[Callable[[], object], str]] = {}
        self.values: list[tuple[object, str]] = []
        self.sized: list[tuple[Sized, str]] = []
        self.attributes = {"__call__": None}  # The names that any function reads as attributes.
        self._objects: list[tuple[object, str]] = []  # The user's objects that are passed around.
        self._seen: dict[object, object] = {}  # Holding each object keeps its id unique.
        self._hooks: tuple[str, ...] = engine_type.traced_methods  # type: ignore[attr-defined]
        self._queue = collections.deque([(loss_fn, "loss_fn")])
        self._roots = {id(loss_fn), *(id(getattr(engine_type, hook, None)) for hook in self._hooks)}
        for hook in self._hooks:  # These may be inherited from this package, and then be patched.
            self._use(self._attribute(engine_type, hook, hook), hook)
        while self._queue:
            while self._queue:
                self._search(*self._queue.popleft())
            self._queue += [(x, "loss_fn") for key, x in held if not key or key in self.attributes]
            held = [(key, x) for key, x in held if key and key not in self.attributes]
            for owner, name in self._objects:
                for key in [key for key in self.attributes if _has_static(owner, key)]:
                    self._use(self._attribute(owner, key, f"{name}.{key}"), f"{name}.{key}")

    def _is_new(self, x: object, purpose: str = "") -> bool:
        # Each reading of a method makes a new object.
        key = purpose, *map(id, (x.__func__, x.__self__) if inspect.ismethod(x) else (x,))
        is_new = key not in self._seen
        self._seen.setdefault(key, x)
        return is_new

    def _place(self, read: Callable[..., object], owner: object, key: object, name: str) -> object:
        default = (None,) if read is getattr else ()
        reader = functools.partial(read, owner, key, *default)
        value = reader()
        if not isinstance(value, types.ModuleType):
            self.places.setdefault((id(owner), key), (reader, name))
        return value

    def _attribute(self, owner: object, key: str, name: str) -> object:
        """Follows `owner.key` without running any of the user's code."""
        cls = owner if isinstance(owner, type) else type(owner)
        if cls is not owner and hasattr(owner, "__dict__"):
            own = self._place(dict.get, vars(owner), key, name)
            if key in vars(owner):
                return own
        value = inspect.getattr_static(owner, key, None)
        if isinstance(value, types.MemberDescriptorType) and cls is not owner:  # It has slots.
            return self._place(getattr, owner, key, name)
        if isinstance(value, classmethod):
            return types.MethodType(value.__func__, cls)
        self._watch_class_attribute(cls, key, name)
        function = value.fget if isinstance(value, property) else value
        is_method = isinstance(function, types.FunctionType) and cls is not owner
        return types.MethodType(function, owner) if is_method else function  # type: ignore[arg-type]

    def _watch_class_attribute(self, cls: type, key: str, name: str) -> None:
        for base in cls.__mro__:  # Not by getattr, which may bind a new method each time.
            if _is_users(base) or key in self._hooks:
                reader = functools.partial(vars(base).get, key)
                self.places.setdefault((id(base), key), (reader, name))
            if key in vars(base):
                return

    def _follow(self, value: PyTree, name: str, path: Sequence[tuple[str, PyTree]]) -> None:
        """Follows one expression from the value of the name with which it starts."""
        for kind, key in path:
            if kind == "attribute" and isinstance(value, (*_CONTAINERS, np.ndarray)):
                if key == "__len__":
                    return self.sized.append((value, name))
                if key in _BLIND_TO_CONTENTS:
                    return None
            is_sequence = isinstance(value, list | tuple)
            has_attributes = is_users_object(value) and not isinstance(value, _CONTAINERS)
            if kind == "attribute" and has_attributes:
                name = f"{name}.{key}"
                owner, value = value, self._attribute(value, key, name)
                if not _has_static(owner, key) and _has_static(owner, "__getattr__"):
                    self._use(self._attribute(owner, "__getattr__", name), name)
            elif kind == "index" and isinstance(value, dict):
                value = self._place(dict.get, value, key, name := f"{name}[{key!r}]")
            elif kind == "index" and is_sequence and key in range(-len(value), len(value)):
                value = self._place(operator.getitem, value, key, name := f"{name}[{key}]")
            else:
                break
        return self._use(value, name)

    def _use(self, value: object, name: str) -> None:
        if not isinstance(value, str | int | float | None) and self._is_new(value, "used"):
            if not inspect.ismethod(value):
                self.values.append((value, name))
            self._queue.append((value, name))

    def _search(self, x: object, name: str) -> None:
        """Looks inside a value for more code and more values."""
        if isinstance(x, nnx.Variable | str | int | float | None) or not self._is_new(x):
            return
        parts: Iterable[object] = ()
        if isinstance(x, types.FunctionType | types.MethodType):
            self._read_code(x, name)
        elif isinstance(x, functools.partial):
            parts = x.func, x.args, x.keywords
        elif isinstance(x, staticmethod):
            parts = [x.__func__]
        elif isinstance(x, nnx.State):
            parts = [x.raw_mapping]
        elif isinstance(x, _CONTAINERS):
            parts = x.values() if isinstance(x, dict) else x
        elif isinstance(x, nnx.Pytree):  # Its attributes are all watched, but not its code.
            nodes = [node for _, node in nnx.iter_graph(x, graph=True)]
            self._queue += [(node if callable(node) else type(node), name) for node in nodes]
        elif is_users_object(x):
            self._objects.append((x, name))
            self._read_methods(x, name)
        self._queue.append((type(x), name))
        wrapped = inspect.getattr_static(x, "__wrapped__", None)  # As under jit or remat.
        for part in *parts, wrapped:
            self._use(part, name)

    def _read_methods(self, cls: PyTree, name: str) -> None:
        """Watches every method's code, since a library may call any, and `super()` a base's."""
        for base in filter(_is_users, getattr(cls, "__mro__", ())):
            self._queue.append((base, name))
            for key, member in vars(base).items():
                if isinstance(member, types.FunctionType):
                    self._place(getattr, member, "__code__", key)
                    self._watch_class_attribute(cls, key, key)
                    if key in self._hooks and any(
                        id(getattr(cls, x, None)) in self._roots for x in self._hooks
                    ):
                        self._use(member, key)

    def _read_code(self, callable_: types.FunctionType | types.MethodType, name: str) -> None:
        fn, instance = callable_, None
        if isinstance(fn, types.MethodType):
            fn, instance = fn.__func__, fn.__self__  # type: ignore[assignment]
        if not isinstance(fn, types.FunctionType):
            return self._use((fn, instance), name)
        code = fn.__code__
        cells = dict(zip(code.co_freevars, fn.__closure__ or (), strict=True))
        cells = {key: x for key, x in cells.items() if key != "__class__" and _is_filled(x)}
        is_ours = (fn.__module__ or "").startswith("maxengine.")
        if is_ours or not (_is_users(fn) or id(fn) in self._roots):
            # A library's code does not change, but may hold the user's, as optax holds a schedule.
            held = [instance, *(cell.cell_contents for cell in cells.values())]
            return self._queue.extend((x, name) for x in _callables_in(held))
        self._place(getattr, fn, "__code__", fn.__name__)
        defaults = self._place(getattr, fn, "__defaults__", "a default argument")
        for each in defaults, fn.__kwdefaults__:
            self._use(each, "a default argument")
        self_name = code.co_varnames[0] if instance is not None and code.co_argcount else None
        if self_name is None or "super" in code.co_names:
            self._use(instance, name)
        expressions, attributes = read_bytecode(code)
        self.attributes |= dict.fromkeys(attributes)
        for scope, key, path in expressions:
            if scope == "global" and key in fn.__globals__:
                self._follow(self._place(dict.get, fn.__globals__, key, key), key, path)
            elif scope == "cell" and key in cells:
                self._follow(self._place(getattr, cells[key], "cell_contents", key), key, path)
            elif scope != "global" and key == self_name:
                self._follow(instance, key, path)
        return None


def _callables_in(values: Iterable[object], depth: int = 3) -> Iterator[object]:
    for x in values:
        if depth and isinstance(x, list | tuple | dict):
            yield from _callables_in(x.values() if isinstance(x, dict) else x, depth - 1)
        elif depth and type(x).__module__.startswith("optax") and hasattr(x, "__dict__"):
            yield from _callables_in(vars(x).values(), depth - 1)
        elif callable(x) and not isinstance(x, nnx.Pytree | type):
            yield x


def _has_static(owner: object, key: str) -> bool:
    return inspect.getattr_static(owner, key, _has_static) is not _has_static


def _is_filled(cell: types.CellType) -> bool:
    return cell != types.CellType()


def is_users_object(x: object) -> bool:
    """Returns whether to follow attributes. Of a library's objects, only namespaces count."""
    if isinstance(x, type | types.ModuleType):
        return _is_users(x)
    is_namespace = isinstance(x, types.SimpleNamespace) or type(x).__module__ == "argparse"
    return not isinstance(x, nnx.Pytree | nnx.Variable) and (is_namespace or _is_users(type(x)))


def _is_users(x: type | types.FunctionType | types.ModuleType) -> bool:
    """Tells code that may be edited while it runs from that of a library."""
    module = x.__name__ if isinstance(x, types.ModuleType) else x.__module__ or ""
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    package = module.partition(".")[0]
    if package in _LIBRARIES or package in sys.builtin_module_names:
        return False
    folders = file.split(os.sep)
    return _FOLDERS_OF_LIBRARIES.isdisjoint(folders) and not file.startswith(_STANDARD_LIBRARY)
