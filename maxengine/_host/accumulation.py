"""Work that spans several batches: gradients added up by hand, and evaluation."""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from maxengine._device import step
from maxengine._device.batch import check_iterable
from maxengine._device.gradients import Gradients
from maxengine._device.graph import EngineLike, Role, Values, under_transform
from maxengine._device.loss import Aux
from maxengine._device.plan import Outcome
from maxengine._host.host import Host, may_donate, prepare, program_for
from maxengine._numerics.metrics import EvalMetrics, Mean, StepMetrics, add_means, resolve


@dataclasses.dataclass(frozen=True)
class Pending:
    """What `forward_backward` has added since the last update."""

    total: Gradients
    staged: Values
    auxes: tuple[Aux, ...]


def refuse_transform(method: str, remedy: str) -> None:
    if under_transform():
        raise RuntimeError(
            f"{method}() works on the host, so it cannot run under jit, scan or vmap. {remedy}"
        )


def forward_backward(host: Host, engine: EngineLike, batch: Any) -> EvalMetrics:
    refuse_transform("forward_backward", "Use train_step with num_microbatches there.")
    binding = host.bind(engine)
    flat = prepare(binding, batch)
    host.reporter.note_shapes(flat)
    if (pending := host.pending) is None:
        zeros = host.launch(binding, program_for(binding, step.start_accumulating), ())
        pending = Pending(Gradients(zeros.result, *zeros.staged), {}, ())

    def keep(outcome: Outcome) -> None:
        (grads, fp8, staged), (loss, _, aux) = outcome.staged, outcome.result
        total = Gradients(loss, grads, fp8)
        host.pending = Pending(total, pending.staged | staged, (*pending.auxes, aux))

    # Always all of the state, so that the first batch and later ones share a program.
    state = {name: binding.inputs[name] for name in binding.plan.named(Role.STATE)}
    program = program_for(binding, step.forward_backward, donate_last_arg=may_donate(engine))
    args = flat, state | pending.staged, pending.total
    return host.launch(binding, program, args, keep).result[1]


def update(host: Host, engine: EngineLike) -> StepMetrics:
    refuse_transform("update", "Use train_step with num_microbatches there.")
    binding = host.bind(engine)
    if (pending := host.pending) is None:
        raise RuntimeError("update() has no gradients to apply. Call forward_backward() first.")
    host.deliver(engine, leave=1)
    with binding.plan.placement.context():
        aux = _combine(pending.auxes)
    program = program_for(binding, step.update, donate_state=may_donate(engine))
    args = pending.total, pending.staged
    outcome = host.launch(binding, program, args, lambda _: setattr(host, "pending", None))
    return dataclasses.replace(outcome.result, aux=aux)


def _combine(auxes: tuple[Aux, ...]) -> dict[str, Array]:
    """Adds the Means of several batches, and joins those per-row arrays that can be joined."""
    combined: Aux = {}
    for key in dict.fromkeys(key for aux in auxes for key in aux):
        parts: list[Any] = [aux[key] for aux in auxes if key in aux]
        if all(isinstance(x, Mean) for x in parts):
            combined[key] = functools.reduce(add_means, parts)
        elif len({x.shape[1:] if isinstance(x, jax.Array) else None for x in parts}) == 1:
            combined[key] = jnp.concatenate(parts)
    return resolve(combined)


def evaluate(host: Host, engine: EngineLike, batches: Iterable[Any]) -> dict[str, float]:
    refuse_transform("evaluate", "Use eval_step there.")
    check_iterable("batches", batches)
    totals: dict[str, float] = collections.defaultdict(float)
    weights: dict[str, float] = collections.defaultdict(float)

    def add(means: dict[str, Mean]) -> None:
        for key, mean in means.items():  # In float64, which stays exact over many batches.
            totals[key] += float(mean.total)
            weights[key] += float(mean.weight)

    previous: dict[str, Mean] = {}
    for batch in batches:
        _, loss, aux = host.forward(engine, step.eval_step, batch)
        add(previous)  # One batch late, so that the device always has work.
        previous = {"loss": loss} | {"aux/loss" if k == "loss" else k: x for k, x in aux.items()}
    add(previous)
    if not totals:
        raise ValueError(
            "There were no batches to evaluate. If they come from an iterator, it may be used "
            "up: pass a list, or something else that can be iterated again."
        )
    # A mean of nothing is NaN here. A loss of 0 would look like the best result of all.
    return {key: totals[key] / weights[key] if weights[key] else math.nan for key in totals}
