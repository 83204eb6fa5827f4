"""Notices, in microseconds, that any attribute anywhere in an engine was changed."""

import dataclasses
import itertools
import operator
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from flax import nnx

from maxengine._device.graph import Graph, Path, Role, name_of, named


def same_objects(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


class _Fields(Mapping[str, Any]):
    """A live view of a dataclass's fields. It may have slots, or caches in its `__dict__`."""

    def __init__(self, config: Any) -> None:
        self._config, self._names = config, [f.name for f in dataclasses.fields(config)]

    def __getitem__(self, name: str) -> Any:
        return getattr(self._config, name, None)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _container(node: Any) -> Any:
    """Returns the mapping or sequence that holds the children of `node`, or None."""
    if isinstance(node, nnx.State):
        return node.raw_mapping
    if isinstance(node, dict | list | tuple | set):
        return node
    if isinstance(node, nnx.Pytree | types.SimpleNamespace):
        return vars(node)
    return _Fields(node) if dataclasses.is_dataclass(node) and not isinstance(node, type) else None


def _views(node: Any, children: Any) -> list[Iterable[Any]]:
    """Returns live views that, chained with those of other nodes, show any change in `node`."""
    params = getattr(node, "__dataclass_params__", None)
    if isinstance(children, tuple) or (isinstance(children, _Fields) and params and params.frozen):
        return []
    if not isinstance(children, Mapping):
        return [children, (object(),)]  # Or moving an item to the next list could go unseen.
    is_layer = isinstance(node, nnx.Pytree) and not isinstance(node, Mapping)
    return [children.values()] if is_layer else [children.values(), children.keys()]


def _items(node: Any, children: Any) -> Iterable[tuple[Any, Any]]:
    """Returns the children that matter, which Flax's bookkeeping does not."""
    if isinstance(node, nnx.Pytree):
        return [item for item in children.items() if not item[0].startswith("_pytree__")]
    return children.items() if isinstance(children, Mapping) else enumerate(children)


class Watch:
    """A snapshot of which object each attribute holds.

    Comparing identities is far cheaper than flattening the graph again, and unlike comparing
    graphdefs it sees a layer replaced by another of the same kind.

    Attributes:
      settings: The attributes that are compiled into a step, by path. The graphdef cannot stand
        in for them, because it shares a mutable list or config with the engine.
    """

    def __init__(self, graph: Graph, roles: dict[str, Role]) -> None:
        self.settings: dict[Path, Any] = {}
        self._views: list[Iterable[Any]] = []
        self._visited = {id(leaf) for leaf in graph.leaves.values()}
        self._visit((), graph.engine)
        readable = (graph.leaves[n] for n in named(roles, *set(Role) - {Role.OPTIMIZER}))
        self._variables = [leaf for leaf in readable if isinstance(leaf, nnx.Variable)]
        self.reset()

    def _visit(self, path: Path, node: Any) -> None:
        if (children := _container(node)) is None:
            if id(node) not in self._visited and not isinstance(node, nnx.Variable):
                self.settings[path] = node
        elif id(node) not in self._visited:
            self._visited.add(id(node))
            self._views += _views(node, children)
            for key, child in _items(node, children):
                self._visit((*path, key), child)

    def _snapshot(self) -> tuple[list[Any], list[Any]]:
        objects = list(itertools.chain.from_iterable(self._views))
        return objects, list(map(nnx.Variable.get_metadata, self._variables))

    def reset(self) -> None:
        self._objects, self._metadata = self._snapshot()

    def changed(self) -> bool:
        objects, metadata = self._snapshot()
        return not same_objects(objects, self._objects) or metadata != self._metadata


def changed_setting(old: dict[Path, Any], new: dict[Path, Any]) -> str | None:
    """Returns the name of a setting that differs, if any does."""
    missing = object()
    for path in old | new:
        a, b = old.get(path, missing), new.get(path, missing)
        if not (a is b or (type(a) is type(b) and isinstance(a, int | float | str) and a == b)):
            return name_of(path)
    return None
