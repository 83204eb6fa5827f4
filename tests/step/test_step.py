"""The guarded step against plain optax."""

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
    dictated,
    dot,
    learned,
    make_batch,
    make_batches,
    make_engine,
    masked_mse,
    mse,
    poisoned,
    snapshot,
    train,
    train_by_hand,
)
from maxengine import Engine, Mean, SkipReason, SpikeRule


@pytest.mark.parametrize("clip_norm", [0.01, 1000.0])
def test_clipping_is_that_of_optax(clip_norm):
    engine = make_engine(tx=optax.sgd(1.0), clip_norm=clip_norm)
    metrics = train(engine, make_batches(2))[0]
    tx = optax.chain(optax.clip_by_global_norm(clip_norm), optax.sgd(1.0))
    assert_close(snapshot(engine.model), snapshot(train_by_hand(MLP(), tx, make_batches(2))))
    norm = optax.tree.norm(nnx.grad(mse)(MLP(), make_batch()))
    np.testing.assert_allclose(metrics.grad_norm, norm, rtol=1e-5)
    np.testing.assert_allclose(metrics.clip_scale, min(1, clip_norm / norm), rtol=1e-5)


def test_guards_that_do_not_fire_change_nothing():
    engine = make_engine(clip_norm=1e6, skip_spikes=True)
    metrics = train(engine, make_batches(100))
    assert not any(m.skipped for m in metrics) and metrics[-1].step == 100
    reference = train_by_hand(MLP(), optax.adamw(1e-2), make_batches(100))
    assert_close(snapshot(engine.model), snapshot(reference))


@pytest.mark.slow
@pytest.mark.parametrize("jitted", [True, False])
@pytest.mark.parametrize("mask", [True, False])
def test_zero_gradients_and_zero_weight_under_debug_nans(jitted, mask):
    engine = make_engine(Weights(), loss_fn=dot, clip_norm=1.0, skip_spikes=SpikeRule(4))
    with jax.debug_nans(), jax.disable_jit(not jitted):
        metrics = train(engine, [dictated(grad=0.0) | {"mask": np.array([mask])}] * 2)[-1]
    assert (metrics.clip_scale, metrics.grad_norm, metrics.skipped) == (1, 0, not mask)


def test_nan_batch_under_debug_nans_raises_and_keeps_the_weights():
    engine = make_engine()
    engine.train_step(make_batch())
    before = snapshot(engine)
    with jax.debug_nans(), pytest.raises(FloatingPointError):
        engine.train_step(poisoned(make_batch()))
    assert_same_bits(snapshot(engine), before)
    assert not engine.train_step(make_batch()).skipped


def test_float16_gradient_of_300_is_clipped_to_1():
    model = Weights(dtype=jnp.float16)
    engine = make_engine(model, optax.sgd(1.0), dot, clip_norm=1.0, loss_scaling=False)
    assert engine.train_step(dictated(grad=300)).grad_norm == 300
    assert engine.model.w[...].tolist() == [-1]


@pytest.mark.parametrize(
    ("loss", "grad", "reason"),
    [(100, 1, "LOSS_SPIKE"), (1, 100, "GRAD_SPIKE"), (100, 100, "LOSS_SPIKE")],
)
def test_spikes_are_skipped_even_though_clipping_would_hide_them(loss, grad, reason):
    engine = make_engine(Weights(), loss_fn=dot, skip_spikes=SpikeRule(4, 1.0), clip_norm=0.5)
    train(engine, [dictated()] * 2)
    before = learned(engine)
    assert engine.train_step(dictated(loss, grad)).skip_reason == SkipReason[reason]
    assert_same_bits(learned(engine), before)


