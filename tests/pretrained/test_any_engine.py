"""A loaded model is trained rightly by any engine, and no resume replaces it by another."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from safetensors.numpy import load_file

from helpers import (
    assert_close,
    assert_same_bits,
    files_in,
    make_mesh,
    saving,
    snapshot,
)
from maxengine import CheckpointError, Engine, Mean
from maxengine.callbacks import KeepBest
from maxengine.post_training import DistillEngine, SFTEngine, token_logprobs
from maxengine.pretrained import LoRA, chat_batches, export, load
from tiny import MODELS, PLAIN, TOKENS, edited, make_tokenizer, tuned

ROWS = {"tokens": TOKENS, "loss_mask": TOKENS > 0}
BASE = nnx.All(nnx.Param, nnx.Not(nnx.LoRAParam))
CHATS = [{"prompt": x, "completion": x} for x in "abcdef"]


def likelihood(model, batch):
    tokens = batch["tokens"]
    return Mean.of(-token_logprobs(model(tokens), tokens)[:, 1:])


class Likelihood(Engine):
    def loss(self, model, batch):
        return likelihood(model, batch)


@pytest.mark.parametrize("quantize", [None, pytest.param("nf4", marks=pytest.mark.slow)])
def test_a_subclass_of_engine_trains_only_the_adapters(tmp_path, quantize):
    model = tuned(quantize=quantize)
    base, adapters = snapshot(model, BASE), snapshot(model, nnx.LoRAParam)
    Likelihood(model, optax.adamw(0.1)).train_step(ROWS)
    assert_same_bits(snapshot(model, BASE), base)
    assert all((x != adapters[name]).any() for name, x in snapshot(model, nnx.LoRAParam).items())
    export(model, tmp_path)


def test_a_head_beside_the_model_is_trained_and_an_explicit_wrt_wins():
    def trained(**options):
        both = nnx.Dict(lm=tuned(), head=nnx.Linear(16, 2, rngs=nnx.Rngs(0)))
        engine = Engine(both, optax.sgd(0.1, 0.9), likelihood, **options)
        return {path[-1] for path, _ in nnx.to_flat_state(engine.optimizer.opt_state[0].trace)}

    assert trained() == {"lora_A", "lora_B", "kernel", "bias"}
    assert trained(wrt=nnx.Param) > trained()


def test_a_planned_model_has_the_same_frozen_base():
    engine = nnx.eval_shape(
        lambda: Likelihood(load(MODELS / "llama", lora=LoRA(2)), optax.sgd(0.1))
    )
    count = sum(x.size for x in jax.tree.leaves(nnx.state(engine.model, nnx.LoRAParam)))
    assert f"{count:,} trainable" in repr(engine)


def test_a_plain_engine_takes_the_models_mesh():
    model = tuned(mesh=make_mesh(data=2))
    assert Engine(nnx.Dict(lm=model), optax.sgd(0.1), likelihood).mesh == model.mesh


@pytest.mark.slow
def test_a_plain_engine_balances_the_routers_of_each_model_that_it_trains():
    def both_losses(models, batch):
        return likelihood(models.first, batch) + likelihood(models.second, batch).value

    models = nnx.Dict(first=load(MODELS / "qwen3_moe"), second=load(MODELS / "qwen3_moe"))
    Engine(models, optax.sgd(0.1), both_losses).train_step(ROWS)
    (reference := SFTEngine(load(MODELS / "qwen3_moe"), optax.sgd(0.1))).train_step(ROWS)
    for model in models.first, models.second:
        assert_close(snapshot(model), snapshot(reference.model))


@pytest.mark.parametrize("transform", [nnx.remat, nnx.jit])
def test_routers_are_not_left_unbalanced_under_a_transform_of_nnx(transform):
    engine = Engine(load(MODELS / "qwen3_moe"), optax.sgd(0.1), transform(likelihood))
    with pytest.raises(ValueError, match="balancing_weight = 0"):
        engine.lower(ROWS)
    engine.model.balancing_weight = 0
    assert "train_step" in engine.lower(ROWS).as_text()


def test_documents_that_are_numbered_from_0_all_count_towards_the_balance():
    engine = SFTEngine(load(MODELS / "qwen3_moe"), optax.sgd(0.1), check_model=False)
    segments = np.broadcast_to(np.arange(12) // 6, TOKENS.shape)
    positions = np.broadcast_to(np.arange(12) % 6, TOKENS.shape)
    losses = [
        engine.eval_step(ROWS | {"segment_ids": x, "positions": positions}).aux["balancing_loss"]
        for x in (segments, segments + 1)
    ]
    assert losses[0] == losses[1]


@pytest.mark.parametrize("kind", [Likelihood, pytest.param(SFTEngine, marks=pytest.mark.slow)])
def test_a_loop_of_ones_own_exports_the_tokenizer_that_made_its_batches(kind):
    model, tokenizer = (
        tuned(tokenizer=make_tokenizer()),
        make_tokenizer(PLAIN.replace(" B", "B") + " "),
    )
    engine = kind(model, optax.sgd(0.1))
    engine.train_step(next(iter(chat_batches(CHATS, tokenizer, length=16, rows=2))))
    assert model.tokenizer is tokenizer
    other = chat_batches(CHATS, make_tokenizer(alphabet="fedcbau \n"), length=16, rows=2)
    with pytest.raises(ValueError, match="no row for it"):
        kind(model, optax.sgd(0.1)).train_step(next(iter(other)))


def another_base(folder):
    name = "model.layers.1.mlp.up_proj.weight"
    return edited(folder, tensors={name: load_file(MODELS / "llama/model.safetensors")[name] + 1})


@pytest.mark.parametrize(
    "role", ["base", "whole model", pytest.param("teacher", marks=pytest.mark.slow)]
)
def test_a_resume_with_other_weights_of_the_same_shapes_is_refused(tmp_path, role):
    def build(folder):
        if role == "teacher":
            return DistillEngine(tuned(), optax.sgd(0.1), teacher=load(folder), check_model=False)
        return Likelihood(load(folder, lora=LoRA(2) if role == "base" else None), optax.sgd(0.1))

    build(MODELS / "llama").fit([ROWS] * 2, until_step=1, **saving(run := tmp_path / "run"))
    other, files = build(another_base(tmp_path)), files_in(run)
    before = snapshot(other)
    with pytest.raises(CheckpointError, match="give a new run a new directory"):
        other.fit([ROWS] * 2, **saving(run))
    assert_same_bits(snapshot(other), before)
    assert files_in(run) == files
    assert len(build(edited(tmp_path / "copy")).fit([ROWS] * 2, **saving(run))) == 2


@pytest.mark.slow
def test_a_script_that_exports_over_the_adapter_it_loads_can_be_extended(tmp_path):
    export(tuned(), adapter := tmp_path / "adapter")
    for until_step in 1, 2, 2, 3:
        engine = Likelihood(load(adapter), optax.sgd(0.1))
        engine.fit([ROWS] * 3, until_step=until_step, **saving(tmp_path / "run"))
        export(engine.model, adapter)
    (whole := Likelihood(tuned(), optax.sgd(0.1))).fit([ROWS] * 3)
    assert_close(snapshot(load(adapter)), snapshot(whole.model))


def test_weights_pass_between_loaded_models_with_no_mark_on_them(tmp_path):
    full, adapted = load(another_base(tmp_path)), tuned()
    states = nnx.state(full, BASE), nnx.state(adapted, BASE)
    nnx.update(full, jax.tree.map(lambda x, y: (x + y) / 2, *states))
    nnx.update(full, states[1])
    Likelihood(full, optax.sgd(0.1)).train_step(ROWS)
    base = snapshot(adapted, BASE)
    assert all((x != base[name]).any() for name, x in snapshot(full).items())


@pytest.mark.slow
def test_held_out_chats_may_come_in_batches_of_another_size_but_not_be_others(tmp_path):
    def run(held_out, rows, until_step):
        model = tuned(tokenizer=make_tokenizer())
        batches = chat_batches(held_out, model.tokenizer, length=16, rows=rows)
        options = {"eval_batches": batches, "callbacks": [KeepBest(tmp_path / "best")]}
        engine = Likelihood(model, optax.sgd(0.1))
        return engine.fit([ROWS] * 3, until_step=until_step, **options, **saving(tmp_path / "run"))

    run(CHATS[:3], rows=2, until_step=1)
    assert len(run(CHATS[:3], rows=1, until_step=2)) == 2
    with pytest.raises(CheckpointError, match="other held-out data"):
        run(CHATS[3:], rows=2, until_step=3)
