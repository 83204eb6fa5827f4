"""Sampling, loading and reading chat data, each against the least that the job could take."""

import contextlib
import functools
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file
from transformers import AutoTokenizer

import llama
import peers
from maxengine.pretrained import Decoder, LoRA, chat_batches, generate, load, text_batches
from maxengine.pretrained.model.families import read_config
from timing import Runner, interleave, machine, ratio, rounds_and_parts, timed

# Prints by how many bytes the peak of memory rises while the statement in argv[1] runs.
PEAK = """
import re, sys, jax, transformers
from maxengine.pretrained import chat_batches, load, text_batches
def kib(name):
    return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[2])
transformers.AutoConfig.for_model("llama"), jax.jit(abs)(1).block_until_ready()
before = kib("VmRSS")
exec(sys.argv[1])
print(1024 * (kib("VmHWM") - before))
"""


def peak_bytes(statement: str) -> int:
    return int(subprocess.check_output([sys.executable, "-c", PEAK, statement, llama.SMOLLM2]))


def repeated(fn: Callable[[], Any]) -> Runner:
    def run(steps: int) -> None:
        for _ in range(steps):
            jax.block_until_ready(fn())

    return run


def decoding() -> None:
    """A step's time is that of 64 tokens less that of 2, so that the prompt's is left out."""
    model, plain = load(llama.SMOLLM2, dtype="float32", lora=LoRA(8)), llama.load(8)
    prompt, key = np.random.default_rng(0).integers(3, 49152, (1, 256)), jax.random.key(0)
    stacks = [layer.node.weight[...] for layer in model.linear_layers()]
    weights = [x for stack in stacks for x in (stack if stack.ndim == 3 else [stack])]
    inputs = [jnp.ones((8, x.shape[1])) for x in weights]
    products = jax.jit(lambda xs, ws: [x @ w.T for x, w in zip(xs, ws, strict=True)])
    runners = {"products": repeated(lambda: products(inputs, weights))}
    with contextlib.ExitStack() as stack:
        for size in 2, 64:
            sizes: dict[str, Any] = {"max_tokens": size, "n": 8, "stop": [], "key": key}
            runners[f"maxengine {size}"] = repeated(
                lambda sizes=sizes: generate(model, prompt.tolist(), **sizes)  # type: ignore[misc]
            )
            runners[f"by hand {size}"] = repeated(
                lambda size=size: llama.sample(
                    plain, prompt, np.array([256]), key, steps=size, repeats=8
                )  # type: ignore[misc]
            )
            settings = {"num_return_sequences": 8, "max_new_tokens": size, "min_new_tokens": size}
            data = {"prompt": prompt[0].tolist(), "settings": settings | {"top_k": 0}}
            for run in stack.enter_context(peers.in_torch("generate", data)).values():
                runners[f"transformers {size}"] = run
        seconds = interleave(runners, ROUNDS, burst=0.5, warm_up=1)
    print(f"A pass of bare products takes {1000 * statistics.median(seconds['products']):.0f} ms.")
    for name in (x.removesuffix(" 2") for x in seconds if x.endswith(" 2")):
        whole = np.array(seconds[f"{name} 64"])
        steps = ratio(list((whole - seconds[f"{name} 2"]) / 62), seconds["products"])
        print(
            f"{name}: a decoding step takes {steps} times that, and all {np.median(whole):.1f} s."
        )


def loading() -> None:
    """The model has the shape of Llama 3.2 1B."""
    config = {"model_type": "llama", "vocab_size": 128_256, "tie_word_embeddings": True}
    config |= {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    config |= {"num_attention_heads": 32, "num_key_value_heads": 8}
    tensors = {}

    def make(tensor: Any) -> Any:
        tensors.update(dict.fromkeys(tensor.names, np.ones(tensor.shape, jnp.bfloat16)))
        return np.zeros(())

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        Decoder(read_config(Path(folder)), make)
        save_file(tensors, file := Path(folder, "model.safetensors"))
        peak, size = peak_bytes(f"load({folder!r})"), file.stat().st_size
    print(
        f"Loading {size / 2**30:.2f} GiB raises the peak of memory by {peak / size:.2f} times that."
    )


def reading(count: int = 100_000) -> None:
    """The baseline is `apply_chat_template` on lists of 1,000, which makes no masks or batches."""
    tokenizer = AutoTokenizer.from_pretrained(llama.SMOLLM2)
    texts = [x for x in "".join(topics.values()).split("\n\n") if 40 < len(x) < 400]
    turns = np.random.default_rng(0).integers(len(texts), size=(count, 2))
    conversations = [
        [{"role": "user", "content": texts[i]}, {"role": "assistant", "content": texts[j]}]
        for i, j in turns
    ]

    def tokenize() -> None:
        for start in range(0, count, 1000):
            tokenizer.apply_chat_template(conversations[start : start + 1000])

    with tempfile.TemporaryDirectory() as folder:
        path, peaks = Path(folder, "data.jsonl"), []
        for size in count // 2, count:
            path.write_text("\n".join(json.dumps({"messages": x}) for x in conversations[:size]))
            peaks.append(peak_bytes(f"chat_batches({str(path)!r}, tokenizer, length=1024, rows=8)"))

        def first_batch() -> None:
            next(iter(chat_batches(path, tokenizer, length=1024, rows=8)))

        rounds = [(timed(first_batch), timed(tokenize)) for _ in range(ROUNDS)]
    ours, theirs = map(list, zip(*rounds, strict=True))
    print(
        f"{count:,} conversations take {ratio(ours, theirs)} times the tokenizer's "
        f"{statistics.median(theirs):.0f} s, and {peaks[1] >> 20} MiB. Half take {peaks[0] >> 20}."
    )


def growth() -> None:
    """Each source is read at one size and at ten times that."""
    tokenizer, text = AutoTokenizer.from_pretrained(llama.SMOLLM2), "".join(topics.values())
    exchange = [{"role": role, "content": text[:200]} for role in ("user", "assistant")]
    sources: dict[str, tuple[Callable[..., Any], Callable[[int], Any]]] = {
        "text in one document": (text_batches, lambda size: [{"text": text * 2 * size}]),
        "turns, up to 2,000": (
            chat_batches,
            lambda size: [{"messages": exchange * 100 * size}] * 10,
        ),
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, (read, make) in sources.items():
            runners, peaks = {}, []
            for size in 1, 10:
                (path := Path(folder, f"{size}.json")).write_text(json.dumps(make(size)))
                call = functools.partial(read, path, tokenizer, length=2**17, rows=1)
                runners[str(size)] = repeated(lambda call=call: call() and None)  # type: ignore[misc]
                peaks.append(
                    peak_bytes(f"{read.__name__}({str(path)!r}, tokenizer, length=2**17, rows=1)")
                )
            seconds = interleave(runners, ROUNDS, burst=0, warm_up=1)
            print(
                f"Ten times the {name}: {ratio(seconds['10'], seconds['1'])} times the time, and "
                f"{peaks[1] / peaks[0]:.1f} times the memory ({peaks[1] >> 20} MiB)."
            )


if __name__ == "__main__":
    ROUNDS, parts = rounds_and_parts(__doc__, decoding, loading, reading, growth)
    print(f"On {machine()}. Ratios are medians, with quartiles.\n")
    for part in parts:
        part()
