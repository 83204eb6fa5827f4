"""A base model's weights: checked against its config, and read straight to their devices."""

import dataclasses
import functools
import math
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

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
        self, folder: Path, config: Config, dtype: DTypeLike | None, mesh: Mesh | None
    ) -> None:
        self.files, self._mesh = TensorFiles(folder, "model"), mesh
        self.config, self._aliases = _with_its_head(config, self.files)
        Decoder(self.config, self._claim)
        if SCORE in self.files:
            self.files.claim(SCORE, (1, config.hidden_size))
        self.files.refuse_leftovers()
        embedding = self._aliases.get(_EMBEDDING, _EMBEDDING)
        self._tables = {"embedding": embedding, "head": embedding if self.config.is_tied else _HEAD}
        self._dtype = jnp.dtype(dtype or self.files.dtype(embedding))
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
        return rows.astype(self._dtype).astype(np.float32)

    def read(self, name: str, shape: tuple[int, ...]) -> Array:
        """Reads each device's part by itself, so that no host ever holds more than one."""
        name, layers = self._aliases.get(name, name), self.config.layers
        is_stacked = "{}" in name

        def part(given: tuple[slice, ...]) -> np.ndarray:
            pairs = zip(given[-len(shape) :], shape, strict=True)
            index = tuple(slice(*x.indices(size)[:2]) for x, size in pairs)
            if is_stacked:
                stack = np.empty((layers, *(x.stop - x.start for x in index)), self._dtype)
                for layer in range(layers):
                    stack[layer] = self.files.read(name.format(layer), index)
                return stack
            if (new := shape[0] - self.files.shape(name)[0]) > 0:
                added = np.tile(self._mean_row(name), (new, 1))
                return np.concatenate([self.files.read(name), added])[index].astype(self._dtype)
            return self.files.read(name, index).astype(self._dtype, copy=False)

        if self._mesh is None:
            return jax.device_put(part((slice(None),) * len(shape))).block_until_ready()
        spec = _spec(name, shape, self._mesh)
        sharding = NamedSharding(self._mesh, PartitionSpec(None, *spec) if is_stacked else spec)
        full = (layers, *shape) if is_stacked else shape
        return jax.make_array_from_callback(full, sharding, part).block_until_ready()  # type: ignore[arg-type]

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


def _spec(name: str, shape: tuple[int, ...], mesh: Mesh) -> PartitionSpec:
    """Splits a matrix where its size allows. Vectors are replicated."""
    if len(shape) == 1:
        return PartitionSpec(None)
    tensor = tuple(axis for axis in mesh.axis_names if axis == "model")
    others = tuple(axis for axis in mesh.axis_names if axis != "model")
    # These two take in what the layers before them have split.
    axes = (others, tensor) if "o_proj" in name or "down_proj" in name else (tensor, others)
    fits = [
        size % math.prod(mesh.shape[a] for a in x) == 0 for size, x in zip(shape, axes, strict=True)
    ]
    return PartitionSpec(*(x if x and fit else None for x, fit in zip(axes, fits, strict=True)))
