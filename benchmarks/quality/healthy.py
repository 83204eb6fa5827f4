"""Runs whose losses rise for good reasons. Checkpoints must not change how any of them ends."""

import argparse
import itertools
import logging
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import digits
from maxengine import Checkpoints, Engine, StepMetrics
from maxengine.post_training import GRPOEngine, group_advantages
from timing import print_row


class Run(NamedTuple):
    engine: Engine
    batches: Iterator[Any]
    callbacks: tuple[Callable[[Engine, StepMetrics], None], ...] = ()
    also: dict[str, Engine] | None = None


def mlp(seed: int, inputs: int, outputs: int) -> nnx.Sequential:
    rngs = nnx.Rngs(seed)
    first, last = nnx.Linear(inputs, 32, rngs=rngs), nnx.Linear(32, outputs, rngs=rngs)
    return nnx.Sequential(first, nnx.relu, last)


def regression(
    seed: int, steps: int, scale: Callable[[int], float] = lambda step: 1.0
) -> Iterator[Any]:
    rng = np.random.default_rng(seed)
    for step in range(steps):
        x = scale(step) * rng.normal(size=(32, 4))
        yield {"x": x, "y": np.sin(x[:, :1]) + x[:, 1:2] * x[:, 2:3]}


def mse(model: Any, batch: Any) -> jax.Array:
    return jnp.mean((model(batch["x"]) - batch["y"]) ** 2)


def warm_restarts(seed: int) -> Run:
    cycles = [optax.cosine_decay_schedule(0.03, 300)] * 4
    tx = optax.adam(optax.join_schedules(cycles, [300, 600, 900]))
    return Run(Engine(digits.CNN(nnx.Rngs(seed)), tx, digits.loss), digits.batches(seed))


