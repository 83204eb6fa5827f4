"""The engine as a live object: changes between steps, donation, transforms and interrupts."""

import copy
import dataclasses
import gc
import os
import signal
import threading
from unittest import mock

import jax
import jax.extend.backend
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
    compilations,
    dictated,
    dot,
    learned,
    make_batch,
    make_batches,
    make_engine,
    mse,
    poisoned,
    snapshot,
    stacked,
    train,
    train_by_hand,
)
from maxengine import Engine, SkipReason, SpikeRule
from maxengine._host import program
from maxengine._host.runner import Runner

BATCH = make_batch()


class Distilling(Engine):
    def __init__(self, model, **options):
        super().__init__(model, optax.sgd(0.1), **options)
        self.alias = model.first  # An alias that sorts before "model".
        self.teacher = MLP(1)
        self.beta = nnx.Variable(1.0)
        self.seen = nnx.Variable(jnp.zeros((), jnp.int32))

    def loss(self, model, batch):
        assert self.model is model
        self.seen[...] += len(batch["x"])
        target = self.teacher(batch["x"])
        return self.beta.get_value() * mse(self.model, batch | {"y": target})


def assert_next_step_sees_the_live_model(engine):
    expected = mse(engine.copy_model(), BATCH)
    np.testing.assert_allclose(engine.train_step(BATCH).loss, expected, rtol=1e-5)


@pytest.mark.slow
def test_mode_weights_layers_and_attributes_never_go_stale():
    model = MLP(dropout=0.5, batch_norm=True)
    engine = make_engine(model)
    changes = [
        model.eval,
        model.train,
        lambda: model.last.bias.set_value(np.full(1, 5.0)),
        lambda: setattr(model, "last", nnx.Linear(16, 1, rngs=nnx.Rngs(7))),
        lambda: setattr(model.dropout, "rate", 0.1),
        lambda: model(BATCH["x"]),
        lambda: setattr(engine, "model", MLP(3, dropout=0.2, batch_norm=True)),
    ]
    for change in changes:
        engine.train_step(BATCH)
        change()
        assert_next_step_sees_the_live_model(engine)


@pytest.mark.parametrize("slots", [False, True])
def test_settings_changed_in_place_never_go_stale(slots):
    @dataclasses.dataclass(slots=slots)
    class Config:
        scale: float

    model = Weights()
    model.config, model.terms, model.spare, model.table = Config(1.0), [0.0], [1.0], jnp.zeros(())
    model.tagged, model.named = nnx.Variable(jnp.zeros(()), offset=0.0), {"off": 1.0}

    def loss(m, batch):
        total = m.config.scale + sum(m.terms) + m.table + m.tagged.offset + m.named.get("on", 0)
        return total + 0 * m.w[0]

    engine, losses = make_engine(model, loss_fn=loss), []
    for change in [
        lambda: None,
        lambda: setattr(model.config, "scale", 2.0),
        lambda: model.terms.append(1.0),
        lambda: setattr(model, "table", jnp.ones(())),
        lambda: model.tagged.set_metadata(offset=1.0),
        lambda: model.terms.append(model.spare.pop()),
        lambda: model.named.update(on=model.named.pop("off")),
    ]:
        change()
        losses.append(engine.train_step(np.ones(1)).loss)
    assert losses == [1, 2, 3, 4, 5, 6, 7]


def test_options_can_be_changed_between_steps():
    engine = make_engine(Weights(), optax.inject_hyperparams(optax.sgd)(1.0), dot)
    engine.train_step(dictated())
    engine.clip_norm, engine.skip_spikes = 0.5, SpikeRule(2)
    engine.optimizer.opt_state.hyperparams["learning_rate"][...] = 4.0
    reasons = [m.skip_reason for m in train(engine, [dictated(), dictated(9)])]
    assert engine.model.w[...] == -3 and reasons == [SkipReason.NONE, SkipReason.LOSS_SPIKE]
    with pytest.raises(ValueError, match="clip_norm=-1"):
        engine.clip_norm = -1
    with pytest.raises(AttributeError, match="new Engine"):
        engine.strategy = "fsdp"


def test_switching_modes_compiles_each_once():
    engine = make_engine(MLP(dropout=0.5))
    with compilations() as compiled:
        for switch in [engine.model.train, engine.model.eval] * 3:
            switch()
            engine.train_step(BATCH)
    assert len(compiled) == 2


