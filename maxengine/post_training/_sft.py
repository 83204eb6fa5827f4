"""Supervised fine-tuning."""

from typing import Any

import jax.numpy as jnp

from maxengine import Mean
from maxengine.post_training._tokens import TokenEngine, loss_mask


class SFTEngine(TokenEngine):
    """Minimises the cross-entropy of the tokens in `loss_mask`, averaged over tokens.

    A batch has `tokens` and `loss_mask`. The metrics report the tokens' `accuracy`.
    """

    def loss(self, model: Any, batch: Any) -> tuple[Mean, dict[str, Mean]]:
        mask = loss_mask(batch)
        logits, logprobs = self._score(model, batch, mask)
        correct = jnp.roll(logits.argmax(axis=-1), 1, axis=-1) == batch["tokens"]
        return Mean.of(-logprobs, where=mask), {"accuracy": Mean.of(correct, where=mask)}
