"""Gradients in bfloat16 are float32's, however many tokens they are summed over."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import gradients
import small
from helpers import make_mesh
from maxengine.pretrained import load
from maxengine.pretrained.model import recurrence, tiles
from tiny import MODELS, TOKENS


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gemma4", "gemma4_moe", "qwen3_5_moe"])
def test_every_tensors_gradient_is_within_2_percent_on_16384_tokens(tmp_path, family):
    """These have every kind of layer. `make bench-gradients` measures all families."""
    folder = small.written(family, tmp_path, **small.ALL_EXPERTS)
    for error, name in gradients.errors(folder, 16_384):
        # The gradient of the keys' bias nearly cancels. It is off by 1.0% to 2.1%, by the compiler.
        assert error < (0.025 if name.endswith("k_proj.bias") else 0.02), name


@pytest.mark.parametrize("on_a_mesh", [False, True])
def test_an_embeddings_gradient_counts_each_token(on_a_mesh):
    mesh = make_mesh(data=2) if on_a_mesh else None
    model, ids = load(MODELS / "llama", dtype="bfloat16", mesh=mesh), np.zeros((8, 512), int)
    ids[:, ::4] = np.arange(8)[:, None] + 1
    with jax.set_mesh(mesh):
        found = jax.jit(nnx.grad(lambda x: x.embed(ids)[0].astype("f4").sum()))(model)
    counts = np.bincount(ids.ravel(), minlength=40)
    np.testing.assert_array_equal(np.float32(found["embed_tokens"][...])[:, 0], counts)


def test_a_weights_gradient_counts_each_tile():
    def total(weight):
        x = jnp.ones((1, 2048, 1), "bfloat16")
        return tiles.map_tiles(2, lambda tile: tile @ weight, x).astype("f4").sum()

    assert jax.jit(jax.grad(total))(jnp.ones((1, 1), "bfloat16")).item() == 2048


def products_in(model):
    """Returns the text of each product in the model's forward and backward passes."""
    lowered = jax.jit(nnx.grad(lambda x: x(TOKENS).sum())).lower(model)
    return re.findall(r"stablehlo.dot_general.*", lowered.as_text())


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_short_rows_ask_for_no_product_that_a_t4_lacks(dtype):
    products = products_in(load(MODELS / "llama", dtype=dtype))
    assert products and not [x for x in products if "algorithm" in x]


def delta_rule_inputs(dtype):
    rng, shape = np.random.default_rng(0), (1, 256, 2)
    heads = (jnp.asarray(rng.normal(size=(*shape, 32)), dtype) for _ in range(3))
    gates = -rng.uniform(0, 0.05, shape), rng.uniform(0, 1, shape)
    return recurrence.Tokens(*heads, *map(jnp.float32, gates))


def delta_rule(tokens):
    order = recurrence.Order.of_texts(jnp.ones(tokens.rate.shape[:2], bool))
    return recurrence.delta_rule(tokens, order, None)


@pytest.mark.parametrize(("dtype", "precision"), [("bfloat16", "HIGH"), ("float32", "HIGHEST")])
def test_each_product_of_the_delta_rule_names_its_precision(dtype, precision):
    with jax.default_matmul_precision("bfloat16"):
        program = jax.jit(jax.grad(lambda x: delta_rule(x)[0].astype("f4").sum()))
        text = program.lower(delta_rule_inputs(dtype)).as_text()
    products = re.findall(r"stablehlo.dot_general.*", text)
    assert products and all(f"precision = [{precision}, {precision}]" in x for x in products)


@pytest.mark.slow
def test_in_tf32_the_delta_rules_state_is_nearer_than_one_rounding_to_bfloat16(monkeypatch):
    """A CPU has no TF32, so its operands are rounded to 10 bits here."""

    def in_tf32(product, *inputs, **options):
        rounded = (x if isinstance(x, str) else jax.lax.reduce_precision(x, 8, 10) for x in inputs)
        return product(*rounded, **options)

    tokens = delta_rule_inputs("bfloat16")
    _, key, value, log_decay, rate = (np.asarray(x[0], np.float64) for x in tokens)
    key, expected = key / np.linalg.norm(key, axis=-1, keepdims=True), np.zeros((2, 32, 32))
    for k, v, a, b in zip(key, value, np.exp(log_decay), rate, strict=True):
        expected *= a[:, None, None]
        errors = b[:, None] * (v - np.einsum("hk,hkv->hv", k, expected))
        expected += k[:, :, None] * errors[:, None]
    for name in "matmul", "einsum":
        monkeypatch.setattr(jnp, name, functools.partial(in_tf32, getattr(jnp, name)))
    error = np.linalg.norm(delta_rule(tokens)[1][0] - expected) / np.linalg.norm(expected)
    assert 1e-5 < error < 2**-10


def test_tiles_make_no_float32_copy_of_a_frozen_weight():
    def total(x, weight):
        return tiles.map_tiles(64, lambda x: jnp.tanh(x @ weight), x).sum()

    inputs = (jnp.ones(shape, jnp.bfloat16) for shape in [(1, 256, 24), (24, 40)])
    lines = jax.jit(jax.grad(total)).lower(*inputs).as_text().splitlines()
    barriers = [line for line in lines if "optimization_barrier" in line]
    assert "24x40xbf16" in str(barriers) and "24x40xf32" not in str(barriers)
