"""Runs whose losses rise for good reasons. `fit` must take none of them for damaged."""

import argparse
import contextlib
import itertools
import logging
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import digits
from maxengine import Checkpoints, Engine, TrainingStalled
from maxengine.post_training import GRPOEngine, group_advantages
from timing import print_row

Run = tuple[Engine, Iterator[Any]]


def mlp(seed: int, inputs: int, outputs: int) -> nnx.Sequential:
    rngs = nnx.Rngs(seed)
    first, last = nnx.Linear(inputs, 32, rngs=rngs), nnx.Linear(32, outputs, rngs=rngs)
    return nnx.Sequential(first, nnx.relu, last)


def regression(seed: int, steps: int, scale: Callable[[int], float]) -> Iterator[Any]:
    rng = np.random.default_rng(seed)
    for step in range(steps):
        x = scale(step) * rng.normal(size=(32, 4))
        yield {"x": x, "y": np.sin(x[:, :1]) + x[:, 1:2] * x[:, 2:3]}


def mse(model: Any, batch: Any) -> jax.Array:
    return jnp.mean((model(batch["x"]) - batch["y"]) ** 2)


def warm_restarts(seed: int) -> Run:
    cycles = [optax.cosine_decay_schedule(0.03, 300)] * 4
    tx = optax.adam(optax.join_schedules(cycles, [300, 600, 900]))
    return Engine(digits.CNN(nnx.Rngs(seed)), tx, digits.loss), digits.batches(seed)


def curriculum(seed: int) -> Run:
    """Its inputs grow in jumps, and then steadily."""
    data = regression(
        seed, 1200, lambda step: 0.5 * 2 ** min(step // 250, 2) + max(step - 750, 0) / 100
    )
    return Engine(mlp(seed, 4, 1), optax.adam(0.01), mse), data


def new_classes(seed: int) -> Run:
    """It meets two digits at a time, and forgets those before."""

    def data() -> Iterator[Any]:
        rng = np.random.default_rng(seed)
        for step in range(1000):
            rows = rng.choice(np.flatnonzero(digits.TRAINING["y"] // 2 == step // 200), 32)
            yield {key: x[rows] for key, x in digits.TRAINING.items()}

    return digits.make_engine(seed), data()


def growing_penalty(seed: int) -> Run:
    class Penalised(Engine):
        def loss(self, model: Any, batch: Any) -> jax.Array:
            share = jnp.clip((self.step[...] - 300) / 100, 0, 1)
            size = sum(jnp.abs(x).sum() for x in jax.tree.leaves(nnx.state(model)))
            return mse(model, batch) + 0.2 * share * size

    return Penalised(mlp(seed, 4, 1), optax.adam(0.01)), regression(seed, 800, lambda _: 1.0)


def _gan_batches(seed: int) -> Iterator[Any]:
    rng = np.random.default_rng(seed)
    for _ in range(1500):
        angles = rng.integers(8, size=64) * np.pi / 4
        real = 2 * np.stack([np.cos(angles), np.sin(angles)], 1) + 0.05 * rng.normal(size=(64, 2))
        yield {"noise": rng.normal(size=(64, 4)), "real": real}


def _forger_loss(gan: Any, batch: Any) -> jax.Array:
    return nnx.softplus(-gan["judge"](gan["forger"](batch["noise"]))).mean()


def _judge_loss(gan: Any, batch: Any) -> jax.Array:
    fake, real = gan["judge"](gan["forger"](batch["noise"])), gan["judge"](batch["real"])
    return (nnx.softplus(fake) + nnx.softplus(-real)).mean()


def gan_of_two_engines(seed: int) -> Run:
    gan = nnx.Dict(forger=mlp(seed, 4, 2), judge=mlp(seed + 9, 2, 1))
    judge, forger = (
        Engine(gan, optax.adam(3e-3, 0.5), loss, wrt=nnx.PathContains(name))
        for name, loss in [("judge", _judge_loss), ("forger", _forger_loss)]
    )
    return forger, ((judge.train_step(batch), batch)[1] for batch in _gan_batches(seed))


def gan_of_one_engine(seed: int) -> Run:
    def loss(gan: Any, batch: Any) -> jax.Array:
        still = jax.lax.stop_gradient(gan)
        forger = _forger_loss({"forger": gan.forger, "judge": still.judge}, batch)
        return forger + _judge_loss({"forger": still.forger, "judge": gan.judge}, batch)

    gan = nnx.Dict(forger=mlp(seed, 4, 2), judge=mlp(seed + 9, 2, 1))
    return Engine(gan, optax.adam(3e-3, 0.5), loss), _gan_batches(seed)


def grpo(seed: int) -> Run:
    """A policy of one token, with a KL penalty that rises as it learns."""
    rngs = nnx.Rngs(seed)
    engine = GRPOEngine(nnx.Embed(16, 16, rngs=rngs), optax.adam(0.05), beta=0.05)

    def data() -> Iterator[Any]:
        prompts = jnp.arange(4).repeat(8)
        for _ in range(200):
            answers = jax.random.categorical(rngs(), engine.model(prompts))
            batch = {"tokens": jnp.stack([prompts, answers], 1), "loss_mask": np.ones((32, 2))}
            batch["advantages"] = group_advantages(answers == prompts + 3, 8)
            yield from [batch | {"old_logprobs": engine.logprobs(batch)}] * 3

    return engine, data()


RUNS: dict[str, Callable[[int], Run]] = {
    "Warm restarts": warm_restarts,
    "A curriculum": curriculum,
    "New classes": new_classes,
    "A growing penalty": growing_penalty,
    "A GAN of two engines": gan_of_two_engines,
    "A GAN of one engine": gan_of_one_engine,
    "GRPO": grpo,
}


def count_alarms(run: Run, directory: Path | None, every: int = 100, block: int = 1) -> int:
    engine, batches = run
    checkpoints = Checkpoints(directory, every=every) if directory else None
    with contextlib.suppress(TrainingStalled):
        engine.fit(batches, checkpoints=checkpoints, progress=False, steps_per_call=block)
    assert engine.last_history is not None
    return sum(event.kind in ("damage", "rollback") for event in engine.last_history.events)


def alarms(name: str, seed: int, directory: Path | None) -> int:
    return count_alarms(RUNS[name](seed), directory)


def replayed(path: Path) -> Run:
    """Each batch dictates a logged loss, so this tests only the questions that the losses raise."""
    losses = np.genfromtxt(path, delimiter=",", names=True, encoding="utf-8-sig")["loss"]
    model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    engine = Engine(model, optax.sgd(0.0), lambda model, x: x.mean() + 0 * model(x).sum())
    return engine, iter(losses.reshape(-1, 1, 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", type=Path, nargs="*", help="CSV files with a column named loss")
    logs = parser.parse_args().logs
    logging.getLogger("maxengine").setLevel(logging.ERROR)
    print_row("Alarms, by seed", "Without checkpoints", "With", header=True)
    with tempfile.TemporaryDirectory() as folder:
        new = (Path(folder, str(number)) for number in itertools.count())
        for name in RUNS:
            without = [alarms(name, seed, None) for seed in range(3)]
            print_row(name, without, [alarms(name, seed, next(new)) for seed in range(3)])
        for path in logs:
            print_row(
                path.name, *(count_alarms(replayed(path), x, 2000, 8) for x in (None, next(new)))
            )


if __name__ == "__main__":
    main()