def test_new_values_on_a_subclass_compile_nothing():
    engine = Distilling(MLP())
    assert engine.train_step(BATCH).loss > 0
    engine.beta[...] = 0.0
    other = MLP(2)
    with compilations() as compiled:
        assert float(engine.train_step(BATCH).loss) == 0
        engine.beta.set_value(1.0)
        engine.teacher = other
        assert float(engine.train_step(BATCH).loss) > 0
        engine.teacher = engine.copy_model()
        assert float(engine.train_step(BATCH).loss) == 0
    assert not compiled


def test_subclass_state_gets_no_gradient_and_rolls_back_on_a_skip():
    engine, plain = Distilling(MLP(), num_microbatches=2), make_engine(tx=optax.sgd(0.1))
    train(engine, [BATCH, poisoned(BATCH)])
    train(plain, [BATCH | {"y": MLP(1)(BATCH["x"])}])
    assert engine.seen[...] == 16
    assert_close(snapshot(engine.model), snapshot(plain.model))
    assert_same_bits(snapshot(engine.teacher), snapshot(MLP(1)))


def test_a_loss_that_writes_to_a_frozen_weight_is_refused():
    class Meddling(Distilling):
        def loss(self, model, batch):
            self.teacher.last.bias[...] += 1
            return mse(model, batch)

    with pytest.raises(ValueError, match=r"teacher\.last\.bias, which a step only reads"):
        Meddling(MLP()).train_step(BATCH)


def test_assigning_a_number_over_a_variable_is_refused():
    engine = Distilling(MLP())
    for name in "beta", "step":
        with pytest.raises(TypeError, match=rf"engine\.{name}\[\.\.\.\] = value"):
            setattr(engine, name, 0)
    engine.optimizer.step = 0
    with pytest.raises(TypeError, match=r"engine\.optimizer\.step was an nnx\.Variable"):
        engine.train_step(BATCH)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda m: setattr(m, "extra", nnx.Param(jnp.ones(2))), "extra"),
        (lambda m: m.first.bias.set_value(jnp.ones(1)), "first.bias"),
        (lambda m: setattr(m.last, "bias", nnx.Variable(jnp.ones(1))), "last.bias"),
    ],
)
def test_a_change_that_the_optimizer_cannot_follow_is_named(change, name):
    engine = make_engine()
    engine.train_step(BATCH)
    change(engine.model)
    before = snapshot(engine)
    with pytest.raises(ValueError, match=f"no longer fits.*{name}.*new Engine"):
        engine.train_step(BATCH)
    assert_same_bits(snapshot(engine), before)


@pytest.mark.filterwarnings("ignore:Using 'Module.sow")
def test_sown_intermediates_compile_nothing_more_and_do_not_pile_up():
    class Sowing(MLP):
        def __call__(self, x):
            self.sow(nnx.Intermediate, "inputs", x)
            return super().__call__(x)

    def loss(model, batch):
        return mse(model, batch), {"sown": len(model.inputs)}

    engine = make_engine(Sowing(), loss_fn=loss, num_microbatches=2)
    for _ in range(2):  # Without and with values that an eager call left.
        with compilations() as compiled:
            assert [float(m.aux["sown"]) for m in train(engine, make_batches(3))] == [1] * 3
        assert len(compiled) == 1
        engine.model(BATCH["x"])


def test_a_step_deletes_only_arrays_that_the_engine_made():
    model, batch = MLP(), jax.tree.map(jnp.asarray, BATCH)
    clone, engine = nnx.clone(model), make_engine(model)
    engine.train_step(batch)
    made, mine = model.first.kernel[...], jnp.ones(1)
    model.last.bias[...] = mine
    kept, expected = engine.copy_model(), snapshot(model)
    train(engine, [batch] * 2)
    assert made.is_deleted() and mine == 1 and not batch["x"].is_deleted()
    assert_same_bits(snapshot(clone), snapshot(MLP()))
    assert_same_bits(snapshot(kept), expected)


def test_without_donation_nothing_is_deleted():
    engine = make_engine(donate=False)
    engine.train_step(BATCH)
    clone, expected = nnx.clone(engine.model), snapshot(engine.model)
    train(engine, [BATCH] * 2)
    assert_same_bits(snapshot(clone), expected)


