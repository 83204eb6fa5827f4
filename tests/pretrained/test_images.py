"""Models that take images, against transformers and against separate rows."""

import itertools
import json
import os
import shutil
import subprocess
from unittest import mock

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from gpu import fused_paths
from PIL import Image, ImageDraw
from safetensors.numpy import load_file, save_file

from drawn import WITH_IMAGES, example, examples, picture
from helpers import DATA, TESTS, assert_close, assert_same_bits, make_mesh, snapshot
from maxengine import CheckpointError, Checkpoints, Engine
from maxengine.post_training import DistillEngine, DPOEngine, GRPOEngine, SFTEngine
from maxengine.pretrained import LoRA, chat, chat_batches, export, load, rollouts
from maxengine.pretrained.model.attention import fused
from maxengine.pretrained.model.vision import processor as processors
from maxengine.pretrained.sampling import decoding
from tiny import MODELS

IMAGES = DATA / "images"
# It drops the reasoning of earlier turns, so a conversation branches.
REWRITING = "{% for m in messages %}<s>{{ m.role[0] }}{% set last = loop.last %}"
REWRITING += "{% for x in m.content %}{{ '<boi><image><eoi>' if x.type == 'image' else "
REWRITING += "x.text if last else x.text.split('</think>')[-1] }}{% endfor %}<end>\n{% endfor %}"
REWRITING += "{{ '<s>a' if add_generation_prompt }}"


def with_adapter(name, **options):
    return load(IMAGES / name, adapter=IMAGES / name / "adapter", images=True, **options)


def batches_of(model, records, length=256, rows=1, **options):
    return chat_batches(
        records, model.processor, length=length, rows=rows, shuffle=False, **options
    )


@jax.jit
def logits_in(model, batch):
    return model(batch["tokens"], batch["segment_ids"], images=batch["images"])


def learned(model, records, **options):
    """Returns the sorted log-probabilities of all learned tokens."""
    engine = SFTEngine(model, optax.sgd(0.0), check_model=False)
    found = [engine.logprobs(x)[x["loss_mask"]] for x in batches_of(model, records, **options)]
    return np.sort(np.concatenate(found))


def check_outputs(model, expected):
    for index, record in enumerate(examples()):
        [batch], ids = batches_of(model, [record]), expected.pop(f"ids{index}")
        np.testing.assert_array_equal(batch["tokens"][batch["segment_ids"] > 0], ids)
        found = logits_in(model, batch)[0, : len(ids)][::-5]
        np.testing.assert_allclose(found, expected.pop(f"logits{index}"), atol=3e-4)


@pytest.mark.parametrize("name", WITH_IMAGES)
def test_logits_and_the_adapters_gradients_are_those_of_transformers(name, tmp_path):
    model, expected = with_adapter(name), dict(np.load(IMAGES / name / "expected.npz"))
    check_outputs(model, expected)
    SFTEngine(model, optax.sgd(1.0), check_model=False).fit(batches_of(model, examples()[1:2]))
    export(model, tmp_path)
    assert_close(load_file(tmp_path / "adapter_model.safetensors"), expected, 2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_IMAGES)
