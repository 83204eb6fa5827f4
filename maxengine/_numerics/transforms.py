"""The guards as optax transformations, for loops that do not use the engine."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from maxengine._numerics.checks import real_number
from maxengine._numerics.norm import PyTree, clip_scale, global_norm, rescale, widen
from maxengine._numerics.spikes import SpikeRule, Window, find_spikes


def _cast_like(tree: PyTree, like: PyTree) -> PyTree:
    return jax.tree.map(lambda x, y: jnp.asarray(x, y.dtype), tree, like)


def clip_by_grad_norm(max_norm: ArrayLike) -> optax.GradientTransformationExtraArgs:
    """Scales updates by `min(1, max_norm / norm)`, with the norm in at least float32.

    `update` uses `grad_norm=` when it is passed, and computes the norm otherwise.

    >>> tx = clip_by_grad_norm(1.0)
    >>> grads = jnp.array([300.0], jnp.float16)
    >>> tx.update(grads, tx.init(grads))[0].tolist()
    [1.0]
    """
    if not isinstance(max_norm, jax.Array):  # optax.inject_hyperparams passes a traced one.
        real_number("max_norm", max_norm, positive=True)

    def update(
        updates: PyTree,
        state: optax.EmptyState,
        params: PyTree = None,
        *,
        grad_norm: ArrayLike | None = None,
        **extra_args: object,
    ) -> tuple[PyTree, optax.EmptyState]:
        norm = global_norm(updates) if grad_norm is None else widen(jnp.asarray(grad_norm))
        return _cast_like(rescale(updates, clip_scale(norm, max_norm)), updates), state

    return optax.GradientTransformationExtraArgs(lambda params: optax.EmptyState(), update)


class SkipStepState(NamedTuple):
    """The state of `skip_step_on_spikes`. `count` is the number of steps recorded."""

    inner_state: optax.OptState
    window: Array
    count: Array  # type: ignore[assignment]
    is_skipped: Array

    def __getitem__(self, key: str | int | slice) -> PyTree:  # type: ignore[override]
        """Also takes a field's name, since MaxText's loop reads this state as a dict."""
        return getattr(self, key) if isinstance(key, str) else tuple.__getitem__(self, key)


def skip_step_on_spikes(
    inner_opt: optax.GradientTransformation,
    interval: int = 128,
    scaling_factor: float = 6.0,
    *,
    winsorize: float = 0.0,
    min_norm_ratio: float = 0.0,
) -> optax.GradientTransformationExtraArgs:
    """Wraps an optimizer so that it sits out steps with a spike or a non-finite value.

    `update` takes `loss=` and `grad_norm=`, and does not pass them on. On a skip it returns
    zero updates and leaves the inner state alone. Without `grad_norm=` only the loss is judged.
    Without `loss=` it is the inner optimizer and records nothing. The arguments are those of
    `SpikeRule`, with the published rule as the default.

    >>> tx = skip_step_on_spikes(optax.sgd(0.1))
    >>> updates, state = tx.update(jnp.ones(2), tx.init(jnp.ones(2)), loss=jnp.nan)
    >>> updates.tolist(), bool(state.is_skipped)
    ([0.0, 0.0], True)
    """
    rule = SpikeRule(interval, scaling_factor, winsorize, min_norm_ratio)
    inner = optax.with_extra_args_support(inner_opt)

    def init(params: PyTree) -> SkipStepState:
        return SkipStepState(inner.init(params), *Window.empty(interval), jnp.bool_(False))

    def update(
        updates: PyTree,
        state: SkipStepState,
        params: PyTree = None,
        *,
        loss: ArrayLike | None = None,
        grad_norm: ArrayLike | None = None,
        **extra_args: object,
    ) -> tuple[PyTree, SkipStepState]:
        def apply() -> tuple[PyTree, optax.OptState]:
            return inner.update(updates, state.inner_state, params, **extra_args)

        def skip() -> tuple[PyTree, optax.OptState]:
            # Both branches must return the dtypes that the inner optimizer would.
            like_updates, like_state = jax.eval_shape(apply)
            zeros = _cast_like(jax.tree.map(jnp.zeros_like, updates), like_updates)
            return zeros, _cast_like(state.inner_state, like_state)

        window = Window(state.window, state.count)
        if loss is None:
            new_updates, inner_state = apply()
            return new_updates, SkipStepState(inner_state, *window, jnp.bool_(False))

        # With no norm, the entry that it would replace is recorded again.
        norm = state.window[1, state.count % interval] if grad_norm is None else grad_norm
        observed = jnp.stack([jnp.asarray(x, jnp.float32) for x in (loss, norm)])
        spikes, _ = find_spikes(rule, window, observed)
        finite = jnp.isfinite(observed).all()
        skipped = ~finite | (spikes[0] if grad_norm is None else spikes.any())
        new_updates, inner_state = jax.lax.cond(skipped, skip, apply)
        return new_updates, SkipStepState(inner_state, *window.record(observed, finite), skipped)

    return optax.GradientTransformationExtraArgs(init, update)
