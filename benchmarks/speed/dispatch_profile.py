"""Splits the dispatch-bound step's time between the guards, the runner and the watch."""

import functools
import statistics
from typing import Any
from unittest import mock

import jax
from flax import nnx

import contenders
from maxengine._host.watch import Watch
from timing import Runner, interleave, machine, print_row, ratio
from workloads import WORKLOADS, Workload


def on_flat_arrays(work: Workload) -> Runner:
    """The guarded program alone: no Variable is read or written between steps."""
    graphdef, state = nnx.split(contenders.guarded_engine(work))
    arrays, treedef = jax.tree.flatten(state)

    @functools.partial(jax.jit, donate_argnums=0)
    def step(arrays: list[jax.Array], batch: jax.Array) -> tuple[list[jax.Array], Any]:
        engine = nnx.merge(graphdef, jax.tree.unflatten(treedef, arrays))
        metrics = engine.train_step(batch)
        return jax.tree.leaves(nnx.state(engine)), metrics

    def run(steps: int) -> None:
        nonlocal arrays
        for _ in range(steps):
            arrays, _ = step(arrays, work.batch)
        jax.block_until_ready(arrays)

    return run


def unwatched(work: Workload) -> Runner:
    """The engine, but blind to changed attributes and code."""
    run = contenders.maxengine(work)

    def blind(steps: int) -> None:
        with mock.patch.object(Watch, "changed", lambda self: False):
            run(steps)

    return blind


def main() -> None:
    work = WORKLOADS["dispatch"]()
    runners = {
        "The floor": contenders.floor(work),
        "With the guards and metrics, on flat arrays": on_flat_arrays(work),
        "Also kept in Variables, with reports, checks of the batch and Ctrl-C": unwatched(work),
        "The engine: also watching every attribute for changes": contenders.maxengine(work),
    }
    seconds = interleave(runners, rounds=21, burst=0.4)
    print(f"On {machine()}.\n")
    print_row("Step", "Time", "Times the floor", header=True)
    for name, each in seconds.items():
        print_row(
            name, f"{1000 * statistics.median(each):.2f} ms", ratio(each, seconds["The floor"])
        )


if __name__ == "__main__":
    main()
