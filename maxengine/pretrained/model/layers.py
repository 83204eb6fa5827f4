"""The layers that families share. Their attributes have the names that the files' tensors have."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
from flax import nnx
from jax import Array

from maxengine.pretrained.model.device import by_rows
from maxengine.pretrained.model.linear import Linear, project
from maxengine.pretrained.model.parts import Parts
from maxengine.pretrained.model.rotary import Rotation, rotate

Kept = TypeVar("Kept")

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
}


# Computing this again is faster than storing and fetching its three intermediates.
@functools.partial(jax.checkpoint, static_argnums=0, prevent_cse=False)
def gated(activation: str, gate: Array, x: Array) -> Array:
    return ACTIVATIONS[activation](gate) * x


class Routing(NamedTuple):
    """A router's probability of every expert, and the experts that it chose, for each token."""

    probabilities: Array
    chosen: Array


class MLP(nnx.Module):
    """A gated feed-forward network.

    Attributes:
      width: The size of its intermediates for one token, from which their memory is estimated.
    """

    def __init__(self, parts: Parts, hidden_size: int, width: int, activation: str) -> None:
        self.width, self.activation = width, activation
        self.gate_proj = parts.linear("gate_proj", width, hidden_size)
        self.up_proj = parts.linear("up_proj", width, hidden_size)
        self.down_proj = parts.linear("down_proj", hidden_size, width)

    def __call__(self, x: Array) -> tuple[Array, Routing | None]:
        gate, up = map(by_rows, project(x, self.gate_proj, self.up_proj))
        return self.down_proj(gated(self.activation, gate, up)), None


class Heads(NamedTuple):
    """The shape of an attention, and the factor on its scores."""

    queries: int
    keys: int
    features: int
    scale: float


class Attention(nnx.Module):
    """The projections around attention. Training and sampling each attend in their own way.

    Attributes:
      width: As for `MLP`.
      source: The number of an earlier layer whose keys and values it uses, if it has none.
      looks_ahead: Whether the tokens of an image see all of it.
    """

    source: int | None = None
    looks_ahead = False

    def __init__(self, parts: Parts, hidden_size: int, heads: Heads, has_norms: bool) -> None:
        self.features, self.scale, self.has_norms = heads.features, heads.scale, has_norms
        self.width = heads.queries * heads.features
        self.o_proj = parts.linear("o_proj", hidden_size, self.width)
        self._add_inputs(parts, hidden_size, heads.keys * heads.features)
        if has_norms:
            self.q_norm = parts.norm("q_norm", heads.features)
        if has_norms and self.source is None:
            self.k_norm = parts.norm("k_norm", heads.features)

    def _add_inputs(self, parts: Parts, hidden_size: int, key_size: int) -> None:
        self.q_proj = parts.linear("q_proj", self.width, hidden_size)
        self.k_proj = parts.linear("k_proj", key_size, hidden_size)
        self.v_proj = parts.linear("v_proj", key_size, hidden_size)

    def inputs(self, x: Array, rotation: Rotation) -> tuple[tuple[Array, ...], Array | None]:
        """Returns the queries, the keys and the values, and any gate for `output`."""
        query, key, value = map(self._by_head, project(x, self.q_proj, self.k_proj, self.v_proj))
        if self.has_norms:
            query, key = self.q_norm(query), self.k_norm(key)
        return (rotate(query, rotation), rotate(key, rotation), value), None

    def sink_scores(self) -> Array | None:
        """Returns the `sinks` of `attend`, if it has any."""
        return None

    def output(self, attended: Array, gate: Array | None) -> Array:
        return self.o_proj(attended.reshape(*attended.shape[:-2], -1))

    def _by_head(self, x: Array) -> Array:
        return by_rows(x.reshape(*x.shape[:-1], -1, self.features))


class Layer(nnx.Module):
    """A decoder layer with a norm before each of its halves.

    Its weights are stacked over several layers, until a scan picks one.

    Args:
      modules: `mlp`, and a mixer of tokens: `self_attn`, or `linear_attn` if it is recurrent.
    """

    mlp: Any

    def __init__(self, parts: Parts, hidden_size: int, **modules: nnx.Module) -> None:
        for name, module in modules.items():
            setattr(self, name, module)
        self.input_layernorm = parts.norm("input_layernorm", hidden_size)
        self.post_attention_layernorm = parts.norm("post_attention_layernorm", hidden_size)

    @property
    def is_recurrent(self) -> bool:
        return hasattr(self, "linear_attn")

    @property
    def mixer(self) -> Any:
        return getattr(self, "linear_attn" if self.is_recurrent else "self_attn")

    @property
    def source(self) -> int | None:
        """The number of an earlier layer whose keys and values it uses, if any."""
        return None if self.is_recurrent else self.mixer.source

    @property
    def mlp_width(self) -> int:
        return self.mlp.width

    @property
    def named_widths(self) -> tuple[int, int]:
        """A token's entries in the mixer's result, and about those in all products' results."""
        shapes = [x.weight.shape for _, x in nnx.iter_modules(self) if isinstance(x, Linear)]
        dense = sum(shape[1] for shape in shapes if len(shape) == 3)
        of_experts = 5 * self.mlp_width // 2 if any(len(shape) == 4 for shape in shapes) else 0
        if not self.is_recurrent:
            return self.mixer.width, dense + of_experts
        mixed = self.mixer.out_proj.weight.shape[-1]  # It also keeps two such arrays in float32.
        return mixed, dense + of_experts + 4 * mixed

    def __call__(
        self,
        x: Array,
        rotation: Rotation,
        own_input: Array | None,
        mix: Callable[..., tuple[Array, Kept]],
        run: Callable[..., Any] = operator.call,
    ) -> tuple[Array, Kept, Routing | None]:
        """Returns the layer's output, what `mix` kept, and any routing among experts.

        Args:
          own_input: What the model embeds for this layer alone, if anything.
          mix: Maps the mixer's `inputs` to the mixed tokens, and to whatever it wants kept.
          run: Calls the parts that treat each token alone, perhaps in tiles.
        """
        inputs, gate = run(self._before_mixing, x, rotation)
        mixed, kept = mix(*inputs)
        x, routing = run(self._after_mixing, x, mixed, gate, own_input)
        return x, kept, routing

    def _before_mixing(self, x: Array, rotation: Rotation) -> Any:
        return self.mixer.inputs(self.input_layernorm(x), rotation)

    def _after_mixing(
        self, x: Array, mixed: Array, gate: Array | None, own_input: Array | None
    ) -> tuple[Array, Routing | None]:
        x = by_rows(x + self.mixer.output(mixed, gate))
        change, routing = self.mlp(self.post_attention_layernorm(x))
        return by_rows(x + change), routing
