"""What runs on the device: pure functions of `(structure, state, ...)` to `(state, result)`."""

import dataclasses
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxengine._numerics.metrics import EvalMetrics, Mean, Reduction
from maxengine._numerics.norm import PyTree, squared_norm
from maxengine._state.batch import Batch
from maxengine._state.graph import Values, changes, is_key, shapes
from maxengine._state.state import State
from maxengine._step import loss as losses
from maxengine._step.accumulator import Accumulator, accumulate, training_scan
from maxengine._step.averaging import OnAverage
from maxengine._step.microbatches import scan_batches, scan_microbatches
from maxengine._step.per_shard import fold_in
from maxengine._step.structure import Structure
from maxengine._step.update import StepResult, update

StepFunction: TypeAlias = Callable[..., tuple[State, PyTree]]

_DRAWS = 4096  # In eval mode, each microbatch has this many counts of an RNG stream to itself.


def train_step(structure: Structure, state: State, batch: Batch) -> tuple[State, StepResult]:
    total, _, advanced = accumulate(structure, state, batch)
    return update(structure, advanced, total, lambda w: loss_at(structure, state, batch, w))


def train_steps(structure: Structure, state: State, batches: Batch) -> tuple[State, StepResult]:
    def body(structure: Structure, values: Values, _: None, batch: Batch) -> PyTree:
        after, (metrics, report, _gradients) = train_step(structure, state.replace(values), batch)
        return changes(values, after.flat()), None, (metrics, report, None)

    written, _, taken = scan_batches(structure, body, state.flat(), None, batches)
    return state.replace(written), taken


def loss_at(structure: Structure, state: State, batch: Batch, weights: Values) -> Array:
    """Returns the training loss of a batch at other weights, and keeps none of its writes."""

    def body(structure: Structure, values: Values, _: None, batch: Batch) -> PyTree:
        loss, _aux, written = losses.training_loss(structure, values, batch)
        return written, None, loss

    def loss_of(weights: Values) -> Mean:
        return training_scan(structure)(structure, body, state.flat() | weights, None, batch)[2]

    return losses.with_scaled_backward(structure, state, loss_of, weights, headroom=16)[0]


def score(structure: Structure, state: State, batch: Batch, values: Values) -> tuple[State, Array]:
    """Returns the training loss that a batch would have if the engine held these values."""
    other = state.replace(values)
    return state, loss_at(structure, other, batch, other.weights)


def measure_batch(
    structure: Structure, state: State, batch: Batch
) -> tuple[State, tuple[Array, dict[str, Array]]]:
    """Returns the loss that a training step would have, and each weight's gradient norm."""
    loss, grads, _ = accumulate(structure, state, batch)[0].finish(structure, state)
    return state, (loss.value, {name: jnp.sqrt(squared_norm(x)) for name, x in grads.items()})


def zero_gradients(structure: Structure, state: State) -> tuple[State, Accumulator]:
    return state, Accumulator.zeros(structure, state)


def forward_backward(
    structure: Structure, state: State, batch: Batch, writes: Values, sums: Accumulator
) -> tuple[State, tuple[EvalMetrics, Accumulator]]:
    """Adds a batch to `sums`, which is donated. `writes` is passed apart, because it is not."""
    total = _checked_pending(state, sums.with_(writes=writes))
    total, loss, state = accumulate(structure, state, batch, total)
    return state, (EvalMetrics(loss.value, loss.weight, total.aux), total)


def apply_gradients(
    structure: Structure, state: State, total: Accumulator
) -> tuple[State, StepResult]:
    def no_batch(weights: Values) -> Array:
        raise ValueError(
            "This optimizer evaluates the loss again, which needs the batch, and update() has "
            "none. Use train_step, with num_microbatches to save memory."
        )

    state, (metrics, report, _) = update(structure, state, _checked_pending(state, total), no_batch)
    return state, (metrics, report, None)


# The step functions whose backward pass may need loss scaling.
DIFFERENTIATING = train_step, train_steps, forward_backward, measure_batch


def calls_loss(fn: StepFunction) -> bool:
    """Returns whether a step function trains on or evaluates the engine's loss."""
    return fn in DIFFERENTIATING or (fn.fn if isinstance(fn, OnAverage) else fn) is eval_step


def _checked_pending(state: State, total: Accumulator) -> Accumulator:
    values = state.flat()
    written = {name: values[name] for name in total.writes if name in values}
    summed = jax.tree.map(lambda x: x.shape[total.count.ndim :], total.grads | total.fp8)
    if summed | shapes(total.writes) != shapes(state.weights | state.fp8 | written):
        raise ValueError(
            "The model's variables changed while gradients were pending. "
            "Call discard_gradients(), and change the model after an update."
        )
    return total


def eval_step(
    structure: Structure, state: State, batch: Batch, seed: Array
) -> tuple[State, tuple[EvalMetrics, dict[str, Reduction]]]:
    """Returns the metrics in eval mode, and the reductions behind them for `evaluate`."""
    loss, aux = _forward(structure, state, losses.call_loss, batch, seed)
    if structure.options.num_microbatches > 1:
        losses.check_rows_of_aux(structure, state.flat(), batch, aux)
    named = {"aux/loss" if key == "loss" else key: x for key, x in aux.items()}
    reductions = {key: x for key, x in named.items() if isinstance(x, Reduction)}
    return state, (EvalMetrics(loss.value, loss.weight, aux), {"loss": loss} | reductions)


@dataclasses.dataclass(frozen=True)
class Predict:
    """The step function for a user's `fn`. Two for the same `fn` are equal, and share a program."""

    fn: Callable[[PyTree, PyTree], PyTree]
    __name__ = "predict"

    def __call__(
        self, structure: Structure, state: State, batch: Batch, seed: Array
    ) -> tuple[State, PyTree]:
        def rows(engine: PyTree, batch: Batch) -> PyTree:
            try:
                result = self.fn(engine, batch.unpack())
            except (TypeError, AttributeError) as error:
                if f"'{type(engine).__name__}' object" in str(error):
                    error.add_note("predict calls fn(engine, batch). The model is engine.model.")
                raise
            return jax.tree.map_with_path(
                lambda path, x: losses.per_row(f"The result{jax.tree_util.keystr(path)}", x, batch),
                result,
            )

        return state, _forward(structure, state, rows, batch, seed)


def _forward(structure: Structure, state: State, fn: Callable, batch: Batch, seed: Array) -> PyTree:
    """Runs `fn(engine, batch)` in eval mode, for each microbatch, and keeps none of its writes.

    Args:
      seed: Decides the noise. It holds 1 if that should change with the engine's step and else 0,
        and then the number of the call.
    """
    # Training never counts as far as 2**31, so these keys are none of its own.
    first = np.uint32(2**31) + seed[0] * (state.clock["step"].astype(jnp.uint32) + 1)

    def reseeded(x: Array) -> Array:
        return fold_in(fold_in(x, first), seed[1]) if is_key(x) else jnp.zeros_like(x)

    state = state.replace(jax.tree.map(reseeded, state.rngs))

    def call(values: Values, batch: Batch) -> PyTree:
        return fn(losses.in_eval_mode(structure.build(values)), batch)

    def body(_: Structure, values: Values, carry: None, batch: Batch) -> PyTree:
        advanced = {n: values[n] + _DRAWS for n, x in state.rngs.items() if not is_key(x)}
        return advanced, None, losses.on_model_axes(structure, call)(values, batch)

    return scan_microbatches(structure, body, state.flat(), None, batch)[2]
