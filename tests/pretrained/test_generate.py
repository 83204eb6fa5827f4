"""`generate` draws from the model's own distribution, as the training pass scores it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from helpers import compilations, make_mesh
from maxengine.post_training import GRPOEngine
from maxengine.pretrained import generate, load
from maxengine.pretrained.sampling.picking import Picking, pick
from tiny import MODELS, TOKENS, logits_of, tuned

PROMPTS = [TOKENS[0, :7].tolist(), TOKENS[1, :2].tolist(), [5]]
KEY = jax.random.key(0)


def as_batch(samples):
    prompt = np.array([row + [-100] * (7 - len(row)) for row in PROMPTS])
    return {"prompt": prompt, "tokens": samples.tokens}


@pytest.mark.parametrize(("name", "axes"), [("gemma3", {}), ("qwen2", {"data": 4, "model": 2})])
def test_logprobs_equal_those_of_whole_rows(name, axes):
    model = tuned(name, mesh=make_mesh(**axes) if axes else None)
    samples = generate(model, PROMPTS, max_tokens=6, key=KEY, n=3, temperature=0.7, stop=[])
    assert samples.tokens.shape == (3, 3, 6) and len(np.unique(samples.tokens[0], axis=0)) == 3
    rows = [
        [*prompt, *answer, *[0] * (7 - len(prompt))]
        for prompt, answers in zip(PROMPTS, samples.tokens, strict=True)
        for answer in answers
    ]
    logprobs = jax.nn.log_softmax(logits_of(tuned(name), np.array(rows)) / 0.7).reshape(
        3, 3, 13, -1
    )
    logprobs = np.asarray(logprobs)
    for row, answer, place in np.ndindex(3, 3, 6):
        at = row, answer, len(PROMPTS[row]) + place - 1, samples.tokens[row, answer, place]
        assert samples.logprobs[row, answer, place] == pytest.approx(logprobs[at], abs=1e-4)


@pytest.mark.slow
def test_each_end_token_stops_an_answer_and_the_live_weights_are_sampled():
    engine = GRPOEngine(tuned(), optax.sgd(1.0))
    for _ in range(2):
        samples = generate(engine.model, PROMPTS, max_tokens=20, key=KEY, n=16, temperature=1.0)
        batch = as_batch(samples)
        np.testing.assert_allclose(samples.logprobs, engine.logprobs(batch), atol=1e-4)
        engine.train_step(batch | {"loss_mask": samples.tokens >= 0, "advantages": np.eye(3, 16)})
    is_end = np.isin(samples.tokens, [2, 3])
    assert set(samples.tokens[is_end]) == {2, 3} and not samples.finished.all()
    np.testing.assert_array_equal(samples.finished, is_end.any(axis=-1))
    np.testing.assert_array_equal(samples.tokens == -100, is_end.cumsum(axis=-1) > is_end)


def test_temperature_0_is_greedy_and_ragged_prompts_compile_once():
    model = load(MODELS / "mistral")
    tokens = generate(model, PROMPTS, max_tokens=5, key=KEY, temperature=0, stop=[]).tokens[0, 0]
    logits = logits_of(model, np.array([[*PROMPTS[0], *tokens]]))
    np.testing.assert_array_equal(tokens, logits[0, 6:-1].argmax(axis=-1))
    with compilations() as compiled:
        generate(model, [[1] * 20, [4], [7], [9]], max_tokens=5, key=KEY, temperature=2, stop=[])
    assert not compiled


@pytest.mark.parametrize("top_p", [None, 0.5])
def test_bfloat16_logits_are_drawn_by_their_softmax(top_p):
    logits = jnp.bfloat16(np.concatenate([[20, 19.5], np.full(598, 13.75)]))
    expected = np.exp(np.float64(logits)) / np.exp(np.float64(logits)).sum()
    tokens, logprobs = jax.jit(pick)(
        jnp.tile(logits, (8000, 1)), KEY, Picking(None, 600, 1.0, None, top_p)
    )
    np.testing.assert_allclose(logprobs, np.log(expected[tokens]), atol=1e-5)
    shares = np.array([*expected[:2], 0 if top_p else expected[2:].sum()])
    drawn = np.bincount(np.minimum(tokens, 2), minlength=3) / 8000
    np.testing.assert_allclose(drawn, shares / shares.sum(), atol=0.02)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prompts": [1, 2]}, "Prompt 0 is not a list of token ids"),
        ({"prompts": [[1], []]}, "Prompt 1"),
        ({"prompts": [[40]]}, "vocabulary has 40"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": 0}, "top_p"),
        ({"max_tokens": 0}, "max_tokens"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        generate(load(MODELS / "llama"), **{"prompts": [[1]], "max_tokens": 2, "key": KEY} | change)