def test_a_deleted_clone_points_to_copy_model():
    engine = Distilling(MLP())
    engine.train_step(BATCH)
    clone = nnx.clone(engine.model)
    engine.train_step(BATCH)
    engine.teacher = clone
    with pytest.raises(ValueError, match="copy_model"):
        engine.train_step(BATCH)


def test_weights_lent_to_a_target_network_or_a_batch_survive():
    engine = Distilling(MLP())
    engine.train_step(BATCH)
    nnx.update(engine.teacher, nnx.state(engine.model))
    expected = snapshot(engine.model)
    train(engine, [BATCH] * 2)
    assert_same_bits(snapshot(engine.teacher), expected)
    lent = engine.model.first.bias[...]
    train(engine, [BATCH | {"y": lent}] * 2)
    assert not lent.is_deleted()


def test_engines_that_share_a_trunk_both_train():
    actor, critic = MLP(0), MLP(1)
    critic.first = actor.first
    engines = [make_engine(actor), make_engine(critic)]
    losses = np.array([[e.train_step(BATCH).loss for e in engines] for _ in range(30)])
    assert (losses[-1] < losses[0] / 2).all() and critic.first is actor.first


def test_a_copy_survives_another_engine_that_trains_its_frozen_weights():
    model = MLP()
    first, last = (make_engine(model, wrt=nnx.PathContains(name)) for name in ("first", "last"))
    first.train_step(BATCH)
    kept, expected = last.copy_model(), snapshot(model)
    first.train_step(BATCH)
    assert_same_bits(snapshot(kept), expected)


def test_a_copy_of_an_engine_trains_its_own_model():
    engine = make_engine()
    engine.train_step(BATCH)
    twin, before = copy.deepcopy(engine), snapshot(engine)
    twin.train_step(BATCH)
    assert_same_bits(snapshot(engine), before)
    engine.train_step(BATCH)
    assert_same_bits(snapshot(engine), snapshot(twin))


def test_two_engines_through_one_jit_then_stepped_directly():
    step, tx = nnx.jit(lambda engine, batch: engine.train_step(batch)), optax.adam(1e-2)
    engines = [make_engine(MLP(seed), tx) for seed in (0, 1)]
    for engine in engines * 2:
        engine.train_step(BATCH)
        step(engine, BATCH)
    for seed, engine in enumerate(engines):
        alone = make_engine(MLP(seed), tx)
        train(alone, [BATCH] * 4)
        assert_close(snapshot(engine), snapshot(alone))


def test_under_scan_it_skips_and_counts_but_neither_logs_nor_raises(warnings_of):
    batches = [BATCH, poisoned(BATCH), poisoned(BATCH), BATCH]
    scanned = make_engine(MLP(dropout=0.1, batch_norm=True), max_consecutive_skips=1)
    scan = nnx.scan(lambda engine, batch: (engine, engine.train_step(batch)))
    _, metrics = scan(scanned, stacked(batches))
    scanned.wait()
    assert metrics.skipped.tolist() == [False, True, True, False] and not warnings_of()
    direct = make_engine(MLP(dropout=0.1, batch_norm=True))
    train(direct, batches)
    assert_close(snapshot(scanned.model.last), snapshot(direct.model.last))
    assert_same_bits(snapshot(scanned.skip_state), snapshot(direct.skip_state))


def test_under_vmap_a_nan_skips_its_own_seed_alone():
    keys = jax.vmap(jax.random.key)(jnp.arange(3))
    engines = nnx.vmap(lambda key: make_engine(MLP(key), skip_spikes=True))(keys)
    before = learned(engines)
    batches = stacked([BATCH, poisoned(BATCH), BATCH])
    metrics = nnx.vmap(lambda engine, batch: engine.train_step(batch))(engines, batches)
    assert metrics.skipped.tolist() == [False, True, False]
    assert "steps[1]: 0 applied, 1 skipped (1 NONFINITE)" in repr(engines)
    after, alone = learned(engines), make_engine(MLP(2))
    alone.train_step(BATCH)
    assert_same_bits({k: x[1] for k, x in after.items()}, {k: x[1] for k, x in before.items()})
    assert_close({k: x[2] for k, x in after.items()}, learned(alone))


