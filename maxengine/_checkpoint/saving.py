"""The one way to save and restore: an engine, a run, or any tree of NNX objects."""

import collections
import json
import random
import re
from collections.abc import Mapping
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from flax import nnx
from jax import Array

from maxengine._checkpoint.arrays import Entries, digests, named_arrays, storable
from maxengine._checkpoint.errors import CheckpointError, StateNotFinite
from maxengine._checkpoint.reading import Reader, available_steps, first_that_loads
from maxengine._checkpoint.restoring import Restoration
from maxengine._checkpoint.store import PathLike, Store
from maxengine._checkpoint.writing import Checkpointer, finish_writes
from maxengine._host.binding import shardings_of
from maxengine._host.interface import EngineBase, Handle
from maxengine._host.signals import HeldInterrupts
from maxengine._numerics.checks import check_depth, whole_number
from maxengine._numerics.norm import PyTree
from maxengine._sharding.placing import duplicate, refuse_narrowing, sharding_of
from maxengine._state.graph import (
    ALSO,
    Graph,
    Path,
    Values,
    is_abstract,
    is_key,
    is_variable,
    name_of,
    notes_on,
    read,
    refuse_transform,
)
from maxengine._state.state import State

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
      node: A module, an engine (vmapped or not), or any tree of them and of Variables.
      step: The number to save it under.
      extra: JSON data for `restore` to return, such as counters or a NumPy generator's state.
      keep: How many of the latest checkpoints to keep. By default all.
      overwrite: Whether to delete later steps, and another run's copy of this one.
    """
    refuse_transform("save")
    _refuse_what_would_be_lost(node)
    step, saveable = whole_number("step", step, minimum=0), Saveable(node)
    saveable.save(directory, step, extra, True, keep=keep, overwrite=overwrite).wait()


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
    _refuse_what_would_be_lost(node)
    return Saveable(node).restore(directory, step, missing_ok)


def checkpointers_of(owner: object) -> dict[epath.Path, Checkpointer]:
    return notes_on(owner).setdefault("checkpointers", {})


def wait_for_saves(owner: object) -> None:
    """Finishes every write, and raises if one of `owner`'s has failed."""
    finish_writes()
    for checkpointer in checkpointers_of(owner).values():
        if not checkpointer.is_in_fit:
            checkpointer.wait()


