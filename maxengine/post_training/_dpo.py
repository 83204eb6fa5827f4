"""Direct preference optimization (Rafailov et al., 2023)."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from jax import Array

from maxengine import Mean
from maxengine.post_training._engine import M, coefficient
from maxengine.post_training._reference import ReferenceEngine
from maxengine.post_training._sizing import SizedBatch, any_width, size_of, with_width
from maxengine.post_training._tokens import Fields, field, images_in, is_grouped, nan_if_packed


class DPOEngine(ReferenceEngine[M]):
    """Raises the likelihood of chosen answers over rejected ones, relative to a reference.

    With `reward = beta * log(model / reference)` summed over an answer's tokens, the loss is
    `-log(sigmoid(reward_chosen - reward_rejected))`, averaged over pairs. A batch has `chosen`
    and `rejected`, each an SFT batch that is not packed, and that may hold `reference_logprobs`.
    With a `prompt`, they hold the answers alone, and the prompt is computed once. A pair in which
    either answer has no token is padding. The metrics report `reward_chosen`,
    `reward_rejected`, `reward_margin` and `reward_accuracy`.

    >>> engine = DPOEngine(nnx.Embed(8, 8, rngs=nnx.Rngs(0)), optax.adam(0.1))
    >>> def answer(*tokens):
    ...     return {"tokens": jnp.array([tokens]), "loss_mask": jnp.array([[0, 1]])}
    >>> print(f"{engine.train_step({'chosen': answer(1, 2), 'rejected': answer(1, 3)}).loss:.3f}")
    0.693

    Args:
      beta: How strongly the model is held to the reference.
      label_smoothing: The probability that a preference is the wrong way round.
      reference: By default the model as it is at its first step. It runs in eval mode. False
        keeps none.
      dropout: Whether the model trains in its own mode. By default it is scored as the reference
        is, or the noise of dropout would count as a reward.
      **options: As for `TokenEngine`.
    """

    _scores_whole_rows = True

    def __init__(
        self,
        model: M,
        tx: optax.GradientTransformation,
        *,
        beta: float = 0.1,
        label_smoothing: float = 0.0,
        reference: M | Literal[False] | None = None,
        dropout: bool = False,
        **options: Any,
    ) -> None:
        self.beta = coefficient("beta", beta)
        self.label_smoothing = coefficient("label_smoothing", label_smoothing, below=0.5)
        super().__init__(model, tx, reference=reference, dropout=dropout, **options)

    def _reward(self, model: M, answers: Fields) -> tuple[Array, Array]:
        field(answers, "loss_mask")
        logprobs, mask, _, _ = self.score_tokens(model, answers)
        reference = self._reference_scores(answers, mask)
        if reference is None:
            raise ValueError(
                'With reference=False, both answers need "reference_logprobs". Compute them with '
                "logprobs() before training, or pass zeros for DPO without a reference."
            )
        rewards = self.beta[...] * ((logprobs - reference) * mask).sum(axis=-1)
        return rewards + nan_if_packed(answers, rewards), mask.any(axis=-1)

    @any_width
    def loss(self, model: M, batch: Fields) -> tuple[Mean, dict[str, Mean]]:
        chosen, rejected, real = score_pairs(functools.partial(self._reward, model), batch)
        margin = chosen - rejected
        flipped = self.label_smoothing[...]
        losses = (1 - flipped) * jax.nn.softplus(-margin) + flipped * jax.nn.softplus(margin)
        return Mean.of(losses, where=real), {
            "reward_chosen": Mean.of(chosen, where=real),
            "reward_rejected": Mean.of(rejected, where=real),
            "reward_margin": Mean.of(margin, where=real),
            "reward_accuracy": Mean.of(margin > 0, where=real),
        }


def score_pairs(
    score: Callable[[Fields], tuple[Array, Array]], batch: Fields
) -> tuple[Array, Array, Array]:
    """Returns the chosen and the rejected answers' scores, and which pairs are not padding.

    Args:
      score: Returns each answer's score, and whether it has any token.
    """
    parts: list[Any] = [field(batch, "chosen"), field(batch, "rejected")]
    if is_grouped(batch):
        scores, is_real = score(_paired(batch))
        return scores[:, 0], scores[:, 1], is_real.all(axis=1)
    (chosen, has_chosen), (rejected, has_rejected) = map(score, parts)
    if len(chosen) != len(rejected):  # One row would be compared with all of the others.
        raise ValueError(
            '"chosen" and "rejected" differ in their numbers of rows. Give one of each.'
        )
    return chosen, rejected, has_chosen & has_rejected


def _paired(batch: Fields) -> Fields:
    """Turns a grouped batch of `chosen` and `rejected` into one with two answers to each prompt."""
    parts: list[Fields] = [field(batch, "chosen"), field(batch, "rejected")]  # type: ignore[list-item]
    length = max(field(part, "tokens").shape[-1] for part in parts)

    def stacked(name: str) -> Array:
        arrays = [jnp.asarray(field(part, name, part["tokens"].shape)) for part in parts]
        return jnp.stack([with_width(x, name, length) for x in arrays], axis=1)

    names = {"tokens", "loss_mask", *parts[0], *parts[1]}
    fields = {name: stacked(name) for name in sorted(names)}
    return SizedBatch(
        {"prompt": batch["prompt"], "images": images_in(batch), **fields}, size_of(batch)
    )
