"""Decides how each piece of state is split over the mesh."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from maxengine._sharding.axes import axes_of
from maxengine._sharding.mesh import Placement, restrict
from maxengine._state.graph import Graph, Leaf, Path, Values
from maxengine._state.state import State


def _named_sharding(placement: Placement, x: Array) -> NamedSharding | None:
    """Returns the sharding of `x` if it is on this mesh. Axis types and order may differ."""
    sharding = getattr(jax.typeof(x) if isinstance(x, jax.core.Tracer) else x, "sharding", None)
    on_mesh = isinstance(sharding, NamedSharding) and sharding.mesh.shape == placement.mesh.shape
    return sharding if on_mesh else None


def own_spec(placement: Placement, x: Array) -> PartitionSpec | None:
    """Returns how `x` is already split on the mesh, if it is.

    A replicated array does not count, since every array made under `jax.set_mesh` is one.
    """
    sharding = _named_sharding(placement, x)
    return sharding.spec if sharding is not None and axes_of(sharding.spec) else None


def _annotation(leaf: Leaf, key: str = "out_sharding") -> PartitionSpec | None:
    if not isinstance(leaf, nnx.Variable):
        return None
    annotation = leaf.get_metadata(key, None)
    if isinstance(annotation, NamedSharding):
        return annotation.spec
    if annotation is None or len(annotation) == 0:
        return None if annotation is None else PartitionSpec()
    # Flax resolves logical axis names.
    return nnx.get_partition_spec(leaf.replace(out_sharding=annotation)).get_raw_value()


def chosen_spec(placement: Placement, name: str, leaf: Leaf, x: Array) -> PartitionSpec | None:
    """Returns the layout that the user gave to array `x` of a leaf, if any."""
    if (own := own_spec(placement, x)) is not None:
        return own
    annotation, recorded = _annotation(leaf), placement.recorded.get(name)
    if annotation is None:
        return recorded
    if set(axes_of(annotation)) <= set(placement.mesh.axis_names):
        return annotation
    # Logical names whose rules are no longer in force are fine on an array that was placed.
    if recorded is None and _named_sharding(placement, x) is None:
        placement.check_axes(f"The annotation of {name}", annotation)
    return recorded


def spread(
    mesh: Mesh, axes: Sequence[str], spec: PartitionSpec, shape: Sequence[int]
) -> PartitionSpec:
    """FSDP's rule: adds the unused `axes` to `spec`, on the largest dimension that they divide."""
    free = tuple(axis for axis in axes if axis not in axes_of(spec))
    entries = [*spec, *[None] * (len(shape) - len(spec))]
    for dim in sorted(range(len(shape)), key=lambda d: (entries[d] is not None, -shape[d])):
        together = axes_of([entries[dim], free])
        if free and shape[dim] and shape[dim] % math.prod(mesh.shape[a] for a in together) == 0:
            entries[dim] = together
            break
    return PartitionSpec(*entries)


def _fitted(placement: Placement, name: str, spec: PartitionSpec, x: Array) -> PartitionSpec:
    """Returns `spec` in JAX's canonical form for `x`, or raises if it does not fit."""
    shape, sizes = jnp.shape(x), placement.mesh.shape
    shards = [math.prod(sizes[axis] for axis in axes_of([entry])) for entry in spec]
    if len(spec) > len(shape) or any(n % k for n, k in zip(shape, shards, strict=False)):
        raise ValueError(
            f"{name} has shape {shape}, which {spec} cannot split on a mesh of {dict(sizes)}. "
            "Pad the weight, or change its annotation or the mesh."
        )
    # A step's results are its next inputs. Written in any other way, they would compile again.
    explicit = placement.mesh.explicit_axes
    entries = list(restrict(spec, [axis for axis in sizes if sizes[axis] > 1 or axis in explicit]))
    if explicit and set(axes_of(entries)) <= set(explicit):
        return PartitionSpec(*entries, *[None] * (len(shape) - len(entries)))
    while entries and entries[-1] is None:
        entries.pop()
    return PartitionSpec(*entries)


def weight_finder(paths: dict[str, Path], weights: Values) -> Callable[[str, Array], str | None]:
    """Returns a function of a leaf's name and array that finds the weight whose moment it is.

    A moment has its weight's shape, and its path ends with the weight's.
    """
    by_path = {paths[name][1:]: name for name in weights}

    def weight_behind(name: str, x: Array) -> str | None:
        endings = (paths[name][start:] for start in range(len(paths[name])))
        weight = next((by_path[ending] for ending in endings if ending in by_path), None)
        alike = weight is not None and getattr(weights[weight], "shape", None) == x.shape
        return weight if alike else None

    return weight_behind


def lay_out(placement: Placement, graph: Graph, state: State) -> Values:
    """Returns the PartitionSpec of every array in the graph. The user's choices come first."""
    specs: Values = {}
    weight_behind = weight_finder(graph.paths, state.weights)

    def optimizer_spec(name: str, x: Array) -> PartitionSpec:
        if (own := own_spec(placement, x)) is not None:
            return own
        spec = PartitionSpec()
        if (weight := weight_behind(name, x)) is not None:
            if (wanted := _annotation(graph.leaves[weight], "optimizer_sharding")) is not None:
                placement.check_axes(f"The optimizer_sharding of {weight}", wanted)
                return wanted
            spec = specs[weight]
        if placement.strategy == "ddp":
            return spec
        return spread(placement.mesh, placement.axes.fsdp, spec, x.shape)

    def spec_of(name: str, x: Array) -> PartitionSpec:
        if name in state.optimizer:
            return optimizer_spec(name, x)
        if (chosen := chosen_spec(placement, name, graph.leaves[name], x)) is not None:
            return chosen
        if _strategy_splits(placement, name in state.weights, graph.leaves[name]):
            return spread(placement.mesh, placement.axes.fsdp, PartitionSpec(), jnp.shape(x))
        return PartitionSpec()

    for name, value in graph.values().items():  # The model comes before the optimizer.
        specs[name] = jax.tree.map(lambda x, n=name: _fitted(placement, n, spec_of(n, x), x), value)
    return specs


def _strategy_splits(placement: Placement, trained: bool, leaf: Leaf) -> bool:
    is_weight = trained or isinstance(leaf, nnx.Param)
    return placement.strategy == "fsdp" and is_weight


def as_written(placement: Placement, graph: Graph, state: State, specs: Values) -> Values:
    """Returns `specs` without what "fsdp" added: the layouts that the model's code expects."""
    others = set(placement.mesh.axis_names) - set(placement.axes.fsdp)
    added = [
        name
        for name, leaf in graph.leaves.items()
        if _strategy_splits(placement, name in state.weights, leaf)
        and _annotation(leaf) is None
        and name not in placement.recorded
    ]
    return specs | {n: jax.tree.map(lambda s: restrict(s, others), specs[n]) for n in added}


def gradient_layouts(placement: Placement, state: State, specs: Values) -> Values:
    """Returns the gradients' layouts. Under "zero1" a device is sent only its own part of each."""
    if placement.strategy != "zero1":
        return {name: specs[name] for name in state.weights if name in specs}

    def split(name: str, x: Array, spec: PartitionSpec) -> PartitionSpec:
        wider = spread(placement.mesh, placement.axes.fsdp, spec, x.shape)
        return _fitted(placement, name, wider, x)

    weights = state.weights.items()
    return {n: jax.tree.map(functools.partial(split, n), x, specs[n]) for n, x in weights}
