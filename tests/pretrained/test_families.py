"""Every family gets the same checks, on rows that are longer than a chunk of the delta rule."""

import json
from unittest import mock

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from safetensors.numpy import load_file

from helpers import DATA, assert_close, assert_same_bits, make_mesh, snapshot, train
from maxengine import Checkpoints
from maxengine.post_training import GRPOEngine, SFTEngine
from maxengine.pretrained import LoRA, chat_batches, export, generate, load, rollouts
from maxengine.pretrained.model import device, recurrence, remat, weights
from maxengine.pretrained.sampling import decoding
from tiny import (
    EXPECTED,
    MODELS,
    NAMES,
    RECENT,
    TOKENS,
    edited,
    logits_of,
    make_tokenizer,
    tuned,
    with_tokenizer,
)

WITH_EXPERTS = ["all-linear", "experts"]


def tensors_in(folder):
    return {k: x for path in folder.glob("*.safetensors") for k, x in load_file(path).items()}


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES + RECENT)
class TestEveryFamily:
    def test_logits_and_a_step_are_those_of_transformers(self, name, tmp_path):
        """The export has the folder's own names, and its unused tensors as they were."""
        expected, model = dict(np.load(MODELS / name / "stepped.npz")), load(MODELS / name)
        tokens, logits, loss = (expected.pop(x) for x in ("tokens", "logits", "loss"))
        np.testing.assert_allclose(logits_of(model, tokens)[:, ::7], logits, atol=2e-4)
        engine = SFTEngine(model, optax.sgd(1.0), check_model=False)
        [metrics] = train(engine, [{"tokens": tokens, "loss_mask": tokens > 0}])
        assert metrics.loss == pytest.approx(loss, abs=1e-5)
        export(model, tmp_path)
        assert_close(tensors_in(tmp_path), tensors_in(MODELS / name) | expected, 1e-4)

    def test_packed_and_grouped_rows_are_as_separate_ones(self, name):
        model, rng = load(MODELS / name), np.random.default_rng(0)
        prompts = [rng.integers(40, size=x) for x in (70, 2)]
        answers = [[rng.integers(40, size=x) for x in each] for each in [(1, 61, 9), (66, 2, 30)]]
        rows = [np.r_[x, y] for x, each in zip(prompts, answers, strict=True) for y in each]
        alone = logits_of(model, padded(rows, 150))

        # Two documents take turns in a row, with padding among them.
        owners = rng.permutation(np.repeat([-1, 1], [19, 131]))
        owners = np.r_[owners[:100], [3] * 40, owners[100:], [3] * 28]
        tokens, positions = np.full(len(owners), -100), np.zeros(len(owners), int)
        for row in 1, 3:
            tokens[owners == row], positions[owners == row] = rows[row], range(len(rows[row]))
        [packed] = logits_of(model, tokens[None], (9 - owners)[None], positions[None])
        for row in 1, 3:
            np.testing.assert_allclose(
                packed[owners == row], alone[row, : len(rows[row])], atol=1e-4
            )

        tokens = np.array([padded(each, 66) for each in answers])
        engine = SFTEngine(model, optax.sgd(0.0), check_model=False)
        grouped = engine.logprobs({"prompt": padded(prompts, 72), "tokens": tokens}).reshape(6, 66)
        for index, row in enumerate(rows):
            start, scores = len(prompts[index // 3]), np.asarray(jax.nn.log_softmax(alone[index]))
            wanted = scores[np.arange(start - 1, len(row) - 1), row[start:]]
            np.testing.assert_allclose(grouped[index, : len(wanted)], wanted, atol=1e-4)

    def test_the_sampler_agrees_with_the_training_pass(self, name):
        model = load(MODELS / name)
        prompts = [np.arange(size) * 7 % 40 for size in (min(model.config.positions - 9, 70), 1)]
        samples = generate(model, prompts, max_tokens=8, n=2, key=jax.random.key(0), stop=[])
        rows = [np.r_[prompts[i], samples.tokens[i, j]] for i, j in np.ndindex(2, 2)]
        scores = jax.nn.log_softmax(logits_of(model, padded([*rows, [0], [0]], 150)))
        for row, score, logprobs in zip(rows, scores, samples.logprobs.reshape(4, 8), strict=False):
            wanted = np.asarray(score)[np.arange(len(row) - 9, len(row) - 1), row[-8:]]
            np.testing.assert_allclose(logprobs, wanted, atol=1e-4)


def padded(rows, length):
    return np.array([np.pad(row, (0, length - len(row)), constant_values=-100) for row in rows])


@pytest.mark.slow
@pytest.mark.parametrize("name", RECENT)
def test_a_quantised_model_in_tiles_on_a_mesh_trains_as_on_one_device(name, monkeypatch):
    targets = WITH_EXPERTS if name.endswith(("moe", "oss")) else None
    places = np.arange(4 * 150).reshape(4, 150)
    batch = {"tokens": places * 7 % 40, "loss_mask": places > 0, "positions": places % 150 % 90}

    def trained(**options):
        model = tuned(name, targets, quantize="nf4", **options)
        train(SFTEngine(model, optax.sgd(0.1), check_model=False), [batch])
        return snapshot(model, nnx.LoRAParam)

    expected = trained(remat=False)
    monkeypatch.setattr(remat, "_SMALL_TILE", 1)
    # As on an accelerator, the delta rule then takes several chunks at once.
    monkeypatch.setattr(recurrence, "device", mock.Mock(wraps=device, is_cpu=lambda: False))
    assert_close(trained(remat="offload", mesh=make_mesh(data=2, model=2)), expected, 2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", RECENT)
def test_several_turns_are_sampled_as_they_are_trained_and_the_run_resumes(name, tmp_path):
    folder = with_tokenizer(tmp_path, name)

    def run(directory, until_step):
        model = tuned(folder, mesh=make_mesh(data=2) if "moe" in name else None)
        engine = GRPOEngine(model, optax.sgd(0.1), reference=False)
        batches = rollouts(
            engine,
            [{"prompt": "abc" * 30}, {"prompt": "d"}] * 2,
            model.tokenizer,
            lambda _, answer: len(answer),
            environment=lambda *_: [{"role": "tool", "content": "e" * 19}],
            n=4,
            rows=2,
            max_tokens=96,
        )
        checkpoints = Checkpoints(tmp_path / directory, every=9)
        return engine, engine.fit(batches, until_step=until_step, checkpoints=checkpoints)

    with mock.patch.object(decoding, "_LARGEST_COPY", 0):  # Through the scan, as on accelerators.
        uncut, history = run("uncut", 2)
        run("cut", 1)
        assert_same_bits(snapshot(run("cut", 2)[0]), snapshot(uncut))
    assert history["turns"].min() > 1 and history["sampler_gap"].max() < 1e-4


@pytest.mark.parametrize("name", RECENT)
def test_an_adapter_loads_again(name, tmp_path):
    model = tuned(name, WITH_EXPERTS if name.endswith(("moe", "oss")) else None)
    export(model, tmp_path / "adapter")
    assert_same_bits(snapshot(load(tmp_path / "adapter")), snapshot(model))


@pytest.mark.slow
def test_the_step_of_a_deeper_model_is_no_longer(tmp_path):
    def products_in_the_step(layers):
        config = json.loads((MODELS / "gemma4" / "config.json").read_text())
        text = config["text_config"]
        text |= {"num_hidden_layers": layers, "num_kv_shared_layers": layers // 2}
        text["layer_types"] = text["layer_types"][:2] * (layers // 2)
        del text["per_layer_config"]
        (tmp_path / "config.json").write_text(json.dumps(config))
        model = nnx.eval_shape(lambda: load(tmp_path))
        return str(jax.make_jaxpr(lambda x: x(TOKENS))(model)).count("dot_general")

    assert products_in_the_step(8) == products_in_the_step(24) > 0


def test_a_checkpoint_of_a_decoder_in_format_3_opens():
    """Commit f19ec82 wrote it, after one step of `tuned("gemma3")` under Adam."""
    engine = SFTEngine(load(MODELS / "gemma3", lora=LoRA(2, 3)), optax.adam(0.1))
    engine.restore(DATA / "decoder_v3")
    expected = np.load(DATA / "decoder_v3" / "logits.npy")
    np.testing.assert_allclose(logits_of(engine.model), expected, atol=1e-4)
    assert engine.step[...] == 1 and np.abs(expected - EXPECTED["gemma3"]).max() > 0.1


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("gemma4_moe", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_moe", {"per_layer_config": {"1": {"sliding_window": 2}}}, "per_layer_config"),
        ("gemma4_moe", {"num_kv_shared_layers": 2}, "num_kv_shared_layers=2"),
        ("gemma4_moe", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "rope_scaling"),
        ("qwen3_moe", {"attention_dropout": 0.1}, "attention_dropout"),
        ("qwen3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ("qwen3", {"layer_types": ["linear_attention"] * 2}, "layer_types='linear_attention'"),
        ("gemma4", {"tensors": {"model.video_tower.weight": np.ones(1, "f4")}}, "video_tower"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, name, change, message):
    with pytest.raises(ValueError, match=message):
        load(edited(tmp_path, name, **change))


def test_yarn_lengthens_the_context(tmp_path):
    assert load(edited(tmp_path, "qwen3_moe", max_position_embeddings=70)).config.positions == 256


@pytest.mark.parametrize(
    "example",
    [
        {"prompt": "a", "completion": "b", "images": ["a.png"]},
        {"prompt": [{"role": "user", "content": [{"type": "image"}]}], "completion": "b"},
        {"prompt": [{"role": "user", "content": "a", "images": ["a.png"]}], "completion": "b"},
    ],
)
def test_an_example_with_an_image_is_refused(example):
    with pytest.raises(ValueError, match=r'images=True|the field "images"'):
        chat_batches([example], make_tokenizer(), length=32, rows=1)


@pytest.mark.parametrize("part", [{"type": "input_audio"}, {"type": "video", "image": None}, 3])
def test_another_part_is_refused_without_the_remedy_for_images(part):
    example = {"prompt": [{"role": "user", "content": [part]}], "completion": "b"}
    with pytest.raises(ValueError, match="not text") as raised:
        chat_batches([example], make_tokenizer(), length=32, rows=1)
    assert "images" not in str(raised.value)


@pytest.mark.parametrize("axes", [{}, pytest.param({"data": 2}, marks=pytest.mark.slow)])
def test_stacks_that_are_built_on_the_device_are_the_same(axes):
    options = {"quantize": "nf4", "mesh": make_mesh(**axes) if axes else None}
    with mock.patch.object(weights, "_LARGEST_ON_THE_HOST", 200):
        built = load(MODELS / "qwen3_moe", **options)
    assert_same_bits(snapshot(built), snapshot(load(MODELS / "qwen3_moe", **options)))


def test_a_whole_export_gets_the_processors_settings_and_keeps_edited_ones(tmp_path):
    (edited(tmp_path, "gemma3_with_vision") / "processor_config.json").write_text("{}")
    model, path = load(tmp_path / "gemma3_with_vision"), tmp_path / "out" / "processor_config.json"
    export(model, path.parent)
    assert path.read_text() == "{}"
    path.write_text("Mine.")
    export(model, path.parent)
    assert path.read_text() == "Mine."


def test_a_pattern_of_targets_may_use_the_names_that_peft_sees():
    model = tuned("gemma3_with_vision", r"model\.language_model\..*\.q_proj")
    adapted = {x.name for x in model.linear_layers() if x.node.lora_A is not None}
    assert adapted == {"model.layers.{}.self_attn.q_proj"}
