"""`rollouts` makes a whole GRPO run of a reward function."""

import json
import resource
import shutil

import jax
import numpy as np
import optax
import pytest

from helpers import DATA, assert_same_bits, run_isolated, saving, snapshot
from maxengine import CheckpointError, Checkpoints
from maxengine._checkpoint.encoding import encode
from maxengine._fit.cursor import Cursor
from maxengine.callbacks import EarlyStopping, KeepBest
from maxengine.post_training import DistillEngine, GRPOEngine
from maxengine.pretrained import LoRA, Samples, chat, generate, load, rollouts
from scripted import drawn, says, scripted
from tiny import MODELS, PLAIN, exchange, make_tokenizer, tuned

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
        return Samples(tokens, np.where(tokens < 0, 0, -4.5), np.arange(n) < [[7], [7]])

    rewards = {"a": np.nan, "b": 1.0}
    engine, batches = make_run(lambda _, x: rewards.get(x, 0), sample=sample, cut_off_reward=-1)
    batch = next(batches)
    np.testing.assert_array_equal(batch["rewards"][0], [np.nan, 1, 0, 0, 0, 0, 0, -1])
    assert batch["loss_mask"][0].sum(axis=1).tolist() == [0] + [2] * 7
    ratios = np.exp(engine.logprobs(batch) + 4.5)[batch["loss_mask"]]
    assert ratios.min() < 2 < ratios.max()
    weights = batch["importance_weights"][batch["loss_mask"]]
    np.testing.assert_allclose(weights, np.minimum(ratios, 2), rtol=1e-5)
    metrics = engine.train_step(batch)
    assert not metrics.skipped and metrics.aux["reward"] == 0 and metrics.aux["cut_off"] == 1 / 8


@pytest.mark.slow
def test_two_hosts_take_their_shares_and_export_together(tmp_path):
    (first, second), _ = run_isolated(tmp_path, "pod.py", "post_training", processes=2)
    assert sorted(first["asked"] + second["asked"]) == list("abcdefgh")
    assert first["reward"] == second["reward"] and first["gap"] < 1e-4
    assert (
        first["saved"] == second["saved"] == [0, 1]
    )  # One of them had failed, in its second batch.
    lines = list(map(json.loads, (tmp_path / "log.jsonl").read_text().splitlines()))
    held_out = [x for x in lines if x["kind"] == "evaluation"]
    assert len(lines) - len(held_out) == 2 * 4 * 8 and max(len(x["messages"]) for x in lines) > 1
    assert [x["prompt"][0]["content"] for x in held_out[::8]] == list("vwxyz")
    assert first["held_out"] == pytest.approx(np.mean([x["reward"] for x in held_out]))


def test_long_prompts_are_dropped_and_counted(warnings_of):
    examples = [*EXAMPLES, {"prompt": "a" * 99}]
    batches = scripted(share_of_answer, "ab", examples=examples, max_prompt_tokens=20)
    assert drawn(batches)["prompt"].shape == (1, 14)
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
    def convert(record):
        return {"prompt": record["story"] + record["question"], "worth": 3} if record else None

    records = [{"story": "ab", "question": "c"}, {}]
    with pytest.raises(ValueError, match="convert="):
        make_run(examples=records)
    batch = drawn(scripted(lambda x, _: x["worth"], "ab", examples=records, convert=convert))
    assert "abc" in make_tokenizer().decode(batch["prompt"][0]) and (batch["rewards"] == 3).all()


@pytest.mark.parametrize(
    ("example", "prompt", "whole"),
    [
        ({"prompt": exchange("q", "step 1")}, "<s>u q<end>\n<s>a step 1", "step 1 go"),
        ({"messages": exchange("q", "a reference")}, "<s>u q<end>\n<s>a ", " go"),
    ],
)
def test_a_prompts_answer_is_continued_and_a_conversations_is_held_back(example, prompt, whole):
    sample, seen = says(make_tokenizer(), [" go<end>"]), []
    drawn(scripted(lambda _, x: seen.append(x), "ab", examples=[example], sample=sample))
    assert sample.prompts == [[prompt]] and seen[0] == " go"
    assert seen[0].messages == exchange("q", whole)


