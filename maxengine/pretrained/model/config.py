"""What a model's config.json says, and how a family turns that into layers."""

import dataclasses
import functools
import json
from collections.abc import Hashable, Iterator
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from maxengine._forest import Forest
from maxengine.pretrained.model import rotary
from maxengine.pretrained.model.layers import ACTIVATIONS, MLP, Attention, Heads, Layer
from maxengine.pretrained.model.parts import Parts

FULL, SLIDING = "full_attention", "sliding_attention"
ATTENTION = "q_proj", "k_proj", "v_proj", "o_proj"
NO_WINDOW = 2**30
_parsed = functools.lru_cache(64)(json.loads)


class Unsupported(NamedTuple):
    """A setting whose value is not implemented, and the values that are, if there is a list."""

    name: str
    value: object
    supported: object = None


class Constants(NamedTuple):
    """What may differ between the layers of a stack besides weights, with an entry for each.

    Attributes:
      window: How many positions back a layer sees, its own included.
      frequencies, gain: Those of its rotary embedding.
    """

    number: Any
    window: Any
    frequencies: Any
    gain: Any

    def rotation(self, positions: Array) -> rotary.Rotation:
        """Returns one layer's rotation. `positions` ends with an axis of 1, or of frequencies."""
        angles = positions * self.frequencies
        return rotary.Rotation(self.gain * jnp.cos(angles), self.gain * jnp.sin(angles))


