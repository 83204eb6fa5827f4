"""Takes turns with a sampler of the user's, which has the signature of `generate`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from maxengine._sharding.processes import gather
from maxengine.pretrained.model.decoder import Decoder
from maxengine.pretrained.sampling.generate import Samples
from maxengine.pretrained.sampling.sampler import Drafts
from maxengine.pretrained.sampling.settings import Settings


class OtherSampler:
    """As `Sampler`. It has no cache to keep, so a later turn's prompt is all the ids before it."""

    def __init__(
        self,
        sample: Callable[..., Samples],
        model: Any,
        prompts: Sequence[np.ndarray],
        settings: Settings,
        key: Array,
    ) -> None:
        self._sample, self._model, self._prompts, self._key = sample, model, prompts, key
        self._options, self._turn = dict(vars(settings)), 0
        if settings.top_k is None:  # A sampler needs that argument only if it is used.
            del self._options["top_k"]
        positions = model.config.positions if isinstance(model, Decoder) else 2**31
        self.drafts = Drafts(prompts, settings, positions)

    def take_turn(self, answers: np.ndarray) -> None:
        drafts, options, key = self.drafts, self._options, self._key
        prompts = [ids.tolist() for ids in self._prompts]
        if self._turn:
            so_far = (drafts.tokens[i, : drafts.lengths[i]].tolist() for i in answers)
            prompts = [prompts[i // options["n"]] + x for i, x in zip(answers, so_far, strict=True)]
            most = max(gather(int((drafts.limits - drafts.lengths)[answers].max(initial=1))))
            options = options | {"n": 1, "max_tokens": most}
            with jax.set_mesh(None):
                key = jax.random.fold_in(key, self._turn)
        self._turn += 1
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
        for answer, at in zip(answers, np.ndindex(shape), strict=False):
            written = int((tokens[at] >= 0).cumprod().sum())
            kept = min(written, drafts.limits[answer] - drafts.lengths[answer])
            drafts.add(answer, tokens[at][:kept], logprobs[at][:kept])
            drafts.finished[answer] = finished[at] and kept == written
