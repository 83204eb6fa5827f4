"""Saves and restores any NNX object, such as all the engines and target networks of an agent."""

import collections
import random
import weakref
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from maxengine._checkpoint.checkpointer import Checkpointer, Checkpointers
from maxengine._checkpoint.contents import Contents
from maxengine._checkpoint.errors import CheckpointError
from maxengine._checkpoint.paths import PathLike
from maxengine._checkpoint.reading import Reader, first_that_loads, has_step
from maxengine._checkpoint.restoring import Restoration
from maxengine._core import Core
from maxengine._host.binding import structure_of
from maxengine._host.placing import shardings_of
from maxengine._numerics.checks import check_depth, whole_number
from maxengine._numerics.norm import PyTree
from maxengine._runtime.arrays import refuse_narrowing, sharding_of
from maxengine._runtime.graph import Graph, Values, from_owner, name_of, refuse_transform
from maxengine._runtime.signals import HeldInterrupts
from maxengine._runtime.state import State

# A nest may be a new dict each time, so what it has saved is kept with the modules in it.
_OF_MODULE: dict[int, Checkpointers] = {}
# Objects that change as a program runs, and that NNX takes for constants.
_STATEFUL = collections.deque, np.random.Generator, np.random.RandomState, random.Random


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
      extra: JSON data for `restore` to return, such as counters or a NumPy generator's state.
      keep: How many of the latest checkpoints to keep. By default all.
      overwrite: Whether to delete later steps, and another run's copy of this one.
    """
    refuse_transform("save")
    step, (graph, engines) = whole_number("step", step, minimum=0), _open(node)
    for engine in engines.values():
        engine._host.check_alive()
        engine._refuse_pending("save")
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(graph.values())):
        raise CheckpointError("This object holds shapes and no values. Restore it first.")
    values = {name: _on_device(name, value) for name, value in graph.values().items()}
    learned = {n for n, x in graph.leaves.items() if isinstance(x, nnx.Param | nnx.OptState)}
    contents = Contents(
        graph, values, weights=_trained(graph, engines), learned=learned, frozen=learned
    )
    checkpointer = _checkpointer_of(graph, directory)
    checkpointer.save(step, contents, {"extra": extra, "run": None}, keep, overwrite)
    checkpointer.wait()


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
    refuse_transform("restore")
    graph, engines = _open(node)
    checkpointer = _checkpointer_of(graph, directory)
    if missing_ok and not has_step(checkpointer.store, step):
        return None
    shardings = _shardings(graph, engines)
    memories = {p: x.skip_state.initial_memories(x._options) for p, x in engines.items()}

    def verify(reader: Reader) -> Restoration:
        return Restoration(reader, graph, shardings, memories)

    restoration = first_that_loads(checkpointer.store, step, verify, checkpointer.damaged)
    with HeldInterrupts():
        for engine in engines.values():
            engine._checkpointers.wait()
        for engine in engines.values():
            engine._host.let_go()
        restoration.apply()
        for engine in engines.values():
            engine._start_over()
            engine._checkpointers.leave_all_but(checkpointer)
        checkpointer.held = restoration.manifest
    return restoration.manifest["extra"]


def _shardings(graph: Graph, engines: dict[str, Core]) -> Values:
    by_leaf: dict[int, PyTree] = {}
    for engine in engines.values():
        if engine.mesh is not None and not engine.step.ndim:
            own = Graph.of(engine)
            layouts = shardings_of(structure_of(engine, own), own)
            by_leaf |= {id(leaf): layouts[name] for name, leaf in own.leaves.items()}
    return {
        name: by_leaf.get(id(graph.leaves[name])) or jax.tree.map(sharding_of, value)
        for name, value in graph.values().items()
    }


def _open(node: PyTree) -> tuple[Graph, dict[str, Core]]:
    """Returns the node's leaves, and its engines by the prefix of their leaves' names."""
    check_depth("The object", node)
    _refuse_what_is_not_state((), node)
    graph = Graph.of(node) if isinstance(node, Core) else Graph(None, node)
    nodes = [(from_owner(p), x) for p, x in nnx.iter_graph(graph.roots, graph=True) if p]
    for path, x in nodes:
        if isinstance(x, _STATEFUL):
            raise _left_out(path, x)
    if not graph.leaves:
        raise TypeError(f"This {type(node).__name__} holds no NNX state. Pass a dict of modules.")
    return graph, {f"{name_of(p)}." if p else "": x for p, x in nodes if isinstance(x, Core)}


def _refuse_what_is_not_state(path: tuple[PyTree, ...], x: PyTree) -> None:
    if x is None or isinstance(x, nnx.Pytree | nnx.Variable):
        return
    if isinstance(x, jax.Array | np.ndarray):
        raise TypeError(
            f"{name_of(path) or 'The object'} is a bare array in a plain container, which restore "
            "could not replace. Put it in an nnx.Variable."
        )
    if not isinstance(x, Mapping | list | tuple) or jax.tree_util.all_leaves([x]):
        raise _left_out(path, x)
    for key, part in x.items() if isinstance(x, Mapping) else enumerate(x):
        _refuse_what_is_not_state((*path, key), part)


def _left_out(path: tuple[PyTree, ...], x: object) -> TypeError:
    return TypeError(
        f"{name_of(path) or 'The object'} is a {type(x).__name__}, which would be left out. Keep "
        "modules in dicts, lists and tuples, arrays in an nnx.Variable, and all else in extra."
    )


def _checkpointer_of(graph: Graph, directory: PathLike) -> Checkpointer:
    """A nest that shares no module with an earlier one may not replace that one's steps."""
    nodes = nnx.iter_graph(graph.roots, graph=True)
    modules = [x for _, x in nodes if isinstance(x, nnx.Pytree)]
    known = (_OF_MODULE[id(x)] for x in modules if id(x) in _OF_MODULE)
    checkpointers = next(known, Checkpointers())
    for module in modules:
        if id(module) not in _OF_MODULE:
            weakref.finalize(module, _OF_MODULE.pop, id(module))
        _OF_MODULE[id(module)] = checkpointers
    return checkpointers[directory]


def _on_device(name: str, value: PyTree) -> PyTree:
    def convert(x: PyTree) -> jax.Array:
        refuse_narrowing(name, x)
        array = jnp.asarray(x)
        is_numpy = isinstance(x, np.ndarray | np.generic)
        if is_numpy and x.dtype != array.dtype and not np.array_equal(x, array, equal_nan=True):
            raise ValueError(
                f"{name} holds {x.dtype} numbers that {array.dtype} would round. Convert it with "
                f'.astype("{array.dtype}"), or set jax_enable_x64.'
            )
        return array

    return jax.tree.map(convert, value)


def _trained(graph: Graph, engines: dict[str, Core]) -> set[str]:
    """Returns the names of the weights that any of the engines trains."""
    trained: set[int] = set()
    for engine in engines.values():
        own = Graph.of(engine)
        trained |= {id(own.leaves[name]) for name in State.of(own, engine.optimizer.wrt).weights}
    return {name for name, leaf in graph.leaves.items() if id(leaf) in trained}
