"""`export` writes exactly the model, whole or not at all."""

import json
import os
import subprocess
from unittest import mock

import jax.numpy as jnp
import numpy as np
import optax
import pytest

from helpers import TESTS, make_mesh, train
from maxengine.post_training import DPOEngine, RewardEngine, SFTEngine
from maxengine.pretrained import LoRA, export, load
from tiny import MODELS, NAMES, TOKENS, edited, logits_of, make_tokenizer, tuned

ROWS = {"tokens": TOKENS, "loss_mask": TOKENS > 0}
PAIRS = {"chosen": ROWS, "rejected": ROWS | {"tokens": TOKENS[::-1, ::-1]}}


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize("targets", [None, ["q_proj", "lm_head"]])
def test_an_export_loads_as_the_same_model(tmp_path, merge, targets):
    export(model := tuned("gemma3", targets), tmp_path, merge=merge)
    assert (tmp_path / "config.json").exists() == merge
    np.testing.assert_allclose(logits_of(load(tmp_path)), logits_of(model), atol=1e-4)


def test_a_transposed_and_a_sharded_array_are_written_by_value(tmp_path):
    model = load(MODELS / "llama", mesh=make_mesh())
    weight = model.layers.self_attn.o_proj.weight
    weight.set_value(jnp.asarray(weight[...]).mT)
    export(model, tmp_path)
    np.testing.assert_array_equal(load(tmp_path).layers.self_attn.o_proj.weight[...], weight[...])


def test_a_large_model_is_written_in_shards(tmp_path):
    with mock.patch("maxengine.pretrained._export._SHARD_BYTES", 5000):
        export(model := load(MODELS / "llama3"), tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    np.testing.assert_array_equal(logits_of(load(tmp_path)), logits_of(model))


def test_an_export_replaces_an_earlier_one_and_keeps_the_users_files(tmp_path):
    make_tokenizer().save_pretrained(source := edited(tmp_path))
    (source / "adapter_config.json").write_text("{}")
    export(load(source, lora=LoRA(2)), out := tmp_path / "out")
    assert {"chat_template.jinja", "tokenizer.json"} < files_in(out).keys()
    own = {"README.md", "train_config.json", "tokenizer_notes.md"}
    for name in own:
        (out / name).write_text("Mine.")
    export(load(MODELS / "mistral"), out)
    names = {*own, "config.json", "generation_config.json", "model.safetensors"}
    assert files_in(out).keys() == names
    export(load(source), out, tokenizer=make_tokenizer("Changed."))
    assert files_in(out)["chat_template.jinja"] == b"Changed."
    assert "adapter_config.json" not in files_in(out)


def test_a_failed_export_leaves_the_earlier_one(tmp_path):
    export(model := tuned(), out := tmp_path / "out")
    before = files_in(out)
    model.norm.weight[...] *= jnp.nan
    with pytest.raises(ValueError, match=r"model\.norm\.weight holds NaN"):
        export(model, out, merge=True)
    assert files_in(out) == before and list(tmp_path.iterdir()) == [out]


def test_other_files_and_the_base_are_never_replaced(tmp_path):
    base, other = edited(tmp_path), edited(tmp_path, "mistral")
    with pytest.raises(ValueError, match="own base"):
        export(load(base), base)
    with pytest.raises(FileExistsError, match="new or empty"):
        export(load(base), other)


def test_an_adapter_whose_base_was_trained_is_refused(tmp_path):
    model = tuned()
    model.norm.weight[0] += 1e-3
    with pytest.raises(ValueError, match="merge=True"):
        export(model, tmp_path)


@pytest.mark.slow
def test_sft_then_dpo_then_export_cannot_mix_up_bases(tmp_path):
    train(SFTEngine(model := load(MODELS / "llama", lora=LoRA(2)), optax.adam(0.05)), [ROWS])
    export(model, tmp_path / "sft", merge=True)
    model = load(tmp_path / "sft", lora=LoRA(2))
    train(DPOEngine(model, optax.adam(0.05)), [PAIRS])
    export(model, tmp_path / "dpo")
    np.testing.assert_allclose(logits_of(load(tmp_path / "dpo")), logits_of(model), atol=1e-5)
    with pytest.raises(ValueError, match="holds other weights"):
        load(MODELS / "llama", adapter=tmp_path / "dpo")
    export(tuned(), tmp_path / "sft", merge=True)
    with pytest.raises(ValueError, match="holds other weights"):
        load(tmp_path / "dpo")


def reward_engine():
    engine = RewardEngine(tuned(), optax.adam(0.05))
    train(engine, [PAIRS] * 2)
    return engine


@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.slow
def test_a_reward_head_is_exported(tmp_path, merge):
    export((engine := reward_engine()).model, tmp_path, merge=merge)
    scores = RewardEngine(load(tmp_path), optax.adam(0.05)).scores(ROWS)
    assert abs(scores).min() > 1e-3
    np.testing.assert_allclose(scores, engine.scores(ROWS), atol=1e-4)
    if merge:
        config = json.loads((tmp_path / "config.json").read_text())
        assert config["architectures"] == ["LlamaForSequenceClassification"]


@pytest.mark.torch
def test_transformers_and_peft_load_the_exports(tmp_path):
    models = {name: tuned(name) for name in NAMES} | {"head": tuned("llama3", ["lm_head"])}
    outputs = {name: logits_of(model) for name, model in models.items()}
    engine, expected = reward_engine(), {}
    models["reward"], outputs["reward"] = engine.model, engine.scores(ROWS)[:, None]
    for name, model in models.items():
        for merge in False, True:
            export(model, folder := tmp_path / f"{name}-{merge}", merge=merge)
            expected[folder] = outputs[name]
    script = TESTS / "pretrained" / "with_torch.py"
    subprocess.run([os.environ["TORCH_PYTHON"], script, "outputs", *expected], check=True)
    for folder, wanted in expected.items():
        actual = np.load(folder.with_suffix(".npy"))
        np.testing.assert_allclose(actual, wanted, atol=1e-4, err_msg=folder.name)
