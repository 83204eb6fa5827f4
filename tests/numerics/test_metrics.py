import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from helpers import make_batch, make_engine, mse
from maxengine import Mean


@pytest.mark.parametrize("dtype", [bool, np.int32, np.float32])
def test_masked_entries_reach_neither_the_mean_nor_its_gradient(dtype):
    values, where = jnp.array([1.0, jnp.nan, 3.0]), np.array([1, 0, 1], dtype)
    mean, grad = jax.value_and_grad(lambda x: Mean.of(x, where).value)(values)
    assert mean == 2 and grad.tolist() == [0.5, 0, 0.5]


def test_fractions_in_where_are_weights():
    assert Mean.of(jnp.array([1.0, 5.0]), where=jnp.array([0.75, 0.25])).value == 2


def test_a_broadcast_mask_counts_every_entry():
    assert Mean.of(jnp.ones((2, 3)), where=jnp.array([[True], [False]])).weight == 3
    with pytest.raises(ValueError, match="does not broadcast"):
        Mean.of(jnp.ones(2), where=jnp.ones((2, 1)))


def test_half_precision_and_booleans_are_summed_in_float32():
    assert Mean.of(jnp.full(1001, 300, jnp.float16)).total == 300_300
    assert Mean.of(jnp.array([True, False])).value == 0.5


def test_an_empty_mean_is_zero_without_dividing():
    with jax.debug_nans():
        assert Mean.of(jnp.ones(2), where=jnp.zeros(2)).value == 0


def test_metrics_as_a_dict_and_as_text():
    engine = make_engine(loss_fn=lambda m, b: (mse(m, b), {"loss": 7.0, "<b>": 2}))
    metrics = engine.train_step(make_batch())
    flat = json.loads(json.dumps(metrics.to_dict()))
    assert flat["loss"] == float(metrics.loss) and flat["aux/loss"] == 7
    assert (flat["step"], flat["weight"], flat["skipped"], flat["<b>"]) == (1, 16, False, 2)
    assert "skip_reason=NONE" in repr(metrics) and len(repr(metrics)) < 160
    assert "&lt;b&gt;" in metrics._repr_html_()


@pytest.mark.parametrize("factor", [0.5, np.float32(0.5), jnp.float32])
def test_a_mean_times_a_number_keeps_its_weight(factor):
    factor = factor(0.5) if callable(factor) else factor
    for scaled in factor * Mean(6.0, 2.0), Mean(6.0, 2.0) * factor:
        assert (scaled.total, scaled.weight) == (3, 2)
    with pytest.raises(TypeError):
        scaled * scaled
