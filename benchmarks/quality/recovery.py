"""What rollback buys under a learning rate that is far too high."""

import itertools
import logging
import tempfile
from collections.abc import Iterable
from typing import Any

import numpy as np
import optax

import quickstart
from maxengine import Checkpoints, Engine
from timing import machine, print_row, spread

STEPS, FAULT = 600, range(300, 320)


def fit(engine: Engine, batches: Iterable[Any], rollbacks: int, **options: Any) -> int:
    """Returns the number of rollbacks."""
    with tempfile.TemporaryDirectory() as folder:
        options["checkpoints"] = Checkpoints(folder, every=100, max_rollbacks=rollbacks)
        options["on_damage"] = "rollback" if rollbacks else "warn"
        history = engine.fit(batches, progress=False, **options)
    return sum(event.kind == "rollback" for event in history.events)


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

    count = fit(engine, quickstart.batches(text, STEPS, {}, seed), rollbacks, callbacks=[set_rate])
    return engine.evaluate(held_out)["loss"], count


def main() -> None:
    logging.getLogger("maxengine").setLevel(logging.ERROR)
    print(f"After {STEPS} batches, as mean (range) of 3 seeds, on {machine()}.\n")
    print_row("Run", "Held-out loss", "Rollbacks", header=True)
    cases = {
        "Healthy": (1, 3),
        "100 times the rate, no rollback": (100, 0),
        "The same, with rollback": (100, 3),
    }
    for name, case in cases.items():
        losses, count = np.transpose([demo(seed, *case) for seed in range(3)])
        print_row(name, spread(losses), spread(count, 0))


if __name__ == "__main__":
    main()
