"""Compiles the step for a TPU v5e or a GPU, beside a hand-written one. Nothing is run."""

import argparse
import functools
import json
import math
import operator
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import llama
from maxengine import Engine
from maxengine._host import binding
from maxengine._sharding.mesh import data_shards
from timing import print_row
from topology import devices_of
from transformer import Transformer, next_byte_loss

STRATEGIES = "one device", "ddp", "zero1", "fsdp"


class Model(NamedTuple):
    make: Callable[[], Any]
    loss: Callable[[Any, Any], jax.Array]
    batch: jax.ShapeDtypeStruct


def _dense() -> nnx.Module:
    pairs = [(nnx.Linear(4096, 4096, rngs=nnx.Rngs(i)), nnx.relu) for i in range(4)]
    return nnx.Sequential(*(layer for pair in pairs for layer in pair))


def _llama() -> nnx.Module:
    return llama.Llama(llama.Config(32_000, 1024, 4096, 12, 8, 8), remat=True, dtype="bfloat16")


MODELS = {
    "dense": Model(
        _dense, lambda m, x: jnp.mean(m(x) ** 2), jax.ShapeDtypeStruct((256, 4096), "f4")
    ),
    "transformer": Model(
        lambda: Transformer(layers=2, width=1024, length=256),
        next_byte_loss,
        jax.ShapeDtypeStruct((32, 257), "i4"),
    ),
    "llama": Model(_llama, next_byte_loss, jax.ShapeDtypeStruct((8, 513), "i4")),
}


def abstract_engine(model: Model, devices: list[Any], strategy: str, **options: Any) -> Engine:
    is_alone = strategy == "one device"
    mesh = jax.sharding.Mesh(devices[: 1 if is_alone else 4], ("data",))
    options = {"tx": optax.adamw(1e-3), "clip_norm": 1.0, "skip_spikes": True} | options
    options |= {"loss_fn": model.loss, "mesh": mesh, "strategy": "ddp" if is_alone else strategy}
    return nnx.eval_shape(lambda: Engine(model.make(), **options))


def hand_written(model: Model, engine: Engine) -> Any:
    """Compiles an unguarded step with clipping, on state that is laid out as the engine's."""
    engine.lower(model.batch)  # Gives the shapes their shardings.
    graphdef, params = nnx.split(engine.model)
    state, mesh = nnx.as_pure((params, engine.optimizer.opt_state)), engine.mesh
    layouts = jax.tree.map(lambda x: x.sharding, state)

    @functools.partial(jax.jit, donate_argnums=0, out_shardings=(layouts, None))
    def step(state: Any, batch: jax.Array) -> tuple[Any, jax.Array]:
        params, opt_state = state
        loss, grads = jax.value_and_grad(lambda p: model.loss(nnx.merge(graphdef, p), batch))(
            params
        )
        grads, _ = optax.clip_by_global_norm(1.0).update(grads, optax.EmptyState())
        updates, opt_state = engine.optimizer.tx.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), loss

    assert mesh is not None
    with jax.set_mesh(mesh):
        batch = model.batch.update(sharding=jax.NamedSharding(mesh, jax.P("data")))
        return step.lower(state, batch).compile()


def figures(compiled: Any) -> dict[str, int]:
    """Cycles count a loop's body once. Reductions are the numbers in them, by where they happen."""
    text, stats = compiled.as_text(), compiled.memory_analysis()

    def reduced(part: str) -> int:
        results = " ".join(re.findall(r"= (.*?) (?:all-reduce|reduce-scatter)(?:-done)?\(", part))
        shapes = re.findall(r"\[([\d,]+)\]", results)
        return sum(math.prod(map(int, shape.split(","))) for shape in shapes)

    computations = text.split("\n\n")
    bodies = set(re.findall(r"body=(%[\w.-]+)", text))
    in_loops = [part for part in computations if part.split(" ")[0] in bodies]
    called = set(re.findall(r"calls=(%[\w.-]+)", "".join(in_loops)))
    in_loops += [part for part in computations if part.split(" ")[0] in called]
    return {
        "temporaries": stats.temp_size_in_bytes
        + stats.output_size_in_bytes
        - stats.alias_size_in_bytes,
        "arguments": stats.argument_size_in_bytes,
        "host": stats.host_argument_size_in_bytes,
        "cycles": sum(map(int, re.findall(r'"estimated_cycles":"(\d+)"', text))),
        "conditionals": text.count(" conditional("),
        "scatters": len(re.findall(r"reduce-scatter(?:-start)?\(|calls=%all-reduce-scatter", text)),
        "reduced": reduced(text),
        "reduced_in_loops": reduced("\n".join(in_loops)),
    }


