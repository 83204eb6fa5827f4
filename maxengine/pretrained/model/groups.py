"""Lays prompts and their answers end to end in rows, with no padding between them."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from maxengine.post_training import Room
from maxengine.post_training._groups import take
from maxengine.pretrained.model.attention import Layout


class PackedGroups(NamedTuple):
    """Groups as rows of tokens.

    Attributes:
      wanted: For each answer, the places of its prompt's last token and of its own tokens.
      overflows: Whether each row had more tokens than room.
    """

    tokens: Array
    layout: Layout
    wanted: Array
    overflows: Array

    @classmethod
    def of(cls, prompt: Array, answers: Array, room: Room | None) -> Self:
        """Takes the arguments of `answer_states`. With no `room`, each group gets a row."""
        (groups, width), (_, n, length) = prompt.shape, answers.shape
        per_row, size = room or Room(groups=1, tokens=width + n * length)
        rows, lengths = groups // per_row, (prompt >= 0).sum(axis=1)[:, None, None]

        def in_rows(of_prompt: Array, of_answers: Array) -> Array:
            first = jnp.broadcast_to(of_prompt, prompt.shape)
            second = jnp.broadcast_to(of_answers, answers.shape).reshape(groups, n * length)
            return jnp.concatenate([first, second], axis=1).reshape(rows, -1)

        prompts = (n + 1) * jnp.arange(groups)[:, None]  # Each is followed by its answers' numbers.
        spread = (
            in_rows(prompt, answers),
            in_rows(prompts, (prompts + 1 + jnp.arange(n))[..., None]),
            in_rows(prompts, prompts[..., None]),
            in_rows(jnp.arange(width), lengths + jnp.arange(length)),
        )
        is_real = spread[0] >= 0
        order = jnp.argsort(~is_real, axis=1, stable=True)[:, :size]
        tokens, *numbers = (take(x, order) for x in spread)

        places = jnp.maximum(jnp.cumsum(is_real, axis=1) - 1, 0).reshape(groups, -1)
        last = jnp.broadcast_to(places[:, None, width - 1 : width], (groups, n, 1))
        wanted = jnp.concatenate([last, places[:, width:].reshape(answers.shape)], axis=2)
        layout = Layout.of(tokens < 0, *numbers)
        return cls(tokens, layout, wanted, is_real.sum(axis=1) > size)

    def by_answer(self, states: Array) -> Array:
        """Turns the rows' hidden states into those that `answer_states` returns."""
        # On the device nothing can be refused, so the step is skipped instead.
        states = jnp.where(self.overflows[:, None, None], jnp.nan, states)
        picked = take(states, self.wanted.reshape(len(states), -1))
        return picked.reshape(*self.wanted.shape, -1)
