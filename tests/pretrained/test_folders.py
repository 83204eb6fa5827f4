"""Folders as people have them, and exports that hold all of the model that was trained."""

import importlib.resources
import json
import shutil
from unittest import mock

import httpx2
import huggingface_hub
import numpy as np
import optax
import pytest
from flax import nnx
from huggingface_hub import errors
from safetensors.numpy import load_file

import released
from maxengine import Engine
from maxengine.post_training import RewardEngine
from maxengine.pretrained import LoRA, chat_batches, export, load, score
from tiny import MODELS, TOKENS, edited, exchange, logits_of, make_tokenizer, tuned, with_tokenizer

PAIRS = {name: {"tokens": TOKENS} for name in ("chosen", "rejected")}


def settings_in(path):
    return json.loads(path.read_text())


def classify(model):
    return model.score(model.hidden_states(TOKENS))[:, -1]


@pytest.mark.parametrize("merge", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_trained_score_head_is_exported_as_a_classifier(tmp_path, merge):
    model = tuned()
    model.score = nnx.Linear(16, 5, use_bias=False, rngs=nnx.Rngs(0))
    first = np.array(model.score.kernel[...])
    Engine(model, optax.sgd(0.1), lambda model, _: classify(model).sum()).train_step(np.ones(1))
    assert (model.score.kernel[...] != first).all()
    export(model, tmp_path, merge=merge)
    np.testing.assert_allclose(classify(load(tmp_path)), classify(model), atol=1e-4)
    assert not merge or len(settings_in(tmp_path / "config.json")["id2label"]) == 5


def test_a_classifier_is_not_taken_for_a_reward_model():
    model = tuned(tokenizer=make_tokenizer())
    model.score = nnx.Linear(16, 5, use_bias=False, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="has 5 labels"):
        score(model, [exchange("a", "b")])
    with pytest.raises(ValueError, match="gives 5 numbers"):
        RewardEngine(model, optax.sgd(0.1), check_model=False).train_step(PAIRS)


@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize(
    ("owner", "name", "lost"),
    [
        ("", "value", "value.bias"),
        ("", "score", "score.bias"),
        ("layers", "gate", "layers.gate.bias"),
    ],
)
def test_a_weight_that_no_loader_would_read_is_refused_by_name(tmp_path, merge, owner, name, lost):
    model = tuned()
    setattr(getattr(model, owner, model), name, nnx.Linear(16, 1, rngs=nnx.Rngs(0)))
    with pytest.raises(ValueError, match=f"no place for model.{lost},"):
        export(model, tmp_path / "out", merge=merge)
    assert not (tmp_path / "out").exists()


def edit_config(base):
    config = settings_in(base / "config.json")
    config.get("text_config", config)["rms_norm_eps"] = 0.5
    (base / "config.json").write_text(json.dumps(config))


def replace_by_another(base):
    shutil.copytree(MODELS / "mistral", base, dirs_exist_ok=True)


@pytest.mark.parametrize("change", [edit_config, replace_by_another, shutil.rmtree])
@pytest.mark.parametrize("name", ["llama", "qwen3_5_moe"])
def test_an_export_does_not_read_the_bases_folder_again(tmp_path, name, change, warnings_of):
    def contents(folder):
        files = {path.name: path.read_bytes() for path in folder.glob("*.json")}
        tensors = load_file(folder / "model.safetensors")
        return files | {name: x.tobytes() for name, x in tensors.items()}

    base = edited(tmp_path, name)
    (base / "preprocessor_config.json").write_text('{"size": 4}')
    export(model := tuned(base), tmp_path / "before", merge=True)
    change(base)
    export(model, tmp_path / "after", merge=True)
    assert contents(tmp_path / "after") == contents(tmp_path / "before")
    assert not warnings_of()
    export(model, tmp_path / "adapter")
    assert "changed or removed since" in warnings_of()[-1]


def test_an_end_token_that_only_the_tokenizer_names_gives_a_plain_adapter(tmp_path, warnings_of):
    model = load(released.without_generation_config(tmp_path), lora=LoRA(2))
    [batch] = chat_batches([exchange("a", "b")], model.tokenizer, length=16, rows=1)
    assert model.tokenizer.decode(batch["tokens"][batch["loss_mask"]]) == "b<end>"
    export(model, tmp_path / "out")
    assert all("lora_" in name for name in load_file(tmp_path / "out/adapter_model.safetensors"))
    assert not any("vLLM" in x for x in warnings_of())


def test_an_adapter_with_token_rows_says_which_servers_refuse_it(tmp_path, warnings_of):
    (tokenizer := make_tokenizer()).add_tokens(["<think>"])
    export(tuned(with_tokenizer(tmp_path), tokenizer=tokenizer), tmp_path / "out")
    assert "vLLM and llama.cpp refuse it" in warnings_of()[-1]


@pytest.mark.parametrize("merge", [False, True])
def test_a_sentencepiece_file_is_carried_over_while_the_ids_are_unchanged(tmp_path, merge):
    (base := with_tokenizer(tmp_path, "gemma3")).joinpath("tokenizer.model").write_bytes(b"pieces")
    export(tuned(base), tmp_path / "out", merge=merge)
    assert (tmp_path / "out/tokenizer.model").read_bytes() == b"pieces"
    text = (base / "tokenizer.json").read_text().replace("<eot>", "<think>")
    (tmp_path / "renamed.json").write_text(text)
    renamed = type(make_tokenizer())(tokenizer_file=str(tmp_path / "renamed.json"))
    export(tuned(base, tokenizer=renamed), tmp_path / "out", merge=merge)
    assert not (tmp_path / "out/tokenizer.model").exists()


def test_adapters_on_the_experts_alone_have_the_key_that_vllm_requires(tmp_path):
    export(model := tuned("qwen3_moe", ["experts"]), tmp_path)
    assert settings_in(tmp_path / "adapter_config.json")["target_modules"] == []
    np.testing.assert_allclose(logits_of(load(tmp_path)), logits_of(model), atol=1e-4)


def test_a_mistral_folder_with_tekken_json_loads_beside_mistral_common(tmp_path):
    pytest.importorskip("mistral_common")
    base = with_tokenizer(tmp_path, "mistral")
    tekken = next(importlib.resources.files("mistral_common").joinpath("data").glob("tekken*.json"))
    shutil.copyfile(tekken, base / "tekken.json")
    assert load(base).tokenizer.encode("ab") == make_tokenizer().encode("ab")


LONG = {"quant_method": "fp8", "modules_to_not_convert": [f"layers.{i}.mlp" for i in range(3000)]}


@pytest.mark.parametrize("method", ["fp8", "NVFP4"])
def test_a_quantised_folder_is_refused_briefly_before_its_weights_are_fetched(tmp_path, method):
    folder = edited(tmp_path, **{"quantization_config": LONG} if method == "fp8" else {})
    if method == "NVFP4":
        (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')

    def download(name, allow_patterns, **_):
        assert not any("safetensors" in pattern for pattern in allow_patterns)
        return folder

    with mock.patch.object(huggingface_hub, "snapshot_download", download):
        for attempt in lambda: load("a/b"), lambda: nnx.eval_shape(lambda: load("a/b")):
            with pytest.raises(ValueError, match=f"is quantised, as {method} ") as caught:
                attempt()
            assert len(str(caught.value).replace(str(folder), "")) < 200


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_token_that_may_not_read_the_model_is_named(is_wrapped):
    response = httpx2.Response(403, request=httpx2.Request("GET", "http://127.0.0.1/"))
    error = forbidden = errors.HfHubHTTPError("403 Forbidden", response=response)
    if is_wrapped:
        (error := errors.LocalEntryNotFoundError("Not in the cache.")).__cause__ = forbidden
    failing = mock.patch.object(huggingface_hub, "snapshot_download", side_effect=error)
    with failing, pytest.raises(PermissionError, match="fine-grained"):
        load("a/b")


def test_a_weight_map_that_is_a_list_is_named(tmp_path):
    folder = edited(tmp_path, "llama3", file="model.safetensors.index.json", weight_map=["a"])
    with pytest.raises(ValueError, match='has no "weight_map"'):
        load(folder)
