"""`export` writes exactly the model, whole or not at all."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from safetensors.numpy import load_file

from helpers import TESTS, assert_same_bits, make_mesh, train
from maxengine.post_training import DPOEngine, RewardEngine, SFTEngine
from maxengine.pretrained import LoRA, chat, chat_batches, export, load, score
from tiny import (
    MODELS,
    NAMES,
    RECENT,
    TOKENS,
    edited,
    exchange,
    logits_of,
    make_tokenizer,
    tuned,
    with_tokenizer,
)

ROWS = {"tokens": TOKENS, "loss_mask": TOKENS > 0}
PAIRS = {"chosen": ROWS, "rejected": ROWS | {"tokens": TOKENS[::-1, ::-1]}}
CONVERSATIONS = [exchange("a", "<think>b"), exchange("cd", "efg h")]  # As in with_torch.py.


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize("targets", [None, ["q_proj", "lm_head"]])
def test_an_export_loads_as_the_same_model(tmp_path, merge, targets):
    export(model := tuned("gemma3", targets), tmp_path, merge=merge)
    assert (tmp_path / "config.json").exists() == merge
    np.testing.assert_allclose(logits_of(load(tmp_path)), logits_of(model), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("llama", "float16"),
        ("qwen3_5_moe", "bfloat16"),
        pytest.param("gemma4", "bfloat16", marks=pytest.mark.slow),
    ],
)
def test_a_merge_in_half_precision_has_a_neighbour_of_each_weight(tmp_path, name, dtype):
    model = tuned(name)
    for folder, own in ("exact", None), ("half", dtype), ("again", dtype):
        export(model, tmp_path / folder, merge=True, dtype=own)
    assert json.loads((tmp_path / "half" / "config.json").read_text())["dtype"] == dtype
    paths = (tmp_path / x / "model.safetensors" for x in ("exact", "half", "again"))
    exact, half, again = map(load_file, paths)
    assert_same_bits(half, again)
    assert exact.keys() == half.keys() and load(tmp_path / "half").dtype == dtype
    for key, x in exact.items():
        np.testing.assert_allclose(np.float32(half[key]), x, float(jnp.finfo(dtype).eps), 1e-7)
        assert half[key].dtype == dtype or not re.search(r"model\.layers\.0\..*proj\.weight", key)


def test_a_dtype_that_cannot_be_written_is_refused(tmp_path):
    with pytest.raises(ValueError, match="merge=True too"):
        export(model := tuned(), tmp_path / "out", dtype="bfloat16")
    with pytest.raises(ValueError, match="is not implemented"):
        export(model, tmp_path / "out", merge=True, dtype="int8")
    model.layers.mlp.up_proj.lora_B[...] *= 1e7
    with pytest.raises(ValueError, match="too large for float16"):
        export(model, tmp_path / "out", merge=True, dtype="float16")
    assert not (tmp_path / "out").exists()


def test_a_transposed_and_a_sharded_array_are_written_by_value(tmp_path):
    model = load(MODELS / "llama", mesh=make_mesh())
    weight = model.layers.self_attn.o_proj.weight
    weight.set_value(jnp.asarray(weight[...]).mT)
    export(model, tmp_path)
    np.testing.assert_array_equal(load(tmp_path).layers.self_attn.o_proj.weight[...], weight[...])


def test_a_large_model_is_written_in_shards(tmp_path):
    with mock.patch("maxengine.pretrained.model.export._SHARD_BYTES", 5000):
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
    with open(out / "train.log", "w") as log:
        export(load(source), out, tokenizer=make_tokenizer("Changed."))
        log.write("A later line.")
    assert files_in(out)["train.log"] == b"A later line."
    assert (out / "model.safetensors").stat().st_mode == (out / "README.md").stat().st_mode
    assert files_in(out)["chat_template.jinja"] == b"Changed."
    assert "adapter_config.json" not in files_in(out)


def test_a_failed_export_leaves_the_earlier_one(tmp_path):
    export(model := tuned(), out := tmp_path / "out")
    before = files_in(out)
    model.norm.weight[...] *= jnp.nan
    with pytest.raises(ValueError, match=r"model\.norm\.weight holds NaN"):
        export(model, out, merge=True)
    assert files_in(out) == before and list(tmp_path.iterdir()) == [out]


@pytest.mark.parametrize("moves", range(3))
def test_an_export_that_is_killed_loads_as_nothing_and_the_next_cleans_up(tmp_path, moves):
    export(model := tuned(), tmp_path)
    (tmp_path / "README.md").write_text("Mine.")
    calls, replace = iter(range(9)), Path.replace

    def dying(*paths):
        return replace(*paths) if next(calls) < moves else sys.exit()

    with mock.patch.object(Path, "replace", dying), pytest.raises(SystemExit):
        export(model, tmp_path, merge=True)
    assert (tmp_path / "README.md").read_text() == "Mine."
    with pytest.raises(FileNotFoundError, match=r"has no config\.json"):
        load(tmp_path)
    export(model, tmp_path)
    names = {
        "README.md",
        "adapter_config.json",
        "adapter_model.safetensors",
        "generation_config.json",
    }
    assert files_in(tmp_path).keys() == names


def test_an_adapter_is_refused_on_a_base_with_another_embedding(tmp_path):
    export(tuned(), tmp_path / "out")
    table = np.array(load(MODELS / "llama").embed_tokens[...])
    table[-1] += 1
    with pytest.raises(ValueError, match="holds other weights"):
        load(
            edited(tmp_path, tensors={"model.embed_tokens.weight": table}), adapter=tmp_path / "out"
        )


def test_an_export_records_its_bases_revision_and_loads_that(tmp_path):
    commits = {None: edited(tmp_path / "new", "mistral"), "llama": edited(tmp_path / "old")}

    def download(name, revision, **options):
        return commits["llama" if revision == "v1" else revision]

    with mock.patch("huggingface_hub.snapshot_download", download):
        export(load("some/model", revision="v1", lora=LoRA(2)), tmp_path / "out")
        assert load(tmp_path / "out").config.family == "llama"
        assert load("some/model", adapter=tmp_path / "out").config.family == "llama"


def test_other_files_and_the_base_are_never_replaced(tmp_path):
    base, other = edited(tmp_path), edited(tmp_path, "mistral")
    with pytest.raises(ValueError, match="own base"):
        export(load(base), base)
    with pytest.raises(FileExistsError, match="new or empty"):
        export(load(base), other)
    export(tuned(), out := tmp_path / "adapter")
    (out / "config.json").write_text('{"learning_rate": 0.1}')
    with pytest.raises(FileExistsError, match="did not write"):
        export(tuned(), out)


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


def test_a_reward_model_is_never_padded_with_a_token_that_it_has_no_row_for(tmp_path):
    """transformers adds such tokens to some families' tokenizers."""
    (tokenizer := make_tokenizer()).add_special_tokens({"pad_token": "<beyond>"})
    tokenizer.save_pretrained(folder := edited(tmp_path))
    export(RewardEngine(load(folder), optax.sgd(0.1)).model, tmp_path / "out")
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    assert config["pad_token_id"] < config["vocab_size"] == tokenizer.pad_token_id


