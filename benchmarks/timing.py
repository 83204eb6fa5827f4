"""Times contenders in turns, so that a machine that drifts treats them all alike."""

import argparse
import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping

import flax
import jax
import numpy as np

Runner = Callable[[int], None]  # Takes that many steps, and waits for them.


def timed(fn: Callable[[], object]) -> float:
    start = time.perf_counter()
    fn()
    return time.perf_counter() - start


def interleave(
    runners: Mapping[str, Runner], rounds: int, burst: float, warm_up: int = 5
) -> dict[str, list[float]]:
    """Returns each runner's seconds per step in each round. A turn lasts about `burst` seconds."""

    def seconds_per_step(name: str, steps: int) -> float:
        return timed(lambda: runners[name](steps)) / steps

    names = list(runners)
    for name in names if warm_up else ():
        runners[name](min(warm_up, 3))  # Compiles.
    steps = dict.fromkeys(names, 1)
    for name in names if burst else ():
        steps[name] = max(1, round(burst / seconds_per_step(name, warm_up)))
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for index in range(rounds):
        for name in names[::-1] if index % 2 else names:
            seconds[name].append(seconds_per_step(name, steps[name]))
    return seconds


def ratio(seconds: list[float], baseline: list[float]) -> str:
    """Returns the median of the rounds' ratios, with their quartiles."""
    ratios = [x / y for x, y in zip(seconds, baseline, strict=True)]
    low, median, high = statistics.quantiles(ratios, n=4, method="inclusive")
    return f"{median:.2f} ({low:.2f} to {high:.2f})"


def spread(values: np.ndarray, digits: int = 3) -> str:
    """Returns the mean of a few runs' results, with their range."""
    if np.isnan(values).all():
        return "NaN"
    return f"{values.mean():.{digits}f} ({values.min():.{digits}f} to {values.max():.{digits}f})"


def machine() -> str:
    device = jax.devices()[0]
    where = f"{os.cpu_count()} CPU cores" if device.platform == "cpu" else device.device_kind
    versions = f"jax {jax.__version__}, flax {flax.__version__}"
    return f"{where}, Python {platform.python_version()}, {versions}"


def rounds_and_parts(
    doc: str | None, *parts: Callable[[], None]
) -> tuple[int, list[Callable[[], None]]]:
    """Reads the command line: how many rounds to take, and which parts to run."""
    by_name = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=doc)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", nargs="+", choices=by_name, default=by_name)
    args = parser.parse_args()
    return args.rounds, [by_name[name] for name in args.only]


def print_row(*cells: object, header: bool = False) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
    if header:
        print("| --- " * len(cells) + "|")