def curriculum(seed: int) -> Run:
    """Its inputs grow in jumps, and then steadily."""
    data = regression(
        seed, 1200, lambda step: 0.5 * 2 ** min(step // 250, 2) + max(step - 750, 0) / 100
    )
    return Run(Engine(mlp(seed, 4, 1), optax.adam(0.01), mse), data)


def new_classes(seed: int) -> Run:
    """A classifier meets two digits at a time, and forgets those before."""

    def data() -> Iterator[Any]:
        rng = np.random.default_rng(seed)
        for step in range(1000):
            rows = rng.choice(np.flatnonzero(digits.TRAINING["y"] // 2 == step // 200), 32)
            yield {key: x[rows] for key, x in digits.TRAINING.items()}

    return Run(digits.make_engine(seed), data())


def growing_penalty(seed: int) -> Run:
    class Penalised(Engine):
        def loss(self, model: Any, batch: Any) -> jax.Array:
            share = jnp.clip((self.step[...] - 300) / 100, 0, 1)
            size = sum(jnp.abs(x).sum() for x in jax.tree.leaves(nnx.state(model)))
            return mse(model, batch) + 0.2 * share * size

    return Run(Penalised(mlp(seed, 4, 1), optax.adam(0.01)), regression(seed, 800))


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
    batches = ((judge.train_step(batch), batch)[1] for batch in _gan_batches(seed))
    return Run(forger, batches, also={"judge": judge})


def gan_of_one_engine(seed: int) -> Run:
    def loss(gan: Any, batch: Any) -> jax.Array:
        still = jax.lax.stop_gradient(gan)
        forger = _forger_loss({"forger": gan.forger, "judge": still.judge}, batch)
        return forger + _judge_loss({"forger": still.forger, "judge": gan.judge}, batch)

    gan = nnx.Dict(forger=mlp(seed, 4, 2), judge=mlp(seed + 9, 2, 1))
    return Run(Engine(gan, optax.adam(3e-3, 0.5), loss), _gan_batches(seed))


def wgan_gp(seed: int) -> Run:
    def loss(gan: Any, batch: Any) -> jax.Array:
        still, fake = jax.lax.stop_gradient(gan), gan.forger(batch["noise"])
        share, fixed = nnx.sigmoid(batch["noise"][:, :1]), jax.lax.stop_gradient(fake)
        slopes = jax.grad(lambda x: gan.judge(x).sum())(share * batch["real"] + (1 - share) * fixed)
        penalty = jnp.mean((jnp.sqrt(jnp.sum(slopes**2, axis=1) + 1e-12) - 1) ** 2)
        judge = gan.judge(fixed).mean() - gan.judge(batch["real"]).mean() + 10 * penalty
        return judge - still.judge(fake).mean()

    gan = nnx.Dict(forger=mlp(seed, 4, 2), judge=mlp(seed + 9, 2, 1))
    return Run(Engine(gan, optax.adam(3e-3, 0.5), loss), _gan_batches(seed))


def gradient_reversal(seed: int) -> Run:
    """From step 300 on, the features learn to hide what the second head has learned to read."""

    class Adversarial(Engine):
        def loss(self, model: Any, batch: Any) -> jax.Array:
            features = nnx.tanh(model.trunk(batch["x"]))
            still, strength = (
                jax.lax.stop_gradient(features),
                jnp.where(self.step[...] < 300, -1, 3),
            )
            logits = model.domain(still - strength * (features - still))[:, 0]
            domain = optax.sigmoid_binary_cross_entropy(logits, batch["x"][:, 3] > 0).mean()
            return jnp.mean((model.task(features) - batch["y"]) ** 2) + 3 * domain

    heads = {name: mlp(seed + i, 8, 1) for i, name in enumerate(["task", "domain"], 1)}
    model = nnx.Dict(trunk=mlp(seed, 4, 8), **heads)
    return Run(Adversarial(model, optax.adam(0.01)), regression(seed, 900))


def _edited_now_and_then(seed: int, edit: Callable[[Any], None]) -> Run:
    def callback(engine: Engine, metrics: StepMetrics) -> None:
        if metrics.step % 250 == 0:
            edit(engine.model)

    return Run(Engine(mlp(seed, 4, 1), optax.adam(0.01), mse), regression(seed, 900), (callback,))


def pruning(seed: int) -> Run:
    def prune(model: Any) -> None:
        for layer in model.layers[::2]:
            sizes = jnp.abs(layer.kernel[...])
            layer.kernel[...] *= sizes > jnp.quantile(sizes, 0.8)

    return _edited_now_and_then(seed, prune)


def head_resets(seed: int) -> Run:
    def reset(model: Any) -> None:
        nnx.update(model.layers[2], nnx.state(mlp(seed + 1, 4, 1).layers[2]))

    return _edited_now_and_then(seed, reset)


def lasting_shift(seed: int) -> Run:
    data = (x | {"y": x["y"] + 6 * (step >= 250)} for step, x in enumerate(regression(seed, 800)))
    return Run(Engine(mlp(seed, 4, 1), optax.adam(0.003), mse), data)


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

    return Run(engine, data())


RUNS: dict[str, Callable[[int], Run]] = {
    "Warm restarts": warm_restarts,
    "A curriculum": curriculum,
    "New classes": new_classes,
    "A growing penalty": growing_penalty,
    "A GAN of two engines": gan_of_two_engines,
    "A GAN of one engine": gan_of_one_engine,
    "A WGAN-GP": wgan_gp,
    "Gradient reversal": gradient_reversal,
    "Pruning": pruning,
    "Head resets": head_resets,
    "A lasting shift": lasting_shift,
    "GRPO": grpo,
}


class Comparison(NamedTuple):
    is_same: bool
    warnings: int


def train(run: Run, directory: Path | None, every: int = 100, block: int = 1) -> int:
    """Trains with default options, and returns how many rises of the loss were warned of."""
    checkpoints = Checkpoints(directory, every=every, also=run.also) if directory else None
    options: Any = {"callbacks": run.callbacks, "steps_per_call": block, "progress": False}
    history = run.engine.fit(run.batches, checkpoints=checkpoints, **options)
    return sum(event.kind == "damage" for event in history.events)


def compare(name: str, seed: int, directory: Path) -> Comparison:
    plain, saved = RUNS[name](seed), RUNS[name](seed)
    train(plain, None)
    warnings = train(saved, directory)
    weights = (jax.tree.leaves(nnx.state(run.engine.model)) for run in (plain, saved))
    return Comparison(all(map(np.array_equal, *weights)), warnings)


def replayed(path: Path) -> Run:
    """Each batch dictates a logged loss, so this shows which rises would be warned of."""
    losses = np.genfromtxt(path, delimiter=",", names=True, encoding="utf-8-sig")["loss"]
    model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    engine = Engine(model, optax.sgd(0.0), lambda model, x: x.mean() + 0 * model(x).sum())
    return Run(engine, iter(losses.reshape(-1, 1, 1)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", type=Path, nargs="*", help="CSV files with a column named loss")
    logs = parser.parse_args().logs
    logging.getLogger("maxengine").setLevel(logging.ERROR)
    print_row("By seed", "The same weights with checkpoints", "Rises warned of", header=True)
    with tempfile.TemporaryDirectory() as folder:
        new = (Path(folder, str(number)) for number in itertools.count())
        for name in RUNS:
            results = [compare(name, seed, next(new)) for seed in range(3)]
            print_row(name, [x.is_same for x in results], [x.warnings for x in results])
        for path in logs:
            print_row(path.name, "", train(replayed(path), next(new), 2000, 8))


if __name__ == "__main__":
    main()