@pytest.mark.parametrize(("longest", "width"), [(3, 16), (17, 32), (50, 40)])
def test_a_batch_is_as_wide_as_its_answers(longest, width):
    batch = drawn(scripted(lambda *_: 0, ["a", "b" * longest], max_tokens=40))
    assert batch["tokens"].shape == batch["loss_mask"].shape == (1, 2, width)


def test_the_fingerprint_has_every_column_and_nothing_that_differs_between_processes():
    def fingerprint(**columns):
        return scripted(lambda *_: 0, "ab", examples=[{"prompt": "q", **columns}]).fingerprint

    first = fingerprint(answer=1, tags={"a", "b"}, checker=object())
    assert first == fingerprint(checker=object(), tags={"b", "a"}, answer=np.int64(1))
    assert first != fingerprint(answer=2, tags={"a", "b"}, checker=object())


def test_print_shows_the_latest_group_as_text():
    prompt = {"prompt": "q\x1b[2J"}
    batches = scripted({"size": lambda _, x: len(x)}, ["a\nb<end>", "c"], examples=[prompt])
    assert "1 prompts" in str(batches)
    drawn(batches)
    assert str(batches).splitlines()[2:] == [
        "  user: 'q\\x1b[2J'",
        "Answer 1, reward 3, reward/size 3",
        "  assistant: 'a\\nb'",
        "Answer 2, reward 1, reward/size 1, cut off",
        "  assistant: 'c'",
    ]


def logged(log, reward, batches, state=None):
    """Draws batches in a new script, and returns its state and the log's lines."""
    engine = DistillEngine(tuned(), optax.sgd(0), teacher=tuned())
    source = scripted(lambda *_: reward, "a", engine=engine, log=log)
    if state is not None:
        source.set_state(state)
    for _ in range(batches):
        next(source)
    lines = map(json.loads, log.read_text().removeprefix("my notes\n").splitlines())
    return source.get_state(), [(x["source"][8:], x["batch"], x["reward"]) for x in lines]


def test_a_log_has_each_batch_once_and_sets_aside_what_a_resume_makes_obsolete(tmp_path):
    (log := tmp_path / "log.jsonl").write_text("my notes")
    lines = [("", 0, 1), ("", 1, 1), ("", 2, 1)]
    assert logged(log, 1, batches=3)[1] == logged(log, 1, batches=2)[1] == lines
    assert logged(log, 2, batches=1, state=1)[1] == [("", 0, 1), ("", 1, 2)]
    assert (tmp_path / "log.jsonl.replaced").read_text().count('"reward": 1.0') == 2
    assert log.read_text().startswith("my notes\n")


@pytest.mark.slow
def test_two_stages_with_one_log_keep_all_their_lines_through_a_resume(tmp_path):
    _, first = logged(log := tmp_path / "log.jsonl", 1, batches=2)
    state, _ = logged(log, 2, batches=1)
    assert logged(log, 2, batches=2)[1] == [*first, ("-2", 0, 2), ("-2", 1, 2)]
    assert logged(log, 3, batches=1, state=state)[1] == [*first, ("-2", 0, 2), ("-2", 1, 3)]
    for reward in 4, 5:
        drawn(scripted(lambda *_, x=reward: x, "a", log=log))
    assert log.read_text().count('"evaluation"') == 2


