"""What each of the engine's methods does on the host, in order."""

import collections
import dataclasses
import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING

import flax.errors
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxengine._device import staging, step
from maxengine._device.averaging import OnAverage
from maxengine._device.batch import Batch, check_iterable
from maxengine._device.graph import Graph, Values, under_transform
from maxengine._device.loss import Aux
from maxengine._device.structure import Structure
from maxengine._host.arrays import place_batch
from maxengine._host.processes import awaiting
from maxengine._host.replicas import check_same_batch, evened
from maxengine._numerics.metrics import EvalMetrics, Mean, StepMetrics, add_means, resolve
from maxengine._numerics.norm import PyTree

if TYPE_CHECKING:
    from maxengine._engine import Engine


def train(engine: "Engine", batch: PyTree, *, stacked: bool) -> StepMetrics:
    fn = step.train_steps if stacked else step.train_step
    if under_transform():
        return _inline(engine, fn, Batch.of(batch, stacked), count=engine.num_microbatches)[0]
    refuse_pending(engine, fn.__name__)
    flat = prepare(engine, batch, engine.num_microbatches, stacked)
    deliver(engine, leave=1)
    engine._host.reporter.note_shapes(flat)
    return engine._host.train(fn, flat, may_donate(engine))


def forward_backward(engine: "Engine", batch: PyTree) -> EvalMetrics:
    refuse_transform("forward_backward", "Use train_step with num_microbatches there.")
    flat = prepare(engine, batch, 1)
    engine._host.reporter.note_shapes(flat)
    return engine._host.accumulate(flat, may_donate(engine))


def update(engine: "Engine") -> StepMetrics:
    refuse_transform("update", "Use train_step with num_microbatches there.")
    runner = engine._host
    runner.bind(engine)
    if (total := runner.pending) is None:
        raise RuntimeError("update() has no gradients to apply. Call forward_backward() first.")
    deliver(engine, leave=1)
    with engine._placement.context():
        aux = _combine(runner.pending_aux)
    metrics = runner.train(step.apply_gradients, total, may_donate(engine))
    return dataclasses.replace(metrics, aux=aux)


def _combine(auxes: list[Aux]) -> dict[str, Array]:
    """Adds the Means of several batches, and joins those per-row arrays that can be joined."""
    combined: Aux = {}
    for key in dict.fromkeys(key for aux in auxes for key in aux):
        parts: list[PyTree] = [aux[key] for aux in auxes if key in aux]
        if all(isinstance(x, Mean) for x in parts):
            combined[key] = functools.reduce(add_means, parts)
        elif len({x.shape[1:] if isinstance(x, jax.Array) else None for x in parts}) == 1:
            combined[key] = jnp.concatenate(parts)
    return resolve(combined)


def forward(
    engine: "Engine", fn: step.StepFunction, batch: PyTree, *args: PyTree, averaged: bool = False
) -> PyTree:
    """Runs a step function that changes nothing."""
    fn = OnAverage(fn) if averaged else fn
    if under_transform():
        return _inline(engine, fn, Batch.of(batch), *args)
    return engine._host.forward(fn, prepare(engine, batch), *args)


def evaluate(engine: "Engine", batches: Iterable[PyTree], averaged: bool) -> dict[str, PyTree]:
    refuse_transform("evaluate", "Use eval_step there.")
    check_iterable("batches", batches)
    totals: dict[str, PyTree] = collections.defaultdict(float)
    weights: dict[str, PyTree] = collections.defaultdict(float)

    def add(means: dict[str, Mean]) -> None:
        with awaiting("an evaluation step"):
            for key in sorted(
                means, key="loss".__ne__
            ):  # In float64, which stays exact for longer.
                totals[key] += np.asarray(means[key].total, np.float64)
                weights[key] += np.asarray(means[key].weight, np.float64)

    previous: dict[str, Mean] = {}
    placement = engine._placement
    for index, batch in enumerate(
        evened(placement, batches) if placement.spans_processes else batches
    ):
        _, means = forward(engine, step.eval_step, batch, np.uint32(index), averaged=averaged)
        add(previous)  # One batch late, so that the device always has work.
        previous = means
    add(previous)
    if not totals:
        raise ValueError(
            "There were no batches to evaluate. If they come from an iterator, it may be used "
            "up: pass a list, or something else that can be iterated again."
        )
    # A mean of nothing is NaN here. A loss of 0 would look like the best result of all.
    results = {key: x / np.where(weights[key], weights[key], np.nan) for key, x in totals.items()}
    return {key: x if x.ndim else float(x) for key, x in results.items()}


def lower(engine: "Engine", batch: PyTree) -> tuple[jax.stages.Lowered, Values]:
    flat = prepare(engine, batch, engine.num_microbatches)
    return engine._host.lower(flat, may_donate(engine))


def deliver(engine: "Engine", *, leave: int = 0) -> None:
    """Logs the reports of all but the last `leave` calls, and raises if training stalled."""
    try:
        with awaiting("a training step"):
            engine._host.reporter.wait(leave)
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        engine._host.lose(error)
        raise
    stall = engine._host.reporter.deliver(engine, leave=leave)
    if stall is not None:
        engine.skip_state.restart_streak()
        raise stall


def wait(engine: "Engine") -> None:
    engine._host.check_alive()
    deliver(engine)
    jax.block_until_ready(engine._host.pending)


def may_donate(engine: "Engine") -> bool:
    # To find a NaN or an Inf, JAX runs the step again on the same arrays.
    debugging = jax.config.jax_debug_nans or jax.config.jax_debug_infs  # type: ignore[attr-defined]
    return engine.donate and not debugging


def refuse_transform(method: str, remedy: str) -> None:
    if under_transform():
        raise RuntimeError(
            f"{method}() works on the host, so it cannot run under jit, scan or vmap. {remedy}"
        )


def refuse_pending(engine: "Engine", method: str) -> None:
    if engine._host.pending is not None:
        raise RuntimeError(
            f"{method}() was called with gradients from forward_backward() pending. "
            "Call update() to apply them, or discard_gradients() to drop them."
        )


def prepare(
    engine: "Engine", batch: PyTree, count: int | None = None, stacked: bool = False
) -> Batch:
    """Brings the runner up to date with the engine. Returns the batch, checked and placed.

    To train, its rows must divide among the devices and into `count` microbatches.
    """
    runner, placement = engine._host, engine._placement
    runner.bind(engine)
    flat = Batch.of(batch, stacked)
    runner.reporter.note_overflow(flat)
    if not any(isinstance(x, jax.ShapeDtypeStruct) for x in flat.leaves):
        engine._refuse_unfit_batch(flat.unpack())
        if placement.spans_processes and runner.latest[1] is None and not runner.pending:
            check_same_batch(placement, flat)
    flat = place_batch(placement, flat, runner.shardings["step"], ragged=count is None)
    flat.check_rows(count or 1, placement.row_shards if count else 1)
    return flat


def _inline(
    engine: "Engine", fn: step.StepFunction, batch: Batch, *args: PyTree, count: int | None = None
) -> PyTree:
    """Runs a step function as part of the caller's own transform."""
    graph, placement = Graph.of(engine), engine._placement
    if placement.mesh is not None:
        placement.check_batch(batch, ragged=count is None)
    batch.check_rows(count or 1, placement.row_shards if count else 1)
    changed, result = staging.run(fn, Structure.of(engine, graph), graph.values(), batch, *args)
    try:
        graph.assign(changed)
    except flax.errors.TraceContextError as error:
        error.add_note("Pass the engine to the transformed function, instead of closing over it.")
        raise
    return result
