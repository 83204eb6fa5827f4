"""A quantised base has the published values, and works wherever another does."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from safetensors.numpy import load_file
from scipy.stats import norm

from helpers import assert_close, assert_same_bits, make_mesh, snapshot, train
from maxengine import CheckpointError, Checkpoints, Engine
from maxengine.post_training import DistillEngine, DPOEngine, GRPOEngine, SFTEngine
from maxengine.pretrained import LoRA, export, generate, load
from maxengine.pretrained.model.quantized import QuantizedWeight, pack
from tiny import MODELS, TOKENS, edited, logits_of, tuned

BATCH = {"tokens": np.tile(TOKENS, (4, 1)), "loss_mask": np.ones((8, 12), bool)}


def rounded(kind, weight):
    """Rounds a matrix in float64, with the values of NF4 from their definition in the paper."""
    levels = np.arange(-127, 128) / 127
    if kind == "nf4":
        last = 1 - (1 / 32 + 1 / 30) / 2
        above, below = (norm.ppf(np.linspace(last, 0.5, count)[:-1]) for count in (9, 8))
        levels = np.concatenate([above, [0], -below]) / above[0]
    blocks = np.float64(weight).reshape(-1, np.gcd(weight.shape[1], 64))
    scales = np.abs(blocks).max(axis=1, keepdims=True)
    nearest = np.abs(blocks[..., None] - scales[..., None] * levels).argmin(axis=-1)
    return (scales * levels[nearest]).reshape(weight.shape)


def rounded_model(folder, kind, name="llama"):
    tensors = load_file(MODELS / name / "model.safetensors")
    changed = {k: np.float32(rounded(kind, x)) for k, x in tensors.items() if "_proj.weight" in k}
    return edited(folder, name, changed)


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_values_are_the_nearest_of_each_blocks_levels(kind):
    weight = np.random.default_rng(0).standard_t(3, (40, 192)).astype("f4")
    weight[3, 64:128] = 0
    codes, scales = pack(kind, weight, 3)
    assert codes.nbytes == weight.size // {"nf4": 2, "int8": 1}[kind] and scales.shape == (40, 3)
    unpacked = QuantizedWeight(kind, jnp.float32, codes, scales).unpacked()
    np.testing.assert_allclose(unpacked, rounded(kind, weight), rtol=2e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "axes", "options"),
    [
        ("nf4", {}, {}),
        ("int8", {"data": 2, "model": 2}, {"remat": True}),
        ("nf4", {"data": 4, "model": 2}, {"remat": "offload"}),
    ],
)
def test_adapters_train_as_on_a_base_with_the_rounded_values(tmp_path, kind, axes, options):
    mesh = make_mesh(**axes) if axes else None
    packed = tuned("qwen3", quantize=kind, mesh=mesh, **options)
    plain = tuned(rounded_model(tmp_path, kind, "qwen3"))
    for model in packed, plain:
        train(SFTEngine(model, optax.sgd(0.3), check_model=False), [BATCH] * 2)
    assert_close(snapshot(packed, nnx.LoRAParam), snapshot(plain, nnx.LoRAParam), 1e-4)
    codes = packed.layers.mlp.up_proj.weight.codes[...]
    assert codes.addressable_shards[0].data.size == codes.size // axes.get("model", 1)


def test_the_backward_pass_keeps_no_unpacked_weight():
    def kept(**options):
        graph, adapters, base = nnx.split(tuned(**options), nnx.LoRAParam, ...)
        pull_back = jax.eval_shape(
            lambda x, rest: jax.vjp(lambda x: nnx.merge(graph, x, rest)(TOKENS[:1, :5]), x)[1],
            adapters,
            base,
        )
        return {(x.shape, x.dtype.name) for x in jax.tree.leaves(pull_back)}

    assert ((2, 24, 16), "float32") in kept() - kept(quantize="nf4")


@pytest.mark.slow
def test_a_reference_a_teacher_and_the_sampler_use_the_packed_base(tmp_path):
    pair = {"chosen": BATCH, "rejected": BATCH | {"tokens": BATCH["tokens"][:, ::-1]}}
    engine = DPOEngine(tuned(quantize="nf4"), optax.adam(0.01))
    first, *_, last = train(engine, [pair] * 3)
    assert first.loss == pytest.approx(np.log(2)) and last.loss < first.loss
    ours, theirs = (x.layers.mlp.up_proj.weight.codes for x in (engine.model, engine.reference))
    assert ours.get_raw_value() is theirs.get_raw_value()

    student, teacher = (
        load(rounded_model(tmp_path, "int8")),
        load(MODELS / "llama", quantize="int8"),
    )
    assert DistillEngine(student, optax.sgd(0), teacher=teacher).eval_step(BATCH).loss < 1e-6
    for mesh in None, make_mesh(data=2):
        model = tuned(quantize="nf4", mesh=mesh)
        samples = generate(model, [[5, 6]] * 2, max_tokens=4, key=jax.random.key(0), stop=[])
        batch = {"prompt": np.array([[5, 6]] * 2), "tokens": samples.tokens}
        scored = GRPOEngine(model, optax.sgd(0), check_model=False).logprobs(batch)
        np.testing.assert_allclose(samples.logprobs, scored, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("include_frozen", [True, False])
def test_a_run_resumes_only_on_the_same_packed_base(tmp_path, include_frozen):
    def run(folder, until_step, quantize="nf4"):
        engine = SFTEngine(tuned(quantize=quantize), optax.adam(0.01), check_model=False)
        checkpoints = Checkpoints(tmp_path / folder, every=9, include_frozen=include_frozen)
        engine.fit([BATCH], until_step=until_step, checkpoints=checkpoints)
        return snapshot(engine)

    run("cut", 1)
    for other in "int8", None:
        with pytest.raises(CheckpointError, match=r"down_proj\.weight"):
            run("cut", 3, other)
    assert_same_bits(run("cut", 3), run("uncut", 3))


@pytest.mark.parametrize("merge", [False, True])
def test_an_export_reloads_as_the_model_that_was_trained(tmp_path, merge, warnings_of):
    export(model := tuned(quantize="nf4"), tmp_path, merge=merge)
    assert np.abs(logits_of(model) - logits_of(tuned())).max() > 0.01
    np.testing.assert_allclose(logits_of(load(tmp_path)), logits_of(model), atol=1e-4)
    assert ("llama with quantize='nf4'" in "".join(warnings_of())) != merge
    if not merge:
        with pytest.raises(ValueError, match="trained on a base with quantize='nf4'"):
            load(tmp_path, quantize="int8")


def test_training_the_packed_weights_is_refused():
    with pytest.raises(TypeError, match=r"It is quantised\. Pass lora="):
        SFTEngine(load(MODELS / "llama", quantize="int8"), optax.sgd(0.1))
    model = load(MODELS / "llama", quantize="nf4", lora=LoRA(2))
    with pytest.raises(TypeError, match="scales cannot be trained"):
        Engine(model, optax.sgd(0.1), lambda *_: 0, wrt=nnx.PathContains("scales"))
    with pytest.raises(ValueError, match="'nf4', 'int8' or 'fp8'"):
        load(MODELS / "llama", quantize="fp4")
