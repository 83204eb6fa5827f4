"""Reads and checks the prompts of a GRPO job, before there is a model to answer them."""

import collections
import math
from typing import Any, NamedTuple

import numpy as np

from maxengine.pretrained.data.pictures import Pictures
from maxengine.pretrained.data.records import naming
from maxengine.pretrained.rl.prompts import Prompt, read_prompts
from maxengine.pretrained.rl.rewards import Rewards
from maxengine.tune._data import exact_match, function_of, reference_in
from maxengine.tune._job import Job
from maxengine.tune._options import Function

_ANSWER, _THINKING = 512, 2048  # The default tokens in an answer.


class Task(NamedTuple):
    """The examples and their reward.

    Attributes:
      longest: The tokens in the longest prompt.
      max_tokens: The most in an answer.
      pictures: Those of the prompts.
    """

    training: list[Any]
    held_out: list[Any]
    reward: Any
    longest: int
    max_tokens: int
    pictures: Pictures

    def shapes(self, rows: int, n: int) -> dict[str, np.ndarray]:
        """Returns a batch of the largest size."""
        tokens = np.zeros((rows, n, self.max_tokens), np.int32)
        batch = {"prompt": np.zeros((rows, self.longest), np.int32), "tokens": tokens}
        batch |= {"loss_mask": tokens > 0, "advantages": np.zeros((rows, n), np.float32)}
        return self.pictures.in_batch(batch, encodes=False)


def task_of(job: Job, reward: Function | None, seed: int) -> Task:
    """Splits a job's examples. Those with the same prompt stay on one side."""
    function = exact_match if reward is None else function_of("reward", reward, "example", "answer")
    Rewards(function, None, None)  # This checks it.
    tokenizer, template = job.planned.tokenizer, job.planned.vocabulary.template
    with job.reading():
        prompts = read_prompts(job.source, template, job.convert, None, job.planned)
    job.note_images(bool(prompts.pictures))
    usual, reason = _ANSWER, "for your reward"
    if function is exact_match:
        usual = _room_for_references(prompts.kept, tokenizer)
        reason = "twice the longest answer in the data"
    if "<think>" in str(tokenizer.chat_template):
        usual, reason = max(usual, _THINKING), "for a model that thinks"

    by_prompt = collections.defaultdict(list)
    for prompt in prompts.kept:
        by_prompt[prompt.tokens.tobytes()].append(prompt.given)
    groups, count = list(by_prompt.values()), job.held_out(len(by_prompt))
    np.random.default_rng(seed).shuffle(groups)  # type: ignore[arg-type]
    training, held_out = (
        [x for own in part for x in own] for part in (groups[count:], groups[:count])
    )
    longest = max(len(prompt.ids) for prompt in prompts.kept)
    first = prompts.pictures.decoded(prompts.kept[0].tokens)
    text = f"{len(training):,} prompts of up to {longest:,} tokens. The first:\n  {first[-400:]!r}"
    if function is exact_match:
        text += f"\nIts reward is 1 for the answer {reference_in(prompts.kept[0].record)[:400]!r}."
    fingerprint = prompts.of_records + prompts.of_prompts * bool(prompts.pictures)
    job.describe(text, fingerprint, {"examples": len(training), "held out": len(held_out)})
    max_tokens = job.choose("max_tokens", usual, reason)
    return Task(training, held_out, function, longest, max_tokens, prompts.pictures)


def _room_for_references(prompts: list[Prompt], tokenizer: Any) -> int:
    references = []
    for prompt in prompts:
        with naming(prompt.place):
            references.append(reference_in(prompt.record))
    longest = max(map(len, tokenizer(references)["input_ids"]))
    return math.ceil(2 * (longest + 1) / 8) * 8
