"""A LoRA step on SmolVLM, from a picture's file to the update, beside transformers and PEFT.

Then the memory that reading many pictures takes.
"""

import io
import itertools
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import optax
import pyarrow.parquet
from flax import nnx
from PIL import Image

import peers
from maxengine.post_training import SFTEngine
from maxengine.pretrained import LoRA, chat_batches, export, load
from maxengine.pretrained.data.template import Template
from maxengine.pretrained.rl.prompts import read_prompts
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


def read_all(path: str) -> None:
    """Reads a file for SFT and for GRPO, and prints the process's peak. Nothing is encoded."""
    model = nnx.eval_shape(lambda: load(SMOLVLM, images=True))
    model.processor.limit(64)
    batches = chat_batches(path, model.processor, length=512, rows=1)
    prompts = read_prompts(batches, Template(model.processor), None, None, model)
    assert len(prompts.kept) == batches.examples
    # The peak that `resource` reports would start from that of the parent process.
    print(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def memory() -> None:
    print_row("Pictures in a Parquet file", "Its MiB", "The peak, in MiB", header=True)
    rng = np.random.default_rng(0)

    def record() -> dict[str, Any]:
        noise = Image.fromarray(rng.integers(256, size=(256, 256, 3), dtype=np.uint8))
        noise.save(stored := io.BytesIO(), "BMP")
        return TEXT | {"image": stored.getvalue()}

    for count in 1000, 4000:
        with tempfile.NamedTemporaryFile(suffix=".parquet") as file:
            table = pyarrow.Table.from_pylist([record() for _ in range(count)])
            pyarrow.parquet.write_table(table, file.name, row_group_size=100)  # As `datasets` does.
            peak = int(subprocess.check_output([sys.executable, __file__, "read", file.name]))
            print_row(count, Path(file.name).stat().st_size // 2**20, peak // 2**10)


if __name__ == "__main__" and sys.argv[1:2] == ["read"]:
    read_all(sys.argv[2])
elif __name__ == "__main__":
    ROUNDS, parts = rounds_and_parts(__doc__, steps, memory)
    print(f"On {machine()}. Ratios are medians, with quartiles.\n")
    for part in parts:
        part()
