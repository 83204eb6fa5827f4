"""Estimates a whole GRPO iteration on an H100: counted calls, times each program's estimate.

It has 8 groups of 8 for Llama 3.1 8B in bfloat16, with prompts of 512 and answers of up to 1,024.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

import cards
import sizes
from counting import HEIGHTS, counts, write_small_model
from decoding import ANSWER, PROMPT, N
from maxengine.post_training import GRPOEngine
from maxengine.pretrained import LoRA, load
from maxengine.pretrained.sampling.sizes import Demand
from roofline import Estimate
from samplers import lowered
from times import Step, seen_share
from timing import print_row
from topology import devices_of

GROUPS = 8


def estimates(gpu_config: Path) -> dict[str, float]:
    """Returns each program's seconds."""
    mesh = jax.make_mesh((1,), ("data",), devices=devices_of("", gpu_config, 1))
    # A step computes only the real tokens, so answers of the mean length stand for uneven ones.
    ids = jax.ShapeDtypeStruct((GROUPS, N, ANSWER // 4), np.int32)
    batch = {"prompt": ids.update(shape=(GROUPS, PROMPT)), "tokens": ids, "loss_mask": ids}
    batch["advantages"] = jax.ShapeDtypeStruct((GROUPS, N), np.float32)
    texts = [range(PROMPT), *[range(PROMPT, PROMPT + ANSWER // 4)] * N] * GROUPS
    with cards.as_card(59), tempfile.TemporaryDirectory() as folder:

        def build() -> GRPOEngine:
            model = load(sizes.written("8B", folder), lora=LoRA(32), mesh=mesh)
            return GRPOEngine(model, optax.adamw(1e-4), clip_norm=1.0, reference=False)

        engine, programs = nnx.eval_shape(build), dict[str, Any]()
        for height in HEIGHTS:
            programs |= lowered(engine.model, Demand(height // N, PROMPT), N, ANSWER).programs
            programs[f"Steps of {height}"] = programs.pop("token")
        seconds = {name: Estimate(x.compile().as_text()).seconds for name, x in programs.items()}
        share = seen_share(Step("8B", None, ANSWER, engine="grpo"), texts)
        return seconds | {
            "step": Estimate(str(engine.lower(batch).compile().as_text()), share).seconds
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu-config", type=Path, required=True, help="XLA's description of it")
    parser.add_argument("--batches", type=int, default=40)
    args = parser.parse_args()
    seconds = estimates(args.gpu_config)
    print(f"Estimated from programs that jax {jax.__version__} compiled, and not run: {seconds}")
    for max_lag in 0, 4:
        with tempfile.TemporaryDirectory() as folder:
            found = counts(write_small_model(Path(folder), ANSWER), ANSWER, max_lag, args.batches)
        parts = {
            "Decoding": sum(found[x] * seconds[x] for x in seconds if x.startswith("Steps")),
            "Merging": seconds["merging"],
            "Prefills": found["Prompts"] * seconds["prefill"],
            "Reading": found["Readings"] * seconds["reading"],
            # The forward pass for the importance weights is under half of a step.
            "Training": seconds["step"] * (1.5 if max_lag else 1),
        }
        if not max_lag:
            print_row("max_lag", *found, *parts, "Seconds in all", header=True)
        figures = *found.values(), *parts.values(), sum(parts.values())
        print_row(str(max_lag), *(f"{x:.4g}" for x in figures))


if __name__ == "__main__":
    main()
