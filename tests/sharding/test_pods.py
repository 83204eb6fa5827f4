"""What matters on accelerators and pods, as far as CPU devices and processes can show it."""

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
    Weights,
    assert_close,
    assert_same_bits,
    collective_sizes,
    compilations,
    learned,
    make_batch,
    make_batches,
    make_engine,
    make_mesh,
    make_run,
    masked_mse,
    mse,
    poisoned,
    run_isolated,
    snapshot,
    stacked,
    train,
)
from maxengine._sharding.mesh import data_shards
from maxengine.callbacks import Profile

BATCH = make_batch()


@pytest.fixture
def selecting(monkeypatch):
    """Returns a function that gives the CPU the form of update that accelerators have."""
    return lambda: monkeypatch.setattr("maxengine._host.binding.BRANCHING_PLATFORMS", set())


@pytest.mark.parametrize(
    "way", ["adamw", *(pytest.param(x, marks=pytest.mark.slow) for x in ("lbfgs", "fsdp"))]
)
def test_a_select_gives_the_steps_of_a_branch_and_its_skips_are_exact(selecting, way):
    def build():
        options = {"mesh": make_mesh(data=4), "strategy": "fsdp"} if way == "fsdp" else {}
        tx = optax.lbfgs() if way == "lbfgs" else optax.adamw(1e-2, eps=1e-3)
        return make_run(32 if way != "lbfgs" else 3, tx=tx, **options)

    branching, batches = build()
    expected = [int(m.skip_reason) for m in train(branching, batches)]
    selecting()
    engine = build()[0]
    assert way == "lbfgs" or "stablehlo.case" not in engine.lower(BATCH).as_text()
    assert [int(m.skip_reason) for m in train(engine, batches)] == expected
    assert_close(snapshot(engine.model), snapshot(branching.model), 1e-3)
    before = learned(engine)
    assert engine.train_step(poisoned(BATCH)).skipped
    assert_same_bits(learned(engine), before)


def uneven(rows=64):
    return make_batch(rows=rows) | {
        "mask": np.random.default_rng(0).random(rows) < np.linspace(0, 1, rows)
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "strategy"), [(AxisType.Auto, "ddp"), (AxisType.Explicit, "zero1")]
)
def test_reduce_once_gives_the_same_step_with_no_collective_in_the_loop(kind, strategy):
    def loss(model, batch):
        return masked_mse(model, batch), {"rows": batch["y"], "mean": batch["y"].mean()}

    def build(**options):
        return make_engine(MLP(width=64), optax.sgd(0.1), loss, num_microbatches=8, **options)

    def sizes_in_loops(engine):
        compiled = engine.lower(uneven()).compile()
        sizes, once = collective_sizes(compiled), collective_sizes(compiled, only_entry=True)
        return sizes.count(8 * 64) - once.count(8 * 64), once.count(8 * 64)

    on_mesh = {"mesh": make_mesh(kind, data=4, model=2), "strategy": strategy}
    engine, plain = build(reduce_once=True, **on_mesh), build()
    if strategy == "ddp":
        assert sizes_in_loops(build(**on_mesh)) == (1, 0) and sizes_in_loops(engine) == (0, 1)
    results = []
    for each in engine, plain:
        first = each.train_step(uneven()).to_dict()
        each.forward_backward(uneven(32)), each.forward_backward(uneven(8))
        results.append([first, each.update().to_dict(), snapshot(each)])
    for actual, expected in zip(*results, strict=True):
        assert_close(
            *({key: np.array(x) for key, x in part.items()} for part in (actual, expected))
        )
    assert engine.train_step(poisoned(uneven(), row=63)).skipped


def test_under_reduce_once_forward_backward_sends_no_gradient():
    engine = make_engine(MLP(width=64), mesh=make_mesh(data=4), reduce_once=True)
    engine.forward_backward(BATCH)
    sums = engine._host.pending.grads["model.first.kernel"]
    for shard in sums.addressable_shards:
        rows = {key: x[4 * shard.index[0].start :][:4] for key, x in BATCH.items()}
        own = nnx.grad(mse)(MLP(width=64), rows).first.kernel[...]
        np.testing.assert_allclose(shard.data[0], own, atol=1e-5)


