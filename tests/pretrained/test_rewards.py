"""What a reward may be and return, and what it is given."""

import asyncio
import itertools
import sys

import numpy as np
import optax
import pytest

from maxengine.post_training import GRPOEngine, RewardEngine
from maxengine.pretrained import Batched, load, score
from scripted import drawn, scripted
from tiny import MODELS, exchange, make_tokenizer, tuned, with_tokenizer

ANSWERS = ["a<end>", "bb<end>", "ccc<end>", "dddd"]


def length(example, answer):
    return len(answer)


def test_rewards_are_summed_by_weight_where_they_apply():
    rewards = {
        "odd": lambda _, x: len(x) if len(x) % 2 else None,
        "early": Batched(lambda _, answers: [10 if x < "c" else np.nan for x in answers]),
        "watched": length,
    }
    batch = drawn(scripted(rewards, ANSWERS, weights={"odd": -2, "watched": 0}, normalize=False))
    np.testing.assert_array_equal(batch["rewards"], [[8, 10, -6, np.nan]])
    np.testing.assert_array_equal(batch["rewards/odd"], [[1, np.nan, 3, np.nan]])
    np.testing.assert_allclose(batch["advantages"], [[4, 6, -10, 0]], atol=1e-6)
    assert batch["loss_mask"].sum(axis=-1).tolist() == [[2, 3, 4, 0]]


@pytest.mark.slow
def test_each_reward_has_a_column_which_is_nan_where_it_never_applied():
    engine = GRPOEngine(tuned(), optax.sgd(0.1), reference=False, num_microbatches=2)
    rewards = {"same": lambda *_: 3, "of x": lambda example, _: 5 if example == "x" else None}
    rewards["never"] = lambda *_: None
    history = engine.fit(scripted(rewards, ANSWERS, examples="xy", engine=engine, rows=2))
    found = [history[f"reward{name}"][0] for name in ("", "/same", "/of x", "/never")]
    np.testing.assert_array_equal(found, [5.5, 3, 5, np.nan])
    assert history["skipped"].all()  # Equal rewards teach nothing, and are still reported.
    assert "reward: 5.5 to 5.5" in repr(history)
    [curve, *_] = history.plot().axes[0].lines
    assert curve.get_label() == "reward" and curve.get_ydata().tolist() == [5.5]


def test_an_answer_is_its_text_with_special_tokens_and_knows_the_rest():
    seen = []
    drawn(scripted(lambda _, answer: seen.append(answer), ["<pad>a<s><end>", "b" * 40]))
    assert seen == ["<pad>a<s>", "b" * 32] and [x.finished for x in seen] == [True, False]
    assert seen[0].tokens == [0, 4, 1, 2] and seen[0].messages == exchange("q", "<pad>a<s>")


def test_async_rewards_run_together_on_one_loop_even_inside_a_running_one():
    everyone = asyncio.Barrier(len(ANSWERS) + 1)  # It is bound to the first loop that waits on it.

    async def judge(example, answer):
        await asyncio.wait_for(everyone.wait(), 30)
        return len(answer)

    async def jury(examples, answers):
        await asyncio.wait_for(everyone.wait(), 30)
        return np.ones(len(examples))

    async def notebook_cell():
        return drawn(batches)["rewards"].tolist()

    batches = scripted({"judge": judge, "jury": Batched(jury)}, ANSWERS)
    assert asyncio.run(notebook_cell()) == drawn(batches)["rewards"].tolist() == [[2, 3, 4, 5]]


async def exits(example, answer):
    sys.exit(1)


@pytest.mark.parametrize(
    ("reward", "options", "message"),
    [
        (None, {}, "reward is a NoneType"),
        ({"a": 3}, {}, r'reward\["a"\] is a int'),
        ({}, {}, "names"),
        (length, {"weights": {"a": 1}}, "does not match"),
        ({"a": length}, {"weights": {"b": 1}}, "does not match"),
        ({"a": length}, {"weights": {"a": 0}}, "not all 0"),
        ({"a": lambda *_: "good"}, {}, r"reward\[.a.\]'s result is 'good'"),
        (lambda *_: -np.inf, {}, "is -inf"),
        (Batched(lambda *_: [1]), {}, "for 4 answers"),
        (lambda *_: next(iter([])), {}, "StopIteration"),
        (exits, {}, "SystemExit"),
        (length, {"n": 1}, "n=2 or more"),
        (length, {"stop": [40]}, "vocabulary has 40"),
        (length, {"examples": ["q", "q" * 64]}, "64 positions.*max_prompt_tokens"),
        (length, {"sample": lambda *_, **__: ([[1]], [[0]], [1])}, "Return Samples with 4"),
        (length, {"log": "gs://bucket/log.jsonl"}, "local file"),
    ],
)
def test_bad_arguments_and_results_are_named(reward, options, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        next(scripted(reward, ANSWERS, **options))


def test_an_async_error_cancels_the_other_calls_and_the_batch_comes_again():
    calls, cancelled = itertools.count(), asyncio.Queue()

    async def judge(example, answer):
        if (call := next(calls)) < 3:
            try:
                await asyncio.sleep(30)
            finally:
                cancelled.put_nowait(call)
        return 1 / (call - 3)

    batches = scripted(judge, ANSWERS)
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert batches.get_state() == 0 and drawn(batches)["rewards"][0, 0] == 1
    assert cancelled.qsize() == 3


@pytest.mark.slow
def test_a_reward_model_scores_any_answer_as_score_does(tmp_path):
    with pytest.raises(ValueError, match="no reward head"):
        scripted(load(MODELS / "llama", tokenizer=make_tokenizer()), ANSWERS)
    judge = RewardEngine(load(with_tokenizer(tmp_path, "qwen2")), optax.sgd(0.0)).model
    judge.score.weight[...] += np.linspace(-1, 1, judge.config.hidden_size)
    answers = ["a<end>", "b<s>u c<end>", "<end>", "dddd"]
    batch = drawn(scripted({"judge": judge}, answers, cut_off_reward=-9))
    [rewards], [own] = batch["rewards"], batch["rewards/judge"]
    expected = score(judge, [exchange("q", "a"), exchange("q", "b<s>u c")])
    np.testing.assert_allclose(rewards[:2], expected, atol=1e-5)
    assert len(set(own)) == 4 and np.isfinite(own).all() and rewards[3] == -9
    judge.score.weight[...] *= np.nan
    with pytest.raises(FloatingPointError, match="gives NaN"):
        drawn(scripted(judge, answers))


def test_a_batched_reward_that_cannot_be_called_is_refused():
    with pytest.raises(TypeError, match="cannot be called"):
        Batched(1.0)
