"""One step of sampling: the newest token of each answer, through every layer."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from maxengine.pretrained.model.attention import Prompt, attend_from_one
from maxengine.pretrained.model.decoder import Decoder
from maxengine.pretrained.model.layers import Layer, Linear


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
            return attend_from_one(shared, query, own, place, window, scale), filled

        return layer(x, (self._lengths + place)[:, None, None] * frequencies, attend)


def _with_merged_weights(module: Layer | Linear) -> Any:
    module = nnx.clone(module)
    for _, layer in list(nnx.iter_modules(module)):
        if isinstance(layer, Linear):
            layer.weight = nnx.Param(layer.merged())
            layer.lora_A = layer.lora_B = None
    return module
