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
    batch: jax.Array
    wrt: Any = nnx.Param
    num_microbatches: int = 1
    mesh: jax.sharding.Mesh | None = None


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


def lora() -> Workload:
    def loss(model: llama.Llama, tokens: jax.Array) -> jax.Array:
        logits = model(tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    model = llama.load(llama.find(llama.DEFAULT_MODEL), lora_rank=8)

    def make_model() -> llama.Llama:  # Contenders share the frozen base.
        graphdef, adapters, *base = nnx.split(model, nnx.LoRAParam, ...)
        return nnx.merge(graphdef, jax.tree.map(jnp.copy, adapters), *base, copy=True)

    shape = (2, 65) if _on_cpu() else (16, 513)
    batch = jax.random.randint(jax.random.key(0), shape, 0, 49152)
    return Workload(make_model, loss, batch, wrt=nnx.LoRAParam)


def fsdp() -> Workload:
    return compute_bound(mesh=jax.sharding.Mesh(jax.devices(), ("data",)))


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "compute": compute_bound,
    "update": update_bound,
    "dispatch": lambda: _transformer(layers=4, width=16, rows=2, length=8),
    "microbatches": lambda: compute_bound(batches=4, num_microbatches=8),
    "lora": lora,
    "fsdp": fsdp,
}
