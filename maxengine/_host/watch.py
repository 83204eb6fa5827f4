"""Notices, in microseconds, that any attribute anywhere in an engine was changed."""

import dataclasses
import itertools
import operator
import types
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from flax import nnx

from maxengine._device.structure import Structure
from maxengine._host.user_code import code_behind
from maxengine._runtime.graph import Graph, Path, name_of

# All that is compiled into a step, in the order in which it was met, each with its path.
Settings: TypeAlias = list[tuple[Path, object]]


def same_objects(first: Sequence[object], second: Sequence[object]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


class Watch:
    """A snapshot of which object each attribute holds, and which code each function runs.

    Comparing identities is far cheaper than flattening the graph again, and unlike comparing
    graphdefs it sees a layer replaced by another of the same kind.

    Attributes:
      settings: What a program depends on. The graphdef cannot stand in for them, because it
        shares a mutable list or config with the engine, and changes when that does.
    """

    def __init__(self, engine: object, graph: Graph, structure: Structure) -> None:
        self.settings: Settings = []
        self._tables: list[dict[str, object]] = []  # Compared with copies, which runs in C.
        self._views: list[Iterable[object]] = []  # Compared item by item, by identity.
        self._attributes: list[tuple[object, str]] = []  # Those that no view shows.
        self._leaves = {id(leaf) for leaf in graph.leaves.values()}
        self._visited: dict[int, str] = {}
        self._visit((), engine)
        code = code_behind(type(engine), [x for _, x in self.settings])
        self.settings += [(("loss",), getattr(owner, name, None)) for owner, name in code]
        self._owners, self._names = zip(*self._attributes, *code, strict=True)
        leaves = (x for name, x in graph.leaves.items() if name not in structure.names.optimizer)
        self._variables = [leaf for leaf in leaves if isinstance(leaf, nnx.Variable)]
        self.reset()

    def _visit(self, path: Path, node: object) -> None:
        if isinstance(node, nnx.Variable) or id(node) in self._leaves:
            return
        if id(node) in self._visited:  # Which container a second name stands for is a setting too.
            self.settings.append((path, f"the same as {self._visited[id(node)]}"))
            return
        children = self._open(path, node)
        self.settings.append((path, node if children is None else type(node)))
        if children is not None and not isinstance(node, tuple):
            self._visited[id(node)] = name_of(path)
        for key, child in children or ():
            self._visit((*path, key), child)

    def _open(self, path: Path, node: object) -> list[tuple[str | int, object]] | None:
        """Starts to watch a container, and returns its children. Returns None for all else."""
        if isinstance(node, nnx.Pytree | types.SimpleNamespace):
            names = sorted(name for name in vars(node) if not name.startswith("_pytree__"))
            self._tables.append(vars(node))
            self._attributes += [(node, n) for n in names if not _equality_will_do(vars(node)[n])]
            return [(name, vars(node)[name]) for name in names]
        node = node.raw_mapping if isinstance(node, nnx.State) else node
        if isinstance(node, dict):
            if path[0] == "optimizer" and all(
                isinstance(x, dict) or _equality_will_do(x) for x in node.values()
            ):
                self._tables.append(node)
            else:  # Its order may matter too.
                self._views += [node, node.values()]
            return list(node.items())
        if isinstance(node, list | set):
            # The marker is for an item that moves from the end of one list to the next list.
            self._views += [node, (object(),)]
        if isinstance(node, list | set | tuple):
            return list(enumerate(node))
        if dataclasses.is_dataclass(node) and not isinstance(node, type):
            # By field: it may have slots, or caches in its `__dict__`.
            names = [field.name for field in dataclasses.fields(node)]
            if not node.__dataclass_params__.frozen:  # type: ignore[attr-defined]
                self._attributes += [(node, name) for name in names]
            return [(name, getattr(node, name, None)) for name in names]
        return None

    def _snapshot(self) -> tuple[list[object], list[Mapping[str, object]]]:
        objects = list(itertools.chain.from_iterable(self._views))
        objects += map(getattr, self._owners, self._names, itertools.repeat(None))
        return objects, list(map(nnx.Variable.get_metadata, self._variables))

    def reset(self) -> None:
        self._objects, self._metadata = self._snapshot()
        self._copies = [table.copy() for table in self._tables]

    def changed(self) -> bool:
        objects, metadata = self._snapshot()
        if not same_objects(objects, self._objects) or metadata != self._metadata:
            return True
        try:
            return self._tables != self._copies
        except (TypeError, ValueError, RuntimeError):  # An array was among the differences.
            return True


def _equality_will_do(x: object) -> bool:
    """Returns whether whatever else compares equal to `x` would make the same step."""
    if isinstance(x, nnx.Variable):  # Comparing arrays gives no truth value, and so is noticed.
        return getattr(x.get_raw_value(), "size", 0) > 1
    return isinstance(x, int | float | str | type | None) or type(x).__eq__ is object.__eq__


def changed_setting(old: Settings, new: Settings) -> str | None:
    """Returns the name of the first setting that differs, if any does."""
    for (path, a), (other, b) in itertools.zip_longest(old, new, fillvalue=(("model",), None)):
        equal = a is b or (type(a) is type(b) and isinstance(a, int | float | str) and a == b)
        if path != other or not equal:
            return name_of(other)
    return None
