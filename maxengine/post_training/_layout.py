"""Lays a batch out for a model, and puts the model's results back in the batch's shape.

A model that takes forests gets one, whatever the batch holds. Any other gets flat rows.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from maxengine._forest import USUAL_LEVELS, Forest, previous_in_document, take
from maxengine._sharding.axes import Axes, shards_along
from maxengine.post_training import _tokens
from maxengine.post_training._sizing import size_of
from maxengine.post_training._tokens import Fields, PyTree, field, get, is_grouped


class LaidOut(NamedTuple):
    """A batch as a model sees it.

    Attributes:
      inputs: A forest, or the batch's fields with 0 for each negative id and `padding` true there.
      targets: The id of each token of `inputs` that counts, and -1 for the others.
      mask: Which of the batch's own tokens count.
      places: Where in `inputs` each of the batch's tokens is, or None if none has moved.
      overflows: Whether each row of a forest had more tokens than places.
    """

    inputs: PyTree
    targets: Array
    mask: Array
    places: Array | None
    overflows: Array | bool = False

    @classmethod
    def as_forest(cls, batch: Fields) -> Self:
        """Gives each device one row, if the host has counted the tokens. Else rows stay apart."""
        spread = _spread_groups if is_grouped(batch) else _spread_rows
        tokens, padding, parents, counts, levels = spread(batch)
        shape, shards = None, shards_along(Axes.current().rows)
        if size := size_of(batch):
            shape, levels = (shards, size.tokens), size.levels
            if len(tokens) != shards * size.rows:  # These are only some rows, as in `diagnose`.
                shape = len(tokens), min(size.tokens, tokens.shape[1])
        given = batch.get("positions")
        positions = None if given is None else jnp.broadcast_to(given, tokens.shape)
        forest, places, sources = Forest.of(tokens, padding, parents, positions, levels, shape)
        forest = forest.with_images(_tokens.images_in(batch), sources, tokens.shape[1])

        is_first = take(forest.parents, places).reshape(tokens.shape) < 0
        mask = jnp.where(padding | is_first, jnp.zeros_like(counts), counts)
        targets = jnp.where(mask, jnp.int32(tokens), -1).reshape(places.shape)
        own = slice(batch["prompt"].shape[1] if is_grouped(batch) else 0, None)
        return cls(
            forest,
            jnp.where(forest.padding, -1, take(targets, sources)),
            mask[:, own].reshape(batch["tokens"].shape),
            places.reshape(tokens.shape)[:, own].reshape(len(places), -1),
            overflows=places[:, -1] >= forest.tokens.shape[1],
        )

    @classmethod
    def as_rows(cls, batch: Fields, *, moves_padding: bool) -> Self:
        """If `moves_padding`, leading negative ids are padding, not placeholders for an image."""
        if is_grouped(batch):
            return cls._groups_as_rows(batch)
        tokens = jnp.asarray(field(batch, "tokens"))
        mask = _tokens.loss_mask(batch, leading_ids_are_padding=moves_padding)
        targets = jnp.where(mask, tokens.astype(jnp.int32), -1)
        # As an index, an id of -100 would wrap around or give NaN.
        inputs = {"padding": tokens < 0, **batch, "tokens": jnp.maximum(tokens, 0)}
        # A causal model would attend to padding on the left. A batch with larger arrays, such as
        # attention masks of its own, cannot be moved with certainty, and its owner has `padding`.
        is_flat = tokens.ndim == 2 and all(jnp.ndim(x) <= 2 for x in jax.tree.leaves(inputs))
        if not (moves_padding and is_flat) or batch.get("parents") is not None:
            return cls(inputs, targets, mask, None)
        shift, length = (tokens >= 0).argmax(axis=-1), tokens.shape[1]
        inputs, targets = roll_rows((inputs, targets), -shift, tokens.shape)
        return cls(inputs, targets, mask, (jnp.arange(length) - shift[:, None]) % length)

    @classmethod
    def _groups_as_rows(cls, batch: Fields) -> Self:
        """Gives each answer a row, after a copy of its prompt."""
        if _tokens.images_in(batch) is not None:
            raise ValueError(
                "Groups with images need a model that is given forests. Use one from load, and "
                "override neither logits nor hidden_states."
            )
        prompt, answers, counts = _parts_of_groups(batch)
        prompt = take(prompt, jnp.argsort(prompt >= 0, axis=1, stable=True))  # Its padding first.
        prompt, width = prompt.repeat(answers.shape[1], axis=0), prompt.shape[1]
        tokens = jnp.concatenate([prompt, answers.reshape(len(prompt), -1)], axis=1)
        counts = jnp.pad(counts.reshape(len(prompt), -1), [(0, 0), (width, 0)])
        rows = cls.as_rows({"tokens": tokens, "loss_mask": counts}, moves_padding=True)
        places = jnp.indices(tokens.shape)[1]
        numbering = {"segment_ids": jnp.ones_like(places), "positions": places}
        mask = rows.mask[:, width:].reshape(batch["tokens"].shape)
        return cls(rows.inputs | numbering, rows.targets, mask, rows.places[:, width:])  # type: ignore[index]

    @property
    def fields(self) -> Fields:
        """The inputs by name."""
        return vars(self.inputs) if isinstance(self.inputs, Forest) else self.inputs

    @property
    def has_branches(self) -> bool:
        return isinstance(self.inputs, Forest) and self.inputs.levels > 1

    def paired_with_targets(self, states: Array) -> tuple[Array, Array]:
        """Returns states, and the id that each predicts. Without branches no state is copied."""
        if self.has_branches:
            return take(states, self.inputs.parents), self.targets
        return states, _tokens.next_tokens(self.targets)

    def scores_in_batch(self, scores: Array) -> Array:
        """Moves a score for each pair of `paired_with_targets` to its token in the batch."""
        scores = self.in_batch(scores if self.has_branches else jnp.roll(scores, 1, axis=-1))
        return jnp.where(self.mask, scores, jnp.zeros_like(scores))

    def in_batch(self, x: Array) -> Array:
        """Moves what the model made of each token to where the batch has that token."""
        if self.places is None:
            return x
        return take(x, self.places).reshape(*self.mask.shape, *x.shape[2:])


def _spread_rows(batch: Fields) -> tuple[Array, Array, Array, Array, int]:
    """Returns the rows' ids, padding, parents and loss mask, and the levels of their trees."""
    tokens = jnp.asarray(field(batch, "tokens"))
    if tokens.ndim != 2:
        raise ValueError(f'batch["tokens"] has shape {tokens.shape}. Pass ids as [rows, length].')
    padding = (tokens < 0) | (batch.get("padding", 0) != 0)
    counts, segments = _tokens.loss_mask(batch, False), batch.get("segment_ids")
    if segments is not None:  # `pack` and `pad` end their rows with a segment 0 that is not scored.
        is_used = (segments != 0) | (jnp.asarray(get(batch, "loss_mask", True)) != 0)
        padding |= jax.lax.cummax(jnp.int32(is_used & ~padding), axis=1, reverse=True) == 0
    if batch.get("parents") is None:
        return tokens, padding, previous_in_document(padding, segments), counts, 1
    return tokens, padding, field(batch, "parents", tokens.shape), counts, USUAL_LEVELS


