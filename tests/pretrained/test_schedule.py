"""`max_lag` and `refill` change which groups make up a batch, and lose or repeat none."""

import asyncio
import collections
import json
import random
import signal
import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import optax
import pytest

from counting import counts, write_small_model
from helpers import TESTS, assert_same_bits, run_isolated, saving, snapshot
from maxengine._checkpoint.encoding import decode, encode
from maxengine.post_training import DistillEngine, GRPOEngine
from maxengine.pretrained import rollouts
from maxengine.pretrained.rl.position import Position, Share
from maxengine.pretrained.rl.schedule import Backlog, Group, Schedule
from scripted import echo, idle_engine, run_with_a_tool, scripted
from tiny import make_tokenizer, tuned

TASK = {"tokenizer": make_tokenizer(), "n": 4, "rows": 2, "max_tokens": 32, "stop": [2, 3, 4]}


def lagging(engine=None, examples="abcdefg", reward=lambda _, x: len(x), **options):
    return rollouts(engine or idle_engine(), list(examples), reward=reward, **TASK | options)


def prompts_of(batch):
    return [make_tokenizer().decode(row[3:4]) for row in batch["prompt"]]


@pytest.mark.slow
@pytest.mark.parametrize(("max_lag", "environment"), [(1, None), (3, echo)])
def test_each_token_is_weighted_for_the_weights_that_drew_it(max_lag, environment):
    engine = GRPOEngine(tuned(), optax.adam(0.03), reference=False)
    source, earlier, oldest = lagging(engine, max_lag=max_lag, environment=environment), [], 0
    scorer = GRPOEngine(tuned(), optax.sgd(0.0), reference=False)
    for _ in range(10):
        earlier.insert(0, engine.copy_model())
        batch, gaps = next(source), []
        for model in earlier[: max_lag + 1]:
            scorer.model = model
            gaps.append(np.abs(scorer.logprobs(batch) - batch["sampler_logprobs"]))
        is_sampled, lags = batch["sampler_logprobs"] != 0, np.argmin(gaps, axis=0)
        assert np.min(gaps, axis=0)[is_sampled].max() < 2e-4
        np.testing.assert_allclose(batch["lag"], np.mean(lags, axis=2, where=is_sampled), atol=0.05)
        mask, ratios = (
            batch["loss_mask"],
            np.exp(engine.logprobs(batch) - batch["sampler_logprobs"]),
        )
        np.testing.assert_allclose(batch["importance_weights"][mask], ratios[mask].clip(0, 2), 1e-4)
        aux, oldest = engine.train_step(batch).aux, max(oldest, lags[is_sampled].max())
        assert aux["lag"] == pytest.approx(batch["lag"].mean()) and not aux["busy_slots"] > 1
    assert oldest >= min(max_lag, 2)


@pytest.mark.slow
def test_a_lag_of_4_takes_a_third_of_the_steps(tmp_path):
    folder = write_small_model(tmp_path, 128)
    waiting, running_on = (counts(folder, 128, max_lag, batches=40) for max_lag in (0, 4))
    assert running_on["Decoding steps"] < waiting["Decoding steps"] / 3
    assert running_on["busy_slots"] > 0.9 > 0.3 > waiting["busy_slots"]
    # Long answers are learned too.
    assert running_on["Answer's length"] == pytest.approx(waiting["Answer's length"], rel=0.08)


@pytest.mark.slow
@pytest.mark.parametrize(("max_lag", "refill"), [(3, False), (0, True), (2, True)])
def test_every_prompt_is_trained_on_or_refilled_once_an_epoch(tmp_path, max_lag, refill):
    def reward(example, answer):
        return len(answer) * (example in "abcd")

    engine = GRPOEngine(tuned(), optax.sgd(0.01), reference=False)
    options = {"max_lag": max_lag, "refill": refill, "log": tmp_path / "log"}
    history = engine.fit(lagging(engine, "abcdefghijk", reward, **options), epochs=3)
    lines = list(map(json.loads, (tmp_path / "log").read_text().splitlines()))
    for epoch in range(3):
        steps = np.count_nonzero(history["epoch"] <= epoch)
        for end, is_over in (steps - 1, False), (steps, True):
            seen = collections.Counter(x["prompt"][0]["content"] for x in lines if x["step"] < end)
            assert (min(seen[x] for x in "abcdefghijk") == 4 * (epoch + 1)) == is_over
        before_its_last_step = collections.Counter(
            x["prompt"][0]["content"] for x in lines if x["step"] < steps - 1
        )
        assert max(before_its_last_step.values()) == 4 * (epoch + 1)
    by_step = [[x["reward"] for x in lines if x["step"] == step] for step in range(len(history))]
    np.testing.assert_allclose(history["reward"], list(map(np.mean, by_step)), rtol=1e-5)
    if refill:
        assert 4 * history["refilled"].sum() == sum(x["refilled"] for x in lines) > 20
        assert history["idle_groups"].mean() < 0.3 and len(history) < 17
    else:
        assert len(history) == 17 and history["idle_groups"].mean() > 0.5


