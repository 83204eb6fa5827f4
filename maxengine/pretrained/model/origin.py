"""All that an export needs of a model's folder. It is read once, by `load`."""

import json
import zlib
from pathlib import Path
from typing import Any

import jax
from flax import nnx

from maxengine._checkpoint.arrays import digests
from maxengine._state.parts import Part
from maxengine.pretrained.model.files import TensorFiles

PROCESSOR_FILES = "*processor_config.json"
_CARRIED = "config.json", "generation_config.json", "tokenizer.model", PROCESSOR_FILES


class Origin:
    """Where a model came from. The folder may be edited or deleted while the model trains.

    Attributes:
      name: What an adapter names as its base.
      revision: The commit of that name, if it was downloaded.
      folder: Where it was read.
      identity: Checksums of its files' tensors, whatever dtype they are loaded in.
      files: The contents of the small files that an export starts from, by name.
      stored_names: The name that each tensor has in the files, by its name in the model.
      unused: The tensors that the language model has no use for, such as a vision tower's.
      shapes: That of each array of the model as it was loaded, by its path.
      checksum: Of the base under any adapters, which shows whether that has been trained.
      is_tuned_on_images: Whether an adapter has brought its own settings for images.
      quantize: As it was given to `load`. The folder may be quantised without that.
      loaded_as: A checksum of all weights that were read, by which a run knows its model.
    """

    def __init__(
        self,
        name: str,
        revision: str | None,
        tensors: TensorFiles,
        identity: dict[str, str],
        model: Part,
        loaded_as: int,
        quantize: str | None,
    ) -> None:
        self.name, self.revision, self.folder = name, revision, tensors.folder
        self.identity, self._stamps = identity, _stamps_in(self.folder)
        paths = (path for pattern in _CARRIED for path in self.folder.glob(pattern))
        self.files = {path.name: path.read_bytes() for path in paths}
        self.stored_names, self.unused = tensors.stored_names, tensors.read_ignored()
        self.shapes, self.checksum = shapes_of(model), checksum_of_base(model)
        self.loaded_as, self.quantize = loaded_as, quantize
        self.is_tuned_on_images = False

    def settings(self, file: str) -> dict[str, Any]:
        return json.loads(self.files.get(file, "{}"))

    @property
    def has_changed(self) -> bool:
        """Whether a local folder's config or weights have been written or removed since."""
        return self.revision is None and _stamps_in(self.folder) != self._stamps


def _stamps_in(folder: Path) -> dict[str, tuple[int, int]]:
    paths = [*folder.glob("config.json"), *folder.glob("model*.safetensors")]
    return {x.name: (x.stat().st_size, x.stat().st_mtime_ns) for x in paths if x.exists()}


def shapes_of(model: nnx.Module) -> dict[tuple[Any, ...], tuple[int, ...]]:
    state = nnx.to_flat_state(nnx.state(model, nnx.Not(nnx.Any(nnx.RngState, nnx.Intermediate))))
    return {path: getattr(x, "shape", ()) for path, x in state}


def checksum_of_base(model: Part) -> int:
    return checksum_of(model, nnx.filterlib.PathIn(*model.frozen_paths))


def checksum_of(model: nnx.Module, wanted: nnx.filterlib.Filter) -> int:
    """Returns a checksum of these weights, however they are sharded."""
    found = digests(jax.tree.leaves(nnx.state(model, wanted)))
    return zlib.crc32(repr([x.checksum for x in found]).encode())
