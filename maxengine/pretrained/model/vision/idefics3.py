"""SmolVLM's tower. A picture is cut into square tiles, which a small copy of all of it follows."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxengine.pretrained.model.parts import Parts
from maxengine.pretrained.model.vision import tower
from maxengine.pretrained.model.vision.tower import Tower, Written

_AROUND = "<fake_token_around_image>"
_MOST_ACROSS = 6  # Its tokenizer can number no more tiles.
_NAMES = tower.Names(
    ("layer_norm1", "layer_norm2"),
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "self_attn.out_proj",
    ("mlp.fc1", "mlp.fc2"),
)


def _side(config: Any) -> int:
    """Returns the tokens along a tile's side."""
    vision = config.vision_config
    return vision.image_size // vision.patch_size // config.scale_factor


def _tiling(settings: Any, height: int, width: int) -> tuple[int, int]:
    """Returns the rows and the columns of tiles, or zeros if the picture is only one.

    transformers' own count rounds otherwise than its resizing does.
    """
    from transformers.models.idefics3 import image_processing_pil_idefics3 as processing

    if settings.do_resize:
        blank = np.broadcast_to(0, (3, height, width))
        height, width = processing.get_resize_output_image_size(blank, settings.size.longest_edge)
    tile, aspect = settings.max_image_size["longest_edge"], width / height
    most = math.ceil(max(height, width) / tile)
    if most == 1 or not settings.do_image_splitting:
        return 0, 0
    if width >= height:
        return math.ceil(int(most * tile / aspect) / tile), most
    return most, math.ceil(int(most * tile * aspect) / tile)


class Idefics3Tower(Tower):
    image_processor = "Idefics3ImageProcessorPil"
    paths = "vision_model", "connector"

    def __init__(self, parts: Parts, config: Any) -> None:
        vision = config.vision_config
        size, patch, heads = vision.hidden_size, vision.patch_size, vision.num_attention_heads
        own = dataclasses.replace(parts.under("vision_model"), epsilon=vision.layer_norm_eps)
        self.side, self.scale = vision.image_size // patch, (size // heads) ** -0.5
        self.patches = tower.with_bias(own, "embeddings.patch_embedding", size, 3, patch, patch)
        self.table = own.param("embeddings.position_embedding.weight", self.side**2, size)
        layers = tower.stacked(own, "encoder.layers", vision.num_hidden_layers)
        self.layers = tower.PlainLayer(layers, _NAMES, vision, heads)
        self.norm = tower.LayerNorm(own.under("post_layernorm"), size)
        shape = config.text_config.hidden_size, size * config.scale_factor**2
        self.connector = parts.linear("connector.modality_projection.proj", *shape)

    @staticmethod
    def written(config: Any, settings: Any, tokenizer: Any, height: int, width: int) -> Written:
        (rows, columns), side = _tiling(settings, height, width), _side(config)
        tile = tokenizer.convert_ids_to_tokens(config.image_token_id) * side**2
        lines = (
            "".join(f"{_AROUND}<row_{row + 1}_col_{x + 1}>{tile}" for x in range(columns)) + "\n"
            for row in range(rows)
        )
        text = "".join(lines) + "\n" * bool(rows) + f"{_AROUND}<global-img>{tile}{_AROUND}"
        return Written(text, side * (rows * columns + 1), side)

    @staticmethod
    def tiles(config: Any, settings: Any, picture: Any) -> list[np.ndarray]:
        [pixels] = settings([[picture]], do_pad=False)["pixel_values"]
        size = config.vision_config.patch_size
        patches = (tower.in_blocks(np.moveaxis(x, 0, -1), size).swapaxes(2, 3) for x in pixels)
        return [tower.in_blocks(x.reshape(*x.shape[:2], -1), config.scale_factor) for x in patches]

    @staticmethod
    def most_tokens(config: Any, settings: Any) -> int:
        return (math.prod(_tiling(settings, 2**12, 2**12)) + 1) * _side(config) ** 2

    @staticmethod
    def limit(config: Any, settings: Any, tokens: int) -> None:
        across = max(math.isqrt(max(tokens // _side(config) ** 2 - 1, 0)), 1)
        settings.size.longest_edge = (
            min(across, _MOST_ACROSS) * settings.max_image_size["longest_edge"]
        )

    @staticmethod
    def padded(settings: Any, blocks: int) -> int:
        return blocks

    def embed(self, patches: Array, places: Array) -> Array:
        # transformers compares fractions in float32, and so puts some patches one place too early.
        step = 1 / self.side
        bounds = np.float32(step + step * np.arange(self.side - 1))
        fractions = np.arange(self.side, dtype=np.float32) * np.float32(step)
        at = jnp.asarray(np.searchsorted(bounds, fractions, side="right"))[places]
        return self.patches(patches) + self.table[...][self.side * at[..., 0] + at[..., 1]]

    def finish(self, blocks: Array) -> Array:
        return self.connector(jax.lax.collapse(self.norm(blocks), 1))
