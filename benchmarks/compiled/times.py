"""Estimates the time of training steps on an H100, from programs that are compiled and not run."""

import argparse
import math
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import transformers
from flax import nnx

import cards
import sizes
from maxengine._forest import Images
from maxengine.post_training import DistillEngine, DPOEngine, GRPOEngine, SFTEngine
from maxengine.post_training._sizing import rounded_up
from maxengine.pretrained import Decoder, LoRA, load
from maxengine.pretrained.model.experts import ExpertMatrices, Router
from maxengine.pretrained.model.parts import Parts
from maxengine.pretrained.model.vision.qwen3_5 import Qwen3_5Tower
from roofline import PEAK, Estimate
from timing import print_row
from topology import devices_of


class Step(NamedTuple):
    """A step under AdamW and default options, with adapters of rank 32 unless `targets` is None."""

    size: str
    quantize: Any
    length: int
    gibibytes: int = 59
    rows: int = 1
    documents: int = 1
    engine: str = "sft"
    targets: tuple[str, ...] | None = ("all-linear",)
    has_images: bool = False


STEPS = {
    "bfloat16": Step("8B", None, 4096, rows=2),
    "fp8": Step("8B", "fp8", 4096, rows=2),
    "nf4": Step("8B", "nf4", 8192),
    "nf4_small_card": Step("8B", "nf4", 8192, 18),
    "nf4_long": Step("8B", "nf4", 32_768, 18),
    "experts": Step("Qwen3-30B-A3B", "nf4", 8192),
    "recurrent": Step("Qwen3.5-9B", "nf4", 8192),
    # Nothing was tuned to these.
    "full_context": Step("8B", "nf4", 131_072, 18),
    "two_long_documents": Step("8B", "nf4", 32_768, 18, documents=2),
    "0.6B": Step("Qwen3-0.6B", None, 2048, rows=4),
    "odd_length": Step("8B", None, 2999, rows=3),
    "30_documents": Step("8B", None, 8192, documents=30),
    "dpo": Step("8B", "nf4", 1024, rows=4, engine="dpo"),
    "grpo": Step("8B", "nf4", 1024, rows=8, engine="grpo"),
    "distillation": Step("1B", None, 4096, rows=2, engine="distill"),
    "full_tuning": Step("1B", None, 4096, rows=2, targets=None),
    "70B": Step("70B", "nf4", 8192),
    "adapted_experts": Step("Qwen3-30B-A3B", "nf4", 8192, targets=("all-linear", "experts")),
    "recurrent_small_card": Step("Qwen3.5-9B", "nf4", 8192, 18),
    "images": Step("Qwen3.5-9B", "nf4", 8192, has_images=True),
    "gpt-oss": Step("gpt-oss-20b", "nf4", 8192),
    "gpt-oss_small_card": Step("gpt-oss-20b", "nf4", 8192, 22),
    **{x: Step(x, "nf4", 8192) for x in sizes.OTHERS if "Gemma" in x or "35B" in x},
}


def engine_for(step: Step, mesh: Any) -> Any:
    def model(size: str, targets: Any) -> Decoder:
        lora = targets and LoRA(32, targets=targets)
        with tempfile.TemporaryDirectory() as folder:
            return load(sizes.written(size, folder), quantize=step.quantize, lora=lora, mesh=mesh)

    kinds = {"sft": SFTEngine, "dpo": DPOEngine, "grpo": GRPOEngine, "distill": DistillEngine}
    teacher = {"teacher": model("8B", None)} if step.engine == "distill" else {}
    trained = model(step.size, step.targets)
    return kinds[step.engine](trained, optax.adamw(1e-4), clip_norm=1.0, **teacher)