def test_a_batch_waits_for_its_own_epoch_although_later_groups_are_complete():
    def write_until(is_enough):
        while not is_enough():
            started.pop()[0].is_complete = True  # The newest first.

    def group(number):
        return Group(number, number // 3, [SimpleNamespace(is_complete=False)])

    writing = SimpleNamespace(add=(started := []).append, write_until=write_until)
    assert [x.number for x in Schedule(Backlog(), group, writing, 2, max_lag=3).take(2)] == [1, 2]


@pytest.mark.slow
def test_refill_gives_up_after_three_tries_and_says_why(warnings_of):
    asked = []
    source = scripted(lambda x, _: asked.append(x) or 1, "ab", examples="abcdefgh", refill=True)
    metrics = idle_engine().train_step(next(source))
    assert metrics.skipped and metrics.aux["refilled"] == 3 and len(set(asked)) == 4
    assert not next(source)["loss_mask"].any()
    [said] = [x for x in warnings_of() if "too easy or too hard" in x]
    assert "4 groups" in said


@pytest.mark.slow
def test_a_skip_is_not_blamed_on_the_rewards_that_are_missing():
    engine, batch = idle_engine(), next(lagging(refill=True))
    assert np.isnan(batch["refilled/rewards"]).any()
    assert "no reward is at fault" in engine.explain_skip(batch)
    assert "advantages" in engine.explain_skip(batch | {"advantages": np.full((2, 4), np.nan)})


@pytest.mark.slow
def test_an_error_leaves_the_answers_in_flight_as_they_were():
    def reward(example, answer):
        return len(answer) / (next(calls) != 19)

    calls, steady = iter(range(999)), lagging(max_lag=2, environment=echo)
    fragile = lagging(reward=reward, max_lag=2, environment=echo)
    for number in range(4):
        if number == 2:
            with pytest.raises(ZeroDivisionError):
                next(fragile)
        if number == 3:
            state = decode(json.loads(json.dumps(encode(fragile.get_state()))))
            assert state["backlog"][2]
            (fragile := lagging(max_lag=2, environment=echo)).set_state(state)
        assert_same_bits(next(fragile), next(steady))


@pytest.mark.parametrize("change", [{"max_lag": 0}, {"max_tokens": 4}])
def test_answers_in_flight_start_again_under_other_settings(change):
    first, second = lagging(max_lag=3), lagging(**{"max_lag": 3} | change)
    seen = prompts_of(next(first))
    second.set_state(first.get_state())
    batches = [next(second) for _ in range(3)]
    assert not batches[0]["lag"].any()
    assert set(seen + [x for batch in batches for x in prompts_of(batch)]) == set("abcdefg")


def test_another_number_of_processes_passes_over_no_prompt():
    saved = Position(9, Backlog(30, (), ((21, 1, []),)), 8, settled=41).get_state(
        Share(0, 2, 4), ""
    )
    share = Share(0, 3, 4)
    assert share.place_of(Position.from_state(saved, share, "").backlog.first) == 36


@pytest.mark.slow
def test_a_slow_tool_stops_no_other_answer():
    async def tool(example, messages):
        calls.append(messages)
        if len(calls) > 1:
            later.set()
        else:  # It returns only once another answer has ended its turn, some steps later.
            assert await asyncio.to_thread(later.wait, 20)

    calls, later = [], threading.Event()
    next(lagging(max_lag=1, environment=tool, max_tokens=640, rows=1))
    assert len({len(x[-1]["content"]) for x in calls[:2]}) == 2


@pytest.mark.slow
def test_a_rollback_drops_what_the_damaged_weights_wrote(tmp_path):
    def damage(engine, metrics):
        if next(calls) == 6:
            engine.model.layers.mlp.up_proj.lora_B[...] *= np.nan

    calls, engine = iter(range(99)), GRPOEngine(tuned(), optax.sgd(0.01), reference=False)
    source = lagging(engine, max_lag=3)
    history = engine.fit(source, until_step=7, callbacks=[damage], **saving(tmp_path, 4))
    assert "rollback" in [event.kind for event in history.events] and history["step"][-1] == 7
    after = np.flatnonzero(np.diff(history["step"]) <= 0)[0] + 1
    assert history["lag"][after] == 0 < history["lag"][after - 2 : after].sum()


@pytest.mark.slow
def test_a_run_that_is_killed_at_random_ends_the_same_whatever_its_tools_delays(tmp_path):
    whole, cut, rng = tmp_path / "whole", tmp_path / "cut", random.Random(0)
    expected, history = run_with_a_tool(whole, is_lagging=True)
    for _ in range(3):
        command = [
            sys.executable,
            TESTS / "scripted.py",
            cut,
            str(rng.randrange(60, 90)),
            "lagging",
        ]
        assert subprocess.run(command, check=False).returncode == -signal.SIGKILL
    engine, resumed = run_with_a_tool(cut, is_lagging=True)
    assert sum(event.kind == "resume" for event in resumed.events) > 1
    assert_same_bits(snapshot(engine), snapshot(expected))
    for name in "loss", "reward", "reward/short", "lag", "busy_slots", "refilled", "eval/reward":
        np.testing.assert_array_equal(resumed[name], history[name])
    assert (cut / "log.jsonl").read_text() == (whole / "log.jsonl").read_text()
    assert history["lag"].any() and history["refilled"].any() and history["turns"].max() > 1


@pytest.mark.slow
def test_two_hosts_lag_refill_and_resume(tmp_path):
    (first, second), _ = run_isolated(tmp_path, "pod.py", "lagging", processes=2)
    assert first == second and first["whole"] == first["cut"]
    assert all(map(any, first["whole"].values()))
    log = (tmp_path / "whole.jsonl").read_text()
    assert log == (tmp_path / "cut.jsonl").read_text()
    seen = collections.Counter(json.loads(x)["prompt"][0]["content"] for x in log.splitlines())
    assert len(seen) == 13 and min(seen.values()) >= 2 * 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_lag": -1}, "max_lag"),
        ({"max_lag": 10**6}, "is over 64"),
        ({"max_lag": 1, "sample": lambda: 0}, "Leave out max_lag or sample"),
        ({"refill": "yes"}, "refill"),
    ],
)
def test_options_that_cannot_work_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lagging(**options)


def test_distillation_has_nothing_to_refill():
    with pytest.raises(ValueError, match="is a DistillEngine"):
        lagging(DistillEngine(tuned(), optax.sgd(0), teacher=tuned()), refill=True)
