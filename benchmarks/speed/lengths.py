"""LoRA on SmolLM2 with rows that are long, packed, short or of uneven lengths.

If $BASELINE is the path of another checkout, that release takes the same steps in turn.
"""

import resource
import statistics
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from transformers import AutoTokenizer

import llama
import peers
from maxengine.post_training import DPOEngine, SFTEngine
from maxengine.pretrained import LoRA, chat_batches, load
from timing import Runner, interleave, machine, ratio, rounds_and_parts, timed
from tuning import Batch, random_batch, steps_of
from workloads import optimizer

PAIRS, ROWS = 16, 4


def engine_of(kind: Callable[..., Any]) -> Any:
    return kind(load(llama.SMOLLM2, dtype="float32", lora=LoRA(8)), optimizer(), clip_norm=1.0)


def pairs() -> list[dict[str, Any]]:
    def said(role: str, word: str, count: int) -> list[dict[str, str]]:
        return [{"role": role, "content": f" {word}" * count}]

    sizes = np.random.default_rng(0).lognormal(np.log(32), 0.8, (PAIRS, 3)).astype(int)
    return [
        {
            "prompt": said("user", "the", prompt),
            "chosen": said("assistant", "a", chosen),
            "rejected": said("assistant", "of", rejected),
        }
        for prompt, chosen, rejected in sizes
    ]


def pair_batches() -> list[Batch]:
    tokenizer = AutoTokenizer.from_pretrained(llama.SMOLLM2)
    return list(chat_batches(pairs(), tokenizer, length=1024, rows=ROWS))


def in_epochs(run: Runner) -> Runner:
    return lambda epochs: run(epochs * PAIRS // ROWS)


JOBS: dict[str, Callable[[], Runner]] = {
    "short": lambda: steps_of(engine_of(SFTEngine), [random_batch(1)]),
    "dpo": lambda: in_epochs(steps_of(engine_of(DPOEngine), pair_batches())),
}


def report(what: str, seconds: dict[str, list[float]]) -> None:
    ours = seconds.pop("maxengine")
    print(f"{what} takes {statistics.median(ours):.1f} s.")
    for name, theirs in seconds.items():
        print(f"  {name} takes {ratio(theirs, ours)} times that.", flush=True)


def long() -> None:
    """One step on each row, since a step takes minutes on a CPU."""

    def row(length: int, documents: int) -> Batch:
        places, size = np.arange(length)[None], length // documents
        tokens = np.random.default_rng(0).integers(3, 49152, places.shape)
        numbering = {"segment_ids": 1 + places // size, "positions": places % size}
        return {"tokens": tokens, "loss_mask": places >= 0} | numbering

    engine = engine_of(SFTEngine)
    steps_of(engine, [row(64, 2)])(1)  # The model check, which is not a step's time.
    engine.lower(row(8192, 1)).compile()
    one, packed = (timed(lambda n=n: steps_of(engine, [row(8192, n)])(1)) for n in (1, 16))  # type: ignore[misc]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(
        f"A row of 8,192 tokens takes {one:.0f} s, and one of 16 documents {packed / one:.2f} "
        f"times that. The process has peaked at {peak:.2f} GiB.",
        flush=True,
    )


def short() -> None:
    with peers.with_baseline(__file__, "short") as runners:
        report("A step on 4 rows of 128", interleave(runners, 3 * ROUNDS, burst=0, warm_up=1))


def dpo() -> None:
    ids = np.concatenate([x.ravel() for x in jax.tree.leaves(pair_batches()) if x.dtype != bool])
    data = {"rows": pairs(), "settings": {"per_device_train_batch_size": ROWS}}
    with peers.with_baseline(__file__, "dpo") as runners, peers.in_torch("DPO", data) as trl:
        runners |= {"TRL": in_epochs(trl["PyTorch"])} if trl else {}
        seconds = interleave(runners, ROUNDS, burst=0, warm_up=1)
    report(f"An epoch of pairs, of whose padded tokens {np.mean(ids >= 0):.0%} are real,", seconds)


if __name__ == "__main__" and sys.argv[1:] == ["serve"]:
    peers.serve(lambda job: JOBS[job]())
elif __name__ == "__main__":
    ROUNDS, parts = rounds_and_parts(__doc__, long, short, dpo)
    print(f"On {machine()}. Ratios are medians, with quartiles.\n")
    for part in parts:
        part()
