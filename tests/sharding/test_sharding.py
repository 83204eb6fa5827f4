"""The same step on a mesh."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import P
from jax.sharding import AxisType, NamedSharding

from helpers import (
    MLP,
    assert_close,
    assert_same_bits,
    collective_sizes,
    compilations,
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
from maxengine import Engine, Mean, SpikeRule

AXIS_TYPES = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
STRATEGIES = pytest.mark.parametrize("strategy", ["ddp", "zero1", "fsdp"])


class Tokens(nnx.Module):
    """Stock layers, some stacked, that know nothing of Explicit axes."""

    def __init__(self, annotated=False):
        def init(*spec):
            normal = nnx.initializers.normal(0.3)
            return nnx.with_partitioning(normal, spec) if annotated else normal

        @nnx.vmap(transform_metadata={nnx.PARTITION_NAME: None})
        def make_layer(key):
            return nnx.Linear(16, 16, kernel_init=init(None, "model"), rngs=nnx.Rngs(key))

        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(24, 16, rngs=rngs)
        self.layers = make_layer(jax.random.split(rngs(), 3))
        self.norm = nnx.BatchNorm(16, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(16, 24, kernel_init=init("model", None), rngs=rngs)

    def __call__(self, tokens):
        layer = nnx.scan(lambda x, layer: x + jnp.tanh(layer(x)), out_axes=nnx.Carry)
        return self.head(self.dropout(self.norm(layer(self.embed(tokens), self.layers))))


def token_loss(model, batch):
    losses = optax.softmax_cross_entropy_with_integer_labels(model(batch["x"]), batch["y"])
    return Mean.of(losses * batch["scale"], where=batch["x"] > 3), {"rows": losses.sum(axis=1)}


TOKENS = np.random.default_rng(0).integers(0, 24, (3, 32, 4))
BATCHES = [{"x": x, "y": (x + 1) % 24, "scale": 1.0} for x in TOKENS]


def token_engine(model=None, tx=None, **options):
    options = {"clip_norm": 0.5, "skip_spikes": True, "num_microbatches": 2} | options
    return Engine(model or Tokens(), tx or optax.sgd(0.3, momentum=0.9), token_loss, **options)


@functools.cache
def one_device_result():
    engine = token_engine()
    rows = train(engine, BATCHES)[-1].aux["rows"]
    return snapshot(engine), np.asarray(rows), engine.evaluate(BATCHES)


def shardings(node):
    return [x.sharding for x in jax.tree.leaves(nnx.state(node)) if x.ndim and x.size]


def share_per_device(node, *filters):
    arrays = jax.tree.leaves(nnx.state(node, *filters))
    return sum(x.addressable_shards[0].data.size for x in arrays) / sum(x.size for x in arrays)


def assert_trains_as_on_one_device(engine):
    before = shardings((engine.model, engine.optimizer))
    with compilations() as compiled:
        metrics = train(engine, BATCHES)
    assert len(compiled) == 1
    assert shardings((engine.model, engine.optimizer)) == before
    state, rows, evaluation = one_device_result()
    assert_close(snapshot(engine), state)
    np.testing.assert_allclose(metrics[-1].aux["rows"], rows, rtol=1e-4)
    np.testing.assert_allclose(engine.evaluate(BATCHES)["loss"], evaluation["loss"], rtol=1e-5)


@AXIS_TYPES
@STRATEGIES
def test_each_strategy_gives_one_devices_result(kind, strategy):
    engine = token_engine(mesh=make_mesh(kind), strategy=strategy)
    for _ in range(2):  # As built, and after training.
        weights, moments = share_per_device(engine.model, nnx.Param), engine.optimizer.opt_state
        assert weights == (1 / 8 if strategy == "fsdp" else 1)
        assert share_per_device(moments) == (1 if strategy == "ddp" else 1 / 8)
        if not engine.step[...]:
            assert_trains_as_on_one_device(engine)


@pytest.mark.parametrize(
    ("kind", "strategy"),
    [(AxisType.Auto, "zero1"), (AxisType.Explicit, "ddp"), (AxisType.Explicit, "fsdp")],
    ids=str,
)
@pytest.mark.slow
def test_tensor_parallel_annotations_win(kind, strategy):
    with jax.set_mesh(make_mesh(kind, data=2, model=4)):
        engine = token_engine(Tokens(annotated=True), strategy=strategy)
    assert_trains_as_on_one_device(engine)
    assert engine.model.head.kernel.sharding.shard_shape((16, 24)) == (4, 24)
    moment = engine.optimizer.opt_state[0].trace.head.kernel
    assert moment.sharding.shard_shape((16, 24)) == ((4, 24) if strategy == "ddp" else (4, 12))


@pytest.mark.parametrize("order", [1, -1], ids=["explicit_rows", "auto_rows"])
@pytest.mark.slow
def test_mixed_axis_types_and_a_batch_split_over_two_axes(order):
    rows, positions = (AxisType.Explicit, AxisType.Auto)[::order]
    mesh = jax.make_mesh((2, 2, 2, 1), ("a", "b", "seq", "one"), (rows, rows, positions, rows))
    spec = P(("a", "b", "one"), "seq")
    assert_trains_as_on_one_device(token_engine(mesh=mesh, batch_spec=spec, strategy="fsdp"))


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_model_written_for_explicit_axes(strategy):
    def loss(model, batch):
        hidden = model.first(batch["x"])
        assert jax.typeof(hidden).sharding.spec == P("data", "model"), "The axes are Auto."
        y = model.last(jnp.tanh(hidden), out_sharding=P("data", None))[:, 0]
        return jnp.mean((y - batch["y"]) ** 2)

    model, mesh = MLP(), make_mesh(AxisType.Explicit, data=2, model=4)
    for weight, spec in (model.first.kernel, P(None, "model")), (model.last.kernel, P("model")):
        weight.set_value(jax.device_put(weight[...], NamedSharding(mesh, spec)))
    engine = make_engine(model, loss_fn=loss, mesh=mesh, strategy=strategy, num_microbatches=2)
    reference = make_engine()
    for each in engine, reference:
        train(each, make_batches(2))
    assert_close(learned(engine), learned(reference))


def test_an_ordinary_bug_is_not_obscured_by_explicit_axes():
    engine = Engine(
        Tokens(), optax.sgd(1), lambda m, b: m(b["x"]), mesh=make_mesh(AxisType.Explicit)
    )
    with pytest.raises(ValueError, match="must be a scalar"):
        engine.train_step(BATCHES[0])


@AXIS_TYPES
@pytest.mark.slow
def test_every_method_works_on_a_mesh(kind):
    engines = token_engine(), token_engine(mesh=make_mesh(kind), strategy="fsdp")
    results = []
    for engine in engines:
        for batch in BATCHES[:2]:
            engine.forward_backward(batch)
        updated = engine.update()
        before = shardings(engine)
        nnx.jit(lambda engine, batch: engine.train_step(batch))(engine, BATCHES[2])
        for old, new in zip(before, shardings(engine), strict=True):
            assert old.is_equivalent_to(new, 3)
        engine.model.head.bias.set_value(np.ones(24, np.float32))
        engine.train_step(BATCHES[0])
        logits = engine.predict(lambda engine, batch: engine.model(batch["x"]), BATCHES[0])
        copy = snapshot(engine.copy_model())
        results.append(copy | {"rows": updated.aux["rows"], "logits": logits})
    assert_close(results[1], results[0], 1e-4)
    assert share_per_device(engines[1].model, nnx.Param) == 1 / 8
    assert "fsdp on a mesh of data=8" in repr(engines[1])


@AXIS_TYPES
@pytest.mark.slow
def test_an_engine_built_under_jit_is_born_sharded(kind):
    with jax.set_mesh(make_mesh(kind)):
        engine = nnx.jit(lambda: token_engine(strategy="fsdp"))()
    assert share_per_device(engine.model, nnx.Param) == 1 / 8
    assert share_per_device(engine.optimizer.opt_state) == 1 / 8
    train(engine, BATCHES)
    assert_close(snapshot(engine), one_device_result()[0])


def test_a_nan_on_one_device_skips_everywhere_and_spares_the_users_arrays():
    model = MLP()
    clone, engine = nnx.clone(model), make_engine(model, mesh=make_mesh(), strategy="zero1")
    engine.train_step(make_batch())
    before = learned(engine)
    skipped = engine.train_step(poisoned(make_batch(), row=13)).skipped
    assert [bool(shard.data) for shard in skipped.addressable_shards] == [True] * 8
    assert_same_bits(learned(engine), before)
    assert_same_bits(snapshot(clone), snapshot(MLP()))


@AXIS_TYPES
@pytest.mark.parametrize("tx", [optax.adafactor(0.01, 8), optax.lbfgs()], ids=["ada", "lbfgs"])
@pytest.mark.slow
def test_optimizers_whose_state_has_other_shapes_on_annotated_weights(kind, tx):
    with jax.set_mesh(make_mesh(kind, data=2, model=4)):
        engine = token_engine(Tokens(annotated=True), tx, strategy="zero1", num_microbatches=1)
    reference = token_engine(tx=tx, num_microbatches=1)
    for each in engine, reference:
        train(each, BATCHES[:2])
    assert_close(snapshot(engine.model.head), snapshot(reference.model.head), 1e-3)


def test_fsdp_finds_a_dimension_that_divides_or_replicates():
    engine = make_engine(MLP(width=20), mesh=make_mesh(), strategy="fsdp")
    assert not engine.train_step(make_batch()).skipped
    assert engine.model.first.kernel.sharding.shard_shape((8, 20)) == (1, 20)
    assert engine.model.last.kernel.sharding.is_fully_replicated


def test_logical_axes_and_optimizer_sharding_are_honoured():
    mesh, model = make_mesh(data=2, model=4), MLP()
    model.first.kernel.set_metadata(out_sharding=(None, "hidden"))
    model.first.bias.set_metadata(optimizer_sharding=("model",))
    with nnx.logical_axis_rules([("hidden", "model")]):
        engine = make_engine(model, mesh=mesh)
    train(engine, make_batches(2))
    assert model.first.kernel.sharding.shard_shape((8, 16)) == (8, 4)
    assert engine.optimizer.opt_state[0].mu.first.bias.sharding.shard_shape((16,)) == (4,)


def test_an_engine_without_a_mesh_ignores_one_set_later():
    engine = make_engine()
    engine.train_step(make_batch())
    with jax.set_mesh(make_mesh()):
        batch = jax.device_put(make_batch(), P("data"))
        assert len(engine.train_step(batch).loss.devices()) == 1


@STRATEGIES
def test_the_guards_add_one_collective_of_a_number_for_each_weight(strategy):
    options = {"mesh": make_mesh(), "strategy": strategy, "clip_norm": 1.0, "skip_spikes": True}
    engine, tx = make_engine(MLP(width=64), **options), optax.adamw(1e-2)
    graphdef, params = nnx.split(engine.model)
    state = nnx.as_pure((params, engine.optimizer.opt_state))

    @functools.partial(jax.jit, out_shardings=(jax.tree.map(lambda x: x.sharding, state), None))
    def unguarded(state, batch):
        loss, grads = jax.value_and_grad(lambda p: mse(nnx.merge(graphdef, p), batch))(state[0])
        updates, opt_state = tx.update(grads, state[1], state[0])
        return (optax.apply_updates(state[0], updates), opt_state), loss

    batch = jax.device_put(make_batch(), NamedSharding(engine.mesh, P("data")))
    plain = collective_sizes(unguarded.lower(state, batch).compile())
    guarded = collective_sizes(engine.lower(batch).compile())
    assert guarded.count(1) <= plain.count(1) + 1
    weights = len(jax.tree.leaves(params))
    assert 0 < sum(n for n in guarded if n > 1) <= sum(n for n in plain if n > 1) + weights


@AXIS_TYPES
@STRATEGIES
@pytest.mark.slow
def test_the_memory_report_from_shapes_matches_the_real_engine(kind, strategy):
    def build():
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            model = MLP(width=64, kernel_init=nnx.initializers.zeros)
        model.first.kernel.set_metadata(out_sharding=(None, "model"))
        return make_engine(model, mesh=mesh, strategy=strategy)

    mesh = make_mesh(kind, data=4, model=2)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), make_batch())
    report = nnx.eval_shape(build).memory_report(shapes)
    with jax.set_mesh(mesh):
        real = build()
    for key, node in ("parameters", real.model), ("optimizer_state", real.optimizer):
        arrays = jax.tree.leaves(nnx.state(node))
        assert report[key] == sum(x.addressable_shards[0].data.nbytes for x in arrays)
    # XLA's own count also has the batch.
    stats = real.lower(make_batch()).compile().memory_analysis()
    held = stats.argument_size_in_bytes + stats.output_size_in_bytes - stats.alias_size_in_bytes
    batch_bytes = sum(x.nbytes for x in make_batch().values()) // 4
    assert report["temporaries"] > 0
    assert report["total"] == pytest.approx(held + stats.temp_size_in_bytes - batch_bytes, abs=8)


def annotated(*spec):
    model = MLP(width=20)
    model.first.kernel.set_metadata(out_sharding=spec)
    return model


def spread_out():
    model = MLP()
    nnx.update(model, jax.device_put(nnx.state(model), NamedSharding(make_mesh(), P())))
    return model


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"strategy": "zero3"}, "Pass one of"),
        (lambda: {"strategy": "fsdp", "mesh": None}, "needs a mesh"),
        (lambda: {"batch_spec": P("data"), "mesh": None}, "needs a mesh"),
        (lambda: {"mesh": jax.devices()}, "jax.make_mesh"),
        (lambda: {"batch_spec": "data"}, "not a PartitionSpec"),
        (lambda: {"batch_spec": P("rows")}, r"axis 'rows', but the mesh has \('data',\)"),
        (lambda: {"batch_spec": P(), "strategy": "zero1"}, "Name one first in batch_spec"),
        (lambda: {"model": annotated("model")}, "model.first.kernel names the axis 'model'"),
        (lambda: {"model": annotated(None, "data")}, r"first.kernel has shape \(8, 20\)"),
        (lambda: {"model": spread_out(), "mesh": None}, "Pass mesh="),
    ],
)
def test_bad_mesh_options_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make_engine(**{"mesh": make_mesh()} | options())


@pytest.mark.parametrize(
    ("rows", "message"),
    [(12, "12 rows, which the mesh's 8 shards.*Pad it to 16"), (8, "num_microbatches=2.*to 16")],
)
def test_rows_that_do_not_divide_are_refused_before_compiling(rows, message):
    engine = make_engine(mesh=make_mesh(), num_microbatches=2)
    with compilations() as compiled, pytest.raises(ValueError, match=message):
        engine.train_step(make_batch(rows=rows))
    assert not compiled


def test_an_annotation_of_replication_wins_over_fsdp():
    model, mesh = MLP(), make_mesh()
    model.first.kernel.set_metadata(out_sharding=P())
    engine = make_engine(model, mesh=mesh, strategy="fsdp")
    engine.train_step(make_batch())
    assert model.first.kernel[...].is_fully_replicated
    assert not model.first.bias[...].is_fully_replicated


def test_weights_of_mixed_layouts_count_once_in_the_norm_and_the_blame(warnings_of):
    def loss(model, batch):
        return sum(batch[name].mean() * model[name][...].sum() for name in "abc")

    mesh = make_mesh(data=2, model=4)
    specs = {"a": P(), "b": P("model"), "c": P(("data", "model"))}
    arrays = {n: jax.device_put(np.ones(8, "f4"), NamedSharding(mesh, s)) for n, s in specs.items()}
    model = nnx.Dict({name: nnx.Param(x) for name, x in arrays.items()})
    engine = Engine(model, optax.sgd(0.0), loss, mesh=mesh, skip_spikes=SpikeRule(2))
    sizes = [{"a": 2, "b": 3, "c": 6}, {"a": 70, "b": 80, "c": 60}]
    metrics = train(engine, [{n: np.full(2, float(x)) for n, x in s.items()} for s in sizes])
    assert metrics[0].grad_norm == pytest.approx(7 * 8**0.5)
    assert warnings_of()[0].endswith("Most to blame: model.b.")
