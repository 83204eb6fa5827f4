"""Turns sampled answers and their rewards into the arrays that an engine trains on."""

from typing import TypeAlias

import jax
import numpy as np

from maxengine._forest import PADDING
from maxengine._host.interface import Handle
from maxengine._numerics.metrics import to_host
from maxengine._numerics.sizes import power_of_two
from maxengine._sharding.processes import gather
from maxengine.post_training import GRPOEngine, group_advantages
from maxengine.pretrained.rl.answers import Episode
from maxengine.pretrained.sampling.drafts import stacked

Arrays: TypeAlias = dict[str, np.ndarray]

_NARROWEST = 16
_LARGEST_IMPORTANCE_WEIGHT = 2.0  # Truncated, so that one rare token cannot swamp the step.


def grouped(episodes: list[Episode], by_answer: Arrays, shape: tuple[int, int, int, int]) -> Arrays:
    """Returns a batch that is as wide as its longest answer, rounded up to a power of two.

    Args:
      by_answer: More fields, with a number for each answer.
      shape: The batch's groups, the answers in each, the width of its prompts, and `max_tokens`.
    """
    rows, n, prompt_width, max_tokens = shape
    drafts, prompts = [x.draft for x in episodes], [x.prompt for x in episodes[::n]]
    longest = max(gather(max([_NARROWEST, *(len(x.tokens) for x in drafts)])))
    arrays = stacked(enumerate(drafts), (len(drafts), min(power_of_two(longest), max_tokens)))
    fields = dict(zip(("tokens", "sampler_logprobs", "loss_mask", "finished"), arrays, strict=True))
    fields |= {name: x.astype(np.float32) for name, x in by_answer.items()}
    dtype = np.result_type(np.int32, *{prompt.tokens.dtype for prompt in prompts})
    batch = {"prompt": np.full((rows, prompt_width), PADDING, dtype)}
    for row, prompt in enumerate(prompts):
        batch["prompt"][row, : len(prompt.tokens)] = prompt.tokens
    for name, x in fields.items():  # An evaluation's last batch is filled up with empty groups.
        filler = PADDING if name == "tokens" else np.nan if name.startswith("rewards") else 0
        batch[name] = np.full((rows, n, *x.shape[1:]), filler, x.dtype)
        batch[name][: len(prompts)] = x.reshape(len(prompts), n, *x.shape[1:])
    return batch


def advantages_of(rewards: np.ndarray, normalize: bool) -> np.ndarray:
    with jax.set_mesh(None):
        return np.asarray(group_advantages(rewards, normalize=normalize))


def with_advantages(batch: Arrays, normalize: bool) -> Arrays:
    """Also masks the answers that have no reward, and the groups whose rewards are all equal."""
    advantages = advantages_of(batch["rewards"], normalize)
    teaches = np.isfinite(batch["rewards"]) & advantages.any(axis=1, keepdims=True)
    return batch | {"advantages": advantages, "loss_mask": batch["loss_mask"] & teaches[..., None]}


def with_old_logprobs(batch: Arrays, engine: GRPOEngine, is_off_policy: bool) -> Arrays:
    """Adds the trainer's own log-probabilities, against which later steps are clipped."""
    old = to_host(engine.logprobs(batch))
    sampled_at = np.full(len(old), Handle(engine).current_step(), np.int32)
    batch = batch | {"old_logprobs": old, "sampled_at": sampled_at}
    if is_off_policy:
        gaps = np.where(batch["loss_mask"], old - batch["sampler_logprobs"], 0)
        largest = np.log(np.float32(_LARGEST_IMPORTANCE_WEIGHT))
        batch["importance_weights"] = np.exp(np.minimum(gaps, largest))
    return batch
