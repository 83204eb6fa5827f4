"""Qwen3.5, where most layers have a gated delta rule in the place of attention."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from maxengine._forest import Forest
from maxengine.pretrained.model import recurrence
from maxengine.pretrained.model.config import FULL, Config
from maxengine.pretrained.model.device import by_rows
from maxengine.pretrained.model.experts import Gate
from maxengine.pretrained.model.families.qwen3_moe import SparseMLP
from maxengine.pretrained.model.layers import MLP, Attention, Layer, Routing, gated
from maxengine.pretrained.model.linear import project
from maxengine.pretrained.model.parts import Norm, Parts, Weight
from maxengine.pretrained.model.rotary import Rotation, rotate


class Qwen3_5(Config):
    architecture = "Qwen3_5"
    norm_offset = 1.0
    layer_types = FULL, "linear_attention"
    other_parts = "visual", "mtp"

    def kind(self, number: int) -> str:
        return self.layer_type(number)

    def turned_features(self, number: int) -> int:
        return int(self.rope(number)["partial_rotary_factor"] * self.heads(number).features)

    def turned_positions(self, forest: Forest) -> Array:
        """A position has three axes, for time, rows and columns. For text they are all the same."""
        if (images := forest.images) is None:
            return super().turned_positions(forest)
        # An image takes as many positions as its longer side has tokens.
        taken = jnp.where(images.end_here, images.cells.max(axis=-1) + 1, ~images.are_here)
        first = forest.positions + forest.sums_before(taken - 1)
        offsets = jnp.pad(jnp.maximum(images.cells, 0), [(0, 0), (0, 0), (1, 0)])
        # The frequencies go to the three axes in turn, and any that are left over to time.
        numbers = np.arange(self.turned_features(0) // 2)
        counts = np.array(self.rope(0).get("mrope_section", [11, 11, 10]))
        axes = np.where(numbers // 3 < counts[numbers % 3], numbers % 3, 0)
        return (first[..., None] + offsets)[..., axes]

    def attention(self, parts: Parts, number: int) -> Attention:
        return GatedAttention(parts, self.hidden_size, self.heads(number), has_norms=True)

    def layer(self, parts: Parts, number: int) -> Layer:
        if self.layer_type(number) == FULL:
            return super().layer(parts, number)
        mlp = self.mlp(parts.under("mlp"), number)
        mixer = GatedDeltaNet(parts.under("linear_attn"), self)
        return Layer(parts, self.hidden_size, mlp=mlp, linear_attn=mixer)


class Qwen3_5Moe(Qwen3_5):
    architecture = "Qwen3_5Moe"

    def mlp(self, parts: Parts, number: int) -> nnx.Module:
        return SparseAndSharedMLP(parts, self)


class SparseAndSharedMLP(SparseMLP):
    """Adds an expert that every token uses."""

    def __init__(self, parts: Parts, config: Config) -> None:
        super().__init__(parts, config, config.given["num_experts"], is_normalized=True)
        size, inner = config.hidden_size, config.given["shared_expert_intermediate_size"]
        self.shared_expert = MLP(parts.under("shared_expert"), size, inner, config.activation)
        self.shared_expert_gate = Gate(parts.param("shared_expert_gate.weight", 1, size))
        self.width += inner

    def __call__(self, x: Array) -> tuple[Array, Routing]:
        routed, routing = super().__call__(x)
        shared, _ = self.shared_expert(x)
        return routed + jax.nn.sigmoid(self.shared_expert_gate(x)) * shared, routing


class GatedAttention(Attention):
    """Each head's query is followed by a gate on its result."""

    def _add_inputs(self, parts: Parts, hidden_size: int, key_size: int) -> None:
        self.q_proj = parts.linear("q_proj", 2 * self.width, hidden_size)
        self.k_proj = parts.linear("k_proj", key_size, hidden_size)
        self.v_proj = parts.linear("v_proj", key_size, hidden_size)

    def inputs(self, x: Array, rotation: Rotation) -> tuple[tuple[Array, ...], Array]:
        both, key, value = map(self._by_head, project(x, self.q_proj, self.k_proj, self.v_proj))
        query, gate = both[..., ::2, :], both[..., 1::2, :]
        query, key = rotate(self.q_norm(query), rotation), rotate(self.k_norm(key), rotation)
        return (query, key, value), gate

    def output(self, attended: Array, gate: Array | None) -> Array:
        assert gate is not None
        return super().output(attended * jax.nn.sigmoid(gate), None)


class GatedDeltaNet(nnx.Module):
    """A short convolution, and then a memory that each token fades, corrects and reads."""

    def __init__(self, parts: Parts, config: Config) -> None:
        given, size = config.given, config.hidden_size
        self.key_heads, heads = given["linear_num_key_heads"], given["linear_num_value_heads"]
        self.key_size = self.key_heads * given["linear_key_head_dim"]
        value_size = heads * given["linear_value_head_dim"]
        channels, taps = 2 * self.key_size + value_size, given["linear_conv_kernel_dim"]
        self.activation, self.width = config.activation, channels + 4 * value_size
        self.in_proj_qkv = parts.linear("in_proj_qkv", channels, size)
        self.in_proj_z = parts.linear("in_proj_z", value_size, size)
        self.in_proj_a = parts.linear("in_proj_a", heads, size)
        self.in_proj_b = parts.linear("in_proj_b", heads, size)
        self.out_proj = parts.linear("out_proj", size, value_size)
        self.conv1d = Weight(parts.param("conv1d.weight", channels, 1, taps))
        # These two set the rates of fading, which bfloat16 would round by up to 1%.
        self.A_log = parts.param("A_log", heads, storage="float32")
        self.dt_bias = parts.param("dt_bias", heads, storage="float32")
        self.norm = Norm(parts.param("norm.weight", value_size // heads), parts.epsilon, offset=0.0)

    def inputs(self, x: Array, rotation: Rotation) -> tuple[tuple[Array, ...], Array]:
        """Returns the arguments of `recur`, and the gate for `output`."""
        steps = jax.nn.softplus(self.in_proj_a(x, in_float32=True) + self.dt_bias[...])
        log_decays = -jnp.exp(self.A_log[...]) * steps
        rates = jax.nn.sigmoid(self.in_proj_b(x, in_float32=True))
        channels, gate = map(by_rows, project(x, self.in_proj_qkv, self.in_proj_z))
        return (channels, log_decays, rates), gate

    def recur(
        self,
        channels: Array,
        log_decays: Array,
        rates: Array,
        order: recurrence.Order,
        before: recurrence.State | None = None,
    ) -> tuple[Array, recurrence.State]:
        """Returns what each token reads, and the state after each row's last token."""
        recent, memory = before or (None, None)
        x, recent = recurrence.convolve(channels, self.conv1d.weight[...][:, 0], order, recent)
        x = gated(self.activation, x, 1).astype(channels.dtype)
        query, key, value = jnp.split(x, [self.key_size, 2 * self.key_size], axis=-1)
        query, key = (y.reshape(*y.shape[:2], self.key_heads, -1) for y in (query, key))
        tokens = recurrence.Tokens(query, key, value.reshape(*rates.shape, -1), log_decays, rates)
        results, memory = recurrence.delta_rule(tokens, order, memory)
        return results, recurrence.State(recent, memory)

    def output(self, mixed: Array, gate: Array) -> Array:
        result = gated("silu", gate.astype(jnp.float32), self.norm(mixed).reshape(gate.shape))
        return self.out_proj(result.astype(gate.dtype))
