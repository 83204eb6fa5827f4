"""The list of guards, and those that judge more than the loss and the norm."""

import jax.numpy as jnp
import numpy as np
import optax

from helpers import Weights, dictated, dot, make_engine, train
from maxengine import SkipReason
from maxengine._device.guards import GUARDS
from maxengine._device.guards.guard import Finding, Guard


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
    GUARDS.append(Guard(check, lambda r: f"over {r.limit}", lambda _: {"lowest": jnp.float32(9)}))
    try:
        engine = build()
        train(engine, [dictated(0)])
        engine.restore(tmp_path)
        skipped = [bool(m.skipped) for m in train(engine, map(dictated, [3, 4, np.float32(2)]))]
    finally:
        GUARDS.pop()
    assert skipped == [False, True, False] and engine.model.w[...] == -3
    assert warnings_of()[0].startswith("Skipped step 3 (LOSS_SPIKE): over 3.0.")
