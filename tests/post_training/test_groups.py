"""Grouped batches, distillation and reward models, and what their steps cost on an accelerator."""

import json

import jax
import numpy as np
import optax
import pytest
from flax import nnx

from helpers import assert_close, collective_sizes, make_mesh, snapshot, train
from maxengine import Checkpoints
from maxengine.post_training import DistillEngine, DPOEngine, GRPOEngine, RewardEngine, SFTEngine
from maxengine.pretrained import Decoder, load
from tiny import EXPECTED, MODELS, TOKENS, tuned

RNG = np.random.default_rng(0)


def ragged(*shape):
    lengths = RNG.integers(1, shape[-1] + 1, (*shape[:-1], 1))
    return np.where(np.arange(shape[-1]) < lengths, RNG.integers(40, size=shape), -100)


PROMPT, ANSWERS = ragged(8, 6), ragged(8, 3, 5)


def grouped(answers):
    return {"tokens": answers, "loss_mask": answers >= 0}


def flat(answers):
    answers = answers.reshape(8, -1, 5)
    tokens, mask = np.zeros((*answers.shape[:2], 11), int), np.zeros((*answers.shape[:2], 11), bool)
    for at in np.ndindex(answers.shape[:2]):
        prompt, answer = (x[x >= 0] for x in (PROMPT[at[0]], answers[at]))
        end = len(prompt) + len(answer)
        tokens[at][:end], mask[at][len(prompt) : end] = [*prompt, *answer], True
    return {"tokens": tokens.reshape(-1, 11), "loss_mask": mask.reshape(-1, 11)}


def pairs(form):
    return {"chosen": form(ANSWERS[:, 0]), "rejected": form(ANSWERS[:, 1])}


ADVANTAGES = RNG.normal(size=(8, 3))
GROUPS = {"prompt": PROMPT, **grouped(ANSWERS), "advantages": ADVANTAGES}
ROWS = flat(ANSWERS) | {"advantages": ADVANTAGES.ravel()}
GROUPED_PAIRS = {"prompt": PROMPT, **pairs(grouped)}


class Opaque(nnx.Module):
    """A model that cannot share a prompt."""

    trainable = nnx.LoRAParam

    def __init__(self, inner):
        self.inner = inner

    def __call__(self, tokens):
        return self.inner(tokens)


def outcome(cls, model, batch, **options):
    if cls is DistillEngine:
        options["teacher"] = tuned(mesh=model.mesh)
    engine = cls(model, optax.sgd(0.3), **options)
    losses = {str(i): np.asarray(x.loss) for i, x in enumerate(train(engine, [batch] * 2))}
    return snapshot(getattr(model, "inner", model), nnx.LoRAParam) | losses


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cls", "batches", "options"),
    [
        (GRPOEngine, (GROUPS, ROWS), {"beta": 0.1, "average": "sequence"}),
        (DPOEngine, (GROUPED_PAIRS, pairs(flat)), {}),
        (RewardEngine, (GROUPED_PAIRS, pairs(flat)), {}),
        (DistillEngine, (GROUPS, ROWS), {}),
    ],
    ids=["grpo", "dpo", "reward", "distill"],
)
@pytest.mark.parametrize("way", ["plain", "all at once"])
def test_groups_train_as_their_flat_rows(cls, batches, options, way):
    expected = outcome(cls, tuned("gemma3"), batches[1], **options)
    if way == "plain":
        actual = outcome(cls, tuned("gemma3"), batches[0], **options)
    else:
        model = tuned("gemma3", remat=True, mesh=make_mesh(data=4, model=2))
        actual = outcome(cls, model, batches[0], num_microbatches=2, **options)
    assert_close(actual, expected, 1e-4)


@pytest.mark.slow
def test_any_model_takes_groups_and_a_decoder_computes_fewer_tokens(monkeypatch):
    engines = [GRPOEngine(model, optax.sgd(0.1)) for model in (tuned(), Opaque(tuned()))]
    rows = np.asarray(engines[0].logprobs(ROWS))[ROWS["loss_mask"]]
    for engine in engines:
        np.testing.assert_allclose(
            np.asarray(engine.logprobs(GROUPS))[ANSWERS >= 0], rows, atol=1e-4
        )
    computed, run = [], Decoder.run

    def spy(self, forest, *args):
        computed.append(forest.tokens.size)
        return run(self, forest, *args)

    monkeypatch.setattr(Decoder, "run", spy)
    for engine in engines:
        engine.lower(GROUPS | {"prompt": np.tile(PROMPT, 4)})
    assert computed[0] < 0.4 * computed[-1]


def log_softmax(logits):
    logits = np.float64(logits)
    return logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))


