"""Gemma 4, with an input for each layer, keys and values that layers share, and experts."""

from collections.abc import Hashable, Iterator
from typing import Any, ClassVar

import jax.numpy as jnp
from flax import nnx
from jax import Array

from maxengine.pretrained.model.config import FULL, Config, Unsupported
from maxengine.pretrained.model.device import by_rows
from maxengine.pretrained.model.experts import Experts, Router
from maxengine.pretrained.model.families.gemma3 import GemmaLayer
from maxengine.pretrained.model.layers import MLP, Attention, Heads, Layer, Routing, gated
from maxengine.pretrained.model.linear import project
from maxengine.pretrained.model.parts import Parts, Weight, normalized
from maxengine.pretrained.model.rotary import Rotation, rotate
from maxengine.pretrained.model.sums import look_up

_OF_KEYS = "k_proj", "v_proj", "k_norm", "v_norm"


class Gemma4(Config):
    architecture = "Gemma4"
    activation_key = "hidden_activation"
    other_parts: ClassVar[tuple[str, ...]] = (
        "vision_tower",
        "audio_tower",
        "embed_vision",
        "embed_audio",
    )

    @property
    def embedding_scale(self) -> float:
        return self.hidden_size**0.5

    @property
    def soft_cap(self) -> float | None:
        return self.given["final_logit_softcapping"]

    def source(self, number: int) -> int | None:
        """The last layers reuse the keys and values of the last of their type that has any."""
        first = self.layers - self.given["num_kv_shared_layers"]
        if number < first:
            return None
        return max(x for x in range(first) if self.layer_type(x) == self.layer_type(number))

    def is_unused(self, tensor: str) -> bool:
        """Folders hold the projections of keys and values for those layers too."""
        match tensor.split("."):
            case ["model", "layers", number, "self_attn", name, _] if name in _OF_KEYS:
                return self.source(int(number)) is not None
        return super().is_unused(tensor)

    def heads(self, number: int) -> Heads:
        overrides = {int(key): x for key, x in (self.given.get("per_layer_config") or {}).items()}
        given = self.given | overrides.get(number, {})
        queries, keys = given["num_attention_heads"], given["num_key_value_heads"]
        return Heads(queries, keys, given["head_dim"], scale=1.0)

    def unsupported(self) -> Iterator[Unsupported]:
        types, shared = self.given["layer_types"], self.given["num_kv_shared_layers"]
        if set(types[: self.layers - shared]) != set(types):  # It reads another model's keys.
            yield Unsupported("num_kv_shared_layers", shared)
        yield from super().unsupported()

    def unsupported_overrides(self) -> list[str]:
        return sorted({*super().unsupported_overrides()} - {"head_dim", "num_key_value_heads"})

    def kind(self, number: int) -> Hashable:
        return self.layer_type(number), self.heads(number), self.source(number)

    def layer(self, parts: Parts, number: int) -> Layer:
        given, source = self.given, self.source(number)
        times = 2 if given["use_double_wide_mlp"] and source is not None else 1
        size, inner = self.hidden_size, times * given["intermediate_size"]
        mlp = MLP(parts.under("mlp"), size, inner, self.activation)
        has_values = not (given["attention_k_eq_v"] and self.layer_type(number) == FULL)
        heads = self.heads(number)
        attention = Gemma4Attention(parts.under("self_attn"), size, heads, source, has_values)
        is_sliding = self.layer_type(number) != FULL
        attention.looks_ahead = is_sliding and given["use_bidirectional_attention"] == "vision"
        return Gemma4Layer(parts, self, mlp=mlp, self_attn=attention)

    def layer_inputs(self, parts: Parts) -> nnx.Module | None:
        return LayerInputs(parts, self) if self.given["hidden_size_per_layer_input"] else None


class Gemma4Unified(Gemma4):
    """The 12B, which has neither experts nor an input for each layer."""

    architecture = "Gemma4Unified"
    other_parts = "embed_vision", "vision_embedder", "embed_audio"

    @property
    def given(self) -> dict[str, Any]:
        return super().given | {
            "enable_moe_block": False,
            "hidden_size_per_layer_input": 0,
            "vocab_size_per_layer_input": 0,
        }


class Gemma4Attention(Attention):
    """It normalises its values too. Without `has_values`, they come from the keys' projection."""

    def __init__(
        self, parts: Parts, hidden_size: int, heads: Heads, source: int | None, has_values: bool
    ) -> None:
        self.source, self.has_values = source, has_values
        super().__init__(parts, hidden_size, heads, has_norms=True)

    def _add_inputs(self, parts: Parts, hidden_size: int, key_size: int) -> None:
        self.q_proj = parts.linear("q_proj", self.width, hidden_size)
        if self.source is None:
            self.k_proj = parts.linear("k_proj", key_size, hidden_size)
        if self.source is None and self.has_values:
            self.v_proj = parts.linear("v_proj", key_size, hidden_size)

    def inputs(self, x: Array, rotation: Rotation) -> tuple[tuple[Array, ...], None]:
        layers = (getattr(self, x) for x in ("q_proj", "k_proj", "v_proj") if hasattr(self, x))
        query, *others = map(self._by_head, project(x, *layers))
        query = rotate(self.q_norm(query), rotation)
        if self.source is not None:
            return (query,), None
        key, value = others[0], others[-1]  # Some layers take their values from their keys.
        value = normalized(value, self.k_norm.epsilon).astype(x.dtype)
        return (query, rotate(self.k_norm(key), rotation), value), None


