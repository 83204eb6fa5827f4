"""Splitting a batch, inside a step or by hand, does not change the result."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

from helpers import (
    MLP,
    Weights,
    assert_close,
    assert_same_bits,
    compilations,
    dot,
    learned,
    make_batch,
    make_batches,
    make_engine,
    make_mesh,
    mse,
    poisoned,
    snapshot,
    train,
)
from maxengine import Mean, SkipReason


def weighted_squares(model, batch):
    errors = (batch["x"] @ model.w[...] - batch["y"]) ** 2
    return Mean((errors * batch["weight"]).sum(), batch["weight"].sum())


@functools.cache
def linear_engine(count):
    return make_engine(Weights([0.0] * 8), optax.sgd(1.0), weighted_squares, num_microbatches=count)


@given(
    seed=st.integers(0, 1000),
    count=st.sampled_from([1, 2, 3, 12]),
    cut=st.sampled_from([None, 4, 5]),
    weights=st.lists(st.sampled_from([0, 0, 0.25, 1, 100]), min_size=12, max_size=12).filter(any),
)
def test_any_split_gives_the_float64_gradient(seed, count, cut, weights):
    engine, batch = linear_engine(count), make_batch(seed, 12) | {"weight": np.float32(weights)}
    engine.model.w[...] = jnp.ones(8)
    if cut is None:
        metrics = engine.train_step(batch)
    else:
        for rows in slice(cut), slice(cut, None):
            engine.forward_backward({key: x[rows] for key, x in batch.items()})
        metrics = engine.update()
    x, share = np.float64(batch["x"]), np.float64(weights) / sum(weights)
    errors = x.sum(axis=1) - batch["y"]
    np.testing.assert_allclose(metrics.loss, share @ errors**2, rtol=1e-4)
    np.testing.assert_allclose(1 - engine.model.w[...], 2 * (share * errors) @ x, 1e-4, 1e-5)
    assert metrics.weight == sum(weights)


def test_microbatches_are_weighted_by_their_tokens():
    def loss(model, batch):
        return Mean.of(batch["loss"] * model.w[...], where=batch["mask"])

    mask = np.arange(100) < np.array([[10], [100]])
    engine = make_engine(Weights([1.0]), loss_fn=loss, num_microbatches=2)
    metrics = engine.train_step({"loss": np.float32([[1], [2]]) * np.ones(100), "mask": mask})
    np.testing.assert_allclose([metrics.loss, metrics.grad_norm], 210 / 110, rtol=1e-6)


@pytest.mark.parametrize("grad_dtype", [None, jnp.bfloat16])
@pytest.mark.parametrize(("late", "tolerance"), [(1, 0), (2, 0.05), (-3, 0.05)])
def test_512_bfloat16_microbatches_have_their_mean_gradient(grad_dtype, late, tolerance):
    options = {"num_microbatches": 512, "grad_dtype": grad_dtype}
    engine = make_engine(Weights([0.0] * 64, jnp.bfloat16), optax.sgd(1.0), dot, **options)
    grads = np.repeat([[1.0] * 64, [late] * 64], 256, axis=0)
    metrics = engine.train_step({"loss": np.ones(512), "grad": grads})
    np.testing.assert_allclose(metrics.grad_norm, 4 * abs(1 + late), rtol=tolerance)
    np.testing.assert_allclose(np.float32(engine.model.w[...]), -(1 + late) / 2, rtol=tolerance)


def test_bfloat16_gradients_are_summed_in_float32_by_default():
    grads = np.float32(np.random.default_rng(0).integers(1, 64, (512, 1)))
    engine = make_engine(Weights(dtype=jnp.bfloat16), loss_fn=dot, num_microbatches=512)
    norm = engine.train_step({"loss": np.ones(512), "grad": grads}).grad_norm
    np.testing.assert_allclose(norm, grads.mean(), rtol=1e-5)


@pytest.mark.parametrize("count", [1, 2])
def test_grad_dtype_rounds_the_gradients_but_not_their_norm(count):
    options = {"num_microbatches": count, "grad_dtype": jnp.bfloat16}
    engine = make_engine(Weights([0.0] * 1000), optax.sgd(1.0), dot, **options)
    norm = engine.train_step({"loss": np.ones(2), "grad": np.full((2, 1000), 1.001)}).grad_norm
    assert norm.dtype == jnp.float32 and (engine.model.w[...] == -1).all()
    np.testing.assert_allclose(norm, np.sqrt(1000), rtol=1e-6)


def test_a_heavy_weight_does_not_overflow_a_float16_backward_pass():
    def loss(model, batch):
        return Mean(jnp.float32(model.w[...].sum()) * 1e6, 1e6)

    options = {"num_microbatches": 2, "grad_dtype": jnp.float16}
    engine = make_engine(Weights(dtype=jnp.float16), loss_fn=loss, **options)
    assert engine.train_step(np.ones(2)).grad_norm == 1


def test_schedules_count_steps_not_microbatches():
    engine = make_engine(tx=optax.sgd(optax.linear_schedule(0.1, 0, 99)), num_microbatches=4)
    train(engine, make_batches(10))
    assert engine.optimizer.opt_state[1].count[...] == 10


def test_identical_microbatches_get_different_dropout_masks():
    def loss(model, batch):
        return mse(model, batch), {"kept": model.dropout(jnp.ones((len(batch["x"]), 64)))}

    engine = make_engine(MLP(dropout=0.5), loss_fn=loss, num_microbatches=2)
    kept = engine.train_step({"x": np.ones((2, 8)), "y": np.ones(2)}).aux["kept"]
    assert (kept[0] != kept[1]).any()


def rich_loss(model, batch):
    y = batch["y"]
    aux = {"rows": batch["x"], "mean": y.mean(), "positive": Mean.of(y, where=y > 0)}
    return mse(model, batch), aux


def assert_rich_aux(aux, batch):
    y = batch["y"]
    np.testing.assert_array_equal(aux["rows"], batch["x"])
    np.testing.assert_allclose([aux["mean"], aux["positive"]], [y.mean(), y[y > 0].mean()], 1e-5)


def test_aux_is_averaged_or_comes_back_in_order_and_no_microbatch_is_traced_again():
    traces = []
    engine = make_engine(
        loss_fn=lambda *args: traces.append(1) or rich_loss(*args), num_microbatches=4
    )
    assert_rich_aux(engine.train_step(make_batch()).aux, make_batch())
    assert len(traces) == 2  # The second, of shapes alone, shows that the arrays in aux are rows.
    assert_rich_aux(engine.eval_step(make_batch(rows=6)).aux, make_batch(rows=6))


def test_accumulating_by_hand_equals_one_step_on_everything():
    whole, by_hand = make_engine(loss_fn=rich_loss), make_engine(loss_fn=rich_loss)
    batch = make_batch()
    expected = whole.train_step(batch)
    for rows in slice(3), slice(3, None):
        part = {key: x[rows] for key, x in batch.items()}
        np.testing.assert_allclose(by_hand.forward_backward(part).loss, mse(MLP(), part), 1e-5)
    metrics = by_hand.update()
    assert_rich_aux(metrics.aux, batch)
    np.testing.assert_allclose(metrics.loss, expected.loss, rtol=1e-5)
    assert_close(snapshot(by_hand), snapshot(whole))


def test_batch_statistics_are_staged_until_the_update():
    engine, reference = make_engine(MLP(batch_norm=True)), MLP(batch_norm=True)
    before = learned(engine)
    engine.forward_backward(make_batch())
    engine.discard_gradients()
    with compilations() as compiled:
        engine.forward_backward(make_batch())
        engine.forward_backward(poisoned(make_batch()))
    assert not compiled
    assert engine.update().skip_reason == SkipReason.NONFINITE
    for batch in make_batches(2):
        engine.forward_backward(batch)
        reference(batch["x"])
    assert_same_bits(learned(engine), before)
    engine.update()
    assert_close(snapshot(engine.model, nnx.BatchStat), snapshot(reference, nnx.BatchStat))


def test_calls_out_of_order_are_refused():
    engine = make_engine(tx=optax.sgd(0.1))
    with pytest.raises(RuntimeError, match="forward_backward"):
        engine.update()
    engine.forward_backward(make_batch())
    with pytest.raises(RuntimeError, match="discard_gradients"):
        engine.train_step(make_batch())
    engine.model.extra = nnx.Param(jnp.ones(1))
    with pytest.raises(ValueError, match="discard_gradients"):
        engine.update()
    del engine.model.extra
    assert engine.update().step == 1


def test_a_line_search_says_that_it_needs_train_step():
    engine = make_engine(tx=optax.lbfgs())
    engine.forward_backward(make_batch())
    with pytest.raises(ValueError, match="Use train_step"):
        engine.update()


def test_evaluate_is_exactly_weighted_in_eval_mode_and_changes_nothing():
    engine = make_engine(MLP(dropout=0.5, batch_norm=True), loss_fn=rich_loss)
    before, batch = snapshot(engine), make_batch()
    parts = [{key: x[rows] for key, x in batch.items()} for rows in (slice(3), slice(3, None))]
    result, reference = engine.evaluate(iter(parts)), engine.copy_model()
    reference.eval()
    assert result.keys() == {"loss", "mean", "positive"}
    np.testing.assert_allclose(result["loss"], mse(reference, batch), rtol=1e-5)
    assert_rich_aux(result | {"rows": batch["x"]}, batch)
    predicted = engine.predict(lambda engine, batch: engine.model(batch["x"]), batch)
    np.testing.assert_allclose(predicted, reference(batch["x"]), atol=1e-6)
    assert_same_bits(snapshot(engine), before)
    assert not engine.model.dropout.deterministic
    with pytest.raises(ValueError, match="no batches"):
        engine.evaluate([])
    with pytest.raises(TypeError, match="put a single batch in a list"):
        engine.evaluate(batch)


def test_a_key_in_the_batch_gives_each_microbatch_its_own_noise():
    def loss(model, batch):
        return mse(model, batch), {"noise": jax.random.normal(batch["key"], batch["y"].shape)}

    engine = make_engine(loss_fn=loss, num_microbatches=4)
    noise = engine.train_step(make_batch() | {"key": jax.random.key(0)}).aux["noise"]
    assert len(np.unique(noise)) == 16


def test_grad_dtype_leaves_complex_gradients_whole():
    def loss(model, batch):
        return (jnp.abs(model.w[...]) ** 2).sum()

    engine = make_engine(Weights([3 + 4j], jnp.complex64), loss_fn=loss, grad_dtype=jnp.float32)
    assert engine.train_step(make_batch()).grad_norm == pytest.approx(10)


def test_each_evaluated_batch_has_its_own_noise_and_every_evaluation_the_same():
    def loss(model, batch):
        noise = model.rngs.normal(batch["y"].shape)
        return 0 * mse(model, batch) + noise.mean(), {"noise": noise}

    model = MLP()
    model.rngs = nnx.Rngs(0)
    engine, batches = make_engine(model, loss_fn=loss, num_microbatches=2), [make_batch()] * 200
    first, single = engine.evaluate(batches), engine.eval_step(batches[0])
    assert len(np.unique(single.aux["noise"])) == 16
    assert abs(first["loss"]) < 3 / np.sqrt(200 * 16) < abs(single.loss)
    engine.train_step(batches[0])
    assert engine.evaluate(batches) == first


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [None, make_mesh], ids=["one", "mesh"])
def test_means_that_are_arrays_combine(mesh):
    def loss(model, batch):
        classes = jax.nn.one_hot(batch["x"][:, :2].argmax(axis=1), 3)
        counts = Mean(classes.T @ classes, len(classes))
        return mse(model, batch), {
            "counts": counts,
            "y": Mean(batch["y"] @ classes, classes.sum(0)),
        }

    batch, engine = (
        make_batch(),
        make_engine(loss_fn=loss, num_microbatches=2, mesh=mesh and mesh(data=2)),
    )
    labels, halves = batch["x"][:, :2].argmax(axis=1), [slice(4), slice(4, None)]
    parts = [{key: x[rows] for key, x in batch.items()} for rows in halves]
    stepped, evaluated = engine.train_step(batch).aux, engine.evaluate(parts)
    list(map(engine.forward_backward, parts))
    for aux in stepped, evaluated, engine.update().aux:
        np.testing.assert_allclose(aux["counts"], np.diag(np.bincount(labels, minlength=3)) / 16)
        np.testing.assert_allclose(
            aux["y"][:2], [batch["y"][labels == c].mean() for c in (0, 1)], 1e-5
        )
    assert np.isnan(evaluated["y"][2])
