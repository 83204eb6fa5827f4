"""Which tokens of a batch count, and what a vector of logits says of one."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from maxengine._forest import Images

PyTree: TypeAlias = Any  # Any tree of containers, with arrays as leaves.
Fields: TypeAlias = Mapping[str, PyTree]  # The user's own fields, whatever they are.


class TokenScores(NamedTuple):
    """What a model makes of each token. All have the shape of `tokens`, and are 0 outside `mask`.

    Attributes:
      logprobs: The log-probability of the token given those before it, in at least float32.
      mask: `loss_mask`, less padding and the first token of each document.
      correct: Whether it was the model's first choice.
      entropy: Of the distribution that it was drawn from.
    """

    logprobs: Array
    mask: Array
    correct: Array
    entropy: Array


def score_logits(logits: Array, targets: Array) -> tuple[Array, Array, Array]:
    """Returns each target's log-probability, the entropy, and whether the target is the first."""
    logits = logits.astype(jnp.promote_types(logits.dtype, jnp.float32))
    # Only sums and maxima over the vocabulary: they work in place on a head that is sharded there.
    ids, size = jax.lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1), logits.shape[-1]
    shifted = logits - jax.lax.stop_gradient(logits.max(axis=-1, keepdims=True))
    weights = jnp.exp(shifted)
    total = weights.sum(axis=-1)
    picked = jnp.where(ids == targets[..., None], shifted, 0).sum(axis=-1)
    # A forbidden token has a logit of -inf, and 0 * -inf would be NaN.
    expected = (weights * jnp.where(weights > 0, shifted, 0)).sum(axis=-1) / total
    first = jnp.where(shifted == 0, ids, size).min(axis=-1)
    logprobs = picked - jnp.log(total) + jnp.where(targets < size, 0, jnp.nan)
    return logprobs, jnp.log(total) - expected, first == targets


def score_all(logits: Array, targets: Array) -> tuple[Array, Array, Array]:
    """As `score_logits`, with zeros where a target is negative."""
    scored = targets >= 0
    logits = jnp.where(scored[..., None], logits, 0)  # Padding may have any logits, even -inf.
    logprobs, entropy, correct = score_logits(logits, targets)
    return jnp.where(scored, logprobs, 0), jnp.where(scored, entropy, 0), correct & scored


def next_tokens(tokens: Array) -> Array:
    """Moves the ids to the logits that predict them, which saves a copy of the logits."""
    return jnp.roll(tokens, -1, axis=-1).astype(jnp.int32).at[..., -1].set(-1)


def check_logits(logits: Array, tokens: Array) -> None:
    if logits.shape[:-1] != tokens.shape or not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise ValueError(
            f"The logits have shape {logits.shape}, and the tokens {tokens.dtype}{tokens.shape}. "
            "Pass integer tokens, and one vector of logits per token, unshifted."
        )


def token_logprobs(logits: ArrayLike, tokens: ArrayLike) -> Array:
    """Returns the log-probability of each token given those before it, in at least float32.

    `logits[..., t, :]` predicts `tokens[..., t + 1]`, as a causal model returns them. Entry 0 of
    the result is 0, and so is that of a negative id, such as -100 for padding. An id beyond the
    vocabulary gives NaN.

    >>> jnp.exp(token_logprobs(jnp.zeros((1, 3, 4)), jnp.array([[2, 1, -100]]))).tolist()
    [[1.0, 0.25, 1.0]]
    """
    logits, tokens = jnp.asarray(logits), jnp.asarray(tokens)
    check_logits(logits, tokens)
    return jnp.roll(score_all(logits, next_tokens(tokens))[0], 1, axis=-1)


def field(batch: Fields, name: str, *shapes: tuple[int, ...]) -> Array:
    """Returns `batch[name]`, or raises if it is missing or has none of the given shapes."""
    if not isinstance(batch, Mapping) or name not in batch:
        found = list(batch) if isinstance(batch, Mapping) else type(batch).__name__
        raise ValueError(f'The batch has no "{name}" (it is {found}). Pass a dict that has one.')
    if shapes and jnp.shape(batch[name]) not in shapes:
        raise ValueError(
            f'batch["{name}"] has shape {jnp.shape(batch[name])}. '
            f"Give it the shape {' or '.join(map(str, shapes))}."
        )
    return batch[name]


def get(batch: Fields, name: str, default: PyTree) -> PyTree:
    """Returns a field. One that is None counts as absent."""
    return default if batch.get(name) is None else batch[name]


def images_in(batch: Fields) -> Images | None:
    """A field of this name may also be a user's own, for an override of `logits`."""
    return batch["images"] if isinstance(batch.get("images"), Images) else None


def is_grouped(batch: Fields) -> bool:
    """A grouped batch holds each prompt once: `prompt` is [G, P], and `tokens` is [G, n, A]."""
    return batch.get("prompt") is not None


