"""Looks at an engine without changing it: copies, summaries and memory figures."""

import collections
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from maxengine._device.graph import EngineLike, Graph, Role, named, read
from maxengine._host.arrays import duplicate, is_concrete
from maxengine._host.binding import Binding, Ownership
from maxengine._numerics.metrics import SkipReason


def copy_model(engine: EngineLike) -> Any:
    roles = Graph.of(engine).roles(engine.optimizer.wrt)
    copy = Graph(nnx.clone(engine.model, graph=True))
    # A weight that is frozen here may be one that another engine trains.
    donated_soon = Ownership.of_any_engine()
    for name, value in copy.values().items():

        def detach(x: Any, frozen: bool = roles[name] is Role.FROZEN) -> Any:
            if is_concrete(x):
                return x if frozen and id(x) not in donated_soon else duplicate(x)
            return x.copy() if isinstance(x, np.ndarray) and not frozen else x

        copy.assign({name: jax.tree.map(detach, value)})
    return copy.model


def summary(engine: EngineLike) -> dict[str, str]:
    """Returns the lines that describe an engine to a person."""
    graph, placement = Graph.of(engine), engine._placement
    roles = graph.roles(engine.optimizer.wrt)

    def count(role: Role) -> str:
        leaves = (graph.leaves[name] for name in named(roles, role))
        arrays = jax.tree.leaves([read(x) for x in leaves if isinstance(x, nnx.Variable)])
        return f"{sum(map(jnp.size, {id(x): x for x in arrays}.values())):,}"

    lines = {
        "model": type(engine.model).__name__,
        "parameters": f"{count(Role.TRAINABLE)} trainable, {count(Role.FROZEN)} frozen",
        "sharding": "one device",
        "guards": f"clip_norm={engine.clip_norm}, skip_spikes={engine.skip_state.rule or False}",
    }
    if (mesh := placement.mesh) is not None:
        axes = ", ".join(f"{axis}={size}" for axis, size in mesh.shape.items())
        lines["sharding"] = f"{placement.strategy} on a mesh of {axes}"
    counts = read(engine.skip_state.counts)
    if is_concrete(counts) and counts.ndim == 1 and not counts.is_deleted():
        applied, *skipped = counts.tolist()
        reasons = [f"{n} {r.name}" for n, r in zip(skipped, list(SkipReason)[1:], strict=True) if n]
        lines["steps"] = f"{applied:,} applied, {sum(skipped):,} skipped"
        lines["steps"] += f" ({', '.join(reasons)})" if reasons else ""
    return lines


def memory_report(binding: Binding, compiled: Any, buffers: Any) -> dict[str, int]:
    """Returns the bytes that one device needs for a compiled step, by purpose."""

    def size(tree: Any) -> int:
        shards = ((x.sharding.shard_shape(x.shape), x.dtype) for x in jax.tree.leaves(tree))
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in shards)

    purposes = {
        Role.TRAINABLE: "parameters",
        Role.FROZEN: "parameters",
        Role.OPTIMIZER: "optimizer_state",
    }
    arrays: dict[str, dict[int, Any]] = collections.defaultdict(dict)
    for name, value in binding.values().items():
        purpose = purposes.get(binding.plan.roles[name], "other_state")
        arrays[purpose] |= {id(x): x for x in jax.tree.leaves(value)}
    report = {key: size(arrays[key]) for key in ("parameters", "optimizer_state", "other_state")}
    stats = compiled.memory_analysis()
    new_outputs = stats.output_size_in_bytes - stats.alias_size_in_bytes
    report["temporaries"] = stats.temp_size_in_bytes + new_outputs + size(buffers)
    return report | {"total": sum(report.values())}