def test_under_reduce_once_each_shard_has_its_own_noise_and_statistics_merge():
    def loss(model, batch):
        model.seen[...] += len(batch["x"])
        return mse(model, batch), {"kept": model.dropout(jnp.ones((len(batch["x"]), 64)))}

    model, whole = MLP(dropout=0.5, batch_norm=True), MLP(batch_norm=True)
    model.seen = nnx.Variable(jnp.int32(0))
    engine = make_engine(model, loss_fn=loss, mesh=make_mesh(data=4), reduce_once=True)
    assert len(np.unique(engine.train_step(BATCH).aux["kept"], axis=0)) == 16 == model.seen[...]
    whole.first = MLP(dropout=0.5, batch_norm=True).first
    whole(BATCH["x"])
    np.testing.assert_allclose(model.norm.mean[...], whole.norm.mean[...], atol=1e-6)
    model.seen = nnx.Variable(jnp.float32(0))
    with pytest.raises(ValueError, match="each shard writes its own"):
        engine.train_step(BATCH)
    with pytest.raises(ValueError, match="Use 'ddp' or 'zero1'"):
        make_engine(mesh=make_mesh(), strategy="fsdp", reduce_once=True)


@pytest.mark.slow
@pytest.mark.parametrize("on_mesh", [False, True])
def test_an_offloaded_optimizer_trains_skips_and_resumes_as_any_other(tmp_path, on_mesh):
    def build(**options):
        on = {"mesh": make_mesh(AxisType.Explicit), "strategy": "zero1"} if on_mesh else {}
        return make_engine(**on, **options)

    def kinds(engine):
        arrays = jax.tree.leaves(nnx.state(engine.optimizer))
        return {x.sharding.memory_kind for x in arrays if x.ndim}

    engine, plain, batches = build(offload_optimizer=True), build(), [BATCH, poisoned(BATCH), BATCH]
    assert kinds(engine) == {"pinned_host"}
    engine.train_step(batches[0])
    with compilations() as compiled:
        train(engine, batches[1:])
    train(plain, batches)
    assert "jit(train_step)" not in compiled and kinds(engine) == {"pinned_host"}
    engine.save(tmp_path)
    (resumed := build(offload_optimizer=True)).restore(tmp_path)
    for each in resumed, plain:
        each.train_steps(stacked(batches))
    assert kinds(resumed) == {"pinned_host"}
    assert_close(snapshot(resumed), snapshot(plain))
    report, usual = engine.memory_report(BATCH), plain.memory_report(BATCH)
    assert report["optimizer_state"] == 8 and report["host"] == usual["optimizer_state"] - 8


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_evaluation_takes_ragged_batches_and_splits_alike_on_any_mesh(kind):
    def contrastive(model, batch):
        scores = model(batch["x"])[:, None] * batch["y"]
        return -jnp.diagonal(jax.nn.log_softmax(scores)).mean(), {"rows": batch["y"]}

    def outputs(engine, batch):
        return engine.model(batch["x"])

    one, eight = (
        make_engine(loss_fn=contrastive, num_microbatches=4, mesh=mesh)
        for mesh in (None, make_mesh(kind))
    )
    for batches in [BATCH], [BATCH, make_batch(rows=5)]:
        assert eight.evaluate(batches) == pytest.approx(one.evaluate(batches), rel=1e-5)
    np.testing.assert_allclose(
        eight.predict(outputs, batches[1]), MLP()(batches[1]["x"]), atol=1e-6
    )


