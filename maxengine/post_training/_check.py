"""Finds out whether a model sees what it must not: later tokens, other documents or padding.

Such a model trains to a low loss and is useless, and nothing else shows it. So some tokens are
changed, and the scores that cannot depend on them must stay as they were.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxengine.post_training._rows import roll_rows
from maxengine.post_training._tokens import Batch, document_starts

_IF_MEANT = "If it does so on purpose, pass check_model=False."
_LEAKS = [
    "A scored token depends on later tokens, so the model would learn to copy its answer. Make "
    "its attention and its convolutions causal, and return its logits unshifted.",
    "A scored token depends on another document in its row. Have the model, or your override of "
    "logits or hidden_states, use batch['segment_ids'], or pad and do not pack.",
    "A scored token depends on padding. Have your override of logits or hidden_states mask "
    "batch['padding'], or pad on the right alone.",
]
# In log-probability. A right model's scores are mostly equal to the bit, but not if it sorts its
# tokens among experts, or convolves by FFT.
_ROUNDING, _HALF_PRECISION_ROUNDING = 1e-4, 2e-2


def measure_leaks(score: Callable[[Batch, Array], Array], inputs: Batch, targets: Array) -> Array:
    """Returns, for each row and each kind of leak, how far the scores moved.

    Args:
      score: Returns the log-probability of each target, given a model's inputs.
      targets: The id that each position predicts, or -1.
    """
    tokens, padding = inputs["tokens"], inputs["padding"] != 0
    scored = (targets >= 0) & ~padding  # With nothing to attend to, padding may see anything.
    place = jnp.arange(tokens.shape[1])
    rank = jnp.cumsum(scored, axis=1)
    middle = (rank >= (rank[:, -1:] + 1) // 2).argmax(axis=1, keepdims=True)
    starts = document_starts(inputs)
    document = jnp.cumsum(starts, axis=1)
    last = jnp.where(scored, document, 0).max(axis=1, keepdims=True)
    # A document's last token stays, since a model may find the boundaries by that.
    is_earlier = (document < last) & ~jnp.roll(starts, -1, axis=1) & ~padding
    changed = [place > middle, is_earlier, padding]
    compared = [place <= middle, document == last, scored]

    other_ids = jnp.where(tokens > 0, tokens - 1, 1).astype(tokens.dtype)
    variants = [tokens, *(jnp.where(where, other_ids, tokens) for where in changed), tokens]
    shift = (~padding).argmax(axis=1)
    shifts = [0 * shift] * 4 + [shift]

    def run(variant: tuple[Array, Array]) -> Array:
        ids, by = variant
        moved = roll_rows(({**inputs, "tokens": ids}, targets), -by, tokens.shape)
        return roll_rows(score(*moved), by, tokens.shape)

    base, *others, unpadded = jax.lax.map(run, (jnp.stack(variants), jnp.stack(shifts)))

    def distance(scores: Array, where: Array) -> Array:
        gaps = jnp.abs(scores - base) / jnp.maximum(jnp.abs(base) / 10, 1)
        return jnp.where(where & scored & jnp.isfinite(gaps), gaps, 0).max(axis=1)

    later, documents, pads = map(distance, others, compared)
    # A model may know padding by its id. Then it does as well on the row without any.
    has_more = (padding & (place > shift[:, None]) & (rank < rank[:, -1:])).any(axis=1)
    by_position = distance(unpadded, place >= shift[:, None])
    pads = jnp.where(has_more, pads, jnp.minimum(pads, by_position))
    return jnp.stack([later, documents, pads], axis=1)


def refuse_leaks(distances: np.ndarray, model: str, is_half_precision: bool) -> None:
    limit = _HALF_PRECISION_ROUNDING if is_half_precision else _ROUNDING
    for distance, leak in zip(distances, _LEAKS, strict=True):
        if distance > limit:
            raise ValueError(
                f"{model} failed the model check, by {distance:.2g} in log-probability. "
                f"{leak} {_IF_MEANT}"
            )


def refuse_noise(distance: float, model: str, is_half_precision: bool) -> None:
    if distance > (_HALF_PRECISION_ROUNDING if is_half_precision else _ROUNDING):
        raise ValueError(
            f"{model} is random in eval mode: two passes differ by {distance:.2g} in "
            "log-probability, which would count as a change of policy. Turn its dropout off, as "
            "with qwix's dropout=0, or pass dropout=True to train with the noise."
        )


def id_beyond_the_vocabulary(batch: Batch, size: int | None, *, scored_too: bool) -> str | None:
    """A scored id gives NaN, and its step is skipped. Another would be silently clamped."""
    for name in "prompt", "tokens":
        if size is None or batch.get(name) is None:
            continue
        is_beyond = np.asarray(batch[name]) >= size
        if name == "tokens" and not scored_too:
            is_beyond &= np.asarray(batch.get("loss_mask", 1)) == 0
        if is_beyond.any():
            place = np.argwhere(is_beyond)[0]
            return (
                f"Row {place[0]} has the token id {batch[name][tuple(place)]}, which is "
                f"beyond the model's vocabulary of {size}. Check the tokenizer."
            )
    return None