def test_host_methods_refuse_to_run_under_a_transform():
    engine = make_engine()
    for call in lambda e: e.forward_backward(BATCH), lambda e: e.update():
        with pytest.raises(RuntimeError, match="cannot run under jit"):
            nnx.jit(call)(engine)
    with pytest.raises(Exception, match="instead of closing over it"):
        jax.jit(lambda batch: engine.train_step(batch))(BATCH)
    assert engine.train_step(BATCH).step == 1


def test_ctrl_c_at_random_moments_lands_on_whole_steps():
    engine = make_engine(Weights(), optax.sgd(1.0), dot)
    engine.train_step(dictated())
    for delay in np.random.default_rng(0).uniform(0, 0.003, 100):
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)).start()
            for _ in range(100_000):
                engine.train_step(dictated())
        assert engine.model.w[...] == -engine.step[...] == -int(engine.optimizer.step[...])


def test_ctrl_c_between_dispatch_and_write_back_waits(monkeypatch):
    engine, call = make_engine(), Runner._call

    def interrupted(*args):
        result = call(*args)
        signal.raise_signal(signal.SIGINT)
        return result

    monkeypatch.setattr(Runner, "_call", interrupted)
    with pytest.raises(KeyboardInterrupt):
        engine.train_step(BATCH)
    assert engine.step[...] == engine.optimizer.step[...] == 1


def test_ctrl_c_is_not_held_during_compilation():
    def loss(model, batch):
        signal.raise_signal(signal.SIGINT)
        pytest.fail("The interrupt was held.")

    engine = make_engine(loss_fn=loss)
    with pytest.raises(KeyboardInterrupt):
        engine.train_step(BATCH)
    assert engine.step[...] == 0


def test_steps_work_outside_the_main_thread():
    engine = make_engine()
    thread = threading.Thread(target=train, args=(engine, [BATCH] * 2))
    thread.start()
    thread.join()
    assert engine.step[...] == 2


def test_lower_takes_shapes_and_warms_the_step():
    engine = make_engine()
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), BATCH)
    assert "stablehlo.case" in engine.lower(shapes).as_text()
    engine.lower(BATCH).compile()
    with compilations() as compiled:
        engine.train_step(BATCH)
    assert not compiled and engine.step[...] == 1


def test_an_abstract_engine_lowers_but_does_not_step():
    for engine in nnx.eval_shape(make_engine), make_engine(nnx.eval_shape(MLP)):
        assert engine.memory_report(BATCH)["parameters"] == 4 * (8 * 16 + 16 + 16 + 1)
        with pytest.raises(ValueError, match="shapes and no values"):
            engine.train_step(BATCH)


def test_the_engine_prints_briefly():
    engine = make_engine(type("<Net>", (MLP,), {})(), wrt=nnx.PathContains("last"))
    train(engine, [BATCH, poisoned(BATCH)])
    assert "17 trainable, 144 frozen" in str(engine) and len(repr(engine).splitlines()) < 10
    assert "1 applied, 1 skipped (1 NONFINITE)" in repr(engine)
    assert "&lt;Net&gt;" in engine._repr_html_() and "<Net>" not in engine._repr_html_()


def test_changes_that_would_be_ignored_or_truncated_are_refused():
    def loss(model, batch):
        model.average.set_value(0.9 * model.average[...] + 0.1)
        return mse(model, batch)

    engine = make_engine(tx=optax.inject_hyperparams(optax.sgd)(0.1))
    with pytest.raises(AttributeError, match="tx is fixed"):
        engine.tx = optax.sgd(0.0)
    engine.model.average, engine.loss_fn = nnx.BatchStat(0), loss
    with pytest.raises(TypeError, match=r"wrote float32 to model\.average, which is int32"):
        engine.train_step(BATCH)
    engine.optimizer.opt_state.hyperparams["learning_rate"], engine.loss_fn = 0.0, mse
    with pytest.raises(TypeError, match=r"opt_state has been replaced by 0\.0"):
        engine.train_step(BATCH)


def test_an_optimizer_that_keeps_its_first_weights_survives_another_engine():
    first = make_engine()
    first.train_step(BATCH)
    second = make_engine(first.model, optax.contrib.prodigy())
    first.train_step(BATCH)
    assert not second.train_step(BATCH).skipped


