"""Loads the model of a checkpoint, without its optimizer."""

from typing import TypeVar

import jax
import jax.numpy as jnp

from maxengine._checkpoint.contents import Entries, named_arrays
from maxengine._checkpoint.errors import CheckpointError
from maxengine._checkpoint.paths import PathLike, open_store
from maxengine._checkpoint.reading import Reader, first_that_loads
from maxengine._checkpoint.restoring import assign
from maxengine._numerics.norm import widen
from maxengine._runtime.arrays import sharding_of
from maxengine._runtime.graph import Graph, Values
from maxengine._runtime.log import warn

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
        By default it is if that is what `KeepBest` scored.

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
        wants_average = _was_scored_averaged(reader) if averaged is None else averaged
        if wants_average:
            entries |= reader.use_average()
        if not strict:
            return _load_what_matches(reader, entries, values, shardings)
        remedy = "Build the model as it was saved, or pass strict=False to load what matches."
        if not wants_average:
            return reader.load(entries, values, shardings, remedy)
        # The average is in float32 where the weights are in half precision.
        is_wide = {name for name, entry in entries.items() if entry.get("averaged")}
        likes = {n: jax.eval_shape(widen, x) if n in is_wide else x for n, x in values.items()}
        loaded = reader.load(entries, likes, shardings, remedy)
        return loaded | {n: loaded[n].astype(values[n].dtype) for n in is_wide & values.keys()}

    assign(graph, first_that_loads(open_store(directory), step, load))
    return model


def _was_scored_averaged(reader: Reader) -> bool:
    extra = reader.manifest["extra"]
    is_best = isinstance(extra, dict) and {"metric", "mode", "value"} <= extra.keys()
    return is_best and "/averaged/" in str(extra["metric"])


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
