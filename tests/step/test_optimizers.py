"""Optimizers with extra arguments or special needs, against a step written for each."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx

from helpers import MLP, assert_close, make_batches, make_engine, mse, snapshot, train


def sam(**options):
    ascent = optax.chain(optax.contrib.normalize(), optax.sgd(0.05))
    return optax.contrib.sam(optax.sgd(0.1), ascent, **options)


def plateau():  # Halves the rate at every step after the first, but only if it is given `value`.
    return optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau(0.5, 1, rtol=0.99))


# Each optimizer, and the extra arguments that its documentation says to pass, given the loss.
CASES = {
    "sam": (sam, lambda loss, params: {}),
    "sam_in_a_chain": (lambda: optax.chain(optax.clip(1.0), sam()), lambda loss, params: {}),
    "opaque_sam": (
        lambda: sam(opaque_mode=True),
        lambda loss, params: {"grad_fn": lambda p, _: jax.grad(loss)(p)},
    ),
    "sophia": (lambda: optax.contrib.sophia(0.01), lambda loss, params: {"obj_fn": loss}),
    "multi_steps": (
        lambda: optax.MultiSteps(plateau(), 2),
        lambda loss, params: {"value": loss(params)},
    ),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_optimizers_get_the_arguments_that_they_need(name):
    (make, extras), batches = CASES[name], make_batches(6)
    engine, tx = make_engine(tx=make()), make()
    train(engine, batches)
    graphdef, params = nnx.split(MLP())

    @jax.jit
    def step(params, state, batch):
        def loss(params):
            return mse(nnx.merge(graphdef, params), batch)

        updates, state = tx.update(jax.grad(loss)(params), state, params, **extras(loss, params))
        return optax.apply_updates(params, updates), state

    state = tx.init(params := nnx.as_pure(params))
    for batch in batches:
        params, state = step(params, state, batch)
    assert_close(snapshot(engine.model), snapshot(nnx.merge(graphdef, params)), 1e-4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: optax.contrib.dpsgd(0.1, 1.0, 0.1, 0), "per-example gradients"),
        (lambda: optax.lookahead(optax.sgd(0.1), 2, 0.5), "Pass its inner optimizer"),
    ],
)
def test_optimizers_that_cannot_work_are_refused(make, message):
    with pytest.raises(TypeError, match=message):
        make_engine(MLP(width=8), make())


@pytest.mark.parametrize("form", [lambda state: state, nnx.to_pure_dict], ids=["state", "dict"])
def test_a_mask_of_another_form_is_told_the_form_that_works(form):
    def engine_with(tree):
        mask = jax.tree.map(lambda x: x.ndim > 1, tree)
        return make_engine(tx=optax.adamw(0.1, weight_decay=1.0, mask=mask), loss_fn=no_gradient)

    def no_gradient(model, batch):
        return 0 * mse(model, batch)

    with pytest.raises(ValueError, match=r"nnx.as_pure\(nnx.state\(model, wrt\)\)"):
        engine_with(form(nnx.state(MLP(), nnx.Param)))
    engine = engine_with(nnx.as_pure(nnx.state(MLP(), nnx.Param)))
    engine.model.last.bias[...] = np.ones(1, np.float32)
    train(engine, make_batches(1))
    np.testing.assert_allclose(engine.model.last.kernel[...], 0.9 * MLP().last.kernel[...], 1e-6)
    assert engine.model.last.bias[...] == 1
