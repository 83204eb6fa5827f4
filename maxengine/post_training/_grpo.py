"""Group relative policy optimization (Shao et al., 2024)."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from maxengine import Mean
from maxengine.post_training._tokens import TokenEngine, coefficient, field, loss_mask


def group_advantages(rewards: ArrayLike, group_size: int | None = None) -> Array:
    """Returns `(reward - mean) / std` within each group, in the shape of `rewards`.

    A group is the last axis of `rewards`, or each run of `group_size` consecutive rewards. The
    standard deviation is the sample's. A group of equal rewards gets exactly 0.

    >>> group_advantages(jnp.array([[0.0, 1.0, 2.0], [0.1, 0.1, 0.1]])).tolist()
    [[-1.0, 0.0, 1.0], [0.0, 0.0, 0.0]]
    """
    rewards = jnp.asarray(rewards, jnp.float32)
    length = rewards.shape[-1] if rewards.ndim else 0
    size = length if group_size is None else group_size
    if size < 1 or length % size:
        raise ValueError(
            f"rewards has shape {rewards.shape}, which is not made of groups of {size}. "
            "Pass the same number of rewards for each prompt, next to each other."
        )
    groups = rewards.reshape(-1, size)
    groups = groups - groups[:, :1]  # Equal rewards then cancel exactly, as their mean may not.
    centered = groups - groups.mean(axis=1, keepdims=True)
    std = jnp.sqrt((centered**2).sum(axis=1, keepdims=True) / max(size - 1, 1))
    # The floor keeps rounding errors in the rewards from becoming full-sized advantages.
    return (centered / jnp.maximum(std, 1e-4)).reshape(rewards.shape)


class GRPOEngine(TokenEngine):
    """Maximises PPO's clipped objective, less `beta` times a KL estimate, averaged over tokens.

    A batch is an SFT batch with `advantages`, one per row. To take several steps on one rollout,
    add `old_logprobs` from `logprobs`. The metrics report `kl`, the k3 estimate of the divergence
    from the reference, and `clip_fraction`, the share of tokens whose gradient clipping removed.

    Args:
      beta: The weight of the KL penalty.
      clip_low: The probability ratio is clipped from `1 - clip_low`...
      clip_high: ...to `1 + clip_high`.
      reference: By default the model as it is now. It runs in eval mode.
      **options: As for `Engine`.
    """

    def __init__(
        self,
        model: Any,
        tx: optax.GradientTransformation,
        *,
        beta: float = 0.0,
        clip_low: float = 0.2,
        clip_high: float = 0.2,
        reference: Any = None,
        **options: Any,
    ) -> None:
        self.beta = coefficient("beta", beta)
        self.clip_low = coefficient("clip_low", clip_low)
        self.clip_high = coefficient("clip_high", clip_high)
        super().__init__(model, tx, **options)
        self._keep_reference(reference)

    def loss(self, model: Any, batch: Any) -> tuple[Mean, dict[str, Mean]]:
        mask = loss_mask(batch)
        advantages = jnp.where(mask, field(batch, "advantages", mask.shape[:1])[:, None], 0)
        logprobs = self._score(model, batch, mask)[1]
        old = jax.lax.stop_gradient(logprobs)
        if batch.get("old_logprobs") is not None:
            old = jnp.where(mask, field(batch, "old_logprobs", mask.shape), 0)

        ratio = jnp.exp(logprobs - old)
        plain = ratio * advantages
        clipped = jnp.clip(ratio, 1 - self.clip_low[...], 1 + self.clip_high[...]) * advantages
        is_clipped = clipped < plain

        def k3(log_ratio: Array) -> Array:
            return jnp.expm1(log_ratio) - log_ratio

        drift = self._reference_logprobs(batch, mask) - logprobs
        # With beta at 0, an estimate that overflows must not reach the loss as 0 * inf.
        penalty = self.beta[...] * k3(jnp.where(self.beta[...] == 0, 0, drift))
        return Mean.of(penalty - jnp.where(is_clipped, clipped, plain), where=mask), {
            "kl": Mean.of(k3(drift), where=mask),
            "clip_fraction": Mean.of(is_clipped, where=mask),
        }
