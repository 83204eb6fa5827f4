"""Supervised fine-tuning."""

from maxengine import Mean
from maxengine.post_training._engine import M, TokenEngine
from maxengine.post_training._sizing import any_width
from maxengine.post_training._tokens import Fields, field


class SFTEngine(TokenEngine[M]):
    """Minimises the cross-entropy of the tokens in `loss_mask`, averaged over tokens.

    A batch has `tokens` and `loss_mask`, and may be packed. The metrics report the `accuracy`.

    >>> engine = SFTEngine(nnx.Embed(8, 8, rngs=nnx.Rngs(0)), optax.adam(0.1))
    >>> batch = {"tokens": jnp.array([[1, 2, 3]]), "loss_mask": jnp.array([[0, 1, 1]])}
    >>> float(engine.train_step(batch).weight)
    2.0
    """

    @any_width
    def loss(self, model: M, batch: Fields) -> tuple[Mean, dict[str, Mean]]:
        field(batch, "loss_mask")  # Without one, the prompts would be learned too.
        logprobs, mask, correct, _ = self.score_tokens(model, batch)
        return Mean.of(-logprobs, where=mask), {"accuracy": Mean.of(correct, where=mask)}
