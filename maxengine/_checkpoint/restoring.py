"""Reads checkpoints. Nothing is assigned until every array has been loaded and verified."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding

from maxengine._checkpoint.fingerprint import fingerprints
from maxengine._checkpoint.saving import Saver, describe, finish_writes_in, named_arrays, storable
from maxengine._checkpoint.store import (
    CheckpointDamaged,
    CheckpointError,
    PathLike,
    Store,
    read_manifest,
    reading,
)
from maxengine._checkpoint.upgrade import load_upgraded
from maxengine._device.graph import Graph, Values, from_owner, is_key
from maxengine._device.structure import Structure
from maxengine._host.arrays import default_sharding, is_concrete, place, shardings_of
from maxengine._host.calls import may_donate
from maxengine._host.processes import gather
from maxengine._host.reporting import warn
from maxengine._host.signals import HeldInterrupts
from maxengine._numerics.checks import whole_number

Model = TypeVar("Model")


def restore_model(directory: PathLike, model: Model, *, step: int | None = None) -> Model:
    """Loads a checkpoint's model into `model`, and returns it. No optimizer is needed.

    Each array keeps the sharding that it has in `model`, which may come from `nnx.eval_shape`.
    By default the step is the latest that is undamaged.
    """
    graph = Graph(model)

    def sharding(x: Any) -> Any:
        found = getattr(x, "sharding", None)
        if isinstance(found, NamedSharding) and isinstance(found.mesh, jax.sharding.AbstractMesh):
            mesh = jax.sharding.get_mesh()
            found = None if mesh.empty else NamedSharding(mesh, found.spec)
        return found or default_sharding()

    def load(path: Path) -> None:
        entries = read_manifest(path)["arrays"]
        entries = {n: entry for n, entry in entries.items() if n.startswith(("model.", "model["))}
        values = graph.values()
        _assign(graph, _load(path, entries, values, jax.tree.map(sharding, values)))

    _first_that_loads(Store(directory), step, load, set())
    return model


def restore_engine(
    saver: Saver,
    engine: Any,
    directory: PathLike,
    step: int | None,
    missing_ok: bool,
) -> Any:
    """Loads a checkpoint into `engine`. Returns its `extra`."""
    saver.wait()
    store = Store(directory)
    steps = available_steps(store)
    if missing_ok and (not steps or step not in (None, *steps)):
        return None
    graph = Graph.of(engine)
    shardings = shardings_of(Structure.of(engine, graph), graph)

    def load(path: Path) -> dict[str, Any]:
        manifest = read_manifest(path)

        def read(entries: dict[str, Any], values: Values) -> Values:
            return _load(path, entries, values, shardings)

        memories = engine.skip_state.initial_memories()
        values, emptied = load_upgraded(manifest["arrays"], graph.values(), memories, read)
        _assign(graph, values)
        if emptied:
            warn(f"{path} was saved with another spike interval, so the window starts empty.")
        return manifest

    manifest = _first_that_loads(store, step, load, saver.damaged)
    saver.replaceable.add((store.root, manifest["step"]))
    engine._host.start_over(engine, may_donate(engine))
    return manifest["extra"]


def available_steps(store: Store) -> list[int]:
    """Returns the steps that can be restored, the same in every process."""
    finish_writes_in(store)
    return gather([step for step in store.steps() if store.is_checkpoint(step)])[0]


def _first_that_loads(
    store: Store, step: int | None, load: Callable[[Path], Any], damaged: set[Any]
) -> Any:
    steps = available_steps(store)
    if step is not None and whole_number("step", step, minimum=0) not in steps:
        raise CheckpointError(f"{store.root} has no step {step}. Its steps are {steps}.")
    if not steps:
        raise CheckpointError(
            f"{store.root} holds no checkpoint. Pass the directory that was given to save(), "
            "or missing_ok=True to Engine.restore to start afresh."
        )
    problems = []
    for candidate in steps[::-1] if step is None else [int(step)]:
        try:
            result = load(store.path(candidate))
        except CheckpointDamaged as error:
            damaged.add((store.root, candidate))
            problems.append(error)
        else:
            for problem in problems:
                warn(f"{problem} Restored step {candidate} instead.")
            return result
    remedy = "No other checkpoint is left." if step is None else "Restore another step."
    raise CheckpointDamaged(" ".join([*map(str, problems), remedy])) from problems[0]


def _check_fit(path: Path, entries: dict[str, Any], arrays: dict[str, Any]) -> None:
    def spelled(entry: dict[str, Any] | None) -> str:
        return "absent" if entry is None else f"{entry['dtype']}{entry['shape']}"

    for name in arrays | entries:
        saved = spelled(entries.get(name))
        here = spelled(describe(arrays[name]) if name in arrays else None)
        if saved != here:
            raise CheckpointError(
                f"{name} is {saved} in {path}, but {here} here. Build the model and the optimizer "
                "as they were saved, or use restore_model to load the model alone."
            )
        if entries[name].get("omitted") and isinstance(arrays[name], jax.ShapeDtypeStruct):
            raise CheckpointError(
                f"{path} was saved with include_frozen=False, so it lacks {name}. "
                "Load the frozen weights into the model first."
            )


def _load(path: Path, entries: dict[str, Any], values: Values, shardings: Any) -> Values:
    """Returns `values` with each array replaced by the checkpoint's."""
    arrays = {name: x for name, (_, x) in named_arrays(values).items()}
    _check_fit(path, entries, arrays)
    layouts = {name: x for name, (_, x) in named_arrays(shardings).items()}
    saved = {name: entries[name] for name in arrays if not entries[name].get("omitted")}
    stored = _read_verified(path, saved, arrays, layouts)
    _compare_omitted(path, {n: x for n, x in arrays.items() if n not in saved}, entries)

    def restored(name: str, like: Any) -> Any:
        if name not in saved:
            return like
        data = stored[name]
        if is_key(like):
            return place(jax.random.wrap_key_data(data, dtype=like.dtype), layouts[name])
        return place(data, layouts[name])

    def restored_value(owner: str) -> Any:
        return jax.tree.map_with_path(
            lambda path, x: restored(owner + jax.tree_util.keystr(path), x), values[owner]
        )

    with jax.set_mesh(None):
        return {owner: restored_value(owner) for owner in values}


