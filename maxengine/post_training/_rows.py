"""Turns a batch into what a model is given, and puts the model's results back in place."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxengine.post_training._tokens import Batch, PyTree, field, loss_mask, next_tokens


def with_usual_fields(batch: Batch) -> Batch:
    """Marks padding and documents by negative ids and `segment_ids`, however they were given.

    It computes with NumPy on NumPy's arrays, so that on the host it compiles nothing.
    """
    batch, tokens = dict(batch), field(batch, "tokens")
    xp: PyTree = np if all(isinstance(x, np.ndarray) for x in batch.values()) else jnp
    if jnp.shape(batch.get("attention_mask", 0)) == tokens.shape:
        batch["tokens"] = xp.where(batch["attention_mask"] != 0, tokens.astype("i4"), -100)
    if batch.get("segment_ids") is None and jnp.shape(batch.get("positions", 0)) == tokens.shape:
        starts = batch["positions"] == 0
        # A start with no second token has nothing to score, and is most likely padding.
        is_alone = starts & (xp.roll(batch["positions"], -1, axis=-1) != 1)
        batch["segment_ids"] = xp.where(is_alone, 0, xp.cumsum(starts, axis=-1) + 1)
        given = batch.get("loss_mask", tokens >= 0)
        batch["loss_mask"] = xp.where(is_alone, xp.zeros_like(given), given)
    return batch


def refuse_ignored_fields(batch: Batch) -> None:
    """Raises on a field that changes a batch's meaning, and that the model would not be given."""
    if batch.get("position_ids") is not None:
        raise ValueError(
            'The batch has "position_ids", which would be ignored. Name it "positions".'
        )
    mask = batch.get("attention_mask")
    if mask is not None and jnp.shape(mask) != jnp.shape(batch["tokens"]):
        raise ValueError(
            f'batch["attention_mask"] has shape {jnp.shape(mask)}, and would be ignored. Mark '
            'documents with "segment_ids" and padding with -100, or override logits to use it.'
        )


class Rows(NamedTuple):
    """A batch as a model sees it.

    Attributes:
      inputs: Its fields, with 0 for each negative id and `padding` true there.
      targets: The id that each position's logits predict, or -1 where that does not count.
      mask: Which of the batch's own tokens count.
      shift: How far each row was moved towards its start, or None if none was.
    """

    inputs: Batch
    targets: Array
    mask: Array
    shift: Array | None

    @classmethod
    def of(cls, batch: Batch, *, is_padding: bool) -> "Rows":
        """`is_padding` says that leading negative ids are, and are not the place of a prefix."""
        tokens = jnp.asarray(field(batch, "tokens"))
        mask = loss_mask(batch, leading_ids_are_padding=is_padding)
        targets = jnp.where(mask, tokens.astype(jnp.int32), -1)
        # As an index, an id of -100 would wrap around or give NaN.
        inputs = {"padding": tokens < 0, **batch, "tokens": jnp.maximum(tokens, 0)}
        # A causal model would attend to padding on the left. A batch with larger arrays, such as
        # attention masks of its own, cannot be moved with certainty, and its owner has `padding`.
        is_flat = tokens.ndim == 2 and all(jnp.ndim(x) <= 2 for x in jax.tree.leaves(inputs))
        if not (is_padding and is_flat):
            return cls(inputs, next_tokens(targets), mask, None)
        shift = (tokens >= 0).argmax(axis=-1)
        inputs, targets = roll_rows((inputs, targets), -shift, tokens.shape)
        return cls(inputs, next_tokens(targets), mask, shift)

    def in_place(self, x: Array) -> Array:
        """Moves what the model made of each position back to where the batch has that."""
        if self.shift is None:
            return x
        return jax.vmap(lambda row, by: jnp.roll(row, by, axis=0))(x, self.shift)

    def by_token(self, scores: Array) -> Array:
        """Moves each score from the position that predicts a token to that token."""
        return self.in_place(jnp.roll(scores, 1, axis=-1))

    def by_predictor(self, x: Array) -> Array:
        """Undoes `by_token`."""
        moved = x if self.shift is None else jax.vmap(jnp.roll)(x, -self.shift)
        return jnp.roll(moved, -1, axis=-1)


def roll_rows(tree: PyTree, by: Array, shape: tuple[int, ...]) -> PyTree:
    """Rolls each row of those arrays that have this shape."""
    return jax.tree.map(lambda x: jax.vmap(jnp.roll)(x, by) if jnp.shape(x) == shape else x, tree)
