"""An optimizer treats a loaded model's layers as it treats the exported, separate tensors."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from safetensors.numpy import load_file

import small
from helpers import assert_same_bits, make_mesh, snapshot
from maxengine import CheckpointError, Engine
from maxengine.post_training import SFTEngine
from maxengine.pretrained import LoRA, export, load
from tiny import MODELS, TOKENS, tuned

ROWS = {"tokens": TOKENS, "loss_mask": TOKENS > 0}


def matrices(params):
    return jax.tree.map(lambda x: x.ndim > 1, params)


OPTIMIZERS = {
    "muon": optax.contrib.muon(0.02),
    "adafactor": optax.adafactor(0.02, min_dim_size_to_factor=2),
    "lamb": optax.lamb(0.02, weight_decay=0.1),
    "masked": optax.adamw(0.02, weight_decay=2.0, mask=matrices),
    "clipped and warmed up": optax.chain(
        optax.clip_by_global_norm(0.01), optax.lamb(optax.linear_schedule(0, 0.02, 1))
    ),
    "accumulated": optax.MultiSteps(optax.lamb(0.02), 3),
    "masked by size": optax.adamw(
        0.02, weight_decay=2.0, mask=lambda params: jax.tree.map(lambda x: x.size > 16, params)
    ),
    "decayed late": optax.inject_hyperparams(optax.adamw, static_args="mask")(
        0.02, weight_decay=lambda step: 2.0 * (step > 1), mask=matrices
    ),
}


def loss(model, batch):
    """Each weight's gradient is a function of its own value, so it needs no other model."""
    return sum(jnp.sin(3 * x).sum() for x in jax.tree.leaves(nnx.state(model, nnx.Param)))


def exported(model, folder):
    export(model, folder)
    [path] = folder.glob("*.safetensors")
    return load_file(path)


def check_against_optax(folder, model, tx, reference=None, holder=lambda model: model, **options):
    tensors = exported(model, folder)
    engine, reference = Engine(holder(model), tx, loss, **options), reference or tx
    expected = {
        name: x for name, x in tensors.items() if "visual" not in name and "mtp" not in name
    }
    state, update = reference.init(expected), jax.jit(reference.update)
    for _ in range(3):
        engine.train_step(np.ones(8))
        grads = jax.tree.map(lambda x: 3 * jnp.cos(3 * x), expected)
        updates, state = update(grads, state, expected)
        expected = optax.apply_updates(expected, updates)
    found = exported(model, folder)
    for name, x in expected.items():
        assert abs(x - tensors[name]).max() > 1e-4, name
        np.testing.assert_allclose(found[name], x, atol=2e-5, err_msg=name)


@pytest.mark.parametrize(
    ("name", "has_adapters"),
    [
        pytest.param(name, x, marks=[] if (name, x) == ("masked", False) else [pytest.mark.slow])
        for name in OPTIMIZERS
        for x in (False, True)
    ],
)
def test_the_update_is_optaxs_on_the_exported_tensors(tmp_path, name, has_adapters):
    model = tuned("qwen2") if has_adapters else load(MODELS / "qwen2")
    check_against_optax(tmp_path, model, OPTIMIZERS[name])


@pytest.mark.slow
def test_several_stacks_inside_another_model_on_a_mesh(tmp_path):
    model = load(MODELS / "qwen3_5", mesh=make_mesh(data=2, model=2))
    options = {"holder": lambda x: nnx.Dict(lm=x), "strategy": "zero1"}
    check_against_optax(tmp_path, model, OPTIMIZERS["lamb"], **options)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tree", "function"])
def test_a_mask_by_name_still_selects_its_tensors(tmp_path, kind):
    def by_path(params):
        return jax.tree.map_with_path(lambda path, _: path[-1].key != "bias", params)

    def by_name(tensors):
        return {name: not name.endswith("bias") for name in tensors}

    model = load(MODELS / "qwen2")
    mask = by_path if kind == "function" else by_path(nnx.as_pure(nnx.state(model, nnx.Param)))
    ours, theirs = (optax.lamb(0.02, weight_decay=2.0, mask=x) for x in (mask, by_name))
    check_against_optax(tmp_path, model, ours, theirs)


@pytest.mark.slow
def test_labels_may_choose_any_of_the_layers(tmp_path):
    def label(path, _):
        return "train" if "['layers'][2]" in jax.tree_util.keystr(path) else "keep"

    parts = {"train": optax.sgd(0.1), "keep": optax.set_to_zero()}
    tx = optax.partition(parts, lambda params: jax.tree.map_with_path(label, params))
    model = load(small.written("qwen3", tmp_path, num_hidden_layers=4), dtype="float32")
    before = np.array(model.layers.mlp.up_proj.weight[...])
    Engine(model, tx, loss).train_step(np.ones(8))
    moved = (model.layers.mlp.up_proj.weight[...] != before).any(axis=(1, 2))
    assert moved.tolist() == [False, False, True, False]


def test_a_checkpoint_of_another_optimizer_is_still_refused(tmp_path):
    Engine(load(MODELS / "llama"), optax.sgd(0.1), loss).save(tmp_path)
    with pytest.raises(CheckpointError, match="as they were saved"):
        Engine(load(MODELS / "llama"), optax.lars(0.1), loss).restore(tmp_path)


@pytest.mark.slow
def test_an_elementwise_optimizer_is_used_as_it_is():
    model = load(MODELS / "qwen2")
    labels = jax.tree.map(lambda _: "all", nnx.as_pure(nnx.state(model, nnx.Param)))
    clipped = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1))
    by_tensor = optax.chain(optax.adam(0.1), optax.clip_by_block_rms(1e9))
    assert SFTEngine(model, by_tensor).optimizer.tx is not by_tensor
    for tx in clipped, optax.partition({"all": clipped}, labels), optax.MultiSteps(clipped, 4):
        assert SFTEngine(model, tx).optimizer.tx is tx


@pytest.mark.slow
def test_muon_is_planned_saved_and_resumed(tmp_path):
    def build():
        return SFTEngine(load(MODELS / "llama", lora=LoRA(2)), OPTIMIZERS["muon"])

    assert nnx.eval_shape(build).memory_report(ROWS)["optimizer_state"] > 0
    first, second = build(), build()
    first.train_step(ROWS)
    first.save(tmp_path)
    second.restore(tmp_path)
    for engine in first, second:
        engine.train_step(ROWS)
    assert_same_bits(snapshot(second), snapshot(first))


@pytest.mark.slow
def test_half_precision_moments_are_still_rounded_stochastically():
    """At this decay, a moment that is rounded to the nearest would never move."""
    tx = optax.chain(optax.adam(0.1, b1=0.999, mu_dtype="bfloat16"), optax.scale_by_trust_ratio())
    engine = Engine(
        load(MODELS / "llama", dtype="bfloat16"), tx, lambda model, _: 0 * loss(model, _)
    )
    moment = engine.optimizer.opt_state[0][0].mu["layers"]["mlp"]["up_proj"]["weight"]
    moment[...] = jnp.ones_like(moment[...])
    engine.train_steps(np.ones((50, 1)))
    assert engine.optimizer.tx is not tx
    assert np.float32(moment[...]).mean() == pytest.approx(0.999**50, abs=0.005)