def test_eval_mode_reaches_modules_under_a_plain_pytree():
    class Holder(nnx.Pytree):
        def __init__(self, dropout):
            self.net = MLP()
            self.net.dropout = nnx.data(nnx.Dropout(dropout, rngs=nnx.Rngs(0)))

    def loss(model, batch):
        return mse(model.net, batch)

    losses = [make_engine(Holder(dropout=p), loss_fn=loss).eval_step(BATCH).loss for p in (0, 0.5)]
    assert losses[0] == losses[1]


def test_predict_says_that_its_function_takes_the_engine():
    with pytest.raises(TypeError, match=r"The model is engine\.model"):
        make_engine().predict(lambda model, batch: model(batch["x"]), BATCH)


def test_any_change_to_a_watched_container_takes_effect():
    @dataclasses.dataclass(frozen=True)
    class Preset:
        scale: float

    a, b, model = Preset(1.0), Preset(2.0), Weights()
    model.presets, model.order, model.first = {"a": a, "b": b, "now": a}, {10: 0, 20: 0}, 0.0
    model.table, model.kind = nnx.Variable({"x": jnp.zeros(())}), [[]]

    def loss(m, batch):
        total = m.presets["now"].scale + next(iter(m.order)) + getattr(m, "renamed", 0)
        return total + m.table["x"] + 1000 * isinstance(m.kind[0], tuple) + 0 * m.w[0]

    def rename():
        del model.first
        model.renamed = 100.0

    engine, losses = make_engine(model, loss_fn=loss), []
    for change in [
        lambda: None,
        lambda: model.presets.update(now=b),
        lambda: model.order.update({10: model.order.pop(10)}),
        rename,
        lambda: model.table.get_raw_value().update(x=jnp.full((), 200.0)),
        lambda: model.kind.__setitem__(0, ()),
    ]:
        change()
        losses.append(engine.train_step(np.ones(1)).loss)
    assert losses == [11, 12, 22, 122, 322, 1322]


@pytest.mark.parametrize("size", [1, 2])
def test_a_variable_replaced_by_an_equal_one_is_the_one_that_trains(size):
    engine = make_engine(Weights([0.0] * size), optax.sgd(1.0, momentum=0.0), dot)
    engine.train_step(dictated(grad=[1] * size))
    engine.model.w = nnx.Param(jnp.full(size, -1.0))
    engine.train_step(dictated(grad=[1] * size))
    trace = engine.optimizer.opt_state[0].trace
    trace["w"] = trace["w"].copy()
    engine.train_step(dictated(grad=[3] * size))
    assert engine.model.w[0] == -5 and trace["w"][0] == 3


@pytest.mark.parametrize("edited", ["loss_fn", "helper", "layer", "method", "patched", "inherited"])
def test_code_that_is_reloaded_or_patched_takes_effect_in_training_and_evaluation(edited):
    class Layer(Weights):
        def __call__(self, batch):
            return 1.0

    def helper(batch):
        return 1.0

    def loss_fn(model, batch):
        return helper(batch) * model(batch)

    class Plain(Engine):
        pass

    class Overriding(Engine):
        def loss(self, model, batch):
            return 1.0

    def seven(*args):
        return 7.0

    def seven_with_a_closure(model, batch):
        return 7.0 * helper(batch)

    cls = Overriding if edited in ("method", "patched") else Plain
    engine = cls(Layer(), optax.sgd(0.1), loss_fn)
    assert engine.train_step(BATCH).loss == engine.eval_step(BATCH).loss == 1
    if edited in ("patched", "inherited"):
        cls.loss = seven
    elif edited == "loss_fn":
        loss_fn.__code__ = seven_with_a_closure.__code__
    else:
        old = {"helper": helper, "layer": Layer.__call__, "method": Overriding.loss}[edited]
        old.__code__ = seven.__code__
    assert engine.train_step(BATCH).loss == engine.eval_step(BATCH).loss == 7


@pytest.mark.slow
def test_a_dropped_engine_leaves_no_executable():
    def executables_after(engines):
        for _ in range(engines):
            train(make_engine(MLP(width=8192), skip_spikes=True), [BATCH])
        gc.collect()
        return len(jax.extend.backend.get_backend().live_executables())

    baseline = executables_after(1)
    train(kept := make_engine(MLP(width=8192), skip_spikes=True), [BATCH])
    assert executables_after(0) > baseline
    del kept
    assert executables_after(3) <= baseline


