"""Group relative policy optimization (Shao et al., 2024), and its later variants."""

import math
import numbers
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from maxengine import Mean, Sum
from maxengine.post_training._engine import M, coefficient
from maxengine.post_training._metrics import MeanOrNan, describe_answers
from maxengine.post_training._reference import ReferenceEngine
from maxengine.post_training._sizing import any_width
from maxengine.post_training._tokens import Fields, TokenScores, document_sums, field

# A token beyond these gives no gradient, where it would swamp the step or make it infinite.
_LARGEST_LOG_RATIO = 20.0
_SMALLEST_LOGPROB = -1e4


def _is_number(x: object, above: float) -> bool:
    return isinstance(x, numbers.Real) and not isinstance(x, bool) and above < float(x) < math.inf


def _is_average(x: object) -> bool:
    is_length = isinstance(x, numbers.Integral) and _is_number(x, above=0)
    return is_length or (isinstance(x, str) and x in ("token", "sequence"))


# The options that are plain attributes, each with its check. A new value compiles the step again.
_OPTIONS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "temperature": (lambda x: _is_number(x, 0), "is out of range. Pass a number above 0."),
    "dual_clip": (
        lambda x: x is None or _is_number(x, 1),
        "is out of range. Pass a number above 1, such as 3.",
    ),
    "ratio": (lambda x: x in ("token", "sequence"), "is unknown. Pass 'token' or 'sequence'."),
    "average": (_is_average, "is unknown. Pass 'token', 'sequence' or a length."),
}


