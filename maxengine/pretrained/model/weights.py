"""A base model's weights: checked against its config, and read straight to their devices."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from maxengine.pretrained.model import quantized
from maxengine.pretrained.model.config import Config
from maxengine.pretrained.model.decoder import Decoder
from maxengine.pretrained.model.files import TensorFiles

SCORE = "score.weight"
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Weights:
    """The tensors of a folder. One that is missing, of another shape or left over is refused.

    Attributes:
      config: The folder's, with the head tied as transformers would tie it.
    """

    def __init__(
        self,
        folder: Path,
        config: Config,
        dtype: DTypeLike | None,
        quantize: str | None,
        mesh: Mesh | None,
    ) -> None:
        self.files, self._quantize, self._mesh = TensorFiles(folder, "model"), quantize, mesh
        self.config, self._aliases = _with_its_head(config, self.files)
        Decoder(self.config, self._claim)
        if SCORE in self.files:
            self.files.claim(SCORE, (1, config.hidden_size))
        self.files.refuse_leftovers()
        embedding = self._aliases.get(_EMBEDDING, _EMBEDDING)
        self._tables = {"embedding": embedding, "head": embedding if self.config.is_tied else _HEAD}
        self.dtype = jnp.dtype(dtype or self.files.dtype(embedding))
        self._mean_row = functools.cache(self._mean_of)

    def _claim(self, name: str, shape: tuple[int, ...]) -> Array:
        for index in range(self.config.layers if "{}" in name else 1):
            self.files.claim(self._aliases.get(name, name).format(index), shape)
        return np.zeros(())  # type: ignore[return-value]

    def identity(self) -> dict[str, str]:
        return self.files.identity(sorted({*self._tables.values()}))

    def _mean_of(self, name: str) -> np.ndarray:
        total = sum(block.sum(axis=0, dtype=np.float64) for block in self.files.blocks(name))
        return np.asarray(total / self.config.vocab_size).astype(self.files.dtype(name))

    def rows_of(self, table: str) -> Callable[[list[int]], np.ndarray]:
        """Returns a function that reads rows of the "embedding" or the "head", in float32.

        A row beyond the file's is the mean of all, so a new token starts as an average one.
        """
        name, size = self._tables[table], self.config.vocab_size

        def read(ids: list[int]) -> np.ndarray:
            rows = self.files.read_rows(name, [min(id_, size - 1) for id_ in ids])
            if max(ids) >= size:
                rows[np.array(ids) >= size] = self._mean_row(name)
            return rows.astype(np.float32)

        return read

    def as_loaded(self, rows: np.ndarray) -> np.ndarray:
        return rows.astype(self.dtype).astype(np.float32)

    def read(self, name: str, shape: tuple[int, ...]) -> Any:
        """Reads each device's part by itself, so that no host ever holds more than one."""
        name = self._aliases.get(name, name)
        if self._quantize and is_quantized(name):
            return self._read_quantized(self._quantize, name, shape)

        def part(tensor: str, index: tuple[slice, ...]) -> list[np.ndarray]:
            if (new := shape[0] - self.files.shape(tensor)[0]) > 0:
                added = np.tile(self._mean_row(tensor), (new, 1))
                return [np.concatenate([self.files.read(tensor), added])[index].astype(self.dtype)]
            return [self.files.read(tensor, index).astype(self.dtype, copy=False)]

        return self._on_devices(name, [shape], part)[0]

    def _read_quantized(self, kind: str, name: str, shape: tuple[int, ...]) -> Any:
        shapes = quantized.packed_shapes(kind, shape)
        block = shape[1] // shapes[1][1]

        def part(tensor: str, index: tuple[slice, ...]) -> list[np.ndarray]:
            rows, blocks = index
            weight = self.files.read(
                tensor, (rows, slice(blocks.start * block, blocks.stop * block))
            )
            return list(quantized.pack(kind, weight, blocks.stop - blocks.start))

        return quantized.QuantizedWeight(kind, self.dtype, *self._on_devices(name, shapes, part))

    def _on_devices(
        self, name: str, shapes: Sequence[tuple[int, ...]], part: Callable[..., list[np.ndarray]]
    ) -> list[Array]:
        """Makes an array of each shape, split over the mesh as the last can be.

        Args:
          part: Takes a tensor's name and slices of the last shape, and returns a part of each.
        """
        layers, shape = (self.config.layers,) * ("{}" in name), shapes[-1]

        def parts(given: tuple[slice, ...]) -> list[np.ndarray]:
            pairs = zip(given[-len(shape) :], shape, strict=True)
            index = tuple(slice(*x.indices(size)[:2]) for x, size in pairs)
            if not layers:
                return part(name, index)
            stacks: list[np.ndarray] = []
            for layer in range(*layers):
                arrays = part(name.format(layer), index)
                stacks = stacks or [np.empty((*layers, *x.shape), x.dtype) for x in arrays]
                for stack, x in zip(stacks, arrays, strict=True):
                    stack[layer] = x
            return stacks

        if self._mesh is None:
            return jax.block_until_ready(jax.device_put(parts((slice(None),) * len(shape))))
        sharding = NamedSharding(self._mesh, spec_of(name, shape, self._mesh))
        indices = sharding.addressable_devices_indices_map((*layers, *shape))
        shards = [jax.block_until_ready(jax.device_put(parts(x), on)) for on, x in indices.items()]  # type: ignore[arg-type]
        return [
            jax.make_array_from_single_device_arrays((*layers, *full), sharding, list(own))
            for full, own in zip(shapes, zip(*shards, strict=True), strict=True)
        ]

    def replicated(self, x: np.ndarray) -> Array:
        """Places an adapter's array, in float32."""
        x = x.astype(np.float32)
        if self._mesh is None:
            return jnp.asarray(x)
        sharding = NamedSharding(self._mesh, PartitionSpec())
        return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)


def _with_its_head(config: Config, files: TensorFiles) -> tuple[Config, dict[str, str]]:
    """Ties the head as transformers does. Also returns which tensors stand for missing ones."""
    if not config.is_tied and _HEAD not in files and SCORE in files:  # A reward model has none.
        return dataclasses.replace(config, is_tied=True), {}
    if not config.is_tied or _HEAD not in files:
        return config, {}
    if _EMBEDDING not in files:
        return config, {_EMBEDDING: _HEAD}
    if not files.are_equal(_EMBEDDING, _HEAD):
        return dataclasses.replace(config, is_tied=False), {}
    files.claim(_HEAD, files.shape(_EMBEDDING))
    return config, {}


def is_quantized(name: str) -> bool:
    """The embedding, the head, the norms and the biases keep the model's dtype."""
    return name.endswith("_proj.weight")


def spec_of(name: str, shape: tuple[int, ...], mesh: Mesh) -> PartitionSpec:
    """Splits a matrix where its size allows. Vectors and the axis of layers are not split."""
    layers = [None] * ("{}" in name)
    if len(shape) == 1:
        return PartitionSpec(*layers, None)
    tensor = tuple(axis for axis in mesh.axis_names if axis == "model")
    others = tuple(axis for axis in mesh.axis_names if axis != "model")
    # These two take in what the layers before them have split.
    axes = (others, tensor) if "o_proj" in name or "down_proj" in name else (tensor, others)
    fits = [
        size % math.prod(mesh.shape[a] for a in x) == 0 for size, x in zip(shape, axes, strict=True)
    ]
    entries = (x if x and fit else None for x, fit in zip(axes, fits, strict=True))
    return PartitionSpec(*layers, *entries)