def batch_for(step: Step) -> tuple[Any, list[range]]:
    """Returns the batch, and the positions of each text. Prompts and answers have `length`."""
    prompt_at, answer_at = range(step.length), range(step.length, 2 * step.length)
    ids = jax.ShapeDtypeStruct((step.rows, step.length), np.int32)
    rows: dict[str, Any] = {"tokens": ids, "loss_mask": ids}
    prompt = {"prompt": ids}
    if step.engine == "dpo":
        return prompt | {"chosen": rows, "rejected": rows}, [
            prompt_at,
            answer_at,
            answer_at,
        ] * step.rows
    if step.engine == "grpo":
        group = dict.fromkeys(rows, ids.update(shape=(1, *ids.shape)))
        group["advantages"] = jax.ShapeDtypeStruct((1, step.rows), np.float32)
        return group | {"prompt": ids.update(shape=(1, step.length))}, [
            prompt_at,
            *[answer_at] * step.rows,
        ]
    if step.has_images:
        embeddings = jax.ShapeDtypeStruct((*ids.shape, 4096), "bfloat16")
        rows["images"] = Images(embeddings, ids.update(shape=(*ids.shape, 2)))
    texts = [range(step.length // step.documents)] * step.documents * step.rows
    return rows | {"segment_ids": ids, "positions": ids}, texts


def forward_flops(model: Decoder, texts: list[range]) -> tuple[float, float]:
    """Returns the useful FLOPs in the weights' products, and those in attention."""
    chosen = next((x.chosen for _, x in nnx.iter_modules(model) if isinstance(x, Router)), 0)
    weights, attention = 0.0, 0.0
    for *_, layer in model.linear_layers():
        share = chosen / layer.weight.shape[1] if isinstance(layer, ExpertMatrices) else 1
        weights += share * math.prod(layer.weight.shape)
    for numbers, layer in (x for x in model.stacks() if not x.layer.is_recurrent):
        for window in model.config.constants(numbers).window:
            pairs = sum(np.minimum(np.array(x) + 1.0, window).sum() for x in texts)
            attention += 4 * layer.mixer.width * pairs
    return 2 * weights * sum(map(len, texts)), attention


def limit(step: Step, engine: Any, texts: list[range]) -> float:
    """Returns the seconds that the useful FLOPs take at the peak. Nothing is computed again."""
    products, attention = forward_flops(engine.model, texts)
    products /= 2 if step.quantize == "fp8" else 1
    total = (2 if step.targets else 3) * products + 3.5 * attention
    other = getattr(engine, "teacher", None) or getattr(engine, "reference", None)
    return (total + (0 if other is None else sum(forward_flops(other, texts)))) / PEAK


def seen_share(step: Step, texts: list[range]) -> float:
    """Returns the share of a causal row that attention visits. Groups are laid out in one row."""
    tokens = sum(map(len, texts))
    row = step.length if step.engine in ("sft", "distill") else rounded_up(tokens)
    # Each query also visits about a tile of 128 keys that it does not see.
    return min(sum(sum(x) + 128 * len(x) for x in texts) / (max(tokens, row) * row / 2), 1)


def report(name: str, gpu_config: Path, top: int, keep: Path | None) -> None:
    step, start = STEPS[name], time.perf_counter()
    mesh = jax.make_mesh((1,), ("data",), devices=devices_of("", gpu_config, 1))
    batch, texts = batch_for(step)
    with cards.as_card(step.gibibytes):
        engine = nnx.eval_shape(lambda: engine_for(step, mesh))
        memory = engine.memory_report(batch)["total"]
        seconds, text = time.perf_counter() - start, engine.lower(batch).compile().as_text()
    if keep:
        (keep / f"{name}.txt").write_text(text)
    estimate = Estimate(text, seen_share(step, texts))
    least = limit(step, engine, texts)
    times = (
        f"{1e3 * estimate.seconds:,.0f}",
        f"{1e3 * least:,.0f}",
        f"{estimate.seconds / least:.2f}",
    )
    fitted = f"{memory / 2**30:.1f} of {step.gibibytes}"
    print_row(name, *times, fitted, f"{seconds:.0f} s", estimate.by_category())
    for line in [*estimate.slowest(top), *(f"Blind spot: {x}" for x in estimate.blind_spots)]:
        print(line)


def report_tower(gpu_config: Path, tokens: int = 1024) -> None:
    """Qwen3.5-9B's vision tower, on one picture. It is a program of its own."""
    config = transformers.AutoConfig.for_model("qwen3_5", vision_config={"out_hidden_size": 4096})
    mesh = jax.make_mesh(
        (1,), ("data",), (jax.sharding.AxisType.Auto,), devices=devices_of("", gpu_config, 1)
    )

    def build() -> Any:
        parts = Parts(lambda x: jnp.zeros(x.stack + x.shape, "bfloat16"), 1e-6, 0, ())
        patches = jnp.zeros((tokens, 4, 1536), "bfloat16")
        return Qwen3_5Tower(parts, config), patches, jnp.zeros((tokens, 4, 2), "i4"), tokens

    inputs = jax.eval_shape(build)
    with cards.as_card(59), jax.set_mesh(mesh):
        compiled = jax.jit(lambda tower, *x: tower(*x)).lower(*inputs).compile()
    # The estimate takes attention to be causal, and here every patch sees all.
    estimate, memory = Estimate(str(compiled.as_text()), 2), compiled.memory_analysis()
    size = (memory.argument_size_in_bytes + memory.temp_size_in_bytes) / 2**30  # type: ignore[union-attr]
    print(
        f"The tower takes {1e3 * estimate.seconds:.0f} ms and {size:.2f} GiB for {tokens:,} tokens."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu-config", type=Path, required=True, help="XLA's description of it")
    parser.add_argument("--only", nargs="+", choices=STEPS, default=STEPS)
    parser.add_argument("--top", type=int, default=0, help="lists this many of the slowest kernels")
    parser.add_argument("--keep", type=Path, help="a folder for each step's HLO")
    args = parser.parse_args()
    print(f"Estimated from programs that jax {jax.__version__} compiled, and not run.\n")
    columns = "ms", "Limit", "Times the limit", "GiB", "Compiling", "Parts, in ms"
    print_row("Step", *columns, header=True)
    for name in args.only:
        report(name, args.gpu_config, args.top, args.keep)
    if "images" in args.only:
        report_tower(args.gpu_config)


if __name__ == "__main__":
    main()
