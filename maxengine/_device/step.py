"""What runs on the device. Each function mutates a traced copy of the engine."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from maxengine._device.batch import Batch
from maxengine._device.gradients import Gradients, accumulate, zero_gradients
from maxengine._device.graph import EngineLike, Graph, Role, Values, shapes
from maxengine._device.loss import Aux, in_eval_mode, loss_and_aux, per_row, training_loss
from maxengine._device.microbatches import fitting_count, fold
from maxengine._device.norm import measure
from maxengine._device.plan import Outcome, Plan
from maxengine._device.skip import Report
from maxengine._device.update import update_unless
from maxengine._numerics.metrics import EvalMetrics, Mean, SkipReason, StepMetrics, resolve
from maxengine._numerics.norm import clip_scale


def train_step(plan: Plan, graph: Graph, batch: Batch) -> Outcome:
    values, count = graph.values(), plan.num_microbatches
    total, (_, aux), changes = accumulate(plan, values, batch, count)
    staged = _advance_rngs(plan, graph, changes)

    def value_fn(weights: Values) -> Array:  # Only a line search calls this.
        def loss(values: Values, batch: Batch) -> tuple[None, Mean, Values]:
            mean, _, changes = training_loss(plan, values, batch)
            return None, mean, changes

        weights = jax.tree.map(lambda x, y: x.astype(y.dtype), weights, _some(values, weights))
        return fold(plan, loss, values | weights, batch, count)[1].value

    metrics, report = _guarded_update(plan, graph, total, staged, aux, value_fn)
    return Outcome((total.grads,), metrics, report)


def _guarded_update(
    plan: Plan,
    graph: Graph,
    total: Gradients,
    staged: Values,
    aux: Aux,
    value_fn: Callable[[Values], Array],
) -> tuple[StepMetrics, Report]:
    engine, values = graph.engine, graph.values()
    # An fp8 layer that the loss did not use has a zero gradient, which is not a new scale.
    staged = staged | {n: jnp.where(x.any(), x, values[n]) for n, x in total.fp8.items()}
    square, squares_by_weight = measure(plan, total.grads)
    norm = jnp.sqrt(square)
    scale = clip_scale(norm, engine.clip_norm)
    spoiled = _spoiled(values, staged)

    engine.step.set_value(step := engine.step[...] + 1)
    sound = jnp.isfinite(square) & ~spoiled.any()  # XLA may turn sqrt(x * x) into |x|.
    reason, limit = engine.skip_state.judge(step, total.loss, norm, sound)
    skip = reason != SkipReason.NONE
    update_unless(skip, plan, graph, total, scale, staged, value_fn)

    loss, guards = total.loss.value, engine.skip_state
    blame = jnp.concatenate([squares_by_weight(skip), jnp.where(spoiled, jnp.inf, -1)])
    integers = [step, reason, guards.streak[...], guards.last_update[...], blame.argmax()]
    report = Report.of(integers, [loss, norm, limit], [*total.grads, *staged])
    metrics = StepMetrics(step, loss, norm, scale, total.loss.weight, skip, reason, resolve(aux))
    return metrics, report


def _some(values: Values, names: Any) -> Values:
    return {name: values[name] for name in names}


def _advance_rngs(plan: Plan, graph: Graph, changes: Values) -> Values:
    """Commits the changes to RNG streams, which a skip keeps, and returns the others."""
    graph.assign({n: x for n, x in changes.items() if plan.roles[n] is Role.RNG})
    return {n: x for n, x in changes.items() if plan.roles[n] is not Role.RNG}


def _spoiled(values: Values, staged: Values) -> Array:
    """Returns, for each staged value, whether it has a NaN or Inf that the old one lacks.

    A huge input can overflow a variance or an fp8 maximum and still give a finite loss.
    """

    def spoiled(old: Any, new: Any) -> Array:
        pairs = zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True)
        floats = [(x, y) for x, y in pairs if jnp.issubdtype(x.dtype, jnp.inexact)]
        return jnp.array([(jnp.isfinite(x) & ~jnp.isfinite(y)).any() for x, y in floats]).any()

    return jnp.array([spoiled(values[name], new) for name, new in staged.items()], bool)


def start_accumulating(plan: Plan, graph: Graph) -> Outcome:
    loss, grads, fp8 = zero_gradients(plan, graph.values())
    return Outcome((grads, fp8), loss)


def forward_backward(
    plan: Plan, graph: Graph, batch: Batch, staged: Values, start: Gradients
) -> Outcome:
    values = graph.values()
    _check_pending(plan, values, start, staged)
    count = fitting_count(plan, batch)
    values |= staged
    total, (loss, aux), changes = accumulate(plan, values, batch, count, start)
    result = total.loss, _summary(loss, aux), aux
    return Outcome((total.grads, total.fp8, _advance_rngs(plan, graph, changes)), result)


def update(plan: Plan, graph: Graph, total: Gradients, staged: Values) -> Outcome:
    def value_fn(weights: Values) -> Array:
        raise ValueError(
            "This optimizer searches along a line, which needs the batch, and update() has "
            "none. Use train_step, with num_microbatches to save memory."
        )

    _check_pending(plan, graph.values(), total, staged)
    metrics, report = _guarded_update(plan, graph, total, staged, {}, value_fn)
    return Outcome(result=metrics, report=report)


def _check_pending(plan: Plan, values: Values, total: Gradients, staged: Values) -> None:
    names = {*plan.named(Role.TRAINABLE, Role.FP8), *(staged.keys() & values.keys())}
    if shapes(total.grads | total.fp8 | staged) != shapes(_some(values, names)):
        raise ValueError(
            "The model's variables changed while gradients were pending. "
            "Call discard_gradients(), and change the model after an update."
        )


def eval_step(plan: Plan, graph: Graph, batch: Batch) -> Outcome:
    loss, aux = _forward(plan, graph, loss_and_aux, batch)
    means = {key: x for key, x in aux.items() if isinstance(x, Mean)}
    return Outcome(result=(_summary(loss, aux), loss, means))


@dataclasses.dataclass(frozen=True)
class Predict:
    """The step function for a user's `fn`. Two for the same `fn` are equal, and share a program."""

    fn: Callable[[Any, Any], Any]

    def __call__(self, plan: Plan, graph: Graph, batch: Batch) -> Outcome:
        def rows(engine: EngineLike, batch: Batch) -> Any:
            try:
                result = self.fn(engine, batch.unpack())
            except (TypeError, AttributeError) as error:
                if f"'{type(engine).__name__}' object" in str(error):
                    error.add_note("predict calls fn(engine, batch). The model is engine.model.")
                raise
            return jax.tree.map_with_path(
                lambda path, x: per_row(f"The result{jax.tree_util.keystr(path)}", x, batch.rows),
                result,
            )

        return Outcome(result=_forward(plan, graph, rows, batch))


def _forward(plan: Plan, graph: Graph, fn: Callable[[EngineLike, Batch], Any], batch: Batch) -> Any:
    def call(values: Values, batch: Batch) -> Any:
        return fn(in_eval_mode(plan.build(values)), batch)

    def microbatch(values: Values, batch: Batch) -> tuple[None, Any, Values]:
        return None, plan.call(call, values, batch), {}

    count = fitting_count(plan, batch)
    return fold(plan, microbatch, graph.values(), batch, count)[1]


def _summary(loss: Mean, aux: Aux) -> EvalMetrics:
    return EvalMetrics(loss.value, loss.weight, resolve(aux))
