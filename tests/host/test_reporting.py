import gc
import subprocess
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from helpers import (
    MLP,
    TESTS,
    Weights,
    assert_same_bits,
    compilations,
    counter,
    dictated,
    dot,
    learned,
    make_batch,
    make_batches,
    make_engine,
    mse,
    poisoned,
    stacked,
    train,
)
from maxengine import Engine, SpikeRule, TrainingStalled

GOOD, BAD = dictated(), dictated(np.nan)
EMPTY = GOOD | {"mask": np.zeros(1, bool)}


def test_call_n_reports_step_n_minus_2(warnings_of):
    engine, counts = make_engine(Weights(), loss_fn=dot), []
    for batch in [GOOD, BAD, GOOD, GOOD, BAD]:
        engine.train_step(batch)
        counts.append(len(warnings_of()))
    engine.wait()
    assert counts == [0, 0, 0, 1, 1]
    assert [w.split(":")[0] for w in warnings_of()] == [
        "Skipped step 2 (NONFINITE)",
        "Skipped step 5 (NONFINITE)",
    ]


@pytest.mark.parametrize(
    ("size", "expected"),
    [(100.0, "the gradient norm 100 is over its limit of 3.4641"), (1e30, "norm inf")],
)
def test_the_warning_names_the_value_its_limit_and_the_culprit(size, expected, warnings_of):
    def loss(model, sizes):
        return sum(layer.w[0] * size for layer, size in zip(model, sizes[0], strict=True))

    model = nnx.List([Weights(), Weights(), Weights()])
    engine = make_engine(model, tx=None, loss_fn=loss, skip_spikes=SpikeRule(4))
    train(engine, [np.ones((1, 3))] * 2 + [np.float32([[0, size, 0]])])
    [warning] = warnings_of()
    assert expected in warning and warning.endswith("Most to blame: model[1].w.")


def test_empty_steps_warn_once_and_never_stall(warnings_of):
    engine = make_engine(Weights(), loss_fn=dot, max_consecutive_skips=2)
    train(engine, [EMPTY] * 6)
    [warning] = warnings_of()
    assert "step 1 (EMPTY)" in warning
    assert train(engine, [BAD])[0].skipped and engine.skip_state.streak[...] == 1


def test_nothing_but_nan_stalls_and_the_engine_goes_on(warnings_of):
    engine = make_engine(max_consecutive_skips=3)
    before, bad = learned(engine), poisoned(make_batch())
    for first in 0, 4:
        for _ in range(4):
            engine.train_step(bad)
        with pytest.raises(TrainingStalled, match="3 steps were skipped") as caught:
            engine.train_step(make_batch())
        assert (caught.value.step, engine.step[...]) == (first + 3, first + 4)
    assert len(warnings_of()) == 8
    assert_same_bits(learned(engine), before)
    assert not train(engine, [make_batch()])[0].skipped


def test_only_an_update_ends_a_streak():
    engine = make_engine(Weights(), loss_fn=dot, max_consecutive_skips=2)
    train(engine, [BAD, GOOD, BAD, GOOD])
    with pytest.raises(TrainingStalled) as caught:
        train(engine, [BAD, EMPTY, BAD])
    assert (caught.value.step, caught.value.last_update) == (7, 4)
    engine.max_consecutive_skips = None
    assert len(train(engine, [BAD] * 120)) == 120


def test_a_stall_keeps_the_pending_gradients():
    engine = make_engine(Weights(), loss_fn=dot, max_consecutive_skips=1)
    for batch in BAD, BAD:
        engine.train_step(batch)
    engine.forward_backward(GOOD)
    with pytest.raises(TrainingStalled):
        engine.update()
    assert not engine.update().skipped


def test_widths_that_are_padded_to_powers_of_two_are_not_warned_of(warnings_of):
    engine = counter()
    train(engine, [dictated() | {"extra": np.zeros((1, 16 << power))} for power in range(4)])
    assert engine.step[...] == 4 and warnings_of() == []


def test_changing_shapes_warn_once_and_name_the_field(warnings_of):
    engine = make_engine()
    train(engine, [make_batch() | {"extra": np.ones((16, n))} for n in range(1, 7)])
    [warning] = warnings_of()
    assert 'batch["extra"] went from (16, 3) to (16, 4)' in warning and '"x"' not in warning


def test_a_setting_that_keeps_changing_warns_once(warnings_of):
    engine = make_engine()
    for index, batch in enumerate(make_batches(6)):
        engine.temperature = index
        engine.train_step(batch)
    [warning] = warnings_of()
    assert "engine.temperature" in warning and "nnx.Variable" in warning


def test_an_engine_in_a_cycle_is_freed_and_delivers_its_last_warning(warnings_of):
    class Trainer:
        def __init__(self):
            self.engine = make_engine(MLP(), loss_fn=self.loss)

        def loss(self, model, batch):
            return mse(model, batch) * jnp.nan

    trainer = Trainer()
    trainer.engine.train_step(make_batch())
    alive = weakref.ref(trainer.engine)
    del trainer
    gc.collect()
    assert alive() is None and "Skipped step 1" in warnings_of()[-1]


@pytest.mark.slow
def test_exit_delivers_the_last_warning():
    script = "from helpers import *; e = make_engine(); e.train_step(poisoned(make_batch()))"
    run = subprocess.run([sys.executable, "-c", script], cwd=TESTS, capture_output=True, text=True)
    assert run.returncode == 0 and "Skipped step 1 (NONFINITE)" in run.stderr


def test_an_engine_that_is_collected_during_a_trace_still_warns(warnings_of):
    engines = [make_engine()]
    engines[0].train_steps(stacked([make_batch(), poisoned(make_batch())]))
    jax.make_jaxpr(lambda: (engines.clear(), gc.collect())[1])()
    [warning] = warnings_of()
    assert warning.startswith("Skipped step 2")


def test_collecting_an_engine_compiles_and_launches_nothing(warnings_of):
    engine = make_engine()
    batches = stacked([make_batch(rows=7), poisoned(make_batch(rows=7), row=3)])
    engine.train_steps(jax.device_put(batches) | {"key": jax.random.split(jax.random.key(0))})
    with compilations() as compiled:
        del engine
        gc.collect()
    assert not compiled and 'batch["x"] has NaN in row 3' in warnings_of()[0]


def test_a_subclass_explains_its_skips(warnings_of):
    class Explaining(Engine):
        def explain_skip(self, batch):
            return (
                f"Its first label is {batch['y'][0]}."
                if isinstance(batch["y"], np.ndarray)
                else None
            )

    batch = poisoned(make_batch()) | {"y": jnp.full(16, 2.0)}
    train(Explaining(MLP(), optax.sgd(0.1), mse), [batch])
    assert warnings_of()[0].endswith("Its first label is 2.0.")
