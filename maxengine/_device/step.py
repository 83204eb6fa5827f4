"""What runs on the device: pure functions of `(structure, state, ...)` to `(state, result)`."""

import dataclasses
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxengine._device.accumulator import Accumulator, accumulate, training_scan
from maxengine._device.loss import Aux, checked, in_eval_mode, on_model_axes, per_row, training_loss
from maxengine._device.microbatches import scan_batches, scan_microbatches
from maxengine._device.scaling import with_scaled_backward
from maxengine._device.structure import Structure, Trainable
from maxengine._device.update import Taken, update
from maxengine._numerics.metrics import EvalMetrics, Mean
from maxengine._numerics.norm import PyTree, squared_norm
from maxengine._runtime.batch import Batch
from maxengine._runtime.graph import Values, changes, is_key, shapes
from maxengine._runtime.state import State

StepFunction: TypeAlias = Callable[..., tuple[State, PyTree]]

_DRAWS = 4096  # The stretch of each RNG stream that a microbatch has to itself in eval mode.


def train_step(structure: Structure, state: State, batch: Batch) -> tuple[State, Taken]:
    total, _, advanced = accumulate(structure, state, batch)
    return update(structure, advanced, total, lambda w: loss_at(structure, state, batch, w))


def train_steps(structure: Structure, state: State, batches: Batch) -> tuple[State, Taken]:
    def body(
        structure: Structure, values: Values, _: None, batch: Batch
    ) -> tuple[Values, None, Taken]:
        after, (metrics, report, _gradients) = train_step(structure, state.replace(values), batch)
        return changes(values, after.flat()), None, (metrics, report, None)

    written, _, taken = scan_batches(structure, body, state.flat(), None, batches)
    return state.replace(written), taken


def loss_at(structure: Structure, state: State, batch: Batch, weights: Values) -> Array:
    """Returns the training loss of a batch at other weights, and keeps none of its writes."""

    def body(
        structure: Structure, values: Values, _: None, batch: Batch
    ) -> tuple[Values, None, Mean]:
        loss, _aux, written = training_loss(structure, values, batch)
        return written, None, loss

    def loss_of(weights: Values) -> Mean:
        return training_scan(structure)(structure, body, state.flat() | weights, None, batch)[2]

    return with_scaled_backward(structure, state, loss_of, weights, headroom=16)[0]


def score(structure: Structure, state: State, batch: Batch, values: Values) -> tuple[State, Array]:
    """Returns the training loss that a batch would have if the engine held these values."""
    other = state.replace(values)
    return state, loss_at(structure, other, batch, other.weights)


def whole_batch(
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
    """The sums come apart from the writes, since only they are donated."""
    total = _checked_pending(state, sums.with_(writes=writes))
    total, loss, state = accumulate(structure, state, batch, total)
    return state, (EvalMetrics(loss.value, loss.weight, total.aux), total)


def apply_gradients(structure: Structure, state: State, total: Accumulator) -> tuple[State, Taken]:
    def no_batch(weights: Values) -> Array:
        raise ValueError(
            "This optimizer evaluates the loss again, which needs the batch, and update() has "
            "none. Use train_step, with num_microbatches to save memory."
        )

    state, (metrics, report, _) = update(structure, state, _checked_pending(state, total), no_batch)
    return state, (metrics, report, None)


# Those whose backward pass may need scaling.
DIFFERENTIATING = train_step, train_steps, forward_backward, whole_batch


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
    structure: Structure, state: State, batch: Batch, index: Array
) -> tuple[State, tuple[EvalMetrics, dict[str, Mean]]]:
    """Also returns the Means behind the metrics, for `evaluate` to add up.

    Noise depends on the batch's `index` and not on how far training has advanced the streams, so
    that evaluations compare. Training never counts as far as the upper half, which this uses.
    """
    start = np.uint32(2**31) + index * np.uint32(structure.options.num_microbatches * _DRAWS)
    counts = {n: jnp.full_like(x, start) for n, x in state.rngs.items() if not is_key(x)}

    def loss_and_aux(engine: Trainable, batch: Batch) -> tuple[Mean, Aux]:
        return checked(engine.loss(engine.model, batch.unpack()), batch.rows)

    loss, aux = forward(structure, state.replace(counts), loss_and_aux, batch)
    means = {"aux/loss" if k == "loss" else k: x for k, x in aux.items() if isinstance(x, Mean)}
    return state, (EvalMetrics(loss.value, loss.weight, aux), {"loss": loss} | means)


@dataclasses.dataclass(frozen=True)
class Predict:
    """The step function for a user's `fn`. Two for the same `fn` are equal, and share a program."""

    fn: Callable[[PyTree, PyTree], PyTree]
    __name__ = "predict"

    def __call__(self, structure: Structure, state: State, batch: Batch) -> tuple[State, PyTree]:
        def rows(engine: Trainable, batch: Batch) -> PyTree:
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

        return state, forward(structure, state, rows, batch)


def forward(
    structure: Structure, state: State, fn: Callable[[Trainable, Batch], PyTree], batch: Batch
) -> PyTree:
    """Runs `fn` on an engine in eval mode, for each microbatch, and keeps none of its writes."""
    call = on_model_axes(structure, lambda v, batch: fn(in_eval_mode(structure.build(v)), batch))

    def body(
        _: Structure, values: Values, carry: None, batch: Batch
    ) -> tuple[Values, None, PyTree]:
        advanced = {n: values[n] + _DRAWS for n, x in state.rngs.items() if not is_key(x)}
        return advanced, None, call(values, batch)

    return scan_microbatches(structure, body, state.flat(), None, batch)[2]
