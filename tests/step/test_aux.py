"""How aux combines, batches whose arrays differ in length, and noise outside training."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from helpers import (
    MLP,
    assert_close,
    assert_same_bits,
    make_batch,
    make_engine,
    make_mesh,
    mse,
    snapshot,
    train_by_hand,
)
from maxengine import Max, Mean, Sum


def with_totals(model, batch):
    y = batch["y"]
    aux = {"most": Max(y.max()), "positive": Sum((y > 0).sum()), "columns": Max(batch["x"].max(0))}
    return mse(model, batch), aux | {"bytes": Sum(jnp.uint8(100))}


@pytest.mark.parametrize("reduce_once", [False, True])
def test_max_and_sum_combine_exactly_over_microbatches_devices_and_batches(reduce_once):
    options = {"mesh": make_mesh(data=2), "reduce_once": True} if reduce_once else {}
    engine = make_engine(loss_fn=with_totals, num_microbatches=4, **options)
    batches = [make_batch(0), make_batch(1)]

    def assert_exact(aux, parts):
        x, y = (np.concatenate([part[key] for part in parts]) for key in "xy")
        assert (aux["most"], aux["positive"]) == (y.max(), (y > 0).sum())
        np.testing.assert_array_equal(aux["columns"], x.max(0))

    aux = engine.train_step(batches[0]).aux
    assert_exact(aux, batches[:1])
    assert aux["bytes"] == 400 * (1 + reduce_once)
    assert_exact(engine.evaluate(batches), batches)
    list(map(engine.forward_backward, batches))
    assert_exact(engine.update().aux, batches)


@pytest.mark.parametrize("method", ["train_step", "eval_step", "forward_backward"])
def test_a_vector_that_is_as_long_as_a_microbatch_is_not_taken_for_rows(method):
    def call(wrap):
        def loss(model, batch):
            return mse(model, batch), {"load": wrap(batch["x"].mean(0))}

        microbatches = 1 if method == "forward_backward" else 4
        engine = make_engine(loss_fn=loss, num_microbatches=microbatches)
        return getattr(engine, method)(make_batch(rows=8 * microbatches)).aux["load"]

    with pytest.raises(ValueError, match=r'aux\["load"\] has shape \(8,\).*Mean'):
        call(lambda x: x)
    assert call(lambda x: Mean(x, 1)).shape == (8,)


def semi_supervised(model, batch):
    return mse(model, batch) + jnp.mean(model(batch["unlabelled"]) ** 2)


@pytest.mark.parametrize("on_mesh", [False, True])
def test_arrays_with_different_numbers_of_rows_train_as_by_hand(on_mesh):
    def loss(model, batch):
        return semi_supervised(model, batch), {"y": batch["y"], "u": batch["unlabelled"]}

    batch = make_batch(rows=8) | {"unlabelled": make_batch(1, rows=56)["x"]}
    options = {"mesh": make_mesh(data=2)} if on_mesh else {}
    engine = make_engine(tx=optax.sgd(0.1), loss_fn=loss, num_microbatches=4, **options)
    aux = engine.train_step(batch).aux
    assert_close(
        snapshot(engine.model),
        snapshot(train_by_hand(MLP(), optax.sgd(0.1), [batch], semi_supervised)),
    )
    assert_same_bits(
        {k: np.asarray(x) for k, x in aux.items()}, {"u": batch["unlabelled"], "y": batch["y"]}
    )
    with pytest.raises(ValueError, match=r'batch\["unlabelled"\] has 54 rows'):
        engine.train_step(batch | {"unlabelled": batch["unlabelled"][:54]})
    if not on_mesh:
        batch["unlabelled"][41, 0] = np.nan
        assert engine.diagnose(batch).rows[0] == 41


def sample(engine, batch):
    return engine.model.rngs.normal(batch.shape)


def test_predict_and_eval_step_draw_afresh_and_evaluate_repeats_itself():
    def build():
        model = MLP()
        model.rngs = nnx.Rngs(0)
        return make_engine(
            model, loss_fn=lambda m, x: m.rngs.uniform(()) + 0 * m.last.bias[0], num_microbatches=2
        )

    engine, plain, batch = build(), build(), np.zeros(100, np.float32)
    first, samples, noise = engine.evaluate([batch] * 2), [], []
    for step in range(2):
        samples += [engine.predict(sample, batch) for _ in range(5)]
        noise += [float(engine.eval_step(batch).loss) for _ in range(2)]
        assert engine.train_step(batch).loss == plain.train_step(batch).loss, step
    assert len(np.unique(samples)) == 1000 and len(set(noise)) == 4
    assert engine.evaluate([batch] * 2) == first != engine.evaluate([batch])
