"""Saves and restores any NNX object, such as all the engines and target networks of an agent."""

import collections
import dataclasses
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from maxengine._checkpoint.contents import Contents
from maxengine._checkpoint.errors import CheckpointError
from maxengine._checkpoint.restoring import restore_graph, sharding_of
from maxengine._checkpoint.saving import Saver
from maxengine._checkpoint.store import PathLike
from maxengine._device.graph import Graph, from_owner, name_of
from maxengine._device.guards.skip_state import SkipState
from maxengine._device.state import State
from maxengine._device.structure import Structure
from maxengine._host import calls
from maxengine._host.arrays import shardings_of
from maxengine._numerics.checks import whole_number
from maxengine._numerics.norm import PyTree

if TYPE_CHECKING:
    from maxengine._engine import Engine

_saver = Saver()  # A node may be a plain dict, which has nowhere to keep one.
_last_nest: list[weakref.ref] = []  # The modules that it last saved or restored.


def save(
    directory: PathLike,
    node: PyTree,
    *,
    step: int,
    extra: PyTree = None,
    keep: int | None = None,
    overwrite: bool = False,
) -> None:
    """Saves all the state of an NNX object as one atomic checkpoint, and waits for the write.

    >>> agent = {"critic": engine, "target": engine.copy_model()}
    >>> save("agent", agent, step=100, extra={"episodes": 7})
    >>> restore("agent", agent)
    {'episodes': 7}

    Args:
      directory: A path on a local or shared file system, or a gs:// URL.
      node: A module, an engine (vmapped or not), or any nest of them and of Variables.
      step: The number to save it under.
      extra: JSON data for `restore` to return. Plain numbers in `node` are not saved.
      keep: How many of the latest checkpoints to keep. By default all.
      overwrite: Whether to delete later steps, and another run's copy of this one.
    """
    calls.refuse_transform("save", "Call it outside.")
    step, (graph, engines) = whole_number("step", step, minimum=0), _open(node)
    for engine in engines.values():
        engine._host.check_alive()
        calls.refuse_pending(engine, "save")
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(graph.values())):
        raise CheckpointError("This object holds shapes and no values. Restore it first.")
    values = {name: _on_device(name, value) for name, value in graph.values().items()}
    learned = {n for n, x in graph.leaves.items() if isinstance(x, nnx.Param | nnx.OptState)}
    contents = Contents(
        graph, values, weights=_trained(graph, engines), learned=learned, frozen=learned
    )
    _saver.save(directory, step, contents, extra, keep, overwrite)
    _saver.wait()


def restore(
    directory: PathLike, node: PyTree, *, step: int | None = None, missing_ok: bool = False
) -> PyTree:
    """Loads what `save` wrote into an object that was built alike. See `save` for an example.

    Args:
      directory: What was given to `save`.
      node: The object to fill, in place. On an error it is unchanged.
      step: By default the latest that is undamaged.
      missing_ok: Whether to return None, and not raise, if there is no such checkpoint.

    Returns:
      The checkpoint's `extra`.
    """
    calls.refuse_transform("restore", "Call it outside.")
    graph, engines = _open(node)
    by_leaf: dict[int, PyTree] = {}
    for engine in engines.values():
        if engine.mesh is not None and not engine.step.ndim:
            own = Graph.of(engine)
            layouts = shardings_of(Structure.of(engine, own), own)
            by_leaf |= {id(leaf): layouts[name] for name, leaf in own.leaves.items()}
    shardings = {
        name: by_leaf.get(id(graph.leaves[name])) or jax.tree.map(sharding_of, value)
        for name, value in graph.values().items()
    }
    return restore_graph(_saver, graph, shardings, engines, directory, step, missing_ok)


def _open(node: PyTree) -> tuple[Graph, dict[str, "Engine"]]:
    """Returns the node's leaves, and its engines by the prefix of their leaves' names."""
    graph = Graph.of(node) if _is_engine(node) else Graph(None, node)
    nodes = [(from_owner(p), x) for p, x in nnx.iter_graph(graph.roots, graph=True) if p]
    holders = {path for path, x in nodes if isinstance(x, nnx.Pytree)}
    for name, path in graph.paths.items():
        is_held = any(path[:end] in holders for end in range(len(path)))
        if not (is_held or isinstance(graph.leaves[name], nnx.Variable)):
            raise TypeError(
                f"{name or 'The object'} is a bare array in a plain container, which restore "
                "could not replace. Put it in an nnx.Variable."
            )
    saved = set(map(id, graph.leaves.values()))
    for path, x in nodes:
        is_outside = not any(path[:end] in holders for end in range(len(path) + 1))
        if is_outside and not isinstance(x, Mapping | list | tuple) and _hides_state(x, saved):
            raise TypeError(
                f"{name_of(path) or 'The object'} is a {type(x).__name__}, whose NNX state would "
                "be left out. Put that in a dict, a list or an nnx.Module."
            )
    _note_nest([x for _, x in nodes if isinstance(x, nnx.Pytree)])
    if not graph.leaves:
        raise TypeError(f"This {type(node).__name__} holds no NNX state. Pass a dict of modules.")
    return graph, {f"{name_of(p)}." if p else "": x for p, x in nodes if _is_engine(x)}


def _hides_state(x: object, saved: set[int], depth: int = 4) -> bool:
    """Returns whether an object that NNX does not open holds Variables that are not `saved`."""
    if isinstance(x, nnx.Variable | nnx.Pytree):
        return not saved.issuperset(map(id, Graph(None, x).leaves.values()))
    if isinstance(x, Mapping | list | tuple | set | collections.deque):
        parts = x.values() if isinstance(x, Mapping) else x
    elif dataclasses.is_dataclass(x):
        parts = [getattr(x, field.name, None) for field in dataclasses.fields(x)]
    else:
        parts = getattr(x, "__dict__", {}).values()
    return depth > 0 and any(_hides_state(part, saved, depth - 1) for part in parts)


def _note_nest(modules: list[nnx.Pytree]) -> None:
    """A nest that shares no module with the last is another run, and may not replace its steps."""
    if {id(ref()) for ref in _last_nest}.isdisjoint(map(id, modules)):
        _saver.disown()
    _last_nest[:] = map(weakref.ref, modules)


def _on_device(name: str, value: PyTree) -> PyTree:
    def convert(x: PyTree) -> jax.Array:
        array = jnp.asarray(x)
        if isinstance(x, np.ndarray) and x.dtype.kind in "iu" and not np.array_equal(x, array):
            raise ValueError(
                f"{name} holds integers that do not fit in 32 bits, and would come back as other "
                "numbers. Split it in two, or set jax_enable_x64."
            )
        return array

    return jax.tree.map(convert, value)


def _trained(graph: Graph, engines: dict[str, "Engine"]) -> set[str]:
    """Returns the names of the weights that any of the engines trains."""
    trained: set[int] = set()
    for engine in engines.values():
        own = Graph.of(engine)
        trained |= {id(own.leaves[name]) for name in State.of(own, engine.optimizer.wrt).weights}
    return {name for name, leaf in graph.leaves.items() if id(leaf) in trained}


def _is_engine(node: object) -> bool:
    return isinstance(node, nnx.Pytree) and isinstance(vars(node).get("skip_state"), SkipState)
