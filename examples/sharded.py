"""Trains on all devices: the machine's accelerators, or else 8 simulated CPU devices."""

import argparse

import jax
from flax import nnx

import quickstart
from maxengine import Engine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strategy", choices=["ddp", "zero1", "fsdp"], default="fsdp")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--multi-host", action="store_true", help="one of a cluster's processes")
    args = parser.parse_args()

    jax.config.update("jax_num_cpu_devices", 8)  # Accelerators come first, if there are any.
    if args.multi_host:
        jax.distributed.initialize()
    mesh = jax.make_mesh((jax.device_count(),), ("data",))

    @nnx.jit  # So the weights are born in their shards, and no device ever holds them all.
    def build() -> Engine:
        model, tx = quickstart.make_model(), quickstart.make_optimizer(args.steps)
        return Engine(model, tx, quickstart.loss, clip_norm=1.0, strategy=args.strategy)

    with jax.set_mesh(mesh):
        engine = build()

    # Each process draws its own rows. Step 50 is corrupted, and all devices skip it together.
    text, held_out = quickstart.load_text(None)
    batches = quickstart.batches(text, args.steps, {50: float("nan")}, seed=jax.process_index())
    memory, before = engine.memory_report(held_out[0]), engine.evaluate(held_out)["loss"]
    engine.fit(batches, until_step=args.steps)
    after = engine.evaluate(held_out)["loss"]
    if jax.process_index() == 0:
        print(engine)
        print("KiB per device:", {key: round(size / 1024) for key, size in memory.items()})
        print(f"Held-out loss: {before:.3f} before, {after:.3f} after.")


if __name__ == "__main__":
    main()
