"""A Llama with LoRA and a sampler, as one would write them by hand: the benchmarks' baseline."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import DTypeLike
from safetensors.numpy import load_file

from maxengine.post_training import TokenEngine

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

Cache = tuple[Array, Array]  # Keys and values, as [layers, rows, positions, heads, features].


@dataclasses.dataclass(frozen=True)
class Config:
    """The fields of config.json that matter here."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    rope_theta: float = 10_000.0
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_attention_heads


def by_rows(x: Array) -> Array:
    """On a mesh, keeps `x` split by rows. XLA may otherwise gather them, and not the weights."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty or mesh.axis_names[0] not in mesh.auto_axes:  # As under reduce_once.
        return x
    return jax.lax.with_sharding_constraint(x, jax.P(mesh.axis_names[0]))


class Linear(nnx.Module):
    """`x @ weight.T`, plus a low-rank adapter if `rank` is not 0."""

    def __init__(self, inputs: int, outputs: int, rank: int, rngs: nnx.Rngs) -> None:
        self.weight = nnx.Param(rngs.normal((outputs, inputs)) / inputs**0.5)
        self.lora = nnx.LoRA(inputs, rank, outputs, rngs=rngs) if rank else None

    def __call__(self, x: Array) -> Array:
        y = jnp.einsum("...i,oi->...o", x, self.weight[...].astype(x.dtype))
        if self.lora is not None:
            # As a matrix, or XLA's CPU compiler transposes every activation for the gradient.
            y += self.lora(x.reshape(-1, x.shape[-1])).reshape(y.shape).astype(x.dtype)
        return by_rows(y)


def rotate(x: Array, positions: Array, theta: float) -> Array:
    """Applies rotary position embeddings to [rows, positions, heads, features]."""
    half = x.shape[-1] // 2
    angles = positions[..., None, None] * theta ** (-jnp.arange(half) / half)
    cos, sin, first, second = jnp.cos(angles), jnp.sin(angles), x[..., :half], x[..., half:]
    turned = first * cos - second * sin, second * cos + first * sin
    return jnp.concatenate(turned, axis=-1).astype(x.dtype)


class Layer(nnx.Module):
    def __init__(self, config: Config, rank: int, rngs: nnx.Rngs) -> None:
        self.config, width, hidden = config, config.hidden_size, config.intermediate_size
        kv_width = config.num_key_value_heads * config.head_dim
        self.input_layernorm = nnx.RMSNorm(width, epsilon=config.rms_norm_eps, rngs=rngs)
        self.q_proj = Linear(width, width, rank, rngs)
        self.k_proj = Linear(width, kv_width, rank, rngs)
        self.v_proj = Linear(width, kv_width, rank, rngs)
        self.o_proj = Linear(width, width, rank, rngs)
        self.post_attention_layernorm = nnx.RMSNorm(width, epsilon=config.rms_norm_eps, rngs=rngs)
        self.gate_proj = Linear(width, hidden, rank, rngs)
        self.up_proj = Linear(width, hidden, rank, rngs)
        self.down_proj = Linear(hidden, width, rank, rngs)

    def __call__(
        self, x: Array, positions: Array, visible: Array, cache: Cache | None
    ) -> tuple[Array, Cache]:
        h, heads = self.input_layernorm(x).astype(x.dtype), (*x.shape[:2], -1, self.config.head_dim)
        query = rotate(self.q_proj(h).reshape(heads), positions, self.config.rope_theta)
        key = rotate(self.k_proj(h).reshape(heads), positions, self.config.rope_theta)
        value = self.v_proj(h).reshape(heads)
        if cache is not None:
            slots = jnp.arange(len(x))[:, None], positions
            key, value = cache[0].at[slots].set(key), cache[1].at[slots].set(value)
        attended = jax.nn.dot_product_attention(query, key, value, mask=visible)
        x = x + self.o_proj(attended.reshape(x.shape))
        h = self.post_attention_layernorm(x).astype(x.dtype)
        return x + self.down_proj(jax.nn.silu(self.gate_proj(h)) * self.up_proj(h)), (key, value)


class Llama(nnx.Module):
    """The layers are stacked and scanned, so that one is compiled and not all of them.

    The weights are float32, and `dtype` is what it computes in.
    """

    def __init__(
        self, config: Config, *, lora_rank: int = 0, remat: bool = False, dtype: DTypeLike = "f4"
    ) -> None:
        self.config, self.remat, self.dtype, rngs = config, remat, dtype, nnx.Rngs(0)
        width, keys = config.hidden_size, jax.random.split(rngs(), config.num_hidden_layers)
        self.embed_tokens = Linear(width, config.vocab_size, 0, rngs)
        self.layers = nnx.vmap(lambda key: Layer(config, lora_rank, nnx.Rngs(key)))(keys)
        self.norm = nnx.RMSNorm(width, epsilon=config.rms_norm_eps, rngs=rngs)
        tied = config.tie_word_embeddings
        self.lm_head = self.embed_tokens if tied else Linear(width, config.vocab_size, 0, rngs)

    def hidden(
        self, tokens: Array, positions: Array, cache: Cache | None, segment_ids: Array | None = None
    ) -> tuple[Array, Cache]:
        if cache is None:
            visible = jnp.tri(tokens.shape[1], dtype=bool)[None, None]
        else:
            visible = jnp.arange(cache[0].shape[2]) <= positions[:, None, :, None]
        if segment_ids is not None:
            visible &= segment_ids[:, None, :, None] == segment_ids[:, None, None, :]

        def apply(x: Array, inputs: tuple[Layer, Cache | None]) -> tuple[Array, Cache]:
            return inputs[0](x, positions, visible, inputs[1])

        x = self.embed_tokens.weight[...][tokens].astype(self.dtype)
        x, filled = jax.lax.scan(
            jax.checkpoint(apply) if self.remat else apply, x, (self.layers, cache)
        )
        return self.norm(x).astype(self.dtype), filled

    def body(self, tokens: Array, segment_ids: Array | None, positions: Array | None) -> Array:
        positions = jnp.arange(tokens.shape[1])[None] if positions is None else positions
        return self.hidden(tokens, positions, None, segment_ids)[0]

    def __call__(
        self, tokens: Array, segment_ids: Array | None = None, positions: Array | None = None
    ) -> Array:
        """Returns the logits. Rows are padded on the right, or packed."""
        return self.lm_head(self.body(tokens, segment_ids, positions))


class SplitHead(TokenEngine[Llama]):
    """Tells any of the engines where a Llama's head begins, so that its logits are never whole."""

    def hidden_states(self, model: Llama, batch: Any) -> Array:
        return model.body(batch["tokens"], batch.get("segment_ids"), batch.get("positions"))

    def project(self, model: Llama, hidden: Array) -> Array:
        return model.lm_head(hidden)


