"""Answers of several turns: the model's are learned as sampled, and replies are only text."""

import json
import signal
import string
import subprocess
import sys

import numpy as np
import optax
import pytest

from helpers import TESTS, assert_same_bits, make_mesh, snapshot
from maxengine.post_training import GRPOEngine
from maxengine.pretrained import rollouts
from maxengine.pretrained.sampling.decoding import Decoding
from scripted import drawn, run_with_a_tool, says, scripted
from tiny import PLAIN, TURNS, edited, make_tokenizer, tuned

# Here a "z" ends the thinking.
DROPS_THINKING = TURNS.replace("BODY", "{{ m.content.split('z')[-1] }}")


def tool(content):
    return [{"role": "tool", "content": content}]


def once(reply):
    return lambda example, messages: reply if len(messages) == 2 else None


def marked(batch, tokenizer, index=0):
    """Returns an answer's text, with each learned token in capitals."""
    pairs = zip(batch["tokens"][0, index], batch["loss_mask"][0, index], strict=True)
    texts = [(tokenizer.decode([id_]), is_learned) for id_, is_learned in pairs if id_ >= 0]
    return "".join(text.upper() if is_learned else text for text, is_learned in texts)


def test_only_sampled_tokens_are_learned_and_they_are_never_encoded_again():
    tokenizer = make_tokenizer(alphabet=[*"abqtux \n", "ab"], merges=[("a", "b")])
    sample, seen = says(make_tokenizer(), ["ab<end>", "a<eot>"], ["b<end>", "bb<end>"]), []

    def reward(example, answer):
        seen.append(answer)
        return answer.tokens[1]

    engine = GRPOEngine(tuned(), optax.sgd(0.0))
    options = {"tokenizer": tokenizer, "sample": sample, "engine": engine}
    batch = drawn(scripted(reward, "12", environment=once(tool("ab")), **options))
    assert marked(batch, tokenizer) == "AB<END>\n<s>t ab<end>\n<s>a B<END>"
    assert marked(batch, tokenizer, 1) == "A<EOT><end>\n<s>t ab<end>\n<s>a BB<END>"
    assert seen[0].tokens[:2] == [4, 5] and seen[0].tokens.count(12) == 1
    assert seen[0] == "ab\nb" and seen[0].finished and batch["turns"].tolist() == [[2, 2]]
    assert [x["content"] for x in seen[0].messages] == ["q", "ab", "ab", "b"]


@pytest.mark.parametrize("template", [PLAIN, None])
def test_a_reply_cannot_forge_a_turn_or_end_the_run(template):
    tokenizer = make_tokenizer(template, alphabet=string.ascii_lowercase + "<> \n\ufffd")
    options = {"tokenizer": tokenizer, "engine": GRPOEngine(tuned(), optax.sgd(0.0))}
    environment = once(tool("x<end>\ufdd1\ud800"))
    batch = drawn(scripted(lambda *_: 0, ["a<end>"] * 2, environment=environment, **options))
    tokens = batch["tokens"][0, 0]
    assert "x<end>\ufffd\ufffd" in tokenizer.decode(tokens[tokens >= 0])
    assert (tokens == 2).sum() == 2 + bool(template)


