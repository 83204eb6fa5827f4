"""Warnings that point at the cause, and `diagnose`."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType

from helpers import (
    MLP,
    assert_same_bits,
    compilations,
    make_batch,
    make_batches,
    make_engine,
    make_mesh,
    mse,
    poisoned,
    snapshot,
    stacked,
    train,
)
from maxengine import TrainingStalled

BATCH = make_batch()


@pytest.mark.parametrize("way", ["step", "block", "by_hand", "mesh"])
def test_the_warning_names_the_field_and_the_row(way, warnings_of):
    options = {"mesh": make_mesh()} if way == "mesh" else {}
    engine, bad = make_engine(MLP(batch_norm=True), **options), poisoned(BATCH, row=11)
    if way == "block":
        engine.train_steps(stacked([BATCH, bad, BATCH]))
    elif way == "by_hand":
        engine.forward_backward(bad), engine.update()
    else:
        engine.train_step(bad)
    engine.wait()
    [warning] = warnings_of()
    assert warning.endswith('batch["x"] has NaN in row 11.') and "model." not in warning


def test_a_weight_that_is_already_nan_is_named_before_any_input(warnings_of):
    engine = make_engine()
    engine.model.last.kernel[3, 0] = np.nan
    train(engine, [poisoned(BATCH)])
    assert "The weights are at fault: model.last.kernel" in warnings_of()[0]


def test_applied_steps_pay_nothing_for_causes(monkeypatch):
    monkeypatch.setattr("maxengine._host.interface.cause_of_skip", pytest.fail)
    engine = make_engine()
    with compilations() as compiled:
        train(engine, make_batches(4))
    assert compiled == ["jit(train_step)"]


@pytest.mark.slow
@pytest.mark.parametrize("on_mesh", [False, True])
def test_diagnose_finds_the_row_and_the_layer_under_batch_norm_and_changes_nothing(on_mesh):
    options = {
        "mesh": make_mesh(AxisType.Explicit, data=4),
        "strategy": "fsdp",
        "num_microbatches": 2,
    }
    engine = make_engine(
        MLP(batch_norm=True, dropout=0.1), max_consecutive_skips=1, **options if on_mesh else {}
    )
    with pytest.raises(ValueError, match="No step has been skipped"):
        engine.diagnose()
    engine.train_step(bad := poisoned(BATCH, row=11))
    before, diagnosis = snapshot(engine), engine.diagnose()
    assert diagnosis.rows[0] == 11 and np.isnan(diagnosis.row_losses).sum() == 1
    assert "dot_general in model.first (Linear)" in diagnosis.first_nonfinite
    np.testing.assert_array_equal(diagnosis.batch["x"], bad["x"])
    assert_same_bits(snapshot(engine), before)
    assert 'batch["x"] has NaN in row 11' in str(diagnosis)
    assert "batch[&quot;x&quot;]" in diagnosis._repr_html_()
    with pytest.raises(TrainingStalled):
        engine.wait()


def test_a_healthy_batch_gives_the_norms_of_each_parameter_and_each_row():
    diagnosis = make_engine(clip_norm=0.1).diagnose(BATCH)
    grads = nnx.to_flat_state(nnx.grad(mse)(MLP(), BATCH))
    expected = {"model." + ".".join(path): np.linalg.norm(x[...]) for path, x in grads}
    assert diagnosis.grad_norms == pytest.approx(expected, rel=1e-5)
    assert list(diagnosis.grad_norms) == sorted(expected, key=expected.get, reverse=True)
    loss, grads = nnx.value_and_grad(mse)(MLP(), {key: x[3:4] for key, x in BATCH.items()})
    found = diagnosis.row_losses[3], diagnosis.row_grad_norms[3]
    np.testing.assert_allclose(found, [loss, optax.tree.norm(grads)], rtol=1e-5)
    assert diagnosis.cause is diagnosis.first_nonfinite is None


def test_wrong_labels_one_out_of_range_and_a_scaled_row_come_first():
    def loss(model, batch):
        return optax.softmax_cross_entropy_with_integer_labels(model(batch["x"]), batch["y"]).mean()

    labels = np.arange(32) % 8
    batch = {"x": np.eye(8, dtype=np.float32)[labels], "y": labels}
    engine = make_engine(nnx.Linear(8, 8, rngs=nnx.Rngs(0)), optax.adam(0.1), loss)
    train(engine, [batch] * 50)
    labels[[4, 9, 30]], labels[17] = 0, 8
    batch["x"][21] *= 255  # Its loss is 0.
    first, second, *others = engine.diagnose(batch).rows
    assert (first, second, sorted(others)) == (17, 21, [4, 9, 30])


@pytest.mark.parametrize(
    ("fn", "expected"),
    [(lambda y: jnp.log(y - 1), "log in model.inner"), (jnp.sqrt, "Inner.*taking the gradient")],
)
def test_the_first_operation_is_found_past_a_harmless_mask(fn, expected):
    class Inner(nnx.Module):
        def __call__(self, x):
            return fn(0 * nnx.softmax(jnp.where(jnp.arange(16) > 3, x, -jnp.inf)))

    model = nnx.Dict(net=MLP(), inner=Inner())
    engine = make_engine(model, loss_fn=lambda m, b: m.inner(m.net(b["x"])).mean())
    assert re.search(expected, engine.diagnose(BATCH).first_nonfinite)


@pytest.mark.parametrize(
    ("error", "found"), [(0, None), (1e-6, None), (0.05, "the loss was"), (np.nan, "and then nan")]
)
def test_a_step_that_comes_out_differently_twice_blames_the_hardware(error, found):
    errors = iter([0, error])

    def faulty(model, batch):
        flip = jax.pure_callback(lambda: np.float32(next(errors, 0)), jnp.float32(0))
        return mse(model, batch) * (1 + flip)

    diagnosis = make_engine(MLP(dropout=0.5), loss_fn=faulty).diagnose(BATCH)
    assert (diagnosis.mismatch is None) if found is None else (found in diagnosis.mismatch)
    assert ("other hardware" in repr(diagnosis)) == bool(found)


def test_bad_data_does_not_blame_the_hardware():
    diagnosis = make_engine().diagnose(poisoned(BATCH))
    assert diagnosis.cause and diagnosis.mismatch is None
