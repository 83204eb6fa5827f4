"""Trains, saves and restores with an installed maxengine and none of its extras."""

import importlib.resources
import sys
import tempfile

import numpy as np
import optax
from flax import nnx

import maxengine
import maxengine.callbacks
from maxengine.post_training import SFTEngine


def build() -> SFTEngine:
    return SFTEngine(nnx.Embed(8, 8, rngs=nnx.Rngs(0)), optax.adam(0.1), clip_norm=1.0)


assert maxengine.__file__.startswith(sys.prefix), maxengine.__file__
assert importlib.resources.files("maxengine").joinpath("py.typed").is_file()
batch = {"tokens": np.arange(8)[None], "loss_mask": np.ones((1, 8), bool)}
with tempfile.TemporaryDirectory() as directory:
    history = build().fit([batch] * 50, checkpoints=maxengine.Checkpoints(directory, every=50))
    restored = build()
    restored.restore(directory)
assert restored.evaluate([batch])["loss"] < history["loss"][0] / 10
print(f"Trained with the package in {sys.prefix}: {history!r}")
