"""A model and its tokenizer cannot drift apart."""

import json
import shutil

import jax
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file

from helpers import DATA, make_mesh
from maxengine import CheckpointError, Checkpoints, restore_model
from maxengine.post_training import DistillEngine, DPOEngine, RewardEngine, SFTEngine
from maxengine.pretrained import LoRA, chat, chat_batches, export, generate, load, score
from tiny import MODELS, PLAIN, TOKENS, exchange, logits_of, make_tokenizer, with_tokenizer

TABLE = load_file(MODELS / "llama" / "model.safetensors")["model.embed_tokens.weight"]
ENDS_WITH_EOT = PLAIN.replace("<end>", "<eot>")
LINES = [{"prompt": "hi", "completion": "ok"}]


def with_new_token():
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<think>"]})
    return tokenizer


def tune(model, lines=LINES, steps=1, tokenizer=None, **options):
    engine = SFTEngine(model, optax.adam(0.03))
    batches = chat_batches(lines, tokenizer or model.tokenizer, length=24, rows=1)
    engine.fit(batches, until_step=steps, progress=False, **options)
    return engine


def base_model(folder, template=None):
    """Has never seen <eot>, whose row is that of <pad>, and stops at <end> alone."""
    table = np.concatenate([TABLE[:3], TABLE[:1], TABLE[4:]])
    changes = {"tensors": {"model.embed_tokens.weight": table}, "eos_token_id": 2}
    return with_tokenizer(folder, template=template, file="generation_config.json", **changes)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "llama3"])
def test_a_new_token_gets_a_row_that_adapters_train_and_exports_keep(tmp_path, name):
    model = load(with_tokenizer(tmp_path, name), tokenizer=with_new_token(), lora=LoRA(4))
    assert model.token_rows.ids == (40,)
    np.testing.assert_allclose(
        logits_of(model)[..., :40], logits_of(load(MODELS / name)), atol=1e-5
    )
    tune(model, [{"prompt": "hi", "completion": "<think>ok"}], steps=60)
    assert chat(model, ["hi"], max_tokens=8) == ["<think>ok"]
    tokens = np.where(TOKENS > 30, 40, TOKENS)
    for merge in False, True:
        export(model, tmp_path / "out", merge=merge)
        again = load(tmp_path / "out")
        assert len(again.tokenizer) == again.config.vocab_size == 41
        np.testing.assert_allclose(logits_of(again, tokens), logits_of(model, tokens), atol=1e-4)


@pytest.mark.slow
def test_tables_grow_on_a_mesh_and_under_full_tuning(tmp_path):
    model = load(with_tokenizer(tmp_path, "llama3"), tokenizer=with_new_token(), mesh=make_mesh())
    for table in model.embed_tokens[...], model.lm_head.weight[...]:
        np.testing.assert_allclose(table[40], np.mean(np.asarray(table)[:40], axis=0), atol=1e-6)
    assert model.token_rows is None


@pytest.mark.slow
def test_a_base_model_learns_to_end_its_turn_and_then_to_stop_as_its_base_does(tmp_path):
    model = load(base_model(tmp_path), lora=LoRA(4))
    model.tokenizer.chat_template = ENDS_WITH_EOT
    assert model.stop_tokens == (2, 3)
    tune(model, steps=60)
    assert chat(model, ["hi"], max_tokens=8) == ["ok"]
    ids = model.tokenizer.apply_chat_template(exchange("hi", "")[:1], add_generation_prompt=True)
    options = {"max_tokens": 8, "key": jax.random.key(0), "temperature": 0, "stop": 2}
    [[answer]] = generate(model, [ids["input_ids"]], **options).tokens
    assert model.tokenizer.decode(answer[answer >= 0]) == "ok<eot><end>"
    for merge in False, True:
        export(model, out := tmp_path / "out", merge=merge)
        assert json.loads((out / "generation_config.json").read_text())["eos_token_id"] == [2, 3]
        assert load(out).tokenizer.chat_template == ENDS_WITH_EOT