def group_advantages(
    rewards: ArrayLike, group_size: int | None = None, *, normalize: bool = True
) -> Array:
    """Returns `(reward - mean) / std` within each group, in the shape of `rewards`.

    A group is the last axis of `rewards`, or each run of `group_size` consecutive rewards. The
    standard deviation is the sample's. Rewards that are equal but for rounding get exactly 0, and
    so does one that is not finite, which is left out of its group. Without `normalize` the result
    is `reward - mean`, as in Dr. GRPO.

    >>> group_advantages(jnp.array([[0.0, jnp.nan, 1.0, 2.0], [0.1, 0.1, 0.1, 0.1]])).tolist()
    [[-1.0, 0.0, 0.0, 1.0], [0.0, 0.0, 0.0, 0.0]]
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
    known = jnp.isfinite(groups)
    groups, count = jnp.where(known, groups, 0), known.sum(axis=1, keepdims=True)
    # Huge rewards are scaled down by a power of two, which is exact, or their squares overflow.
    unit = jnp.where(abs(groups).max(axis=1, keepdims=True) > 2.0**50, 2.0**-70, 1)
    groups *= unit
    # Measured from one of them, equal rewards cancel exactly, as they may not from their mean.
    first = jnp.take_along_axis(groups, known.argmax(axis=1, keepdims=True), axis=1)
    offsets = jnp.where(known, groups - first, 0)
    differ = (abs(offsets) > 4 * jnp.finfo(jnp.float32).eps * abs(first)).any(axis=1, keepdims=True)
    mean = offsets.sum(axis=1, keepdims=True) / jnp.maximum(count, 1)
    centered = jnp.where(known & differ, offsets - mean, 0)
    if not normalize:
        return (centered / unit).reshape(rewards.shape)
    std = jnp.sqrt((centered**2).sum(axis=1, keepdims=True) / jnp.maximum(count - 1, 1))
    # The floor keeps tiny differences around a reward of 0 from becoming full-sized advantages.
    return (centered / jnp.maximum(std, 1e-4 * unit)).reshape(rewards.shape)


class GRPOEngine(ReferenceEngine[M]):
    """Maximises PPO's clipped objective, less `beta` times the k3 estimate of the KL divergence.

    A batch is an SFT batch, packed or not, with `advantages`: one per row or per token. It may have
    `old_logprobs` from `logprobs`, to take several steps on one rollout, `reference_logprobs`, and
    `importance_weights`, which multiply each row's or token's objective. The metrics report `kl`,
    `entropy` and `clip_fraction`, the share of tokens whose gradient clipping removed.

    A grouped batch has a `prompt` of shape [G, P], `tokens` of shape [G, n, A], and `advantages` of
    shape [G, n] or that of `tokens`. The metrics also describe the answers of a batch from
    `rollouts`. docs/rl.md lists its fields.

    >>> engine = GRPOEngine(nnx.Embed(8, 8, rngs=nnx.Rngs(0)), optax.adam(0.1), reference=False)
    >>> batch = {"tokens": jnp.array([[1, 2], [1, 3]]), "loss_mask": jnp.array([[0, 1], [0, 1]])}
    >>> sorted(engine.train_step(batch | {"advantages": group_advantages([1.0, 0.0])}).aux)
    ['clip_fraction', 'entropy']

    Args:
      beta: The weight of the KL penalty.
      clip_low: The probability ratio is clipped from `1 - clip_low`...
      clip_high: ...to `1 + clip_high`.
      reference: By default the model as it is at its first step. It runs in eval mode. False
        keeps none.
      dropout: Whether the model trains in its own mode. By default it is scored as `logprobs`
        scores it, or the noise of dropout would count as a change of policy.
      temperature: That of the sampler. All logits are divided by it, in `logprobs` too.
      dual_clip: Under a negative advantage, the largest ratio that counts (Ye et al., 2020).
      ratio: "token", or "sequence" for the geometric mean over each document, as in GSPO.
      average: "token" weighs all tokens alike, and "sequence" all documents. A number divides each
        document's sum by that fixed length, as in Dr. GRPO.
      **options: As for `TokenEngine`.
    """

    traced_methods = *ReferenceEngine.traced_methods, "token_objective"

    def __init__(
        self,
        model: M,
        tx: optax.GradientTransformation,
        *,
        beta: float = 0.0,
        clip_low: float = 0.2,
        clip_high: float = 0.2,
        reference: M | Literal[False] | None = None,
        dropout: bool = False,
        temperature: float = 1.0,
        dual_clip: float | None = None,
        ratio: Literal["token", "sequence"] = "token",
        average: Literal["token", "sequence"] | int = "token",
        **options: Any,
    ) -> None:
        self.temperature, self.dual_clip = temperature, dual_clip
        self.ratio, self.average = ratio, average
        self.beta = coefficient("beta", beta)
        self.clip_low = coefficient("clip_low", clip_low)
        self.clip_high = coefficient("clip_high", clip_high)
        super().__init__(model, tx, reference=reference, dropout=dropout, **options)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OPTIONS:
            is_valid, remedy = _OPTIONS[name]
            if not is_valid(value):
                raise ValueError(f"{name}={value!r} {remedy}")
        super().__setattr__(name, value)

    def check_batch(self, batch: Fields) -> None:
        super().check_batch(batch)
        lacks_reference = self.reference is None and "reference_logprobs" not in batch
        beta = self.beta.get_raw_value()
        # Each value is read once, since that waits for the device.
        if lacks_reference and "advantages" in batch and beta is not self._memo.checked_beta:
            if beta != 0:
                raise ValueError(
                    'The KL penalty needs a reference. Put "reference_logprobs" in the batch, '
                    "leave reference=False out, or set beta to 0."
                )
            self._memo.checked_beta = beta

    def explain_skip(self, batch: Fields) -> str | None:
        if (fault := super().explain_skip(batch)) or "finished" not in batch:
            return fault
        # Among the rewards from `rollouts` a NaN means "none", so the usual search would mislead.
        for name in "advantages", "old_logprobs", "importance_weights", "reference_logprobs":
            if batch.get(name) is not None and not np.isfinite(batch[name]).all():
                return f'batch["{name}"] is not finite.'
        return "The advantages are finite, so no reward is at fault."

    def _tempered(self, logits: Array) -> Array:
        if self.temperature == 1:
            return logits
        return logits.astype(jnp.result_type(logits, "f4")) / self.temperature

    @any_width
    def loss(self, model: M, batch: Fields) -> tuple[Mean, dict[str, Mean]]:
        field(batch, "loss_mask")
        scores = self.score_tokens(model, batch)
        scores = scores._replace(logprobs=jnp.maximum(scores.logprobs, _SMALLEST_LOGPROB))
        logprobs, mask, _, entropy = scores
        shares = self._shares(batch, scores)

        old = self._old_logprobs(batch, jax.lax.stop_gradient(logprobs), mask)
        advantages = _per_token(batch, "advantages", mask)
        objective, is_clipped = self.token_objective(batch, scores, old, advantages)
        if batch.get("importance_weights") is not None:
            objective *= _per_token(batch, "importance_weights", mask)
        aux = {"clip_fraction": is_clipped, "entropy": entropy}
        beta = self.beta[...]
        reference = self._reference_scores(batch, mask)
        if reference is not None:
            drift = jnp.maximum(reference, _SMALLEST_LOGPROB) - logprobs
            objective -= beta * _k3(jnp.where(drift > _LARGEST_LOG_RATIO, 0, drift))
            aux["kl"] = _k3(drift)
        else:  # Under the user's own transform, nothing has been able to refuse this.
            objective += jnp.where(beta == 0, 0, jnp.nan)

        average = self.average
        loss = Mean.of(-objective, where=shares if average == "sequence" else mask)
        if not isinstance(average, str):
            loss = Mean(loss.total / average, shares.sum())
        means: dict[str, Mean] = {name: MeanOrNan.of(x, where=mask) for name, x in aux.items()}
        return loss, means | _describe_rollouts(batch, old, mask)

    def _old_logprobs(self, batch: Fields, now: Array, mask: Array) -> Array:
        if batch.get("old_logprobs") is None:
            return now
        old = jnp.where(mask, field(batch, "old_logprobs", mask.shape), 0)
        if "sampled_at" not in batch:
            return old
        # With the same weights, another program rounds otherwise, and GSPO would clip that noise.
        is_fresh = field(batch, "sampled_at", mask.shape[:1]) == self.step[...]
        return jnp.where(jnp.expand_dims(is_fresh, range(1, mask.ndim)), now, old)

    def _document_sums(self, values: Array, batch: Fields) -> Array:
        return document_sums(values, self._with_usual_fields(batch))

    def _shares(self, batch: Fields, scores: TokenScores) -> Array:
        """Returns each token's share of its document."""
        lengths = self._document_sums(scores.mask.astype(scores.logprobs.dtype), batch)
        return scores.mask / jnp.where(scores.mask, lengths, 1)

    def token_objective(
        self, batch: Fields, scores: TokenScores, old_logprobs: Array, advantages: Array
    ) -> tuple[Array, Array]:
        """Computes PPO's clipped objective. Override it for another, as docs/rl.md shows.

        Args:
          batch: As `loss` got it.
          scores: What `score_tokens` gives for it.
          old_logprobs, advantages: One for each token. If the batch has no `old_logprobs`, they are
            the present ones, with no gradient.

        Returns:
          What to maximise for each token, and whether it was clipped. `loss` then applies any
          importance weights, the KL penalty and the mask.
        """
        logprobs, old, dual_clip = scores.logprobs, old_logprobs, self.dual_clip
        now = jax.lax.stop_gradient(logprobs)
        is_wild = abs(now - old) > _LARGEST_LOG_RATIO
        log_ratio = jnp.where(is_wild, 0, logprobs - old)
        if self.ratio == "sequence":
            # The document's ratio with each token's own gradient. That is GSPO's gradient, and
            # also serves advantages that differ within a document.
            shares = self._shares(batch, scores)
            log_ratio = jax.lax.stop_gradient(self._document_sums(log_ratio * shares, batch))
            log_ratio += logprobs - now
        ratio = jnp.exp(log_ratio)
        plain = ratio * advantages
        bound = jnp.clip(ratio, 1 - self.clip_low[...], 1 + self.clip_high[...]) * advantages
        is_clipped = (bound < plain) | is_wild
        if dual_clip is not None:
            too_large = (advantages < 0) & (ratio > dual_clip)
            bound = jnp.where(too_large, dual_clip * advantages, bound)
            is_clipped |= too_large
        return jnp.where(is_clipped, jax.lax.stop_gradient(bound), plain), is_clipped


def _k3(log_ratio: Array) -> Array:
    return jnp.expm1(log_ratio) - log_ratio


def _per_token(batch: Fields, name: str, mask: Array) -> Array:
    values = field(batch, name, mask.shape[:-1], mask.shape)
    return jnp.where(mask, values.reshape(*mask.shape[:-1], -1), 0)


def _describe_rollouts(batch: Fields, old: Array, mask: Array) -> dict[str, Any]:
    means: dict[str, Any] = describe_answers(batch)
    if not means:
        return {}
    advantages, tokens = (batch[name].reshape(len(mask), -1) for name in ("advantages", "tokens"))
    means["idle_groups"] = Mean.of((advantages == 0).all(axis=1), where=(tokens >= 0).any(axis=1))
    if "refilled" in batch:
        means["refilled"] = Sum(batch["refilled"].sum())
    if "sampler_logprobs" in batch:
        gaps = jnp.abs(old - field(batch, "sampler_logprobs", mask.shape))
        means["sampler_gap"] = MeanOrNan.of(gaps, where=mask)
    return means