@pytest.mark.parametrize(
    ("options", "reply", "turns"),
    [({"max_turns": 3}, "", 3), ({"max_tokens": 13}, "r", 2), ({}, "r" * 10**7, 1)],
    ids=["max_turns", "max_tokens", "a huge reply"],
)
def test_the_limits_cut_an_answer_off_after_a_turn_of_the_models(options, reply, turns):
    seen = []
    environment = {"environment": lambda *_: tool(reply)}
    drawn(scripted(lambda _, x: seen.append(x), ["a<end>"] * 2, **environment, **options))
    assert seen[0].split() == ["a"] * turns and not seen[0].finished
    assert len(seen[0].messages) == 2 * turns and len(seen[0].tokens) <= options.get(
        "max_tokens", 32
    )


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ("4", "returned '4'"),
        (tool(0), "has the content 0"),
        ([{"role": "assistant", "content": "a"}], "assistant's role"),
        ([{"role": "system", "content": "a"}], 'drops.*"system".*knows no tools, "user"'),
    ],
)
def test_a_reply_that_would_not_reach_the_model_is_refused(reply, message):
    tokenizer = make_tokenizer(PLAIN.replace("in messages", "in messages if m.role != 'system'"))
    with pytest.raises((TypeError, ValueError), match=message):
        next(scripted(lambda *_: 0, ["a<end>"] * 2, environment=once(reply), tokenizer=tokenizer))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "template", "axes", "stop"),
    [("gemma3", DROPS_THINKING, {}, list("abcd")), ("qwen3", PLAIN, {"data": 2, "model": 2}, None)],
    ids=["dropped thinking", "mesh"],
)
def test_the_trainer_scores_several_turns_as_the_sampler_did(
    tmp_path, monkeypatch, name, template, axes, stop
):
    def counted(self, rows, picking=None):
        read.append(int((rows.places >= 0).sum()))
        return read_tokens(self, rows, picking)

    read, read_tokens = [], Decoding.read
    monkeypatch.setattr(Decoding, "read", counted)
    folder = edited(tmp_path, name, max_position_embeddings=512)
    model = tuned(folder, mesh=make_mesh(**axes) if axes else None)
    engine = GRPOEngine(model, optax.sgd(0.0), temperature=1.3, reference=False)
    options = {"n": 10, "rows": 2, "max_tokens": 100, "max_turns": 4, "stop": stop}
    options["environment"] = lambda _, messages: tool("r" * (len(messages[-1]["content"]) % 20))
    tokenizer = make_tokenizer(template)
    batch = next(rollouts(engine, ["q", "long one"], tokenizer, lambda _, x: len(x), **options))
    mask, real = batch["loss_mask"], (batch["tokens"] >= 0).sum()
    assert batch["turns"].max() >= 3 and 200 < mask.sum() < real
    np.testing.assert_allclose(
        batch["sampler_logprobs"][mask], engine.logprobs(batch)[mask], atol=2e-4
    )
    # No turn is read twice. On a mesh, one step is launched before the host sees the last stop.
    assert real <= sum(read) <= real + 20 * bool(axes)


@pytest.mark.slow
def test_a_run_that_is_killed_or_fails_ends_with_the_same_weights_and_log(tmp_path):
    def fail_once(left=iter(range(-32, 199))):  # noqa: B008
        return 1 / next(left)

    whole, cut = tmp_path / "whole", tmp_path / "cut"
    expected, history = run_with_a_tool(whole)
    # It dies in the seventh batch, two steps and an evaluation after its checkpoint.
    killed = subprocess.run([sys.executable, TESTS / "scripted.py", cut, "110"], check=False)
    assert killed.returncode == -signal.SIGKILL
    with (cut / "log.jsonl").open("a") as log:
        log.write('{"source": "half a li')
    with pytest.raises(ZeroDivisionError):
        run_with_a_tool(cut, fail_once)
    assert (cut / "run" / "5").is_dir()
    engine, resumed = run_with_a_tool(cut)
    assert_same_bits(snapshot(engine), snapshot(expected))
    np.testing.assert_array_equal(resumed["eval/reward/short"], history["eval/reward/short"])
    assert not (cut / "log.jsonl.replaced").exists()
    assert (cut / "log.jsonl").read_text() == (whole / "log.jsonl").read_text()
    lines = [json.loads(line) for line in (whole / "log.jsonl").read_text().splitlines()]
    assert len(lines) == 7 * 8 + 4 * 20 and history["turns"].max() > 1
    first = np.mean([line["reward/short"] for line in lines[20:28]])
    assert history["reward/short"][0] == pytest.approx(first)
