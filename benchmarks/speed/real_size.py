"""Times a LoRA step on Llama 3 with an NF4 base. Its weights are random, so nothing is downloaded.

The baseline is the bare matrix products through the same weights in bfloat16, forward and back.
"""

import argparse
import statistics
import tempfile
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import sizes
from maxengine.post_training import SFTEngine
from maxengine.pretrained import Decoder, LoRA, load
from timing import Runner, interleave, machine, ratio
from tuning import steps_of
from workloads import optimizer


def random_model(size: str) -> Decoder:
    with tempfile.TemporaryDirectory() as folder:
        sizes.written(size, folder)
        model = nnx.eval_shape(lambda: load(folder, quantize="nf4", lora=LoRA(32)))
    rng = np.random.default_rng(0)

    def filled(path: Any, x: jax.ShapeDtypeStruct) -> jax.Array:
        name = jax.tree_util.keystr(path)
        if x.dtype == jnp.uint8:
            return jnp.asarray(rng.integers(256, size=x.shape, dtype=np.uint8))
        if "norm" in name or "scales" in name:
            return jnp.full(x.shape, 1 if "norm" in name else 0.04, x.dtype)
        return jnp.asarray((0.01 * rng.standard_normal(x.shape, np.float32)).astype(x.dtype))

    nnx.update(model, jax.tree.map_with_path(filled, nnx.state(model)))
    return model


def bare_products(model: Decoder, tokens: int) -> Runner:
    """One product of an MLP's size, repeated until it has the FLOPs of all."""
    shape = model.config.hidden_size, model.layers.mlp.width
    weights = sum(np.prod(layer.node.weight.shape) for layer in model.linear_layers())
    inputs = jnp.ones((tokens, shape[0]), jnp.bfloat16), jnp.ones(shape, jnp.bfloat16)
    product = jax.jit(jnp.matmul)

    def run(steps: int) -> None:
        for _ in range(steps * round(2 * weights / np.prod(shape))):
            product(*inputs).block_until_ready()

    return run


def main() -> None:
    is_cpu = jax.default_backend() == "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=sizes.SHAPES, default="1B" if is_cpu else "8B")
    parser.add_argument("--tokens", type=int, default=128 if is_cpu else 8192)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    model, ids = random_model(args.size), np.random.default_rng(0).integers(999, size=args.tokens)
    engine = SFTEngine(model, optimizer(), clip_norm=1.0)
    batch = {"tokens": ids[None], "loss_mask": ids[None] >= 0}
    runners = {"step": steps_of(engine, [batch]), "products": bare_products(model, args.tokens)}
    seconds = interleave(runners, args.rounds, burst=0, warm_up=1)
    print(
        f"A step of the {args.size} on {args.tokens:,} tokens, on {machine()}: "
        f"{args.tokens / statistics.median(seconds['step']):,.0f} tokens a second, "
        f"{ratio(seconds['step'], seconds['products'])} times its bare products, "
        f"in {engine.memory_report(batch)['total'] / 2**30:.1f} GiB."
    )


if __name__ == "__main__":
    main()