def test_the_private_slot_and_the_public_setter_agree(monkeypatch):
    fast = make_engine()
    train(fast, make_batches(3))
    with monkeypatch.context() as patch:
        patch.setattr(nnx, "Variable", mock.Mock(["get_raw_value", "set_raw_value"]))
        assert program._fastest_access() == (nnx.Variable.get_raw_value, nnx.Variable.set_raw_value)
    assert program._set is not nnx.Variable.set_raw_value
    public, setter = make_engine(), mock.Mock(wraps=nnx.Variable.set_raw_value)
    monkeypatch.setattr(program, "_set", setter)
    train(public, make_batches(3))
    assert sum(call.args[0] is public.model.first.kernel for call in setter.mock_calls) == 3
    assert_same_bits(snapshot(public), snapshot(fast))
    by_hand = MLP()
    train_by_hand(by_hand, fast.optimizer.tx, make_batches(3))
    assert_close(snapshot(fast.model), snapshot(by_hand))


def test_programs_and_their_stages_have_names():
    text = make_engine(num_microbatches=2).lower(BATCH).as_text(debug_info=True)
    stages = "jit(train_step)", "forward_backward/", "accumulate/", "norm/", "guards/", "update/"
    assert [stage for stage in stages if stage not in text] == []


@pytest.mark.parametrize("wrapper", [nnx.SpectralNorm, nnx.WeightNorm])
def test_a_gan_whose_judge_normalises_its_weights_trains(wrapper):
    rngs = nnx.Rngs(0)
    judge = wrapper(nnx.Linear(8, 1, rngs=rngs), rngs=rngs)
    gan = nnx.Dict(forger=nnx.Linear(8, 8, rngs=rngs), judge=judge)

    def build(name, sign):
        def loss(gan, batch):
            return nnx.softplus(sign * gan.judge(gan.forger(batch["x"]))).mean()

        return make_engine(gan, loss_fn=loss, wrt=nnx.All(nnx.Param, nnx.PathContains(name)))

    for name, other, sign in ("forger", "judge", -1), ("judge", "forger", 1):
        before = snapshot(gan[other], nnx.Param)
        metrics = train(build(name, sign), [BATCH] * 5)
        assert metrics[-1].loss < metrics[0].loss
        assert_same_bits(snapshot(gan[other], nnx.Param), before)


@pytest.mark.filterwarnings("error::DeprecationWarning:test_live")
@pytest.mark.parametrize("kind", ["hijax", "ref"])
def test_mutable_variables_are_refused_with_a_remedy_that_works(kind):
    model = nnx.with_vars(MLP(), **{kind: True})
    with pytest.raises(TypeError, match=rf"nnx.with_vars\(model, {kind}=False\)"):
        make_engine(model)
    assert not make_engine(nnx.with_vars(model, **{kind: False})).train_step(BATCH).skipped


def test_engines_that_share_a_module_are_refused_in_a_jax_scan_and_train_in_an_nnx_scan():
    def build():
        model = MLP()
        return tuple(make_engine(model, wrt=nnx.PathContains(name)) for name in ("first", "last"))

    def step_both(engines, batch):
        return engines, [engine.train_step(batch).loss for engine in engines]

    batches, engines, plain = stacked([BATCH] * 2), build(), build()
    with pytest.raises(ValueError, match=r"share a module.*nnx\.scan"):
        jax.lax.scan(step_both, build(), batches)
    jax.eval_shape(
        lambda *args: jax.lax.scan(step_both, *args)[1], (make_engine(), make_engine()), batches
    )
    nnx.scan(step_both)(engines, batches)
    for _ in range(2):
        step_both(plain, BATCH)
    assert_close(snapshot(engines), snapshot(plain))


def test_a_subclass_takes_the_name_of_a_fixed_option_before_the_engine_is_built():
    class Early(Engine):
        def __init__(self):
            self.strategy = "greedy"
            super().__init__(MLP(), optax.sgd(0.1), mse)

    engine = Early()
    engine.strategy = "beam"
    assert engine.strategy == "beam"
    with pytest.raises(AttributeError, match=r"before it calls super\(\).__init__"):
        engine.check_updates = True
