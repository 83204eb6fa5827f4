"""Takes turns with a sampler of the user's, which has the signature of `generate`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from maxengine._sharding.processes import gather
from maxengine.pretrained.sampling.drafts import Draft
from maxengine.pretrained.sampling.generate import Samples
from maxengine.pretrained.sampling.settings import Settings


class OtherSampler:
    """As `Sampler`, but each call of `advance` takes a whole turn of all answers.

    It has no cache to keep, so a later turn's prompt is all the ids before it.
    """

    steps, busy_share = 0, None  # It says nothing of its slots.

    def __init__(
        self, sample: Callable[..., Samples], model: Any, settings: Settings, key: Array
    ) -> None:
        self._sample, self._model, self._key = sample, model, key
        self._options, self._calls = dict(vars(settings)), 0
        if settings.top_k is None:  # A sampler needs that argument only if it is used.
            del self._options["top_k"]
        self._prompts, self._waiting = dict[Draft, list[int]](), list[Draft]()

    def add(self, prompt: np.ndarray, drafts: Sequence[Draft]) -> None:
        self._prompts |= dict.fromkeys(drafts, prompt.tolist())
        self._waiting += drafts

    def resume(self, draft: Draft) -> None:
        self._waiting.append(draft)

    def release(self, draft: Draft) -> None:
        del self._prompts[draft]

    def close(self) -> None:
        """It holds nothing on the devices."""

    def advance(self) -> list[Draft] | None:
        drafts, self._waiting, options, key = self._waiting, [], self._options, self._key
        own = len(drafts), max((x.room for x in drafts if x.tokens), default=0)
        count, most = np.max(gather(own), axis=0).tolist()
        if not count:
            return None
        options = options | {"n": 1, "max_tokens": most} if most else options
        with jax.set_mesh(None):
            key = jax.random.fold_in(key, self._calls) if self._calls else key
        self._calls += 1
        prompts = [self._prompts[x] + x.tokens for x in drafts[:: options["n"]]]
        prompts = prompts or [[0]]  # A process with nothing left still calls it with the others.
        tokens, logprobs, finished = map(
            np.asarray, self._sample(self._model, prompts, key=key, **options)
        )
        shape = len(prompts), options["n"]
        is_shaped = tokens.shape == logprobs.shape and tokens.shape[:-1] == finished.shape == shape
        if not (is_shaped and (tokens[..., :1] >= 0).sum() == finished.size):
            raise ValueError(
                f"sample returned tokens of the shape {tokens.shape}, logprobs of {logprobs.shape} "
                f"and finished of {finished.shape}. Return Samples with {shape[1]} answers to each "
                f"of the {shape[0]} prompts, of at least one token each, and -100 after them."
            )
        for draft, at in zip(drafts, np.ndindex(shape), strict=False):
            written = int((tokens[at] >= 0).cumprod().sum())
            kept = min(written, draft.room)
            draft.add_sampled(tokens[at][:kept].tolist(), logprobs[at][:kept].tolist())
            draft.finished = bool(finished[at]) and kept == written
        return drafts