@nnx.jit(static_argnames=("steps", "repeats", "temperature"))
def sample(
    model: Llama,
    prompts: Any,
    lengths: Any,
    key: Array,
    *,
    steps: int,
    repeats: int = 1,
    temperature: float = 1.0,
) -> Array:
    """Returns `repeats` rows of `steps` new tokens for each prompt. Temperature 0 is greedy."""
    hidden, cache = model.hidden(prompts, jnp.arange(prompts.shape[1])[None], None)
    last = hidden[jnp.arange(len(prompts)), lengths - 1].repeat(repeats, axis=0)
    room = [(0, 0), (0, 0), (0, steps), (0, 0), (0, 0)]
    cache = jax.tree.map(lambda x: jnp.pad(x, room).repeat(repeats, axis=1), cache)

    def pick(last: Array, position: Array | int) -> Array:
        logits = model.lm_head(last)
        if temperature == 0:
            return logits.argmax(axis=-1)
        return jax.random.categorical(jax.random.fold_in(key, position), logits / temperature)

    def step(carry: tuple[Array, Cache], index: Array) -> tuple[tuple[Array, Cache], Array]:
        token, cache = carry
        positions = lengths.repeat(repeats)[:, None] + index
        hidden, cache = model.hidden(token[:, None], positions, cache)
        token = pick(hidden[:, 0], index + 1)
        return (token, cache), token

    first = pick(last, 0)
    _, rest = jax.lax.scan(step, (first, cache), jnp.arange(steps - 1))
    return jnp.concatenate([first[:, None], rest.T], axis=1)


def _tensors(model: Llama) -> dict[str, Any]:
    """Returns each layer of the model by its name in the file. `{}` stands for an index."""
    named: dict[str, Any] = {"model.embed_tokens": model.embed_tokens, "model.norm": model.norm}
    if not model.config.tie_word_embeddings:
        named["lm_head"] = model.lm_head
    for name, layer in nnx.iter_module_children(model.layers):
        is_mlp = name in ("gate_proj", "up_proj", "down_proj")
        group = "" if isinstance(layer, nnx.RMSNorm) else "mlp." if is_mlp else "self_attn."
        named[f"model.layers.{{}}.{group}{name}"] = layer
    return {f"{name}.weight": layer for name, layer in named.items()}


def load(lora_rank: int) -> Llama:
    """Returns SmolLM2-135M in float32, with new adapters."""
    from huggingface_hub import hf_hub_download

    config = Config(49_152, 576, 1536, 30, 9, 3, 100_000.0, 1e-5, tie_word_embeddings=True)
    saved = load_file(hf_hub_download(SMOLLM2, "model.safetensors"))
    # Under jit, the random weights that are not returned are never made.
    adapters = nnx.jit(lambda: nnx.state(Llama(config, lora_rank=lora_rank), nnx.LoRAParam))()
    model = nnx.eval_shape(lambda: Llama(config, lora_rank=lora_rank))
    nnx.update(model, adapters)
    for name, layer in _tensors(model).items():
        indices = range(config.num_hidden_layers)
        x = np.stack([saved.pop(name.format(i)) for i in indices]) if "{}" in name else saved[name]
        variable = layer.weight if isinstance(layer, Linear) else layer.scale
        variable.set_value(jnp.asarray(x.astype(np.float32)))
    return model