class TestEveryFamily:
    def test_packed_rows_and_text_beside_them_are_as_separate_ones(self, name):
        model, records = with_adapter(name), [*examples(), example(question="no picture")]
        [packed] = batches_of(model, records, length=640)  # So long that attention has tiles.
        assert packed["segment_ids"].max() == 4
        alone = [learned(model, [x]) for x in records[:3]]
        text = chat_batches(records[3:], model.tokenizer, length=256, rows=1)
        alone += [SFTEngine(model, optax.sgd(0.0)).logprobs(x)[x["loss_mask"]] for x in text]
        found = learned(model, records, length=640)
        np.testing.assert_allclose(found, np.sort(np.concatenate(alone)), atol=2e-4)

    def test_swapping_two_rows_pictures_swaps_their_results(self, name):
        model, pair = with_adapter(name), [example(picture(30, 17, seed)) for seed in (1, 2)]
        length = batches_of(model, pair).counts["longest"]
        batches = (next(iter(batches_of(model, x, length, 2))) for x in (pair, pair[::-1]))
        first, second = (np.asarray(logits_in(model, x)) for x in batches)
        np.testing.assert_allclose(first, second[::-1], atol=1e-5)
        assert np.abs(first - second)[:, -1].max() > 1e-3

    def test_pairs_are_as_separate_rows(self, name):
        model = with_adapter(name)
        pairs = [
            {"prompt": x["messages"][:1], "chosen": "a cat", "rejected": "a big dog"}
            for x in examples()
        ]
        [batch], engine = batches_of(model, pairs, rows=4), DPOEngine(model, optax.sgd(0.1))
        for side in "chosen", "rejected":
            shared = {key: batch[key] for key in ("prompt", "images")}
            scores = engine.logprobs(shared | batch[side])[batch[side]["loss_mask"]]
            rows = [{"prompt": x["prompt"], "completion": x[side]} for x in pairs]
            ends = np.isin(batch[side]["tokens"][batch[side]["loss_mask"]], [39])  # A line break.
            np.testing.assert_allclose(np.sort(scores[~ends]), learned(model, rows), atol=2e-4)
        first, second = engine.train_step(batch), engine.train_step(batch)
        assert second.loss < first.loss == pytest.approx(np.log(2), abs=1e-4)

    def test_a_tree_is_as_its_separate_rows(self, name):
        model = with_adapter(name)
        if name != "qwen3_5":
            model.tokenizer.chat_template = REWRITING.replace("<boi><image><eoi>", "<image>")
        else:
            model.tokenizer.chat_template = REWRITING
        turns = [example(picture(20, 9 * i), answer=f"<think>so {i}</think>cat") for i in (1, 2, 3)]
        record = {"messages": [x for turn in turns for x in turn["messages"]]}
        assert "parents" in next(iter(batches_of(model, [record], 384)))
        tree, flat = (learned(model, [record], length=384, branches=x) for x in (True, False))
        np.testing.assert_allclose(tree, flat, atol=2e-4)

    @pytest.mark.parametrize("largest_copy", [2**30, 0])
    def test_sampled_rows_are_as_trained_ones_and_a_picture_is_encoded_once(
        self, name, largest_copy
    ):
        model = with_adapter(name)
        engine = GRPOEngine(model, optax.sgd(0.1), reference=False)
        prompts = [*examples(), example(question="no picture")]
        options = {"n": 3, "rows": 4, "max_tokens": 6, "stop": []}
        batches = rollouts(engine, prompts, model.processor, lambda _, x: sum(x.tokens), **options)
        kind = model.processor.kind
        with (
            mock.patch.object(decoding, "_LARGEST_COPY", largest_copy),
            mock.patch.object(kind, "tiles", wraps=kind.tiles) as tiles,
        ):
            batch = next(batches)
        np.testing.assert_allclose(batch["sampler_logprobs"], batch["old_logprobs"], atol=3e-4)
        assert tiles.call_count == 4 and not engine.train_step(batch).skipped
        assert "user: '<image>what is it" in repr(batches) or "no picture" in repr(batches)

    def test_a_quantised_run_on_a_mesh_is_as_on_one_device_and_resumes(self, name, tmp_path):
        records = [example(picture(10 + i, 30 - i), answer="abcdefgh"[i:]) for i in range(8)]

        def run(directory, until_step, **axes):
            mesh = make_mesh(**axes) if axes else None
            model = load(IMAGES / name, images=True, lora=LoRA(2), quantize="nf4", mesh=mesh)
            engine = SFTEngine(model, optax.sgd(0.1), num_microbatches=2)
            checkpoints = Checkpoints(tmp_path / directory, every=9, include_frozen=False)
            engine.fit(
                batches_of(model, records, 128, 4), until_step=until_step, checkpoints=checkpoints
            )
            return snapshot(model, nnx.LoRAParam)

        run("cut", 1, data=2, model=2)
        whole = run("whole", 3, data=2, model=2)
        assert_same_bits(run("cut", 3, data=2, model=2), whole)
        assert_close(run("alone", 3), whole, 2e-4)
        records[5] = example(picture(15, 25, seed=1), answer="fgh")
        with pytest.raises(CheckpointError, match="not those of the run"):
            run("alone", 4)


@pytest.mark.slow
def test_rollouts_with_tools_and_lag_resume_on_a_mesh(tmp_path):
    def run(directory, until_step):
        model = with_adapter("qwen3_5", mesh=make_mesh(data=2))
        engine = GRPOEngine(model, optax.sgd(0.1), reference=False)
        batches = rollouts(
            engine,
            [*examples(), example(question="no picture")],
            model.processor,
            lambda _, answer: len(answer),
            environment=lambda *_: [{"role": "tool", "content": "eee"}],
            **{
                "n": 4,
                "rows": 2,
                "max_tokens": 48,
                "max_lag": 1,
                "log": tmp_path / f"{directory}.jsonl",
            },
        )
        engine.fit(
            batches, until_step=until_step, checkpoints=Checkpoints(tmp_path / directory, every=9)
        )
        return snapshot(engine)

    run("cut", 1)
    assert_same_bits(run("cut", 3), run("whole", 3))
    assert "<image>what is it" in (tmp_path / "cut.jsonl").read_text()


