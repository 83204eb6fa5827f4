"""What `fit` and `save` cost, and whether a long run's memory grows."""

import io
import itertools
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from flax import nnx

from contenders import guarded_engine
from maxengine import Checkpoints, Engine
from timing import machine, ratio, timed
from workloads import compute_bound, optimizer, update_bound


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def long_run(steps: int = 100_000, warm_up: int = 2000) -> str:
    model = nnx.Linear(8, 8, rngs=nnx.Rngs(0))
    engine = Engine(model, optimizer(), lambda m, x: jnp.mean(m(x) ** 2), skip_spikes=True)
    peaks = []

    def note(engine: Engine, metrics: Any) -> None:
        if metrics.step in (warm_up, warm_up + steps):
            peaks.append(peak_bytes())

    batches = itertools.repeat(np.ones((4, 8), np.float32), warm_up + steps)
    numbers = len(list(engine.fit(batches, callbacks=[note], progress=False)))
    return (
        f"Over {steps:,} steps, peak memory grows by {(peaks[1] - peaks[0]) / steps:.0f} bytes a "
        f"step. The history's {numbers} numbers take {8 * numbers}."
    )


def fit_against_a_bare_loop() -> str:
    work = compute_bound()
    engine = guarded_engine(work)

    def bare(steps: int) -> None:
        for _ in range(steps):
            engine.train_step(work.batch)
        engine.wait()

    def fit(steps: int) -> float:
        """Returns the seconds per step, without the saves with which a run starts and ends."""
        marks = []

        def batches() -> Iterator[Any]:
            for index in range(steps + 5):
                if index == 0:
                    engine.wait()  # For the first save.
                if index in (4, steps + 4):
                    marks.append(time.perf_counter())
                yield work.batch

        with tempfile.TemporaryDirectory() as folder, redirect_stderr(io.StringIO()):
            checkpoints = Checkpoints(folder, every=10**6, max_rollbacks=3)
            engine.fit(batches(), checkpoints=checkpoints)
        return (marks[1] - marks[0]) / steps

    bare(3)
    rounds = [(timed(lambda: bare(12)) / 12, fit(12)) for _ in range(21)]
    bare_seconds, fit_seconds = map(list, zip(*rounds, strict=True))
    return f"fit, ready to roll back, takes {ratio(fit_seconds, bare_seconds)} times a bare loop."


def save_against_orbax(rounds: int = 11) -> str:
    work = update_bound()
    engine, ours, theirs = guarded_engine(work), [], []
    for _ in range(rounds + 1):
        with tempfile.TemporaryDirectory() as folder:
            engine.train_step(work.batch)
            engine.wait()
            ours.append(timed(lambda: engine.save(Path(folder, "engine"))))
            engine.wait()
            engine.train_step(work.batch)
            engine.wait()
            state, start = nnx.to_pure_dict(nnx.state(engine)), time.perf_counter()
            response = ocp.v1.save_async(Path(folder, "orbax"), state)
            theirs.append(time.perf_counter() - start)
            response.result()
    return (
        f"save blocks {ratio(ours[1:], theirs[1:])} times as long as plain asynchronous Orbax "
        f"({1000 * statistics.median(theirs[1:]):.0f} ms)."
    )


if __name__ == "__main__":
    print(f"On {machine()}. Ratios are medians, with quartiles.\n")
    # The long run is first, while the peak of memory is its own.
    for measure in long_run, fit_against_a_bare_loop, save_against_orbax:
        print(measure(), flush=True)