@pytest.mark.parametrize("position", [0, 5])
@pytest.mark.parametrize("bad", [(np.nan, 1), (np.inf, 1), (-np.inf, 1), (1, np.inf), (1, 1e20)])
def test_a_nonfinite_step_alone_is_skipped_and_not_recorded(position, bad):
    engine = make_engine(Weights(), loss_fn=dot, skip_spikes=SpikeRule(8))
    batches = [dictated()] * 8
    batches[position] = dictated(*bad)
    reasons = [int(m.skip_reason) for m in train(engine, [*batches, dictated(loss=50)])]
    expected = [SkipReason.NONFINITE if i == position else SkipReason.NONE for i in range(8)]
    assert reasons == [*expected, SkipReason.LOSS_SPIKE]
    assert engine.skip_state.recorded[...] == 8


def test_a_skipped_step_changes_nothing():
    def scheduled():
        tx = optax.adamw(optax.linear_schedule(0.1, 0.01, 5), weight_decay=0.1)
        return make_engine(MLP(batch_norm=True), tx, masked_mse, clip_norm=1.0)

    clean, disturbed = scheduled(), scheduled()

    @given(
        seed=st.integers(0, 1000),
        row=st.integers(0, 15),
        fault=st.sampled_from([np.nan, np.inf, -np.inf, 1e30, None]),
    )
    def check(seed, row, fault):
        good = make_batch(seed) | {"mask": np.ones(16, bool)}
        bad = good | {"mask": np.zeros(16, bool)} if fault is None else poisoned(good, fault, row)
        train(clean, [good, good])
        reason = train(disturbed, [good, bad, good])[1].skip_reason
        assert reason == (SkipReason.EMPTY if fault is None else SkipReason.NONFINITE)
        assert_same_bits(learned(disturbed), learned(clean))
        assert 2 * disturbed.step[...] == 3 * disturbed.optimizer.step[...]

    check()


def test_state_that_overflows_behind_a_finite_loss_is_not_committed(warnings_of):
    class Watchful(Weights):
        def __init__(self):
            super().__init__()
            self.energy, self.peak = nnx.BatchStat(jnp.zeros(())), nnx.BatchStat(-jnp.inf)

    def loss(model, batch):
        model.energy[...] += batch["loss"].sum() ** 2
        model.peak[...] += 0  # Was never finite, which is no fault of this batch.
        return dot(model, batch)

    engine = make_engine(Watchful(), loss_fn=loss)
    assert [bool(m.skipped) for m in train(engine, [dictated(2), dictated(1e30)])] == [False, True]
    assert engine.model.energy[...] == 4 and "model.energy" in warnings_of()[0]


def test_rng_streams_advance_on_a_skip():
    engine = make_engine(MLP(dropout=0.5))
    engine.train_step(poisoned(make_batch()))
    assert engine.model.dropout.rngs.count[...] == 1


def test_tied_weights_count_once_and_stay_tied():
    model = Weights([1.0])
    model.again = model.w
    engine = make_engine(model, optax.sgd(1.0), lambda m, x: (m.w[...] + 2 * m.again[...]).sum())
    assert engine.train_step(np.ones(1)).grad_norm == 3
    assert model.again is model.w and model.w[...] == -2


def test_lora_trains_the_adapters_alone():
    def make():
        return nnx.LoRALinear(8, 1, lora_rank=2, rngs=nnx.Rngs(0))

    def loss(model, batch):
        return mse(lambda x: model(x)[:, 0], batch)

    engine = make_engine(make(), loss_fn=loss, wrt=nnx.LoRAParam)
    base = engine.model.kernel[...]
    metrics = train(engine, make_batches(3))
    assert engine.model.kernel[...] is base and not base.is_deleted()
    reference = train_by_hand(make(), optax.adamw(1e-2), make_batches(3), loss, nnx.LoRAParam)
    assert_close(snapshot(engine.model), snapshot(reference))
    grads = nnx.grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam))(make(), make_batch())
    np.testing.assert_allclose(metrics[0].grad_norm, optax.tree.norm(grads), rtol=1e-5)
    assert not any("kernel" in path for path in snapshot(engine.optimizer))


def by_rank(params):
    return jax.tree.map(lambda x: "matrix" if x.ndim == 2 else "other", params)