@dataclasses.dataclass(frozen=True)
class Config:
    """A decoder's shape and switches. Each family is a subclass, which overrides what it changes.

    Attributes:
      family: The folder's `model_type`.
      settings: The language model's config, as JSON, with transformers' defaults filled in.
      is_multimodal: Whether the language model is only one part of the folder's model.
      end_tokens: The ids at which the folder says that an answer ends.
      dtype: The one that the folder says its weights have.
      packing: Its `quantization_config`, as JSON.
      architecture: How the names of transformers' classes start.
      norm_offset: What is added to the weights of the norms.
      has_head_norms: Whether each head's queries and keys are normalised.
      layer_types: The entries that the config's list of this name may have.
      other_parts: The modules for images, sound or drafts, which are only carried into exports.
      text_path: Where transformers keeps the language model, if that is only one part.
      transposed: As for `Parts`.
    """

    family: str
    settings: str = dataclasses.field(repr=False)
    is_multimodal: bool
    vocab_size: int
    is_tied: bool
    end_tokens: tuple[int, ...]
    dtype: str
    packing: str = dataclasses.field(default="null", repr=False)

    architecture: ClassVar[str]
    activation_key: ClassVar[str] = "hidden_act"
    norm_offset: ClassVar[float] = 0.0
    has_head_norms: ClassVar[bool] = False
    layer_types: ClassVar[tuple[str, ...]] = FULL, SLIDING
    other_parts: ClassVar[tuple[str, ...]] = ()
    text_path: ClassVar[str] = "model.language_model"
    transposed: ClassVar[tuple[str, ...]] = ()

    @property
    def given(self) -> dict[str, Any]:
        return _parsed(self.settings)

    @property
    def is_in_nf4(self) -> bool:
        """Whether the folder holds matrices as `quantize="nf4"` stores them."""
        return (json.loads(self.packing) or {}).get("quant_method") == "bitsandbytes"

    @property
    def hidden_size(self) -> int:
        return self.given["hidden_size"]

    @property
    def layers(self) -> int:
        return self.given["num_hidden_layers"]

    @property
    def activation(self) -> str:
        return self.given[self.activation_key]

    @property
    def positions(self) -> int:
        """The length of the longest text that it was made for."""
        named = self.given["max_position_embeddings"]
        # A config with a rotary embedding for each type of layer names the stretched length.
        is_by_type = "rope_type" not in self.given["rope_parameters"]
        return named if is_by_type else rotary.longest(self.rope(0), named)

    @property
    def embedding_scale(self) -> float:
        return 1.0

    @property
    def soft_cap(self) -> float | None:
        """The bound on the logits, if any."""
        return None

    @property
    def balancing_weight(self) -> float:
        """The factor on the loss that balances the experts."""
        return self.given.get("router_aux_loss_coef") or 0.0

    @property
    def biased(self) -> tuple[str, ...]:
        """The names of the linear layers that have a bias."""
        return ATTENTION if self.given["attention_bias"] else ()

    def is_unused(self, tensor: str) -> bool:
        """Returns whether the language model has no use for a tensor that its folder may hold."""
        return tensor.removeprefix("model.").partition(".")[0] in self.other_parts

    def layer_type(self, number: int) -> str:
        return self.given["layer_types"][number]

    def kind(self, number: int) -> Hashable:
        """Returns what decides a layer's tensors and code. Layers of one kind can be stacked."""
        return None

    def layer(self, parts: Parts, number: int) -> Layer:
        """Makes a stack of layers of the same kind as this one."""
        # The largest first, while there is most room for a tensor on its way to the device.
        mlp = self.mlp(parts.under("mlp"), number)
        attention = self.attention(parts.under("self_attn"), number)
        return Layer(parts, self.hidden_size, mlp=mlp, self_attn=attention)

    def mlp(self, parts: Parts, number: int) -> nnx.Module:
        return MLP(parts, self.hidden_size, self.given["intermediate_size"], self.activation)

    def attention(self, parts: Parts, number: int) -> Attention:
        return Attention(parts, self.hidden_size, self.heads(number), self.has_head_norms)

    def layer_inputs(self, parts: Parts) -> nnx.Module | None:
        """Makes the module that gives each layer an input of its own, if the family has one."""
        return None

    def heads(self, number: int) -> Heads:
        queries = self.given["num_attention_heads"]
        features = self.given.get("head_dim") or self.hidden_size // queries
        return Heads(queries, self.given["num_key_value_heads"], features, features**-0.5)

    def rope(self, number: int) -> rotary.Rope:
        ropes = self.given["rope_parameters"]
        rope = {"partial_rotary_factor": self.given.get("partial_rotary_factor") or 1}
        rope |= ropes.get(self.layer_type(number), ropes)
        rope["truncate"] = ropes.get("truncate", True)  # transformers reads it only there.
        if rope.get("rope_type") == "yarn" and rope.get("factor") is None:
            original = rope["original_max_position_embeddings"]
            rope["factor"] = self.given["max_position_embeddings"] / original
        return rope

    def turned_features(self, number: int) -> int:
        """Returns how many of a head's features the rotary embedding spans."""
        return self.heads(number).features

    def turning(self, number: int) -> tuple[np.ndarray, float]:
        """Returns a layer's frequencies and its gain."""
        rope = self.rope(number)
        return rotary.frequencies(rope, self.turned_features(number)), rotary.gain(rope)

    def turned_positions(self, forest: Forest) -> Array:
        """Returns the argument of `Constants.rotation`."""
        return forest.positions[..., None]

    def constants(self, numbers: range) -> Constants:
        frequencies, gains = zip(*map(self.turning, numbers), strict=True)
        is_sliding = [self.layer_type(number) == SLIDING for number in numbers]
        windows = [self.given["sliding_window"] if x else NO_WINDOW for x in is_sliding]
        integers = (np.array(x, np.int32) for x in (numbers, windows))
        return Constants(*integers, np.array(frequencies, "f4"), np.array(gains, "f4"))  # type: ignore[call-arg]

    def unsupported(self) -> Iterator[Unsupported]:
        """Yields the settings with which transformers would compute something else."""
        given = self.given
        for name in "attention_dropout", "attn_logit_softcapping", "rope_interleaved":
            if given.get(name):
                yield Unsupported(name, given[name])
        if given.get("use_bidirectional_attention") not in (None, False, "vision"):
            yield Unsupported("use_bidirectional_attention", given["use_bidirectional_attention"])
        if self.activation not in ACTIVATIONS:
            yield Unsupported(self.activation_key, self.activation, list(ACTIVATIONS))
        if overrides := self.unsupported_overrides():
            yield Unsupported("per_layer_config", overrides)
        for number in range(self.layers):
            type_ = self.layer_type(number)
            if type_ not in self.layer_types or (type_ == SLIDING and not given["sliding_window"]):
                yield Unsupported("layer_types", type_)
            rope, features = self.rope(number), self.heads(number).features
            if "rope_theta" not in rope:  # Gemma 4 does not merge this into its own parameters.
                yield Unsupported("rope_scaling", given["rope_parameters"])
            if rope["rope_type"] not in rotary.SCALINGS:
                yield Unsupported("rope_type", rope["rope_type"], list(rotary.SCALINGS))
            share = 1 if rope["rope_type"] == "proportional" else rope["partial_rotary_factor"]
            if int(share * features) != self.turned_features(number):
                yield Unsupported("partial_rotary_factor", rope["partial_rotary_factor"])

    def unsupported_overrides(self) -> list[str]:
        """Returns the names of the settings that single layers change, and cannot."""
        overrides = self.given.get("per_layer_config") or {}
        return sorted({name for each in overrides.values() for name in each})
