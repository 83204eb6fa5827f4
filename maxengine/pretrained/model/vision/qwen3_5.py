"""Qwen3.5's tower. A picture keeps about its own size, up to a number of pixels."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxengine.pretrained.model.layers import ACTIVATIONS
from maxengine.pretrained.model.parts import Parts
from maxengine.pretrained.model.vision import tower
from maxengine.pretrained.model.vision.tower import Tower, Written

_NAMES = tower.Names(
    ("norm1", "norm2"), ("attn.qkv",), "attn.proj", ("mlp.linear_fc1", "mlp.linear_fc2")
)


class Qwen3_5Tower(Tower):
    image_processor = "Qwen2VLImageProcessorPil"
    paths = ("visual",)
    has_short_positions = True

    def __init__(self, parts: Parts, config: Any) -> None:
        vision, parts = config.vision_config, parts.under("visual")
        size, patch, heads = vision.hidden_size, vision.patch_size, vision.num_heads
        self.theta, self.scale = vision.rope_parameters["rope_theta"], (size // heads) ** -0.5
        kernel = 3, vision.temporal_patch_size, patch, patch
        self.patches = tower.with_bias(parts, "patch_embed.proj", size, *kernel)
        self.table = parts.param("pos_embed.weight", vision.num_position_embeddings, size)
        layers = tower.stacked(parts, "blocks", vision.depth)
        self.layers = tower.PlainLayer(layers, _NAMES, vision, heads)
        self.norm = tower.LayerNorm(parts.under("merger.norm"), size)
        wide = size * vision.spatial_merge_size**2
        self.first = tower.with_bias(parts, "merger.linear_fc1", wide, wide)
        self.second = tower.with_bias(parts, "merger.linear_fc2", vision.out_hidden_size, wide)

    @staticmethod
    def written(config: Any, settings: Any, tokenizer: Any, height: int, width: int) -> Written:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        side, bounds = settings.patch_size * settings.merge_size, settings.size
        resized = smart_resize(height, width, side, bounds.shortest_edge, bounds.longest_edge)
        rows, columns = (x // side for x in resized)
        token = tokenizer.convert_ids_to_tokens(config.image_token_id)
        return Written(token * rows * columns, rows, columns)

    @staticmethod
    def tiles(config: Any, settings: Any, picture: Any) -> list[np.ndarray]:
        found, side = settings([picture]), settings.merge_size
        [(_, rows, columns)] = found["image_grid_thw"] // side
        return [found["pixel_values"].reshape(rows, columns, side * side, -1)]

    @staticmethod
    def most_tokens(config: Any, settings: Any) -> int:
        return settings.size.longest_edge // (settings.patch_size * settings.merge_size) ** 2

    @staticmethod
    def limit(config: Any, settings: Any, tokens: int) -> None:
        size, pixels = settings.size, tokens * (settings.patch_size * settings.merge_size) ** 2
        size.longest_edge = pixels
        size.shortest_edge = min(size.shortest_edge, pixels // 4)  # Enlarging rounds upwards.

    def embed(self, patches: Array, places: Array) -> Array:
        """The table of places is square, and is stretched over the picture."""
        side, x = math.isqrt(self.table.shape[0]), self.patches(patches)
        exact = places * (side - 1) / jnp.maximum(places.max(axis=1), 1)
        added = jnp.zeros_like(x, jnp.float32)
        for corner in itertools.product((0, 1), repeat=2):
            at = jnp.floor(exact) + np.array(corner)
            weight, at = (1 - abs(exact - at)).prod(axis=-1), jnp.int32(jnp.minimum(at, side - 1))
            added += weight[..., None] * self.table[...][side * at[..., 0] + at[..., 1]]
        return x + added.astype(x.dtype)

    def rotated(self, x: Array, places: Array) -> Array:
        return tower.turned_by_places(x, places, self.theta)

    def finish(self, blocks: Array) -> Array:
        return self.second(ACTIVATIONS["gelu"](self.first(jax.lax.collapse(self.norm(blocks), 1))))
