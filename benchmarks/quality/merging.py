"""How far a merged model in bfloat16 is from the tuned one, in an export and in the sampler."""

import contextlib
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax

import llama
from maxengine.post_training import GRPOEngine, SFTEngine
from maxengine.pretrained import LoRA, chat_batches, export, load, rollouts
from maxengine.pretrained.sampling import decoding, weights
from timing import print_row

SAMPLE = Path(__file__).parents[2] / "examples" / "sample.jsonl"


def tuned(rate: float, dtype: str) -> tuple[Any, Any]:
    """Returns SmolLM2 after 12 steps, and held-out batches."""
    model = load(llama.SMOLLM2, lora=LoRA(8), dtype=dtype)
    training, held_out = chat_batches(SAMPLE, model.tokenizer, length=64, rows=4).split(8)
    SFTEngine(model, optax.adamw(rate)).fit(training, until_step=12, progress=False)
    return model, held_out


def divergences(rate: float) -> dict[str, float]:
    """Returns the mean KL divergence at held-out answers' tokens. All compute in float32."""
    model, held_out = tuned(rate, "float32")

    def logprobs(model: Any) -> np.ndarray:
        scores = (
            jax.nn.log_softmax(model(x["tokens"]))[:, :-1][x["loss_mask"][:, 1:]] for x in held_out
        )
        return np.concatenate(list(scores), dtype=np.float64)

    with tempfile.TemporaryDirectory() as folder:
        export(model, folder, merge=True)
        found = {"The base": logprobs(load(llama.SMOLLM2, dtype="float32"))}
        nearest = jax.tree.map(jnp.float32, load(folder, dtype="bfloat16"))
        found["Rounded to the nearest"] = logprobs(nearest)
        export(model, folder, merge=True, dtype="bfloat16")
        found["As export rounds"] = logprobs(load(folder, dtype="float32"))
    exact = logprobs(model)
    return {k: float((np.exp(exact) * (exact - x)).sum(axis=1).mean()) for k, x in found.items()}


def sampler_gaps(rate: float) -> dict[str, float]:
    """Returns `sampler_gap` for a model in bfloat16, on the path that an accelerator takes."""
    model, held_out = tuned(rate, "bfloat16")
    engine, found = GRPOEngine(model, optax.sgd(0), reference=False), {}
    answers = rollouts(
        engine, held_out, model.tokenizer, lambda _, x: len(x), n=4, rows=8, max_tokens=24
    )
    ways: dict[str, Any] = {
        "Not merged": mock.patch.object(weights, "merged", lambda model: model),
        "Rounded to the nearest": mock.patch.object(
            weights, "round_stochastically", lambda x, dtype, _: x.astype(dtype)
        ),
        "As the sampler rounds": contextlib.nullcontext(),
    }
    for name, way in ways.items():
        weights.merging.cache_clear()
        with way, mock.patch.object(decoding, "_LARGEST_COPY", 0):
            found[name] = engine.evaluate(answers)["sampler_gap"]
    return found


def main() -> None:
    for measure in divergences, sampler_gaps:
        results = {rate: measure(rate) for rate in (1e-4, 1e-3)}
        print_row("Rate", *results[1e-4], header=True)
        for rate, found in results.items():
            print_row(f"{rate:g}", *(f"{x:.1e}" for x in found.values()))


if __name__ == "__main__":
    main()
