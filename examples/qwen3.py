"""Trains a model class that someone else wrote: Tunix's Qwen3, with qwix's LoRA.

It needs `pip install google-tunix`. The model is tiny and random, so nothing is downloaded.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import qwix
from flax import nnx
from tunix.models.qwen3.model import ModelConfig, Qwen3

from maxengine.post_training import SFTEngine, pack, pad


def inputs(batch: Any) -> tuple[Any, ...]:
    """Returns what Qwen3 is called with: tokens, positions, no cache, and an attention mask."""
    segments = batch["segment_ids"]
    mask = jnp.tri(segments.shape[1], dtype=bool) & (segments[:, :, None] == segments[:, None, :])
    return batch["tokens"], batch["positions"], None, mask


class Qwen3SFT(SFTEngine[Qwen3]):
    def hidden_states(self, model: Qwen3, batch: Any) -> jax.Array:
        return model(*inputs(batch), skip_lm_head=True)[0]

    def project(self, model: Qwen3, hidden: jax.Array) -> jax.Array:
        return model.compute_final_logits(hidden)


def main() -> None:
    counts = (np.arange(start, start + 4 + start % 9) for start in range(48))
    examples = [{"tokens": tokens, "loss_mask": tokens >= 0} for tokens in counts]
    packed, apart = (list(way(examples, length=32, rows=4)) for way in (pack, pad))

    sizes = {"num_layers": 2, "vocab_size": 64, "embed_dim": 32, "hidden_dim": 64, "head_dim": 8}
    config = ModelConfig(**sizes, num_heads=4, num_kv_heads=2, rope_theta=10_000, norm_eps=1e-6)
    provider = qwix.LoraProvider(module_path=".*_proj", rank=8, alpha=16.0)
    base = Qwen3(config, rngs=nnx.Rngs(0))
    model = qwix.apply_lora_to_model(base, provider, *inputs(packed[0]), rngs=nnx.Rngs(1))

    engine = Qwen3SFT(model, optax.adamw(1e-2), wrt=nnx.LoRAParam, clip_norm=1.0)
    before = engine.evaluate(packed)["loss"]
    engine.fit(packed * 30)
    after, unpacked = (engine.evaluate(batches)["loss"] for batches in (packed, apart))
    print(f"Loss: {before:.4f} before, {after:.4f} after, and {unpacked:.4f} without packing.")


if __name__ == "__main__":
    main()
