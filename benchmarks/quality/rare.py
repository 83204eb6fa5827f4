"""Whether `skip_spikes` lets a class in one batch of 25 be learned, and still catches noise."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_wine

import digits
from maxengine import Engine
from timing import machine, print_row

STEPS, ROWS, FIRST = 2000, 32, 300  # The rare class and the noise come once the rest is learned.
Task = tuple[np.ndarray, np.ndarray, Callable[[nnx.Rngs], nnx.Module]]


def mlp(inputs: int, outputs: int) -> Callable[[nnx.Rngs], nnx.Module]:
    return lambda rngs: nnx.Sequential(
        nnx.Linear(inputs, 64, rngs=rngs), nnx.relu, nnx.Linear(64, outputs, rngs=rngs)
    )


def tasks() -> dict[str, Task]:
    rng = np.random.default_rng(0)
    parts = digits.TRAINING, digits.HELD_OUT
    images, labels = (np.concatenate([part[key] for part in parts]) for key in "xy")
    classes = rng.integers(6, size=3000)
    blobs = 1.2 * rng.normal(size=(6, 16))[classes] + rng.normal(size=(3000, 16))
    angles, rings = rng.uniform(0, 2 * np.pi, 3000), rng.integers(4, size=3000)
    radii = 1 + rings + 0.08 * rng.normal(size=3000)
    points = radii[:, None] * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    wines, cultivars = load_wine(return_X_y=True)
    wines, order = (wines - wines.mean(0)) / wines.std(0), rng.permutation(len(wines))
    return {
        "Digits": (images, labels, digits.CNN),
        "Gaussian clusters": (blobs, classes, mlp(16, 6)),
        "Wines": (wines[order], cultivars[order], mlp(13, 3)),
        "Rings": (points, rings, mlp(2, 4)),
    }


def run(task: Task, seed: int, skip_spikes: bool, noisy: bool = False) -> list[float]:
    """Returns the shares of rare and of noisy batches that were skipped, and the rare recall."""
    x, y, make_model = task
    rng, cut, rare = np.random.default_rng(seed), len(y) * 4 // 5, y.max()
    common, scarce = np.flatnonzero(y[:cut] != rare), np.flatnonzero(y[:cut] == rare)
    steps = np.arange(STEPS)
    has_rare, is_noise = steps % 25 == 24, noisy & (steps >= FIRST) & (steps % 50 == 10)
    rows = rng.choice(common, (STEPS, ROWS))
    rows[has_rare, :4] = rng.choice(scarce, (has_rare.sum(), 4))
    labels = np.where(is_noise[:, None], rng.integers(rare + 1, size=rows.shape), y[rows])
    model, tx = make_model(nnx.Rngs(seed)), optax.adamw(3e-3 if x.ndim > 2 else 1e-2)
    engine: Engine[Any] = Engine(model, tx, digits.loss, clip_norm=1.0, skip_spikes=skip_spikes)
    metrics = [engine.train_step({"x": x[i], "y": j}) for i, j in zip(rows, labels, strict=True)]
    skipped = np.array([each.skipped for each in metrics])
    held_out = cut + np.flatnonzero(y[cut:] == rare)
    recall = engine.evaluate([{"x": x[held_out], "y": y[held_out]}])["accuracy"]
    return [skipped[has_rare].mean(), skipped[is_noise].mean() if noisy else np.nan, recall]


if __name__ == "__main__":
    logging.getLogger("maxengine").setLevel(logging.ERROR)
    print(f"Means of 3 seeds, on {machine()}.\n")
    columns = "Rare batches skipped", "Recall", "Without skipping", "Random labels caught"
    print_row("Task", *columns, header=True)
    for name, task in tasks().items():
        guarded, plain, noisy = (
            np.mean([run(task, seed, *case) for seed in range(3)], axis=0)
            for case in [(True,), (False,), (True, True)]
        )
        cells = f"{guarded[0]:.1%}", f"{guarded[2]:.2f}", f"{plain[2]:.2f}", f"{noisy[1]:.1%}"
        print_row(name, *cells)
