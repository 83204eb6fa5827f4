import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import Weights, dictated, dot, make_engine, reference_reasons, train
from maxengine import SkipReason, SpikeRule, skip_step_on_spikes

PUBLISHED = SpikeRule(winsorize=0, min_norm_ratio=0)
RULES = [SpikeRule(30, 3.0), SpikeRule(1), SpikeRule(9, 2.0, 0, 0), SpikeRule(16, 1.0, 0.5, 1.2)]


def rough_log(seed, steps=120):
    rng = np.random.default_rng(seed)
    log = rng.lognormal(0, 0.2, (2, steps))
    log *= rng.choice([1, 3, 1000, np.nan, np.inf], (2, steps), p=[0.88, 0.06, 0.03, 0.02, 0.01])
    log[1, rng.random(steps) < 0.05] = 0
    return np.float32(log)


def assert_decides_as(names, reference):
    clear = [i for i, (_, borderline) in enumerate(reference) if not borderline]
    assert len(clear) > 0.8 * len(reference)
    assert [names[i] for i in clear] == [reference[i][0] for i in clear]


@given(seed=st.integers(0, 10_000), rule=st.sampled_from(RULES))
def test_replay_matches_float64(seed, rule):
    log = rough_log(seed)
    assert_decides_as([r.name for r in rule.replay(*log)], reference_reasons(rule, *log))


def test_engine_matches_float64():
    log = rough_log(0)
    engine = make_engine(Weights(), optax.sgd(0.1), dot, skip_spikes=RULES[0])
    metrics = train(engine, [dictated(*pair) for pair in log.T])
    names = [SkipReason(int(m.skip_reason)).name for m in metrics]
    assert set(names) == {"NONE", "NONFINITE", "LOSS_SPIKE", "GRAD_SPIKE"}
    assert_decides_as(names, reference_reasons(RULES[0], *log))


def test_one_huge_spike_blinds_only_the_published_rule():
    norms = np.random.default_rng(0).lognormal(0, 0.1, 200)
    norms[[130, 150]] *= [1000, 10]
    assert np.flatnonzero(PUBLISHED.replay(np.ones(200), norms)).tolist() == [130]
    assert np.flatnonzero(SpikeRule().replay(np.ones(200), norms)).tolist() == [130, 150]


def test_a_lasting_shift_becomes_normal():
    skipped = np.flatnonzero(SpikeRule().replay([1.0] * 128 + [3.0] * 200))
    assert skipped.tolist() == list(range(128, 141))


@pytest.mark.parametrize("value", [0.1, -7.3, 3e37])
def test_a_constant_is_never_a_spike(value):
    assert not any(SpikeRule(50, scaling_factor=0).replay([value] * 100))


@pytest.mark.parametrize(
    "option",
    [{"interval": 0}, {"interval": 2.5}, {"winsorize": 1}, {"scaling_factor": float("nan")}],
)
def test_bad_rules_are_refused(option):
    with pytest.raises((ValueError, TypeError), match=next(iter(option))):
        SpikeRule(**option)


def test_replay_refuses_logs_of_different_lengths():
    with pytest.raises(ValueError, match="one number per step"):
        SpikeRule().replay([1, 2], [1])


@given(seed=st.integers(0, 10_000))
def test_wrapper_makes_the_published_decisions(seed):
    log = rough_log(seed)
    reference = reference_reasons(SpikeRule(9, 2.0, 0, 0), *log, record_zero_norms=True)
    assert_decides_as(_wrapper_skips(log).tolist(), [(r != "NONE", b) for r, b in reference])


@jax.jit
def _wrapper_skips(log):
    tx = skip_step_on_spikes(optax.sgd(0.1), 9, 2.0)

    def step(state, pair):
        state = tx.update(jnp.ones(1), state, loss=pair[0], grad_norm=pair[1])[1]
        return state, state.is_skipped

    return jax.lax.scan(step, tx.init(jnp.ones(1)), log.T)[1]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(("loss", "norm"), [(100.0, 1.0), (1.0, 100.0), (100.0, 100.0)])
def test_wrapper_leaves_the_inner_state_alone_on_a_skip(loss, norm, dtype):
    tx, grads = skip_step_on_spikes(optax.adam(0.1), 4, 1.0), jnp.ones(2)
    state = tx.init(grads.astype(dtype))
    for _ in range(2):
        updates, state = tx.update(grads, state, loss=1.0, grad_norm=1.0)
        assert updates.all() and not state.is_skipped
    updates, after = tx.update(grads, state, loss=loss, grad_norm=norm)
    assert after["is_skipped"] is after.is_skipped is after[3]
    assert after.is_skipped and not updates.any() and after.count == 3
    jax.tree.map(np.testing.assert_array_equal, after.inner_state, state.inner_state)


def test_wrapper_without_its_arguments():
    seen = []

    def update(updates, state, params=None, **extra):
        seen.append(extra)
        return updates, state

    inner = optax.GradientTransformationExtraArgs(lambda params: (), update)
    tx, grads = skip_step_on_spikes(inner, 2), jnp.ones(1)
    updates, state = tx.update(grads, tx.init(grads), grad_norm=jnp.nan, other=1)
    assert updates == 1 and state.count == 0
    skips = []
    for loss in [1.0, 1.0, 5.0]:
        state = tx.update(grads, state, loss=loss, other=1)[1]
        skips.append(bool(state.is_skipped))
    assert skips == [False, False, True]
    assert all(extra == {"other": 1} for extra in seen)
