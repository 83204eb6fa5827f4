"""`load` gives transformers' model, or refuses."""

import json
import shutil
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

from helpers import assert_close, make_mesh, snapshot, train
from maxengine.post_training import SFTEngine
from maxengine.pretrained import LoRA, generate, load
from tiny import EXPECTED, MODELS, NAMES, RECENT, SMOLLM2, TOKENS, edited, logits_of, tuned

TABLE = load_file(MODELS / "llama" / "model.safetensors")["model.embed_tokens.weight"]
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize("name", NAMES + RECENT)
def test_logits_are_those_of_transformers(name):
    np.testing.assert_allclose(logits_of(load(MODELS / name)), EXPECTED[name], atol=1e-4)


@pytest.mark.slow
def test_smollm2_has_the_logits_of_transformers():
    logits = logits_of(load(SMOLLM2, dtype=jnp.float32), EXPECTED["smollm2_tokens"])
    np.testing.assert_allclose(logits[..., ::256], EXPECTED["smollm2"], atol=3e-4)
    assert {x.dtype.name for x in jax.tree.leaves(load(SMOLLM2))} == {"bfloat16"}


def test_an_adapter_gives_the_logits_of_peft():
    model = load(MODELS / "llama", adapter=MODELS / "adapter")
    np.testing.assert_allclose(logits_of(model), EXPECTED["adapter"], atol=1e-4)


