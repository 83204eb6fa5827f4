"""Gemma 4's tower, whose layers are like its decoder's. Every picture gets about as many tokens."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from maxengine.pretrained.model.families.gemma3 import GemmaLayer
from maxengine.pretrained.model.families.gemma4 import Gemma4Attention
from maxengine.pretrained.model.layers import MLP, Heads
from maxengine.pretrained.model.linear import Linear
from maxengine.pretrained.model.parts import Parts, normalized
from maxengine.pretrained.model.vision import tower
from maxengine.pretrained.model.vision.tower import Tower, Written

_TOKENS = 70, 140, 280, 560, 1120  # The limits that it was trained with.


class Clipped(nnx.Module):
    """A linear layer that may have bounds on its inputs and its outputs."""

    def __init__(self, parts: Parts, outputs: int, inputs: int, has_bounds: bool) -> None:
        self.linear = Linear(parts.param("linear.weight", outputs, inputs))
        names = "input_min", "input_max", "output_min", "output_max"
        self.bounds = nnx.data([parts.array(x) if has_bounds else None for x in names])

    def __call__(self, x: Array) -> Array:
        return jnp.clip(self.linear(jnp.clip(x, *self.bounds[:2])), *self.bounds[2:])


@dataclasses.dataclass(frozen=True)
class _ClippedParts(Parts):
    has_bounds: bool = False

    def linear(self, name: str, outputs: int, inputs: int) -> Any:
        return Clipped(self.under(name), outputs, inputs, self.has_bounds)


class Gemma4Tower(Tower):
    image_processor = "Gemma4ImageProcessorPil"
    paths = "vision_tower", "embed_vision"

    def __init__(self, parts: Parts, config: Any) -> None:
        vision, size = config.vision_config, config.vision_config.hidden_size
        self.epsilon, self.scale = vision.rms_norm_eps, 1.0
        self.theta = vision.rope_parameters["rope_theta"]
        own = dataclasses.replace(parts.under("vision_tower"), epsilon=self.epsilon)
        self.patches = own.linear("patch_embedder.input_proj", size, 3 * vision.patch_size**2)
        places = vision.position_embedding_size
        self.table = own.param("patch_embedder.position_embedding_table", 2, places, size)
        layers = tower.stacked(own, "encoder.layers", vision.num_hidden_layers)
        layers = _ClippedParts(**vars(layers), has_bounds=vision.use_clipped_linears)
        heads = Heads(vision.num_attention_heads, vision.num_key_value_heads, vision.head_dim, 1.0)
        attention = Gemma4Attention(layers.under("self_attn"), size, heads, None, has_values=True)
        mlp = MLP(layers.under("mlp"), size, vision.intermediate_size, vision.hidden_activation)
        self.layers = GemmaLayer(layers, size, mlp=mlp, self_attn=attention)
        names = ("std_bias", "std_scale") if vision.standardize else ()
        self.standard = nnx.data([own.array(name, size) for name in names])
        wide = config.text_config.hidden_size
        self.projection = parts.linear("embed_vision.embedding_projection", wide, size)

    @staticmethod
    def written(config: Any, settings: Any, tokenizer: Any, height: int, width: int) -> Written:
        from transformers.models.gemma4 import image_processing_pil_gemma4 as processing

        patch, side = settings.patch_size, settings.pooling_kernel_size
        most = settings.max_soft_tokens * side**2
        resized = processing.get_aspect_ratio_preserving_size(height, width, patch, most, side)
        rows, columns = (x // (patch * side) for x in resized)
        ids = [
            config.boi_token_id,
            *[config.image_token_id] * (rows * columns),
            config.eoi_token_id,
        ]
        return Written("".join(tokenizer.convert_ids_to_tokens(ids)), rows, columns)

    @staticmethod
    def tiles(config: Any, settings: Any, picture: Any) -> list[np.ndarray]:
        found = settings([picture])
        columns, rows = found["image_position_ids"][0].max(axis=0) + 1
        grid = found["pixel_values"][0, : rows * columns].reshape(rows, columns, -1)
        return [tower.in_blocks(2 * grid - 1, settings.pooling_kernel_size)]

    @staticmethod
    def most_tokens(config: Any, settings: Any) -> int:
        return settings.max_soft_tokens

    @staticmethod
    def limit(config: Any, settings: Any, tokens: int) -> None:
        settings.max_soft_tokens = max((x for x in _TOKENS if x <= tokens), default=_TOKENS[0])

    @staticmethod
    def padded(settings: Any, blocks: int) -> int:
        return settings.max_soft_tokens

    def embed(self, patches: Array, places: Array) -> Array:
        of_columns, of_rows = self.table[...]
        return self.patches(patches) + (of_rows[places[..., 0]] + of_columns[places[..., 1]])

    def rotated(self, x: Array, places: Array) -> Array:
        # Each half of a head is turned by itself. Reordering features changes no score.
        x = x.reshape(*x.shape[:-1], 2, 2, -1).swapaxes(-2, -3).reshape(x.shape)
        return tower.turned_by_places(x, places[..., ::-1], self.theta)

    def finish(self, blocks: Array) -> Array:
        x = jnp.float32(blocks).mean(axis=1) * blocks.shape[-1] ** 0.5
        if self.standard:
            x = (x - self.standard[0]) * self.standard[1]
        return self.projection(normalized(x, self.epsilon).astype(blocks.dtype))
