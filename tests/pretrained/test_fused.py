"""A GPU's fused paths give the portable paths' results, and are used only once they have."""

import logging
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from gpu import fused_paths, like_cudnn

import small
from forests import random_parents
from helpers import make_mesh
from maxengine.post_training import Forest, SFTEngine
from maxengine.pretrained import LoRA, load
from maxengine.pretrained.model import device, grouped, products, recurrence, remat, trials
from maxengine.pretrained.model.attention import cudnn, fused
from maxengine.pretrained.model.attention.cudnn import Cudnn
from maxengine.pretrained.model.attention.flash import Flash
from maxengine.pretrained.model.linear import Linear, project
from maxengine.pretrained.model.lora import attach

BFLOAT16 = jnp.dtype(jnp.bfloat16)


def gradients(folder, rows=2, targets=None, **options):
    """Returns the loss and the adapters' gradients, on rows of trees."""
    model, rng = load(folder, lora=LoRA(4, targets=targets), **options), np.random.default_rng(0)
    for *_, layer in model.linear_layers():
        if layer.lora_B is not None:
            layer.lora_B[...] += rng.normal(0, 0.02, layer.lora_B.shape).astype("f4")
    zeros = optax.tree.zeros_like
    keeping = optax.GradientTransformation(zeros, lambda grads, *_: (zeros(grads), grads))
    engine, ids = SFTEngine(model, keeping, check_model=False), rng.integers(200, size=(rows, 300))
    parents = np.stack([random_parents(rng, 300, 0.01) for _ in range(rows)])
    loss = engine.train_step({"tokens": ids, "loss_mask": ids > 9, "parents": parents}).loss
    return [
        np.float64(x) for x in (loss, *jax.tree.leaves(nnx.as_pure(engine.optimizer.opt_state)))
    ]


def largest_error(found, expected):
    pairs = zip(found, expected, strict=True)
    return max(np.linalg.norm(x - y) / np.linalg.norm(y) for x, y in pairs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "quantize", "keeps", "mesh"),
    [
        ("llama", None, "products", None),
        ("qwen2", "nf4", "mixed", {"data": 2, "fsdp": 2}),
        ("gemma4", "int8", "everything", None),
        ("gemma4_moe", None, "inputs", {"data": 2}),
        ("gpt_oss", "nf4", "mixed", {"data": 2}),
        ("qwen3_5_moe", "nf4", "products", None),
        ("qwen3_moe", None, "offload", {"data": 2, "model": 2}),
    ],
)
def test_a_model_on_every_fused_path_has_the_gradients_of_float32(
    tmp_path, family, quantize, keeps, mesh
):
    has_experts = family.endswith(("moe", "oss"))
    folder = small.written(family, tmp_path, **(small.ALL_EXPERTS if has_experts else {}))
    options = {
        "quantize": quantize,
        "rows": 4,
        "targets": ["all-linear", *["experts"] * has_experts],
    }
    expected = gradients(folder, dtype="float32", **options)
    plan = remat.Plan(keeps, tile=int(keeps == "offload"))
    with fused_paths() as taken, mock.patch.object(remat, "choose", lambda *_: plan):
        found = gradients(folder, mesh=mesh and make_mesh(**mesh), **options)
    error = largest_error(found, expected)  # Gemma 4 is off by more on the portable paths too.
    assert error < 0.03 or error < 1.3 * largest_error(gradients(folder, **options), expected)
    wanted = [fused.FLASH, fused.CUDNN, *[recurrence.AT_ONCE] * ("3_5" in family)]
    if "model" not in (mesh or {}):
        wanted += [products.JOINED, *[grouped.GROUPED] * has_experts]
    assert taken == {x.name for x in wanted}


def test_joined_layers_give_what_each_does_alone():
    rng = np.random.default_rng(0)

    def draw(*shape, dtype="bfloat16"):
        return jnp.asarray(rng.normal(size=shape), dtype)

    layers = [
        Linear(nnx.Param(draw(x, 24)), nnx.Param(draw(x)) if x == 8 else None) for x in (16, 8, 4)
    ]
    for layer, rank in (layers[0], 3), (layers[2], 5):
        attach(
            layer, draw(rank, 24, dtype="f4"), draw(layer.weight.shape[0], rank, dtype="f4"), 0.5
        )

    def plain(layers, x):
        biases = (0 if each.bias is None else jnp.float32(each.bias[...]) for each in layers)
        return [jnp.bfloat16(x @ y.merged().T + z) for y, z in zip(layers, biases, strict=True)]

    with fused_paths() as taken:
        assert (
            trials.largest_error(lambda x, y: project(y, *x), plain, layers, draw(2, 20, 24)) < 0.01
        )
    assert taken == {products.JOINED.name}


