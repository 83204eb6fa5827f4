"""Whole calls of `generate` on SmolLM2, beside those of the checkout whose path is $BASELINE."""

import statistics
import sys
from typing import Any

import jax
import numpy as np

import llama
import peers
from maxengine.pretrained import LoRA, generate, load
from timing import Runner, interleave, machine, print_row, ratio, rounds_and_parts

# For each: the prompts' lengths, the answers to each, and their tokens.
SHAPES = {
    "1 answer of 32 after 30": ([30], 1, 32),
    "8 answers of 32 after 256": ([256], 8, 32),
    "16 answers of 16, each after 20 to 170": (list(range(20, 180, 10)), 1, 16),
    "64 answers of 16 after 8 prompts of 60": ([60] * 8, 8, 16),
}


def start(job: list[Any]) -> Runner:
    model, (lengths, n, tokens) = load(llama.SMOLLM2, dtype="float32", lora=LoRA(8)), job
    prompts = [np.random.default_rng(x).integers(3, 49152, x).tolist() for x in lengths]

    def run(calls: int) -> None:
        for _ in range(calls):
            generate(model, prompts, n=n, max_tokens=tokens, stop=[], key=jax.random.key(0))

    return run


def calls() -> None:
    print_row("Shape", "Seconds", "The baseline's time over ours", header=True)
    for name, job in SHAPES.items():
        with peers.with_baseline(__file__, job) as runners:
            seconds = interleave(runners, ROUNDS, burst=0, warm_up=1)
        ours = seconds.pop("maxengine")
        print_row(
            name, f"{statistics.median(ours):.2f}", *(ratio(x, ours) for x in seconds.values())
        )


if __name__ == "__main__" and sys.argv[1:] == ["serve"]:
    peers.serve(start)
elif __name__ == "__main__":
    ROUNDS, parts = rounds_and_parts(__doc__, calls)
    print(f"On {machine()}. Ratios are medians, with quartiles.\n")
    for part in parts:
        part()
