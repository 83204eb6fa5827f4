"""One step of sampling: the newest token of each answer, through every layer."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from maxengine.pretrained.model.decoder import Decoder
from maxengine.pretrained.model.layers import Layer, Linear


class Prompt(NamedTuple):
    """One layer's keys and values for prompts, as [G, kv heads, P, features], and their lengths."""

    key: Array
    value: Array
    lengths: Array


class Decoding:
    """Runs one more token of each answer through the layers.

    XLA's CPU runtime copies whatever a scan slices, which would be every weight for every token.
    So with `unrolls`, the layers are taken apart once, with their adapters added in.
    """

    def __init__(self, model: Decoder, prompt: list[Array], lengths: Array, unrolls: bool) -> None:
        self._model, self._lengths, self._unrolls = model, lengths, unrolls
        self._stacked = model.layers, *model.per_layer(), *prompt
        self.head = model
        if unrolls:
            layers = [
                jax.tree.map(lambda x, i=i: x[i], self._stacked) for i in range(model.config.layers)
            ]
            self._each = [(_with_merged_weights(layer), *rest) for layer, *rest in layers]
            self.head = nnx.clone(model)
            self.head.lm_head = _with_merged_weights(model.lm_head)

    def empty_caches(self, n: int, length: int) -> Any:
        config, dtype = self._model.config, self._model.dtype
        shape = len(self._lengths), config.kv_heads, n, length, config.head_dim
        if self._unrolls:
            return [(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for _ in self._each]
        return tuple(jnp.zeros((config.layers, *shape), dtype) for _ in range(2))

    def __call__(self, tokens: Array, place: Array, caches: Any) -> tuple[Array, Any]:
        x = self._model.embed(tokens)
        if self._unrolls:
            filled = []
            for inputs, cache in zip(self._each, caches, strict=True):
                x, cache = self._layer(x, inputs, place, cache, ())
                filled.append(cache)
            return x, filled

        # The caches are carried and written in place. As a scan's outputs, they would be copied.
        def body(carry: Any, inputs: Any) -> tuple[Any, None]:
            return self._layer(carry[0], inputs[0], place, carry[1], (inputs[1],)), None

        numbers = jnp.arange(self._model.config.layers)
        return jax.lax.scan(body, (x, caches), (self._stacked, numbers))[0]

    def _layer(
        self, x: Array, inputs: Any, place: Array, cache: Any, number: tuple[Array, ...]
    ) -> tuple[Array, Any]:
        layer, window, frequencies, *prompt = inputs

        def attend(query: Array, *new: Array) -> tuple[Array, Any]:
            start: Any = *number, 0, 0, 0, place, 0
            entries = [y.swapaxes(1, 2)[(None,) * len(number)][..., None, :] for y in new]
            filled = tuple(map(jax.lax.dynamic_update_slice, cache, entries, [start, start]))
            own = filled[0][number], filled[1][number]
            shared, scale = Prompt(*prompt, self._lengths), self._model.config.attention_scale  # type: ignore[call-arg]
            return _attend_from_one(shared, query, own, place, window, scale), filled

        return layer(x, (self._lengths + place)[:, None, None] * frequencies, attend)


def _attend_from_one(
    prompt: Prompt,
    query: Array,
    cache: tuple[Array, Array],
    place: Array,
    window: Array,
    scale: float,
) -> Array:
    """Attends from each answer's token at `place`, whose key and value the cache holds.

    It never copies the prompt's keys for each answer, which would take longer than the rest.

    Args:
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


def _with_merged_weights(module: Layer | Linear) -> Any:
    module = nnx.clone(module)
    for _, layer in list(nnx.iter_modules(module)):
        if isinstance(layer, Linear):
            layer.weight = nnx.Param(layer.merged())
            layer.lora_A = layer.lora_B = None
    return module
