"""Times a LoRA step and sampling at a real model's size, with random weights and no download.

Each baseline is the bare matrix products through as many weights in bfloat16. The step's has a
forward and a backward pass, and so neither attention nor remat. With $TORCH_PYTHON, transformers
and PEFT take turns with an unquantised base.
"""

import argparse
import functools
import math
import statistics
import sys
import tempfile
import traceback
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import peers
import sizes
from maxengine.post_training import SFTEngine
from maxengine.pretrained import Decoder, LoRA, generate, load
from maxengine.pretrained.model.experts import ExpertMatrices, Router
from roofline import Estimate
from timing import Runner, interleave, machine, print_row, ratio
from tuning import steps_of
from workloads import optimizer

ANSWERS, PROMPT, NEW_TOKENS, RANK = 8, 256, 32, 32
RNG = np.random.default_rng(0)


def random_model(folder: str, quantize: Any) -> Decoder:
    model = nnx.eval_shape(lambda: load(folder, quantize=quantize, lora=LoRA(RANK)))
    nnx.update(model, jax.tree.map_with_path(filled, nnx.state(model)))
    return model


def filled(path: Any, x: Any) -> jax.Array:
    """Repeats a million random numbers, since drawing billions would take minutes."""
    name, count = jax.tree_util.keystr(path), 1_000_003
    if x.dtype == jnp.uint8:
        values: Any = RNG.integers(256, size=count)
        values -= values % 128 == 127  # In fp8 these are NaN.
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


def in_turns(runners: dict[str, Runner], rounds: int, task: str, peer: Any) -> dict[str, Any]:
    """Times the runners, beside PyTorch if `peer` describes its job and it can do that."""
    if peer:
        try:
            with peers.in_torch(task, peer) as theirs:
                return interleave(runners | theirs, rounds, burst=0, warm_up=1)
        except (RuntimeError, BrokenPipeError) as error:  # The card may lack room for both.
            print(f"Going on without PyTorch: {error}")
    return interleave(runners, rounds, burst=0, warm_up=1)


def training(model: Decoder, tokens: int, rounds: int, peer: Any) -> None:
    ids = RNG.integers(model.config.vocab_size, size=(1, tokens))
    engine = SFTEngine(model, optimizer(), clip_norm=1.0)
    batch = {"tokens": ids, "loss_mask": ids >= 0}
    products = bare_products(tokens, 2 * weights_read(model, 1))
    job = {"tokens": ids.tolist(), "targets": "all-linear", "rank": RANK, "remat": tokens > 4096}
    runners = {"ours": steps_of(engine, [batch]), "products": products}
    seconds = in_turns(runners, rounds, "step", peer and peer | job)
    step, size = statistics.median(seconds["ours"]), engine.memory_report(batch)["total"] / 2**30
    measured = f"{1000 * step:,.0f} ms, {tokens / step:,.0f} tokens a second, in {size:.1f} GiB"
    print_row(f"A step on {tokens:,} tokens", measured, *ratios(seconds))
    if jax.default_backend() == "gpu":
        estimate = Estimate(engine.lower(batch).compile().as_text() or "")
        estimated = f"{1000 * estimate.seconds:,.0f} ms: {estimate.by_category()}"
        print_row("The same, estimated for an H100", estimated, "", "")


def sampling(model: Decoder, rounds: int, peer: Any) -> None:
    """A token's time is that of a long answer less a short one's, which leaves the prompt out."""
    prompts = RNG.integers(model.config.vocab_size, size=(1, PROMPT)).tolist()

    def sampler(tokens: int) -> Runner:
        def run(steps: int) -> None:
            for step in range(steps):
                key = jax.random.key(step)
                generate(model, prompts, max_tokens=tokens, n=ANSWERS, stop=[], key=key)

        return run

    products = bare_products(ANSWERS, NEW_TOKENS * weights_read(model, ANSWERS))
    runners = {"ours": sampler(NEW_TOKENS + 2), "short": sampler(2), "products": products}
    settings = dict.fromkeys(["min_new_tokens", "max_new_tokens"], NEW_TOKENS + 2)
    job = {
        "prompt": prompts[0],
        "settings": settings | {"num_return_sequences": ANSWERS, "top_k": 0},
    }
    seconds = in_turns(runners, rounds, "generate", peer and peer | job)
    steps = list(np.subtract(seconds["ours"], seconds["short"]))
    token = f"{1000 * statistics.median(steps) / NEW_TOKENS:.1f} ms"
    print_row(f"A token of {ANSWERS} answers", token, ratio(steps, seconds["products"]), "")
    whole = f"{1000 * statistics.median(seconds['ours']):,.0f} ms"
    print_row(
        f"A prompt of {PROMPT} and {NEW_TOKENS + 2} such tokens", whole, "", ratios(seconds)[1]
    )


def ratios(seconds: dict[str, list[float]]) -> list[str]:
    baselines = "products", "PyTorch"
    return [ratio(seconds["ours"], seconds[x]) if x in seconds else "not run" for x in baselines]


def main() -> None:
    is_cpu = jax.default_backend() == "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    choices = [*sizes.SHAPES, *sizes.OTHERS]
    parser.add_argument("--size", choices=choices, default="1B" if is_cpu else "8B")
    parser.add_argument("--base", choices=["nf4", "int8", "fp8", "bfloat16"], default="nf4")
    parser.add_argument("--tokens", type=int, default=64 if is_cpu else 8192)
    parser.add_argument("--rounds", type=int, default=2 if is_cpu else 3)
    parser.add_argument("--large-needs-a-card", action="store_true", help="skip those on a CPU")
    args = parser.parse_args()
    if args.large_needs_a_card and is_cpu and args.size != "1B":
        return print(f"Skipped: {args.size} would take too long on a CPU.")
    print(f"{args.size} in {args.base}, with adapters of rank {RANK}, on {machine()}.\n")
    print_row("What", "Median", "Times bare products'", "Times transformers'", header=True)
    has_failed = False
    with tempfile.TemporaryDirectory() as folder:
        quantize = None if args.base == "bfloat16" else args.base
        model = random_model(sizes.written(args.size, folder), quantize)
        peer = not quantize and {"config": folder, "device": "cpu" if is_cpu else "cuda"}
        for measure in (
            functools.partial(training, model, args.tokens),
            functools.partial(sampling, model),
        ):
            try:
                measure(args.rounds, peer)
            except Exception:  # A step that does not fit must not cost the other figure.
                has_failed = True
                traceback.print_exc(limit=-2)
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
