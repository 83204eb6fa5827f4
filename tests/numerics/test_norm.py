import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from maxengine import clip_by_grad_norm, global_norm


def clip(grads, max_norm, **extra):
    tx = clip_by_grad_norm(max_norm)
    return tx.update(grads, tx.init(grads), **extra)[0]


@given(
    seed=st.integers(0, 1000),
    exponent=st.integers(-3, 3),
    max_norm=st.floats(0.01, 100),
    dtype=st.sampled_from([jnp.float32, jnp.bfloat16, jnp.float16]),
)
def test_clip_matches_float64(seed, exponent, max_norm, dtype):
    rng = np.random.default_rng(seed)
    grads = [jnp.asarray(rng.normal(size=s) * 10.0**exponent, dtype) for s in [(3,), (4, 5), ()]]
    exact = [np.asarray(x, np.float64) for x in grads]
    norm = np.sqrt(sum((x**2).sum() for x in exact))
    np.testing.assert_allclose(global_norm(grads), norm, rtol=1e-6)
    for clipped, x in zip(clip(grads, max_norm), exact, strict=True):
        assert clipped.dtype == dtype
        expected, eps = x * min(1, max_norm / norm), float(jnp.finfo(dtype).eps)
        np.testing.assert_allclose(np.float64(clipped), expected, rtol=4 * eps, atol=1e-7)


def test_float16_gradient_whose_square_overflows_is_clipped():
    assert clip(jnp.array([300], jnp.float16), 1.0).tolist() == [1.0]


def test_many_bfloat16_leaves_are_summed_in_float32():
    norm = global_norm([jnp.ones(1, jnp.bfloat16)] * 1024)
    assert (norm, norm.dtype) == (32, jnp.float32)


def test_norm_of_complex_integer_and_empty_trees():
    assert global_norm({"z": jnp.array([3 + 4j])}) == 5
    assert global_norm([np.array([60_000, 80_000], np.int32)]) == 100_000
    assert global_norm({}) == 0


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f])
def test_zero_gradients_divide_by_nothing(wrap):
    with jax.debug_nans(), jax.debug_infs():
        assert wrap(lambda g: clip(g, 1.0))(jnp.zeros(3)).tolist() == [0, 0, 0]


def test_a_given_norm_is_used():
    assert clip(jnp.ones(1), 1.0, grad_norm=4.0).tolist() == [0.25]


def test_max_norm_can_be_injected():
    tx = optax.inject_hyperparams(clip_by_grad_norm)(max_norm=2.0)
    grads = jnp.array([8.0])
    assert jax.jit(tx.update)(grads, tx.init(grads))[0].tolist() == [2.0]


@pytest.mark.parametrize("max_norm", [0, -1.0, float("nan"), "1"])
def test_bad_max_norm_is_refused(max_norm):
    with pytest.raises((ValueError, TypeError), match="max_norm"):
        clip_by_grad_norm(max_norm)


@pytest.mark.parametrize("size", [0.0, 0.1, 5.0])
def test_a_gradient_through_clipping_is_that_of_optax(size):
    def slope(tx):
        return jax.grad(lambda g: tx.update(g, tx.init(g))[0][0])(size * jnp.arange(1.0, 4))

    expected = slope(optax.clip_by_global_norm(1.0)) if size else [1, 0, 0]
    np.testing.assert_allclose(slope(clip_by_grad_norm(1.0)), expected, rtol=1e-5)
