"""Distillation (Hinton et al., 2015), over the whole vocabulary."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

from maxengine import Mean
from maxengine.post_training._contract import check_tokenizer, tokenizer_of
from maxengine.post_training._engine import M, TokenEngine, coefficient
from maxengine.post_training._head import Scores
from maxengine.post_training._layout import LaidOut
from maxengine.post_training._metrics import MeanOrNan, describe_answers
from maxengine.post_training._reference import frozen
from maxengine.post_training._sizing import any_width
from maxengine.post_training._tokens import Fields, field, images_in


class DistillEngine(TokenEngine[M]):
    """Minimises the KL divergence to a teacher, at each token in `loss_mask`.

    With `p` the teacher's and `q` the model's softmax at `temperature`, the loss is
    `temperature**2 * KL(p || q)`, averaged over tokens. Batches are those of `SFTEngine`. The
    metrics report `agreement`, the share of tokens at which both have the same first choice, and
    the model's `entropy`. With batches from `rollouts`, it learns on the model's own answers.

    >>> student, teacher = (nnx.Embed(8, 8, rngs=nnx.Rngs(0)) for _ in range(2))
    >>> engine = DistillEngine(student, optax.adam(0.1), teacher=teacher)
    >>> batch = {"tokens": jnp.array([[1, 2, 3]]), "loss_mask": jnp.array([[0, 1, 1]])}
    >>> float(engine.train_step(batch).loss)
    0.0

    Args:
      teacher: A model with the same tokenizer. It runs in eval mode, and `include_frozen=False`
        leaves its weights out of a checkpoint.
      temperature: Divides the logits of both. It is a Variable.
      reverse: Whether to minimise `KL(q || p)` instead.
      **options: As for `TokenEngine`.
    """

    def __init__(
        self,
        model: M,
        tx: optax.GradientTransformation,
        *,
        teacher: M,
        temperature: float = 1.0,
        reverse: bool = False,
        **options: Any,
    ) -> None:
        if teacher is model or not isinstance(teacher, nnx.Module):
            raise ValueError("teacher must be another nnx.Module than the model, or it would move.")
        if not 0 < temperature < math.inf:
            raise ValueError(f"temperature={temperature} is out of range. Pass a number above 0.")
        check_tokenizer(teacher, tokenizer_of(model))
        self.temperature, self.reverse = coefficient("temperature", temperature), reverse
        super().__init__(model, tx, **options)
        self.teacher = frozen(teacher)

    def loaded_modules(self) -> list[nnx.Pytree]:
        return [self.model, self.teacher]

    _language_models = loaded_modules  # type: ignore[assignment]

    @any_width
    def loss(self, model: M, batch: Fields) -> tuple[Mean, dict[str, Mean]]:
        field(batch, "loss_mask")  # Without one, the prompts would be learned too.
        if images_in(batch) is not None:
            raise ValueError(
                "The batch's images were encoded for one model, so a teacher cannot be given them. "
                "Distil on text, or train with an SFTEngine on the teacher's answers."
            )
        layout = self._lay_out(batch, model, teacher := frozen(self.teacher))
        ours, project_ours, size = self._halves(model, layout)
        theirs, project_theirs, their_size = self._halves(teacher, layout)
        width, shared = ours.shape[-1], _shared_ids(size, their_size, model, teacher)

        def score(both: Array, targets: Array) -> Scores:
            student = project_ours(both[..., :width].astype(ours.dtype))[..., :shared]
            taught = project_theirs(both[..., width:].astype(theirs.dtype))[..., :shared]
            return self._divergence(student, jax.lax.stop_gradient(taught))

        both = jnp.concatenate([ours, jax.lax.stop_gradient(theirs)], axis=-1)
        # Each chunk holds two sets of logits.
        scores = self._in_chunks(score, 2 * size, *layout.paired_with_targets(both))
        scores = self._nan_if_broken(scores, layout, model, size)
        losses, *others = map(layout.scores_in_batch, scores)
        entropy, agrees = (MeanOrNan.of(x, where=layout.mask) for x in others)
        loss = Mean.of(losses, where=layout.mask)
        return loss, {"agreement": agrees, "entropy": entropy} | describe_answers(batch)

    def _halves(self, model: M, layout: LaidOut) -> tuple[Array, Any, int]:
        """Returns a model's hidden states, its head and the size of its vocabulary."""
        states, head = self._states_and_head(model, layout)
        project = head or (lambda logits: logits)
        return states, project, jax.eval_shape(lambda x: project(x), states).shape[-1]

    def _divergence(self, student: Array, teacher: Array) -> Scores:
        temperature = self.temperature[...]
        ours, theirs = (
            jax.nn.log_softmax(x.astype("f4") / temperature) for x in (student, teacher)
        )
        source, other = (ours, theirs) if self.reverse else (theirs, ours)
        divergence = _expectation(source, other)
        entropy = -_expectation(ours, jnp.zeros(()))
        return temperature**2 * divergence, entropy, student.argmax(-1) == teacher.argmax(-1)


def _shared_ids(ours: int, theirs: int, model: nnx.Module, teacher: nnx.Module) -> int:
    """Returns how many logits to compare. Models of one family pad their tables differently."""
    tokenizer, shared = tokenizer_of(model), min(ours, theirs)
    is_padding = None not in (tokenizer, tokenizer_of(teacher)) and len(tokenizer) <= shared
    if ours != theirs and not is_padding:
        raise ValueError(
            f"The teacher has a vocabulary of {theirs}, and the model one of {ours}. Pass a "
            "teacher with the model's tokenizer."
        )
    return shared


def _expectation(source: Array, other: Array) -> Array:
    """Returns the mean of `source - other` under `source`, of two log-probabilities."""
    # A forbidden token has a logit of -inf, and 0 * -inf would be NaN.
    is_possible = source > -jnp.inf
    gaps = jnp.where(is_possible, source, 0) - jnp.where(is_possible, other, 0)
    return (jnp.exp(source) * gaps).sum(axis=-1)