class Saveable:
    """An object to save or restore, together with the objects in a run's `also`.

    Attributes:
      engines: The engines among them, by the prefix of their leaves' names.
    """

    def __init__(self, node: PyTree, also: Mapping[str, PyTree] | None = None) -> None:
        is_engine = isinstance(node, EngineBase)
        self.graph = Graph(node.model if is_engine else None, node, also and dict(also))
        modules = [(path, x) for path, x in self.graph.nodes() if isinstance(x, nnx.Pytree)]
        self.engines: dict[str, EngineBase] = {
            f"{name_of(p)}." if p else "": x for p, x in modules if isinstance(x, EngineBase)
        }
        # A tree may be a new dict each time, so what it has saved is noted on the modules in it.
        self._owners = [node] if is_engine else [module for _, module in modules]

    def checkpointer(self, directory: PathLike) -> Checkpointer:
        store, tables = Store(directory), list(map(checkpointers_of, self._owners))
        found = next((x[store.root] for x in tables if store.root in x), Checkpointer(store))
        for table in tables:
            table[store.root] = found
        return found

    def save(
        self, path: PathLike, step: int, extra: PyTree, include_frozen: bool, **options: PyTree
    ) -> Checkpointer:
        """Starts a save that is no part of a run. `Engine.save` documents the arguments."""
        manifest = {"step": step, "extra": _as_json(extra), "run": None}
        checkpointer = self.checkpointer(path)
        for engine in self.engines.values():
            wait_for_saves(engine)
        manifest["arrays"], arrays = self.arrays(include_frozen)
        checkpointer.save(manifest, arrays, **options)
        return checkpointer

    def arrays(self, include_frozen: bool) -> tuple[Entries, dict[str, Array]]:
        """Returns the manifest's entry for each array, and the arrays to write, by key."""
        placed, trained, loaded = self._look_at_engines(include_frozen)
        arrays: Values = {}
        leaves: dict[str, PyTree] = {}
        for owner, leaf in self.graph.leaves.items():
            value = placed[id(leaf)] if id(leaf) in placed else _on_device(owner, read(leaf))
            # The leaves' own arrays show which frozen weights are one and the same.
            originals = named_arrays({owner: read(leaf)})
            arrays |= named_arrays({owner: value})
            leaves |= {name: (owner, leaf, id(x)) for name, x in originals.items()}
        entries: Entries = {}
        written, keys, left_out = {}, dict[object, str](), dict[object, str]()
        for (name, x), found in zip(arrays.items(), digests([*arrays.values()]), strict=True):
            owner, leaf, original = leaves[name]
            path, is_trained = self.graph.paths[owner], id(leaf) in trained
            is_learned = isinstance(leaf, nnx.Param | nnx.OptState) or path[:1] == ("model",)
            if (found.has_nan and (is_learned or is_trained)) or (found.has_inf and is_trained):
                raise StateNotFinite(f"{name} holds {'NaN' if found.has_nan else 'Inf'}")
            entry = {"shape": list(x.shape), "dtype": str(x.dtype), "checksum": found.checksum}
            entries[name] = entry = entry | {"key": None}
            if said := getattr(leaf, "built_with", None):  # Such as LoRA's alpha.
                entry["built_with"] = said
            is_frozen = not is_trained and (isinstance(leaf, nnx.Param) or not is_variable(leaf))
            identity = original if is_frozen else name
            # A copy of the model that was built under jit has equal arrays, not the same ones.
            likeness = path[1:], name.removeprefix(owner), str(entry)
            if is_frozen and id(leaf) in loaded:
                entry["omitted"], left_out[identity], left_out[likeness] = True, name, name
            elif is_frozen and (same := left_out.get(identity) or left_out.get(likeness)):
                entry["same_as"] = same
            elif x.size:  # Orbax refuses an empty array.
                entry["key"] = key = keys.setdefault(identity, f"a{len(keys)}")
                written[key] = x
        with jax.set_mesh(None):
            return entries, {key: _to_write(x) for key, x in written.items()}

    def _look_at_engines(self, include_frozen: bool) -> tuple[dict, set[int], set[int]]:
        """Returns the engines' placed values, the trained leaves and those to leave out, by id."""
        placed, trained, loaded = dict[int, PyTree](), set[int](), set[int]()
        for engine in self.engines.values():
            handle = Handle(engine)
            handle.runner.refuse_pending("save")
            if jax.process_count() > 1 and handle.placement.mesh is None:
                raise CheckpointError(
                    "With several processes, only an engine with a mesh can save."
                )
            if not engine.step.ndim:  # Vmapped engines have no runner.
                runner = handle.bind()
                runner.place_unlocked()
                placed |= {id(runner.graph.leaves[name]): x for name, x in runner.values().items()}
            own = Graph.of(engine)
            trained |= {id(own.leaves[n]) for n in State.of(own, engine.optimizer.wrt).weights}
            if not include_frozen:
                loaded |= set(map(id, Graph(None, engine.loaded_modules()).leaves.values()))
        if is_abstract(self.graph.values()):
            raise CheckpointError("This object holds shapes and no values. Restore it first.")
        return placed, trained, loaded

    def restore(self, directory: PathLike, step: int | None, missing_ok: bool) -> PyTree:
        """Does what `Engine.restore` documents."""
        refuse_transform("restore")
        checkpointer = self.checkpointer(directory)
        for engine in self.engines.values():
            wait_for_saves(engine)
        steps = available_steps(checkpointer.store)
        if missing_ok and not (steps if step is None else step in steps):
            return None
        restoration = self.verify(checkpointer, step)
        self.apply(checkpointer, restoration)
        for engine in self.engines.values():
            Handle(engine).last_run = None  # Its next `fit` goes by the checkpoint instead.
        return restoration.manifest["extra"]

    def verify(
        self, checkpointer: Checkpointer, step: int | None, only_also: bool = False
    ) -> Restoration:
        """Reads a step, or the latest that is undamaged, and changes nothing yet."""
        graph, layouts = self.graph, dict[int, PyTree]()
        for engine in (engine for engine in self.engines.values() if not engine.step.ndim):
            own = Graph.of(engine)
            shardings = shardings_of(Handle(engine).structure(own), own)
            layouts |= {id(leaf): shardings[name] for name, leaf in own.leaves.items()}
        shardings = {
            name: layouts.get(id(leaf)) or jax.tree.map(sharding_of, read(leaf))
            for name, leaf in graph.leaves.items()
        }

        def verify(reader: Reader) -> Restoration:
            # A part of `also` that only one side has is left alone.
            parts = {*map(part_of_also, reader.entries)} & {*map(part_of_also, graph.leaves)} | {""}
            parts -= {""} if only_also else set()

            def used(by_name: Values) -> Values:
                return {name: x for name, x in by_name.items() if part_of_also(name) in parts}

            wanted, engines = used(graph.values()), used(self.engines)
            return Restoration(reader, used(reader.entries), graph, wanted, shardings, engines)

        return first_that_loads(checkpointer.store, step, verify, checkpointer.damaged)

    def apply(self, checkpointer: Checkpointer, restoration: Restoration) -> None:
        with HeldInterrupts():
            for engine in self.engines.values():
                Handle(engine).runner.let_go()
            restoration.apply()
            for engine in self.engines.values():
                Handle(engine).take_restored_arrays()
            self.leave_all_but(checkpointer)
            checkpointer.held = restoration.manifest

    def leave_all_but(self, kept: Checkpointer) -> None:
        """Notes that the engines no longer go on from what they saved in other directories."""
        for engine in self.engines.values():
            for checkpointer in checkpointers_of(engine).values():
                checkpointer.held = checkpointer.held if checkpointer is kept else None


