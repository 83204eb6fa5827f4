"""`rollouts` makes a whole GRPO run of a reward function."""

import json
import shutil

import numpy as np
import optax
import pytest

from helpers import DATA, assert_same_bits, run_isolated, snapshot
from maxengine import CheckpointError, Checkpoints
from maxengine.post_training import GRPOEngine
from maxengine.pretrained import LoRA, Samples, generate, load, rollouts
from tiny import MODELS, make_tokenizer, tuned

EXAMPLES = [{"prompt": "ab" * size, "answer": "e"} for size in (1, 2, 3)]


def share_of_answer(example, text):
    return text.count(example["answer"]) / 6


def make_run(reward=share_of_answer, examples=EXAMPLES, **options):
    engine = GRPOEngine(tuned(), optax.adam(0.03), temperature=1.5)
    sizes = {"n": 8, "rows": 2, "max_tokens": 6}
    return engine, rollouts(engine, examples, make_tokenizer(), reward, **sizes, **options)


@pytest.mark.slow
def test_a_run_raises_the_reward_and_describes_its_answers():
    engine, batches = make_run()
    history = engine.fit(batches, until_step=60)
    assert history["reward"][-10:].mean() > history["reward"][:10].mean() + 0.15
    assert np.nanmax(history["sampler_gap"]) < 1e-4 and 0 < history["idle_groups"].mean() < 1
    assert 0 < history["cut_off"].mean() < 1 < history["answer_length"].mean() < 6


@pytest.mark.slow
def test_a_resume_samples_nothing_again_and_a_raising_reward_loses_nothing(tmp_path):
    calls = []

    def counted(*args, **options):
        calls.append(1)
        return generate(*args, **options)

    def fragile(example, text):
        return len(text) + 0 / (len(calls) != 5)

    def run(folder, reward=lambda example, text: len(text), **options):
        engine, batches = make_run(reward, sample=counted, **options)
        engine.fit(batches, until_step=7, checkpoints=Checkpoints(tmp_path / folder, every=100))
        return engine

    with pytest.raises(ZeroDivisionError):
        run("a", fragile)
    with pytest.raises((ValueError, CheckpointError), match="check_data=False"):
        run("a", examples=EXAMPLES[:2])
    resumed = run("a")
    assert len(calls) == 5 + 3
    assert_same_bits(snapshot(resumed), snapshot(run("b")))


@pytest.mark.slow
def test_another_sampler_and_a_reward_of_nan_that_costs_only_its_answer():
    def sample(model, prompts, *, n, max_tokens, **options):
        tokens = np.full((len(prompts), n, max_tokens), -100)
        tokens[..., 0], tokens[..., 1] = 4 + np.arange(n), 2
        return Samples(tokens, np.where(tokens < 0, 0, -3.0), np.arange(n) < [[7], [7]])

    rewards = {"a": np.nan, "b": 1.0}
    engine, batches = make_run(lambda _, x: rewards.get(x, 0), sample=sample, cut_off_reward=-1)
    batch = next(batches)
    np.testing.assert_array_equal(batch["rewards"][0], [np.nan, 1, 0, 0, 0, 0, 0, -1])
    assert batch["loss_mask"][0].sum(axis=1).tolist() == [0] + [2] * 7
    metrics = engine.train_step(batch)
    assert not metrics.skipped and metrics.aux["reward"] == 0 and metrics.aux["cut_off"] == 1 / 8


@pytest.mark.slow
def test_two_hosts_take_their_shares_and_export_together(tmp_path):
    (first, second), _ = run_isolated(tmp_path, "pod.py", "post_training", processes=2)
    assert sorted(first["asked"] + second["asked"]) == list("abcdefgh")
    assert first["reward"] == second["reward"] and first["gap"] < 1e-4


def test_long_prompts_are_dropped_and_counted(warnings_of):
    _, batches = make_run(examples=[*EXAMPLES, {"prompt": "a" * 99}], max_prompt_tokens=20)
    assert next(batches)["prompt"].shape == (2, 14)
    assert "padded to 14; 1 dropped" in warnings_of()[0]


@pytest.mark.slow
def test_a_run_of_format_3_resumes_at_its_batch(tmp_path):
    run = shutil.copytree(DATA / "runs_v3" / "grpo", tmp_path / "run")
    model = load(MODELS / "llama", lora=LoRA(2, targets=["v_proj"]))
    engine = GRPOEngine(model, optax.adam(0.03), reference=False)

    def reward(example, text):  # Its hundreds say which prompts were drawn.
        return len(text) + 100 * len(example["prompt"])

    batches = rollouts(engine, EXAMPLES, make_tokenizer(), reward, n=4, rows=2, max_tokens=6)
    checkpoints = Checkpoints(run, every=9, include_frozen=False)
    rewards = engine.fit(batches, until_step=5, checkpoints=checkpoints)["reward"]
    expected = json.loads((DATA / "runs_v3" / "grpo.json").read_text())
    np.testing.assert_array_equal(rewards[:3], expected[:3])
    np.testing.assert_array_equal(rewards // 100, np.array(expected) // 100)


def test_convert_gives_the_prompt_and_the_rewards_example():
    def sample(model, prompts, *, n, max_tokens, **options):
        tokens = np.full((len(prompts), n, max_tokens), 4)
        return Samples(tokens, 0.0 * tokens, tokens[..., 0] < 0)

    def convert(record):
        return {"prompt": record["story"] + record["question"], "worth": 3} if record else None

    records = [{"story": "ab", "question": "c"}, {}]
    with pytest.raises(ValueError, match="convert="):
        make_run(examples=records)
    batch = next(make_run(lambda x, _: x["worth"], records, convert=convert, sample=sample)[1])
    assert "abc" in make_tokenizer().decode(batch["prompt"][1]) and (batch["rewards"] == 3).all()