def in_torch(*arguments):
    script = TESTS / "pretrained" / "with_torch.py"
    subprocess.run([os.environ["TORCH_PYTHON"], script, *arguments], check=True)


def with_a_new_token(folder, name):
    (tokenizer := make_tokenizer()).add_tokens(["<think>"])
    return tuned(with_tokenizer(folder, name, pad_token_id=None), tokenizer=tokenizer)


@pytest.mark.torch
def test_transformers_and_peft_load_the_exports(tmp_path):
    models = {name: tuned(name) for name in NAMES + RECENT}
    models["head"] = tuned("llama3", ["lm_head"])
    models["experts"] = tuned("qwen3_moe", ["all-linear", "experts", "gate"])
    models["experts-of-qwen3_5"] = tuned("qwen3_5_moe", ["experts.gate_up_proj"])
    models["experts-of-gemma4"] = tuned("gemma4_moe", ["q_proj", "experts", "router.proj"])
    models["experts-of-gpt-oss"] = tuned("gpt_oss", ["q_proj", "experts"])
    models |= {f"new-{x}": with_a_new_token(tmp_path, x) for x in ("llama", "llama3", "gemma3")}
    outputs, expected = {name: logits_of(model) for name, model in models.items()}, {}
    for name in "llama3", "llama", "gemma3", "gemma3_with_vision", "qwen3_moe", "qwen3_5":
        engine = RewardEngine(with_a_new_token(tmp_path / "reward", name), optax.adam(0.05))
        train(engine, [PAIRS] * 2)
        models[f"reward-{name}"] = engine.model
        outputs[f"reward-{name}"] = score(engine.model, CONVERSATIONS)[:, None]
    models["classifier"] = model = tuned("llama3")
    model.score = nnx.Linear(16, 5, use_bias=False, rngs=nnx.Rngs(0))
    outputs["classifier"] = model.score(model.hidden_states(TOKENS))[:, -1]
    for name, model in models.items():
        for merge in False, True:
            export(model, folder := tmp_path / f"{name}-{merge}", merge=merge)
            expected[folder] = outputs[name]
    for kind in "nf4", "int8":
        export(model := tuned("qwen2", quantize=kind), tmp_path / kind, merge=True)
        expected[tmp_path / kind] = logits_of(model)
    in_torch("outputs", *expected)
    for folder, wanted in expected.items():
        actual = np.load(folder.with_suffix(".npy"))
        np.testing.assert_allclose(actual, wanted, atol=1e-4, err_msg=folder.name)


