"""Qwen3 with experts in the place of some or all of its MLPs."""

from flax import nnx
from jax import Array

from maxengine.pretrained.model.config import FULL, SLIDING, Config
from maxengine.pretrained.model.experts import Experts, Router
from maxengine.pretrained.model.families.qwen3 import Qwen3
from maxengine.pretrained.model.layers import Routing
from maxengine.pretrained.model.parts import Parts


class Qwen3Moe(Qwen3):
    architecture = "Qwen3Moe"

    def layer_type(self, number: int) -> str:
        return FULL if self.given["sliding_window"] is None else SLIDING

    def kind(self, number: int) -> bool:
        """Returns whether the layer has experts."""
        is_due = (number + 1) % self.given["decoder_sparse_step"] == 0
        return is_due and number not in self.given["mlp_only_layers"] and self._experts > 0

    @property
    def _experts(self) -> int:
        return self.given["num_local_experts"]  # transformers stores `num_experts` as this.

    def mlp(self, parts: Parts, number: int) -> nnx.Module:
        if not self.kind(number):
            return super().mlp(parts, number)
        return SparseMLP(parts, self, self._experts, self.given["norm_topk_prob"])


class SparseMLP(nnx.Module):
    """Experts and their router, in the place of an `MLP`."""

    def __init__(self, parts: Parts, config: Config, count: int, is_normalized: bool) -> None:
        size, chosen = config.hidden_size, config.given["num_experts_per_tok"]
        inner = config.given["moe_intermediate_size"]
        self.experts = Experts(parts.under("experts"), count, size, inner, config.activation)
        self.gate = Router(parts.param("gate.weight", count, size), chosen, is_normalized)
        self.width = chosen * inner

    def __call__(self, x: Array) -> tuple[Array, Routing]:
        routing, weights = self.gate.route(x)
        return self.experts(x, routing.chosen, weights), routing
