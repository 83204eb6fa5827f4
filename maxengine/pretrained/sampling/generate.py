"""Samples answers to prompts of token ids."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from maxengine.pretrained.data.records import naming
from maxengine.pretrained.model.decoder import Decoder
from maxengine.pretrained.sampling.drafts import stacked
from maxengine.pretrained.sampling.sampler import sample_all
from maxengine.pretrained.sampling.settings import Settings, Stop, check_positions


class Samples(NamedTuple):
    """What `generate` returns, as NumPy arrays.

    Attributes:
      tokens: [prompts, n, max_tokens], with the stop token, and -100 after it.
      logprobs: Of each token at the temperature, or at 1 if that is 0, and 0 after the stop token.
      finished: [prompts, n]. Whether the answer reached a stop.
    """

    tokens: np.ndarray
    logprobs: np.ndarray
    finished: np.ndarray


def generate(
    model: Decoder,
    prompts: Sequence[Sequence[int]],
    *,
    max_tokens: int,
    key: Array,
    n: int = 1,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    stop: Stop = None,
) -> Samples:
    """Samples `n` answers to each prompt from the model's present weights.

    Each prompt is computed once, and an answer only until it has stopped. Its slot then goes to the
    next, so the device's memory does not grow with the number of prompts. With several processes,
    all must call it with the same key, and each passes its own prompts.

    Args:
      model: One from `load`.
      prompts: Lists of token ids, of any lengths.
      max_tokens: The most tokens in an answer. The model's last position cuts it off too.
      key: A `jax.random.key`.
      n: How many answers each prompt gets.
      temperature: Divides the logits. 0 always takes the most likely token.
      top_k: Samples among this many most likely tokens.
      top_p: Of those, samples among the fewest that have this share of their probability.
      stop: Ids that end an answer in place of `model.stop_tokens`, and strings that end it too.
    """
    if not isinstance(model, Decoder):
        raise TypeError(f"model is a {type(model).__name__}. Pass one that load made.")
    settings = Settings(n, max_tokens, temperature, top_k, top_p, stop)
    rows = [checked_prompt(model, index, ids) for index, ids in enumerate(prompts)]
    if not rows:
        raise ValueError("There are no prompts. Pass a list of lists of token ids.")
    drafts = sample_all(model, rows, settings, key)
    tokens, logprobs, _, finished = stacked(drafts, (len(rows) * n, max_tokens))
    return Samples(*(x.reshape(len(rows), n, *x.shape[1:]) for x in (tokens, logprobs, finished)))


def checked_prompt(model: Decoder, index: int, ids: Any) -> np.ndarray:
    row, vocabulary = np.asarray(ids), model.config.vocab_size
    if row.ndim != 1 or not row.size or row.dtype.kind not in "iu":
        raise ValueError(
            f"Prompt {index} is not a list of token ids. Pass one for each prompt, as "
            "tokenizer.apply_chat_template(..., add_generation_prompt=True)['input_ids'] gives it."
        )
    if row.min() < 0 or row.max() >= vocabulary:
        raise ValueError(
            f"Prompt {index} has ids from {row.min()} to {row.max()}, and the vocabulary has "
            f"{vocabulary}. Use the model's own tokenizer, and no padding."
        )
    with naming(f"Prompt {index}"):
        check_positions(model, len(row), "Shorten it.")
    return row