def engine_figures(
    model: Model, devices: list[Any], strategy: str, **options: Any
) -> dict[str, int]:
    return figures(
        abstract_engine(model, devices, strategy, **options).lower(model.batch).compile()
    )


def compare(model: Model, devices: list[Any], strategy: str, cond: bool) -> dict[str, Any]:
    found = {
        "by hand": figures(hand_written(model, abstract_engine(model, devices, strategy))),
        "engine": engine_figures(model, devices, strategy),
    }
    if cond:
        with mock.patch.object(binding, "BRANCHING_PLATFORMS", {devices[0].platform}):
            found["cond"] = engine_figures(model, devices, strategy)
    return found


def features(devices: list[Any]) -> dict[str, dict[str, int]]:
    dense = functools.partial(engine_figures, MODELS["dense"], devices)
    return {
        "8 microbatches, ddp": dense("ddp", num_microbatches=8),
        "with reduce_once, ddp": dense("ddp", num_microbatches=8, reduce_once=True),
        "with reduce_once, zero1": dense("zero1", num_microbatches=8, reduce_once=True),
        "offload_optimizer, one device": dense("one device", offload_optimizer=True),
        "offload_optimizer, fsdp": dense("fsdp", offload_optimizer=True),
        "Muon, fsdp": dense("fsdp", tx=optax.contrib.muon(1e-3)),
    }


def pod_layouts() -> list[dict[str, Any]]:
    """For meshes on real slices: each device's process, and the part of the data it loads."""
    slices = {
        "v5e:4x4": [(16,), (4, 4)],
        "v5e:16x16": [(256,), (32, 8)],
        "v5p:4x4x4": [(64,), (4, 16)],
    }
    layouts, host_of = [], operator.attrgetter("process_index")
    for name, shapes in slices.items():
        for shape in shapes:
            mesh = jax.make_mesh(shape, ("data", "model")[: len(shape)], devices=devices_of(name))
            hosts = np.vectorize(host_of)(mesh.devices)
            rows: dict[int, set[int]] = {}
            for device, index in (
                jax.NamedSharding(mesh, jax.P("data")).devices_indices_map(shape[:1]).items()
            ):
                rows.setdefault(host_of(device), set()).add(index[0].start)
            parts = [[*part, sorted(rows[host])] for host, part in data_shards(hosts, [0]).items()]
            layouts.append({"slice": name, "hosts": hosts.tolist(), "parts": parts})
    return layouts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu-config", type=Path, help="XLA's description of a GPU, as text")
    parser.add_argument("--json", action="store_true", help="print what the tests check")
    parser.add_argument("models", nargs="*", default=list(MODELS))
    args = parser.parse_args()
    devices = devices_of("v5e:2x2", args.gpu_config)
    if args.json:
        steps = {s: compare(MODELS["dense"], devices, s, cond=False) for s in STRATEGIES}
        print(json.dumps({"steps": steps, "features": features(devices), "pods": pod_layouts()}))
        return
    print(f"Compiled for {devices[0].device_kind} by jax {jax.__version__}, and not run.\n")
    columns: Any = "Temporaries by hand, MiB", "Engine", "With cond", "Cycles: engine", "With cond"
    print_row("Model", "Strategy", *columns, "Conditionals", header=True)
    for name, strategy in ((name, s) for name in args.models for s in STRATEGIES):
        base, *ours = compare(MODELS[name], devices, strategy, cond=True).values()
        ratios = [
            f"{x[k] / base[k]:.2f}" if base[k] else ""
            for k in ("temporaries", "cycles")
            for x in ours
        ]
        print_row(name, strategy, base["temporaries"] >> 20, *ratios, ours[0]["conditionals"])
    print()
    columns = (
        "Arguments on the device, MiB",
        "On the host",
        "Temporaries",
        "Reduced in the loop, MiB",
    )
    print_row("Dense model", *columns, "After it", "Reduce-scatters", "Conditionals", header=True)
    for name, x in features(devices).items():
        sizes = x["arguments"], x["host"], x["temporaries"], 4 * x["reduced_in_loops"]
        after = 4 * (x["reduced"] - x["reduced_in_loops"])
        print_row(name, *(size >> 20 for size in (*sizes, after)), x["scatters"], x["conditionals"])


if __name__ == "__main__":
    main()
