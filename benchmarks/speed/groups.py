"""GRPO and DPO on SmolLM2 with LoRA: each prompt computed once, against flat rows and peers."""

import statistics
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx
from transformers import AutoTokenizer

import llama
import peers
from maxengine.post_training import DPOEngine, GRPOEngine
from maxengine.pretrained import Decoder, LoRA, load, rollouts
from timing import Runner, interleave, machine, print_row, ratio, rounds_and_parts
from tuning import Batch, steps_of
from workloads import Workload, optimizer, smollm2

RNG = np.random.default_rng(0)
ADVANTAGES = np.linspace(-1, 1, 8, dtype=np.float32)


def decoder() -> Decoder:
    return load(llama.SMOLLM2, dtype="float32", lora=LoRA(8))


def answers(*shape: int) -> Batch:
    return {"tokens": RNG.integers(3, 49152, shape, np.int32), "loss_mask": np.ones(shape, bool)}


def flat(prompt: np.ndarray, tokens: np.ndarray) -> Batch:
    rows = np.concatenate([prompt.repeat(len(tokens) // len(prompt), axis=0), tokens], axis=1)
    mask = np.arange(rows.shape[1]) >= prompt.shape[1]
    return {"tokens": rows, "loss_mask": np.tile(mask, (len(rows), 1))}


def report(name: str, runners: dict[str, Runner]) -> None:
    seconds = interleave(runners, ROUNDS, burst=1.0, warm_up=1)
    base = seconds["flat"]
    cells = (
        ratio(base, seconds[x]) if x in seconds else "" for x in ("grouped", "PyTorch", "Tunix")
    )
    print_row(name, f"{statistics.median(base):.1f} s", *cells)


def tunix(loss: Callable[..., jax.Array], batch: Batch) -> dict[str, Runner]:
    return peers.tunix(Workload(lambda: smollm2(8)(), loss, batch, wrt=nnx.LoRAParam), loss, batch)


def grpo_step(prompt_length: int, length: int) -> None:
    def policy_loss(model: llama.Llama, batch: Batch) -> jax.Array:
        return -(peers.token_logprobs(model, batch) * batch["advantages"][:, None]).mean()

    prompt, group = answers(1, prompt_length)["tokens"], answers(1, 8, length)
    rows = flat(prompt, group["tokens"][0]) | {"advantages": ADVANTAGES}
    batches = {"flat": rows, "grouped": group | {"prompt": prompt, "advantages": ADVANTAGES[None]}}
    engine = GRPOEngine(decoder(), optimizer(), clip_norm=1.0, reference=False)
    runners = {name: steps_of(engine, [batch]) for name, batch in batches.items()}
    name = f"GRPO's step: a prompt of {prompt_length}, 8 answers of {length}"
    report(name, runners | tunix(policy_loss, rows))


def long_prompt() -> None:
    grpo_step(256, 64)


def short_prompt() -> None:
    grpo_step(32, 256)


def dpo() -> None:
    def pair_loss(model: llama.Llama, batch: Batch) -> jax.Array:
        reference = nnx.clone(model)
        nnx.update(reference, jax.tree.map(jax.numpy.zeros_like, nnx.state(model, nnx.LoRAParam)))
        gains = peers.token_logprobs(model, batch) - peers.token_logprobs(reference, batch)
        return jax.nn.softplus(0.1 * (gains[1] - gains[0]).sum())

    prompt, pair = answers(1, 256)["tokens"], {"chosen": answers(1, 64), "rejected": answers(1, 64)}
    rows = {name: flat(prompt, x["tokens"]) for name, x in pair.items()}
    engine = DPOEngine(decoder(), optimizer(), clip_norm=1.0)
    runners = {
        "flat": steps_of(engine, [rows]),
        "grouped": steps_of(engine, [pair | {"prompt": prompt}]),
    }
    runners |= tunix(pair_loss, jax.tree.map(lambda *x: np.concatenate(x), *rows.values()))
    line = {"prompt": " the" * 256, "chosen": " a" * 63, "rejected": " of" * 63}  # And an end.
    with peers.in_torch(
        "DPO", {"rows": [line], "settings": {"per_device_train_batch_size": 1}}
    ) as trl:
        report("DPO's step: a prompt of 256, answers of 64", runners | trl)


def iteration() -> None:
    """The baseline samples by hand, and trains on flat rows with a reference for the KL metric."""

    class ByHand(llama.SplitHead, GRPOEngine[llama.Llama]):
        pass

    tokenizer, question = AutoTokenizer.from_pretrained(llama.SMOLLM2), " the" * 226
    engine = GRPOEngine(decoder(), optimizer(), clip_norm=1.0)
    sizes: dict[str, Any] = {"n": 8, "rows": 1, "max_tokens": 64, "stop": []}
    batches = rollouts(engine, [question], tokenizer, lambda _, text: len(text), **sizes)
    prompt, plain = next(batches)["prompt"], ByHand(smollm2(8)(), optimizer(), wrt=nnx.LoRAParam)
    assert prompt.shape == (1, 256)

    def by_hand(steps: int) -> None:
        for _ in range(steps):
            key, lengths = jax.random.key(0), np.array([256])
            tokens = llama.sample(plain.model, prompt, lengths, key, steps=64, repeats=8)
            steps_of(plain, [flat(prompt, np.asarray(tokens)) | {"advantages": ADVANTAGES}])(1)

    def ours(steps: int) -> None:
        for _ in range(steps):
            steps_of(engine, [next(batches)])(1)

    settings = {"num_generations": 8, "per_device_train_batch_size": 8, "max_completion_length": 64}
    data = {
        "rows": [{"prompt": " the" * 256}],
        "settings": settings | {"generation_kwargs": {"min_new_tokens": 64}},
    }
    with peers.in_torch("GRPO", data) as trl:
        report("GRPO's iteration, with sampling", {"flat": by_hand, "grouped": ours} | trl)


if __name__ == "__main__":
    ROUNDS, parts = rounds_and_parts(__doc__, long_prompt, short_prompt, dpo, iteration)
    print(f"Times as fast as flat rows, median (quartiles), on {machine()}.\n")
    print_row("SmolLM2-135M", "Flat rows", "Grouped", "TRL", "Tunix", header=True)
    for part in parts:
        part()
