"""Splits the dispatch-bound step's time between the guards, Flax's jit and the engine's host."""

import functools
import statistics
from typing import Any

import jax
from flax import nnx

import contenders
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


def under_jit_partial(work: Workload) -> Runner:
    """The same, with its results written back to the Variables by Flax."""
    step = nnx.jit_partial(
        lambda engine, batch: engine.train_step(batch),
        contenders.guarded_engine(work),
        donate_argnums=0,
        graph=True,
        graph_updates=False,
    )

    def run(steps: int) -> None:
        for _ in range(steps):
            metrics = step(work.batch)
        jax.block_until_ready(metrics)

    return run


def main() -> None:
    work = WORKLOADS["dispatch"]()
    runners = {
        "The floor": contenders.floor(work),
        "With the guards and metrics, on flat arrays": on_flat_arrays(work),
        "Also written back to Variables by `nnx.jit_partial`": under_jit_partial(work),
        "The engine: also watching for changes, reports and Ctrl-C": contenders.maxengine(work),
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
