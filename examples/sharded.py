"""Trains on all devices: the machine's accelerators, or else 8 simulated CPU devices."""

import argparse
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

from maxengine import Engine

ROWS, LENGTH = 8, 64  # For each device.


class Model(nnx.Module):
    """Predicts each byte from the four before it. Put your own model here."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(256, 64, rngs=rngs)
        self.mix = nnx.Conv(64, 256, 4, padding="CAUSAL", rngs=rngs)
        self.head = nnx.Linear(256, 256, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        return self.head(nnx.gelu(self.mix(self.embed(tokens))))


def loss(model: Model, batch: dict[str, jax.Array]) -> jax.Array:
    logits, targets = model(batch["tokens"][:, :-1]), batch["tokens"][:, 1:]
    return batch["weight"] * optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()


def batches(text: np.ndarray, steps: int, shard: tuple[int, int]) -> Iterator[dict[str, Any]]:
    """Yields this process's part of each batch. Step 50 is corrupted, and all devices skip it."""
    index, count = shard
    for step in range(1, steps + 1):
        rng, rows = np.random.default_rng([index, step]), ROWS * jax.device_count() // count
        tokens = text[rng.integers(0, len(text) - LENGTH, (rows, 1)) + np.arange(LENGTH + 1)]
        yield {"tokens": tokens.astype(np.int32), "weight": np.nan if step == 50 else 1.0}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strategy", choices=["ddp", "zero1", "fsdp"], default="fsdp")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--multi-host", action="store_true", help="one of a cluster's processes")
    args = parser.parse_args()

    jax.config.update("jax_num_cpu_devices", 8)  # Accelerators come first, if there are any.
    if args.multi_host:
        jax.distributed.initialize()
    mesh = jax.make_mesh((jax.device_count(),), ("data",))

    @nnx.jit  # So the weights are born in their shards, and no device ever holds them all.
    def build() -> Engine:
        model, tx = Model(nnx.Rngs(0)), optax.adamw(5e-3)
        return Engine(model, tx, loss, clip_norm=1.0, strategy=args.strategy)

    with jax.set_mesh(mesh):
        engine = build()

    text = np.frombuffer("".join(topics.values()).encode(), np.uint8)
    cut = len(text) * 9 // 10
    held_out = list(batches(text[cut:], 4, engine.data_shard))
    memory, before = engine.memory_report(held_out[0]), engine.evaluate(held_out)["loss"]
    engine.fit(batches(text[:cut], args.steps, engine.data_shard), until_step=args.steps)
    after = engine.evaluate(held_out)["loss"]
    if jax.process_index() == 0:
        print(engine)
        print("KiB per device:", {key: round(size / 1024) for key, size in memory.items()})
        print(f"Held-out loss: {before:.3f} before, {after:.3f} after.")


if __name__ == "__main__":
    main()
