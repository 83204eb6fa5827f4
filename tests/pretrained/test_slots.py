"""Any answer can take any slot, and gets the same tokens wherever and whenever it is sampled."""

import gc
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from gpu import fused_paths

from helpers import compilations, make_mesh
from maxengine.post_training import GRPOEngine
from maxengine.pretrained import chat, generate, load, rollouts
from maxengine.pretrained.model import device
from maxengine.pretrained.sampling import cache, decoding, sizes, weights
from maxengine.pretrained.sampling.drafts import Draft
from maxengine.pretrained.sampling.sampler import Sampler
from maxengine.pretrained.sampling.settings import Settings
from scripted import echo
from tiny import MODELS, edited, logits_of, make_tokenizer, tuned

KEY, STOPS = jax.random.key(0), list(range(2, 7))
PROMPTS = [np.random.default_rng(x).integers(7, 40, x).tolist() for x in (1, 30, 2, 9, 17, 5, 24)]


def check_against_whole_rows(model, prompts, tokens, logprobs, atol=2e-4):
    rows = np.zeros((*tokens.shape[:2], 64), int)
    for row, prompt, answers in zip(rows, prompts, tokens, strict=True):
        row[:, : len(prompt)] = prompt
        row[:, len(prompt) : len(prompt) + tokens.shape[2]] = np.maximum(answers, 0)
    scores = np.asarray(jax.nn.log_softmax(logits_of(model, rows.reshape(-1, 64))))
    scores = scores.reshape(*rows.shape, -1)
    places = np.argwhere(tokens >= 0)
    expected = [scores[p, i, len(prompts[p]) + at - 1, tokens[p, i, at]] for p, i, at in places]
    np.testing.assert_allclose(logprobs[tokens >= 0], expected, atol=atol)


@pytest.mark.parametrize(
    ("name", "axes", "n"),
    [
        ("llama", {}, 3),
        pytest.param("gemma4", {}, 6, marks=pytest.mark.slow),
        pytest.param("qwen3_5", {}, 3, marks=pytest.mark.slow),
        pytest.param("qwen3_5_moe", {"data": 2}, 1, marks=pytest.mark.slow),
        pytest.param("gemma3", {"data": 2, "model": 2}, 3, marks=pytest.mark.slow),
    ],
)
def test_four_slots_serve_any_number_of_answers(monkeypatch, name, axes, n):
    def watched(self, rows, picking=None):
        held.add(sum(x.nbytes for x in jax.tree.leaves(self._caches)))
        assert rows.slots.shape[1] == 4
        return read(self, rows, picking)

    held, read = set(), decoding.Decoding.read
    monkeypatch.setattr(sizes, "_MOST_ON_A_CPU", 4)
    monkeypatch.setattr(decoding.Decoding, "read", watched)
    model = tuned(name, mesh=make_mesh(**axes) if axes else None)
    options = {"max_tokens": 12, "key": KEY, "n": n, "stop": STOPS}
    few, many = (generate(model, PROMPTS * times, **options) for times in (2, 6))
    assert len(held) == 1 and 0 < many.finished.mean() < 1
    np.testing.assert_array_equal(few.tokens, many.tokens[: len(few.tokens)])
    check_against_whole_rows(tuned(name), PROMPTS * 6, many.tokens, many.logprobs)


def test_chat_answers_many_prompts_in_their_order(monkeypatch):
    monkeypatch.setattr(sizes, "_MOST_ON_A_CPU", 4)
    model, prompts = tuned(tokenizer=make_tokenizer()), [x * 3 for x in "abcdefghijklmn"]
    answers = chat(model, prompts, max_tokens=9, stop=STOPS)
    assert answers[9:] == chat(model, prompts[9:], max_tokens=9, stop=STOPS)
    assert len(set(answers)) > 2 and chat(model, [], max_tokens=9) == []


@pytest.mark.slow
def test_short_prompts_beside_a_long_one(tmp_path):
    model = tuned(edited(tmp_path, max_position_embeddings=1024))
    sampler = Sampler(model, Settings(1, 5, 1.0, None, 1.0, []), sizes.Demand(4, 513), KEY)
    for length in 33, 34:  # Only the first fits the shortest read.
        prompts, drafts = [PROMPTS[0], (PROMPTS[1] * 2)[:length]], [Draft(5), Draft(5)]
        for prompt, draft in zip(prompts, drafts, strict=True):
            sampler.add(np.array(prompt), [draft])
        while sampler.advance() is not None:
            pass
        found = (np.array([[getattr(x, y)] for x in drafts]) for y in ("tokens", "logprobs"))
        check_against_whole_rows(model, prompts, *found)


@pytest.mark.slow
def test_a_step_is_launched_before_the_last_one_is_read_and_an_empty_reply_undoes_it(monkeypatch):
    monkeypatch.setattr(decoding, "_LARGEST_COPY", 0)
    model, draft = tuned("qwen3_5"), Draft(12)
    settings = Settings(1, 12, 1.0, None, 1.0, list(range(20)))
    sampler = Sampler(model, settings, sizes.Demand(1, 9), KEY)
    sampler.add(np.array(PROMPTS[3]), [draft])
    assert sampler.advance() == [] and sampler.steps == 1 and not draft.tokens
    replies = iter([[], [30, 31], []] + [[]] * 9)
    while (ended := sampler.advance()) is not None:
        if ended and draft.room > 2:
            draft.add_reply(next(replies))
            sampler.resume(draft)
    assert sum(draft.is_sampled) == len(draft.tokens) - 2 > 5
    expected = jax.nn.log_softmax(logits_of(model, np.array([PROMPTS[3] + draft.tokens])))[0]
    expected = expected[np.arange(len(draft.tokens)) + 8, np.array(draft.tokens)]
    np.testing.assert_allclose(draft.logprobs, expected * np.array(draft.is_sampled), atol=2e-4)


