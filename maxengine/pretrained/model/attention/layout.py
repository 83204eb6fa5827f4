"""Says which tokens attend to which, with a few numbers for each token in place of a mask."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from maxengine._forest import Forest
from maxengine.pretrained.model.tiles import padded


class Layout(NamedTuple):
    """Query `q` sees key `k` if `k <= q < ends[k]`, and `k` is in its window.

    Attributes:
      places: Each token's index in its row. Every attribute is [rows, length].
      ends: As `Forest.ends`.
      positions: Those of the rotary embedding, in which windows are measured.
      padding: As `Forest.padding`.
      reach: If given, `k <= reach[q]` replaces `k <= q`, so that an image's tokens see each other.
    """

    places: Array
    ends: Array
    positions: Array
    padding: Array
    reach: Array | None = None

    @classmethod
    def of(cls, forest: Forest) -> Self:
        places, reach = jnp.indices(forest.tokens.shape)[1], None
        if (images := forest.images) is not None:
            is_inside = images.are_here & ~images.end_here
            reach = jax.lax.cummin(jnp.where(is_inside, places[:, -1:], places), 1, reverse=True)
        return cls(places, forest.ends, forest.positions, forest.padding, reach)

    def filled_to(self, size: int) -> Self:
        """Returns it padded to a multiple of `size`, with tokens that see only themselves."""
        longer = padded(self, size)
        places = jnp.indices(longer.places.shape)[1]
        ends, is_added = jnp.maximum(longer.ends, places + 1), places >= self.places.shape[1]
        reach = None if longer.reach is None else jnp.maximum(longer.reach, places)
        return type(self)(places, ends, longer.positions, longer.padding | is_added, reach)

    def is_causal(self, window: Array) -> Array:
        """Returns whether every real token sees all that come before it in its row."""
        is_one_text = self.padding | (self.ends >= (~self.padding).sum(axis=1, keepdims=True))
        return is_one_text.all() & (jnp.ptp(self.positions) < window)


def visible(queries: Layout, keys: Layout, window: Array) -> Array:
    """Returns whether each query sees each key, as [rows, queries, keys]."""
    query = jax.tree.map(lambda x: x[:, :, None], queries)
    key = jax.tree.map(lambda x: x[:, None, :], keys)
    last = query.places if query.reach is None else query.reach
    is_in_its_text = (key.places <= last) & (query.places < key.ends)
    return is_in_its_text & (query.positions - key.positions < window)


def needed_by_row(layout: Layout, window: Array, size: int) -> Array:
    """Returns, as [rows, query tiles, key tiles], whether a query may see a key there.

    It compares only each tile's least and greatest numbers, so a window may keep a tile in vain.
    """
    places, ends, positions, _, reach = jax.tree.map(lambda x: x.reshape(len(x), -1, size), layout)
    reaches = places[:, :, None, 0] < ends.max(axis=-1)[:, None]
    is_near = positions.min(axis=-1)[:, :, None] - positions.max(axis=-1)[:, None] < window
    if reach is None:
        return jnp.tril(reaches & is_near)
    return reaches & is_near & (places[:, None, :, 0] <= reach.max(axis=-1)[:, :, None])


def needed_tiles(layout: Layout, window: Array, size: int) -> Array:
    """As `needed_by_row`, for a loop that takes all rows together."""
    return needed_by_row(layout, window, size).any(axis=0)
