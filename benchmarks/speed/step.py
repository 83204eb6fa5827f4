"""Times a step against the unguarded floor. Run it with `make bench`."""

import argparse
import statistics
import subprocess
import sys

import jax

import contenders
from timing import interleave, machine, print_row, ratio
from workloads import WORKLOADS


def measure(name: str, rounds: int, burst: float) -> None:
    if name == "fsdp":
        jax.config.update("jax_num_cpu_devices", 8)
    work = WORKLOADS[name]()
    runners = {"floor": contenders.floor(work), "maxengine": contenders.maxengine(work)}
    block = work.steps_per_call
    runners = {name: lambda n, run=run: run(n * block) for name, run in runners.items()}  # type: ignore[misc]
    # Peers change how the process's memory is reused, which can hide page faults. So the engine
    # is timed first with the floor alone, and the peers then get a floor of their own.
    alone = interleave(runners, rounds, burst)
    peers = {"recipe": contenders.recipe(work), "tunix": contenders.tunix(work)}
    present = {name: run for name, run in peers.items() if run is not None}
    together = interleave(runners | present, max(2, rounds // 3), burst) if present else {}
    print_row(
        name,
        f"{1000 * statistics.median(alone['floor']) / block:.4g} ms",
        ratio(alone["maxengine"], alone["floor"]),
        *(
            ratio(together[name], together["floor"]) if name in together else ""
            for name in ["maxengine", *peers]
        ),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--burst", type=float, default=0.7, help="seconds per turn")
    parser.add_argument("--row", choices=[*WORKLOADS, "header"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"unknown workloads {sorted(unknown)}; choose from {list(WORKLOADS)}")
    if args.row == "header":
        print(f"Times the floor, as median (quartiles), on {machine()}.\n")
        columns = "maxengine", "maxengine, among peers", "Usual recipe", "Tunix"
        print_row("Workload", "Floor", *columns, header=True)
    elif args.row:
        measure(args.row, args.rounds, args.burst)
    else:  # A process for each, so that none inherits another's heap or devices.
        for name in ["header", *(args.workloads or WORKLOADS)]:
            options = f"--row={name}", f"--rounds={args.rounds}", f"--burst={args.burst}"
            subprocess.run([sys.executable, __file__, *options], check=True)


if __name__ == "__main__":
    main()