def test_an_end_token_that_the_adapters_could_not_learn_is_refused(tmp_path):
    model = load(folder := base_model(tmp_path, PLAIN), lora=LoRA(2))
    assert model.token_rows is None
    model.tokenizer.chat_template = ENDS_WITH_EOT
    with pytest.raises(ValueError, match=r"never trained.*tokenizer="):
        tune(model)
    assert load(folder, tokenizer=model.tokenizer, lora=LoRA(2)).token_rows.ids == (3,)


@pytest.mark.slow
def test_fit_gives_the_model_the_tokenizer_of_its_batches_if_the_ids_agree(tmp_path):
    model, changed = load(with_tokenizer(tmp_path), lora=LoRA(2)), make_tokenizer(" " + PLAIN)
    engine = tune(model, tokenizer=changed)
    export(model, tmp_path / "out")
    assert (tmp_path / "out" / "chat_template.jinja").read_text() == " " + PLAIN
    for other in with_new_token(), make_tokenizer(alphabet="zyxhioku a\n"):
        batches = chat_batches(LINES, other, length=24, rows=1)
        for use in engine.fit, engine.evaluate:
            with pytest.raises(ValueError, match="has no row for it"):
                use(batches)
    assert model.tokenizer is changed and engine.step[...] == 1
    batches = chat_batches(LINES, changed, length=24, rows=1)
    changed.chat_template = PLAIN
    with pytest.raises(ValueError, match="Make them again"):
        engine.fit(batches)
    changed.add_tokens(["late"])
    with pytest.raises(ValueError, match="pass it to load"):
        export(model, tmp_path / "out")


def test_another_models_tokenizer_is_refused_by_load(tmp_path):
    with pytest.raises(ValueError, match="another model's"):
        load(with_tokenizer(tmp_path), tokenizer=make_tokenizer(alphabet="zyx"))


@pytest.mark.slow
def test_ids_beyond_the_tokenizer_are_never_sampled():
    model = load(MODELS / "llama", tokenizer=make_tokenizer(alphabet="abc"))
    samples = generate(model, [[1]], max_tokens=6, n=64, key=jax.random.key(0), temperature=9)
    assert samples.tokens.max() == 6


@pytest.mark.slow
def test_a_teacher_may_have_more_rows_of_padding_but_no_other_ids(tmp_path):
    padded = {"model.embed_tokens.weight": np.concatenate([TABLE, 9 + TABLE[:8]])}
    teacher = load(with_tokenizer(tmp_path / "a", tensors=padded, vocab_size=48))
    student = load(with_tokenizer(tmp_path / "b"))
    batch = {"tokens": TOKENS, "loss_mask": TOKENS > 0}
    assert abs(DistillEngine(student, optax.sgd(0.1), teacher=teacher).eval_step(batch).loss) < 1e-6
    other = load(MODELS / "llama", tokenizer=make_tokenizer(alphabet="zyx"))
    with pytest.raises(ValueError, match="has no row for it"):
        DistillEngine(student, optax.sgd(0.1), teacher=other)


def test_a_checkpoint_of_adapters_with_another_alpha_is_refused(tmp_path):
    def engine(alpha):
        return SFTEngine(load(MODELS / "llama", lora=LoRA(2, alpha)), optax.adam(0.1))

    (saved := engine(16)).save(tmp_path)
    saved.wait()
    engine(16).restore(tmp_path)
    with pytest.raises(CheckpointError, match=r"alpha=16 .* alpha=2 here"):
        engine(None).restore(tmp_path)
    with pytest.raises(CheckpointError, match="alpha=16"):
        restore_model(tmp_path, engine(None).model, strict=False)


