"""Loads the model of a checkpoint, without its optimizer."""

from typing import TypeVar

import jax
import jax.numpy as jnp

from maxengine._checkpoint.arrays import Entries, filled_with, named_arrays
from maxengine._checkpoint.errors import CheckpointError
from maxengine._checkpoint.reading import Reader, first_that_loads
from maxengine._checkpoint.restoring import assign
from maxengine._checkpoint.store import PathLike, Store
from maxengine._numerics.checks import abbreviated
from maxengine._numerics.norm import widen
from maxengine._sharding.placing import sharding_of
from maxengine._sharding.processes import warn
from maxengine._state.graph import Graph, Values, is_abstract
from maxengine._state.state import AVERAGE

Model = TypeVar("Model")


def restore_model(
    directory: PathLike,
    model: Model,
    *,
    step: int | None = None,
    strict: bool = True,
    averaged: bool | None = None,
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
        By default, only if the average is what `KeepBest` scored.

    Returns:
      `model`.
    """
    graph = Graph(model)
    arrays = named_arrays(graph.values())

    def load(reader: Reader) -> Values:
        entries = {n: x for n, x in reader.entries.items() if n.startswith(("model.", "model["))}
        if not entries:
            raise CheckpointError(f"{reader.path} is not one engine's. Use maxengine.restore.")
        wants_average = _was_scored_averaged(reader) if averaged is None else averaged
        average = _entries_of_average(reader) if wants_average else {}
        entries |= average
        if strict:  # The average is in float32 where the weights are in half precision.
            likes = {n: jax.eval_shape(widen, x) if n in average else x for n, x in arrays.items()}
            for name in reader.predated(likes, graph):
                del likes[name]
            remedy = "Build the model as it was saved, or pass strict=False to load what matches."
        else:
            likes, remedy = _what_matches(reader, entries, arrays), "Set jax_enable_x64 to read it."
            entries = {name: entries[name] for name in likes}
        reader.check(entries, likes, remedy)
        reader.check_built_alike(entries, graph)
        loaded = reader.read(entries, likes, jax.tree.map(sharding_of, arrays), arrays)
        cast = (name for name in likes if likes[name] is not arrays[name])
        return loaded | {name: loaded[name].astype(jnp.result_type(arrays[name])) for name in cast}

    loaded = first_that_loads(Store(directory), step, load)
    assign(graph, filled_with(arrays | loaded, graph.values()))
    return model


def _was_scored_averaged(reader: Reader) -> bool:
    extra = reader.manifest["extra"]
    is_best = isinstance(extra, dict) and {"metric", "mode", "value"} <= extra.keys()
    return is_best and "/averaged/" in str(extra["metric"])


def _entries_of_average(reader: Reader) -> Entries:
    """Returns the entries of the EMA, under the names of the weights."""
    names = [name for name in reader.entries if name.startswith(AVERAGE)]
    if not names:
        raise CheckpointError(f"{reader.path} was saved without average_weights. Drop averaged.")
    started = names if reader.has_average else []
    return {"model" + name.removeprefix(AVERAGE): reader.entries[name] for name in started}


def _what_matches(reader: Reader, entries: Entries, arrays: Values) -> Values:
    """Returns each array that can be loaded, in the dtype that it was saved in. Logs the rest."""
    likes = {}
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
            f"No array in {reader.path} fits this model: it has {abbreviated(unused)}, and the "
            f"model {abbreviated(kept)}. Load it before wrapping the model or its layers."
        )
    if blank := [name for name in kept if is_abstract(arrays[name])]:
        raise CheckpointError(
            f"{reader.path} has nothing for {abbreviated(blank)}, and the model has only a shape. "
            "Build the model outside nnx.eval_shape."
        )
    cast = [name for name in likes if likes[name] is not arrays[name]]
    notes = {"Left as they were": kept, "Not used": unused, "Cast": cast}
    if said := "".join(f" {what}: {abbreviated(names)}." for what, names in notes.items() if names):
        warn(f"Loaded {len(likes)} of the model's {len(arrays)} arrays from {reader.path}.{said}")
    return likes
