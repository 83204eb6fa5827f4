"""Folders that are already quantised load to the values that their own libraries unpack."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from helpers import DATA, assert_same_bits, make_mesh, snapshot
from maxengine.pretrained import LoRA, export, load
from tiny import edited, logits_of

PACKED = DATA / "packed"


@pytest.mark.parametrize("name", ["nf4_double", "nf4_with_a_plain_layer", "fp8", "mxfp4"])
def test_the_values_are_those_that_bitsandbytes_or_transformers_unpacks(name, tmp_path):
    expected, model = dict(np.load(PACKED / name / "values.npz")), load(PACKED / name)
    assert model.quantize == ("nf4" if "nf4" in name else None)
    np.testing.assert_allclose(logits_of(model), expected.pop("logits"), atol=3e-4)
    export(model, tmp_path)
    written = load_file(tmp_path / "model.safetensors")
    assert written.keys() == expected.keys()
    for key, x in expected.items():
        np.testing.assert_allclose(written[key], x, rtol=1e-6, err_msg=key)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())


@pytest.mark.parametrize(
    ("name", "kind"), [("fp8", "nf4"), ("mxfp4", "nf4"), ("nf4_double", "int8")]
)
def test_a_folder_is_quantised_again_as_its_unpacked_copy_is_and_on_a_mesh(name, kind, tmp_path):
    export(load(PACKED / name), tmp_path)
    model = load(PACKED / name, quantize=kind, mesh=make_mesh(data=2, model=2))
    assert model.quantize == kind
    assert_same_bits(snapshot(model), snapshot(load(tmp_path, quantize=kind)))


def test_nf4_is_split_over_a_mesh_as_it_is():
    split = load(PACKED / "nf4_double", mesh=make_mesh(data=2, model=2))
    assert_same_bits(snapshot(split), snapshot(load(PACKED / "nf4_double")))


def test_an_adapter_of_pefts_finds_its_quantised_base(monkeypatch):
    monkeypatch.chdir(PACKED)
    model = load("adapter")
    np.testing.assert_allclose(logits_of(model), np.load("adapter/logits.npy"), atol=3e-4)
    assert model.quantize == "nf4"


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_an_adapter_gets_the_base_that_it_was_trained_on(quantize, tmp_path):
    model = load(PACKED / "nf4_with_a_plain_layer", lora=LoRA(2), quantize=quantize)
    assert hasattr(model.layers.mlp.up_proj.weight, "codes") == bool(quantize)
    export(model, tmp_path)
    assert_same_bits(snapshot(load(tmp_path)), snapshot(model))


def test_an_adapter_refuses_a_base_with_other_scales(tmp_path):
    export(load(PACKED / "mxfp4", lora=LoRA(2)), tmp_path / "adapter")
    other = shutil.copytree(PACKED / "mxfp4", tmp_path / "other")
    tensors = load_file(other / "model.safetensors")
    tensors["model.layers.1.mlp.experts.down_proj_scales"] += 1
    save_file(tensors, other / "model.safetensors")
    with pytest.raises(ValueError, match="holds other weights"):
        load(other, adapter=tmp_path / "adapter")


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "gptq", "bits": 4}, "gptq"),
        ({"quant_method": "compressed-tensors"}, "compressed-tensors"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "bitsandbytes int8"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes fp4"),
        ({"quant_method": "fp8", "weight_block_size": None}, "fp8 without blocks"),
    ],
)
def test_any_other_method_is_refused_before_the_weights_are_looked_for(tmp_path, settings, named):
    folder = edited(tmp_path, quantization_config=settings)
    (folder / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=f"quantised, as {named} by"):
        load(folder)


def test_blocks_of_another_size_than_the_config_says_are_refused(tmp_path):
    folder = shutil.copytree(PACKED / "fp8", tmp_path / "fp8")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"]["weight_block_size"] = [8, 8]
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="do not fit its shape"):
        load(folder)
