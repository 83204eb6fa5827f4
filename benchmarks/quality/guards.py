"""Held-out loss on clean and corrupted text, with each guard, over three seeds."""

import argparse
import logging
from collections.abc import Iterator

import numpy as np
import optax

import quickstart
from maxengine import Engine, SpikeRule
from quickstart import Batch
from timing import machine, print_row, spread

RULES = {
    "Clipping and the published rule": SpikeRule(winsorize=0, min_norm_ratio=0),
    "Clipping and the default rule": SpikeRule(),
}
# The weight that a corrupted batch of random bytes gets, by turns.
FAULTS = {
    "Clean": [],
    "Random bytes": [1.0],
    "Random bytes, weighted 1000 or 10": [1000.0, 10.0, 10.0],
    "The same, or NaN": [1000.0, 10.0, 10.0, np.nan],
}


def data(text: np.ndarray, steps: int, seed: int, weights: list[float]) -> Iterator[Batch]:
    """Corrupts 4% of the steps, none of them before the spike rule has warmed up."""
    chosen = np.random.default_rng(seed).choice(np.arange(70, steps), steps // 25, replace=False)
    faults = {int(s): weights[i % len(weights)] for i, s in enumerate(sorted(chosen)) if weights}
    return quickstart.batches(text, steps, faults, seed)


def run(
    guard: str, batches: Iterator[Batch], held_out: list[Batch], steps: int, seed: int
) -> float:
    model, tx = quickstart.make_model(seed), quickstart.make_optimizer(steps)
    if guard not in RULES:
        clipped = optax.chain(optax.clip_by_global_norm(1.0), tx)
        tx = clipped if guard == "Clipping alone" else tx
        return quickstart.train_unguarded(model, tx, batches, held_out, eval_every=steps)[steps]
    engine = Engine(model, tx, quickstart.loss, clip_norm=1.0, skip_spikes=RULES[guard])
    engine.fit(batches, progress=False)
    return engine.evaluate(held_out)["loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    steps = parser.parse_args().steps
    logging.getLogger("maxengine").setLevel(logging.ERROR)
    text, held_out = quickstart.load_text(None)
    print(f"Held-out loss after {steps} steps, as mean (range) of 3 seeds, on {machine()}.\n")
    print_row("Guard", *FAULTS, header=True)
    for guard in ["No guard", "Clipping alone", *RULES]:
        losses = [
            np.array(
                [run(guard, data(text, steps, s, weights), held_out, steps, s) for s in range(3)]
            )
            for weights in FAULTS.values()
        ]
        print_row(guard, *map(spread, losses))


if __name__ == "__main__":
    main()
