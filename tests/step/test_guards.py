"""The list of guards, and those that judge more than the loss and the norm."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

from helpers import (
    MLP,
    Weights,
    assert_same_bits,
    dictated,
    dot,
    learned,
    make_batch,
    make_batches,
    make_engine,
    mse,
    train,
)
from maxengine import SkipReason, SpikeRule
from maxengine._step.evidence import Finding, Guard
from maxengine._step.guards import GUARDS


def test_a_new_guard_needs_only_its_line_and_old_checkpoints_open(tmp_path, warnings_of):
    def check(step, memory):
        rose = step.loss.value > memory["lowest"]
        finding = Finding(rose * int(SkipReason.LOSS_SPIKE), limit=memory["lowest"])
        return finding, {"lowest": jnp.minimum(memory["lowest"], step.loss.value)}

    def build():
        return make_engine(Weights(), optax.sgd(1.0), dot)

    before = build()
    before.train_step(dictated())
    before.save(tmp_path)
    GUARDS.append(Guard(check, lambda r: f"over {r.limit}", lambda *_: {"lowest": jnp.float32(9)}))
    try:
        engine = build()
        train(engine, [dictated(0)])
        engine.restore(tmp_path)
        skipped = [bool(m.skipped) for m in train(engine, map(dictated, [3, 4, np.float32(2)]))]
    finally:
        GUARDS.pop()
    assert skipped == [False, True, False] and engine.model.w[...] == -3
    assert warnings_of()[0].startswith("Skipped step 3 (LOSS_SPIKE): over 3.0.")


def test_a_scaled_batch_that_batch_norm_hides_is_skipped_until_it_is_the_rule(warnings_of):
    def scaled(batch):
        return batch | {"x": 255 * batch["x"]}

    engine = make_engine(MLP(batch_norm=True), skip_spikes=True)
    assert not any(m.skipped for m in train(engine, make_batches(130)))
    before = learned(engine)
    assert train(engine, [scaled(make_batch())])[0].skip_reason == SkipReason.STATE_SPIKE
    assert_same_bits(learned(engine), before)
    assert (
        "batch statistics would move" in warnings_of()[0] and "model.norm.var" in warnings_of()[0]
    )
    skipped = [bool(m.skipped) for m in train(engine, map(scaled, make_batches(30)))]
    assert all(skipped[:10]) and not any(skipped[15:])


def test_a_heavy_tail_is_no_spike_but_a_fault_beyond_it_is():
    losses = np.random.default_rng(0).lognormal(-6, 1.5, 1000)
    losses[700] = 10
    skipped = np.flatnonzero(SpikeRule().replay(losses))
    assert 700 in skipped and len(skipped) < 10


@pytest.mark.parametrize("check_updates", [False, True])
def test_an_update_that_would_leave_nan_is_skipped_or_named(check_updates, warnings_of):
    engine = make_engine(tx=optax.contrib.prodigy(), loss_fn=mse, check_updates=check_updates)
    zeros = {key: 0 * x for key, x in make_batch().items()}
    before, first = learned(engine), engine.train_step(zeros)
    if check_updates:
        assert first.skip_reason == SkipReason.BAD_UPDATE
        assert_same_bits(learned(engine), before)
    assert train(engine, [make_batch()])[0].skipped != check_updates
    [warning] = warnings_of()
    assert ("update is not" if check_updates else "weights are at fault: model.first") in warning


@pytest.mark.parametrize("spoiled", ["moment", "scalar"])
def test_check_updates_sees_state_that_the_weights_do_not_show(spoiled):
    def init(params):
        return {"moment": optax.tree.zeros_like(params), "scalar": jnp.zeros(())}

    def update(grads, state, params=None):
        return grads, state | {
            spoiled: optax.tree.add_scale(state[spoiled], jnp.inf, state[spoiled])
        }

    engine = make_engine(tx=optax.GradientTransformation(init, update), check_updates=True)
    assert engine.train_step(make_batch()).skip_reason == SkipReason.BAD_UPDATE