@pytest.mark.torch
def test_pefts_adapters_with_trained_tables_or_tokens_load_and_are_exported_again(tmp_path):
    in_torch("adapters", tmp_path)
    folders = [path for path in tmp_path.iterdir() if path.is_dir()]
    assert len(folders) == 8
    for folder in folders:
        model, wanted = load(folder), np.load(folder.with_suffix(".npy"))
        np.testing.assert_allclose(logits_of(model), wanted, atol=1e-4, err_msg=folder.name)
        export(model, folder.with_name(f"{folder.name}-again"))
    same_size = [folder for folder in folders if "grown" not in folder.name]
    in_torch("outputs", *(f"{folder}-again" for folder in same_size))
    for folder in same_size:
        again, wanted = np.load(f"{folder}-again.npy"), np.load(f"{folder}.npy")
        np.testing.assert_allclose(again, wanted, atol=1e-4, err_msg=folder.name)


CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)


@pytest.mark.torch
def test_a_tuned_base_model_writes_its_new_token_and_stops_in_transformers(tmp_path):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name := "HuggingFaceTB/SmolLM2-135M")
    tokenizer.chat_template = CHATML
    tokenizer.add_special_tokens({"additional_special_tokens": ["<think>"]})
    model = load(name, tokenizer=tokenizer, lora=LoRA(8), dtype="float32")
    lines = [{"prompt": f"What is {n} + 1?", "completion": f"<think>{n + 1}"} for n in range(8)]
    batches = chat_batches(lines, model.tokenizer, length=52, rows=1)
    SFTEngine(model, optax.adam(2e-3), clip_norm=1.0).fit(batches, until_step=60)
    for merge in False, True:
        export(model, tmp_path / str(merge), merge=merge)
    in_torch("answers", tmp_path / "False", tmp_path / "True")
    adapter, merged = (json.loads((tmp_path / f"{x}.json").read_text()) for x in (False, True))
    assert merged[0] == "<think>" and merged[2:] == ["<|im_end|>"]
    assert adapter == [*merged, "<|endoftext|>"]
    assert chat(model, ["What is 2 + 2?"], max_tokens=8) == ["".join(merged[:2])]
