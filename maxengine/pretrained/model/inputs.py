"""Turns the arguments of a direct call of the decoder into a forest, and checks forests."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from maxengine._forest import USUAL_LEVELS, Forest, Images, previous_in_document, take
from maxengine.pretrained.model.recurrence import Order


def forest_of(
    tokens: ArrayLike,
    segment_ids: ArrayLike | None = None,
    positions: ArrayLike | None = None,
    is_padding: ArrayLike | None = None,
    parents: ArrayLike | None = None,
    images: Images | None = None,
) -> tuple[Forest, Array, Array]:
    """Takes the arguments of `Decoder.hidden_states`.

    Returns:
      The forest, each token's place in it, and which places count towards the load of experts.
    """
    ids = jnp.asarray(tokens)
    if ids.ndim != 2:
        raise ValueError(f"tokens has shape {ids.shape}. Pass ids as [rows, length].")

    def per_token(x: ArrayLike | None, default: ArrayLike) -> Array:
        return jnp.broadcast_to(default if x is None else jnp.asarray(x), ids.shape)

    padding, segments = (ids < 0) | (per_token(is_padding, False) != 0), per_token(segment_ids, 0)
    order = moved = per_token(None, jnp.arange(ids.shape[1]))
    places = per_token(positions, order)
    # `pack` and `pad` number documents from 1, and end a row with segment 0. But if a row starts
    # with a text in segment 0, or no row has another, documents are numbered from 0.
    opens_with_0 = (segments[:, 0] == 0) & segments.any(axis=1) & places[:, :2].any(axis=1)
    counts = (segments != 0) | ~segments.any() | opens_with_0.any()

    if parents is None and segment_ids is not None:  # Joins the pieces of each segment.
        order = jnp.argsort(segments, axis=1, stable=True)
        moved = jnp.argsort(order, axis=1)
        ids, padding, segments, places = (take(x, order) for x in (ids, padding, segments, places))
    links = per_token(parents, previous_in_document(padding, segments))
    given, levels = None if positions is None else places, 1 if parents is None else USUAL_LEVELS
    forest, at, sources = Forest.of(ids, padding, links, given, levels)
    forest = forest.with_images(images, take(order, sources), ids.shape[1])
    return forest, take(at, moved), take(take(counts, order), sources) & ~forest.padding


def is_malformed(forest: Forest, order: Order | None) -> Array:
    """Returns whether each row is out of depth-first order, or nested deeper than it says."""
    places, parents, ends = jnp.arange(forest.tokens.shape[1]), forest.parents, forest.ends
    is_inside = (parents < places) & (ends <= take(ends, parents))
    is_right = forest.depths == jnp.where(parents < 0, 0, take(forest.depths, parents) + 1)
    is_right &= (parents < 0) | is_inside
    if order is not None:
        is_right &= order.slots < order.levels
    return ~is_right.all(axis=1)