@pytest.mark.parametrize("shape", [(4, 16, True), (48, 512, False)])
def test_the_kernel_reads_the_cache_as_the_portable_path_does(shape):
    assert cache.IN_PLACE.error(np.dtype("float32"), *shape) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "axes"),
    [("gemma3", {}), ("gpt_oss", {"model": 2}), ("qwen2", {"data": 2, "model": 2})],
)
def test_a_gpus_path_samples_turns_as_the_trainer_scores_them(monkeypatch, name, axes):
    monkeypatch.setattr(decoding, "_LARGEST_COPY", 0)
    model = tuned(name, dtype="bfloat16", quantize="nf4", mesh=make_mesh(**axes) if axes else None)
    engine = GRPOEngine(model, optax.sgd(0.0), reference=False)
    task = {"n": 3, "rows": 2, "max_tokens": 40, "environment": echo, "stop": list(range(2, 12))}
    with fused_paths() as taken:
        source = rollouts(engine, ["q", "long one"], make_tokenizer(), lambda *_: 0, **task)
        batch = next(source.for_one_step_each())
    assert cache.IN_PLACE.name in taken and batch["turns"].max() > 1
    gaps = (batch["sampler_logprobs"] - engine.logprobs(batch))[batch["sampler_logprobs"] != 0]
    assert np.abs(gaps).mean() < 0.03


def test_merged_weights_keep_a_small_change_on_average():
    model = tuned(dtype="bfloat16", targets=["up_proj"])
    layer = model.layers.mlp.up_proj
    layer.lora_B[...] *= 2e-4
    base = np.float32(layer.weight[...])
    change = layer.merged() - base
    copy = weights.merged(model).layers.mlp
    assert copy.up_proj.lora_A is None and layer.lora_A is not None
    assert copy.down_proj.weight[...] is model.layers.mlp.down_proj.weight[...]

    def kept(weight):
        return np.sum((np.float32(weight) - base) * change) / np.sum(change**2)

    assert kept(layer.merged().astype("bfloat16")) < 0.5
    assert kept(copy.up_proj.weight[...]) == pytest.approx(1, abs=0.3)


def test_slots_and_the_merged_copy_go_by_the_devices_memory(monkeypatch):
    def fitted(spare):
        monkeypatch.setattr(device, "memory", lambda: (model.state_bytes() + spare + 1) / 0.8)
        found = sizes.sizes_for(model, sizes.Demand(2, 33), 1, 8, 64)
        return found.slots, found.merges

    model = tuned()
    attention = model.layers.self_attn
    token = 2 * 4 * model.config.layers * attention.k_proj.weight.shape[1]
    caches, copy = token * (16 * 64 + 2 * 32), weights.merged_bytes(model)
    assert fitted(caches + copy) == (16, True) and fitted(caches + copy - 9) == (16, False)
    assert fitted(caches - 9) == (8, True) and fitted(0) == (1, False)


@pytest.mark.slow
def test_a_run_compiles_few_programs_and_frees_its_caches(monkeypatch):
    monkeypatch.setattr(decoding, "_LARGEST_COPY", 0)  # As on an accelerator.
    engine = GRPOEngine(tuned(), optax.adam(0.01), reference=False)
    task = {"n": 8, "rows": 8, "max_tokens": 48, "environment": echo, "stop": STOPS}
    examples = ["a" * size for size in range(1, 20, 2)]
    jax.clear_caches()
    with compilations() as names:
        source = rollouts(
            engine, examples, make_tokenizer(), lambda _, x: len(x), **task, max_lag=2
        )
        engine.fit(source, until_step=3, eval_batches=source, progress=False)
    ours = {"start", "prefill", "step", "merge"}
    assert 6 <= sum(name[4:-1] in ours for name in names) <= 8
    gc.collect()
    assert not [x for x in jax.live_arrays() if x.ndim == 6]


def test_a_model_with_nothing_to_merge_is_not_copied():
    assert weights.merged_bytes(load(MODELS / "llama")) == 0 < weights.merged_bytes(tuned())


def test_a_teacher_takes_room_from_the_sampler_and_a_shared_base_does_not():
    model, teacher = tuned(), nnx.Linear(1024, 1024, rngs=nnx.Rngs(0))
    model.extra = nnx.Param(jnp.zeros(2**19))
    assert sizes.mebibytes_beside(model, [teacher, None, nnx.clone(model)]) == 4
    fitted = (sizes.sizes_for(model, sizes.Demand(2, 9, 1, x), 1, 8, 9) for x in (4, 2**30))
    assert [(x.slots, x.merges) for x in fitted] == [(16, True), (1, False)]


@pytest.mark.slow
def test_without_room_for_the_merged_copy_the_model_itself_is_sampled(monkeypatch):
    monkeypatch.setattr(decoding, "_LARGEST_COPY", 0)
    failing = mock.Mock(side_effect=jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: 14GiB"))
    monkeypatch.setattr(weights, "merged", failing)
    samples = generate(tuned(), PROMPTS[:2], max_tokens=4, key=KEY)
    assert failing.called
    check_against_whole_rows(tuned(), PROMPTS[:2], samples.tokens, samples.logprobs)
