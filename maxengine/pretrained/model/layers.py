"""The parts of a decoder. Their attributes have the names that the files' tensors have."""

import functools
from collections.abc import Callable
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from maxengine.pretrained.model.config import Config

# Returns the tensor of a name and a shape. "{}" in the name stacks it over the layers.
Tensors: TypeAlias = Callable[[str, tuple[int, ...]], Array]
Kept = TypeVar("Kept")

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
}


def by_rows(x: Array) -> Array:
    """On a mesh, keeps `x` split by rows. XLA may otherwise gather them, and not the weights."""
    mesh = jax.sharding.get_abstract_mesh()
    axis = mesh.axis_names[0] if mesh.axis_names else None
    if axis not in mesh.auto_axes or axis == "model" or len(x) % mesh.shape[axis]:
        return x
    return jax.lax.with_sharding_constraint(x, jax.P(axis, *[jax.P.UNCONSTRAINED] * (x.ndim - 1)))


class Linear(nnx.Module):
    """`x @ weight.T + bias`, plus `scale * x @ lora_A.T @ lora_B.T` once it has an adapter."""

    def __init__(self, weight: nnx.Param, bias: nnx.Param | None = None) -> None:
        self.weight, self.bias = weight, nnx.data(bias)
        self.lora_A: nnx.LoRAParam | None = nnx.data(None)
        self.lora_B: nnx.LoRAParam | None = nnx.data(None)
        self.scale = 0.0

    def __call__(self, x: Array) -> Array:
        """Returns the result in float32."""
        # As one matrix, or XLA's CPU compiler transposes every activation.
        rows = x.reshape(-1, x.shape[-1])
        y = _times_transpose(rows, self.weight[...])
        if self.bias is not None:
            y += self.bias[...]
        if self.lora_A is not None and self.lora_B is not None:
            low = _times_transpose(rows.astype(jnp.float32), self.lora_A[...])
            y += _times_transpose(self.scale * low, self.lora_B[...])
        return y.reshape(*x.shape[:-1], y.shape[-1])

    def merged(self) -> Array:
        """Returns the weight with the adapter added in, in float32."""
        weight = self.weight[...].astype(jnp.float32)
        if self.lora_A is None or self.lora_B is None:
            return weight
        change = jnp.matmul(self.lora_B[...], self.lora_A[...], precision="highest")
        return weight + self.scale * change


def _times_transpose(x: Array, weight: Array) -> Array:
    return jnp.einsum("ri,oi->ro", x, weight, preferred_element_type=jnp.float32)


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
    weight = nnx.Param(tensors(f"{path}.weight", (outputs, inputs)))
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
        gate, up = (by_rows(layer(x).astype(x.dtype)) for layer in (self.gate_proj, self.up_proj))
        return self.down_proj(_ACTIVATIONS[self.activation](gate) * up).astype(x.dtype)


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

    def __call__(
        self, x: Array, angles: Array, attend: Callable[[Array, Array, Array], tuple[Array, Kept]]
    ) -> tuple[Array, Kept]:
        heads = *x.shape[:-1], -1, self.head_dim
        layers = self.q_proj, self.k_proj, self.v_proj
        query, key, value = (by_rows(f(x).astype(x.dtype).reshape(heads)) for f in layers)
        if self.has_norms:
            query, key = self.q_norm(query), self.k_norm(key)
        attended, kept = attend(_rotate(query, angles), _rotate(key, angles), value)
        return self.o_proj(attended.reshape(*x.shape[:-1], -1)).astype(x.dtype), kept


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
        self, x: Array, angles: Array, attend: Callable[[Array, Array, Array], tuple[Array, Kept]]
    ) -> tuple[Array, Kept]:
        """`attend` maps queries, keys and values to the result, and to whatever it wants kept."""
        attended, kept = self.self_attn(self.input_layernorm(x), angles, attend)
        if not self.is_gemma:
            x = by_rows(x + attended)
            return by_rows(x + self.mlp(self.post_attention_layernorm(x))), kept
        x = by_rows(x + self.post_attention_layernorm(attended))
        change = self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))
        return by_rows(x + change), kept