@pytest.mark.slow
def test_a_gpus_kernel_lets_the_tokens_of_a_picture_see_each_other():
    model, records = with_adapter("gemma4", dtype="bfloat16"), examples()
    expected = learned(with_adapter("gemma4"), records)
    with fused_paths() as taken:
        found = learned(model, records, length=1024)
    assert fused.FLASH.name in taken and np.abs(found - expected).mean() < 0.05


@pytest.mark.slow
def test_chat_answers_as_the_training_pass_would():
    model = with_adapter("qwen3_5")
    records = [example(picture(30, 17, seed)) for seed in range(4)]
    answers = chat(model, [x["messages"][:1] for x in records], max_tokens=1, stop=[])
    for record, answer in zip(records, answers, strict=True):
        [batch] = batches_of(model, [record])
        last = logits_in(model, batch)[0, batch["loss_mask"][0].argmax() - 1]
        assert model.tokenizer.decode([last[: len(model.tokenizer)].argmax()]) == answer


@pytest.mark.parametrize(("name", "tokens"), [("idefics3", 20), ("qwen3_5", 12), ("gemma4", 70)])
def test_an_export_has_the_limit_that_was_trained_with(name, tokens, tmp_path):
    base = shutil.copytree(IMAGES / name, tmp_path / "base")
    if name == "gemma4":  # Newer folders keep the settings in the processor's file.
        settings = json.loads((file := base / "preprocessor_config.json").read_text())
        nested = {"image_processor": settings | {"max_soft_tokens": 140}}
        file.rename(file.with_name("processor_config.json")).write_text(json.dumps(nested))

    def count(model):
        return batches_of(model, examples()[2:]).counts["tokens of images"]

    model = load(base, images=True, lora=LoRA(2))
    before = count(model)
    export(model, tmp_path / "merged", merge=True)  # The later export must replace its settings.
    most = model.processor.most_tokens
    model.processor.limit(tokens)
    export(model, tmp_path / "adapter")
    export(load(tmp_path / "adapter"), tmp_path / "merged", merge=True)
    limited = {count(load(tmp_path / x, images=True)) for x in ("adapter", "merged")}
    assert limited == {count(model)} and count(model) <= tokens < before
    model.processor.limit(most)
    assert count(model) == before <= most


@pytest.mark.parametrize("name", WITH_IMAGES)
def test_a_pictures_size_tells_its_tokens(name):
    processor, rng = load(IMAGES / name, images=True).processor, np.random.default_rng(0)
    for tokens in processor.most_tokens, 20:
        processor.limit(tokens)
        for width, height in rng.integers(3, 70, (40, 2)).tolist():
            tiles = processor.kind.tiles(
                processor.config, processor.image_processor, picture(width, height)
            )
            assert np.concatenate(tiles).shape[:2] == processor.written(height, width)[1:]


def test_pictures_of_many_sizes_compile_few_programs_and_few_are_kept(monkeypatch):
    model = load(IMAGES / "qwen3_5", images=True)
    monkeypatch.setattr(processors, "_KEPT_BYTES", 20_000)
    shapes = set()

    def encode(tower, blocks, *others):
        shapes.add(blocks.shape)
        return np.zeros((len(blocks), 16), np.float32)

    monkeypatch.setattr(processors, "_encode", encode)
    list(
        batches_of(
            model, [example(picture(w, h)) for w in range(8, 60, 5) for h in range(8, 60, 7)]
        )
    )
    assert 1 < len(shapes) <= 4
    assert 0 < sum(x.nbytes for x in model.processor._kept.values()) <= 20_000


def test_what_would_not_see_the_pictures_is_refused():
    model = with_adapter("idefics3")
    [batch] = batches_of(model, examples()[:1])
    with pytest.raises(ValueError, match=r"does not read.*images"):
        Engine(model, optax.sgd(0.1), lambda m, x: m(x["tokens"]).mean()).train_step(batch)
    with pytest.raises(ValueError, match="teacher cannot"):
        DistillEngine(
            model, optax.sgd(0.1), teacher=load(IMAGES / "idefics3"), check_model=False
        ).train_step(batch)
    engine, options = GRPOEngine(model, optax.sgd(0.1)), {"n": 2, "rows": 1, "max_tokens": 2}
    with pytest.raises(ValueError, match="given only text"):
        rollouts(engine, examples(), model.processor, lambda *_: 0, sample=print, **options)
    with pytest.raises(ValueError, match="images=True"):
        chat(load(IMAGES / "idefics3"), [examples()[0]["messages"][:1]], max_tokens=1)
    with pytest.raises(ValueError, match="another model's vision tower"):
        engine.fit(batches_of(with_adapter("gemma4"), examples()))


