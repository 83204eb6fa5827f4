"""The boundary between `post_training` and a model: rows of trees, in depth-first order.

A document is a tree with no branch. A group is a prompt with a branch for each answer.
"""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

PADDING = -100
USUAL_LEVELS = 3  # Assumed of `parents` that the host cannot read: a branch of a branch.


def take(rows: Array, indices: Array) -> Array:
    """Indexes each row with its own indices. On a mesh, the rows stay on their devices."""
    return jax.vmap(lambda row, own: row[own])(rows, indices)


def previous_in_document(padding: Array, segment_ids: Array | None = None) -> Array:
    """Returns the place of the real token before each along the last axis, or -1."""
    latest = jax.lax.cummax(jnp.where(padding, -1, jnp.arange(padding.shape[-1])), padding.ndim - 1)
    previous = jnp.roll(latest, 1, axis=-1).at[..., 0].set(-1)
    if segment_ids is None:
        return previous
    return jnp.where(take(segment_ids, previous) == segment_ids, previous, -1)


class Images(NamedTuple):
    """A batch's "images": the vectors that replace some tokens' embeddings.

    Column `c` is about column `c` of the batch's `prompt`, or of its `tokens` if it has none.

    Attributes:
      embeddings: [rows, columns, width].
      cells: [rows, columns, 2]. Each token's row and column in its image, or -1 if it is text.
    """

    embeddings: Any
    cells: Any

    @property
    def are_here(self) -> Array:
        return self.cells[..., 0] >= 0

    @property
    def end_here(self) -> Array:
        """Whether each token is the last of a run of one image's tokens."""
        return self.are_here & (jnp.roll(self.cells, -1, axis=1).max(axis=-1) <= 0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Forest:
    """A model's inputs, each as [rows, length]. A token comes right before all that follow from it.

    Attributes:
      tokens: The ids, with 0 for padding.
      padding: True for the spare places, which come last in their rows.
      positions: Each token's position in its own text.
      parents: The place of the token before each in its own text, or -1.
      levels: 1 if no tree has a branch, 2 for trunks with branches, and so on.
      images: With a column for each place, if there are any.
    """

    tokens: Array
    padding: Array
    positions: Array
    parents: Array
    levels: int = dataclasses.field(metadata={"static": True})
    images: Images | None = None

    @classmethod
    def of(
        cls,
        tokens: Array,
        padding: Array,
        parents: Array,
        positions: Array | None,
        levels: int,
        shape: tuple[int, int] | None = None,
    ) -> tuple[Self, Array, Array]:
        """Lays consecutive rows end to end without their padding, in rows of the given `shape`.

        Returns:
          The forest. Then, for each of its rows, the place of each given token, and the index among
          the given tokens of what is at each place.
        """
        rows, length = shape or tokens.shape
        offsets = tokens.shape[1] * (jnp.arange(len(tokens))[:, None] % (len(tokens) // rows))
        counts = jnp.cumsum(~padding.reshape(rows, -1), axis=1)
        sources = jax.vmap(lambda x: jnp.searchsorted(x, jnp.arange(length), side="right"))(counts)
        is_spare, places = jnp.arange(length) >= counts[:, -1:], jnp.maximum(counts - 1, 0)

        def moved(x: Array, filler: int) -> Array:
            return jnp.where(is_spare, filler, take(jnp.int32(x).reshape(rows, -1), sources))

        parents = moved(jnp.where(parents < 0, -1, parents + offsets), -1)
        parents = jnp.where(parents < 0, -1, take(counts, parents) - 1)
        forest = cls(moved(tokens, 0), is_spare, jnp.zeros_like(parents), parents, levels)
        positions = forest.depths if positions is None else moved(positions, 0)
        return dataclasses.replace(forest, positions=positions), places, sources

    def with_images(self, images: Images | None, sources: Array, width: int) -> Self:
        """Moves images as `of` has moved their tokens, from rows of this `width` by `sources`."""
        if images is None:
            return self
        columns, (rows, own) = images.cells.shape[1], jnp.divmod(sources, width)
        at = rows * columns + jnp.minimum(own, columns - 1)
        embeddings, cells = (take(jnp.reshape(x, (len(at), -1, x.shape[2])), at) for x in images)
        cells = jnp.where((self.padding | (own >= columns))[..., None], -1, cells)
        return dataclasses.replace(self, images=Images(embeddings, cells))

    def sums_before(self, x: Array) -> Array:
        """Returns, for each token, the sum of `x` over those before it in its own text."""
        closed = jax.vmap(lambda ends, y: jnp.bincount(ends, y, length=len(y)))(self.ends, x)
        return jnp.cumsum(x - closed, axis=1) - x

    @property
    def segment_ids(self) -> Array:
        """The number of each token's tree, from 1. Padding has 0."""
        return jnp.where(self.padding, 0, jnp.cumsum(self.parents < 0, axis=1))

    @property
    def ends(self) -> Array:
        """Where each token's descendants end. Query `q` sees key `k` if `k <= q < ends[k]`."""
        # Each round doubles the number of last children that have been followed.
        rounds = self.tokens.shape[1].bit_length()
        return 1 + jax.lax.fori_loop(0, rounds, lambda _, x: take(x, x), self._last_children())

    @property
    def depths(self) -> Array:
        """How many tokens come before each in its own text."""
        return _spans_around(self.ends)

    @property
    def open_forks(self) -> Array:
        """How many side branches each token is inside. A fork's last branch is its trunk."""
        return _spans_around(self._last_children())

    def _last_children(self) -> Array:
        """Returns the place of each token's last child, or its own if it has none."""
        places = jnp.arange(self.tokens.shape[1])
        owners = jnp.where(self.parents < 0, places, self.parents)
        return jax.vmap(lambda own: places.at[own].max(places))(owners)


def _spans_around(ends: Array) -> Array:
    """Counts, for each place `q`, the places `k` with `k < q < ends[k]`."""
    places = jnp.arange(ends.shape[1])
    closed = jax.vmap(lambda x: jnp.bincount(x, length=len(x)))(jnp.maximum(ends, places + 1))
    return places - jnp.cumsum(closed, axis=1)
