"""What a step keeps, what it computes in, and what it says when memory runs out."""

import json
import os
import subprocess
import tempfile
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from cards import products
from helpers import TESTS, assert_close, collective_sizes, make_mesh, snapshot, train
from maxengine import Engine
from maxengine._host import out_of_memory
from maxengine.post_training import SFTEngine
from maxengine.pretrained import LoRA, export, load
from maxengine.pretrained.model import attention, remat
from maxengine.pretrained.model.linear import Linear
from maxengine.pretrained.model.lora import attach
from sizes import written
from tiny import MODELS, TOKENS, edited, tuned, with_tokenizer

BATCH = {"tokens": np.tile(TOKENS, (4, 1)), "loss_mask": np.ones((8, 12), bool)}


def trained(model, batch, cls=SFTEngine, **options):
    losses = train(cls(model, optax.sgd(0.3), check_model=False, **options), [batch] * 2)
    return snapshot(model, model.trainable) | {"loss": np.asarray(losses[-1].loss)}


@pytest.mark.slow
@pytest.mark.parametrize("setting", [True, "offload"])
def test_layers_and_attention_in_tiles_train_as_whole_ones(setting, monkeypatch):
    places = np.arange(150)[None]
    batch = {"tokens": places * 7 % 40, "loss_mask": places > 0, "positions": places % 90}
    expected = trained(tuned("gemma3", remat=False), batch)
    monkeypatch.setattr(remat, "_SMALL_TILE", 1)
    monkeypatch.setattr(attention, "_LONGEST_DENSE", 32)
    monkeypatch.setattr(attention, "_CPU_TILE", 32)
    assert_close(trained(tuned("gemma3", remat=setting), batch), expected, 1e-4)


def plan(size, mesh=None, **options):
    with tempfile.TemporaryDirectory() as folder:
        written(size, folder)
        return nnx.eval_shape(
            lambda: SFTEngine(load(folder, lora=LoRA(32), mesh=mesh, **options), optax.adamw(1e-4))
        )


def rows_of(*shape):
    return dict.fromkeys(["tokens", "loss_mask"], jax.ShapeDtypeStruct(shape, jnp.int32))


@pytest.mark.slow
def test_a_long_row_takes_memory_in_proportion_to_its_length_by_default():
    engine = plan("1B", quantize="nf4")
    short, long = (engine.memory_report(rows_of(1, x))["temporaries"] for x in (8192, 32_768))
    assert long < 4 * short and long < 12 * 2**30


@pytest.mark.parametrize("options", [{}, {"quantize": "nf4", "dtype": jnp.bfloat16}])
def test_eval_shape_reads_only_the_config_and_gives_the_shapes_and_shards_of_load(
    tmp_path, options
):
    options = options | {"lora": LoRA(2), "mesh": make_mesh(data=4, model=2)}
    real = load(folder := edited(tmp_path, "qwen3"), **options)
    (folder / "model.safetensors").unlink()

    def described(model):
        leaves = jax.tree.leaves_with_path(nnx.state(model))
        return {path: (x.shape, x.dtype, shard_shape(x)) for path, x in leaves}

    def shard_shape(x):
        return x.shape if x.sharding is None else x.sharding.shard_shape(x.shape)

    assert described(nnx.eval_shape(lambda: load(folder, **options))) == described(real)


def test_load_under_jit_gives_no_made_up_weights():
    with pytest.raises(Exception, match="no weights under jit"):
        jax.jit(lambda: load(MODELS / "llama").norm.weight[...])().block_until_ready()


def test_eval_shape_gives_an_adapters_shapes_and_the_tokenizer(tmp_path):
    export(real := tuned(base := with_tokenizer(tmp_path), ["q_proj"]), tmp_path / "adapter")
    (base / "model.safetensors").unlink()
    planned = nnx.eval_shape(lambda: load(tmp_path / "adapter"))
    shapes = (jax.tree.map(np.shape, nnx.state(x, x.trainable)) for x in (planned, real))
    assert jax.tree.leaves(next(shapes)) == jax.tree.leaves(next(shapes)) != []
    assert planned.stop_tokens == real.stop_tokens and len(planned.tokenizer) == 40


def test_a_bfloat16_step_has_no_float32_product_and_float32_adapters():
    graph, adapters, base = nnx.split(tuned(dtype=jnp.bfloat16), nnx.LoRAParam, ...)
    gradient = jax.grad(lambda x: nnx.merge(graph, x, base)(np.ones((1, 600), int)).sum())
    traced = jax.make_jaxpr(gradient)(adapters)
    assert set(products(traced.jaxpr)) == {False}
    assert {x.dtype.name for x in traced.out_avals} == {"float32"}