def test_engines_that_cannot_pass_pictures_on_are_refused_at_once():
    class WithOwnLogits(DPOEngine):
        def logits(self, model, batch):
            return model(batch["tokens"])

    model, sizes = with_adapter("idefics3"), {"n": 2, "rows": 1, "max_tokens": 2}
    pair = {"prompt": "a", "image": picture(9, 9), "chosen": "b", "rejected": "c"}
    [batch] = batches_of(model, [pair])
    with pytest.raises(ValueError, match="given forests"):
        WithOwnLogits(model, optax.sgd(0.1), check_model=False).train_step(batch)
    student = DistillEngine(model, optax.sgd(0.1), teacher=load(IMAGES / "idefics3"))
    with pytest.raises(ValueError, match="the student's images"):
        rollouts(student, examples(), model.processor, **sizes)
    planned = nnx.eval_shape(lambda: with_adapter("idefics3"))
    with pytest.raises(ValueError, match="loaded under eval_shape"):
        list(batches_of(planned, examples()))


def test_a_folder_with_too_little_or_too_much_for_its_tower_is_refused(tmp_path):
    folder = shutil.copytree(IMAGES / "qwen3_5", tmp_path / "model")
    tensors = load_file(path := folder / "model.safetensors")
    name = next(x for x in tensors if ".visual." in x)
    save_file(tensors | {f"{name}_2": tensors[name]}, path)
    with pytest.raises(ValueError, match="tower would leave out"):
        load(folder, images=True)
    save_file(tensors | {name: tensors[name][:1]}, path)
    with pytest.raises(ValueError, match=f"no tensor {name} of the shape"):
        load(folder, images=True)
    (folder / "preprocessor_config.json").unlink()
    with pytest.raises(ValueError, match="which images need"):
        load(folder, images=True)


@pytest.mark.parametrize("name", ["llama", "gemma3_with_vision", "gemma4_unified"])
def test_other_families_refuse_images_by_name(name):
    with pytest.raises(ValueError, match=f"model_type='{name.removesuffix('_with_vision')}'"):
        load(MODELS / name, images=True)


def in_torch(*arguments):
    script = TESTS / "pretrained" / "torch_images.py"
    subprocess.run([os.environ["TORCH_PYTHON"], script, *arguments], check=True)


@pytest.mark.torch
def test_transformers_and_peft_load_the_exports_with_images(tmp_path):
    models = {}
    for name, merge in itertools.product(WITH_IMAGES, (False, True)):
        models[tmp_path / f"{name}-{merge}"] = model = with_adapter(name)
        model.processor.limit(20)
        export(model, tmp_path / f"{name}-{merge}", merge=merge)
    in_torch("outputs", *models)
    for folder, model in models.items():
        check_outputs(model, dict(np.load(folder.with_suffix(".npz"))))


@pytest.mark.torch
def test_smolvlm_sees_a_picture_as_it_does_in_transformers(tmp_path):
    image = Image.new("RGB", (400, 150), "white")
    ImageDraw.Draw(image).ellipse((140, 20, 250, 130), fill="red")
    image.save(tmp_path / "a.png")
    record = {"prompt": "What is in this picture?", "image": str(tmp_path / "a.png")}
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    model = load("HuggingFaceTB/SmolVLM-256M-Instruct", images=True, dtype="float32", lora=LoRA(1))
    model.processor.limit(320)  # Two tiles and the whole.
    export(model, tmp_path / "adapter")
    in_torch("answers", tmp_path / "adapter", tmp_path / "a.jsonl")

    expected = np.load(tmp_path / "a.npz")
    [batch], ids = batches_of(model, [record | {"completion": "A."}]), expected["ids0"]
    np.testing.assert_array_equal(batch["tokens"][0, : len(ids)], ids)
    found = logits_in(model, batch)[0, len(ids) - 1]
    np.testing.assert_allclose(found, expected["logits0"], atol=2e-3)
    assert chat(model, [record], max_tokens=12) == expected["answers"].tolist()
    assert batch["images"].are_here.sum() == 192 and "red" in expected["answers"][0].lower()