@pytest.mark.slow
@pytest.mark.parametrize("reverse", [False, True])
def test_distillation_is_the_kl_in_float64_and_moves_only_the_student(reverse):
    teacher = load(MODELS / "gemma3")
    options = {"teacher": teacher, "temperature": 2.0, "reverse": reverse}
    engine, before = (
        DistillEngine(load(MODELS / "llama"), optax.adam(0.01), **options),
        snapshot(teacher),
    )
    metrics = train(engine, [{"tokens": TOKENS, "loss_mask": TOKENS % 3 > 0}] * 5)
    p, q = (log_softmax(EXPECTED[x] / 2) for x in ("gemma3", "llama")[:: -1 if reverse else 1])
    divergences = (np.exp(p) * (p - q)).sum(axis=-1)[:, :-1][TOKENS[:, 1:] % 3 > 0]
    assert metrics[0].loss == pytest.approx(4 * divergences.mean(), rel=1e-5)
    assert metrics[-1].loss < 0.8 * metrics[0].loss
    assert_close(snapshot(engine.teacher), before, 0)


@pytest.mark.slow
def test_a_checkpoint_without_frozen_weights_leaves_the_teacher_out(tmp_path):
    def run(until_step):
        engine = DistillEngine(tuned(), optax.sgd(0.1), teacher=load(MODELS / "gemma3"))
        checkpoints = Checkpoints(tmp_path, every=9, include_frozen=False)
        return engine.fit([flat(ANSWERS)] * 2, until_step=until_step, checkpoints=checkpoints)

    assert [run(step)["step"].tolist() for step in (1, 2)] == [[1], [1, 2]]
    entries = json.loads((tmp_path / "2" / "manifest.json").read_text())["arrays"]
    stored = " ".join(name for name, entry in entries.items() if not entry.get("omitted"))
    assert "lora_A" in stored and "teacher" not in stored


@pytest.mark.slow
def test_the_reward_loss_is_bradley_terry_in_float64_and_its_head_trains_under_lora():
    engine, batch = RewardEngine(tuned(), optax.adam(0.05), wrt=nnx.LoRAParam), pairs(flat)
    train(engine, [batch] * 2)
    head, scores = np.float64(engine.model.score.weight[0]), {}
    for name, rows in batch.items():
        hidden = np.float64(jax.jit(type(engine.model).hidden_states)(engine.model, rows["tokens"]))
        scores[name] = hidden[range(8), 10 - rows["loss_mask"][:, ::-1].argmax(axis=1)] @ head
    assert_close(jax.device_get(engine.scores(batch)), scores, 1e-4)
    expected = np.log1p(np.exp(scores["rejected"] - scores["chosen"])).mean()
    assert engine.train_step(batch).loss == pytest.approx(expected, rel=1e-4) and expected < 0.6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cls", "batch"),
    [
        (SFTEngine, flat(ANSWERS)),
        (GRPOEngine, GROUPS),
        (DPOEngine, pairs(flat)),
        (RewardEngine, GROUPED_PAIRS),
        (DistillEngine, flat(ANSWERS)),
    ],
)
def test_no_step_on_a_device_batch_waits_for_the_device(cls, batch, monkeypatch):
    options = {"teacher": tuned()} if cls is DistillEngine else {}
    engine, batch, reads = cls(tuned(), optax.sgd(0.01), **options), jax.device_put(batch), []
    earlier = jax.tree.leaves(train(engine, [batch] * 2))

    def spy_on(method):
        return lambda x, *args, **kwargs: reads.append(x) or method(x, *args, **kwargs)

    # A CPU's arrays are the host's, so jax.transfer_guard would see nothing here.
    array = type(engine.step[...])
    for name in "__array__", "__bool__", "__int__", "__float__", "item":
        monkeypatch.setattr(array, name, spy_on(getattr(array, name)))
    monkeypatch.setattr(array, "is_ready", lambda x: False)
    metrics = engine.train_step(batch)
    assert not [x for x in reads if not any(x is y for y in earlier)]
    assert float(metrics.loss) < 9 and reads[-1] is metrics.loss


@pytest.mark.slow
def test_a_trained_heads_gradient_is_reduced_once_and_outside_the_loop_over_chunks():
    engine = SFTEngine(load(MODELS / "llama3"), optax.sgd(0.1), mesh=make_mesh())
    compiled = engine.lower(flat(ANSWERS)).compile()
    everywhere, outside = (
        collective_sizes(compiled, only).count(40 * 16) for only in (False, True)
    )
    assert everywhere == outside == 2  # The embedding's, and the head's.


def test_a_reward_is_read_before_the_padding_if_the_mask_is_none():
    class Body(nnx.Embed):
        def hidden_states(self, tokens):
            return self(tokens)

    engine = RewardEngine(Body(8, 4, rngs=nnx.Rngs(0)), optax.sgd(0.1))
    engine.model.score.weight[...] += 1
    batch = {"tokens": np.array([[1, 2, 0]]), "segment_ids": np.array([[1, 1, 0]])}
    expected = float(engine.model.embedding[2].sum())
    assert float(engine.scores(batch | {"loss_mask": None})[0]) == pytest.approx(expected)
