"""The demo's model, fine-tuned with weights in float32 and in bfloat16, over three seeds."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import quickstart
from maxengine import Engine
from timing import machine, print_row, spread

PRETRAINING, STEPS, RATE = 100, 600, 1e-4
CASES = {
    "float32": (jnp.float32, False),
    "bfloat16, nearest": (jnp.bfloat16, False),
    "bfloat16, stochastic": (jnp.bfloat16, True),
}


def loss(model: quickstart.Transformer, batch: quickstart.Batch) -> jax.Array:
    """Computes in float32, so that the runs differ only in how the weights are stored."""
    return quickstart.loss(jax.tree.map(lambda x: x.astype(jnp.float32), model), batch)


def run(seed: int) -> list[float]:
    """Returns the held-out loss before tuning, and after it in each case."""
    text, held_out = quickstart.load_text(None)
    base = Engine(quickstart.make_model(seed), quickstart.make_optimizer(PRETRAINING), loss)
    base.fit(quickstart.batches(text, PRETRAINING, {}, seed), progress=False)
    losses = [base.evaluate(held_out)["loss"]]
    for dtype, stochastic in CASES.values():
        model = base.copy_model()
        nnx.update(model, optax.tree.cast(nnx.state(model), dtype))
        engine = Engine(
            model, optax.adamw(RATE), loss, clip_norm=1.0, stochastic_rounding=stochastic
        )
        engine.fit(quickstart.batches(text, STEPS, {}, seed + 10), progress=False)
        losses.append(engine.evaluate(held_out)["loss"])
    return losses


if __name__ == "__main__":
    logging.getLogger("maxengine").setLevel(logging.ERROR)
    print(f"After {STEPS} steps at {RATE:g}, as mean (range) of 3 seeds, on {machine()}.\n")
    print_row("Weights", "Held-out loss", header=True)
    results = np.transpose([run(seed) for seed in range(3)])
    for name, losses in zip(["Before tuning", *CASES], results, strict=True):
        print_row(name, spread(losses))
