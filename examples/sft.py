"""Supervised fine-tuning with LoRA, on your file or on Python's docstrings."""

import argparse
import builtins
import inspect
import math
import os
import re
import time
import zlib

import optax
from transformers import AutoTokenizer

from maxengine import Checkpoints
from maxengine.post_training import SFTEngine
from maxengine.pretrained import LoRA, chat_batches, export, load

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", help="JSON Lines, or a JSON array")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder")
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--learning-rate", type=float, default=1e-3)
parser.add_argument("--rank", type=int, default=8, help="of the LoRA adapters")
parser.add_argument("--rows", type=int, default=4, help="per step")
parser.add_argument("--max-length", type=int, help="of a row, in tokens (512 with --data)")
parser.add_argument("--held-out", type=int, default=32, help="examples, and at most a fifth")
parser.add_argument("--microbatches", type=int, default=1, help="parts of each step")
parser.add_argument("--remat", action="store_true", help="recompute layers, to save memory")
parser.add_argument("--bfloat16", action="store_true", help="hold the base in it")
parser.add_argument("--checkpoints", help="a folder or a gs:// URL (default: one in out/)")
parser.add_argument("--save-every", type=int, default=10, help="in steps")
parser.add_argument("--export", help="a folder for the merged model")
args = parser.parse_args()

summaries = {  # The data, unless there is a file.
    doc.partition("\n")[0]: f"What does {module.__name__}.{name} do?"
    for module in (builtins, math, os, time)
    for name, fn in inspect.getmembers(module, inspect.isroutine)
    if (doc := inspect.getdoc(fn)) and re.match(r"[A-Z][^(\n]{18,68}\.$", doc, re.M)
}
examples = [{"prompt": question, "completion": text} for text, question in summaries.items()]

tokenizer = AutoTokenizer.from_pretrained(args.model)
shape = {"length": args.max_length or (512 if args.data else 80), "rows": args.rows}
data = chat_batches(args.data or examples, tokenizer, overlong="cut", **shape)
training, held_out = data.split(min(args.held_out, max(data.examples // 5, 1)))

dtype = "bfloat16" if args.bfloat16 else "float32"
model = load(args.model, lora=LoRA(args.rank), dtype=dtype, remat=args.remat)
tx = optax.adamw(optax.cosine_decay_schedule(args.learning_rate, args.steps))
engine = SFTEngine(model, tx, clip_norm=1.0, num_microbatches=args.microbatches)

# Named after all that makes the run, so that the same command resumes and another starts anew.
run = args.model, args.steps, args.learning_rate, args.rank, dtype, training.fingerprint
directory = args.checkpoints or f"out/sft-{zlib.crc32(repr(run).encode()):08x}"
checkpoints = Checkpoints(directory, every=args.save_every, include_frozen=False)
print(f"Held-out loss {engine.evaluate(held_out)['loss']:.3f} before")
engine.fit(training, until_step=args.steps, checkpoints=checkpoints)
print(f"Held-out loss {engine.evaluate(held_out)['loss']:.3f} after. The run is in {directory}.")
if args.export:
    export(model, args.export, merge=True)
