"""Draws tokens from logits, in float32."""

import jax
import jax.numpy as jnp
from jax import Array

_BLOCK = 256


def pick(
    logits: Array, key: Array, temperature: Array, top_p: Array | None, known: Array
) -> tuple[Array, Array]:
    """Returns a token for each row, and its log-probability at this temperature.

    That is of the whole distribution, as training has it, whatever `top_p` leaves out.

    Args:
      known: How many ids have a text. No other is drawn.
    """
    is_greedy = temperature == 0
    logits = logits.astype(jnp.float32) / jnp.where(is_greedy, 1, temperature)
    allowed = jnp.where(jnp.arange(logits.shape[-1]) < known, logits, -jnp.inf)
    weights = jnp.exp(allowed - allowed.max(axis=-1, keepdims=True))
    total = weights.sum(axis=-1, keepdims=True)
    # At temperature 0 only the most likely are left, and `_draw` takes the first of them.
    floor = jnp.float32(0) if top_p is None else _least_kept(weights, top_p * total)
    kept = jnp.where(weights >= jnp.where(is_greedy, 1, floor), weights, 0)
    tokens = _draw(kept, key, is_greedy)
    chosen = jnp.take_along_axis(logits, tokens[..., None], axis=-1)[..., 0]
    return tokens, chosen - jax.nn.logsumexp(logits, axis=-1)


def _least_kept(weights: Array, mass: Array) -> Array:
    """Returns the largest weight such that those from there up have `mass`.

    It settles one bit of the float at a time, which is far quicker than sorting a vocabulary.
    """

    def refine(index: Array, bits: Array) -> Array:
        trial = bits | (1 << (29 - index))
        floor = jax.lax.bitcast_convert_type(trial, jnp.float32)
        above = jnp.where(weights >= floor, weights, 0).sum(axis=-1, keepdims=True)
        return jnp.where(above >= mass, trial, bits)

    bits = jax.lax.fori_loop(0, 30, refine, jnp.zeros(mass.shape, jnp.int32))
    return jax.lax.bitcast_convert_type(bits, jnp.float32)


def _draw(weights: Array, key: Array, is_greedy: Array) -> Array:
    """Draws a block of the vocabulary and then a token in it, which needs few random numbers."""
    padding = [(0, 0)] * (weights.ndim - 1) + [(0, -weights.shape[-1] % _BLOCK)]
    blocks = jnp.pad(weights, padding).reshape(*weights.shape[:-1], -1, _BLOCK)

    def choose(weights: Array, key: Array) -> Array:
        drawn = jax.random.categorical(key, jnp.log(weights))
        return jnp.where(is_greedy, (weights > 0).argmax(axis=-1), drawn).astype(jnp.int32)

    first, second = jax.random.split(key)
    block = choose(blocks.sum(axis=-1), first)
    inside = jnp.take_along_axis(blocks, block[..., None, None], axis=-2)[..., 0, :]
    return block * _BLOCK + choose(inside, second)
