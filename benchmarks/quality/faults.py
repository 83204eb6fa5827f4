"""Whether `diagnose` finds a bad row, and whether wrongly scaled batches harm a BatchNorm model."""

import itertools
import logging
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

import digits
import quickstart
from maxengine import Engine
from timing import machine, print_row, spread
from transformer import Transformer, byte_losses

TRIALS = 100
Fault = Callable[[Any, np.random.Generator], Any]


def found_first(engine: Engine, batches: Iterable[Any], field: str, fault: Fault) -> str:
    rng, hits = np.random.default_rng(0), 0
    for batch in itertools.islice(batches, TRIALS):
        row = rng.integers(len(batch[field]))
        batch[field][row] = fault(batch[field][row], rng)
        hits += engine.diagnose(batch).rows[:1] == [row]
    return f"{hits} of {TRIALS}"


def diagnose_digits() -> None:
    engine = digits.make_engine(0, skip_spikes=True)
    engine.fit(digits.batches(0), progress=False)
    faults: dict[str, tuple[str, Fault]] = {
        "NaN pixels": ("x", lambda x, rng: np.where(x == x.max(), np.nan, x)),
        "A label out of range": ("y", lambda y, rng: 10),
        "An image times 255": ("x", lambda x, rng: 255 * x),
        "A wrong label": ("y", lambda y, rng: (y + rng.integers(1, 10)) % 10),
    }
    for name, fault in faults.items():
        print_row("Digits CNN, 32 rows", name, found_first(engine, digits.batches(1), *fault))


def diagnose_transformer(steps: int = 500) -> None:
    def loss(model: Transformer, batch: Any) -> Any:
        return (batch["weight"][:, None] * byte_losses(model, batch["tokens"])).mean()

    def data(seed: int) -> Iterable[Any]:
        return (
            b | {"weight": np.ones(quickstart.ROWS)}
            for b in quickstart.batches(text, steps, {}, seed)
        )

    text, _ = quickstart.load_text(None)
    engine = Engine(quickstart.make_model(), quickstart.make_optimizer(steps), loss, clip_norm=1.0)
    engine.fit(data(0), progress=False)
    faults: dict[str, tuple[str, Fault]] = {
        "A NaN weight": ("weight", lambda x, rng: np.nan),
        "An id beyond the vocabulary": ("tokens", lambda x, rng: np.where(x == x[9], 300, x)),
        "Random bytes": ("tokens", lambda x, rng: rng.integers(0, 256, len(x))),
        "A weight of 10": ("weight", lambda x, rng: 10),
    }
    for name, fault in faults.items():
        print_row("Transformer, 8 rows", name, found_first(engine, data(1), *fault))


def scaled_batches() -> None:
    print("\nHeld-out accuracy in percent, as mean (range) of 3 seeds.\n")
    print_row("Digits CNN", "Accuracy", "Steps skipped", header=True)
    cases = {
        "Clean": (0, True),
        "2% scaled, skip_spikes": (0.02, True),
        "2% scaled, clipping alone": (0.02, False),
    }
    for name, (share, skip_spikes) in cases.items():
        results = []
        for seed in range(3):
            engine = digits.make_engine(seed, skip_spikes=skip_spikes)
            skipped = engine.fit(digits.batches(seed, share), progress=False)["skipped"].sum()
            results.append([100 * engine.evaluate([digits.HELD_OUT])["accuracy"], skipped])
        accuracies, skips = np.transpose(results)
        print_row(name, spread(accuracies, 1), spread(skips, 0))


if __name__ == "__main__":
    logging.getLogger("maxengine").setLevel(logging.ERROR)
    print(f"On {machine()}.\n")
    print_row("Model", "Fault in one row", "Ranked first", header=True)
    diagnose_digits()
    diagnose_transformer()
    scaled_batches()
