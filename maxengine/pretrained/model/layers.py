"""The parts of a decoder. Their attributes have the names that the files' tensors have."""

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from maxengine.pretrained.model.config import Config
from maxengine.pretrained.model.device import by_rows
from maxengine.pretrained.model.quantized import QuantizedWeight

# Returns the tensor of a name and a shape. "{}" in the name stacks it over the layers. The
# weight of a layer's `Linear` may come as a `QuantizedWeight`.
Tensors: TypeAlias = Callable[[str, tuple[int, ...]], Any]
Kept = TypeVar("Kept")

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
}


class Linear(nnx.Module):
    """`x @ weight.T + bias`, plus `scale * x @ lora_A.T @ lora_B.T` once it has an adapter.

    Products are in the dtype of `x`, whose gradient comes back in it too: one float32 operand would
    halve a product's speed. Adapters are stored in float32, so that small updates add up.
    """

    def __init__(self, weight: Any, bias: nnx.Param | None = None) -> None:
        self.weight, self.bias = weight, nnx.data(bias)
        self.lora_A: nnx.LoRAParam | None = nnx.data(None)
        self.lora_B: nnx.LoRAParam | None = nnx.data(None)
        self.scale = 0.0

    def __call__(self, x: Array, *, in_float32: bool = False) -> Array:
        """Logits want `in_float32`, since bfloat16 would round one of 20 by up to 0.06."""
        # As one matrix, or XLA's CPU compiler transposes every activation.
        rows = x.reshape(-1, x.shape[-1])
        # Added to a result that is already rounded, an adapter's small change would be lost.
        product = _to_float32 if in_float32 or self.lora_A is not None else _times_transpose
        if isinstance(self.weight, QuantizedWeight):
            # The backward pass unpacks it again, or XLA would keep every layer's unpacked copy.
            y = jax.checkpoint(lambda x, weight: product(x, weight.unpacked()))(rows, self.weight)
        else:
            y = product(rows, self.weight[...])
        if self.bias is not None:
            y += self.bias[...]
        if self.lora_A is not None and self.lora_B is not None:
            low = _times_transpose(rows, self.lora_A[...].astype(x.dtype))
            y += _times_transpose(self.scale * low, self.lora_B[...].astype(x.dtype))
        return y.astype(jnp.float32 if in_float32 else x.dtype).reshape(*x.shape[:-1], y.shape[-1])

    def merged(self) -> Array:
        """Returns the weight with the adapter added in, in float32."""
        is_quantized = isinstance(self.weight, QuantizedWeight)
        weight = (self.weight.unpacked() if is_quantized else self.weight[...]).astype(jnp.float32)
        if self.lora_A is None or self.lora_B is None:
            return weight
        change = jnp.matmul(self.lora_B[...], self.lora_A[...], precision="highest")
        return weight + self.scale * change


def _times_transpose(x: Array, weight: Array) -> Array:
    return jnp.einsum("ri,oi->ro", x, weight)


@jax.custom_jvp
def _to_float32(x: Array, weight: Array) -> Array:
    """As `_times_transpose`, without rounding the result. Only its gradient is rounded."""
    return jnp.einsum("ri,oi->ro", x, weight, preferred_element_type=jnp.float32)


_to_float32.defjvps(
    lambda change, _, x, weight: _times_transpose(change, weight).astype(jnp.float32),
    lambda change, _, x, weight: _times_transpose(x, change).astype(jnp.float32),
)


class TokenRows(nnx.Module):
    """Trained changes to a few tokens' rows, in an embedding and a head that are frozen.

    With tied weights, `head` is `embedding`.
    """

    def __init__(self, ids: tuple[int, ...], embedding: Array, head: Array | None) -> None:
        self.ids, built_with = ids, f"the token rows {list(ids)}"
        self.embedding = nnx.LoRAParam(embedding, built_with=built_with)
        self.head = self.embedding if head is None else nnx.LoRAParam(head, built_with=built_with)

    def add_to_embeddings(self, x: Array, tokens: Array) -> Array:
        ids = jnp.array(self.ids)
        places = jnp.minimum(jnp.searchsorted(ids, tokens, method="compare_all"), len(ids) - 1)
        return x + jnp.where((ids[places] == tokens)[..., None], self.embedding[...][places], 0)

    def add_to_logits(self, logits: Array, hidden: Array) -> Array:
        changes = hidden.astype(jnp.float32) @ self.head[...].T
        return logits.at[..., jnp.array(self.ids)].add(changes, unique_indices=True)


class Norm(nnx.Module):
    """RMS normalisation, in float32. Gemma stores each weight less 1."""

    def __init__(self, config: Config, weight: Array) -> None:
        self.weight = nnx.Param(weight)
        self.epsilon, self.offset = config.norm_eps, float(config.is_gemma)

    def __call__(self, x: Array) -> Array:
        wide = x.astype(jnp.float32)
        wide *= jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.epsilon)
        return (wide * (self.offset + self.weight[...].astype(jnp.float32))).astype(x.dtype)


