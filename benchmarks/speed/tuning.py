"""SFT of SmolLM2, against a hand-written, unguarded step on whole logits, and against peers."""

import functools
import itertools
import statistics
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from transformers import AutoTokenizer

import contenders
import llama
import peers
from maxengine import Engine
from maxengine.post_training import SFTEngine, pack, pad
from maxengine.pretrained import LoRA, load
from timing import Runner, interleave, machine, print_row, ratio, rounds_and_parts
from workloads import Workload, optimizer, smollm2

ROWS, LENGTH = 4, 128
Batch = dict[str, Any]


def whole_logits_loss(model: llama.Llama, batch: Batch) -> jax.Array:
    logits, mask = model(batch["tokens"])[:, :-1], batch["loss_mask"][:, 1:]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["tokens"][:, 1:])
    return (losses * mask).sum() / mask.sum()


def steps_of(engine: Engine, batches: list[Batch]) -> Runner:
    stream = itertools.cycle(batches)

    def run(steps: int) -> None:
        metrics = [engine.train_step(batch) for batch in itertools.islice(stream, steps)]
        if any(each.skipped for each in metrics):
            raise RuntimeError("A step was skipped, which would flatter the engine.")

    return run


def random_batch(scored: float) -> Batch:
    tokens = np.random.default_rng(0).integers(3, 49152, (ROWS, LENGTH), np.int32)
    mask = np.broadcast_to(np.arange(LENGTH) >= LENGTH * (1 - scored), tokens.shape)
    return {"tokens": tokens, "loss_mask": np.array(mask)}


def paragraphs() -> list[Batch]:
    """The paragraphs of Python's own help that fit in a row, with every token scored."""
    texts = dict.fromkeys(" ".join(x.split()) for x in "\n\n".join(topics.values()).split("\n\n"))
    encoded = AutoTokenizer.from_pretrained(llama.SMOLLM2)(list(texts))["input_ids"]
    rows = (ids for ids in encoded if 8 <= len(ids) <= LENGTH)
    return [{"tokens": ids, "loss_mask": np.arange(len(ids)) > 0} for ids in rows]


def compare(name: str, rank: int, plain: Batch, ours: list[Batch], gain: float = 0) -> None:
    """Prints times the floor's time or, given the `gain` in tokens a step, its tokens a second.

    The peers are given our batches, since neither packs on a CPU.
    """
    wrt = nnx.LoRAParam if rank else nnx.Param
    work = Workload(smollm2(rank), whole_logits_loss, plain, wrt=wrt)
    model = load(llama.SMOLLM2, dtype="float32", lora=LoRA(rank) if rank else None)
    engine = SFTEngine(model, optimizer(), clip_norm=1.0, skip_spikes=True)
    runners = {"floor": contenders.floor(work), "maxengine": steps_of(engine, ours)}
    runners |= peers.tunix(work, lambda *x: -peers.token_logprobs(*x).mean(), ours[0])
    labels = np.where(ours[0]["loss_mask"], ours[0]["tokens"], -100).tolist()
    rows = [
        {"input_ids": x, "labels": y}
        for x, y in zip(ours[0]["tokens"].tolist(), labels, strict=True)
    ]
    data = {"rows": rows, "lora": rank > 0, "settings": {"per_device_train_batch_size": ROWS}}
    with peers.in_torch("SFT", data) as trl:
        seconds = interleave(runners | trl, ROUNDS, burst=1.0, warm_up=1)
    floor = seconds.pop("floor")
    cells = {
        key: ratio([gain * x for x in floor], each) if gain else ratio(each, floor)
        for key, each in seconds.items()
    }
    columns = (cells.get(key, "") for key in ("maxengine", "PyTorch", "Tunix"))
    print_row(name, f"{statistics.median(floor):.2f} s", *columns)


def quarter() -> None:
    batch = random_batch(1 / 4)
    compare("LoRA, a quarter scored: time", 8, batch, [batch])


def text() -> None:
    rows = paragraphs()
    padded, packed = (list(way(rows, length=LENGTH, rows=ROWS)) for way in (pad, pack))
    mean = np.mean([len(row["tokens"]) for row in rows])
    name = f"LoRA, real text of mean length {mean:.0f}: tokens a second"
    plain = {key: padded[0][key] for key in ("tokens", "loss_mask")}
    compare(name, 8, plain, packed[:-1], gain=len(padded) / len(packed))


def full() -> None:
    batch = random_batch(1)
    compare("Full tuning, all scored: time", 0, batch, [batch])


def products() -> None:
    """The two frameworks have different libraries for these, which bound all the rest."""
    shapes = (ROWS * LENGTH, 576), (576, 1536)
    product = functools.partial(jax.jit(jnp.matmul), *map(jnp.ones, shapes))

    def in_jax(steps: int) -> None:
        for _ in range(steps):
            product().block_until_ready()

    with peers.in_torch("products", shapes) as torch:
        seconds = interleave({"JAX": in_jax} | torch, ROUNDS, burst=0.3, warm_up=20)
    rates = {
        k: 2e-9 * ROWS * LENGTH * 576 * 1536 / statistics.median(x) for k, x in seconds.items()
    }
    cells = (f"{rates[key]:.0f}" if key in rates else "" for key in ("JAX", "PyTorch"))
    print_row("A matrix product: GFLOP/s", "", *cells, "")


if __name__ == "__main__":
    ROUNDS, parts = rounds_and_parts(__doc__, quarter, text, full, products)
    print(f"As multiples of the floor's, median (quartiles), on {machine()}.\n")
    print_row("SmolLM2-135M", "Floor's step", "maxengine", "TRL", "Tunix", header=True)
    for part in parts:
        part()
