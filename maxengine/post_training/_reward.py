"""Reward models, trained on preferences by the Bradley-Terry loss."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

from maxengine import Mean
from maxengine._forest import take
from maxengine.post_training._contract import default_options
from maxengine.post_training._dpo import score_pairs
from maxengine.post_training._engine import M, TokenEngine
from maxengine.post_training._layout import LaidOut
from maxengine.post_training._sizing import any_width
from maxengine.post_training._tokens import Fields, PyTree, get, nan_if_packed


class ScoreHead(nnx.Module):
    """A number for each label from a hidden state, in float32. It starts at 0, as adapters do."""

    def __init__(self, width: int, *, labels: int = 1) -> None:
        self.weight = nnx.LoRAParam(jnp.zeros((labels, width), jnp.float32))

    def __call__(self, hidden: Array) -> Array:
        return hidden.astype(jnp.float32) @ self.weight[...].T


class RewardEngine(TokenEngine[M]):
    """Trains a model to score chosen answers above rejected ones.

    A row's score is `model.score` of the hidden state at its last token: the last in `loss_mask`,
    or with no mask the last that is not padding. A model that has no `score` is given a linear
    one, which is trained whatever `wrt` is. The loss is `-log(sigmoid(chosen - rejected))`, over
    the batches of `DPOEngine`. The metrics report `accuracy` and `margin`.

    >>> class Body(nnx.Embed):
    ...     def hidden_states(self, tokens):
    ...         return self(tokens)
    >>> engine = RewardEngine(Body(8, 4, rngs=nnx.Rngs(0)), optax.adam(0.1))
    >>> good, bad = {"tokens": jnp.array([[1, 2]])}, {"tokens": jnp.array([[1, 3]])}
    >>> _ = engine.train_step({"chosen": good, "rejected": bad})
    >>> bool(engine.scores(good)[0] > engine.scores(bad)[0])
    True

    Args:
      model: It needs a method `hidden_states`, unless a subclass overrides that here.
      tx, **options: As for `TokenEngine`.
    """

    _scores_whole_rows = True

    def __init__(self, model: M, tx: optax.GradientTransformation, **options: Any) -> None:
        if not hasattr(model, "score"):
            ids = jax.ShapeDtypeStruct((1, 2), jnp.int32)
            batch = dict.fromkeys(["tokens", "segment_ids", "positions", "loss_mask"], ids)
            batch["padding"] = jax.ShapeDtypeStruct((1, 2), bool)
            hidden = jax.eval_shape(lambda x: self.hidden_states(nnx.clone(model), x), batch)
            model.score = ScoreHead(hidden.shape[-1])  # type: ignore[attr-defined]
        head = nnx.All(nnx.Param, _in_the_head)
        options["wrt"] = nnx.Any((default_options(model) | options)["wrt"], head)
        super().__init__(model, tx, **options)

    def scores(self, batch: Fields) -> PyTree:
        """Scores each row in eval mode. Changes nothing.

        Args:
          batch: Rows with `tokens`, answers to a `prompt`, or pairs.

        Returns:
          One number for each row or answer. For pairs, a dict of `chosen` and `rejected`.
        """
        return self.predict(_scores, self._with_size(batch, repads=True))

    def _probe(self, model: M, layout: LaidOut) -> Array:
        """A new head gives only zeros, so the model check looks at the hidden states."""
        hidden, _ = layout.paired_with_targets(
            jnp.float32(self.hidden_states(model, layout.inputs))
        )
        return hidden @ jnp.cos(jnp.arange(hidden.shape[-1])) / hidden.shape[-1] ** 0.5

    def _vocabulary(self, model: M, layout: LaidOut) -> int:
        if self._abilities(model).has_halves:
            return super()._vocabulary(model, layout)
        return jnp.iinfo(jnp.int32).max  # With no head for tokens, it is not known.

    @any_width
    def loss(self, model: M, batch: Fields) -> tuple[Mean, dict[str, Mean]]:
        chosen, rejected, real = score_pairs(functools.partial(self._score_rows, model), batch)
        margin = chosen - rejected
        aux = {"accuracy": Mean.of(margin > 0, where=real), "margin": Mean.of(margin, where=real)}
        return Mean.of(jax.nn.softplus(-margin), where=real), aux

    def _score_rows(self, model: M, batch: Fields) -> tuple[Array, Array]:
        """Returns each row's score, and whether it has a token to take that from."""
        layout, batch = self._lay_out(batch, model), self._with_usual_fields(batch)
        mask = get(batch, "loss_mask", get(batch, "segment_ids", 1))
        counts = (jnp.asarray(batch["tokens"]) >= 0) & (mask != 0)
        hidden = self.hidden_states(model, layout.inputs)
        # Each row's last token, as a place in the layout. The other states are never read.
        last = jnp.where(counts, jnp.arange(counts.shape[-1]), 0).max(axis=-1, keepdims=True)
        places = layout.in_batch(jnp.indices(layout.targets.shape)[-1])
        places = jnp.take_along_axis(places, last, axis=-1).reshape(len(hidden), -1)
        if (scores := model.score(take(hidden, places))).shape[-1] != 1:  # type: ignore[attr-defined]
            raise ValueError(
                f"model.score gives {scores.shape[-1]} numbers, as a classifier does, and a reward "
                "is one. Delete it with `del model.score`, and RewardEngine adds its own."
            )
        scores = jnp.float32(scores[..., 0]) + jnp.where(layout.overflows, jnp.nan, 0)[..., None]
        scores, is_real = scores.reshape(counts.shape[:-1]), counts.any(axis=-1)
        return jnp.where(is_real, scores, 0) + nan_if_packed(batch, scores), is_real


def _in_the_head(path: tuple[Any, ...], variable: object) -> bool:
    return path[:1] == ("score",)


def _scores(engine: RewardEngine, batch: Fields) -> PyTree:
    score = functools.partial(engine._score_rows, engine.model)
    if "tokens" in batch:
        return score(batch)[0]
    chosen, rejected, _ = score_pairs(score, batch)
    return {"chosen": chosen, "rejected": rejected}
