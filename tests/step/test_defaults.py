"""With no option given, a step does the right thing or refuses."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from helpers import (
    MLP,
    Weights,
    assert_close,
    assert_same_bits,
    dictated,
    dot,
    learned,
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
from maxengine import Engine, Mean, SkipReason, SpikeRule, restore_model
from maxengine.callbacks import EarlyStopping, KeepBest


def tiny_gradient(model, batch):
    return jnp.float32((model.w[...].astype(jnp.float16) * batch.astype(jnp.float16)).sum()) / 1e4


@pytest.mark.parametrize("way", ["step", "block", "by hand", "jit"])
def test_a_float16_backward_pass_is_scaled(way):
    def moved(**options):
        engine = make_engine(Weights(), optax.sgd(1.0), tiny_gradient, **options)
        batch = np.float32([1e-4])
        if way == "by hand":
            engine.forward_backward(batch)
            engine.model.eval()
            engine.loss_fn = lambda m, b: tiny_gradient(m, b)
            engine.update()
        elif way == "block":
            engine.train_steps(batch[None])
        else:
            (nnx.jit(Engine.train_step) if way == "jit" else Engine.train_step)(engine, batch)
        return float(engine.model.w[0])

    assert moved() == pytest.approx(-1e-8, rel=0.01) and moved(loss_scaling=False) == 0


def test_a_float32_step_is_the_program_that_it_is_without_the_options():
    def operations(**options):
        text = make_engine(**options).lower(make_batch()).as_text()
        return text.count("stablehlo.")

    assert operations() == operations(loss_scaling=False, stochastic_rounding=False)


@pytest.mark.parametrize("microbatches", [1, 2])
def test_complex_weights_descend(microbatches):
    model = Weights([3 + 4j], jnp.complex64)
    loss = lambda m, _: jnp.abs(m.w[0]) ** 2  # noqa: E731
    make_engine(model, optax.sgd(0.1), loss, num_microbatches=microbatches).train_steps(
        np.ones((20, 2))
    )
    assert complex(model.w[0]) == pytest.approx((3 + 4j) * 0.8**20, rel=1e-4)


def test_weights_that_the_optimizer_freezes_do_not_count_in_the_norm():
    def labels(params):
        return jax.tree.map_with_path(lambda path, _: "last" in str(path), params)

    tx = optax.partition({True: optax.sgd(0.1), False: optax.set_to_zero()}, labels)
    engine = make_engine(tx=tx, clip_norm=0.1)
    narrow = make_engine(tx=optax.sgd(0.1), clip_norm=0.1, wrt=nnx.PathContains("last"))
    ours, theirs = (each.train_step(make_batch()).grad_norm for each in (engine, narrow))
    assert ours == pytest.approx(float(theirs))
    assert_close(snapshot(engine.model), snapshot(narrow.model))


def test_under_reduce_once_a_shard_of_weight_0_keeps_its_gradient():
    def loss(model, batch):
        return Mean((model.w[0] * batch["total"]).sum(), batch["weight"].sum())

    batch = {"total": np.float32([1, 2]), "weight": np.float32([4, 0])}
    engine = make_engine(Weights(), optax.sgd(1.0), loss, mesh=make_mesh(data=2), reduce_once=True)
    engine.train_step(batch)
    assert engine.model.w[0] == -3 / 4


@pytest.mark.parametrize("is_counter", [True, False])
def test_under_reduce_once_an_integer_is_summed_only_if_it_counts(is_counter):
    class Noting(Engine):
        def loss(self, model, batch):
            old = self.noted[...]
            self.noted[...] = old + len(batch["x"]) if is_counter else jnp.maximum(old, 7)
            return mse(model, batch)

    engine = Noting(MLP(), optax.sgd(0.1), mesh=make_mesh(data=2), reduce_once=True)
    engine.noted = nnx.Variable(jnp.int32(0))
    if is_counter:
        engine.train_step(make_batch())
        assert engine.noted[...] == 16
    else:
        with pytest.raises(ValueError, match=r"writes noted.*Only counters"):
            engine.train_step(make_batch())


def test_integers_beyond_32_bits_are_refused_if_the_loss_reads_them():
    batch = make_batch() | {"id": np.arange(16) + 2**40}
    assert not make_engine().train_step(batch).skipped
    engine = make_engine(loss_fn=lambda m, b: mse(m, b) * b["id"].mean())
    engine.train_step(batch | {"id": np.arange(16)})
    for method in engine.train_step, engine.eval_step:
        with pytest.raises(ValueError, match=r'batch\["id"\] holds integers that do not fit'):
            method(batch)
    assert engine.step[...] == 1


def test_a_batch_that_would_wreck_the_statistics_is_skipped():
    def scaled(factor):
        return make_batch() | {"x": factor * make_batch()["x"]}

    engine = make_engine(MLP(batch_norm=True))
    train(engine, make_batches(2))
    before = learned(engine)
    assert train(engine, [scaled(255)])[0].skip_reason == SkipReason.STATE_SPIKE
    assert_same_bits(learned(engine), before)
    still = make_engine(MLP(batch_norm=True), optax.sgd(0.0))
    assert not any(
        m.skipped for m in train(still, [make_batch(1)] * 20 + [make_batch(2), scaled(1.2)])
    )


def test_once_a_model_is_nearly_right_a_hard_batch_is_no_spike_and_a_corrupt_one_is():
    rng = np.random.default_rng(0)
    losses, norms = np.geomspace(2.3, 1e-3, 300), np.geomspace(3, 1e-2, 300)
    losses, norms = (np.append(x, x[-1] * rng.uniform(0.9, 1.1, 200)) for x in (losses, norms))
    losses[[450, 460, 470]], norms[[450, 460, 470]] = [0.4, 5.0, 0.4], [2.0, 2.0, 50.0]
    assert np.flatnonzero(SpikeRule().replay(losses, norms)).tolist() == [460, 470]
    assert SpikeRule(winsorize=0).replay(losses, norms)[450]
    engine = make_engine(Weights(), optax.sgd(0.0), dot, skip_spikes=True)
    skipped = engine.train_steps(stacked(list(map(dictated, losses, norms)))).skipped
    assert np.flatnonzero(skipped).tolist() == [460, 470]


def test_the_averaged_model_is_in_eval_mode():
    class Noisy(Engine):
        def loss(self, model, batch):
            target = self.averaged_model(batch["x"])
            return mse(model, batch), {"target": target}

    def build():
        return MLP(dropout=0.5, batch_norm=True)

    (expected := build()).eval()
    target = (
        Noisy(build(), optax.sgd(0.1), average_weights=0.9).train_step(make_batch()).aux["target"]
    )
    np.testing.assert_allclose(target, expected(make_batch()["x"]), rtol=1e-5, atol=1e-6)


def test_the_averages_decay_may_follow_a_schedule():
    engine = make_engine(Weights(), optax.sgd(1.0), dot, average_weights=lambda n: n / (n + 1))
    train(engine, [dictated(), dictated(np.nan), dictated(), dictated()])
    assert engine.averaged_model.w[0] == pytest.approx(np.mean([-1, -2, -3]))


def test_a_penalty_is_added_to_a_mean_whatever_the_split():
    def loss(model, batch):
        return Mean.of(model.w[0] * batch["x"], where=batch["real"]) + model.w[0] ** 2

    batch = {"x": np.float32([1, 2, 3, 9]), "real": np.array([1, 1, 1, 0])}
    engine = make_engine(Weights([3.0]), optax.sgd(1.0), loss, num_microbatches=2)
    assert engine.train_step(batch).loss == 3 * 2 + 9 and engine.model.w[0] == pytest.approx(
        3 - 2 - 6
    )
    with pytest.raises(TypeError, match="different weights"):
        Mean(1.0, 1.0) + Mean(1.0, 2.0)


def test_training_a_whole_model_in_eval_mode_warns_once(warnings_of):
    partly, wholly = (MLP(dropout=0.1, batch_norm=True) for _ in range(2))
    partly.norm.eval()
    wholly.eval()
    train(make_engine(partly), make_batches(2))
    assert not warnings_of()
    train(make_engine(wholly), [make_batch(), make_batch(rows=8)])
    [warning] = warnings_of()
    assert "model.train()" in warning


def test_diagnose_after_a_skipped_update_has_the_right_batch_or_says_so():
    engine = make_engine()
    engine.forward_backward(poisoned(make_batch(), row=3))
    engine.update()
    assert engine.diagnose().rows[0] == 3
    for batch in poisoned(make_batch()), make_batch(1):
        engine.forward_backward(batch)
    engine.update()
    with pytest.raises(ValueError, match="over several batches"):
        engine.diagnose()


def test_a_metric_that_is_no_loss_needs_its_mode(tmp_path):
    for build in (
        lambda: KeepBest(tmp_path, "eval/accuracy"),
        lambda: EarlyStopping("eval/f1", patience=1),
    ):
        with pytest.raises(ValueError, match="mode='max'"):
            build()


def test_the_best_weights_that_are_restored_are_those_that_were_scored(tmp_path):
    engine, held_out = (
        make_engine(average_weights=0.9, wrt=nnx.PathContains("last")),
        [make_batch(9)],
    )
    best = KeepBest(tmp_path, "eval/averaged/loss", include_frozen=False)
    history = engine.fit(make_batches(6), eval_batches=held_out, eval_every=2, callbacks=[best])
    score = mse(restore_model(tmp_path, MLP()), held_out[0])
    assert score == pytest.approx(np.nanmin(history["eval/averaged/loss"]), rel=1e-5)
    assert '"omitted": true' in (tmp_path / "6" / "manifest.json").read_text()