@pytest.mark.slow
def test_a_full_disk_and_a_kill_leave_valid_json_lines(tmp_path):
    batches = scripted(lambda *_: 1, "ab", log=(log := tmp_path / "log.jsonl"))
    next(batches)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (log.stat().st_size * 7 // 4, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            batches._log.write("training", 0, 1, [{"answer": "a" * 99}] * 9)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(list(map(json.loads, log.read_text().splitlines()))) == 2
    next(batches)
    log.write_bytes((whole := log.read_bytes())[:-9])
    again = scripted(lambda *_: 1, "ab", log=log)
    next(again), next(again)
    assert log.read_bytes() == whole


@pytest.mark.parametrize("use", ["evaluate", "fit", "function", "eval_batches", "train_step"])
def test_rollouts_of_another_engine_are_refused(use):
    old = scripted(lambda _, answer: len(answer), ["a", "bb"])
    engine = GRPOEngine(tuned(), optax.sgd(0.1), reference=False)
    own = scripted(lambda _, answer: len(answer), ["a", "bb"], engine=engine)
    uses = {
        "evaluate": lambda: engine.evaluate(old),
        "fit": lambda: engine.fit(old),
        "function": lambda: engine.fit(lambda epoch: old),
        "eval_batches": lambda: engine.fit(own, eval_batches=old),
        "train_step": lambda: engine.train_step(next(old)),
    }
    with pytest.raises(ValueError, match="made for another engine"):
        uses[use]()
    assert engine.step[...] == 0
    if use == "train_step":
        assert not engine.train_step(jax.tree.map(np.array, next(old))).skipped


class Expression:
    def __init__(self, text):
        self.text = text

    def __eq__(self, other):
        return self.text == other.text

    def __repr__(self):
        return self.text


def test_another_template_or_another_object_in_an_example_is_other_data():
    def source(template=PLAIN, answer="x + 1"):
        examples = [{"prompt": "a", "answer": Expression(answer), "client": object()}]
        return scripted(lambda *_: 0, "ab", examples=examples, tokenizer=make_tokenizer(template))

    saved = source().fingerprint
    assert source().fingerprint == saved
    for other in source("x" + PLAIN), source(answer="x + 2"):
        assert saved != other.fingerprint and saved not in other.older_fingerprints
    assert source(answer="{'a', 'b'}").fingerprint == source(answer="{'b', 'a'}").fingerprint


def test_a_think_tag_that_the_template_opens_starts_each_answer_and_its_message():
    tokenizer = make_tokenizer(PLAIN.replace("a '", "a <think>\n'"), "<>/think abcgoqSu\n")
    answers, reply = [], {"role": "user", "content": "go"}
    options = {"tokenizer": tokenizer, "environment": lambda _, x: reply if len(x) < 3 else None}
    started = {"prompt": exchange("q", "So")}
    for example in "q", started:
        turns = ["a</think>b<end>"], ["c<end>"]
        drawn(scripted(lambda _, x: answers.append(x), *turns, examples=[example], **options))
    assert answers == ["<think>\na</think>b\n<think>\nc", "a</think>b\n<think>\nc"]
    assert [[m["content"] for m in x.messages[1::2]] for x in answers] == [
        ["<think>\na</think>b", "<think>\nc"],
        ["<think>\nSoa</think>b", "<think>\nc"],
    ]
    tokenizer = make_tokenizer(PLAIN.replace("a '", "a <think>'"), "<>think au\n")
    assert chat(tuned(tokenizer=tokenizer), ["a"], max_tokens=2)[0].startswith("<think>")


@pytest.mark.slow
def test_a_batch_of_idle_groups_reports_no_entropy_and_no_kl():
    engine = GRPOEngine(tuned(), optax.sgd(0.1))
    aux = engine.train_step(next(scripted(lambda *_: 1, "ab", engine=engine))).aux
    assert np.isnan([aux["entropy"], aux["kl"]]).all() and aux["idle_groups"] == aux["reward"] == 1


@pytest.mark.parametrize("worst", [-1e30, -3e38])
def test_a_huge_penalty_gives_the_advantages_of_a_large_one(worst):
    rewards = iter([0, 0, 1, worst])
    found = drawn(scripted(lambda *_: next(rewards), "abcd"))["advantages"]
    np.testing.assert_allclose(found, [[0.5, 0.5, 0.5, -1.5]], rtol=1e-5)
    with pytest.raises(ValueError, match="weighted sum"):
        drawn(scripted({"a": lambda *_: worst}, "ab", weights={"a": 1e10}))


def test_a_resume_with_another_number_of_processes_goes_on_at_its_batch():
    batches = scripted(lambda *_: 1 / 0, "ab", examples="abcd")
    saved = {"state": [[encode(10)], 2], "fingerprint": "of other rows"}
    position = {"epoch": 2, "index": 2, "ended": False, "loaders": [saved, saved]}
    assert Cursor(batches, 2, is_saved=True).set_state(position, verify=True)
    assert batches.get_state() == 10


@pytest.mark.slow
def test_epochs_are_passes_and_other_answers_are_other_data(tmp_path):
    def reward(example, answer):
        asked.append(example["prompt"])
        return len(answer)

    def run(epochs, answer=1):
        engine = GRPOEngine(tuned(), optax.sgd(0.1), reference=False)
        examples = [{"prompt": x, "answer": answer} for x in "abcde"]
        batches = scripted(reward, ["a", "bb"], examples=examples, engine=engine, rows=2)
        return engine.fit(batches, epochs=epochs, **saving(tmp_path))

    asked = []
    assert len(run(epochs=1)) == 3 and set(asked[:10]) == set("abcde")
    with pytest.raises(CheckpointError, match="not those of the run"):
        run(epochs=2, answer=2)
    assert run(epochs=2)["epoch"].tolist() == [0, 0, 0, 1, 1]
    assert sorted(asked) == sorted("abcde" * 4)


@pytest.mark.slow
def test_held_out_rollouts_are_sampled_afresh_and_callbacks_follow_their_reward(tmp_path):
    engine = GRPOEngine(tuned(), optax.adam(0.03), reference=False, average_weights=0.99)
    task = {"tokenizer": make_tokenizer(), "reward": share_of_answer, "rows": 2, "max_tokens": 6}
    batches, held_out = (rollouts(engine, EXAMPLES, n=8, seed=seed, **task) for seed in (0, 1))
    options = {"until_step": 60, "eval_batches": held_out, "eval_every": 20}
    with pytest.raises(ValueError, match="metric='eval/reward' and mode='max'"):
        engine.fit(batches, callbacks=[EarlyStopping(patience=1)], **options)
    before, best = engine.evaluate(held_out), KeepBest(tmp_path, "eval/reward", mode="max")
    assert before["reward"] == engine.evaluate(held_out)["reward"] and held_out.get_state() == 0
    history = engine.fit(batches, callbacks=[best], **options)
    assert best.best == np.nanmax(history["eval/reward"]) > before["reward"] + 0.15
    assert history["eval/averaged/reward"][-1] < history["eval/reward"][-1] - 0.05


@pytest.mark.slow
def test_rounding_is_never_clipped_and_a_changed_policy_is():
    tight = {"ratio": "sequence", "clip_low": 3e-4, "clip_high": 4e-4, "reference": False}
    engine = GRPOEngine(tuned(dtype="bfloat16"), optax.adam(0.01), **tight)
    sizes = {"n": 8, "rows": 2, "max_tokens": 6}
    batches = rollouts(engine, EXAMPLES, make_tokenizer(), lambda _, x: sum(x.tokens), **sizes)
    batch = next(batches)
    np.testing.assert_array_equal(batch["old_logprobs"], engine.logprobs(batch))
    batch["old_logprobs"] = batch["old_logprobs"] + 1e-3  # As another program may round.
    first, second = (engine.train_step(batch).aux for _ in range(2))
    assert first["clip_fraction"] == 0 < 0.2 < second["clip_fraction"]
    assert first["sampler_gap"] > 1e-3
    assert not engine.fit(batches, until_step=4)["clip_fraction"].any()


@pytest.mark.slow
def test_distillation_on_a_base_models_own_answers_needs_no_reward_and_resumes(tmp_path):
    def run(folder, steps):
        engine = DistillEngine(tuned(), optax.adam(0.02), teacher=tuned("qwen2"), reverse=True)
        batches = rollouts(engine, EXAMPLES, make_tokenizer(None), n=4, rows=2, max_tokens=6)
        return engine, engine.fit(batches, until_step=steps, **saving(tmp_path / folder))

    engine, history = run("whole", 30)
    assert history["loss"][-5:].mean() < 0.8 * history["loss"][:5].mean()
    assert history["answer_length"].min() > 1 and "reward" not in history
    run("cut", 7)
    assert_same_bits(snapshot(run("cut", 30)[0]), snapshot(engine))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"engine": "engine"}, "Pass a GRPOEngine"),
        ({"environment": []}, "environment cannot be called"),
        ({"sample": None}, "cannot be sampled"),
        ({"examples": []}, "no examples"),
        ({"examples": ["?"], "tokenizer": make_tokenizer(None)}, "no ids for its text"),
        ({"max_prompt_tokens": 1}, "No prompt fits"),
    ],
)
def test_arguments_that_cannot_work_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        scripted(lambda *_: 0, ["a<end>"] * 2, **options)


def test_following_the_held_out_loss_of_grpo_is_refused():
    engine = GRPOEngine(tuned(), optax.sgd(0.0))
    batches, held_out = (scripted(lambda *_: 0, ["a<end>"] * 2, engine=engine) for _ in range(2))
    with pytest.raises(ValueError, match="metric='eval/reward'"):
        engine.fit(batches, eval_batches=held_out, callbacks=[EarlyStopping(patience=1)])
