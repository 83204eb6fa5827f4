"""Times a LoRA step and sampling at a real model's size, with random weights and no download.

Each baseline is the bare matrix products through as many weights in bfloat16. The step's has a
forward and a backward pass, and so neither attention nor remat.
"""

import argparse
import math
import statistics
import tempfile
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import sizes
from maxengine.post_training import SFTEngine
from maxengine.pretrained import Decoder, LoRA, generate, load
from maxengine.pretrained.model.experts import ExpertMatrices, Router
from timing import Runner, interleave, machine, print_row, ratio
from tuning import steps_of
from workloads import optimizer

ANSWERS, PROMPT = 8, 256
RNG = np.random.default_rng(0)


def random_model(size: str, quantize: Any) -> Decoder:
    with tempfile.TemporaryDirectory() as folder:
        sizes.written(size, folder)
        model = nnx.eval_shape(lambda: load(folder, quantize=quantize, lora=LoRA(32)))
    nnx.update(model, jax.tree.map_with_path(filled, nnx.state(model)))
    return model


def filled(path: Any, x: Any) -> jax.Array:
    """Repeats a million random numbers, since drawing billions would take minutes."""
    name, count = jax.tree_util.keystr(path), 1_000_003
    if x.dtype == jnp.uint8:
        values: Any = RNG.integers(256, size=count)
    elif "'scales'" in name:
        values = 0.04
    elif "'q_norm'" in name:  # Gemma 4 does not scale its scores down.
        values = 0.1
    elif "norm" in name or "scal" in name:
        values = 1
    else:
        values = 0.01 * RNG.standard_normal(count)
    layer = x.shape[1:] if x.ndim > 2 else x.shape
    return jnp.broadcast_to(jnp.asarray(np.resize(np.asarray(values, x.dtype), layer)), x.shape)


def weights_read(model: Decoder, tokens: int) -> float:
    """Returns through how many weights these tokens pass, if experts are chosen at random."""
    chosen = next((x.chosen for _, x in nnx.iter_modules(model) if isinstance(x, Router)), 0)

    def share(layer: Any) -> float:
        if not isinstance(layer, ExpertMatrices):
            return 1
        return 1 - (1 - chosen / layer.weight.shape[1]) ** tokens

    return sum(math.prod(x.node.weight.shape) * share(x.node) for x in model.linear_layers())


def bare_products(rows: int, weights: float) -> Runner:
    """One product with a matrix that no cache holds, repeated until it has that many weights."""
    shape = 4096, 32_768
    inputs = [filled((), jax.ShapeDtypeStruct(x, jnp.bfloat16)) for x in [(rows, shape[0]), shape]]
    product = jax.jit(jnp.matmul)

    def run(steps: int) -> None:
        for _ in range(round(steps * weights / math.prod(shape))):
            result = product(*inputs)
        result.block_until_ready()

    return run


def training(model: Decoder, tokens: int, rounds: int) -> list[str]:
    ids = RNG.integers(model.config.vocab_size, size=(1, tokens))
    engine = SFTEngine(model, optimizer(), clip_norm=1.0)
    batch = {"tokens": ids, "loss_mask": ids >= 0}
    products = bare_products(tokens, 2 * weights_read(model, 1))
    runners = {"step": steps_of(engine, [batch]), "products": products}
    seconds = interleave(runners, rounds, burst=0, warm_up=1)
    return [
        f"{tokens / statistics.median(seconds['step']):,.0f}",
        ratio(seconds["step"], seconds["products"]),
        f"{engine.memory_report(batch)['total'] / 2**30:.1f}",
    ]


def sampling(model: Decoder, rounds: int) -> list[str]:
    """A step's time is that of 34 tokens less that of 2, so that the prompt's is left out."""
    prompts = RNG.integers(model.config.vocab_size, size=(1, PROMPT)).tolist()

    def sampler(tokens: int) -> Runner:
        def run(steps: int) -> None:
            for step in range(steps):
                key = jax.random.key(step)
                generate(model, prompts, max_tokens=tokens, n=ANSWERS, stop=[], key=key)

        return run

    products = bare_products(ANSWERS, 32 * weights_read(model, ANSWERS))
    runners = {"long": sampler(34), "short": sampler(2), "products": products}
    seconds = interleave(runners, rounds, burst=0, warm_up=1)
    steps = list(np.subtract(seconds["long"], seconds["short"]))
    return [f"{1000 * statistics.median(steps) / 32:.1f} ms", ratio(steps, seconds["products"])]


def main() -> None:
    is_cpu = jax.default_backend() == "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    choices = [*sizes.SHAPES, *sizes.OTHERS]
    parser.add_argument("--size", choices=choices, default="1B" if is_cpu else "8B")
    parser.add_argument("--base", choices=["nf4", "int8", "bfloat16"], default="nf4")
    parser.add_argument("--tokens", type=int, default=128 if is_cpu else 8192)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    model = random_model(args.size, None if args.base == "bfloat16" else args.base)
    print(f"LoRA steps on {args.tokens:,} tokens, and {ANSWERS} answers, on {machine()}.\n")
    columns = "Tokens a second", "Times bare products", "GiB", "A token", "Times bare products"
    print_row("Model", *columns, header=True)
    cells = *training(model, args.tokens, args.rounds), *sampling(model, args.rounds)
    print_row(f"{args.size}, {args.base}", *cells)


if __name__ == "__main__":
    main()