def test_in_one_product_a_change_far_below_the_rounding_of_bfloat16_shows_on_average():
    x = jnp.asarray(np.random.default_rng(0).uniform(1, 2, (4000, 8)), jnp.bfloat16)
    layer = Linear(nnx.Param(jnp.full((1, 8), 0.125, jnp.bfloat16)))
    before = np.float64(layer(x + x / 3))
    attach(layer, jnp.full((1, 8), 0.125), jnp.full((1, 1), 1e-3), 1.0)
    with fused_paths():
        assert np.mean(np.float64(layer(x + x / 3)) / before - 1) == pytest.approx(1e-3, rel=0.5)


@pytest.mark.parametrize("gibibytes", [1, pytest.param(0.005, marks=pytest.mark.slow)])
def test_the_delta_rule_at_once_is_that_of_one_chunk_after_another(gibibytes, monkeypatch):
    monkeypatch.setattr(device, "memory", lambda: int(gibibytes * 2**30))
    rng = np.random.default_rng(0)
    parents = np.stack([random_parents(rng, 500, 0.01) for _ in range(2)])
    order = recurrence.Order.of(Forest.of(parents, parents < -1, parents, None, levels=4)[0])
    heads = trials.normal("f4", *[(2, 500, x, 8) for x in (1, 1, 2)])
    gates = (jnp.float32(rng.uniform(*x, (2, 500, 2))) for x in ((-0.02, 0), (0, 0.3)))
    inputs = recurrence.Tokens(*heads, *gates), *trials.normal("f4", (2, 2, 8, 8))
    paths = (
        lambda tokens, memory, x=x: recurrence.delta_rule(tokens, order, memory, at_once=x)
        for x in (True, False)
    )
    assert trials.largest_error(*paths, *inputs) < 1e-4


@pytest.fixture
def on_a_card(monkeypatch):
    """Trials run on the CPU, as if it were a GPU."""
    monkeypatch.setattr(trials, "device", mock.Mock(wraps=device, platform=lambda: "gpu"))
    yield
    trials._fault_on.cache_clear()
    trials._warn_once.cache_clear()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trial", "sizes"),
    [
        *((fused.CUDNN, (Cudnn(x), BFLOAT16, 2, 1, 8)) for x in (False, True)),
        (fused.FLASH, (Flash(64), BFLOAT16, 2, 1, 80)),
        (products.JOINED, (BFLOAT16,)),
        (products.FP8_PRODUCT, (BFLOAT16,)),
        (grouped.GROUPED, (BFLOAT16, 16)),
        (recurrence.AT_ONCE, (BFLOAT16,)),
    ],
    ids=lambda x: getattr(x, "name", ""),
)
def test_a_sound_path_passes_its_trial_with_room_to_spare(trial, sizes):
    with mock.patch.object(cudnn, "kernel", like_cudnn):
        assert trial.error(*sizes) < trials.TOLERANCE / 2


def test_a_path_is_used_only_if_its_gradients_are_right_too(on_a_card, warnings_of):
    def trial(path):
        return trials.Trial("Sine", lambda: trials.largest_error(path, jnp.sin, jnp.arange(3.0)))

    right, wrong = trial(jnp.sin), trial(lambda x: jnp.sin(jax.lax.stop_gradient(x)))
    assert jax.jit(lambda: right.passes() and 1)() == 1  # It is tried while the step is traced.
    assert not wrong.passes() and not trial(lambda x: x * jnp.nan).passes()
    for _ in range(2):
        assert not wrong.passes_or_warns()
    [warning] = warnings_of()
    assert "Sine is not used" in warning and "its results are off by 1 " in warning


def test_a_card_with_no_kernel_gets_the_portable_attention_and_one_warning(
    on_a_card, warnings_of, caplog, monkeypatch
):
    caplog.set_level(logging.INFO, "maxengine")
    monkeypatch.setattr(Flash, "forward", mock.Mock(side_effect=ValueError("Needs Ampere.\nMore.")))
    heads = jax.ShapeDtypeStruct((1, 2048, 2, 8), BFLOAT16)
    assert fused.kernels_for(heads, heads) == fused.kernels_for(heads, heads) == ()
    [warning] = (x for x in warnings_of() if "much slower" in x)
    assert "ValueError: Needs Ampere." in warning and "cuDNN's attention is not used" in caplog.text


def test_float32_and_a_card_without_fp8_cores_are_warned_of(on_a_card, warnings_of, monkeypatch):
    heads = jax.ShapeDtypeStruct((1, 2048, 2, 8), jnp.float32)
    assert fused.kernels_for(heads, heads) == ()
    a100 = mock.Mock(local_device=lambda: mock.Mock(compute_capability="8.0"))
    monkeypatch.setattr(products, "device", a100)
    assert not products.FP8_PRODUCT.passes_or_warns(BFLOAT16)
    first, second = warnings_of()
    assert "in float32" in first and "no fp8 cores" in second
