"""Says which tokens attend to which, with a few numbers for each token in place of a mask."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from maxengine.pretrained.model.tiles import padded, split


class Layout(NamedTuple):
    """A token sees those up to itself that are in its segment or its parent, and in its window.

    Attributes:
      places: Each token's index in its row. Every attribute is [rows, length].
      segments: The number of its document, prompt or answer. Those need not be contiguous.
      parents: For an answer's token the segment of its prompt, and otherwise its own.
      positions: Those of the rotary embedding, in which windows are measured.
    """

    places: Array
    segments: Array
    parents: Array
    positions: Array

    @classmethod
    def of(cls, is_padding: Array, segments: Array, parents: Array, positions: Array) -> Self:
        """Gives each token of padding a segment of its own, so that it costs no attention."""
        places = jnp.broadcast_to(jnp.arange(is_padding.shape[1]), is_padding.shape)
        segments, parents = (jnp.where(is_padding, -1 - places, x) for x in (segments, parents))
        return cls(places, segments, parents, jnp.broadcast_to(positions, places.shape))

    def filled_to(self, size: int) -> Self:
        """Returns it padded to a multiple of `size`, with later tokens that no real one sees."""
        longer = padded(self, size)
        return longer._replace(places=jnp.indices(longer.places.shape)[1])


def visible(queries: Layout, keys: Layout, window: Array) -> Array:
    """Returns whether each query sees each key, as [rows, queries, keys]."""
    query = Layout(*(x[:, :, None] for x in queries))
    key = Layout(*(x[:, None, :] for x in keys))
    is_related = (key.segments == query.segments) | (key.segments == query.parents)
    return is_related & (key.places <= query.places) & (query.positions - key.positions < window)


def needed_tiles(layout: Layout, window: Array, size: int) -> Array:
    """Returns, as [query tiles, key tiles], whether a query of any row may see a key there.

    It compares only each tile's least and greatest numbers, so it may keep a tile in vain.
    """
    tiles = split(layout, size)
    low, high = (jax.tree.map(lambda x, f=f: f(x, axis=-1), tiles) for f in (jnp.min, jnp.max))

    def overlaps(least: Array, greatest: Array) -> Array:
        return (least[:, None] <= high.segments[None]) & (low.segments[None] <= greatest[:, None])

    is_related = overlaps(low.segments, high.segments) | overlaps(low.parents, high.parents)
    is_near = low.positions[:, None] - high.positions[None] < window
    return jnp.tril((is_related & is_near).any(axis=-1))