def test_packed_documents_and_padding_are_not_seen_and_windows_count_positions():
    model, places = load(MODELS / "gemma3"), np.arange(24)[None]
    packed = logits_of(model, TOKENS.reshape(1, 24), places // 12, places % 12)
    np.testing.assert_allclose(packed.reshape(2, 12, -1), EXPECTED["gemma3"], atol=1e-4)
    padded = logits_of(model, np.pad(TOKENS, [(0, 0), (3, 0)], constant_values=-100))
    np.testing.assert_allclose(padded[:, 3:], EXPECTED["gemma3"], atol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_act": "mish"}, "hidden_act='mish'"),
        ({"model_type": "mixtral"}, "model_type='mixtral'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"auto_map": {"AutoModel": "code.Model"}}, "auto_map"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type='dynamic'"),
        ({"intermediate_size": 32}, r"gate_proj.weight has shape \(24, 16\)"),
        ({"tensors": {UP: None}}, f"lacks the tensor {UP}"),
        ({"tensors": {f"{UP}_scale": np.ones(1, "f4")}}, f"has the tensor {UP}_scale"),
        ({"tensors": {UP: np.ones((24, 16), "i1")}}, "stored as I8"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, change, message):
    with pytest.raises(ValueError, match=message):
        load(edited(tmp_path, **change))


def test_a_tied_config_keeps_a_head_that_differs(tmp_path):
    model = load(edited(tmp_path, tensors={"lm_head.weight": 2 * TABLE}))
    np.testing.assert_allclose(logits_of(model), 2 * EXPECTED["llama"], atol=2e-4)
    model = load(edited(tmp_path / "same", tensors={"lm_head.weight": TABLE}))
    assert model.lm_head.weight is model.embed_tokens


def test_only_the_shards_that_the_index_names_in_its_own_folder_are_read(tmp_path):
    folder = edited(tmp_path, "llama3")
    save_file({UP: np.zeros((24, 16), "f4")}, folder / "model-00009-of-00009.safetensors")
    assert_close(snapshot(load(folder)), snapshot(load(MODELS / "llama3")), 0)
    index = json.loads((path := folder / "model.safetensors.index.json").read_text())
    shutil.copy(folder / index["weight_map"][UP], tmp_path / "outside.safetensors")
    index["weight_map"][UP] = "../outside.safetensors"
    path.write_text(json.dumps(index))
    with pytest.raises(ValueError, match="own folder"):
        load(folder)


def test_pickled_and_cut_off_weights_are_refused(tmp_path):
    weights = edited(tmp_path) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(ValueError, match="Download it again"):
        load(weights.parent)
    weights.rename(weights.with_name("pytorch_model.bin"))
    with pytest.raises(FileNotFoundError, match="save them as safetensors"):
        load(weights.parent)


@pytest.mark.parametrize(
    ("error", "message"), [("GatedRepoError", "is gated"), ("RepositoryNotFoundError", "spelling")]
)
def test_a_gated_or_missing_model_says_what_to_do(error, message):
    from huggingface_hub import errors

    failure = getattr(errors, error)("No.", response=mock.Mock(headers={}))
    download = mock.patch("huggingface_hub.snapshot_download", side_effect=failure)
    with download, pytest.raises(OSError, match=f"{message}.*hf auth login"):
        load("some/model")


def test_a_cached_copy_that_lacks_an_unneeded_file_loads_offline():
    from huggingface_hub import errors

    failure = errors.IncompleteSnapshotError("It lacks all_results.json.", str(MODELS / "llama"))
    with mock.patch("huggingface_hub.snapshot_download", side_effect=failure):
        np.testing.assert_allclose(logits_of(load("some/model")), EXPECTED["llama"], atol=1e-4)


@pytest.mark.parametrize("setting", [{"use_dora": True}, {"rank_pattern": {"v_proj": 4}}])
def test_an_adapter_that_is_not_plain_is_refused(tmp_path, setting):
    adapter = edited(tmp_path, "adapter", file="adapter_config.json", **setting)
    with pytest.raises(ValueError, match=next(iter(setting))):
        load(MODELS / "llama", adapter=adapter)


def test_a_target_that_names_no_layer_is_refused():
    with pytest.raises(ValueError, match=r"'query'.*q_proj"):
        load(MODELS / "llama", lora=LoRA(2, targets=["v_proj", "query"]))


BATCH = {"tokens": np.tile(TOKENS, (4, 1)), "loss_mask": np.ones((8, 12), bool)}


@pytest.mark.slow
def test_new_adapters_change_nothing_and_are_all_that_trains_on_a_bfloat16_base():
    model = load(MODELS / "qwen3", dtype=jnp.bfloat16, lora=LoRA(2), remat=True)
    np.testing.assert_allclose(logits_of(model), EXPECTED["qwen3"], atol=0.25)
    before = snapshot(model)
    metrics = train(SFTEngine(model, optax.adam(0.02)), [BATCH] * 5)
    changed = {k for k, x in snapshot(model).items() if not np.array_equal(x, before[k])}
    assert changed == set(snapshot(model, nnx.LoRAParam)) and len(changed) == 14
    assert metrics[-1].loss < metrics[0].loss and model.embed_tokens.dtype == jnp.bfloat16


@pytest.mark.parametrize("axes", [{"data": 8}, {"data": 4, "model": 2}])
@pytest.mark.slow
def test_a_model_goes_straight_onto_a_mesh_and_trains_there_as_on_one_device(axes):
    mesh = make_mesh(jax.sharding.AxisType.Explicit, **axes)
    split, whole = tuned(mesh=mesh), tuned()
    weight = split.layers.mlp.up_proj.weight
    for model in split, whole:
        train(SFTEngine(model, optax.sgd(0.1)), [BATCH] * 2)
    assert weight[...].addressable_shards[0].data.size == weight.size // 8
    assert_close(snapshot(split), snapshot(whole), 1e-4)


@pytest.mark.slow
def test_a_float16_model_trains_and_samples():
    model = load(MODELS / "llama", dtype=jnp.float16, lora=LoRA(2))
    np.testing.assert_allclose(logits_of(model), EXPECTED["llama"], atol=0.05)
    metrics = train(SFTEngine(model, optax.adam(0.02)), [BATCH] * 12)
    assert metrics[-1].loss < metrics[0].loss
    assert generate(model, [[1]], max_tokens=3, key=jax.random.key(0), stop=[]).logprobs.max() < 0
