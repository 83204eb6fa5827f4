"""Puts a checkpoint into an engine or a model. Nothing is assigned until all has been verified."""

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import NamedSharding, Sharding

from maxengine._checkpoint.contents import Entries, named_arrays
from maxengine._checkpoint.errors import CheckpointError
from maxengine._checkpoint.reading import Reader, available_steps, first_that_loads
from maxengine._checkpoint.saving import Saver
from maxengine._checkpoint.store import Manifest, PathLike, open_store
from maxengine._checkpoint.upgrade import load_upgraded
from maxengine._device.graph import Graph, Values, from_owner
from maxengine._device.structure import Structure
from maxengine._host import calls
from maxengine._host.arrays import default_sharding, shardings_of
from maxengine._host.reporting import warn
from maxengine._host.signals import HeldInterrupts
from maxengine._numerics.norm import PyTree, widen

if TYPE_CHECKING:
    from maxengine._engine import Engine

Model = TypeVar("Model")


def restore_model(
    directory: PathLike,
    model: Model,
    *,
    step: int | None = None,
    strict: bool = True,
    averaged: bool = False,
) -> Model:
    """Loads the model of an engine's checkpoint. No optimizer is needed.

    >>> engine.save("run")
    >>> shapes = nnx.eval_shape(lambda: nnx.Linear(2, 1, rngs=nnx.Rngs(1)))
    >>> bool((restore_model("run", shapes)(batch) == engine.model(batch)).all())
    True

    Args:
      directory: What was given to `Engine.save`.
      model: The model to fill, which may come from `nnx.eval_shape`. Each array keeps its sharding.
      step: By default the latest that is undamaged.
      strict: False loads the arrays whose names and shapes match, casts floats, and logs the
        rest. That takes a model from one stage of tuning to the next.
      averaged: Whether to load the average that `average_weights` kept, in place of the weights.

    Returns:
      `model`.
    """
    graph = Graph(model)
    values = graph.values()
    shardings = jax.tree.map(sharding_of, values)

    def load(reader: Reader) -> Values:
        entries = {n: x for n, x in reader.entries.items() if n.startswith(("model.", "model["))}
        if not entries:
            raise CheckpointError(f"{reader.path} is not one engine's. Use maxengine.restore.")
        if averaged:
            entries |= reader.use_average()
        if not strict:
            return _load_what_matches(reader, entries, values, shardings)
        remedy = "Build the model as it was saved, or pass strict=False to load what matches."
        if not averaged:
            return reader.load(entries, values, shardings, remedy)
        # The average is in float32 where the weights are in half precision.
        is_wide = {name for name, entry in entries.items() if entry.get("averaged")}
        likes = {n: jax.eval_shape(widen, x) if n in is_wide else x for n, x in values.items()}
        loaded = reader.load(entries, likes, shardings, remedy)
        return loaded | {n: loaded[n].astype(values[n].dtype) for n in is_wide & values.keys()}

    assign(graph, first_that_loads(open_store(directory), step, load))
    return model


def sharding_of(x: PyTree) -> Sharding:
    """Returns where the array that replaces `x` belongs."""
    found = getattr(x, "sharding", None)
    if isinstance(found, NamedSharding) and isinstance(found.mesh, jax.sharding.AbstractMesh):
        mesh = jax.sharding.get_mesh()
        found = None if mesh.empty else NamedSharding(mesh, found.spec)
    return found or default_sharding()


def _load_what_matches(
    reader: Reader, entries: Entries, values: Values, shardings: Values
) -> Values:
    arrays = {name: x for name, (_, x) in named_arrays(values).items()}
    layouts = {name: x for name, (_, x) in named_arrays(shardings).items()}
    likes = {}  # Each array that can be loaded, with the dtype that it was saved in.
    for name, x in arrays.items():
        entry, dtype = entries.get(name, {}), jnp.result_type(x)
        if entry.get("shape") == list(jnp.shape(x)) and not entry.get("omitted"):
            if entry["dtype"] == str(dtype):
                likes[name] = x
            elif "float" in entry["dtype"] and jnp.issubdtype(dtype, jnp.floating):
                saved = jax.dtypes.canonicalize_dtype(entry["dtype"])
                likes[name] = jax.ShapeDtypeStruct(jnp.shape(x), saved)
    kept, unused = [n for n in arrays if n not in likes], [n for n in entries if n not in likes]
    if not likes:
        raise CheckpointError(
            f"No array in {reader.path} fits this model: it has {_some(unused)}, and the model "
            f"{_some(kept)}. Load it before wrapping the model or its layers."
        )
    if blank := [name for name in kept if isinstance(arrays[name], jax.ShapeDtypeStruct)]:
        raise CheckpointError(
            f"{reader.path} has nothing for {_some(blank)}, and the model has only a shape. "
            "Build the model outside nnx.eval_shape."
        )
    remedy = "Set jax_enable_x64 to read it."
    loaded = reader.load({n: entries[n] for n in likes}, likes, layouts, remedy)
    cast = [name for name in likes if likes[name] is not arrays[name]]
    loaded |= {name: loaded[name].astype(jnp.result_type(arrays[name])) for name in cast}
    notes = {"Left as they were": kept, "Not used": unused, "Cast": cast}
    if said := "".join(f" {what}: {_some(names)}." for what, names in notes.items() if names):
        warn(f"Loaded {len(likes)} of the model's {len(arrays)} arrays from {reader.path}.{said}")
    leaves = iter((arrays | loaded).values())
    return {owner: jax.tree.map(lambda _: next(leaves), value) for owner, value in values.items()}


def _some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def restore_engine(
    engine: "Engine", directory: PathLike, step: int | None, missing_ok: bool
) -> PyTree:
    """Loads a checkpoint into `engine`. Returns its `extra`."""
    calls.refuse_transform("restore", "Call it outside.")
    graph = Graph.of(engine)
    shardings = shardings_of(Structure.of(engine, graph), graph)
    return restore_graph(engine._saver, graph, shardings, {"": engine}, directory, step, missing_ok)


def restore_graph(
    saver: Saver,
    graph: Graph,
    shardings: Values,
    engines: Mapping[str, "Engine"],
    directory: PathLike,
    step: int | None,
    missing_ok: bool,
) -> PyTree:
    """Loads a checkpoint into a graph that holds `engines`, by prefix. Returns its `extra`."""
    saver.wait()
    store = open_store(directory)
    steps = available_steps(store)
    if missing_ok and (not steps or step not in (None, *steps)):
        return None

    def load(reader: Reader) -> tuple[Manifest, Values]:
        return reader.manifest, load_upgraded(reader, graph.values(), shardings, engines)

    manifest, values = first_that_loads(store, step, load, saver.note_damaged)
    with HeldInterrupts():
        assign(graph, values)
        saver.note_restored(store, manifest, steps)
        del values  # Or the engine's own copies would be a third set of arrays.
        for engine in engines.values():
            is_single = not engine.step.ndim  # One built under vmap only steps under vmap.
            engine._host.start_over(engine, is_single and calls.may_donate(engine))
    return manifest["extra"]


def assign(graph: Graph, values: Values) -> None:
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

    def replace(prefix: tuple[str, ...], keys: jax.tree_util.KeyPath, x: PyTree) -> PyTree:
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
