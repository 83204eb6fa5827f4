"""A whole GRPO iteration, where the answers' lengths are log-normal.

The model has SmolLM2's shapes, and weights with which it draws a length and then counts down to its
stop token. So every contender runs its own sampler, unchanged. If $BASELINE is the path of another
checkout, that release takes its iterations in turn.
"""

import contextlib
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import optax
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file, save_file
from transformers import AutoTokenizer

import llama
import peers
from counting import count_down
from maxengine.post_training import GRPOEngine
from maxengine.pretrained import LoRA, load, rollouts
from timing import Runner, interleave, machine, ratio, rounds_and_parts

N, ROWS, MAX_TOKENS = 8, 2, 128
PROMPT = [{"role": "user", "content": " the" * 34}]  # With the template, 64 tokens.
FIRST_COUNTER = 1000


def write_counting_model(folder: Path) -> None:
    tokenizer: Any = AutoTokenizer.from_pretrained(llama.SMOLLM2)
    tokenizer.save_pretrained(folder)
    config = json.loads(Path(hf_hub_download(llama.SMOLLM2, "config.json")).read_text())
    config |= {"tie_word_embeddings": False, "torch_dtype": "float32"}
    (folder / "config.json").write_text(json.dumps(config))
    given = load_file(hf_hub_download(llama.SMOLLM2, "model.safetensors"))
    tensors = {name: x.astype(np.float32) for name, x in given.items()}
    chain = [tokenizer.eos_token_id, *range(FIRST_COUNTER, FIRST_COUNTER + 2 * MAX_TOKENS)]
    opener = tokenizer.apply_chat_template(PROMPT, add_generation_prompt=True)["input_ids"][-1]
    count_down(tensors, opener, chain, MAX_TOKENS / 4)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def start(job: dict[str, Any]) -> Runner:
    """Takes the batches that will be timed once before, so that all their shapes are compiled."""
    model = load(job["model"], dtype="float32", lora=LoRA(8))
    engine = GRPOEngine(model, optax.adamw(1e-7), clip_norm=1.0, reference=False)
    sizes: dict[str, Any] = {"n": N, "rows": ROWS, "max_tokens": MAX_TOKENS}
    tokenizer, examples = AutoTokenizer.from_pretrained(job["model"]), [{"prompt": PROMPT}] * 99
    batches = rollouts(engine, examples, tokenizer, lambda _, text: len(text), **sizes)

    def run(steps: int) -> None:
        if job["loop"] == "fit":
            engine.fit(batches, until_step=int(engine.step[...]) + steps, progress=False)
        else:
            for _ in range(steps):
                engine.train_step(next(batches))
            engine.wait()

    run(job["rounds"])
    if (history := engine.last_history) is not None:
        length = history["answer_length"].mean()
        print(f"Answers have {length:.1f} tokens on average.", file=sys.stderr)
    batches.set_state(0)
    return run


def compare(loop: str) -> None:
    settings = {"num_generations": N, "max_completion_length": MAX_TOKENS, "top_k": 0}
    settings["per_device_train_batch_size"] = N * ROWS
    with contextlib.ExitStack() as stack:
        write_counting_model(Path(folder := stack.enter_context(tempfile.TemporaryDirectory())))
        job = {"model": folder, "loop": loop, "rounds": ROUNDS}
        runners = stack.enter_context(peers.with_baseline(__file__, job))
        data = {"model": folder, "rows": [{"prompt": PROMPT}] * 99, "settings": settings}
        if loop == "fit":
            for run in stack.enter_context(peers.in_torch("GRPO", data)).values():
                run(1)
                runners["TRL"] = run
        seconds = interleave(runners, ROUNDS, burst=0, warm_up=0)
    ours = seconds.pop("maxengine")
    print(f"In {loop}, an iteration takes {statistics.mean(ours):.1f} s.")
    for name, theirs in seconds.items():
        in_all = sum(theirs) / sum(ours)
        print(f"  {name} takes {in_all:.2f} times that in all, by rounds {ratio(theirs, ours)}.")


def fit() -> None:
    compare("fit")


def by_hand() -> None:
    """`next` also computes the log-probabilities for further steps on the batch."""
    compare("a loop of one's own")


if __name__ == "__main__" and sys.argv[1:] == ["serve"]:
    peers.serve(start)
elif __name__ == "__main__":
    ROUNDS, parts = rounds_and_parts(__doc__, fit, by_hand)
    print(f"On {machine()}. Ratios by rounds are medians, with quartiles.\n")
    for part in parts:
        part()
