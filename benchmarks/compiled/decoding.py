"""Estimates the time of sampling on an H100, from programs that are compiled and not run."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import jax
from flax import nnx

import cards
import sizes
from maxengine.pretrained import LoRA, load
from maxengine.pretrained.sampling.sizes import Demand
from roofline import Estimate
from samplers import lowered
from timing import print_row
from topology import devices_of

PROMPT, ANSWER, N = 512, 1024, 8
# For each: the model, how it is quantised, the card's GiB, and `max_lag`.
CASES: dict[str, tuple[str, Any, int, int]] = {
    "bfloat16": ("8B", None, 59, 0),
    "nf4": ("8B", "nf4", 59, 0),
    "lagging": ("8B", None, 59, 4),
    "nf4_small_card": ("8B", "nf4", 18, 0),
    "fp8": ("8B", "fp8", 59, 0),
    "experts": ("Qwen3-30B-A3B", "nf4", 59, 0),
    "recurrent": ("Qwen3.5-9B", "nf4", 59, 0),
}


def report(name: str, groups: int, gpu_config: Path, top: int, keep: Path | None) -> None:
    size, quantize, gibibytes, max_lag = CASES[name]
    mesh = jax.make_mesh((1,), ("data",), devices=devices_of("", gpu_config, 1))
    with cards.as_card(gibibytes), tempfile.TemporaryDirectory() as folder:
        written, options = sizes.written(size, folder), {"quantize": quantize, "mesh": mesh}
        model = nnx.eval_shape(lambda: load(written, lora=LoRA(32), **options))
        found = lowered(model, Demand(groups, PROMPT, min(max_lag + 1, 4)), N, ANSWER)
        wanted = found.programs if groups > 1 else {"token": found.programs["token"]}
        texts = {program: x.compile().as_text() for program, x in wanted.items()}
    for program, text in texts.items():
        if keep:
            (keep / f"{name}_{groups}_{program}.txt").write_text(text)
        estimate = Estimate(text)
        shape = found.sizes.slots, "yes" if found.sizes.merges else "no"
        milliseconds = f"{1e3 * estimate.seconds:.1f}"
        print_row(name, *map(str, shape), program, milliseconds, estimate.by_category(digits=1))
        for line in [*estimate.slowest(top), *(f"Blind spot: {x}" for x in estimate.blind_spots)]:
            print(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu-config", type=Path, required=True, help="XLA's description of it")
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--groups", nargs="+", type=int, default=[1, 8], help=f"of {N} answers")
    parser.add_argument("--top", type=int, default=0, help="lists this many of the slowest kernels")
    parser.add_argument("--keep", type=Path, help="a folder for each program's HLO")
    args = parser.parse_args()
    print(f"Estimated from programs that jax {jax.__version__} compiled, and not run.\n")
    print_row("Case", "Slots", "Merged", "Program", "ms", "Parts, in ms", header=True)
    for name in args.only:
        for groups in args.groups:
            report(name, groups, args.gpu_config, args.top, args.keep)


if __name__ == "__main__":
    main()
