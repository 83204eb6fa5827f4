"""A conversation whose template rewrites earlier turns is one tree."""

import copy
import string
from unittest import mock

import jax
import numpy as np
import optax
import pytest

from forests import separate_rows
from helpers import assert_close, assert_same_bits, snapshot, train
from maxengine import Checkpoints, Engine, Mean
from maxengine.post_training import SFTEngine, token_logprobs
from maxengine.pretrained import LoRA, chat_batches, load
from maxengine.pretrained.data.tokenizing import to_rows
from tiny import PLAIN, TURNS, edited, exchange, make_tokenizer, tuned

LAST_QUESTION = "{% set s = namespace(q=0) %}{% for m in messages %}"
LAST_QUESTION += "{% if m.role == 'user' %}{% set s.q = loop.index %}{% endif %}{% endfor %}"
WITHOUT_REASONS = "{{ m.content if KEEPS else m.content.split('z')[-1] }}"
MARKED = "{{ '1' if m.role == 'assistant' and loop.last and 'z' not in m.content }}"
# Reasoning ends at a z.
TEMPLATES = {
    "plain": PLAIN,
    "forgetful": TURNS.replace("BODY", WITHOUT_REASONS.replace("KEEPS", "loop.last")),
    "as qwen3": LAST_QUESTION
    + TURNS.replace("BODY", MARKED + WITHOUT_REASONS.replace("KEEPS", "loop.index > s.q")),
    "keeps ten": TURNS.replace("BODY", WITHOUT_REASONS.replace("KEEPS", "loop.revindex < 20")),
    "numbered": TURNS.replace("BODY", "{{ m.content }}").replace(
        "<end>", "<end>{{ loop.index % 7 }}"
    ),
}


def conversation(seed, answers, alphabet="abc"):
    rng = np.random.default_rng(seed)

    def word():
        return "".join(rng.choice(list(alphabet), rng.integers(1, 6)))

    messages = []
    for number in range(answers):
        role = "tool" if number and rng.random() < 0.7 else "user"
        reasons = f"{word()}z" * (rng.random() < 0.6)
        answer = {"role": "assistant", "content": reasons + word()}
        messages += {"role": role, "content": word()}, answer
    return messages


def learned(batches, tokenizer):
    """Returns the ids before each answer, and the answer's text."""
    found = []
    for tokens, mask in (row for batch in batches for row in separate_rows(batch)):
        for start, end in np.flatnonzero(np.diff(np.r_[0, mask, 0])).reshape(-1, 2):
            found.append((tokens[:start].tolist(), tokenizer.decode(tokens[start:end])))
    return sorted(found)


def tokens_in(batches):
    return sum((batch["segment_ids"] > 0).sum() for batch in batches)


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("seed", range(4))
def test_each_answer_follows_the_ids_of_inference_and_no_token_is_repeated(name, seed):
    tokenizer, messages = make_tokenizer(TEMPLATES[name]), conversation(seed, 5 + 12 * seed)
    expected = []
    for index in range(1, len(messages), 2):
        given = tokenizer.apply_chat_template(messages[:index], add_generation_prompt=True)
        whole = tokenizer.apply_chat_template(messages[: index + 1])["input_ids"]
        answer = tokenizer.decode(whole[len(given["input_ids"]) :]).rpartition("<end>")
        expected.append((given["input_ids"], "".join(answer[:2])))
    for branches in False, True:
        batches = chat_batches([messages], tokenizer, length=9999, rows=1, branches=branches)
        assert learned(batches, tokenizer) == sorted(expected)
    texts = [ids + tokenizer.encode(answer) for ids, answer in expected]
    prefixes = {tuple(ids[:end]) for ids in texts for end in range(1, len(ids) + 1)}
    assert tokens_in(batches) <= len(prefixes) + 3 * len(texts)  # Each row has its own ending.
    assert f" {tokens_in(batches):,} tokens" in repr(batches)


@pytest.mark.parametrize("name", ["plain", "forgetful", "as qwen3"])
def test_reading_takes_work_in_proportion_to_the_length(name):
    def work(answers):
        tokenizer = make_tokenizer(TEMPLATES[name])
        rendering = mock.patch.object(
            tokenizer, "apply_chat_template", wraps=tokenizer.apply_chat_template
        )
        encoding = mock.patch("maxengine.pretrained.data.tokenizing.to_rows", wraps=to_rows)
        with rendering as render, encoding as encode:
            chat_batches([conversation(0, answers)], tokenizer, length=99_999, rows=1)
        characters = sum(len(x.text) for call in encode.call_args_list for x in call.args[1])
        return np.array([sum(len(call.args[0]) for call in render.call_args_list), characters])

    assert (work(400) < 5 * work(100)).all()


