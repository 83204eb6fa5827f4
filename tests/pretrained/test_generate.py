"""`generate` draws from the model's own distribution, as the training pass scores it."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from helpers import compilations, make_mesh
from maxengine.post_training import GRPOEngine
from maxengine.pretrained import chat, generate, load
from maxengine.pretrained.sampling import decoding
from maxengine.pretrained.sampling.picking import Picking, pick
from tiny import MODELS, TOKENS, edited, exchange, logits_of, make_tokenizer, tuned

PROMPTS = [TOKENS[0, :7].tolist(), TOKENS[1, :2].tolist(), [5]]
KEY = jax.random.key(0)


def as_batch(samples):
    prompt = np.array([row + [-100] * (7 - len(row)) for row in PROMPTS])
    return {"prompt": prompt, "tokens": samples.tokens}


@pytest.mark.parametrize(
    ("name", "axes"),
    [("gemma3", {}), pytest.param("qwen2", {"data": 4, "model": 2}, marks=pytest.mark.slow)],
)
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


@pytest.mark.slow
def test_temperature_0_is_greedy_and_other_prompts_and_lengths_compile_nothing():
    model = load(MODELS / "mistral")
    tokens = generate(model, PROMPTS, max_tokens=5, key=KEY, temperature=0, stop=[]).tokens[0, 0]
    logits = logits_of(model, np.array([[*PROMPTS[0], *tokens]]))
    np.testing.assert_array_equal(tokens, logits[0, 6:-1].argmax(axis=-1))
    with compilations() as compiled:
        for max_tokens in 1, 6, 33, 1000:
            generate(
                model, [[1] * 20, [4], [7], [9]], max_tokens=max_tokens, key=KEY, temperature=2
            )
    assert not compiled


@pytest.mark.parametrize(
    ("top_k", "top_p", "kept"), [(None, None, 3), (None, 0.5, 2), (2, None, 2), (2, 0.5, 1)]
)
def test_bfloat16_logits_are_drawn_by_their_softmax(top_k, top_p, kept):
    logits = jnp.bfloat16(np.concatenate([[20, 19.5], np.full(598, 13.75)]))
    expected = np.exp(np.float64(logits)) / np.exp(np.float64(logits)).sum()
    tokens, logprobs = jax.jit(pick)(
        jnp.tile(logits, (8000, 1)), KEY, Picking(None, 600, 1.0, top_k, top_p)
    )
    np.testing.assert_allclose(logprobs, np.log(expected[tokens]), atol=1e-5)
    shares = np.array([*expected[:2], expected[2:].sum()]) * (np.arange(3) < kept)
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
        ({"top_k": 0}, "top_k"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 10**9}, "max_tokens"),
        ({"prompts": [[1] * 64]}, "Prompt 0: It has 64 tokens, and the model has 64 positions"),
        ({"stop": [2, 40]}, "stop has the id 40"),
        ({"stop": [2.5]}, "not understood"),
        ({"stop": "a"}, "needs a tokenizer"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        generate(load(MODELS / "llama"), **{"prompts": [[1]], "max_tokens": 2, "key": KEY} | change)


@pytest.mark.slow
def test_a_stop_string_ends_an_answer_besides_the_stop_tokens_and_so_does_the_last_position():
    model, options = tuned(tokenizer=make_tokenizer()), {"max_tokens": 70, "n": 8, "key": KEY}
    [free] = generate(model, [[5]], stop=[], **options).tokens
    assert ((free >= 0).sum(axis=1) == 63).all()
    texts = [model.tokenizer.decode(row[:63]) for row in free]
    ends = [re.search("[a-z]{2}", text)[0] for text in texts[:4]]
    samples = generate(model, [[5]], stop=ends, **options)
    for text, row, is_finished in zip(texts, samples.tokens[0], samples.finished[0], strict=True):
        found = re.search("|".join([*ends, "<end>", "<eot>"]), text)
        assert model.tokenizer.decode(row[row >= 0]) == (text[: found.end()] if found else text)
        assert is_finished == bool(found)


@pytest.mark.slow
def test_chat_continues_an_answer_that_has_been_started():
    model = tuned(tokenizer=make_tokenizer())
    ids = model.tokenizer.encode("<s>u q<end>\n<s>a step 1")
    [[expected]] = generate(model, [ids], max_tokens=9, key=KEY, temperature=0, stop=[]).tokens
    answers = chat(model, [exchange("q", "step 1"), "q"], max_tokens=9, stop=[])
    assert answers[0] == model.tokenizer.decode(expected) != answers[1]


@pytest.mark.slow
@pytest.mark.parametrize("largest_copy", [2**30, 0], ids=["layer by layer", "scanned"])
def test_finished_answers_and_the_empty_cache_cost_nothing(tmp_path, monkeypatch, largest_copy):
    def watched(self, rows, picking):
        if not heights:  # Whatever read a place beyond those in use would get NaN.
            answers = jax.tree.map(lambda x: x.at[:, :, :, 64:].set(np.nan), self._caches.answers)
            self._caches = self._caches._replace(answers=answers)
        heights.append(rows.slots.shape[1])
        return read(self, rows, picking)

    heights, read = [], decoding.Decoding.read
    monkeypatch.setattr(decoding.Decoding, "read", watched)
    monkeypatch.setattr(decoding, "_LARGEST_COPY", largest_copy)
    model = tuned(edited(tmp_path, max_position_embeddings=4096))
    samples = generate(model, PROMPTS[:2], max_tokens=1000, key=KEY, n=16, stop=list(range(8)))
    lengths = (samples.tokens >= 0).sum(axis=-1)
    lengths += not largest_copy  # There a step is launched before the last one is read.
    left = [(lengths > place).sum() for place in range(lengths.max())]
    assert heights == [32 if count > 16 else 16 if count > 8 else 8 for count in left]
    assert set(heights) == {8, 16, 32} and samples.finished.all()
    prompt = np.array([row + [-100] * (7 - len(row)) for row in PROMPTS[:2]])
    scored = GRPOEngine(model, optax.sgd(0)).logprobs(
        {"prompt": prompt, "tokens": samples.tokens[..., :64]}
    )
    np.testing.assert_allclose(samples.logprobs[..., :64], scored, atol=1e-4)


def test_logits_that_are_not_finite_are_refused():
    model = tuned()
    model.norm.weight[...] *= np.nan
    with pytest.raises(FloatingPointError, match="not finite"):
        generate(model, PROMPTS, max_tokens=6, key=KEY)


@pytest.mark.parametrize("setting", [{"top_p": 1e-40}, {"temperature": 1e-37}])
def test_a_vanishing_top_p_or_temperature_gives_the_likeliest_token(setting):
    model, options = load(MODELS / "llama"), {"max_tokens": 3, "key": jax.random.key(0)}
    greedy = generate(model, [[5, 6]], temperature=0, **options).tokens
    np.testing.assert_array_equal(generate(model, [[5, 6]], **setting, **options).tokens, greedy)
