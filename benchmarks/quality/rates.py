"""Sweeps the learning rate of a tuning function. Only the held-out share is not its default."""

import argparse
import contextlib
import json
import sys
import tempfile
from pathlib import Path

import jax

import llama
from maxengine import tune
from tasks import tasks_for
from timing import print_row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["sft", "dpo", "grpo"])
    rates = ["default", "1e-4", "3e-4", "1e-3", "3e-3"]
    parser.add_argument("--rates", nargs="+", default=rates, help='numbers, or "default"')
    parser.add_argument("--tasks", nargs="+", help="by default all")
    parser.add_argument("--model", default=llama.SMOLLM2)
    args = parser.parse_args()
    tasks, figure = tasks_for(args.command), "reward" if args.command == "grpo" else "loss"
    print_row(f"Held-out {figure}", "Before", *args.rates, header=True)
    with tempfile.TemporaryDirectory() as folder:
        jax.config.update("jax_compilation_cache_dir", folder)
        for task in args.tasks or tasks:
            after = []
            for rate in args.rates:
                out = Path(folder, f"{task}-{rate}")
                given = None if rate == "default" else float(rate)
                with contextlib.redirect_stdout(sys.stderr):
                    getattr(tune, args.command)(
                        args.model, tasks[task], out=out, learning_rate=given, held_out=1 / 3
                    )
                facts = json.loads((out / "facts.json").read_text())
                after.append(facts["after"][figure])
            print_row(task, *(f"{x:.3g}" for x in [facts["before"][figure], *after]))


if __name__ == "__main__":
    main()