@pytest.mark.parametrize("overlong", ["raise", "cut"])
def test_a_tree_that_is_longer_than_a_row_becomes_several_that_learn_the_same(overlong):
    tokenizer, lines = (
        make_tokenizer(TEMPLATES["as qwen3"]),
        [conversation(x, 14) for x in range(5)],
    )
    longest = max(len(tokenizer.apply_chat_template(x)["input_ids"]) for x in lines)
    options = {
        "length": longest + 30 if overlong == "raise" else 90,
        "rows": 2,
        "overlong": overlong,
    }
    trees, rows = (chat_batches(lines, tokenizer, branches=x, **options) for x in (True, False))
    assert learned(trees, tokenizer) == learned(rows, tokenizer) and len(trees) < len(rows)
    assert sum(batch["segment_ids"].max(axis=1).sum() for batch in trees) > len(lines)


def test_an_end_token_in_a_message_stays_text_in_a_tree():
    tokenizer = make_tokenizer(TEMPLATES["forgetful"], string.printable)
    lines = [conversation(0, 12, ["a", "a<end>b", "a<s>"])]
    trees, rows = (
        chat_batches(lines, tokenizer, length=2000, rows=1, branches=x) for x in (True, False)
    )
    assert learned(trees, tokenizer) == learned(rows, tokenizer)
    assert tokens_in(trees) < tokens_in(rows) / 2


def test_data_without_branches_is_the_same_either_way():
    tokenizer, lines = make_tokenizer(TEMPLATES["forgetful"]), [exchange("a", "b") * 3]
    one, other = (
        chat_batches(lines, tokenizer, length=99, rows=1, branches=x) for x in (True, False)
    )
    assert one.fingerprint == other.fingerprint and "parents" not in next(iter(one))


def test_print_shows_where_a_branch_ends():
    lines = [exchange("a", "hmzb") + exchange("c", "d")]
    shown = repr(chat_batches(lines, make_tokenizer(TEMPLATES["forgetful"]), length=99, rows=1))
    assert "1 branches" in shown and "back to  ... 'u a<end>\\n<s>a '\n  context  'b<end>" in shown


def batches_of(**options):
    lines = [conversation(seed, 4) for seed in range(4)]
    return chat_batches(lines, make_tokenizer(TEMPLATES["as qwen3"]), length=128, **options)


def shifted_loss(model, batch, fields=("segment_ids", "positions", "parents")):
    logits = model(batch["tokens"], **{name: batch[name] for name in fields})
    return Mean.of(-token_logprobs(logits, batch["tokens"]), where=batch["loss_mask"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3", "qwen3_5_moe"])
def test_trees_train_as_rows_do_under_any_engine(name):
    def trained(engine, branches):
        [batch] = batches_of(rows=16, branches=branches)
        assert ("parents" in batch) == branches
        train(engine, [batch] * 2)
        return snapshot(engine.model, engine.model.trainable)

    expected = trained(SFTEngine(tuned(name), optax.sgd(0.3)), False)
    assert_close(trained(SFTEngine(tuned(name), optax.sgd(0.3)), True), expected, 1e-4)
    assert_close(trained(Engine(tuned(name), optax.sgd(0.3), shifted_loss), True), expected, 1e-4)


@pytest.mark.parametrize(
    "call",
    [
        lambda engine, batch: engine.train_step(batch),
        lambda engine, batch: engine.train_step(jax.device_put(copy.deepcopy(batch))),
        lambda engine, batch: engine.evaluate([batch]),
        lambda engine, batch: engine.fit([batch] * 2, steps_per_call=2),
    ],
)
def test_a_loss_that_ignores_the_branches_is_refused(call):
    def loss(model, batch):
        return shifted_loss(model, batch, ["segment_ids", "positions"])

    engine = Engine(tuned(), optax.sgd(0.1), loss, num_microbatches=2)
    with pytest.raises(ValueError, match=r'does not read batch\["parents"\].*branches=False'):
        call(engine, next(iter(batches_of(rows=2))))


@pytest.mark.slow
def test_a_run_on_trees_resumes_exactly(tmp_path):
    def run(folder, until_step):
        engine = SFTEngine(tuned("qwen3_5"), optax.adam(0.01))
        checkpoints = Checkpoints(tmp_path / folder, every=9)
        engine.fit(batches_of(rows=1), until_step=until_step, checkpoints=checkpoints)
        return snapshot(engine.model)

    run("cut", 3)
    assert_same_bits(run("cut", 7), run("whole", 7))


def test_batches_from_before_load_are_refused_whatever_was_read_since(tmp_path):
    tokenizer, lines = make_tokenizer(PLAIN.replace("<end>", "<eot>")), [exchange("a", "b")]
    (folder := edited(tmp_path, eos_token_id=2)).joinpath("generation_config.json").unlink()
    early = chat_batches(lines, tokenizer, length=32, rows=1)
    engine = SFTEngine(load(folder, tokenizer=tokenizer, lora=LoRA(2)), optax.sgd(0.1))
    late = chat_batches(lines, copy.deepcopy(tokenizer), length=32, rows=1)
    engine.check_data_source(late, trains=True)
    with pytest.raises(ValueError, match="only then make the batches"):
        engine.check_data_source(early, trains=True)
