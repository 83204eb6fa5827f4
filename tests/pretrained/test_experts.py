"""Experts drop no token, cost little more than the chosen ones, and are kept in balance."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from safetensors.numpy import load_file

from cards import products
from helpers import assert_close, make_mesh, snapshot, train
from maxengine.post_training import SFTEngine
from maxengine.pretrained import LoRA, load
from maxengine.pretrained.model import device, experts
from maxengine.pretrained.model.files import pieces_of
from maxengine.pretrained.model.lora import attach
from maxengine.pretrained.model.parts import Parts
from tiny import EXPECTED, MODELS, TOKENS, edited, logits_of, tuned

BATCH = {"tokens": TOKENS, "loss_mask": TOKENS > 0}


def make_experts(count):
    rng = np.random.default_rng(0)
    parts = Parts(lambda tensor: jnp.float32(rng.normal(0, 0.3, tensor.shape)), 0, 0, ())
    return experts.Experts(parts, count, 8, 4, "silu")


def through_every_expert(module, x, chosen, weights):
    gate, up = jnp.split(jnp.einsum("rti,eoi->rteo", x, module.gate_up_proj.merged()), 2, -1)
    each = jnp.einsum("rtei,eoi->rteo", jax.nn.silu(gate) * up, module.down_proj.merged())
    return jnp.einsum("rtk,rtke,rteo->rto", weights, jax.nn.one_hot(chosen, each.shape[2]), each)


@pytest.mark.parametrize("tiles_in_a_step", [3, pytest.param(99, marks=pytest.mark.slow)])
def test_results_and_gradients_are_right_however_uneven_the_routing(tiles_in_a_step, monkeypatch):
    monkeypatch.setattr(device, "is_cpu", lambda: False)
    monkeypatch.setattr(experts, "_WEIGHTS_IN_A_STEP", 64 * tiles_in_a_step)
    module, rng = make_experts(5), np.random.default_rng(1)
    x, weights = rng.normal(size=(2, 23, 8)), rng.random((2, 23, 2))

    def with_gradients(fn):
        def run(chosen):
            result, pull_back = jax.vjp(lambda m, x, w: fn(m, x, chosen, w), module, x, weights)
            return jax.tree.leaves((result, pull_back(jnp.cos(result))))

        return jax.jit(run)

    ours, reference = map(with_gradients, (experts.Experts.__call__, through_every_expert))
    for bias in [0, 0, 0, 0, 0], [0, 0, 0, 9, 9], [1, 0, -9, 0, 9]:
        chosen = np.argsort(rng.normal(size=(2, 23, 5)) + bias)[..., -2:]
        for found, wanted in zip(ours(chosen), reference(chosen), strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-4)


@pytest.mark.parametrize("tokens", [1, 300, 8192])
def test_at_worst_the_products_are_half_as_many_again_as_the_chosen_experts_need(tokens):
    routing = np.zeros((1, tokens, 4), int), np.zeros((1, tokens, 4))
    traced = jax.make_jaxpr(lambda x, *y: x(*y))(
        make_experts(64), np.ones((1, tokens, 8)), *routing
    )
    assert 1 <= products(traced.jaxpr).total() / (2 * tokens * 4 * 3 * 8 * 4) <= 1.5


@pytest.mark.parametrize(
    "mesh", [None, pytest.param({"data": 2, "model": 2}, marks=pytest.mark.slow)]
)
def test_the_grouped_product_is_right_with_adapters_however_uneven_the_routing(mesh, monkeypatch):
    monkeypatch.setattr(experts, "_has_kernel", lambda *_: True)
    module, rng = make_experts(5), np.random.default_rng(1)
    for layer in module.gate_up_proj, module.down_proj:
        _, outputs, inputs = layer.weight.shape
        attach(
            layer,
            *(jnp.float32(rng.normal(0, 0.3, x)) for x in [(5, 2, inputs), (5, outputs, 2)]),
            2,
        )
    x, weights = rng.normal(size=(2, 50, 8)), rng.random((2, 50, 2))

    def with_gradients(fn, chosen):
        result, pull_back = jax.vjp(lambda m, x, w: fn(m, x, chosen, w), module, x, weights)
        return jax.tree.leaves((result, pull_back(jnp.cos(result))))

    run = jax.jit(with_gradients, static_argnums=0)
    for bias in [0, 0, 0, 0, 0], [0, 0, 0, 9, 9], [1, 0, -9, 0, 9]:
        chosen = np.argsort(rng.normal(size=(2, 50, 5)) + bias)[..., -2:]
        with jax.set_mesh(mesh and make_mesh(**mesh)):
            found = run(experts.Experts.__call__, chosen)
        for ours, wanted in zip(found, run(through_every_expert, chosen), strict=True):
            np.testing.assert_allclose(ours, wanted, atol=2e-4, rtol=1e-4)


def adapted(name, targets):
    layers = load(MODELS / name, lora=LoRA(2, targets=targets)).linear_layers()
    return {x.name.partition("{}.")[2] for x in layers if x.node.lora_A is not None}


def test_lora_leaves_routers_and_experts_alone_unless_it_names_them():
    shared = {f"mlp.shared_expert.{x}_proj" for x in ("gate", "up", "down")}
    assert {x for x in adapted("qwen3_5_moe", None) if "mlp" in x} == shared
    assert adapted("qwen3_5_moe", ["gate_proj", "up_proj", "down_proj"]) == shared
    both = {"experts.gate_up_proj", "experts.down_proj"}
    assert adapted("gemma4_moe", ["experts", "router.proj"]) == {*both, "router.proj"}
    with pytest.raises(ValueError, match=r"'gate_up_proj'.*'experts'"):
        adapted("qwen3_moe", ["gate_up_proj"])


def test_stacked_experts_load_as_separate_ones_do(tmp_path):
    tensors, changes = load_file(MODELS / "qwen3_moe" / "model.safetensors"), {}
    for name in (
        f"model.layers.{i}.mlp.experts.{x}_proj" for i in (1, 2) for x in ("gate_up", "down")
    ):
        pieces = pieces_of(name, 6)
        changes[name] = np.array([np.concatenate([tensors[x] for x in each]) for each in pieces])
        changes |= dict.fromkeys(np.ravel(pieces).tolist())
    model = load(edited(tmp_path, "qwen3_moe", tensors=changes))
    np.testing.assert_allclose(logits_of(model), EXPECTED["qwen3_moe"], atol=1e-4)


@pytest.mark.slow
def test_only_trained_routers_are_balanced_and_padding_does_not_count():
    def evaluated(batch, targets=("gate",)):
        model = load(MODELS / "qwen3_moe", lora=LoRA(2, targets=targets))
        return SFTEngine(model, optax.sgd(0), check_model=False).eval_step(batch).to_dict()

    frozen, plain = evaluated(BATCH, None), evaluated(BATCH)
    assert "balancing_loss" not in frozen and plain["balancing_loss"] > 2
    assert plain["loss"] == pytest.approx(frozen["loss"] + 0.5 * plain["balancing_loss"])
    np.testing.assert_allclose(plain["expert_load"].sum(axis=1), [2, 2], rtol=1e-6)
    assert plain["busiest_expert"] == pytest.approx(3 * plain["expert_load"].max(axis=1).mean())
    # As `pad` marks it, and then with negative ids.
    longer = {
        key: np.pad(x, [(0, 0), (0, 9)])
        for key, x in (BATCH | {"segment_ids": TOKENS * 0 + 1}).items()
    }
    longer["tokens"][:, -4:], longer["segment_ids"][:, -4:] = -100, 1
    assert_close(evaluated(longer), plain, 1e-5)


@pytest.mark.slow
def test_a_balancing_loss_that_would_be_lost_is_refused():
    class UnderCheckpoint(SFTEngine):
        def loss(self, model, batch):
            return jax.checkpoint(lambda x: model(x).mean())(batch["tokens"])

    engine = UnderCheckpoint(load(MODELS / "qwen3_moe"), optax.sgd(0), check_model=False)
    with pytest.raises(ValueError, match="balancing_weight = 0"):
        engine.eval_step(BATCH)
    engine.model.balancing_weight = 0
    assert engine.eval_step(BATCH).loss == pytest.approx(EXPECTED["qwen3_moe"].mean(), abs=1e-5)


@pytest.mark.slow
def test_gradients_that_are_reduced_once_are_those_of_one_device():
    batch, results = {key: np.tile(x, (2, 1)) for key, x in BATCH.items()}, []
    for options in {}, {"mesh": make_mesh(data=2), "reduce_once": True, "num_microbatches": 2}:
        model = tuned("qwen3_5_moe", ["all-linear", "experts"])
        train(SFTEngine(model, optax.sgd(0.1), check_model=False, **options), [batch])
        results.append(snapshot(model, nnx.LoRAParam))
    assert_close(*results, 1e-4)
