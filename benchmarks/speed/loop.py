"""What `fit` and `save` cost, and whether a long run's memory grows."""

import functools
import io
import itertools
import logging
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
from maxengine import Checkpoints, Engine, minibatches
from timing import machine, ratio, timed
from workloads import compute_bound, optimizer, update_bound


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def long_run(steps: int = 100_000, span: int = 5000) -> str:
    """Compares the span that ends at step 10,000 with the last, each beside a bare loop."""

    def build() -> Engine:
        model = nnx.Linear(8, 8, rngs=nnx.Rngs(0))
        return Engine(model, optimizer(), lambda m, x: jnp.mean(m(x) ** 2), skip_spikes=True)

    engine, batch = build(), np.ones((4, 8), np.float32)
    peaks: list[int] = []
    ratios: dict[int, list[float]] = {10_000: [], steps: []}

    def batches() -> Iterator[Any]:
        bare = build()  # One from before the call would have to be saved with the run.
        for start in range(0, steps, 500):
            before = time.perf_counter()
            yield from itertools.repeat(batch, 500)
            seconds = time.perf_counter() - before
            for end, each in ratios.items():
                if end - span <= start < end:
                    each.append(
                        seconds / timed(lambda: [bare.train_step(batch) for _ in range(500)])
                    )
            if start + 500 in ratios:
                peaks.append(peak_bytes())

    with tempfile.TemporaryDirectory() as folder:
        checkpoints = Checkpoints(folder, every=2000)
        numbers = len(list(engine.fit(batches(), checkpoints=checkpoints, progress=False)))
    early, late = map(statistics.median, ratios.values())
    return (
        f"At step {steps:,}, a step takes {late / early:.2f} times as long as at step 10,000. "
        f"Between them, peak memory grows by {(peaks[1] - peaks[0]) / (steps - 10_000):.0f} bytes "
        f"a step. The history's {numbers} numbers take {8 * numbers}."
    )


def late_resume(rounds: int = 9) -> str:
    data = minibatches(np.ones((800, 8), np.float32), 4)

    def fit(folder: Path, step: int) -> None:
        model = nnx.Linear(8, 8, rngs=nnx.Rngs(0))
        engine = Engine(model, optimizer(), lambda m, x: jnp.mean(m(x) ** 2))
        checkpoints = Checkpoints(folder / f"to-{step}", every=10**6)
        engine.fit(data, epochs=51, until_step=step, checkpoints=checkpoints, progress=False)

    with tempfile.TemporaryDirectory() as folder:
        steps = len(data) + 100, 50 * len(data) + 100
        seconds = [
            [timed(functools.partial(fit, Path(folder), step)) for step in steps]
            for _ in range(rounds + 1)
        ]
    early, late = map(list, zip(*seconds[1:], strict=True))  # The first round trains.
    return f"A resume in epoch 50 takes {ratio(late, early)} times as long as one in epoch 1."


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
                if index == 1:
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
    logging.getLogger("maxengine").setLevel(logging.ERROR)
    print(f"On {machine()}. Ratios are medians, with quartiles.\n")
    # The long run is first, while the peak of memory is its own.
    for measure in long_run, late_resume, fit_against_a_bare_loop, save_against_orbax:
        print(measure(), flush=True)