def _spread_groups(batch: Fields) -> tuple[Array, Array, Array, Array, int]:
    """As `_spread_rows`, with a row for each group: its prompt, and then each answer."""
    prompt, answers, counts = _parts_of_groups(batch)
    (groups, n, length), width = answers.shape, prompt.shape[1]
    last = jnp.where(prompt < 0, -1, jnp.arange(width)).max(axis=1)[:, None, None]
    within = previous_in_document(answers < 0)
    parents = jnp.where(within < 0, last, within + width + length * jnp.arange(n)[:, None])

    def joined(of_prompt: Array, of_answers: Array) -> Array:
        return jnp.concatenate([of_prompt, of_answers.reshape(groups, -1)], axis=1)

    tokens, parents = joined(prompt, answers), joined(previous_in_document(prompt < 0), parents)
    counts = joined(jnp.zeros_like(prompt, counts.dtype), counts)
    return tokens, tokens < 0, parents, counts, min(n, 2)


def _parts_of_groups(batch: Fields) -> tuple[Array, Array, Array]:
    """Returns the prompts, the answers and their loss mask, checked, with an axis of answers."""
    prompt, tokens = jnp.asarray(batch["prompt"]), jnp.asarray(field(batch, "tokens"))
    has_ranks = prompt.ndim == 2 and tokens.ndim in (2, 3)
    if not (has_ranks and prompt.shape[1] and len(prompt) == len(tokens)):
        raise ValueError(
            f'batch["prompt"] has shape {prompt.shape}, and its answers {tokens.shape}. Give '
            "them the shapes [groups, length] and [groups, answers, length]."
        )
    for name in "segment_ids", "positions", "parents", "attention_mask":
        if batch.get(name) is not None:
            raise ValueError(
                f'A batch with a "prompt" cannot have "{name}", which would be ignored. Pad '
                "its prompts and its answers with -100."
            )
    mask, shape = _tokens.given_mask(batch), (len(tokens), -1, tokens.shape[-1])
    return jnp.int32(prompt), jnp.int32(tokens).reshape(shape), mask.reshape(shape)


def roll_rows(tree: PyTree, by: Array, shape: tuple[int, ...]) -> PyTree:
    """Rolls each row of those arrays that have this shape."""
    return jax.tree.map(lambda x: jax.vmap(jnp.roll)(x, by) if jnp.shape(x) == shape else x, tree)
