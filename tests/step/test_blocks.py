"""Many steps in one call are the steps that single calls give."""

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
    compilations,
    dictated,
    dot,
    make_batch,
    make_batches,
    make_engine,
    make_mesh,
    make_run,
    mse,
    snapshot,
    stacked,
    steps_in,
    train,
)
from maxengine import Checkpoints, Engine, History, TrainingStalled


def with_rows(model, batch):
    return mse(model, batch), {"rows": batch["y"], "mean": batch["y"].mean()}


def assert_same_rows(actual, expected):
    keys = [key for key in expected if key != "throughput" and "per_second" not in key]
    assert list(actual) == list(expected) and len(actual) == len(expected)
    for key in keys:
        np.testing.assert_allclose(actual[key], expected[key], 1e-4, 1e-5, err_msg=key)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["plain", "microbatches", "mesh", "under_jit"])
def test_a_block_gives_the_state_metrics_and_warnings_of_single_steps(way, warnings_of):
    options = {"loss_fn": with_rows, "tx": optax.sgd(0.05, momentum=0.9)}
    if way in ("microbatches", "mesh"):
        options["num_microbatches"] = 2
    if way == "mesh":
        options |= {"mesh": make_mesh(AxisType.Explicit, data=4), "strategy": "fsdp"}
    (single, batches), (engine, _) = make_run(40, **options), make_run(0, **options)
    expected = History(train(single, batches))
    skips = [warning.split(":")[0] for warning in warnings_of()]
    call = nnx.jit(Engine.train_steps) if way == "under_jit" else Engine.train_steps
    with compilations() as compiled:
        blocks = [call(engine, stacked(batches[start : start + 20])) for start in (0, 20)]
    engine.wait()
    assert_same_rows(History(blocks), expected)
    assert_close(snapshot(engine), snapshot(single), 1e-4)
    assert len(set(expected["skip_reason"])) >= 3
    if way != "under_jit":
        assert [warning.split(":")[0] for warning in warnings_of()] == 2 * skips
        assert compiled == ["jit(train_steps)"]


def test_a_block_outputs_no_frozen_weight():
    engine = make_engine(MLP(width=512), wrt=nnx.PathContains("bias"))
    frozen = engine.model.first.kernel[...]
    assert len(History(engine.train_steps(stacked(make_batches(3))))) == 3
    assert engine.model.first.kernel[...] is frozen


def test_a_stall_inside_a_block_names_its_step():
    engine = make_engine(Weights(), loss_fn=dot, max_consecutive_skips=2)
    engine.train_steps(stacked([dictated(x) for x in (1, np.nan, np.nan, np.nan, 1)]))
    with pytest.raises(TrainingStalled) as caught:
        engine.wait()
    assert (caught.value.step, caught.value.last_update) == (3, 1)


@pytest.mark.parametrize("change", [{"scale": 1.0}, {"y": np.ones((3, 16))}])
def test_a_field_without_the_axis_of_steps_is_named(change):
    engine = make_engine()
    with pytest.raises(ValueError, match=rf'batch\["{next(iter(change))}"\].*axis of steps'):
        engine.train_steps(stacked(make_batches(2)) | change)
    assert engine.step[...] == 0


@pytest.mark.slow
def test_fit_in_blocks_puts_everything_at_its_step(tmp_path):
    def run(steps_per_call):
        engine, batches = make_run(47, tx=optax.sgd(0.05), loss_fn=with_rows)
        seen, folder = [], tmp_path / str(steps_per_call)
        history = engine.fit(
            iter(batches),
            checkpoints=Checkpoints(folder, every=20, keep=None),
            eval_batches=[make_batch(99)],
            eval_every=15,
            callbacks=[lambda e, m: seen.append((int(m.step), bool(m.skipped), sorted(m.aux)))],
            steps_per_call=steps_per_call,
        )
        engine.restore(folder, step=20)
        return history, seen, steps_in(folder), snapshot(engine)

    single = run(1)
    with compilations() as compiled:
        blocks = run(4)
    assert_same_rows(blocks[0], single[0])
    assert blocks[1:3] == single[1:3] and blocks[2] == [0, 20, 40, 47]
    assert_close(blocks[3], single[3])
    assert compiled.count("jit(train_steps)") == 1


def test_fit_in_blocks_takes_reused_buffers_ragged_batches_and_python_numbers():
    def loader():
        buffer = np.zeros((4, 1), np.float32)
        for index in range(9):
            buffer[...] = index
            yield {"grad": buffer[: 2 if index == 5 else 4], "scale": 0.5}

    def loss(model, batch):
        assert (jnp.ones((), jnp.bfloat16) * batch["scale"]).dtype == jnp.bfloat16
        return (model.w[...] * batch["grad"]).mean() * batch["scale"]

    engine = make_engine(Weights(), optax.sgd(1.0), loss)
    history = engine.fit(loader(), steps_per_call=4)
    assert history["grad_norm"].tolist() == [index / 2 for index in range(9)]


def test_blocks_do_not_bypass_an_overridden_train_step():
    class Doubling(Engine):
        def train_step(self, batch):
            return super().train_step(jax.tree.map(lambda x: 2 * x, batch))

    engine = Doubling(MLP(), optax.sgd(0.1), mse)
    before = snapshot(engine)
    with pytest.raises(ValueError, match="overrides train_step"):
        engine.fit(make_batches(4), steps_per_call=2)
    assert_same_bits(snapshot(engine), before)