def test_a_change_far_below_the_rounding_of_bfloat16_shows_on_average():
    x = jnp.asarray(np.random.default_rng(0).uniform(1, 2, (4000, 8)), jnp.bfloat16)
    layer = Linear(nnx.Param(jnp.full((1, 8), 0.125, jnp.bfloat16)))
    before = np.float64(layer(x + x / 3))
    attach(layer, jnp.full((1, 8), 0.125), jnp.full((1, 1), 1e-3), 1.0)
    assert np.mean(np.float64(layer(x + x / 3)) / before - 1) == pytest.approx(1e-3, rel=0.5)


@pytest.mark.parametrize("lora", [LoRA(2), pytest.param(None, marks=pytest.mark.slow)])
def test_a_sharded_head_is_never_gathered(tmp_path, lora):
    config = json.loads((MODELS / "llama3" / "config.json").read_text()) | {"vocab_size": 8000}
    (tmp_path / "config.json").write_text(json.dumps(config))
    mesh = make_mesh()
    engine = nnx.eval_shape(lambda: SFTEngine(load(tmp_path, lora=lora, mesh=mesh), optax.sgd(1)))
    assert max(collective_sizes(engine.lower(rows_of(8, 256)).compile())) < 8000 * 16


def test_a_step_that_cannot_fit_the_host_is_refused_and_changes_nothing(monkeypatch):
    def loss(model, x):
        return jnp.sort(jnp.outer(x, x) * model.kernel[0, 0], axis=0)[0, 0]

    monkeypatch.setattr(out_of_memory, "host_memory", lambda: 2**30)
    engine = Engine(nnx.Linear(1, 1, rngs=nnx.Rngs(0)), optax.sgd(0.1), loss)
    with pytest.raises(MemoryError, match=r"(?s)has 1.0 GiB.*needs \d.*1\. Raise num_micro.*3\."):
        engine.train_step(np.ones(20_000, "f4"))
    assert engine.train_step(np.ones(2, "f4")).step == 1


def test_a_model_that_cannot_fit_the_host_is_refused_before_it_is_read(monkeypatch):
    monkeypatch.setattr("maxengine.pretrained.model.load.planned_bytes", lambda *_: 2**50)
    with pytest.raises(MemoryError, match=r'(?s)The model needs.*quantize="nf4"'):
        load(MODELS / "llama")


def test_an_optimizer_that_does_not_fit_gives_the_remedies():
    def init(weights):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 56GiB.")

    with pytest.raises(jax.errors.JaxRuntimeError, match=r"(?s)optimizer's state needs.*LoRA"):
        SFTEngine(tuned(), optax.GradientTransformation(init, None))


def test_running_out_on_the_device_gives_the_size_and_the_remedies(monkeypatch):
    def fail(x):
        raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 19GiB.")

    def loss(model, x):
        return model(jax.pure_callback(fail, x, x)).sum()

    engine = Engine(nnx.Linear(1, 1, rngs=nnx.Rngs(0)), optax.sgd(0.1), loss)
    with pytest.raises(Exception, match=r"The step needs .* GiB on each device"):
        train(engine, [np.ones((2, 1), "f4")])
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert "1. JAX takes only 75%" in out_of_memory.Need().describe()
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")
    assert "75%" not in out_of_memory.Need().describe()


@pytest.mark.parametrize(
    ("driver", "capability", "extra"),
    [("580.65.06", "9.0", "cuda"), ("580.65.06", "7.0", "cuda12"), ("550.54", "8.9", "cuda12")],
)
def test_make_installs_a_cuda_that_has_the_card(tmp_path, driver, capability, extra):
    script = f'#!/bin/sh\ncase "$1" in *driver*) echo {driver};; *) echo {capability};; esac\n'
    (tmp_path / "nvidia-smi").write_text(script)
    (tmp_path / "nvidia-smi").chmod(0o755)
    command = ["make", "-s", "--eval=found: ; @echo $(ACCELERATOR)", "found"]
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    assert subprocess.check_output(command, cwd=TESTS.parent, env=environment).split() == [
        extra.encode()
    ]


def test_offloading_more_than_xla_pins_is_refused_by_the_name_of_its_limit(monkeypatch):
    stats = mock.Mock(host_temp_size_in_bytes=65 * 2**30, host_argument_size_in_bytes=0)
    for name in "argument", "temp", "output", "alias":
        setattr(stats, f"{name}_size_in_bytes", 0)
    compiled = mock.Mock(memory_analysis=lambda: stats)
    on_a_card = mock.Mock(addressable_devices=[mock.Mock(platform="gpu")])
    with pytest.raises(MemoryError, match="XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB=73 before"):
        out_of_memory.Need.of_step(compiled, on_a_card)
    monkeypatch.setenv("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", "73")
    assert out_of_memory.Need.of_step(compiled, on_a_card).host == 65 * 2**30

    monkeypatch.setenv("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", "0")
    monkeypatch.setattr("maxengine._host.binding._platform", lambda *_: "gpu")
    with pytest.raises(MemoryError, match="XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"):
        SFTEngine(tuned(), optax.adam(0.1), offload_optimizer=True)