def _linear(config: Config, tensors: Tensors, path: str, outputs: int, inputs: int) -> Linear:
    weight = tensors(f"{path}.weight", (outputs, inputs))
    weight = weight if isinstance(weight, QuantizedWeight) else nnx.Param(weight)
    if path.rpartition(".")[2] not in config.biased:
        return Linear(weight)
    return Linear(weight, nnx.Param(tensors(f"{path}.bias", (outputs,))))


class MLP(nnx.Module):
    def __init__(self, config: Config, tensors: Tensors, path: str) -> None:
        width, inner = config.hidden_size, config.intermediate_size
        self.activation = config.activation
        self.gate_proj = _linear(config, tensors, f"{path}.gate_proj", inner, width)
        self.up_proj = _linear(config, tensors, f"{path}.up_proj", inner, width)
        self.down_proj = _linear(config, tensors, f"{path}.down_proj", width, inner)

    def __call__(self, x: Array) -> Array:
        gate, up = by_rows(self.gate_proj(x)), by_rows(self.up_proj(x))
        return self.down_proj(_ACTIVATIONS[self.activation](gate) * up)


class Attention(nnx.Module):
    def __init__(self, config: Config, tensors: Tensors, path: str) -> None:
        width, self.head_dim = config.hidden_size, config.head_dim
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        self.q_proj = _linear(config, tensors, f"{path}.q_proj", queries, width)
        self.k_proj = _linear(config, tensors, f"{path}.k_proj", keys, width)
        self.v_proj = _linear(config, tensors, f"{path}.v_proj", keys, width)
        self.o_proj = _linear(config, tensors, f"{path}.o_proj", width, queries)
        self.has_norms = config.family in ("qwen3", "gemma3_text")
        if self.has_norms:
            self.q_norm = Norm(config, tensors(f"{path}.q_norm.weight", (config.head_dim,)))
            self.k_norm = Norm(config, tensors(f"{path}.k_norm.weight", (config.head_dim,)))

    def heads(self, x: Array, angles: Array) -> tuple[Array, Array, Array]:
        """Returns the queries, the keys and the values."""
        shape = *x.shape[:-1], -1, self.head_dim
        layers = self.q_proj, self.k_proj, self.v_proj
        query, key, value = (by_rows(layer(x).reshape(shape)) for layer in layers)
        if self.has_norms:
            query, key = self.q_norm(query), self.k_norm(key)
        return _rotate(query, angles), _rotate(key, angles), value


def _rotate(x: Array, angles: Array) -> Array:
    """Turns each pair of features `i` and `i + half` of every head by its angle."""
    cos, sin = jnp.cos(angles)[..., None, :], jnp.sin(angles)[..., None, :]
    first, second = jnp.split(x, 2, axis=-1)
    turned = first * cos - second * sin, second * cos + first * sin
    return jnp.concatenate(turned, axis=-1).astype(x.dtype)


class Layer(nnx.Module):
    """A decoder layer. Its weights are stacked over all layers, until a scan picks one."""

    def __init__(self, config: Config, tensors: Tensors) -> None:
        def norm(name: str) -> Norm:
            return Norm(config, tensors(f"model.layers.{{}}.{name}.weight", (config.hidden_size,)))

        # The largest first, while there is most room for a tensor on its way to the device.
        self.mlp = MLP(config, tensors, "model.layers.{}.mlp")
        self.self_attn = Attention(config, tensors, "model.layers.{}.self_attn")
        self.input_layernorm = norm("input_layernorm")
        self.post_attention_layernorm = norm("post_attention_layernorm")
        self.is_gemma = config.is_gemma
        if self.is_gemma:
            self.pre_feedforward_layernorm = norm("pre_feedforward_layernorm")
            self.post_feedforward_layernorm = norm("post_feedforward_layernorm")

    def __call__(
        self,
        x: Array,
        angles: Array,
        attend: Callable[[Array, Array, Array], tuple[Array, Kept]],
        run: Callable[..., Any] = operator.call,
    ) -> tuple[Array, Kept]:
        """Returns the layer's output, and what `attend` kept.

        Args:
          attend: Maps queries, keys and values to the result, and to whatever it wants kept.
          run: Calls the parts that treat each token alone, perhaps in tiles.
        """
        attended, kept = attend(*run(self._before_attention, x, angles))
        return run(self._after_attention, x, attended), kept

    def _before_attention(self, x: Array, angles: Array) -> tuple[Array, Array, Array]:
        return self.self_attn.heads(self.input_layernorm(x), angles)

    def _after_attention(self, x: Array, attended: Array) -> Array:
        change = self.self_attn.o_proj(attended.reshape(*x.shape[:-1], -1))
        if not self.is_gemma:
            x = by_rows(x + change)
            return by_rows(x + self.mlp(self.post_attention_layernorm(x)))
        x = by_rows(x + self.post_attention_layernorm(change))
        change = self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))
        return by_rows(x + change)