class Gemma4Layer(GemmaLayer):
    """Any experts run beside the MLP. Then the layer's own input is added, through a gate."""

    def __init__(self, parts: Parts, config: Config, **modules: nnx.Module) -> None:
        given, size = config.given, config.hidden_size
        super().__init__(parts, size, **modules)
        self.layer_scalar = nnx.Variable(parts.array("layer_scalar", 1))  # It is never trained.
        self.has_experts, self.experts_width = given["enable_moe_block"], 0
        if self.has_experts:
            count, inner = given["num_experts"], given["moe_intermediate_size"]
            self.experts = Experts(parts.under("experts"), count, size, inner, config.activation)
            self.router = ScaledRouter(parts.under("router"), count, size, given["top_k_experts"])
            self.experts_width = given["top_k_experts"] * inner
            self.pre_feedforward_layernorm_2 = parts.norm("pre_feedforward_layernorm_2", size)
            self.post_feedforward_layernorm_1 = parts.norm("post_feedforward_layernorm_1", size)
            self.post_feedforward_layernorm_2 = parts.norm("post_feedforward_layernorm_2", size)
        if own_size := given["hidden_size_per_layer_input"]:
            self.per_layer_input_gate = parts.linear("per_layer_input_gate", own_size, size)
            self.per_layer_projection = parts.linear("per_layer_projection", size, own_size)
            self.post_per_layer_input_norm = parts.norm("post_per_layer_input_norm", size)

    @property
    def mlp_width(self) -> int:
        return self.mlp.width + self.experts_width

    def _feed_forward(self, x: Array) -> tuple[Array, Routing | None]:
        dense, _ = super()._feed_forward(x)
        if not self.has_experts:
            return dense, None
        routing, weights = self.router(x)
        routed = self.experts(self.pre_feedforward_layernorm_2(x), routing.chosen, weights)
        dense = self.post_feedforward_layernorm_1(dense)
        return dense + self.post_feedforward_layernorm_2(routed), routing

    def _after_mixing(
        self, x: Array, mixed: Array, gate: Array | None, own_input: Array | None
    ) -> tuple[Array, Routing | None]:
        x, routing = super()._after_mixing(x, mixed, gate, None)
        if own_input is not None:
            own = gated(self.mlp.activation, self.per_layer_input_gate(x), own_input)
            x += self.post_per_layer_input_norm(self.per_layer_projection(own))
        return by_rows(x * self.layer_scalar[...]), routing


class ScaledRouter(nnx.Module):
    def __init__(self, parts: Parts, count: int, hidden_size: int, chosen: int) -> None:
        self.proj = Router(parts.param("proj.weight", count, hidden_size), chosen, True)
        self.scale = parts.param("scale", hidden_size)
        self.per_expert_scale, self.epsilon = parts.param("per_expert_scale", count), parts.epsilon

    def __call__(self, x: Array) -> tuple[Routing, Array]:
        scaled = normalized(x, self.epsilon) * self.scale[...] * x.shape[-1] ** -0.5
        routing, weights = self.proj.route(scaled.astype(x.dtype))
        return routing, weights * self.per_expert_scale[...].astype(jnp.float32)[routing.chosen]


class LayerInputs(nnx.Module):
    """Gives each token a vector for each layer, from a table and from its embedding."""

    def __init__(self, parts: Parts, config: Config) -> None:
        self.layers, size = config.layers, config.given["hidden_size_per_layer_input"]
        rows = max(config.given["vocab_size_per_layer_input"], config.vocab_size)
        table = parts.param("embed_tokens_per_layer.weight", rows, self.layers * size)
        self.embed_tokens_per_layer = Weight(table)
        shape = self.layers * size, config.hidden_size
        self.per_layer_model_projection = parts.linear("per_layer_model_projection", *shape)
        self.per_layer_projection_norm = parts.norm("per_layer_projection_norm", size)

    def __call__(self, tokens: Array, embedded: Array) -> Array:
        """Returns [..., layers, size]."""
        shape = *tokens.shape, self.layers, -1
        projected = self.per_layer_model_projection(embedded) * embedded.shape[-1] ** -0.5
        projected = self.per_layer_projection_norm(projected.reshape(shape))
        rows = look_up(self.embed_tokens_per_layer.weight[...], tokens)
        rows = rows.reshape(shape) * projected.shape[-1] ** 0.5
        return by_rows((projected + rows) * 0.5**0.5)