OPTIMIZERS = {
    "adafactor": lambda: optax.adafactor(1e-2, min_dim_size_to_factor=4),
    "muon": lambda: optax.contrib.muon(1e-2),
    "schedule_free": lambda: optax.contrib.schedule_free_adamw(1e-2),
    "prodigy": lambda: optax.contrib.prodigy(),
    "plateau": lambda: optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau(patience=1)),
    "inject": lambda: optax.inject_hyperparams(optax.adam)(optax.linear_schedule(0.1, 0, 9)),
    "partition": lambda: optax.partition(
        {"matrix": optax.adam(1e-2), "other": optax.sgd(0.1)}, by_rank
    ),
    "lbfgs": lambda: optax.lbfgs(),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_match_the_hand_written_step(name):
    engine, batches = make_engine(tx=OPTIMIZERS[name]()), make_batches(4)
    engine.train_step(batches[0])
    with compilations() as compiled:
        train(engine, batches[1:])
    reference = train_by_hand(MLP(), OPTIMIZERS[name](), batches)
    assert_close(snapshot(engine.model), snapshot(reference), 1e-4)
    assert not compiled


@pytest.mark.parametrize("clip_norm", [None, 0.1])
def test_bfloat16_weights_keep_their_dtype_and_compile_once(clip_norm, warnings_of):
    tx = optax.adamw(1e-2, mu_dtype=jnp.bfloat16)
    engine = make_engine(MLP(param_dtype=jnp.bfloat16), tx, clip_norm=clip_norm)
    dtypes = {path: x.dtype for path, x in learned(engine).items()}
    with compilations() as compiled:
        metrics = train(engine, [make_batch()] * 5)
    assert len(compiled) == 1 and metrics[-1].loss < metrics[0].loss
    assert {path: x.dtype for path, x in learned(engine).items()} == dtypes
    adam = engine.optimizer.opt_state[0]
    assert adam.mu.first.kernel.dtype == jnp.bfloat16 and adam.nu.first.kernel.dtype == jnp.float32
    assert not warnings_of()


def test_float64_is_not_narrowed():
    with jax.enable_x64():
        engine = make_engine(Weights(dtype=jnp.float64), optax.sgd(1), dot, skip_spikes=True)
        engine.num_microbatches = 2
        batch = {"loss": np.ones(2), "grad": np.full((2, 1), 1 + 1e-12)}
        train(engine, [batch] * 2)
        assert engine.model.w[...].item() == -2 * (1 + 1e-12)


def test_a_layer_that_rewrites_its_weight_trains_as_under_nnx():
    def make():
        return nnx.SpectralNorm(nnx.Linear(8, 1, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(1))

    def loss(model, batch):
        return mse(lambda x: model(x)[:, 0], batch)

    engine, model = make_engine(make(), optax.sgd(0.1), loss), make()
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    for batch in make_batches(2):
        engine.train_step(batch)
        optimizer.update(model, nnx.grad(loss)(model, batch))
    assert_close(snapshot(engine.model), snapshot(model))


@pytest.mark.parametrize("width", [128, 512])  # Without and with the kept gradient buffers.
def test_the_step_updates_in_place_with_no_copy_of_the_state(width):
    layers = [nnx.Linear(width, width, rngs=nnx.Rngs(i)) for i in range(6)]
    engine = Engine(
        nnx.Sequential(*layers),
        optax.adamw(1e-3),
        lambda model, x: Mean.of(model(x) ** 2),
        clip_norm=1.0,
        skip_spikes=True,
    )
    batch, weights = jax.ShapeDtypeStruct((2, width), jnp.float32), 6 * width * width * 4
    stats = engine.lower(batch).compile().memory_analysis()
    assert stats.output_size_in_bytes - stats.alias_size_in_bytes < weights / 20
    assert engine.memory_report(batch)["temporaries"] < 1.4 * weights
    assert stats.temp_size_in_bytes < (0.4 if width == 512 else 1.4) * weights
