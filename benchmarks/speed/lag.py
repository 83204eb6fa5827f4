"""Counts the calls that a batch of 8 groups of 8 takes, with log-normal lengths, by `max_lag`."""

import argparse
import collections
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import optax

from counting import write_small_model
from maxengine.post_training import DistillEngine
from maxengine.pretrained import LoRA, load, rollouts
from maxengine.pretrained.sampling.decoding import Decoding
from timing import print_row

_FIELDS = "lag", "busy_slots"


def counts(folder: Path, max_tokens: int, max_lag: int, batches: int) -> dict[str, float]:
    """Returns means over all batches from the first on, so filling the slots is counted too."""
    found, read = collections.Counter[str](), Decoding.read

    def counted(self: Decoding, rows: Any, picking: Any = None) -> Any:
        found["Readings" if picking is None else "Decoding steps"] += 1
        return read(self, rows, picking)

    model = load(folder, lora=LoRA(1), dtype="float32")
    # Nothing is trained, and this engine's batches need no forward pass.
    engine = DistillEngine(model, optax.sgd(0), teacher=load(folder, dtype="float32"))
    sizes = {"n": 8, "rows": 8, "max_tokens": max_tokens, "max_lag": max_lag}
    source = rollouts(engine, ["go"] * 1000, model.tokenizer, **sizes)  # type: ignore[arg-type]
    found.update({"Decoding steps": 0, "Readings": 0})
    with mock.patch.object(Decoding, "read", counted):
        drawn = [next(source) for _ in range(batches)]
    means = {name: count / batches for name, count in found.items()}
    means["Answer's length"] = float(np.mean([(x["tokens"] >= 0).sum(axis=-1) for x in drawn]))
    return means | {name: float(np.nanmean([x[name] for x in drawn])) for name in _FIELDS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max-tokens", type=int, default=1024)
    parser.add_argument("--batches", type=int, default=40)
    parser.add_argument("--lags", type=int, nargs="+", default=range(5))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = write_small_model(Path(name), args.max_tokens)
        for max_lag in args.lags:
            means = counts(folder, args.max_tokens, max_lag, args.batches)
            if max_lag == args.lags[0]:
                print_row("max_lag", *means, header=True)
            print_row(str(max_lag), *(f"{x:.4g}" for x in means.values()))


if __name__ == "__main__":
    main()
