"""Text in and text out: tries a model, and scores conversations with a reward model."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxengine._numerics.metrics import to_host
from maxengine.pretrained.data.forms import example_in, prompt_in
from maxengine.pretrained.data.template import Template
from maxengine.pretrained.data.tokenizing import naming, to_rows
from maxengine.pretrained.model.decoder import Decoder
from maxengine.pretrained.sampling.generate import generate, on_auto_axes, padded_on_devices

_AT_ONCE = 16  # Rows, so that memory does not grow with the number of prompts.


def chat(
    model: Decoder,
    prompts: Sequence[Any],
    *,
    max_tokens: int,
    temperature: float = 0.0,
    key: Array | None = None,
    **options: Any,
) -> list[str]:
    """Returns the model's answer to each prompt, without its stop token.

    Args:
      model: One from `load`.
      prompts: Each is a string or a list of messages. With several processes, each passes as many.
      max_tokens: The most tokens in an answer.
      temperature: 0 always takes the most likely token.
      key: A `jax.random.key`, which any other temperature needs.
      **options: As for `generate`, such as `top_p`.
    """
    if key is None and temperature != 0:
        raise ValueError(f"temperature={temperature} samples. Pass key=jax.random.key(0) too.")
    if "n" in options:
        raise TypeError("chat gives one answer to each prompt. Repeat a prompt to get several.")
    template, texts = _template_of(model), []
    for index, prompt in enumerate(_several(prompts)):
        with naming(f"Prompt {index}"):
            texts.append(template.prompt(prompt_in(prompt)))
    rows, answers = to_rows(template.encoder, texts), []
    for start in range(0, len(rows), _AT_ONCE):
        with jax.set_mesh(None):
            own_key = jax.random.fold_in(jax.random.key(0) if key is None else key, start)
        ids = [row.tokens.tolist() for row in rows[start : start + _AT_ONCE]]
        tokens, _, finished = generate(
            model, ids, max_tokens=max_tokens, temperature=temperature, key=own_key, **options
        )
        for answer, is_finished in zip(tokens[:, 0], finished[:, 0], strict=True):
            answers.append(
                template.encoder.decode(answer[answer >= 0][: -1 if is_finished else None])
            )
    return answers


def score(model: Decoder, conversations: Sequence[Any]) -> np.ndarray:
    """Returns a reward model's score of each conversation, exactly as training computes it.

    Args:
      model: One that a `RewardEngine` has trained, or that `load` read with its head.
      conversations: Each is a list of messages that ends with an answer, or a prompt and a
        completion as `chat_batches` takes them.
    """
    template, texts = _template_of(model), []
    if not hasattr(model, "score"):
        raise ValueError("The model has no reward head. Train it with RewardEngine, or load one.")
    for index, conversation in enumerate(_several(conversations)):
        with naming(f"Conversation {index}"):
            [*_, last] = (example := example_in(conversation)).conversations
            if len(example.conversations) > 1 or last.messages[-1]["role"] != "assistant":
                raise ValueError("It does not end with one answer. Give it an assistant's message.")
            last.learned[:] = [False] * (len(last.learned) - 1) + [True]
            texts += template.rows(example, math.inf, is_scored=True)
    rows = [row.tokens for row in to_rows(template.encoder, texts)]
    (model, mesh), scores = on_auto_axes(model), np.zeros(len(rows), np.float32)
    order = np.argsort([len(row) for row in rows])  # Similar lengths need little padding.
    for start in range(0, len(rows), _AT_ONCE):
        chosen = order[start : start + _AT_ONCE]
        with jax.set_mesh(None):
            tokens = padded_on_devices([rows[index] for index in chosen], mesh)
        with jax.set_mesh(mesh):
            program = _scoring(None if mesh is None else tokens.sharding)
            scores[chosen] = to_host(program(model, tokens))[: len(chosen)]
    return scores


@functools.cache
def _scoring(sharding: jax.sharding.Sharding | None) -> Any:
    def at_the_last_token(model: Decoder, tokens: Array) -> Array:
        last = jnp.maximum((tokens >= 0).sum(axis=1) - 1, 0)
        states = jnp.take_along_axis(model.hidden_states(tokens), last[:, None, None], axis=1)
        return model.score(states)[:, 0, 0]

    return jax.jit(at_the_last_token, out_shardings=sharding)


def _template_of(model: Decoder) -> Template:
    if not isinstance(model, Decoder):
        raise TypeError(f"model is a {type(model).__name__}. Pass one that load made.")
    if model.tokenizer is None:
        raise ValueError("The model's folder has no tokenizer. Pass one to load, as tokenizer=.")
    model.vocabulary.check_ids(model.tokenizer)
    return model.vocabulary.template


def _several(given: Sequence[Any]) -> Sequence[Any]:
    """Takes a single string, record or list of messages for a list of one."""
    if isinstance(given, str | Mapping):
        return [given]
    given = list(given)
    return [given] if given and isinstance(given[0], Mapping) and "role" in given[0] else given
