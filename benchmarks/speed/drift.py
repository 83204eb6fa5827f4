"""Counts the programs of runs whose lengths drift eightfold, on a small random model."""

import collections
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import psutil

import small
from maxengine.post_training import DPOEngine, GRPOEngine
from maxengine.pretrained import LoRA, Samples, chat_batches, load, rollouts
from timing import machine, print_row

STEPS, ROWS = 500, 4
RNG = np.random.default_rng(0)
COMPILED: collections.Counter[str] = collections.Counter()


def lengths(step: int, *shape: int) -> np.ndarray:
    """Their median rises from 12 to 96 over the first half of the run, and then falls back."""
    median = 12 * 8 ** (1 - abs(2 * step / STEPS - 1))
    return np.clip(RNG.lognormal(np.log(median), 0.4, shape), 1, 256).astype(int)


def dpo(model: Any) -> tuple[Any, Callable[[], Any]]:
    sizes = np.concatenate([lengths(step, ROWS, 3) for step in range(STEPS)])
    pairs = [{"prompt": "a" * p, "chosen": "b" * c, "rejected": "c" * r} for p, c, r in sizes]
    batches = chat_batches(pairs, model.tokenizer, length=1024, rows=ROWS, shuffle=False)
    return DPOEngine(model, optax.adamw(1e-5)), iter(batches).__next__


def grpo(model: Any) -> tuple[Any, Callable[[], Any]]:
    def sample(_: Any, prompts: Any, *, n: int, max_tokens: int, **options: Any) -> Samples:
        shape = len(prompts), n, max_tokens
        is_real = np.arange(max_tokens) < lengths(int(engine.step[...]), *shape[:2], 1)
        tokens = np.where(is_real, RNG.integers(3, 200, shape), -100)
        return Samples(tokens, -5.0 * is_real, np.ones(shape[:2], bool))

    engine = GRPOEngine(model, optax.adamw(1e-5))
    sizes: dict[str, Any] = {"n": 4, "rows": ROWS, "max_tokens": 256}
    batches = rollouts(engine, ["?"], model.tokenizer, lambda _, x: len(x), sample=sample, **sizes)
    return engine, batches.__next__


def measure(start: Callable[[Any], Any], folder: Path) -> None:
    engine, draw = start(load(folder, dtype="float32", lora=LoRA(8)))
    process, real, computed, levels = psutil.Process(), 0, 0, []
    COMPILED.clear()
    for step in range(1, STEPS + 1):
        engine.train_step(batch := draw())
        parts = [batch] if "tokens" in batch else [batch["chosen"], batch["rejected"]]
        real += sum((x >= 0).sum() for x in [batch["prompt"], *(part["tokens"] for part in parts)])
        computed += engine.batch_for_loss(batch, stacked=False).size.tokens
        if step % 125 == 0:
            levels.append((process.memory_info().rss / 2**30, len(process.memory_maps(False))))
    memory, maps = zip(*levels, strict=True)
    programs = COMPILED["jit(train_step)"], COMPILED.total()
    print_row(
        start.__name__.upper(),
        *programs,
        f"{real / computed:.0%}",
        ", ".join(f"{x:.2f}" for x in memory),
        ", ".join(f"{x:,}" for x in maps),
    )


def count(event: str, duration_secs: float, **details: Any) -> None:
    if event.endswith("backend_compile_duration"):
        COMPILED[details["fun_name"]] += 1


if __name__ == "__main__":
    jax.monitoring.register_event_duration_secs_listener(count)
    print(f"On {machine()}. Memory and its maps are read after every 125 steps.\n")
    print_row("Run", "Steps compiled", "All programs", "Real tokens", "GiB", "Maps", header=True)
    with tempfile.TemporaryDirectory() as scratch:
        base = small.written("llama", Path(scratch))
        for each in dpo, grpo:
            measure(each, base)
