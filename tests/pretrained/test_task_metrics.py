"""Any engine can be evaluated on what its model writes."""

import json

import numpy as np
import optax
import pytest

from maxengine.callbacks import EarlyStopping, KeepBest
from maxengine.post_training import DPOEngine, GRPOEngine, SFTEngine
from maxengine.pretrained import chat, chat_batches, rollouts, text_batches
from scripted import drawn, scripted
from tiny import exchange, make_tokenizer, tuned

WORDS = "a", "bb", "ccc", "dd", "e"
SIZES = {"n": 1, "rows": 2, "max_tokens": 6}


@pytest.mark.parametrize(
    "kind", [SFTEngine, DPOEngine, pytest.param(GRPOEngine, marks=pytest.mark.slow)]
)
def test_temperature_0_scores_the_answers_of_chat(kind):
    def reward(example, answer):
        return sum(map(ord, answer))

    model = tuned(tokenizer=make_tokenizer())
    engine = kind(model, optax.sgd(0.1))
    held_out = rollouts(engine, WORDS, model.tokenizer, reward, temperature=0, **SIZES)
    expected = np.mean([reward(None, x) for x in chat(model, WORDS, max_tokens=6)])
    results = engine.evaluate(held_out)
    assert results["reward"] == pytest.approx(expected) and "sampler_gap" not in results
    assert ("loss" in results) == (kind is GRPOEngine)


def test_training_is_refused_where_it_would_be_wrong():
    with pytest.raises(ValueError, match="is for evaluation"):
        next(scripted(lambda *_: 0, "ab", temperature=0.5))
    with pytest.raises(ValueError, match="temperature=-1"):
        scripted(lambda *_: 0, "ab", temperature=-1)
    source = scripted(lambda *_: 0, "ab", engine=(engine := SFTEngine(tuned(), optax.sgd(0.1))))
    with pytest.raises(TypeError, match="can only be evaluated"):
        engine.fit(source)
    with pytest.raises(ValueError, match="metric='eval/reward'"):
        engine.fit([], eval_batches=source, callbacks=[EarlyStopping(patience=1)])


FORMS = {
    "completion": lambda x: {"prompt": x, "completion": x + "z"},
    "question": lambda x: {"question": x, "answer": x + "z"},
    "messages": lambda x: {"messages": exchange(x, x + "z")},
    "pair": lambda x: {"chosen": exchange(x, x + "z"), "rejected": exchange(x, "z")},
}


@pytest.mark.parametrize("form", FORMS)
def test_a_splits_held_out_part_gives_its_own_records_and_hides_their_answers(tmp_path, form):
    def convert(record):
        return record and FORMS[form](record["word"])

    records = [None, {"word": "g" * 99}, *({"word": x} for x in WORDS)]  # Two are left out.
    (file := tmp_path / "data.jsonl").write_text("\n".join(json.dumps(x or {}) for x in records))
    options = {"length": 32, "rows": 1, "overlong": "drop", "convert": lambda x: convert(x or None)}
    parts, asked = chat_batches(file, make_tokenizer(), **options).split(2), []
    for part in parts:
        seen = []
        source = scripted(lambda *x, seen=seen: seen.append(x), "k", examples=part, rows=5)
        drawn(source)
        words = [answer.messages[0]["content"] for _, answer in seen]
        assert [x for x, _ in seen] == list(map(FORMS[form], words))
        assert [x.messages for _, x in seen] == [exchange(x, "k") for x in words]
        learned = "".join(make_tokenizer().decode(x[x >= 0]) for y in part for x in ids_in(y))
        assert all(f"u {word}<end>" in learned for word in words)
        asked.append(words)
    assert len(asked[1]) == 2 and sorted(asked[0] + asked[1]) == list(WORDS)


def ids_in(batch):
    return batch["prompt"] if "prompt" in batch else batch["tokens"]


def test_batches_whose_examples_cannot_be_had_again_are_refused():
    records, options = list(map(FORMS["completion"], WORDS)), {"length": 32, "rows": 1}
    changed = chat_batches(records, make_tokenizer(), **options)
    used_up = chat_batches(iter(records), make_tokenizer(), **options)
    records.reverse()
    for batches in changed, used_up:
        with pytest.raises(ValueError, match="cannot be read again"):
            scripted(lambda *_: 0, "a", examples=batches)
    with pytest.raises(ValueError, match="Raw text has no prompts"):
        scripted(lambda *_: 0, "a", examples=text_batches(["ab"], make_tokenizer(), **options))


@pytest.mark.slow
def test_sft_keeps_the_model_with_the_best_task_metric(tmp_path):
    def reward(example, answer):
        return answer.count(example["completion"][0]) / 6

    model = tuned(tokenizer=make_tokenizer())
    engine = SFTEngine(model, optax.adam(0.03))
    data = [{"prompt": f"{x}{y}", "completion": "kkkkkk"} for x in "abcd" for y in "efgh"]
    train, held_out = chat_batches(data, model.tokenizer, length=32, rows=4).split(4)
    answers = rollouts(engine, held_out, model.tokenizer, reward, temperature=0, **SIZES)
    best, before = KeepBest(tmp_path, "eval/task/reward", mode="max"), engine.evaluate(answers)
    sets = {"text": held_out, "task": answers}
    history = engine.fit(train, epochs=12, eval_batches=sets, callbacks=[best])
    assert best.best == np.nanmax(history["eval/task/reward"]) > before["reward"] + 0.5
    assert "eval/task/reward" in [axes.get_ylabel() for axes in history.plot().axes]
