"""Notices quickly that anything in an engine, or that its loss refers to, has changed."""

import dataclasses
import itertools
import operator
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias, TypeGuard

import jax
import numpy as np
from flax import nnx

from maxengine._device.structure import Structure
from maxengine._host.binding import Bindable
from maxengine._host.references import LONGEST, References
from maxengine._runtime.graph import Graph, Path, is_variable, name_of

# All that is compiled into a step, in the order in which it was met, each with its path.
Settings: TypeAlias = list[tuple[Path, object]]
# The paths of what the code refers to outside the engine start with one of these.
OUTSIDE, IN_A_HELPER = "<outside>", "<in a helper>"
_LARGEST_ARRAY = 16 * 1024  # In bytes. Comparing a larger one at every step would cost too much.


def same_objects(first: Sequence[object], second: Sequence[object]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


class Watch:
    """A snapshot of which object each attribute holds, and which code each function runs.

    Comparing identities is far cheaper than flattening the graph again, and unlike comparing
    graphdefs it sees a layer replaced by another of the same kind.

    Attributes:
      settings: What a program depends on. The graphdef cannot stand in for them, because it
        shares a mutable list or config with the engine, and changes when that does.
      out_of_reach: The leaves that steps rewrite and that the code could read from outside, each
        with the name under which it could.
    """

    def __init__(self, engine: Bindable, graph: Graph, structure: Structure) -> None:
        self.settings: Settings = []
        self._tables: list[dict[str, object]] = []  # Compared with copies, which runs in C.
        self._views: list[Iterable[object]] = []  # Compared item by item, by identity.
        self._attributes: list[tuple[object, str]] = []  # Those that no view shows.
        self._entries: list[tuple[dict, str]] = []  # Globals, and keys that the code mentions.
        self._constants: list[nnx.Variable] = []  # Variables whose values are compiled in.
        self._arrays: list[np.ndarray] = []  # Small ones, which may be written to in place.
        self._leaves = {id(leaf) for leaf in graph.leaves.values()}
        self._visited: dict[int, str] = {}
        self._visit((), engine)
        self._arrays += [x for x in graph.leaves.values() if _is_small_array(x)]
        self._follow_references(engine, graph, structure)
        self._owners, self._names = zip(*self._attributes, strict=True)
        self._dicts, self._keys = [x for x, _ in self._entries], [x for _, x in self._entries]
        leaves = (x for name, x in graph.leaves.items() if name not in structure.names.optimizer)
        self._variables = [leaf for leaf in leaves if isinstance(leaf, nnx.Variable)]
        self.reset()

    def _follow_references(self, engine: Bindable, graph: Graph, structure: Structure) -> None:
        names = structure.names
        kept = (names.frozen.keys() | names.statistics.keys()) - set(structure.batch_stats)
        moving = {id(leaf): name for name, leaf in graph.leaves.items() if name not in kept}
        self.out_of_reach: dict[str, str] = {}
        held = [x for _, x in self.settings]
        references = References(type(engine), engine.loss_fn, held)
        self._growing = list(references.tables.values())
        for reference in references.found.values():
            owner, key, name, is_in_helper = reference
            places: list = self._entries if isinstance(owner, dict) else self._attributes
            places.append((owner, key))
            path, value = (IN_A_HELPER if is_in_helper else OUTSIDE, name), reference.value()
            self._note_value(path, value)
            for node in _nnx_objects_in(value):
                if not isinstance(node, nnx.Variable):
                    self._visit(path, node)
                leaves = Graph(None, node).leaves.values()
                for variable in (x for x in leaves if isinstance(x, nnx.Variable)):
                    if id(variable) in moving:
                        self.out_of_reach[moving[id(variable)]] = name
                    else:
                        self._constants.append(variable)
                        self._note_value(path, variable.get_raw_value())

    def _note_value(self, path: Path, value: object) -> None:
        self.settings.append((path, value))
        if _is_small_array(value):
            self._arrays.append(value)
            self.settings.append((path, value.tobytes()))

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

    def _snapshot(self) -> tuple[list[object], list[object]]:
        """Returns what is compared by identity, and what by equality."""
        objects = list(itertools.chain.from_iterable(self._views))
        objects += map(getattr, self._owners, self._names, itertools.repeat(None))
        objects += map(dict.get, self._dicts, self._keys)
        objects += map(nnx.Variable.get_raw_value, self._constants)
        contents: list[object] = list(map(nnx.Variable.get_metadata, self._variables))
        contents += map(np.ndarray.tobytes, self._arrays)
        contents += map(len, self._growing)
        return objects, contents

    def reset(self) -> None:
        self._objects, self._contents = self._snapshot()
        self._copies = [table.copy() for table in self._tables]

    def changed(self) -> bool:
        try:
            objects, contents = self._snapshot()
        except ValueError:  # A closure's variable has been deleted.
            return True
        if not same_objects(objects, self._objects) or contents != self._contents:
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


def _is_small_array(x: object) -> TypeGuard[np.ndarray]:
    return isinstance(x, np.ndarray) and x.nbytes <= _LARGEST_ARRAY


def _nnx_objects_in(x: object, depth: int = 3) -> Iterator[nnx.Pytree | nnx.Variable]:
    if isinstance(x, nnx.Pytree | nnx.Variable):
        yield x
    elif isinstance(x, nnx.State):
        yield from filter(is_variable, jax.tree.leaves(x, is_leaf=is_variable))
    elif depth and isinstance(x, list | tuple | dict) and len(x) <= LONGEST:
        for part in x.values() if isinstance(x, dict) else x:
            yield from _nnx_objects_in(part, depth - 1)


def changed_settings(old: Settings, new: Settings) -> Iterator[Path]:
    """Yields the path of each setting that differs."""
    for (path, a), (other, b) in itertools.zip_longest(old, new, fillvalue=(("model",), None)):
        is_plain = type(a) is type(b) and isinstance(a, int | float | str | bytes)
        if path != other or not (a is b or (is_plain and a == b)):
            yield other
