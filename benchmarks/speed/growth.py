"""How host time, the time to the first step and the import time grow, against the floor."""

import argparse
import json
import statistics
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import contenders
from timing import machine, print_row
from workloads import Workload

IMPORT = """
import time, optax, flax.nnx
start = time.perf_counter()
import maxengine
print(time.perf_counter() - start)
"""


class Scale(nnx.Module):
    def __init__(self) -> None:
        self.weight = nnx.Param(jax.device_put(np.ones(4, np.float32)))


def workload(variables: int) -> Workload:
    """A model of tiny weights. With Adam's two moments, it has about this many variables."""

    def loss(model: nnx.List, x: jax.Array) -> jax.Array:
        return jnp.mean((x @ jnp.stack([layer.weight[...] for layer in model]).T) ** 2)

    return Workload(
        lambda: nnx.List(Scale() for _ in range(variables // 3)), loss, jnp.ones((2, 4))
    )


def measure(contender: str, variables: int) -> None:
    """Prints the seconds to the first step, and the main thread's seconds per step."""
    jax.jit(jnp.sin)(jnp.ones(1))  # Starts the backend and its compiler.
    start = time.perf_counter()
    run = getattr(contenders, contender)(workload(variables))
    run(1)
    first, steps, host = time.perf_counter() - start, 100_000 // variables, []
    for _ in range(5):
        start = time.thread_time()
        run(steps)
        host.append((time.thread_time() - start) / steps)
    print(json.dumps([first, statistics.median(host)]))


def in_new_process(*arguments: str) -> str:
    return subprocess.run(
        [sys.executable, *arguments], check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", type=int, nargs="*", default=[100, 1000, 10_000])
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--only", choices=["floor", "maxengine"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.only:
        measure(args.only, args.sizes[0])
        return
    print(f"On {machine()}.\n")
    columns = "First step: floor", "maxengine", "Host time per step: floor", "maxengine"
    print_row("Variables", *columns, header=True)
    for size in args.sizes:
        rounds = [
            [
                json.loads(in_new_process(__file__, str(size), f"--only={name}"))
                for name in ("floor", "maxengine")
            ]
            for _ in range(args.rounds)
        ]
        floor, engine = np.median(rounds, axis=0)
        first, host = (f"{x:.2f} times" for x in engine / floor)
        print_row(f"{size:,}", f"{floor[0]:.1f} s", first, f"{1000 * floor[1]:.2f} ms", host)
    added = statistics.median(float(in_new_process("-c", IMPORT)) for _ in range(5))
    print(f"\nImporting maxengine after flax and optax takes {added:.3f} s.")


if __name__ == "__main__":
    main()
