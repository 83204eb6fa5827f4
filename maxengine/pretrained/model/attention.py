"""Which tokens attend to which: in rows, in answers that share a prompt, and while sampling."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


def attend(query: Array, key: Array, value: Array, visible: Array, scale: float) -> Array:
    """Attends within rows. `visible` is [rows, queries, keys]."""

    def with_kernel(*inputs: Array, name: str = "xla") -> Array:
        *heads, mask = inputs
        return jax.nn.dot_product_attention(*heads, mask=mask, scale=scale, implementation=name)  # type: ignore[call-overload]

    if query.dtype == jnp.float16 and jax.default_backend() != "gpu":  # Only GPUs implement it.
        query, key, value = (x.astype(jnp.float32) for x in (query, key, value))
        return attend(query, key, value, visible, scale).astype(jnp.float16)
    inputs = query, key, value, visible[:, None]
    is_regular = query.shape[1] % 64 == key.shape[1] % 64 == 0
    if jax.default_backend() == "gpu" and query.dtype.itemsize == 2 and is_regular:
        try:
            return with_kernel(*inputs, name="cudnn")
        except (NotImplementedError, RuntimeError, ValueError):
            pass  # JAX has found that cuDNN lacks a kernel for this card or these heads.
    return with_kernel(*inputs)


def within(window: Array, queries: Array, keys: Array) -> Array:
    """Returns whether each key's position is inside the window that ends at each query's."""
    return queries[..., :, None] - keys[..., None, :] < window


def causal(segments: Array, positions: Array, window: Array) -> Array:
    is_same = segments[:, :, None] == segments[:, None, :]
    return jnp.tri(segments.shape[1], dtype=bool) & is_same & within(window, positions, positions)


class Prompt(NamedTuple):
    """One layer's keys and values for prompts that are padded on the right, and their lengths."""

    key: Array
    value: Array
    lengths: Array

    def visible(self, places: Array, window: Array) -> Array:
        """Returns which of its tokens are seen from these places in an answer, as [G, A, P]."""
        own = jnp.arange(self.key.shape[1])
        is_near = within(window, self.lengths[:, None] + places, own)
        return is_near & (own < self.lengths[:, None, None])


def attend_after(
    prompt: Prompt, query: Array, key: Array, value: Array, window: Array, scale: float
) -> Array:
    """Attends from answers, of shape [G, n, A, heads, features], to the prompt and themselves."""
    groups, n, length = query.shape[:3]
    places = jnp.arange(length)

    def after(shared: Array, own: Array, axis: int) -> Array:
        shared = jnp.broadcast_to(shared[:, None], (groups, n, *shared.shape[1:]))
        joined = jnp.concatenate([shared, own], axis=axis)
        return joined.reshape(groups * n, *joined.shape[2:])

    own = jnp.tri(length, dtype=bool) & within(window, places, places)
    visible = after(
        prompt.visible(places, window), jnp.broadcast_to(own, (groups, n, *own.shape)), 3
    )
    keys, values = after(prompt.key, key, 2), after(prompt.value, value, 2)
    rows = query.reshape(groups * n, *query.shape[2:])
    return attend(rows, keys, values, visible, scale).reshape(query.shape)


def attend_from_one(
    prompt: Prompt,
    query: Array,
    cache: tuple[Array, Array],
    place: Array,
    window: Array,
    scale: float,
) -> Array:
    """As `attend_after`, from the one token at `place`, whose key and value the cache holds.

    It never copies the prompt's keys for each answer, which would take longer than the rest.

    Args:
      prompt: Its keys and values are [G, kv heads, P, features] here.
      query: [G, n, heads, features].
      cache: The answers' keys and values, as [G, kv heads, n, A, features].
    """
    groups, n, _, features = query.shape
    kv_heads, length = prompt.key.shape[1:3]
    grouped = query.reshape(groups, n, kv_heads, -1, features).swapaxes(1, 2)
    wide: dict[str, Any] = {"preferred_element_type": jnp.float32}
    shared = jnp.einsum("gknhf,gkpf->gknhp", grouped, prompt.key, **wide)
    own = jnp.einsum("gknhf,gknaf->gknha", grouped, cache[0], **wide)
    before, places = jnp.arange(length), jnp.arange(own.shape[-1])
    ends = prompt.lengths[:, None]
    sees_shared = (before < ends) & (ends + place - before < window)
    shared = jnp.where(sees_shared[:, None, None, None], shared, -jnp.inf)
    own = jnp.where((places <= place) & (place - places < window), own, -jnp.inf)
    weights = jax.nn.softmax(scale * jnp.concatenate([shared, own], axis=-1)).astype(query.dtype)
    result = jnp.einsum("gknhp,gkpf->gknhf", weights[..., :length], prompt.value, **wide)
    result += jnp.einsum("gknha,gknaf->gknhf", weights[..., length:], cache[1], **wide)
    return result.swapaxes(1, 2).reshape(query.shape).astype(query.dtype)
