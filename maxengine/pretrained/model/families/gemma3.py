"""Gemma 3, whose layers have a norm after each half too."""

from flax import nnx
from jax import Array

from maxengine.pretrained.model.config import Config
from maxengine.pretrained.model.device import by_rows
from maxengine.pretrained.model.layers import Heads, Layer, Routing
from maxengine.pretrained.model.parts import Parts


class Gemma3(Config):
    architecture = "Gemma3"
    activation_key = "hidden_activation"
    norm_offset = 1.0
    has_head_norms = True
    other_parts = "vision_tower", "multi_modal_projector"

    @property
    def embedding_scale(self) -> float:
        return self.hidden_size**0.5

    @property
    def soft_cap(self) -> float | None:
        # In transformers, the model that also takes images ignores this setting.
        return None if self.is_multimodal else self.given["final_logit_softcapping"]

    def heads(self, number: int) -> Heads:
        return super().heads(number)._replace(scale=self.given["query_pre_attn_scalar"] ** -0.5)

    def layer(self, parts: Parts, number: int) -> Layer:
        mlp = self.mlp(parts.under("mlp"), number)
        attention = self.attention(parts.under("self_attn"), number)
        return GemmaLayer(parts, self.hidden_size, mlp=mlp, self_attn=attention)


class GemmaLayer(Layer):
    def __init__(self, parts: Parts, hidden_size: int, **modules: nnx.Module) -> None:
        super().__init__(parts, hidden_size, **modules)
        self.pre_feedforward_layernorm = parts.norm("pre_feedforward_layernorm", hidden_size)
        self.post_feedforward_layernorm = parts.norm("post_feedforward_layernorm", hidden_size)

    def _after_mixing(
        self, x: Array, mixed: Array, gate: Array | None, own_input: Array | None
    ) -> tuple[Array, Routing | None]:
        x = by_rows(x + self.post_attention_layernorm(self.mixer.output(mixed, gate)))
        change, routing = self._feed_forward(x)
        return by_rows(x + self.post_feedforward_layernorm(change)), routing

    def _feed_forward(self, x: Array) -> tuple[Array, Routing | None]:
        return self.mlp(self.pre_feedforward_layernorm(x))
