"""Half precision that learns: stochastic rounding and loss scaling."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from helpers import (
    Weights,
    assert_same_bits,
    dictated,
    dot,
    make_engine,
    make_mesh,
    snapshot,
    stacked,
    train,
)
from maxengine._numerics.rounding import hashed_bits, round_stochastically

SIZE = 4096
ONES = dictated(grad=[1] * SIZE)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("value", [1.001, -0.30001, 2.0, np.inf, np.nan])
def test_rounding_is_unbiased_and_picks_a_neighbour(dtype, value):
    x = jnp.full(100_000, value, jnp.float32)
    rounded = np.float64(round_stochastically(x, dtype, hashed_bits(x.shape, 7)))
    step = float(jnp.finfo(dtype).eps) * abs(value) if np.isfinite(value) else 0
    np.testing.assert_allclose(rounded.mean(), value, rtol=0, atol=step / 100)
    assert len(np.unique(rounded)) <= 2


def bfloat16_engine(tx, **options):
    return make_engine(Weights([1.0] * SIZE, jnp.bfloat16), tx, dot, **options)


@pytest.mark.parametrize(("stochastic", "expected"), [(False, 1.0), (None, 0.95)])
def test_small_updates_to_a_bfloat16_weight_add_up(stochastic, expected, warnings_of):
    engine = bfloat16_engine(optax.adam(1e-4), stochastic_rounding=stochastic)
    engine.train_steps(stacked([ONES] * 500))
    assert np.float64(engine.model.w[...]).mean() == pytest.approx(expected, abs=1e-3)
    assert not warnings_of()


def test_a_bfloat16_moment_reaches_its_mean():
    tx = optax.adam(0.0, b1=0.999, mu_dtype=jnp.bfloat16)
    engine = bfloat16_engine(tx, stochastic_rounding=True)
    engine.train_steps(stacked([ONES] * 1000))
    moment = engine.optimizer.opt_state[0].mu.w[...]
    assert moment.dtype == jnp.bfloat16
    assert np.float64(moment).mean() == pytest.approx(1 - 0.999**1000, abs=3e-3)


def test_rounding_is_the_same_on_every_replica_and_after_a_resume(tmp_path):
    def build(**options):
        return bfloat16_engine(optax.sgd(2**-10), stochastic_rounding=True, **options)

    batch = jax.tree.map(lambda x: x.repeat(8, axis=0), ONES)
    whole, first, resumed = build(), build(), build(mesh=make_mesh(), strategy="zero1")
    train(whole, [batch] * 4), train(first, [batch] * 2)
    first.save(tmp_path)
    resumed.restore(tmp_path)
    train(resumed, [batch] * 2)
    assert_same_bits(snapshot(resumed), snapshot(whole))
    shards = resumed.model.w[...].addressable_shards
    assert len({np.asarray(x.data).tobytes() for x in shards}) == 1 < len(np.unique(shards[0].data))


def float16_engine(**options):
    def loss(model, batch):
        errors = (model.w[...].astype(jnp.float16) - batch["y"].astype(jnp.float16)) ** 2
        return errors.astype(jnp.float32).mean() * batch["share"]

    return make_engine(Weights(), optax.adam(0.1, eps=1e-20), loss, **options)


def target(share, y=1.0):
    return {"y": np.full(4, y), "share": share}


@pytest.mark.parametrize("count", [1, 2])
def test_a_float16_gradient_that_would_vanish_trains_with_loss_scaling(count, warnings_of):
    tiny = target(2.0**-26)  # What each pixel gets of a mean over 256 large images.
    unscaled = float16_engine(loss_scaling=False, num_microbatches=count)
    assert train(unscaled, [tiny] * 2)[0].grad_norm == 0
    metrics = train(float16_engine(num_microbatches=count), [tiny] * 9)
    assert metrics[0].grad_norm == 2.0**-25 and metrics[-1].loss < metrics[0].loss / 10
    assert not warnings_of()


def test_the_scale_is_found_quietly_and_saved_and_a_bad_batch_still_warns(tmp_path, warnings_of):
    engine = float16_engine(loss_scaling=True, max_consecutive_skips=2)
    metrics = train(engine, [target(32.0)] * 8)  # The gradient is 64, and float16 ends at 2**16.
    assert [bool(m.skipped) for m in metrics] == [True] * 6 + [False] * 2
    assert metrics[6].grad_norm == 64 and not warnings_of()
    train(searching := float16_engine(loss_scaling=True), [target(32.0)] * 3)
    assert searching.skip_state.streak[...] == 0  # So no stall is near.
    train(engine, [target(1.0, np.nan)])
    assert engine.skip_state.loss_scale[...] == 2**9 and len(warnings_of()) == 1
    engine.save(tmp_path)
    (resumed := float16_engine(loss_scaling=True)).restore(tmp_path)
    resumed.train_steps(stacked([target(0.01)] * 2000))
    assert resumed.skip_state.loss_scale[...] == 2**10
    float16_engine().restore(tmp_path)


def test_float16_rounds_without_bias_below_its_normal_numbers():
    x = jnp.full(100_000, -1e-8)
    rounded = np.float64(round_stochastically(x, jnp.float16, hashed_bits(x.shape, 7)))
    assert set(rounded) == {0, -(2.0**-24)} and rounded.mean() == pytest.approx(-1e-8, rel=0.02)


def test_weights_are_rounded_under_an_optimizer_that_branches():
    tx = optax.apply_if_finite(optax.adam(1e-4, mu_dtype=jnp.bfloat16), 5)
    (engine := bfloat16_engine(tx, stochastic_rounding=True)).train_steps(stacked([ONES] * 500))
    assert np.float64(engine.model.w[...]).mean() == pytest.approx(0.95, abs=3e-3)


@pytest.mark.parametrize(
    "tx",
    [
        optax.contrib.sam(optax.sgd(2.0**22), optax.sgd(2.0**20), opaque_mode=True),
        optax.chain(optax.sgd(2.0**22), optax.scale_by_backtracking_linesearch(5, store_grad=True)),
        optax.contrib.sophia(0.1, b2=0.5, gamma=10.0, eps=1e-12, update_interval=1),
    ],
    ids=["sam", "line search", "sophia"],
)
def test_loss_scaling_reaches_the_gradients_that_others_take(tx):
    def run(dtype, **options):
        def loss(model, y):
            errors = (model.w[...].astype(dtype) - y.astype(dtype)) ** 2
            return errors.astype(jnp.float32).mean() * 2.0**-26

        engine = make_engine(Weights(), tx, loss, **options)
        train(engine, [np.ones(4)] * 2)
        return engine.model.w[...], engine.diagnose(np.ones(4)).row_grad_norms

    for found, expected in zip(run(jnp.float16, loss_scaling=True), run(jnp.float32), strict=True):
        np.testing.assert_allclose(found, expected, rtol=0.02)
