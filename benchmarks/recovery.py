"""What rollback buys under a learning rate that is far too high, and how often it cries wolf."""

import argparse
import itertools
import logging
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import optax
from flax import nnx

import digits
import quickstart
from maxengine import Checkpoints, Engine
from timing import machine, print_row, spread

STEPS, FAULT = 600, range(300, 320)


class Alarms(logging.Handler):
    """Counts the warnings that the weights are damaged."""

    count = 0

    def emit(self, record: logging.LogRecord) -> None:
        self.count += "the weights are damaged" in record.getMessage()


def fit(
    engine: Engine, batches: Iterable[Any], rollbacks: int, every: int = 100, **options: Any
) -> int:
    """Returns the number of alarms."""
    logger = logging.getLogger("maxengine")
    logger.handlers, logger.propagate = [alarms := Alarms()], False
    with tempfile.TemporaryDirectory() as folder:
        checkpoints = Checkpoints(folder, every=every, max_rollbacks=rollbacks)
        engine.fit(batches, checkpoints=checkpoints, progress=False, **options)
    return alarms.count


def demo(seed: int, factor: float, rollbacks: int) -> tuple[float, int]:
    """The fault goes by the count of batches, so a rollback does not meet it again."""
    text, held_out = quickstart.load_text(None)
    tx = optax.chain(quickstart.make_optimizer(STEPS), optax.inject_hyperparams(optax.scale)(1.0))
    engine = Engine(
        quickstart.make_model(seed), tx, quickstart.loss, clip_norm=1.0, skip_spikes=True
    )
    calls = itertools.count(2)

    def set_rate(engine: Engine, metrics: Any) -> None:
        scale = engine.optimizer.opt_state[1].hyperparams["step_size"]
        scale.set_value(np.float32(factor if next(calls) in FAULT else 1))

    alarms = fit(engine, quickstart.batches(text, STEPS, {}, seed), rollbacks, callbacks=[set_rate])
    return engine.evaluate(held_out)["loss"], alarms


def replay(path: Path) -> int:
    """Each batch dictates a logged loss, so this tests the questions that the losses raise."""
    losses = np.genfromtxt(path, delimiter=",", names=True, encoding="utf-8-sig")["loss"]
    model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    engine = Engine(model, optax.sgd(0.0), lambda model, x: x.mean() + 0 * model(x).sum())
    return fit(engine, losses.reshape(-1, 1, 1), 3, every=2000, steps_per_call=8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", type=Path, nargs="*", help="CSV files with a column named loss")
    logs = parser.parse_args().logs
    print(f"After {STEPS} batches, as mean (range) of 3 seeds, on {machine()}.\n")
    print_row("Run", "Held-out loss", "Alarms", header=True)
    cases = {
        "Healthy": (1, 3),
        "100 times the rate, no rollback": (100, 0),
        "The same, with rollback": (100, 3),
    }
    for name, case in cases.items():
        losses, alarms = np.transpose([demo(seed, *case) for seed in range(3)])
        print_row(name, spread(losses), spread(alarms, 0))
    engines = (digits.make_engine(seed, skip_spikes=seed > 0) for seed in range(3))
    healthy = sum(fit(engine, digits.batches(seed), 3) for seed, engine in enumerate(engines))
    print(f"\nAlarms in 3 healthy runs of the digits CNN: {healthy}.")
    for path in logs:
        print(f"Alarms when {path.name} is replayed: {replay(path)}.")


if __name__ == "__main__":
    main()