@pytest.mark.parametrize(
    ("processes", "axes", "expected"),
    [
        ([0, 1, 1, 0], [0], [(0, 2), (1, 2)]),
        ([[0, 1], [0, 1]], [0], [(0, 1), (0, 1)]),
        ([[0, 1], [2, 3]], [0], [(0, 2), (0, 2), (1, 2), (1, 2)]),
        ([[0, 1], [2, 3]], [1, 0], [(0, 4), (2, 4), (1, 4), (3, 4)]),
        ([0, 1], [], [(0, 1), (0, 1)]),
    ],
)
def test_which_part_of_the_data_each_process_loads(processes, axes, expected):
    assert list(data_shards(np.array(processes), axes).values()) == expected


def test_overlapping_rows_are_refused():
    with pytest.raises(ValueError, match="overlapping"):
        data_shards(np.array([[0, 0], [0, 1], [1, 1]]), [0])


@pytest.mark.slow
def test_two_hosts_in_a_pods_order_with_uneven_data_and_passing_faults(tmp_path):
    (first, second), logs = run_isolated(tmp_path, "pod.py", "faults", processes=2)
    assert first == second == {"restored": 2, "steps": 5, "stopped": True, "next_fit": 6}
    assert "[5, 7] batches, so all stop after 5" in logs[0]
    assert 'In process 1: batch["x"] has NaN in row 3' in logs[0]
    assert re.search("Process 0 on localhost has waited . s for .* run out of data", logs[0])


@pytest.mark.slow
def test_two_hosts_share_a_stream_with_pictures_and_resume_it(tmp_path):
    (first, second), _ = run_isolated(tmp_path, "pod.py", "streaming", processes=2)
    assert first == second and first["cut"] == first["whole"]
    assert sum(first["whole"]["weight"]) == 60 * 3  # Each answer's tokens, once.


@pytest.mark.slow
def test_four_hosts_in_the_device_order_of_a_v5e_4x4(tmp_path):
    results, _ = run_isolated(tmp_path, "pod.py", "v5e", processes=4)
    assert [sorted(shards) for shards in zip(*results, strict=True)] == [
        [[0, 4], [1, 4], [2, 4], [3, 4]],
        [[0, 2], [0, 2], [1, 2], [1, 2]],
    ]


@pytest.mark.slow
@pytest.mark.parametrize("steps_per_call", [1, 2])
def test_profile_traces_its_window_once(tmp_path, monkeypatch, steps_per_call):
    engine, events = (
        make_engine(Weights([0.0] * 8), loss_fn=lambda m, b: (b["x"] @ m.w[...]).mean()),
        [],
    )
    for name in "start_trace", "stop_trace":
        real = getattr(jax.profiler, name)
        monkeypatch.setattr(
            jax.profiler,
            name,
            lambda *args, real=real: (events.append(int(engine.step[...])), real(*args)),
        )
    callbacks = [Profile(tmp_path, start=2, steps=4), Profile(tmp_path / "cut", start=8, steps=9)]
    engine.fit(make_batches(10), callbacks=callbacks, steps_per_call=steps_per_call)
    [trace] = tmp_path.glob("plugins/profile/*/*.xplane.pb")
    assert events == [2, 6, 8, 10] and b"train_step" in trace.read_bytes()


def test_under_reduce_once_an_optimizer_evaluates_the_loss_that_training_has():
    def contrastive(model, x):
        return -jnp.diagonal(jax.nn.log_softmax(model(x) @ model(x + 1).T)).mean()

    def update(grads, state, params, *, value, value_fn, **_):
        again, slopes = jax.value_and_grad(value_fn)(params)
        return grads, jnp.array([again - value, optax.tree.norm(optax.tree.sub(slopes, grads))])

    tx = optax.GradientTransformationExtraArgs(lambda params: jnp.ones(2), update)
    model = nnx.Linear(8, 4, rngs=nnx.Rngs(0))
    engine = make_engine(model, tx, contrastive, mesh=make_mesh(data=4), reduce_once=True)
    engine.train_step(make_batch()["x"])
    np.testing.assert_allclose(engine.optimizer.opt_state[...], 0, atol=1e-4)
