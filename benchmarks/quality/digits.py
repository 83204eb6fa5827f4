"""A BatchNorm CNN on scikit-learn's digits, for the benchmarks of the guards."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits

from maxengine import Engine

STEPS = 1350
Batch = dict[str, np.ndarray]

_images, _labels = load_digits(return_X_y=True)
_order = np.random.default_rng(0).permutation(len(_labels))
_all = {"x": np.float32(_images[_order] / 16).reshape(-1, 8, 8, 1), "y": _labels[_order]}
TRAINING, HELD_OUT = ({key: x[part] for key, x in _all.items()} for part in np.s_[:1440, 1440:])


class CNN(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.first, self.second = (
            nnx.Conv(1, 16, (3, 3), rngs=rngs),
            nnx.Conv(16, 32, (3, 3), 2, rngs=rngs),
        )
        self.first_norm, self.second_norm = (
            nnx.BatchNorm(16, rngs=rngs),
            nnx.BatchNorm(32, rngs=rngs),
        )
        self.head = nnx.Linear(32 * 4 * 4, 10, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nnx.relu(self.first_norm(self.first(x)))
        return self.head(nnx.relu(self.second_norm(self.second(x))).reshape(len(x), -1))


def loss(model: CNN, batch: Batch) -> tuple[jax.Array, dict[str, jax.Array]]:
    logits = model(batch["x"])  # type: ignore[arg-type]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"])
    return losses.mean(), {"accuracy": (logits.argmax(axis=-1) == batch["y"]).mean()}


def make_engine(seed: int, **options: Any) -> Engine[CNN]:
    return Engine(CNN(nnx.Rngs(seed)), optax.adamw(3e-3), loss, clip_norm=1.0, **options)


def batches(seed: int, scaled: float = 0.0) -> Iterator[Batch]:
    """Yields batches of 32 rows. A share of them, after the tenth, was not divided by 255."""
    rng = np.random.default_rng(seed)
    for step in range(STEPS):
        rows, factor = rng.choice(1440, 32, replace=False), 255 if rng.random() < scaled else 1
        yield {"x": TRAINING["x"][rows] * (factor if step >= 10 else 1), "y": TRAINING["y"][rows]}