@pytest.mark.slow
def test_a_run_of_format_3_resumes_at_its_batch_on_a_model_that_now_has_token_rows(tmp_path):
    run = shutil.copytree(DATA / "runs_v3" / "chat", tmp_path / "run")
    model, tokenizer = load(base_model(tmp_path), lora=LoRA(2)), make_tokenizer()
    lines = [{"prompt": "a" * (1 + n), "completion": f"{n}"} for n in range(6)]
    history = tune(model, lines, 5, tokenizer, checkpoints=Checkpoints(run, every=9)).last_history
    expected = json.loads((DATA / "runs_v3" / "chat.json").read_text())
    assert model.token_rows is not None and history["step"].tolist() == [1, 2, 3, 4, 5]
    np.testing.assert_allclose(history["loss"][:4], expected[:4], rtol=1e-4)


@pytest.mark.slow
def test_a_run_of_format_3_on_pairs_ends_as_it_would_have(tmp_path):
    run = shutil.copytree(DATA / "runs_v3" / "pairs", tmp_path / "run")
    pairs = [
        {"prompt": "a" * (1 + n), "chosen": "b" * (1 + 3 * n % 7), "rejected": "c" * (1 + n % 4)}
        for n in range(12)
    ]
    model = load(MODELS / "gemma3", lora=LoRA(2, targets=["v_proj"]))
    history = DPOEngine(model, optax.adam(0.03)).fit(
        chat_batches(pairs, make_tokenizer(), length=32, rows=2),
        until_step=5,
        checkpoints=Checkpoints(run, every=9, include_frozen=False),
    )
    expected = json.loads((DATA / "runs_v3" / "pairs.json").read_text())
    np.testing.assert_allclose(history["loss"], expected, rtol=1e-4)


@pytest.mark.slow
def test_score_is_the_score_of_training_and_the_export_has_padding(tmp_path):
    model = load(with_tokenizer(tmp_path, pad_token_id=None), lora=LoRA(2))
    pairs = [{"prompt": "a" * n, "chosen": "yes", "rejected": "no"} for n in range(1, 19)]
    engine = RewardEngine(model, optax.adam(0.05))
    engine.fit(
        batches := chat_batches(pairs, model.tokenizer, length=40, rows=18, shuffle=False), epochs=3
    )
    expected = engine.scores(next(iter(batches)))["chosen"]
    assert np.std(expected) > 1e-3
    conversations = [exchange(pair["prompt"], "yes") for pair in pairs]
    np.testing.assert_allclose(score(model, conversations[::-1]), expected[::-1], atol=1e-5)
    export(model, out := tmp_path / "out", merge=True)
    assert json.loads((out / "config.json").read_text())["pad_token_id"] == 3
    np.testing.assert_allclose(
        score(load(out, mesh=make_mesh()), conversations), expected, atol=1e-4
    )


def test_chat_and_score_say_what_they_lack():
    model = load(MODELS / "llama", tokenizer=make_tokenizer())
    with pytest.raises(ValueError, match="key="):
        chat(model, ["a"], max_tokens=2, temperature=1)
    with pytest.raises(ValueError, match="no reward head"):
        score(model, [exchange("a", "b")])
    with pytest.raises(ValueError, match="tokenizer="):
        chat(load(MODELS / "llama"), ["a"], max_tokens=2)


def test_batches_that_could_not_teach_an_adapter_its_bases_stop_are_refused(tmp_path):
    folder, tokenizer = with_tokenizer(tmp_path, eos_token_id=2), make_tokenizer(ENDS_WITH_EOT)
    (folder / "generation_config.json").unlink()
    early = chat_batches(LINES, tokenizer, length=32, rows=1)
    engine = SFTEngine(load(folder, tokenizer=tokenizer, lora=LoRA(2)), optax.sgd(0.1))
    with pytest.raises(ValueError, match="only then make the batches"):
        engine.fit(early)
    [batch] = chat_batches(LINES, tokenizer, length=32, rows=1)
    engine.model.check_tokenizer(tokenizer)
    assert tokenizer.decode(batch["tokens"][batch["loss_mask"]]) == "ok<eot><end>"
