"""Looks at an engine without changing it: copies, summaries and memory figures."""

import jax
import numpy as np
from flax import nnx

from maxengine._host.interface import Handle
from maxengine._host.runner import Runner
from maxengine._numerics.metrics import SkipReason
from maxengine._numerics.norm import PyTree
from maxengine._sharding.placing import bytes_on_a_device, duplicate
from maxengine._state.graph import Graph, Values, is_concrete, read, under_transform
from maxengine._state.state import State
from maxengine._step.averaging import averaged_weights, read_average


def copy_model(handle: Handle, averaged: bool) -> PyTree:
    engine = handle.engine
    state = State.of(Graph.of(engine), engine.optimizer.wrt)
    copy = Graph(model := nnx.clone(engine.model, graph=True))
    if averaged:
        if under_transform():
            copy.assign(averaged_weights(state))
        else:
            copy.assign(handle.bind().forward(read_average).weights)
    # A weight that is frozen here may be one that another engine trains.
    donated_soon = Runner.donated_soon()
    for name, value in copy.values().items():

        def detach(x: PyTree, frozen: bool = name in state.frozen) -> PyTree:
            if is_concrete(x):
                return x if frozen and id(x) not in donated_soon else duplicate(x)
            return x.copy() if isinstance(x, np.ndarray) and not frozen else x

        copy.assign({name: jax.tree.map(detach, value)})
    return model


def summary(handle: Handle) -> dict[str, str]:
    """Returns the lines that describe an engine to a person."""
    engine, placement, options = handle.engine, handle.placement, handle.options
    state = State.of(graph := Graph.of(engine), engine.optimizer.wrt)

    def count(group: Values) -> str:
        leaves = (graph.leaves[name] for name in group)
        arrays = jax.tree.leaves([read(x) for x in leaves if isinstance(x, nnx.Variable)])
        return f"{sum(map(np.size, {id(x): x for x in arrays}.values())):,}"

    lines = {
        "model": type(engine.model).__name__,
        "parameters": f"{count(state.weights)} trainable, {count(state.frozen)} frozen",
        "sharding": "one device",
        "guards": f"clip_norm={options.clip_norm}, skip_spikes={options.skip_spikes or False}",
    }
    if (mesh := placement.mesh) is not None:
        axes = ", ".join(f"{axis}={size}" for axis, size in mesh.shape.items())
        lines["sharding"] = f"{placement.strategy} on a mesh of {axes}"
    counts = read(engine.skip_state.counts)
    if is_concrete(counts) and not counts.is_deleted():
        for index in np.ndindex(counts.shape[:-1]):  # Under vmap, a line for each seed.
            applied, *skipped = np.asarray(counts)[index].tolist()
            reasons = [f"{n} {SkipReason(i).name}" for i, n in enumerate(skipped, 1) if n]
            text = f"{applied:,} applied, {sum(skipped):,} skipped"
            name = f"steps{list(index)}" if index else "steps"
            lines[name] = text + (f" ({', '.join(reasons)})" if reasons else "")
    return lines


def memory_report(runner: Runner, compiled: jax.stages.Compiled, buffers: Values) -> dict[str, int]:
    """Returns the bytes that one device needs for a compiled step, by purpose."""

    def size(*groups: Values) -> int:
        arrays = {id(x): x for x in jax.tree.leaves(groups)}.values()
        return sum(bytes_on_a_device(x, x.sharding) for x in arrays)

    repeated = runner.structure.placement.repeated if runner.abstract else ()
    state = runner.structure.names.replace(runner.values() | dict.fromkeys(repeated))
    stats: PyTree = compiled.memory_analysis()
    new_outputs = stats.output_size_in_bytes - stats.alias_size_in_bytes
    report = {
        "parameters": size(state.weights, state.frozen),
        "optimizer_state": size(state.optimizer),
        "other_state": size(state.guards, state.statistics, state.fp8, state.rngs, state.clock),
        "temporaries": stats.temp_size_in_bytes + new_outputs + size(buffers),
    }
    on_host = size({name: state.optimizer[name] for name in runner.structure.offloaded})
    report["optimizer_state"] -= on_host
    on_host += stats.host_temp_size_in_bytes
    return report | {"total": sum(report.values())} | ({"host": on_host} if on_host else {})
