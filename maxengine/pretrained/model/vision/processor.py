"""A model's tokenizer, its settings for images and its frozen vision tower, as one object."""

import collections
import json
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maxengine._numerics.checks import whole_number
from maxengine.pretrained.model.vision.tower import Tower, Written, in_blocks

SETTINGS_FILES = "preprocessor_config.json", "processor_config.json"
_KEPT_BYTES = 2**28  # Of the latest embeddings, which evaluations and a group's training use again.
_encode = jax.jit(lambda tower, *inputs: tower(*inputs))


class Processor:
    """`model.processor`. Pass it to `chat_batches` and `rollouts` in the place of the tokenizer.

    Attributes:
      image_processor: That of transformers, which resizes pictures. An export has its settings.
      config: That of the whole model, as transformers has it.
      bytes: Those of the tower's weights.
    """

    def __init__(
        self, kind: type[Tower], config: Any, image_processor: Any, vocabulary: Any, dtype: Any
    ) -> None:
        self.kind, self.config, self.image_processor = kind, config, image_processor
        self.dtype, self.bytes, self._vocabulary = jnp.dtype(dtype), 0, vocabulary
        self._tower: Tower | None = None
        self._checksum: int | None = None
        self._as_loaded = json.loads(self.settings)
        self._kept = collections.OrderedDict[object, np.ndarray]()

    def __repr__(self) -> str:
        return f"Processor of a {self.config.model_type}, with {self.image_processor!r}"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Processor":
        return self  # A copy of a model, such as a reference, needs no second tower.

    @property
    def tokenizer(self) -> Any:
        return self._vocabulary.tokenizer

    @property
    def settings(self) -> str:
        """All that decides a picture's pixels and tokens, as JSON."""
        return self.image_processor.to_json_string()

    @property
    def image_id(self) -> int:
        """The id of the tokens whose embeddings are replaced."""
        return self.config.image_token_id

    @property
    def width(self) -> int:
        return self.config.text_config.hidden_size

    @property
    def most_tokens(self) -> int:
        """The most that one picture gets."""
        return self.kind.most_tokens(self.config, self.image_processor)

    def limit(self, tokens: int) -> None:
        """Sets `most_tokens` to this or less, unless the model takes no fewer."""
        if whole_number("tokens", tokens) != self.most_tokens:
            self.kind.limit(self.config, self.image_processor, tokens)

    def written(self, height: int, width: int) -> Written:
        return self.kind.written(self.config, self.image_processor, self.tokenizer, height, width)

    def take_tower(self, tower: Tower | None, checksum: int | None, dtype: Any) -> None:
        self._tower, self._checksum, self.dtype = tower, checksum, jnp.dtype(dtype)

    def take_tower_of(self, other: "Processor") -> None:
        """Lets batches that were made under `nnx.eval_shape` use a model that is loaded later."""
        self.take_tower(other._tower, other._checksum, other.dtype)

    def check_is_like(self, other: "Processor | None") -> None:
        if other is not None and len({self._checksum, other._checksum} - {None}) > 1:
            raise ValueError(
                "These images would be encoded by another model's vision tower. Make the batches "
                "with this model's own processor."
            )

    def embeddings(self, pictures: Mapping[int, Callable[[], Any]]) -> dict[int, np.ndarray]:
        """Returns each picture's, as [tokens, width].

        Args:
          pictures: Under a digest of each, a function that returns it as an RGB image of Pillow's.
        """
        settings, kept = self.settings, self._kept
        found = {x: kept.pop((x, settings)) for x in pictures if (x, settings) in kept}
        with jax.set_mesh(None):  # The device encodes one picture while the host resizes the next.
            started = {x: self._start(read()) for x, read in pictures.items() if x not in found}
        for digest, tiles in started.items():
            found[digest] = np.concatenate([np.asarray(x)[:count] for x, count in tiles])
        kept.update({(digest, settings): x for digest, x in found.items()})
        excess = sum(x.nbytes for x in kept.values()) - _KEPT_BYTES
        while excess > 0:
            excess -= kept.popitem(last=False)[1].nbytes
        return found

    def _start(self, picture: Any) -> list[tuple[jax.Array, int]]:
        if self._tower is None:
            raise ValueError(
                "This model was loaded under eval_shape, so it cannot encode images. For "
                "memory_report, pass batches.shapes()."
            )
        started = []
        for tile in self.kind.tiles(self.config, self.image_processor, picture):
            count, side = len(tile) * tile.shape[1], round(tile.shape[2] ** 0.5)
            grid = np.moveaxis(np.indices((side * len(tile), side * tile.shape[1]), "i4"), 0, -1)
            added = [(0, self.kind.padded(self.image_processor, count) - count), (0, 0), (0, 0)]
            arrays = tile.astype(self.dtype), in_blocks(grid, side)
            inputs = (np.pad(x.reshape(count, side * side, -1), added) for x in arrays)
            started.append((_encode(self._tower, *inputs, count), count))
        return started

    def in_file(self, name: str, stored: bytes) -> bytes:
        """Returns one of the folder's files, with the settings that have been changed since."""
        changed = {
            k: x for k, x in json.loads(self.settings).items() if self._as_loaded.get(k) != x
        }
        whole = json.loads(stored)
        own = whole if name == SETTINGS_FILES[0] else whole.get("image_processor")
        if own is None or not changed:
            return stored
        for older in ("min_pixels", "max_pixels") if "size" in changed else ():
            own.pop(older, None)
        own.update(changed)
        return json.dumps(whole, indent=2).encode()
