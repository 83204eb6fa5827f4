"""Direct preference optimization (Rafailov et al., 2023)."""

from typing import Any

import jax
import optax
from jax import Array

from maxengine import Mean
from maxengine.post_training._tokens import TokenEngine, coefficient, field, loss_mask


class DPOEngine(TokenEngine):
    """Raises the likelihood of chosen answers over rejected ones, relative to a reference.

    With `reward = beta * log(model / reference)` summed over an answer's tokens, the loss is
    `-log(sigmoid(reward_chosen - reward_rejected))`, averaged over pairs. A batch has `chosen`
    and `rejected`, each an SFT batch. A pair in which either answer has no token is padding.
    The metrics report `reward_margin` and `reward_accuracy`.

    Args:
      beta: How strongly the model is held to the reference.
      label_smoothing: The probability that a preference is the wrong way round.
      reference: By default the model as it is now. It runs in eval mode.
      **options: As for `Engine`.
    """

    def __init__(
        self,
        model: Any,
        tx: optax.GradientTransformation,
        *,
        beta: float = 0.1,
        label_smoothing: float = 0.0,
        reference: Any = None,
        **options: Any,
    ) -> None:
        self.beta = coefficient("beta", beta)
        self.label_smoothing = coefficient("label_smoothing", label_smoothing, below=0.5)
        super().__init__(model, tx, **options)
        self._keep_reference(reference)

    def _reward(self, model: Any, answers: Any) -> tuple[Array, Array]:
        mask = loss_mask(answers)
        ratios = self._score(model, answers, mask)[1] - self._reference_logprobs(answers, mask)
        return self.beta[...] * (ratios * mask).sum(axis=-1), mask.any(axis=-1)

    def loss(self, model: Any, batch: Any) -> tuple[Mean, dict[str, Mean]]:
        chosen, has_chosen = self._reward(model, field(batch, "chosen"))
        rejected, has_rejected = self._reward(model, field(batch, "rejected"))
        margin, real, flipped = (
            chosen - rejected,
            has_chosen & has_rejected,
            self.label_smoothing[...],
        )
        losses = (1 - flipped) * jax.nn.softplus(-margin) + flipped * jax.nn.softplus(margin)
        return Mean.of(losses, where=real), {
            "reward_margin": Mean.of(margin, where=real),
            "reward_accuracy": Mean.of(margin > 0, where=real),
        }