def _read_verified(
    path: Path, entries: dict[str, Any], arrays: dict[str, Any], layouts: dict[str, Any]
) -> dict[str, Any]:
    import orbax.checkpoint as ocp

    def target(name: str) -> jax.ShapeDtypeStruct:
        like = jax.ShapeDtypeStruct(jnp.shape(arrays[name]), jnp.result_type(arrays[name]))
        like = jax.eval_shape(storable, like) if is_key(like) else like
        return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=layouts[name])

    names = {entry["key"]: name for name, entry in entries.items() if entry["key"]}
    context = ocp.v1.Context()
    context.pytree.loading.partial_load = True  # restore_model leaves the rest on disk.
    loaded, problem = {}, None
    try:
        with reading(path), context, jax.set_mesh(None):
            if names:
                loaded = ocp.v1.load(path / "arrays", {k: target(n) for k, n in names.items()})
    except CheckpointDamaged as error:
        problem = str(error)
    if problem := next(filter(None, gather(problem)), None):
        raise CheckpointDamaged(problem)
    for key, found in zip(loaded, fingerprints(list(loaded.values())), strict=True):
        if found.checksum != entries[names[key]]["checksum"]:
            raise CheckpointDamaged(
                f"{path} is damaged ({names[key]} does not match its checksum)."
            )
    empty = {
        n: np.zeros(target(n).shape, target(n).dtype) for n, e in entries.items() if not e["key"]
    }
    return empty | {name: loaded[entry["key"]] for name, entry in entries.items() if entry["key"]}


def _compare_omitted(path: Path, arrays: dict[str, Any], entries: dict[str, Any]) -> None:
    with jax.set_mesh(None):
        data = [storable(x if is_concrete(x) else jnp.asarray(x)) for x in arrays.values()]
    for name, found in zip(arrays, fingerprints(data), strict=True):
        if found.checksum != entries[name]["checksum"]:
            warn(f"{path} was saved without its frozen weights, and {name} had other values then.")
            return


def _assign(graph: Graph, values: Values) -> None:
    with HeldInterrupts():
        graph.assign(values)
        _assign_bare_arrays(graph, values)


def _assign_bare_arrays(graph: Graph, values: Values) -> None:
    """Replaces the arrays that are in no Variable. `nnx.update` cannot, inside a tuple."""
    bare = {
        tuple(map(str, graph.paths[name])): values[name]
        for name, leaf in graph.leaves.items()
        if not isinstance(leaf, nnx.Variable) and values[name] is not leaf
    }
    holders = {path[:end] for path in bare for end in range(len(path) + 1)}

    def replace(prefix: tuple[str, ...], keys: jax.tree_util.KeyPath, x: Any) -> Any:
        rest = (jax.tree_util.keystr((key,), simple=True) for key in keys)
        return bare.get((*prefix, *rest), x)

    for path, node in list(nnx.iter_graph(graph.roots, graph=True)):
        if isinstance(node, nnx.Pytree):
            owner = tuple(map(str, from_owner(path)))
            for name, value in list(vars(node).items()):
                if (*owner, name) in holders:
                    vars(node)[name] = jax.tree.map_with_path(
                        functools.partial(replace, (*owner, name)),
                        value,
                        is_leaf=lambda x: isinstance(x, nnx.Pytree | nnx.Variable),
                    )
