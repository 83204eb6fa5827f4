"""A base in fp8 multiplies rounded activations, and gives those numbers on every device."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import pytest
from flax import nnx

import small
from helpers import make_mesh
from maxengine.post_training import SFTEngine, token_logprobs
from maxengine.pretrained import LoRA, export, generate, load
from maxengine.pretrained.model import linear, products, quantized
from maxengine.pretrained.model.linear import Linear, project


def rounded(x):
    """Rounds each row to fp8, with its largest magnitude at 448."""
    scales = np.abs(x).max(axis=1, keepdims=True) / np.float32(448)
    return np.float64((x / scales).astype(ml_dtypes.float8_e4m3fn)) * scales


@pytest.mark.parametrize("is_native", [False, True])
def test_results_and_gradients_are_those_of_the_rounded_numbers(is_native, monkeypatch):
    monkeypatch.setattr(type(products.FP8_PRODUCT), "passes", lambda *_: is_native)
    rng = np.random.default_rng(0)
    x, weight, slopes = (rng.normal(size=s).astype("f4") for s in [(9, 64), (32, 64), (9, 32)])
    x *= np.float32(10.0) ** np.arange(-4, 5, dtype="f4")[:, None]
    packed = map(jnp.asarray, quantized.pack("fp8", weight, 1))
    layer = Linear(quantized.QuantizedWeight("fp8", jnp.float32, *packed))
    result, pull_back = jax.vjp(jax.jit(layer), x)
    expected = rounded(x) @ rounded(weight).T
    np.testing.assert_allclose(result / x[:, :1], expected / x[:, :1], rtol=1e-3, atol=1e-3)
    scales = np.abs(weight).max(axis=1) / 448
    expected = rounded(slopes * scales) @ (rounded(weight) / scales[:, None])
    np.testing.assert_allclose(pull_back(slopes)[0], expected, atol=1e-4)
    assert not layer(jnp.zeros((2, 64))).any()


def test_joined_layers_give_what_each_does_alone(tmp_path, monkeypatch):
    model = load(small.written("qwen2", tmp_path), quantize="fp8", lora=LoRA(2), dtype="float32")
    mixer = jax.tree.map(lambda x: x[0], model.layers.self_attn)
    mixer.k_proj.lora_B[...] += 0.1
    layers, x = (mixer.q_proj, mixer.k_proj), np.random.default_rng(0).normal(size=(8, 64))
    apart = project(jnp.asarray(x), *layers)
    monkeypatch.setattr(linear, "_FEWEST_TO_JOIN", 1)
    for found, expected in zip(project(jnp.asarray(x), *layers), apart, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("axes", [{"data": 4}, {"data": 2, "model": 2}])
def test_a_mesh_splits_the_same_codes(tmp_path, axes):
    folder, mesh = small.written("qwen3_moe", tmp_path), make_mesh(**axes)
    alone, split = (load(folder, quantize="fp8", mesh=x) for x in (None, mesh))
    planned = nnx.eval_shape(lambda: load(folder, quantize="fp8", mesh=mesh))
    for one, many, shape in zip(
        *map(jax.tree.leaves, map(nnx.state, (alone, split, planned))), strict=True
    ):
        np.testing.assert_array_equal(one, many)
        assert shape.sharding.shard_shape(one.shape) == many.sharding.shard_shape(one.shape)
    codes = split.layers.self_attn.q_proj.weight.codes[...]
    assert codes.addressable_shards[0].data.size == codes.size // 4


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe"])
def test_it_trains_samples_and_is_exported(tmp_path, family):
    model = load(small.written(family, tmp_path), quantize="fp8", lora=LoRA(4))
    engine, ids = SFTEngine(model, optax.adam(0.01)), np.arange(1200).reshape(2, 600) % 23
    losses = [engine.train_step({"tokens": ids, "loss_mask": ids >= 0}).loss for _ in range(10)]
    assert losses[-1] < losses[0] - 0.15
    samples = generate(model, [[3, 4, 5]], max_tokens=8, stop=[], key=jax.random.key(0))
    rows = np.concatenate([[[3, 4, 5]], samples.tokens[0]], axis=1)
    expected = token_logprobs(model(rows), rows)
    np.testing.assert_allclose(samples.logprobs[0], expected[:, 3:], atol=0.05)
    export(model, tmp_path / "adapter")
    again = load(tmp_path / "adapter")
    assert again.quantize == "fp8"
    np.testing.assert_array_equal(again(rows), model(rows))
