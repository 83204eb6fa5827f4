"""A LoRA step on SmolVLM, from a picture's file to the update, beside transformers and PEFT."""

import itertools
import statistics
import tempfile
from pathlib import Path

import numpy as np
import optax
from PIL import Image

import peers
from maxengine.post_training import SFTEngine
from maxengine.pretrained import LoRA, chat_batches, export, load
from timing import interleave, machine, print_row, ratio, rounds_and_parts

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TEXT = {"prompt": "What does this form say?", "completion": "It is an invoice for a lamp. " * 4}


def compare(tokens: int, folder: Path) -> None:
    """Every step has a new picture, so no embedding is used twice."""
    rng, records = np.random.default_rng(0), []
    for number in range(ROUNDS + 1):
        coarse = Image.fromarray(rng.integers(256, size=(60, 80, 3), dtype=np.uint8))
        coarse.resize((800, 600)).save(path := folder / f"{number}.jpg")
        records.append(TEXT | {"image": str(path)})
    model = load(SMOLVLM, images=True, dtype="float32", lora=LoRA(8))
    model.processor.limit(tokens)
    export(model, folder / "adapter")
    data = chat_batches(records, model.processor, length=2048, rows=1)
    batches = iter(data.resized(length=(length := data.counts["longest"]), rows=1))
    engine = SFTEngine(model, optax.adamw(1e-7), clip_norm=1.0)

    def run(steps: int) -> None:
        for batch in itertools.islice(batches, steps):
            engine.train_step(batch).loss.block_until_ready()

    with peers.in_torch(
        "images", {"adapter": str(folder / "adapter"), "records": records}
    ) as theirs:
        seconds = interleave({"maxengine": run} | theirs, ROUNDS, burst=0, warm_up=1)
    ours = seconds.pop("maxengine")
    times = f"{statistics.median(ours):.1f} s", *(ratio(x, ours) for x in seconds.values())
    print_row(f"{data.counts['tokens of images'] // len(records)} of {length}", *times)


def steps() -> None:
    print_row("A picture's tokens", "A step", "transformers' time over ours", header=True)
    for tokens in 64, 320:
        with tempfile.TemporaryDirectory() as folder:
            compare(tokens, Path(folder))


if __name__ == "__main__":
    ROUNDS, parts = rounds_and_parts(__doc__, steps)
    print(f"On {machine()}. Ratios are medians, with quartiles.\n")
    for part in parts:
        part()
