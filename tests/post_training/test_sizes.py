"""The count of real tokens decides a program, and padding is hardly computed."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from helpers import assert_close, compilations, make_mesh, snapshot, train
from maxengine import Engine
from maxengine.post_training import DPOEngine, GRPOEngine, RewardEngine, SFTEngine, any_width
from maxengine.post_training._sizing import rounded_up, size_of
from maxengine.pretrained import Decoder, chat_batches
from tiny import TOKENS, make_tokenizer, tuned


def trained(model, batch, cls=GRPOEngine, **options):
    losses = train(cls(model, optax.sgd(0.3), check_model=False, **options), [batch])
    return snapshot(model, model.trainable) | {"loss": np.asarray(losses[-1].loss)}


def ragged(rng, *shape, longest=None):
    """With `longest`, the array is as wide as its longest row, as most collators make it."""
    lengths = rng.integers(1, longest or shape[-1] // 4, (*shape[:-1], 1))
    width = lengths.max() if longest else shape[-1]
    return np.where(np.arange(width) < lengths, rng.integers(40, size=(*shape[:-1], width)), -100)


def answers(tokens):
    return {"tokens": tokens, "loss_mask": tokens >= 0}


def groups(seed=0, longest=None, rows=16):
    rng = np.random.default_rng(seed)
    prompt, tokens = (
        ragged(rng, rows, 40, longest=longest),
        ragged(rng, rows, 3, 50, longest=longest),
    )
    return {"prompt": prompt, **answers(tokens), "advantages": rng.normal(size=(rows, 3))}


def pairs(seed, longest, has_prompt=True):
    prompt, *both = (
        ragged(np.random.default_rng([seed, i]), 8, 0, longest=longest) for i in range(3)
    )
    batch = dict(zip(["chosen", "rejected"], map(answers, both), strict=True))
    return batch | {"prompt": prompt} if has_prompt else batch


def real_tokens(batch):
    return sum(int((x >= 0).sum()) for x in jax.tree.leaves(batch) if x.dtype.kind == "i")


@pytest.fixture
def shapes(monkeypatch):
    """The shape of the tokens in each pass of a decoder that is traced."""
    seen, run = [], Decoder.run

    def spy(self, forest, *args):
        seen.append(forest.tokens.shape)
        return run(self, forest, *args)

    monkeypatch.setattr(Decoder, "run", spy)
    return seen


def test_each_doubling_has_two_sizes():
    assert sorted(set(map(rounded_up, range(1025)))) == [128, 192, 256, 384, 512, 768, 1024]
    assert all(count <= rounded_up(count) < 1.5 * count for count in range(128, 9999))


@pytest.mark.parametrize(
    ("cls", "make"),
    [
        (GRPOEngine, lambda *x: groups(*x, rows=8)),
        (DPOEngine, pairs),
        (DPOEngine, lambda *x: pairs(*x, has_prompt=False)),
    ],
    ids=["grpo", "dpo", "flat dpo"],
)
def test_lengths_that_drift_eightfold_give_few_forms_that_are_mostly_real(cls, make, warnings_of):
    engine = cls(tuned(), optax.sgd(0.1))
    batches = [make(step, int(32 * 8 ** (step / 499))) for step in range(500)]
    given = [engine.batch_for_loss(batch, stacked=False) for batch in batches]
    sizes = [size_of(x).tokens for x in given]
    forms = {(jax.tree.structure(x), str(jax.tree.map(np.shape, x))) for x in given}
    assert len(forms) <= 9 and sum(map(real_tokens, batches)) > 0.8 * sum(sizes)
    assert [x.split()[6] for x in warnings_of()] == [f"{x:,}" for x in dict.fromkeys(sizes)]


@pytest.mark.parametrize("outliers", [0, 2])
def test_over_four_fifths_of_the_tokens_of_read_pairs_are_real(outliers):
    lengths = np.random.default_rng(0).lognormal(4, 0.5, (400, 3)).astype(int)
    lengths[:outliers] *= 8
    lines = [{"prompt": "a" * p, "chosen": "b" * c, "rejected": "c" * r} for p, c, r in lengths]
    engine, batches = (
        DPOEngine(tuned(), optax.sgd(0.1)),
        chat_batches(lines, make_tokenizer(), length=4096, rows=4),
    )
    sizes = [size_of(engine.batch_for_loss(batch, stacked=False)).tokens for batch in batches]
    assert sum(map(real_tokens, batches)) > 0.8 * sum(sizes) and len(set(sizes)) <= 6


def widened(batch, extra):
    def pad(x):
        widths = [(0, 0)] * (x.ndim - 1) + [(0, extra)]
        return np.pad(x, widths, constant_values=-100 * (x.dtype != bool))

    return batch | {name: pad(batch[name]) for name in ("prompt", "tokens", "loss_mask")}


@pytest.mark.slow
def test_a_width_compiles_no_step_and_changes_no_result():
    engine, batch = (
        GRPOEngine(tuned(), optax.sgd(0.0), reference=False, check_model=False),
        groups(),
    )

    def results(batch):
        return (
            engine.train_step(batch).grad_norm,
            engine.eval_step(batch).loss,
            engine.logprobs(batch),
        )

    *before, scores = results(batch)
    with compilations() as compiled:
        *after, wider = results(widened(batch, 2000))
    assert before == after and set(compiled) <= {"jit(pad)"}
    np.testing.assert_array_equal(wider, np.pad(scores, [(0, 0), (0, 0), (0, 2000)]))


@pytest.mark.parametrize("is_marked", [False, True])
def test_a_subclass_sees_its_own_widths_unless_it_says_that_they_do_not_matter(is_marked, shapes):
    class Own(GRPOEngine):
        @(any_width if is_marked else lambda x: x)
        def loss(self, model, batch):
            assert set(batch) == set(groups()) and (batch["tokens"].shape[-1] != 50) == is_marked
            return super().loss(model, batch)

    Own(tuned(), optax.sgd(0.1), reference=False).lower(groups())
    assert shapes == [(1, rounded_up(real_tokens(groups())))]


@pytest.mark.parametrize(
    ("axes", "rows"),
    [({}, 1), pytest.param({"data": 2, "fsdp": 2, "model": 2}, 4, marks=pytest.mark.slow)],
)
def test_counted_groups_train_as_those_on_a_device(shapes, axes, rows):
    model = tuned("gemma3", mesh=make_mesh(**axes) if axes else None)
    counted = trained(model, groups(), reference=False, num_microbatches=2)
    assert shapes[-1][0] == rows
    padded = trained(tuned("gemma3"), jax.device_put(groups()), reference=False)
    assert shapes[-1] == (16, 190)
    assert_close(counted, padded, 1e-4)


@pytest.mark.slow
def test_flat_rows_and_pairs_lose_their_padding_on_either_side(shapes):
    batch = pairs(0, 60, has_prompt=False)
    batch["rejected"] = jax.tree.map(np.fliplr, batch["rejected"])
    for cls, each in (DPOEngine, batch), (SFTEngine, batch["rejected"]):
        counted = trained(tuned("qwen3_5"), each, cls)
        assert shapes[-1] == (1, rounded_up(real_tokens(each)))
        assert_close(counted, trained(tuned("qwen3_5"), jax.device_put(each), cls), 1e-4)


@pytest.mark.slow
def test_a_block_of_steps_has_the_size_of_its_largest(shapes):
    small, large = groups(), groups(1) | {"prompt": np.ones((16, 40), int)}
    engines = [GRPOEngine(tuned(), optax.sgd(0.1), check_model=False) for _ in range(2)]
    engines[0].train_steps(jax.tree.map(lambda *x: np.stack(x), small, large))
    assert shapes[-1] == (1, rounded_up(real_tokens(large)))
    train(engines[1], [small, large])
    assert_close(*(snapshot(x.model, nnx.LoRAParam) for x in engines), 1e-4)


@pytest.mark.slow
def test_diagnosis_on_a_mesh_blames_only_the_broken_group():
    model = tuned(mesh=make_mesh(data=2), dtype=jnp.float32)
    engine, batch = GRPOEngine(model, optax.sgd(0.1), reference=False, check_model=False), groups()
    batch = jax.tree.map(lambda x: x[:4], batch)
    batch["tokens"][0], batch["advantages"][3] = 5, np.nan  # The first fills most of its row.
    assert train(engine, [batch])[0].skipped
    assert np.isnan(engine.diagnose().row_losses).tolist() == [False, False, False, True]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["a copy", "in place", "every leaf"])
def test_a_loss_may_put_more_tokens_in_a_batch_and_never_gets_a_wrong_result(way):
    class Filling(SFTEngine):
        def loss(self, model, batch):
            if way == "every leaf":  # That keeps the size, which is then too small.
                return super().loss(model, jax.tree.map(lambda x: jnp.maximum(x, 1), batch))
            batch = dict(batch) if way == "a copy" else batch
            batch["tokens"] = jnp.maximum(batch["tokens"], 1)
            return super().loss(model, batch)

    tokens = np.where(np.arange(128) < 2, 5, -100) * np.ones((1, 4, 1), int)
    engine = Filling(tuned(), optax.sgd(0.1), check_model=False)
    loss = engine.eval_step({"prompt": TOKENS[:1], **answers(tokens)}).loss
    assert np.isnan(loss) == (way == "every leaf")


@pytest.mark.slow
def test_old_programs_are_freed_and_a_cycle_of_shapes_stops_compiling():
    def alive():
        gc.collect()
        return len(jax.devices()[0].client.live_executables())

    engine = Engine(nnx.Linear(1, 1, rngs=nnx.Rngs(0)), optax.sgd(0.1), lambda f, x: f(x).sum())
    batches = [np.ones((rows, 1), "f4") for rows in range(1, 17)]
    train(engine, batches[:10])
    before = alive()
    train(engine, batches[10:])
    assert alive() <= before
    train(engine, batches)
    with compilations() as compiled:
        train(engine, batches)
    assert not compiled


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "qwen3_5_moe"])
def test_each_device_does_as_much_on_any_mesh_of_four(name):
    def flops(batch_spec=None, **axes):
        model = tuned(name, mesh=make_mesh(**axes))
        engine = SFTEngine(model, optax.sgd(0.1), batch_spec=batch_spec)
        return engine.lower(answers(np.ones((8, 64), int))).compile().cost_analysis()["flops"]

    assert flops(data=2, fsdp=2) < 1.1 * flops(data=4) < flops(jax.P("data"), data=2, fsdp=2)


def test_a_memory_report_is_for_the_largest_size_that_a_shape_can_need(shapes):
    batch = {"prompt": np.ones((1, 16), int), **answers(np.ones((1, 8, 64), int))}
    batch["tokens"][0, 0, -1] = -100
    engine = SFTEngine(tuned(), optax.sgd(0.1))
    for each in batch, jax.eval_shape(lambda: batch):
        engine.lower(each)
    assert shapes == [(1, 768)]  # They share a program.
    flat = jax.eval_shape(
        lambda: dict.fromkeys(["chosen", "rejected"], answers(np.ones((8, 33), int)))
    )
    DPOEngine(tuned(), optax.sgd(0.1)).lower(flat)
    assert shapes[-1] == (1, 768)


@pytest.mark.slow
@pytest.mark.parametrize("extra", ["no mask", "id", "reference_logprobs", "batch_spec"])
def test_flat_pairs_that_could_not_be_groups_stay_flat(extra, shapes):
    batch, options = pairs(0, 60, has_prompt=False), {}
    if extra == "no mask":
        batch = {name: {"tokens": x["tokens"]} for name, x in batch.items()}
    elif extra == "batch_spec":
        batch = jax.tree.map(lambda x: x[:, :40], batch)
        options = {"mesh": make_mesh(data=2, seq=2), "batch_spec": jax.P("data", "seq")}
    else:
        batch["chosen"][extra] = np.zeros(8 if extra == "id" else batch["chosen"]["tokens"].shape)
    RewardEngine(tuned(), optax.sgd(0.1), **options).lower(batch)
    assert shapes[-1] == batch["rejected"]["tokens"].shape
