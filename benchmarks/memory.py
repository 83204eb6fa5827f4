"""The memory of a 7B-parameter transformer on simulated devices: compiled, and not run."""

import functools

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from llama import Config, Llama
from maxengine.post_training import SFTEngine
from timing import print_row

CONFIG = Config(
    vocab_size=32_000,
    hidden_size=4096,
    intermediate_size=11_008,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=32,
)


def build(mesh: jax.sharding.Mesh, strategy: str) -> SFTEngine:
    model, tx = Llama(CONFIG, remat=True), optax.adamw(3e-4)
    return SFTEngine(model, tx, clip_norm=1.0, skip_spikes=True, mesh=mesh, strategy=strategy)


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 256)
    print(f"GiB per device, compiled for CPU by jax {jax.__version__} and not run.\n")
    print_row("Devices", "Strategy", "Parameters", "Optimizer", "Temporaries", "Total", header=True)
    for devices in 8, 64, 256:
        mesh = jax.make_mesh((devices,), ("data",), devices=jax.devices()[:devices])
        batch = {
            "tokens": jax.ShapeDtypeStruct((devices, 2048), jnp.int32),
            "loss_mask": jax.ShapeDtypeStruct((devices, 2048), bool),
        }
        for strategy in "ddp", "zero1", "fsdp":
            report = nnx.eval_shape(functools.partial(build, mesh, strategy)).memory_report(batch)
            keys = "parameters", "optimizer_state", "temporaries", "total"
            print_row(devices, strategy, *(f"{report[key] / 2**30:.2f}" for key in keys))


if __name__ == "__main__":
    main()
