"""One vision transformer for all families. Each is a subclass, which names and adds its parts.

Every family makes one token of a square block of patches. The patches are given block by block,
each with its place, so that one program serves all pictures with about as many.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from maxengine._numerics.sizes import two_in_a_doubling
from maxengine.pretrained.model import rotary
from maxengine.pretrained.model.attention import Layout, attend
from maxengine.pretrained.model.config import NO_WINDOW
from maxengine.pretrained.model.layers import ACTIVATIONS
from maxengine.pretrained.model.linear import Linear
from maxengine.pretrained.model.parts import Parts, normalized

NO_ROTATION = rotary.Rotation(*np.zeros((2, 0), np.float32))  # type: ignore[arg-type]


class Written(NamedTuple):
    """How a picture stands in a text.

    Attributes:
      text: What replaces the chat template's one image token.
      rows, columns: Of its embeddings. If it is cut into tiles, they follow one below the other.
    """

    text: str
    rows: int
    columns: int


class Tower(nnx.Module):
    """A frozen vision transformer, and the layers that lead from it to the language model.

    Its static methods need no weights. Their `config` is that of the whole model, and `settings` is
    transformers' image processor.

    Attributes:
      image_processor: The name of the latter's class.
      paths: The first parts of the names of its tensors.
      has_short_positions: Whether a picture takes only as many positions as its longer side.
      layers: Stacked along a first axis, and called as a decoder's `Layer` is.
      scale: The factor on the scores of attention.
    """

    image_processor: ClassVar[str]
    paths: ClassVar[tuple[str, ...]]
    has_short_positions: ClassVar[bool] = False
    layers: Any
    scale: float

    @abc.abstractmethod
    def __init__(self, parts: Parts, config: Any) -> None: ...

    @staticmethod
    @abc.abstractmethod
    def written(config: Any, settings: Any, tokenizer: Any, height: int, width: int) -> Written:
        """Says how a picture of this many pixels is written."""

    @staticmethod
    @abc.abstractmethod
    def tiles(config: Any, settings: Any, picture: Any) -> list[np.ndarray]:
        """Returns the parts of a picture that are encoded apart, each as `in_blocks` does."""

    @staticmethod
    @abc.abstractmethod
    def most_tokens(config: Any, settings: Any) -> int:
        """Returns the most that a picture gets under these settings."""

    @staticmethod
    @abc.abstractmethod
    def limit(config: Any, settings: Any, tokens: int) -> None:
        """Edits the settings so that no picture gets more tokens, or else the fewest it can."""

    @staticmethod
    def padded(settings: Any, blocks: int) -> int:
        """Returns how many blocks the program for a tile of this many takes."""
        return two_in_a_doubling(blocks, 16)

    @abc.abstractmethod
    def embed(self, patches: Array, places: Array) -> Array:
        """Returns the first layer's input. `places` has each patch's row and column."""

    def rotated(self, x: Array, places: Array) -> Array:
        """Turns queries or keys by their places."""
        return x

    @abc.abstractmethod
    def finish(self, blocks: Array) -> Array:
        """Maps the last layer's output, as [blocks, patches in one, width], to the embeddings."""

    def __call__(self, blocks: Array, places: Array, count: Array) -> Array:
        """Encodes one tile, of which only the first `count` blocks are real."""
        patches, places = (jax.lax.collapse(x, 0, 2)[None] for x in (blocks, places))
        numbers, real = jnp.arange(patches.shape[1])[None], count * blocks.shape[1]
        ends = jnp.maximum(real, numbers + 1)
        layout = Layout(numbers, ends, 0 * numbers, numbers >= real, reach=ends - 1)

        def mix(query: Array, key: Array, value: Array) -> tuple[Array, None]:
            query, key = self.rotated(query, places), self.rotated(key, places)
            return attend(query, key, value, layout, jnp.int32(NO_WINDOW), self.scale), None

        def through(x: Array, layer: Any) -> tuple[Array, None]:
            return layer(x, NO_ROTATION, None, mix)[0], None

        x, _ = jax.lax.scan(through, self.embed(patches, places), self.layers)
        return self.finish(x.reshape(*blocks.shape[:2], -1))


def in_blocks(grid: np.ndarray, side: int) -> np.ndarray:
    """Turns [rows, columns, size] into [rows / side, columns / side, side * side, size]."""
    rows, columns = len(grid) // side, grid.shape[1] // side
    blocks = grid[: rows * side, : columns * side].reshape(rows, side, columns, side, -1)
    return blocks.swapaxes(1, 2).reshape(rows, columns, side * side, -1)


def turned_by_places(x: Array, places: Array, theta: float) -> Array:
    """Turns half of the pairs of features by each of the two axes of `places`."""
    frequencies = rotary.frequencies(
        {"rope_type": "default", "rope_theta": theta}, x.shape[-1] // 2
    )
    angles = jax.lax.collapse(places[..., None] * frequencies, places.ndim - 1)
    return rotary.rotate(x, rotary.Rotation(jnp.cos(angles), jnp.sin(angles)))


def stacked(parts: Parts, name: str, count: int) -> Parts:
    return dataclasses.replace(parts.under(name + ".{}"), layers=range(count))


def with_bias(parts: Parts, name: str, outputs: int, *inputs: int) -> Linear:
    """A convolution over whole patches is such a layer too, once its `inputs` are one axis."""
    weight = parts.array(f"{name}.weight", outputs, *inputs)
    weight = weight.reshape(*weight.shape[: -len(inputs)], -1)
    return Linear(nnx.Param(weight), parts.param(f"{name}.bias", outputs))


class LayerNorm(nnx.Module):
    def __init__(self, parts: Parts, size: int) -> None:
        self.weight, self.bias = parts.param("weight", size), parts.param("bias", size)
        self.epsilon = parts.epsilon

    def __call__(self, x: Array) -> Array:
        centred = jnp.float32(x) - jnp.float32(x).mean(axis=-1, keepdims=True)
        scaled = normalized(centred, self.epsilon) * self.weight[...] + self.bias[...]
        return scaled.astype(x.dtype)


class Names(NamedTuple):
    """Those of a `PlainLayer`'s parts. Queries, keys and values have one projection, or three."""

    norms: tuple[str, str]
    inputs: tuple[str, ...]
    output: str
    mlp: tuple[str, str]


class PlainLayer(nnx.Module):
    """The original layer of a vision transformer, with biases and no gate."""

    def __init__(self, parts: Parts, names: Names, config: Any, heads: int) -> None:
        size, inner = config.hidden_size, config.intermediate_size
        self.heads, self.activation = heads, config.hidden_act
        self.norms = nnx.List([LayerNorm(parts.under(x), size) for x in names.norms])
        each = 3 * size // len(names.inputs)
        self.inputs = nnx.List([with_bias(parts, x, each, size) for x in names.inputs])
        self.output = with_bias(parts, names.output, size, size)
        self.up = with_bias(parts, names.mlp[0], inner, size)
        self.down = with_bias(parts, names.mlp[1], size, inner)

    def __call__(
        self, x: Array, rotation: Any, own_input: None, mix: Callable[..., Any]
    ) -> tuple[Array]:
        normed = self.norms[0](x)
        parts = (
            y for layer in self.inputs for y in jnp.split(layer(normed), 3 // len(self.inputs), -1)
        )
        mixed, _ = mix(*(y.reshape(*x.shape[:2], self.heads, -1) for y in parts))
        x += self.output(mixed.reshape(x.shape))
        return (x + self.down(ACTIVATIONS[self.activation](self.up(self.norms[1](x)))),)
