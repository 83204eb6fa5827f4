"""A base model's weights: checked against its config, and read straight to their devices."""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from maxengine._sharding.axes import Axes, shards_along
from maxengine.pretrained.model import packed, quantized
from maxengine.pretrained.model.config import Config
from maxengine.pretrained.model.decoder import Decoder
from maxengine.pretrained.model.files import TensorFiles, pieces_of
from maxengine.pretrained.model.parts import Tensor

SCORE = "score.weight"
_LARGEST_ON_THE_HOST = 2**31  # In bytes. The experts of one model can take 36 GiB in one stack.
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
        self.files = TensorFiles(folder, "model", json.loads(config.packing))
        self._quantize, self._mesh = quantize, mesh
        self.files.ignore([name for name in self.files if config.is_unused(name)])
        self.config, self._aliases = _with_its_head(config, self.files)
        Decoder(self.config, self._claim)
        if SCORE in self.files:
            self.files.claim(SCORE, (self.files.shape(SCORE)[0], config.hidden_size))
        self.files.refuse_leftovers()
        embedding = self._aliases.get(_EMBEDDING, _EMBEDDING)
        self._tables = {"embedding": embedding, "head": embedding if self.config.is_tied else _HEAD}
        self.dtype = jnp.dtype(dtype or self.files.dtype(embedding))
        self._mean_row = functools.cache(self._mean_of)

    def _claim(self, tensor: Tensor) -> np.ndarray:
        for name in tensor.names:
            if not self._is_in_pieces(name):
                shape = _swapped(tensor.shape) if tensor.is_transposed else tensor.shape
                self.files.claim(self._aliases.get(name, name), shape)
                continue
            experts, outputs, inputs = tensor.shape
            for pieces in pieces_of(name, experts):
                for piece in pieces:
                    self.files.claim(piece, (outputs // len(pieces), inputs))
        return np.zeros(())

    def _is_in_pieces(self, name: str) -> bool:
        return name not in self.files and pieces_of(name, 1)[0][0] in self.files

    def identity(self) -> dict[str, str]:
        return self.files.identity(sorted({*self._tables.values()}))

    def _mean_of(self, name: str) -> np.ndarray:
        total = sum(block.sum(axis=0, dtype=np.float64) for block in self.files.blocks(name))
        return np.asarray(total / self.files.shape(name)[0]).astype(self.files.dtype(name))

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

    def read(self, tensor: Tensor) -> Any:
        """Reads each device's part by itself, so that no host ever holds more than one."""
        tensor = tensor._replace(name=self._aliases.get(tensor.name, tensor.name))
        # A stack of which the folder has left any layer unquantised keeps those values too.
        is_in_nf4 = all(isinstance(self.files.packed.get(x), packed.NF4) for x in tensor.names)
        kind = self._quantize or ("nf4" if is_in_nf4 else None)
        if kind and tensor.storage == "quantizable":
            return self._read_quantized(kind, tensor)
        dtype = jnp.float32 if tensor.storage == "float32" else self.dtype

        def part(name: str, index: tuple[slice, ...]) -> list[np.ndarray]:
            return [self._part_of(name, tensor, index).astype(dtype, copy=False)]

        return self._on_devices(tensor, tensor.shape, [tensor.shape], part)[0]

    def _part_of(self, name: str, tensor: Tensor, index: tuple[slice, ...]) -> np.ndarray:
        if tensor.is_transposed:
            return self.files.read(name, _swapped(index)).mT
        shape = tensor.shape
        if self._is_in_pieces(name):
            names = [piece for pieces in pieces_of(name, shape[0]) for piece in pieces]
            pieces = self.files.read_all(names, (slice(None), index[2]))
            return np.reshape(pieces, (*shape[:2], -1))[index[:2]]
        if (new := shape[0] - self.files.shape(name)[0]) > 0:  # The rows of new tokens.
            added = np.tile(self._mean_row(name), (new, 1))
            return np.concatenate([self.files.read(name), added])[index]
        return self.files.read(name, index)

    def _read_quantized(self, kind: str, tensor: Tensor) -> Any:
        shapes = quantized.packed_shapes(kind, tensor.shape)
        pieces = quantized.split_as(kind, tensor.shape)
        block = tensor.shape[-1] // pieces[-1]

        def part(name: str, index: tuple[slice, ...]) -> list[np.ndarray]:
            *rows, own = index
            columns = slice(own.start * block, own.stop * block)
            if kind == "nf4" and isinstance(stored := self.files.packed.get(name), packed.NF4):
                codes, scales = stored.as_ours()
                return [codes[*rows, columns.start // 2 : columns.stop // 2], scales[index]]
            if kind == "fp8":  # A row's scale depends on all of its columns.
                columns = slice(0, tensor.shape[-1])
            weight = self._part_of(name, tensor, (*rows, columns))
            flat = weight.reshape(-1, weight.shape[-1])
            codes, scales = quantized.pack(kind, flat, 1 if kind == "fp8" else own.stop - own.start)
            both = codes[:, own] if kind == "fp8" else codes, scales
            return [x.reshape(*weight.shape[:-1], -1) for x in both]

        arrays = self._on_devices(tensor, pieces, shapes, part)
        return quantized.QuantizedWeight(kind, self.dtype, *arrays)

    def _on_devices(
        self,
        tensor: Tensor,
        shape: tuple[int, ...],
        shapes: Sequence[tuple[int, ...]],
        part: Callable[..., list[np.ndarray]],
    ) -> list[Array]:
        """Makes an array of each of `shapes`, split over the mesh as `shape` can be.

        Args:
          part: Takes a tensor's name and slices of `shape`, and returns a part of each.
        """
        layers = tensor.stack

        def parts(given: tuple[slice, ...], device: Any = None) -> list[Array]:
            pairs = zip(given[-len(shape) :], shape, strict=True)
            index = tuple(slice(*x.indices(size)[:2]) for x, size in pairs)
            arrays = (part(name, index) for name in tensor.names)
            found = _stacked(arrays, layers[0], device) if layers else next(arrays)
            return jax.block_until_ready(jax.device_put(found, device))

        if self._mesh is None:
            return parts((slice(None),) * len(shape))
        mesh = self._mesh
        shardings = [NamedSharding(mesh, spec_of(tensor, min(x, shape), mesh)) for x in shapes]
        indices = shardings[0].addressable_devices_indices_map((*layers, *shape))
        shards = [parts(index, device) for device, index in indices.items()]  # type: ignore[arg-type]
        return [
            jax.make_array_from_single_device_arrays((*layers, *full), sharding, list(own))
            for full, sharding, own in zip(
                shapes, shardings, zip(*shards, strict=True), strict=True
            )
        ]

    def replicated(self, x: np.ndarray) -> Array:
        """Places an adapter's array, in float32."""
        x = x.astype(np.float32)
        if self._mesh is None:
            return jnp.asarray(x)
        sharding = NamedSharding(self._mesh, PartitionSpec())
        return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)


def _swapped(x: tuple[Any, ...]) -> tuple[Any, ...]:
    return *x[:-2], x[-1], x[-2]


def _stacked(layers: Iterator[list[np.ndarray]], count: int, device: Any) -> list[Any]:
    """Stacks each of the layers' arrays. A large stack is built on the device."""
    stacks: list[Any] = []
    for index, arrays in enumerate(layers):
        on_host = count * arrays[0].nbytes <= _LARGEST_ON_THE_HOST
        empty = np.empty if on_host else functools.partial(jnp.empty, device=device)
        stacks = stacks or [empty((count, *x.shape), x.dtype) for x in arrays]
        for place, x in enumerate(arrays):
            if on_host:
                stacks[place][index] = x
            else:
                stacks[place] = _with_layer(stacks[place], x, index).block_until_ready()
    return stacks


@functools.partial(jax.jit, donate_argnums=0)
def _with_layer(stack: Array, layer: Array, index: int) -> Array:
    return jax.lax.dynamic_update_index_in_dim(stack, layer, index, axis=0)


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


def spec_of(tensor: Tensor, shape: tuple[int, ...], mesh: Mesh) -> PartitionSpec:
    """Splits a matrix where its size allows. Vectors, layers and experts are not split."""
    spec: list[Any] = [None] * len(tensor.stack + shape)
    if len(shape) != 2 and tensor.storage != "quantizable":
        return PartitionSpec(*spec)
    _, fsdp, model = Axes.of(mesh)
    # These take in what the layers before them have split.
    is_last = not {"o_proj", "out_proj", "down_proj"}.isdisjoint(tensor.name.split("."))
    for place, axes in zip((-2, -1), (fsdp, model) if is_last else (model, fsdp), strict=True):
        if axes and shape[place] % shards_along(axes, mesh) == 0:
            spec[place] = axes
    return PartitionSpec(*spec)
