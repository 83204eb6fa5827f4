"""The held-out loss after the same LoRA run on SmolLM2, with its base stored in five ways."""

from pydoc_data.topics import topics
from typing import Any

import optax

import llama
from maxengine.post_training import SFTEngine
from maxengine.pretrained import LoRA, load, text_batches
from timing import machine, print_row

STEPS = 30
BASES: dict[str, dict[str, Any]] = {
    "float32": {"dtype": "float32"},
    "bfloat16": {"dtype": "bfloat16"},
    "int8": {"dtype": "bfloat16", "quantize": "int8"},
    "fp8": {"dtype": "bfloat16", "quantize": "fp8"},
    "NF4": {"dtype": "bfloat16", "quantize": "nf4"},
}


def losses(**options: Any) -> tuple[float, float]:
    """Returns the loss before and after training on paragraphs of Python's own help."""
    model = load(llama.SMOLLM2, lora=LoRA(8), **options)
    texts = dict.fromkeys(" ".join(x.split()) for x in "\n\n".join(topics.values()).split("\n\n"))
    records = [{"text": text} for text in texts if 200 < len(text) < 500]
    training, held_out = text_batches(records, model.tokenizer, length=256, rows=1).split(24)
    engine = SFTEngine(model, optax.adamw(1e-3), clip_norm=1.0)
    before = engine.evaluate(held_out)["loss"]
    engine.fit(training, until_step=STEPS, progress=False)
    return before, engine.evaluate(held_out)["loss"]


def main() -> None:
    print(f"{STEPS} steps of 256 tokens, on {machine()}.\n")
    print_row("Base", "Before", "After", "Over float32's", header=True)
    results = {}
    for name, options in BASES.items():
        before, results[name] = losses(**options)
        gap = results[name] / results["float32"] - 1
        print_row(name, f"{before:.3f}", f"{results[name]:.3f}", f"{gap:+.1%}")


if __name__ == "__main__":
    main()
