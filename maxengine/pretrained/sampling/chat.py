"""Text in and text out: tries a model, and scores conversations with a reward model."""

import functools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxengine._numerics.metrics import to_host
from maxengine.pretrained.data.forms import example_in, prompt_in
from maxengine.pretrained.data.pictures import Pictures
from maxengine.pretrained.data.records import naming
from maxengine.pretrained.data.template import Template, Text
from maxengine.pretrained.data.tokenizing import prompt_rows, to_rows
from maxengine.pretrained.model.decoder import Decoder
from maxengine.pretrained.sampling.generate import checked_prompt
from maxengine.pretrained.sampling.placing import on_auto_axes
from maxengine.pretrained.sampling.sampler import sample_all
from maxengine.pretrained.sampling.settings import Settings, Stops

_AT_ONCE = 16  # Rows to score, so that memory does not grow with their number.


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
      prompts: Each is a string or a list of messages. If the last is the assistant's, the model
        continues it. With several processes, all must call it, each with at least one. With
        `images=True`, messages may have images, or a prompt be a dict with "prompt" and "images".
      max_tokens: The most tokens in an answer.
      temperature: 0 always takes the most likely token.
      key: A `jax.random.key`, which any other temperature needs.
      **options: `top_k`, `top_p` and `stop`, as for `generate`. Any other is a variable of the chat
        template, such as `enable_thinking` or `tools`.
    """
    if key is None and temperature != 0:
        raise ValueError(f"temperature={temperature} samples. Pass key=jax.random.key(0) too.")
    if "n" in options:
        raise TypeError("chat gives one answer to each prompt. Repeat a prompt to get several.")
    template, examples, texts = template_of(model), [], []
    variables = {name: options.pop(name) for name in options.keys() - {"top_k", "top_p", "stop"}}
    for name in variables:
        if not re.search(rf"\b{re.escape(name)}\b", str(template.source)):
            raise TypeError(
                f"{name} is neither an option of chat nor a variable of this chat template, so it "
                "would have no effect. Leave it out."
            )
    usual: dict[str, Any] = {"top_k": None, "top_p": 1.0, "stop": None}
    settings = Settings(1, max_tokens, temperature, **usual | options)
    stops, pictures = Stops.of(model, settings.stop), Pictures(template)
    for index, prompt in enumerate(_several(prompts)):
        with naming(f"Prompt {index}"):
            examples.append(pictures.example(f"Prompt {index}", prompt, prompt_in))
            examples[-1].conversations[0].options.update(variables)
            texts.append(template.prompt(examples[-1]))
    encoded, answers = prompt_rows(pictures, template.encoder, examples, texts), [""] * len(texts)
    rows = [checked_prompt(model, index, pictures.ids(row)) for index, row in enumerate(encoded)]
    with jax.set_mesh(None):
        key = jax.random.key(0) if key is None else key
    for index, draft in sample_all(model, encoded, settings, key, pictures) if rows else ():
        tokens = np.array(draft.tokens[:-1] if draft.tokens[-1] in stops.ids else draft.tokens, int)
        answers[index] = template.read_turn(rows[index], tokens, examples[index].prefill)
    return answers


def score(model: Decoder, conversations: Sequence[Any]) -> np.ndarray:
    """Returns a reward model's score of each conversation, exactly as training computes it.

    Args:
      model: One that a `RewardEngine` has trained, or that `load` read with its head.
      conversations: Each is a list of messages that ends with an answer, or a prompt and a
        completion as `chat_batches` takes them.
    """
    template, texts = template_of(model), []
    check_reward_head(model)
    for index, conversation in enumerate(_several(conversations)):
        with naming(f"Conversation {index}"):
            [*_, last] = (example := example_in(conversation)).conversations
            if len(example.conversations) > 1 or last.messages[-1]["role"] != "assistant":
                raise ValueError("It does not end with one answer. Give it an assistant's message.")
            last.learned[:] = [False] * (len(last.learned) - 1) + [True]
            texts += template.rows(example, math.inf, is_scored=True)
    return score_texts(model, texts)


def check_reward_head(model: Decoder) -> None:
    if not hasattr(model, "score"):
        raise ValueError("The model has no reward head. Train it with RewardEngine, or load one.")
    hidden = jax.ShapeDtypeStruct((1, model.config.hidden_size), model.dtype)
    if (labels := jax.eval_shape(lambda x: model.score(x), hidden).shape[-1]) != 1:
        raise ValueError(f"The model's head has {labels} labels. Pass a reward model, with one.")


def score_texts(model: Decoder, texts: list[Text]) -> np.ndarray:
    """Scores texts that the model's own template wrote. Processes may have different numbers."""
    rows = [row.tokens for row in to_rows(template_of(model).encoder, texts)]
    (model, shards), scores = on_auto_axes(model), np.zeros(len(rows), np.float32)
    order = np.argsort([len(row) for row in rows])  # Similar lengths need little padding.
    for start in range(0, shards.largest(len(rows)), _AT_ONCE):
        chosen = order[start : start + _AT_ONCE]
        with jax.set_mesh(shards.mesh):
            tokens = shards.place(shards.padded([rows[index] for index in chosen]))
            program = _scoring(None if shards.mesh is None else tokens.sharding)
            scores[chosen] = to_host(program(model, tokens))[: len(chosen)]
    return scores


@functools.cache
def _scoring(sharding: jax.sharding.Sharding | None) -> Any:
    def at_the_last_token(model: Decoder, tokens: Array) -> Array:
        last = jnp.maximum((tokens >= 0).sum(axis=1) - 1, 0)
        states = jnp.take_along_axis(model.hidden_states(tokens), last[:, None, None], axis=1)
        return model.score(states)[:, 0, 0]

    return jax.jit(at_the_last_token, out_shardings=sharding)


def template_of(model: Decoder) -> Template:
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