def part_of_also(name: str) -> str:
    """Returns the key in `also` under which a leaf is, or "" if it is not in `also`."""
    match = re.match(rf"\['{ALSO}'\]\.(\w+)", name)
    return match[1] if match else ""


def _refuse_what_would_be_lost(node: PyTree) -> None:
    def refuse(path: Path, x: object) -> NoReturn:
        raise TypeError(
            f"{name_of(path) or 'The object'} is a {type(x).__name__}, which would be left out. "
            "Keep modules in dicts, lists and tuples, arrays in an nnx.Variable, and all else in "
            "extra."
        )

    def check(path: Path, x: PyTree) -> None:
        if isinstance(x, jax.Array | np.ndarray):
            raise TypeError(
                f"{name_of(path) or 'The object'} is a bare array in a plain container, which "
                "restore could not replace. Put it in an nnx.Variable."
            )
        is_container = isinstance(x, Mapping | list | tuple) and not isinstance(x, nnx.Pytree)
        if is_container and not jax.tree_util.all_leaves([x]):
            for key, part in x.items() if isinstance(x, Mapping) else enumerate(x):
                check((*path, key), part)
        elif not isinstance(x, nnx.Pytree | nnx.Variable | None):
            refuse(path, x)

    check_depth("The object", node)
    check((), node)
    graph = Graph(None, node)
    for path, x in graph.nodes():
        if isinstance(x, _STATEFUL):
            refuse(path, x)
    if not graph.leaves:
        raise TypeError(f"This {type(node).__name__} holds no NNX state. Pass a dict of modules.")


def _on_device(name: str, value: PyTree) -> PyTree:
    def convert(x: PyTree) -> jax.Array:
        refuse_narrowing(name, x)
        is_numpy = isinstance(x, np.ndarray | np.generic)
        array = jnp.asarray(x.copy() if is_numpy else x)  # It may be written to during the save.
        if is_numpy and x.dtype != array.dtype and not np.array_equal(x, array, equal_nan=True):
            raise ValueError(
                f"{name} holds {x.dtype} numbers that {array.dtype} would round. Convert it with "
                f'.astype("{array.dtype}"), or set jax_enable_x64.'
            )
        return array

    return jax.tree.map(convert, value)


def _to_write(x: Array) -> Array:
    if x.sharding.memory_kind == "pinned_host":
        # Orbax reads these in place, and the next step would write over them meanwhile.
        return duplicate(x)
    stored = storable(x)
    if stored is x or is_key(x):
        return stored
    # Each widened array leaves the device before the next is made: all at once may not fit.
    on_host = jax.device_put(stored, stored.sharding.with_memory_kind("pinned_host"))
    return on_host.block_until_ready()


def _as_json(extra: PyTree) -> PyTree:
    def convert(x: PyTree) -> PyTree:
        if getattr(x, "shape", None) == ():  # Such as a loss from StepMetrics.
            return x.item()
        raise TypeError(f"{type(x).__name__} is not a JSON type")

    check_depth("extra", extra)
    try:
        return json.loads(json.dumps(extra, default=convert))
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"extra cannot be saved: {error}. Pass dicts, lists, strings and numbers, and keep "
            "arrays in Variables on the engine."
        ) from error
