"""Which families take images, and the making of their processors."""

import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maxengine.pretrained.model.config import Config
from maxengine.pretrained.model.files import read_json
from maxengine.pretrained.model.parts import Parts, Tensor
from maxengine.pretrained.model.vision.gemma4 import Gemma4Tower
from maxengine.pretrained.model.vision.idefics3 import Idefics3Tower
from maxengine.pretrained.model.vision.processor import SETTINGS_FILES, Processor
from maxengine.pretrained.model.vision.qwen3_5 import Qwen3_5Tower
from maxengine.pretrained.model.vision.tower import Tower
from maxengine.pretrained.model.vocabulary import Vocabulary

TOWERS: dict[str, type[Tower]] = {
    "idefics3": Idefics3Tower,
    "qwen3_5": Qwen3_5Tower,
    "qwen3_5_moe": Qwen3_5Tower,
    "gemma4": Gemma4Tower,
}


class NoImages(ValueError):
    """A model cannot be given images."""


def processor_of(
    folders: list[Path], config: Config, vocabulary: Vocabulary, dtype: Any
) -> Processor:
    """Returns one whose tower has no weights yet.

    Args:
      folders: The base's, and then any adapter's, whose settings for images win.
    """
    import transformers

    base = folders[0]
    if config.family not in TOWERS:
        raise NoImages(
            f"{base} has model_type={config.family!r}, for which images are not implemented. Use "
            f"it for text alone, or load one of {list(TOWERS)}."
        )
    whole = transformers.AutoConfig.for_model(**read_json(base / "config.json"))
    found = [x for x in folders if any((x / name).exists() for name in SETTINGS_FILES)]
    needed = {"vision_config": whole.vision_config, "tokenizer": vocabulary.tokenizer}
    for name, x in (needed | {SETTINGS_FILES[0]: found or None}).items():
        if x is None:
            raise NoImages(f"{base} has no {name}, which images need. Save the model's own there.")
    kind = TOWERS[config.family]
    settings = getattr(transformers, kind.image_processor).from_pretrained(found[-1])
    processor, sizes = Processor(kind, whole, settings, vocabulary, dtype), list[int]()

    def count(tensor: Tensor) -> np.ndarray:
        sizes.append((blank := np.broadcast_to(False, tensor.stack + tensor.shape)).size)
        return blank

    kind(_parts(count), whole)
    processor.bytes = sum(sizes) * processor.dtype.itemsize
    return processor


def load_tower(processor: Processor, stored: Mapping[str, np.ndarray], dtype: Any) -> None:
    """Gives a processor its tower, from the tensors that the language model has no use for."""
    named = {"model." + name.removeprefix("model."): x for name, x in stored.items()}
    left = {k: x for k, x in named.items() if k.split(".")[1] in processor.kind.paths}
    checksums = [zlib.crc32(np.float32(x.ravel()[:256]).tobytes()) for _, x in sorted(left.items())]

    def read(tensor: Tensor) -> jax.Array:
        for name in tensor.names:
            if name not in left or left[name].shape != tensor.shape:
                raise ValueError(
                    f"The folder has no tensor {name} of the shape {tensor.shape}, which its "
                    "config implies. Leave images=True out, or download the model again."
                )
        layers = np.stack([left.pop(name) for name in tensor.names], dtype=dtype, casting="unsafe")
        return jnp.asarray(layers if tensor.layers else layers[0])

    tower = processor.kind(_parts(read), processor.config)
    if left:
        raise ValueError(
            f"The folder has the tensor {min(left)} ({len(left)} in all), which the vision tower "
            "would leave out. Whatever it belongs to is not implemented."
        )
    processor.take_tower(tower, hash(tuple(checksums)), dtype)


def _parts(read: Callable[[Tensor], Any]) -> Parts:
    return Parts(read, epsilon=1e-6, offset=0.0, biased=())
