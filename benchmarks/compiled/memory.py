"""The memory of a 7B-parameter transformer on TPU v5e slices: compiled, and not run."""

import functools
import re
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import llama
from maxengine.post_training import SFTEngine
from timing import print_row
from topology import devices_of

CONFIG = llama.Config(
    vocab_size=32_000,
    hidden_size=4096,
    intermediate_size=11_008,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=32,
)


def build(mesh: jax.sharding.Mesh) -> SFTEngine:
    model, tx = llama.Llama(CONFIG, remat=True, dtype="bfloat16"), optax.adamw(3e-4)
    return SFTEngine(model, tx, clip_norm=1.0, skip_spikes=True, mesh=mesh, strategy="fsdp")


def cells(topology: str) -> list[str]:
    devices = devices_of(topology)
    mesh, shape = jax.make_mesh((len(devices),), ("data",), devices=devices), (len(devices), 2048)
    batch = {
        "tokens": jax.ShapeDtypeStruct(shape, jnp.int32),
        "loss_mask": jax.ShapeDtypeStruct(shape, bool),
    }
    try:
        report = nnx.eval_shape(functools.partial(build, mesh)).memory_report(batch)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        needs = re.search(r"[\d.]+[GT]", str(error))
        return ["", "", "", f"Does not fit: {needs and needs[0]}"]
    return [
        f"{report[key] / 2**30:.2f}"
        for key in ("parameters", "optimizer_state", "temporaries", "total")
    ]


def main() -> None:
    print(f"GiB per chip under fsdp, compiled by jax {jax.__version__} and not run.\n")
    print_row(
        "Slice", "Activations", "Parameters", "Optimizer", "Temporaries", "Total", header=True
    )
    for topology in sys.argv[1:] or ["v5e:4x4", "v5e:16x16"]:
        print_row(topology, "Constrained", *cells(topology))
        with mock.patch.object(llama, "by_rows", lambda x: x):
            print_row(topology, "Left to XLA", *cells(topology))


if __name__ == "__main__":
    main()
