"""The models and batches that are timed. On an accelerator, the heavy ones are larger."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import llama
from transformer import Transformer, next_byte_loss


@dataclasses.dataclass(frozen=True)
class Workload:
    make_model: Callable[[], Any]
    loss: Callable[[Any, Any], jax.Array]
    batch: Any
    wrt: Any = nnx.Param
    num_microbatches: int = 1
    mesh: jax.sharding.Mesh | None = None
    decay: float | None = None  # Of an average of the weights that the floor keeps.
    steps_per_call: int = 1  # The engine's. The floor always takes one.


def optimizer() -> optax.GradientTransformation:
    # So slow that the loss stays level. A skipped step would be a cheaper one.
    return optax.adamw(1e-7)


def _on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def _transformer(layers: int, width: int, rows: int, length: int, **options: Any) -> Workload:
    batch = jax.random.randint(jax.random.key(0), (rows, length + 1), 0, 256)
    return Workload(
        lambda: Transformer(layers=layers, width=width, length=length),
        next_byte_loss,
        batch,
        **options,
    )


def compute_bound(batches: int = 1, **options: Any) -> Workload:
    layers, width, rows, length = (3, 256, 8, 64) if _on_cpu() else (12, 1024, 16, 512)
    return _transformer(layers, width, batches * rows, length, **options)


def update_bound() -> Workload:
    width = 1024 if _on_cpu() else 8192

    def make_model() -> nnx.Module:
        rngs = nnx.Rngs(0)
        pairs = [(nnx.Linear(width, width, rngs=rngs), jnp.tanh) for _ in range(12)]
        return nnx.Sequential(*(layer for pair in pairs for layer in pair))

    batch = jax.random.normal(jax.random.key(0), (8, width))
    return Workload(make_model, lambda model, x: jnp.mean((model(x) - x) ** 2), batch)


def smollm2(lora_rank: int) -> Callable[[], llama.Llama]:
    """Returns a maker of models. Under LoRA they share the frozen base."""
    model = llama.load(lora_rank)

    def make_model() -> llama.Llama:
        graphdef, trained, *base = nnx.split(model, nnx.LoRAParam if lora_rank else nnx.Param, ...)
        return nnx.merge(graphdef, jax.tree.map(jnp.copy, trained), *base, copy=True)

    return make_model


def lora() -> Workload:
    def loss(model: llama.Llama, tokens: jax.Array) -> jax.Array:
        logits = model(tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    shape = (2, 65) if _on_cpu() else (16, 513)
    batch = jax.random.randint(jax.random.key(0), shape, 0, 49152)
    return Workload(smollm2(8), loss, batch, wrt=nnx.LoRAParam)


def fsdp() -> Workload:
    return compute_bound(mesh=jax.sharding.Mesh(jax.devices(), ("data",)))


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "compute": compute_bound,
    "update": update_bound,
    "dispatch": lambda: _transformer(layers=4, width=16, rows=2, length=8),
    "blocks": lambda: _transformer(layers=4, width=16, rows=2, length=8, steps_per_call=32),
    "microbatches": lambda: compute_bound(batches=4, num_microbatches=8),
    "lora": lora,
    "fsdp": fsdp,
}
