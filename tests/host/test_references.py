"""What a loss refers to by name is current, by one rule."""

import argparse
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from helpers import MLP, Weights, compilations, make_batch, make_engine, mse
from maxengine import Engine

BATCH = np.ones(1, np.float32)
SCALE, TARGET = 1.0, Weights([1.0])


def scale():
    return SCALE


def indirectly():
    return scale()


def from_target():
    return TARGET.w[0]


def body(carry, _):
    return carry + SCALE, None


jitted = jax.jit(scale)


def losses_around(loss_fn, change):
    engine = make_engine(Weights(), loss_fn=loss_fn)
    first = engine.train_step(BATCH).loss
    change()
    return first, engine.train_step(BATCH).loss, engine.eval_step(BATCH).loss


@pytest.mark.parametrize(
    "read",
    [lambda: SCALE, indirectly, lambda: jitted(), lambda: jax.lax.scan(body, 0.0, None, 1)[0]],
    ids=["global", "helper", "jitted helper", "scanned helper"],
)
def test_a_global_that_is_bound_anew_is_used(read, monkeypatch):
    jax.clear_caches()
    change = functools.partial(monkeypatch.setitem, globals(), "SCALE", 7.0)
    assert losses_around(lambda m, b: read() + 0 * m.w[0], change) == (1, 7, 7)


def test_a_helper_that_is_redefined_is_used(monkeypatch):
    change = functools.partial(monkeypatch.setitem, globals(), "scale", lambda: 7.0)
    assert losses_around(lambda m, b: indirectly() + 0 * m.w[0], change) == (1, 7, 7)


@pytest.mark.parametrize("way", ["closure", "helper", "list", "partial", "method", "default"])
def test_a_target_network_has_its_new_values(way, monkeypatch):
    target = Weights([1.0])
    monkeypatch.setitem(globals(), "TARGET", target)
    targets = [target]

    class Agent:
        def loss(self, model, batch):
            return self.target.w[0] + 0 * model.w[0]

    (agent := Agent()).target = target
    loss_fn = {
        "closure": lambda m, b: target.w[0] + 0 * m.w[0],
        "helper": lambda m, b: from_target() + 0 * m.w[0],
        "list": lambda m, b: targets[0].w[0] + 0 * m.w[0],
        "partial": functools.partial(lambda t, m, b: t.w[0] + 0 * m.w[0], target),
        "method": agent.loss,
        "default": lambda m, b, t=target: t.w[0] + 0 * m.w[0],
    }[way]
    assert losses_around(loss_fn, lambda: nnx.update(target, nnx.state(Weights([7.0])))) == (
        1,
        7,
        7,
    )


def test_settings_that_the_loss_names_are_current_and_others_compile_nothing():
    class Plain:
        scale = 1.0

    table, weights, plain = {"scale": 1.0, "log": 0}, np.ones(1), Plain()
    spaces = [types.SimpleNamespace(scale=1.0), argparse.Namespace(scale=1.0)]

    def loss(model, batch):
        others = spaces[0].scale + spaces[1].scale + plain.scale + weights[0]
        return table["scale"] + others + 0 * model.w[0]

    engine, losses = make_engine(Weights(), loss_fn=loss), []
    for change in [
        lambda: None,
        lambda: table.update(scale=2.0),
        lambda: setattr(spaces[0], "scale", 2.0),
        lambda: setattr(spaces[1], "scale", 2.0),
        lambda: setattr(plain, "scale", 2.0),
        lambda: weights.fill(2),
    ]:
        change()
        losses.append(engine.train_step(BATCH).loss)
    table["log"] += 1
    with compilations() as compiled:
        engine.train_step(BATCH)
    assert losses == [5, 6, 7, 8, 9, 10] and not compiled


def test_a_reference_that_keeps_changing_is_told_to_go_on_the_engine(warnings_of):
    target = Weights()
    engine = make_engine(Weights(), loss_fn=lambda m, b: (m.w[0] - target.w[0]) ** 2)
    for value in range(5):
        target.w[...] = jnp.full(1, float(value))
        engine.train_step(BATCH)
    [warning] = warnings_of()
    assert "`target`, which the loss refers to" in warning and "Put it on the engine" in warning


def test_the_trained_model_may_not_be_read_past_the_argument():
    model = MLP()
    engine = Engine(model, optax.sgd(0.1), lambda _, batch: mse(model, batch))
    with pytest.raises(ValueError, match=r"reads model\.first\.\w+ through `model`"):
        engine.train_step(make_batch())
    engine.loss_fn = lambda own, batch: mse(own, batch) / model.first.kernel.shape[0]
    engine.train_step(make_batch())
    with compilations() as compiled:
        assert int(engine.train_step(make_batch()).step) == 2
    assert not compiled
