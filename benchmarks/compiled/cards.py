"""The memory of LoRA steps on real models, compiled for a GPU that is not here, and not run."""

import argparse
import contextlib
import math
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.extend.core import Jaxpr, jaxprs_in_params

import sizes
from maxengine._host import flops, out_of_memory
from maxengine.post_training import GRPOEngine, SFTEngine
from maxengine.pretrained import LoRA, load
from maxengine.pretrained.model import trials
from maxengine.pretrained.model.attention import fused
from maxengine.pretrained.sampling.sizes import Demand
from samplers import lowered
from timing import print_row
from topology import devices_of

# For each: the model, how it is quantised, the cards, and the tokens in each card's row.
STEPS: dict[str, tuple[str, Any, int, int]] = {
    "bfloat16": ("8B", None, 1, 8100),
    "nf4": ("8B", "nf4", 1, 32_768),
    "full_context": ("8B", "nf4", 1, 131_072),
    "grpo": ("8B", "nf4", 1, 4096 + 8 * 1024),
    "sampling": ("8B", "nf4", 1, 4096 + 8 * 1024),
    "sampling_experts": ("Qwen3-30B-A3B", "nf4", 1, 4096 + 8 * 1024),
    "70b_nf4": ("70B", "nf4", 1, 8192),
    "70b_bfloat16": ("70B", None, 8, 8192),
    **{name: (name, "nf4", 1, 8192) for name in sizes.OTHERS if name != "Qwen3-0.6B"},
}


@contextlib.contextmanager
def as_card(gibibytes: int) -> Iterator[None]:
    """Replaces every check that needs a card, with the answers of an H100 that has this memory."""

    def fault(trial: trials.Trial, *sizes: Any) -> str | None:
        return "its heads are too wide" if trial is fused.CUDNN and sizes[4] > 256 else None

    with (
        mock.patch.object(trials.Trial, "fault", fault),
        mock.patch.object(out_of_memory, "card_memory", lambda card: int(gibibytes * 2**30)),
        mock.patch.object(cudnn, "check_cudnn_version", lambda: 92300),
        mock.patch.object(cudnn, "check_compute_capability", lambda least: float(least) <= 9),
        mock.patch.object(cudnn, "is_cuda_compute_capability_equal", lambda x: x == "9.0"),
    ):
        yield


def products(jaxpr: Jaxpr, times: int = 1) -> Counter[bool]:
    """Returns the FLOPs of all products, those of remat too, by whether an operand is float32."""
    totals = Counter[bool]()
    for equation in jaxpr.eqns:
        is_wide = any(x.aval.dtype == jnp.float32 for x in equation.invars[:2])  # type: ignore[attr-defined]
        totals[is_wide] += times * int(flops._own_flops(equation))
        repeats = flops._repeats(equation, str(equation.source_info.name_stack))
        for inner in jaxprs_in_params(equation.params):
            totals += products(inner, times * repeats)
    return totals


def cells(name: str, gpu_config: Path) -> list[str]:
    size, quantize, cards, length = STEPS[name]
    mesh = jax.make_mesh((cards,), ("data",), devices=devices_of("", gpu_config, cards))

    def build(kind: Any) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            model = load(sizes.written(size, folder), quantize=quantize, lora=LoRA(32), mesh=mesh)
        return kind(model, optax.adamw(1e-4), clip_norm=1.0)

    ids, start = lambda *shape: jax.ShapeDtypeStruct(shape, jnp.int32), time.perf_counter()
    is_sampling = name.startswith("sampling")
    engine = nnx.eval_shape(
        lambda: build(GRPOEngine if is_sampling or name == "grpo" else SFTEngine)
    )
    if is_sampling:
        return [*sampling(engine), "", f"{time.perf_counter() - start:.0f} s"]
    batch = dict.fromkeys(["tokens", "loss_mask", "segment_ids", "positions"], ids(cards, length))
    if name == "grpo":
        batch = dict.fromkeys(["tokens", "loss_mask"], ids(1, 8, 1024))
        batch |= {"prompt": ids(1, 4096), "advantages": jax.ShapeDtypeStruct((1, 8), jnp.float32)}
    report = engine.memory_report(batch)
    seconds = time.perf_counter() - start
    totals = products(traced_step(engine, batch))
    memory = gib(report["total"]), gib(report.get("host", 0))
    return [*memory, f"{totals[True] / totals.total():.2%}", f"{seconds:.0f} s"]


def traced_step(engine: Any, batch: Any) -> Jaxpr:
    graph, state = nnx.split(engine)

    def step(state: Any, batch: Any) -> Any:
        engine = nnx.merge(graph, state, copy=True)
        return engine.train_step(batch), nnx.state(engine.model, nnx.LoRAParam)

    with jax.set_mesh(engine.mesh):
        return jax.make_jaxpr(step)(state, batch).jaxpr


def sampling(engine: GRPOEngine) -> list[str]:
    """The optimizer's state and the reference's adapters stay on the card meanwhile."""
    found = lowered(engine.model, Demand(1, 4096), 8, 1024)
    beside = bytes_of((engine.optimizer, nnx.state(engine.reference, nnx.LoRAParam)))
    stats: list[Any] = [program.compile().memory_analysis() for program in found.programs.values()]
    largest = max(x.temp_size_in_bytes for x in stats)
    return [gib(bytes_of((engine.model, found.added)) + beside + largest), gib(0)]


def bytes_of(tree: Any) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def gib(size: int) -> str:
    return f"{size / 2**30:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu-config", type=Path, required=True, help="XLA's description of it")
    parser.add_argument("--only", nargs="+", choices=STEPS, default=STEPS)
    parser.add_argument("--gibibytes", type=int, default=18, help="of each card")
    args = parser.parse_args()
    print(f"LoRA of rank 32 and AdamW, compiled by jax {jax.__version__} and not run.\n")
    print_row("Step", "GiB on a card", "On the host", "Float32 products", "Compiling", header=True)
    with as_card(args.gibibytes):
        for name in args.only:
            print_row(name, *cells(name, args.gpu_config))


if __name__ == "__main__":
    main()
