"""Says which tokens attend to which, with a few numbers for each token in place of a mask."""

from typing import NamedTuple, Self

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
    """

    places: Array
    ends: Array
    positions: Array
    padding: Array

    @classmethod
    def of(cls, forest: Forest) -> Self:
        return cls(
            jnp.indices(forest.tokens.shape)[1], forest.ends, forest.positions, forest.padding
        )

    def filled_to(self, size: int) -> Self:
        """Returns it padded to a multiple of `size`, with tokens that see only themselves."""
        longer = padded(self, size)
        places = jnp.indices(longer.places.shape)[1]
        ends, is_added = jnp.maximum(longer.ends, places + 1), places >= self.places.shape[1]
        return longer._replace(places=places, ends=ends, padding=longer.padding | is_added)

    def is_causal(self, window: Array) -> Array:
        """Returns whether every real token sees all that come before it in its row."""
        is_one_text = self.padding | (self.ends >= (~self.padding).sum(axis=1, keepdims=True))
        return is_one_text.all() & (jnp.ptp(self.positions) < window)


def visible(queries: Layout, keys: Layout, window: Array) -> Array:
    """Returns whether each query sees each key, as [rows, queries, keys]."""
    query = Layout(*(x[:, :, None] for x in queries))
    key = Layout(*(x[:, None, :] for x in keys))
    is_in_its_text = (key.places <= query.places) & (query.places < key.ends)
    return is_in_its_text & (query.positions - key.positions < window)


def needed_by_row(layout: Layout, window: Array, size: int) -> Array:
    """Returns, as [rows, query tiles, key tiles], whether a query may see a key there.

    It compares only each tile's least and greatest numbers, so a window may keep a tile in vain.
    """
    places, ends, positions, _ = (x.reshape(len(x), -1, size) for x in layout)
    reaches = places[:, :, None, 0] < ends.max(axis=-1)[:, None]
    is_near = positions.min(axis=-1)[:, :, None] - positions.max(axis=-1)[:, None] < window
    return jnp.tril(reaches & is_near)


def needed_tiles(layout: Layout, window: Array, size: int) -> Array:
    """As `needed_by_row`, for a loop that takes all rows together."""
    return needed_by_row(layout, window, size).any(axis=0)
