"""gpt-oss, with attention sinks, and experts that have biases and a clamped activation."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from maxengine.pretrained.model.config import Config
from maxengine.pretrained.model.experts import Experts, Router
from maxengine.pretrained.model.layers import Attention, Heads, Routing
from maxengine.pretrained.model.parts import Parts
from maxengine.pretrained.model.sums import look_up


class GptOss(Config):
    architecture = "GptOss"
    transposed = "experts.gate_up_proj", "experts.down_proj"

    def attention(self, parts: Parts, number: int) -> Attention:
        return AttentionWithSinks(parts, self.hidden_size, self.heads(number))

    def mlp(self, parts: Parts, number: int) -> nnx.Module:
        return ClampedMLP(parts, self)


class AttentionWithSinks(Attention):
    def __init__(self, parts: Parts, hidden_size: int, heads: Heads) -> None:
        super().__init__(parts, hidden_size, heads, has_norms=False)
        self.sinks = parts.param("sinks", heads.queries)

    def sink_scores(self) -> Array:
        return self.sinks[...].astype(jnp.float32)


class ClampedMLP(nnx.Module):
    def __init__(self, parts: Parts, config: Config) -> None:
        count, chosen = config.given["num_local_experts"], config.given["num_experts_per_tok"]
        self.experts = ClampedExperts(parts.under("experts"), config)
        weight = parts.param("router.weight", count, config.hidden_size)
        self.router = Router(weight, chosen, True, parts.param("router.bias", count))
        self.width = chosen * config.given["intermediate_size"]

    def __call__(self, x: Array) -> tuple[Array, Routing]:
        routing, weights = self.router.route(x)
        return self.experts(x, routing.chosen, weights), routing


class ClampedExperts(Experts):
    def __init__(self, parts: Parts, config: Config) -> None:
        given, size = config.given, config.hidden_size
        count, inner = given["num_local_experts"], given["intermediate_size"]
        super().__init__(parts, count, size, inner, config.activation)
        self.gate_up_proj_bias = parts.param("gate_up_proj_bias", count, 2 * inner)
        self.down_proj_bias = parts.param("down_proj_bias", count, size)
        # Older releases of transformers fix these two, and their configs lack them.
        self.alpha, self.limit = given.get("swiglu_alpha", 1.702), given.get("swiglu_limit", 7.0)

    def __call__(self, x: Array, chosen: Array, weights: Array) -> Array:
        biases = self.down_proj_bias[...]
        by_expert = (jax.nn.one_hot(chosen, len(biases)) * weights[..., None]).sum(axis=-2)
        return super().__call__(x, chosen, weights) + by_expert.astype(x.dtype) @ biases

    def activated(self, both: Array, owners: Array) -> Array:
        @functools.partial(jax.checkpoint, prevent_cse=False)  # As `gated` is.
        def activated(both: Array, biases: Array) -> Array:
            own = look_up(biases, jnp.minimum(owners, len(biases) - 1))[..., None, :]
            pairs = (jnp.float32(both) + own).reshape(*both.shape[:-1], -1, 2)
            gate = jnp.minimum(pairs[..., 0], self.limit)
            up = jnp.clip(pairs[..., 1], -self.limit, self.limit)
            return (gate * jax.nn.sigmoid(self.alpha * gate) * (up + 1)).astype(both.dtype)

        return activated(both, self.gate_up_proj_bias[...])
