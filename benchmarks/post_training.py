"""SFT of SmolLM2 against a hand-written, unguarded step on whole logits, and the head's memory."""

import argparse
import dataclasses
import functools
import importlib.util
import itertools
import statistics
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import chat
import contenders
import llama
from maxengine.post_training import DPOEngine, GRPOEngine, SFTEngine, TokenEngine, pack, pad
from sft import SFT
from timing import Runner, interleave, machine, print_row, ratio
from workloads import Workload, optimizer, smollm2

ROWS, LENGTH = 4, 128
Batch = dict[str, Any]


def whole_logits_loss(model: llama.Llama, batch: Batch) -> jax.Array:
    logits, mask = model(batch["tokens"])[:, :-1], batch["loss_mask"][:, 1:]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["tokens"][:, 1:])
    return (losses * mask).sum() / mask.sum()


def engine(work: Workload, batches: list[Batch]) -> Runner:
    trainer = SFT(work.make_model(), optimizer(), wrt=work.wrt, clip_norm=1.0, skip_spikes=True)
    stream = itertools.cycle(batches)

    def run(steps: int) -> None:
        metrics = [trainer.train_step(batch) for batch in itertools.islice(stream, steps)]
        if any(each.skipped for each in metrics):
            raise RuntimeError("A step was skipped, which would flatter the engine.")

    return run


def tunix(work: Workload, batch: Batch) -> Runner | None:
    """Tunix's trainer with its own chunked head. Its packer is for RL, so it gets our batches."""
    if importlib.util.find_spec("tunix") is None:
        return None
    from tunix.rl.common import compute_chunked_logps

    def loss(model: llama.Llama, batch: Batch) -> jax.Array:
        hidden = model.body(batch["tokens"], batch.get("segment_ids"), batch.get("positions"))
        model.compute_final_logits = model.lm_head.__call__  # type: ignore[attr-defined]
        targets, mask = jnp.roll(batch["tokens"], -1, 1), jnp.roll(batch["loss_mask"], -1, 1)
        logprobs = compute_chunked_logps(model, hidden, targets, 1.0, 128 // ROWS, False)
        del model.compute_final_logits  # type: ignore[attr-defined]
        return -(logprobs * mask).sum() / mask.sum()

    return contenders.tunix(dataclasses.replace(work, loss=loss, batch=batch))


def random_batch(scored: float) -> Batch:
    tokens = np.random.default_rng(0).integers(0, 49152, (ROWS, LENGTH), np.int32)
    mask = np.broadcast_to(np.arange(LENGTH) >= LENGTH * (1 - scored), tokens.shape)
    return {"tokens": tokens, "loss_mask": np.array(mask)}


def paragraphs() -> list[Batch]:
    """The paragraphs of Python's own help that fit in a row, with every token scored."""
    encode = chat.Chat(llama.find(llama.DEFAULT_MODEL)).encode
    texts = dict.fromkeys(" ".join(x.split()) for x in "\n\n".join(topics.values()).split("\n\n"))
    rows = (ids for ids in map(encode, texts) if 8 <= len(ids) <= LENGTH)
    return [{"tokens": ids, "loss_mask": np.arange(len(ids)) > 0} for ids in rows]


def compare(name: str, work: Workload, ours: list[Batch], rounds: int, gain: float = 0) -> None:
    """Prints times the floor's time or, given the `gain` in tokens a step, its tokens a second."""
    runners = {"floor": contenders.floor(work), "maxengine": engine(work, ours)}
    if (peer := tunix(work, ours[0])) is not None:
        runners["tunix"] = peer
    seconds = interleave(runners, rounds, burst=1.0, warm_up=1)
    floor = seconds.pop("floor")
    cells = [
        ratio([gain * x for x in floor], s) if gain else ratio(s, floor) for s in seconds.values()
    ]
    print_row(name, f"{statistics.median(floor):.2f} s", *cells, *[""] * (2 - len(cells)))


def speed(rounds: int) -> None:
    print_row("SmolLM2-135M", "Floor's step", "maxengine", "Tunix", header=True)
    lora = functools.partial(Workload, smollm2(8), whole_logits_loss, wrt=nnx.LoRAParam)
    batch = random_batch(1 / 4)
    compare("LoRA, a quarter scored: time", lora(batch), [batch], rounds)

    rows = paragraphs()
    padded, packed = (list(way(rows, length=LENGTH, rows=ROWS)) for way in (pad, pack))
    mean = np.mean([len(row["tokens"]) for row in rows])
    name = f"LoRA, real text of mean length {mean:.0f}: tokens per second"
    plain = {key: padded[0][key] for key in batch}
    compare(name, lora(plain), packed[:-1], rounds, gain=len(padded) / len(packed))

    batch = random_batch(1)
    compare(
        "Full tuning, all scored: time",
        Workload(smollm2(0), whole_logits_loss, batch),
        [batch],
        rounds,
    )


class Head(nnx.Module):
    """A head of width 576, and as little else as can be trained."""

    def __init__(self) -> None:
        self.embed = nnx.Embed(152_000, 576, rngs=nnx.Rngs(0))
        self.scale = nnx.LoRAParam(jnp.ones(576))

    def body(self, tokens: jax.Array, *_: Any) -> jax.Array:
        return self.embed(tokens) * self.scale

    def lm_head(self, hidden: jax.Array) -> jax.Array:
        return self.embed.attend(hidden)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        return self.lm_head(self.body(tokens))


def memory() -> None:
    print(
        "\nGiB of temporaries for 8,192 tokens and a vocabulary of 152,000, compiled and not run.\n"
    )
    print_row("Engine", "Whole logits", "Split, frozen", "Split, trained", header=True)
    row = {"tokens": np.ones((1, 8192), np.int32), "loss_mask": np.ones((1, 8192), bool)}
    batches: dict[type[TokenEngine], Batch] = {
        SFTEngine: row,
        GRPOEngine: row | {"advantages": np.ones(1)},
        DPOEngine: {"chosen": row, "rejected": row},
    }

    def gib(cls: Callable[..., TokenEngine], batch: Batch, wrt: type) -> str:
        abstract = nnx.eval_shape(lambda: cls(Head(), optax.sgd(0.1), wrt=wrt, clip_norm=1.0))
        return f"{abstract.memory_report(batch)['temporaries'] / 2**30:.2f}"

    for whole, batch in batches.items():
        split = type("Split", (llama.SplitHead, whole), {})
        cases = (whole, nnx.LoRAParam), (split, nnx.LoRAParam), (split, nnx.Param)
        print_row(whole.__name__, *(gib(cls, batch, wrt) for cls, wrt in cases))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, help="0 measures only the memory")
    rounds = parser.parse_args().rounds
    print(f"As multiples of the floor's, median (quartiles), on {machine()}.\n")
    if rounds:
        speed(rounds)
    memory()