def with_usual_fields(batch: Fields) -> Fields:
    """Marks padding and documents by negative ids and `segment_ids`, however they were given.

    It computes with NumPy on NumPy's arrays, so that on the host it compiles nothing.
    """
    tokens, mask, added = field(batch, "tokens"), batch.get("attention_mask"), {}
    xp: PyTree = np if all(isinstance(x, np.ndarray | Images) for x in batch.values()) else jnp
    if batch.get("position_ids") is not None:
        raise ValueError(
            'The batch has "position_ids", which would be ignored. Name it "positions".'
        )
    if mask is not None and jnp.shape(mask) != tokens.shape:
        raise ValueError(
            f'batch["attention_mask"] has shape {jnp.shape(mask)}, and would be ignored. Mark '
            'documents with "segment_ids" and padding with -100, or override logits to use it.'
        )
    if mask is not None:
        added["tokens"] = xp.where(mask != 0, tokens.astype("i4"), -100)
    if batch.get("segment_ids") is None and batch.get("parents") is not None:
        added["segment_ids"] = xp.cumsum(field(batch, "parents", tokens.shape) < 0, axis=-1)
    elif batch.get("segment_ids") is None and jnp.shape(batch.get("positions", 0)) == tokens.shape:
        starts = batch["positions"] == 0
        # A start with no second token has nothing to score, and is most likely padding.
        is_alone = starts & (xp.roll(batch["positions"], -1, axis=-1) != 1)
        added["segment_ids"] = xp.where(is_alone, 0, xp.cumsum(starts, axis=-1) + 1)
        given = get(batch, "loss_mask", tokens >= 0)
        added["loss_mask"] = xp.where(is_alone, xp.zeros_like(given), given)
    batch = copy.copy(batch) if isinstance(batch, dict) else dict(batch)  # It may have a size.
    batch.update(added)
    return batch


def document_starts(batch: Fields) -> Array:
    """Returns where each document has its first token, which nothing comes before."""
    shape = field(batch, "tokens").shape
    if batch.get("segment_ids") is None:
        return jnp.zeros(shape, bool).at[..., 0].set(True)
    segments = field(batch, "segment_ids", shape)
    return (jnp.roll(segments, 1, axis=-1) != segments).at[..., 0].set(True)


def is_packed(batch: Fields) -> Array | bool:
    """Returns whether any row has several documents. Segment 0 is padding unless it is scored."""
    if batch.get("segment_ids") is None:
        return False
    segments = field(batch, "segment_ids", batch["tokens"].shape)
    real = (batch["tokens"] >= 0) & ((segments != 0) | (get(batch, "loss_mask", 0) != 0))
    # Array methods alone, so that on NumPy's arrays this compiles nothing.
    largest = (segments * real).max(axis=-1, keepdims=True)
    return (real & (segments != largest)).any()


def nan_if_packed(batch: Fields, like: Array) -> Array:
    """On the device nothing can be refused, so the step is skipped instead."""
    return jnp.where(is_packed(batch), jnp.nan, 0).astype(like.dtype)


def is_on_host(batch: Fields) -> bool:
    """Returns whether a batch's ids and masks can be read without waiting for a device."""
    names = "tokens", "loss_mask", "segment_ids", "positions", "parents", "attention_mask", "prompt"
    return not any(isinstance(batch.get(name), jax.Array) for name in names)


def token_batches(batch: Fields) -> Iterator[Fields]:
    """Yields the batch if it has tokens, and otherwise its parts that do, as DPO's answers."""
    if not isinstance(batch, Mapping):
        return
    if "tokens" in batch:
        yield batch
        return
    shared = {"prompt": batch["prompt"]} if hasattr(batch.get("prompt"), "shape") else {}
    for part in batch.values():
        if isinstance(part, Mapping) and "tokens" in part:
            yield {**shared, **part}


def given_mask(batch: Fields) -> Array:
    tokens, is_given = field(batch, "tokens"), batch.get("loss_mask") is not None
    return jnp.asarray(field(batch, "loss_mask", tokens.shape) if is_given else tokens >= 0)


def loss_mask(batch: Fields, leading_ids_are_padding: bool) -> Array:
    """Returns which tokens count: those with a true mask and a real id that start no document."""
    tokens = field(batch, "tokens")
    mask, counts = given_mask(batch), (tokens >= 0) & ~document_starts(batch)
    if leading_ids_are_padding:  # Then nothing comes before the first real token either.
        counts &= jnp.cumsum(tokens >= 0, axis=-1) > 1
    return jnp.where(counts, mask, jnp.zeros_like(mask))


def document_sums(values: Array, batch: Fields) -> Array:
    """Returns, at each token, the sum of `values` over that token's document."""
    if batch.get("segment_ids") is None:
        return jnp.broadcast_to(values.sum(axis=-1, keepdims=True), values.shape)
    along_rows = jax.vmap(
        lambda x, document: jax.ops.segment_sum(x, document, len(x) + 1)[document]
    )
    return along_rows(values, jnp.cumsum(document_starts(batch), axis=-1))
