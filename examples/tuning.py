"""What the language-model examples share: options, held-out data, and a run that can resume."""

import argparse
import random
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import optax
from flax import nnx

import llama
from maxengine import Checkpoints
from maxengine.post_training import TokenEngine

T = TypeVar("T")


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return number


def options(doc: str | None, *, steps: int, learning_rate: float) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=doc)
    parser.add_argument("--model", default=llama.DEFAULT_MODEL, help="a name or a folder")
    parser.add_argument("--steps", type=positive, default=steps)
    parser.add_argument("--learning-rate", type=float, default=learning_rate)
    parser.add_argument("--rank", type=positive, default=8, help="of the LoRA adapters")
    parser.add_argument("--held-out", type=positive, default=32, help="examples to evaluate on")
    parser.add_argument("--export", type=Path, help="a folder for the merged model")
    return parser


def parse_for_a_file(parser: argparse.ArgumentParser, *, rows: int) -> argparse.Namespace:
    """Adds the options of a run over a file, and parses them all."""
    parser.add_argument("--data", type=Path, help="a JSON Lines file")
    parser.add_argument("--rows", type=positive, default=rows, help="per step")
    parser.add_argument("--max-length", type=positive, default=512, help="in tokens")
    parser.add_argument("--microbatches", type=positive, default=1, help="parts of each step")
    parser.add_argument("--remat", action="store_true", help="recompute layers, to save memory")
    parser.add_argument(
        "--bfloat16", action="store_true", help="compute in it, from float32 weights"
    )
    parser.add_argument("--checkpoints", help="a folder or a gs:// URL (default: one in out/)")
    parser.add_argument("--save-every", type=positive, default=10, help="in steps")
    args = parser.parse_args()
    if args.rows % args.microbatches:
        parser.error(f"--microbatches {args.microbatches} must divide --rows {args.rows}")
    return args


def split(examples: list[T], held_out: int) -> tuple[list[T], list[T]]:
    """Returns the examples to train on, and those to hold out: at most a fifth."""
    if len(examples) < 2:
        raise SystemExit(f"The data has {len(examples)} examples. Give it at least 2.")
    shuffled = random.Random(0).sample(examples, len(examples))
    count = max(1, min(held_out, len(examples) // 5))
    return shuffled[count:], shuffled[:count]


def epochs(examples: list[T]) -> Iterator[T]:
    """Yields the examples for ever, in a new order in each epoch, and alike in every run."""
    rng = random.Random(0)
    while True:
        yield from rng.sample(examples, len(examples))


def tune(
    engine_type: type[TokenEngine],
    args: argparse.Namespace,
    batches: Iterable[Any],
    held_out: list[Any],
    **engine_options: Any,
) -> None:
    """Trains adapters. Running the same command again resumes, or only exports."""
    folder = llama.find(args.model)
    if args.export:
        llama.prepare_export(folder, args.export)
    dtype = "bfloat16" if args.bfloat16 else "float32"
    model = llama.load(folder, lora_rank=args.rank, remat=args.remat, dtype=dtype)
    tx = optax.adamw(optax.cosine_decay_schedule(args.learning_rate, args.steps))
    engine_options |= {
        "wrt": nnx.LoRAParam,
        "clip_norm": 1.0,
        "num_microbatches": args.microbatches,
    }
    engine = engine_type(model, tx, **engine_options)

    def report(when: str) -> None:
        result = engine.evaluate(held_out)
        print(f"Held-out {when}:", ", ".join(f"{name} {x:.3f}" for name, x in result.items()))

    # Named after all that makes the run, so that another run is not taken for this one.
    run = args.model, args.steps, args.learning_rate, args.rank, args.rows, args.max_length
    name = zlib.crc32(args.data.read_bytes() if args.data else b"", zlib.crc32(repr(run).encode()))
    directory = args.checkpoints or f"out/{engine_type.__name__.lower()}-{name:08x}"
    checkpoints = Checkpoints(
        directory, every=args.save_every, max_rollbacks=2, include_frozen=False
    )
    report("before")
    engine.fit(batches, until_step=args.steps, checkpoints=checkpoints)
    report("after")
    if args.export:
        llama.export(model, folder, args.export)
    print(f"The adapters are in {directory}. Add --export FOLDER to write a merged model.")
