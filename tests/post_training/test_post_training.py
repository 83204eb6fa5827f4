import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import qwix
from flax import nnx
from jax.sharding import AxisType

from helpers import TESTS, assert_close, assert_same_bits, compilations, make_mesh, snapshot, train
from maxengine import SkipReason
from maxengine.post_training import (
    DPOEngine,
    GRPOEngine,
    SFTEngine,
    group_advantages,
    token_logprobs,
)

VOCABULARY = 16


class Bigram(nnx.Module):
    def __init__(self, seed=0, *, lora=False, width=8, dropout=0.0):
        rngs = nnx.Rngs(seed)
        self.embed = nnx.Embed(VOCABULARY, width, rngs=rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)
        self.head = nnx.Linear(width, VOCABULARY, rngs=rngs)
        if lora:
            self.head = nnx.LoRA(width, 2, VOCABULARY, base_module=self.head, rngs=rngs)

    def __call__(self, tokens):
        return 3 * self.head(self.dropout(self.embed(tokens)))


def sft_batch(seed=0):
    rng = np.random.default_rng(seed)
    tokens = rng.integers(0, VOCABULARY - 1, (8, 6))
    return {"tokens": tokens, "loss_mask": np.arange(6) < rng.integers(2, 7, (8, 1))}


def dpo_batch():
    return {"chosen": sft_batch(0), "rejected": sft_batch(1)}


def grpo_batch():
    rng = np.random.default_rng(2)
    old = exact_logprobs(Bigram(), sft_batch()) + rng.normal(0, 0.3, (8, 6))
    return sft_batch() | {"advantages": rng.normal(size=8), "old_logprobs": old}


def exact_logits(model, batch):
    embedding, kernel, bias = (
        np.float64(x[...]) for x in (model.embed.embedding, model.head.kernel, model.head.bias)
    )
    return 3 * (embedding[batch["tokens"]] @ kernel + bias)


def exact_logprobs(model, batch):
    logits, result = exact_logits(model, batch), np.zeros(batch["tokens"].shape)
    for (row, t), token in np.ndenumerate(batch["tokens"]):
        if t > 0:
            result[row, t] = logits[row, t - 1, token] - np.log(np.exp(logits[row, t - 1]).sum())
    return result


def counted(batch):
    return batch["loss_mask"] & (np.arange(6) > 0)


def exact_sft(model, batch):
    hits = exact_logits(model, batch).argmax(-1)[:, :-1] == batch["tokens"][:, 1:]
    loss = -exact_logprobs(model, batch)[counted(batch)].mean()
    return {"loss": loss, "accuracy": hits[counted(batch)[:, 1:]].mean()}


def exact_dpo(model, batch):
    def log_ratio(x):
        return ((exact_logprobs(model, x) - exact_logprobs(Bigram(1), x)) * counted(x)).sum(1)

    margin = 0.3 * (log_ratio(batch["chosen"]) - log_ratio(batch["rejected"]))
    p = 1 / (1 + np.exp(-margin))
    loss = -(0.9 * np.log(p) + 0.1 * np.log(1 - p)).mean()
    rewards = {f"reward_{key}": 0.3 * log_ratio(x).mean() for key, x in batch.items()}
    rewards |= {"reward_margin": margin.mean(), "reward_accuracy": (margin > 0).mean()}
    return {"loss": loss} | rewards


def exact_grpo(model, batch):
    new, mask, gain = exact_logprobs(model, batch), counted(batch), batch["advantages"][:, None]
    ratio = np.exp(new - batch["old_logprobs"])
    objective = np.minimum(ratio * gain, np.clip(ratio, 0.9, 1.3) * gain)
    to_reference = np.exp(exact_logprobs(Bigram(1), batch) - new)
    kl = to_reference - np.log(to_reference) - 1
    clipped = ((ratio > 1.3) & (gain > 0)) | ((ratio < 0.9) & (gain < 0))
    results = {"loss": 0.2 * kl - objective, "kl": kl, "clip_fraction": clipped}
    p = np.exp(np.roll(exact_logits(model, batch), 1, axis=1))
    p /= p.sum(axis=-1, keepdims=True)
    results["entropy"] = -(p * np.log(p)).sum(axis=-1)
    return {name: x[mask].mean() for name, x in results.items()}


def make(kind, model=None, **options):
    model, tx = model or Bigram(), optax.sgd(1.0)
    if kind == "sft":
        return SFTEngine(model, tx, **options), sft_batch()
    if kind == "dpo":
        own = {"beta": 0.3, "label_smoothing": 0.1, "reference": Bigram(1)}
        return DPOEngine(model, tx, **own | options), dpo_batch()
    own = {"beta": 0.2, "clip_low": 0.1, "clip_high": 0.3, "reference": Bigram(1)}
    return GRPOEngine(model, tx, **own | options), grpo_batch()


EXACT = {"sft": exact_sft, "dpo": exact_dpo, "grpo": exact_grpo}
KINDS = pytest.mark.parametrize("kind", EXACT)


@KINDS
@pytest.mark.parametrize("split", [False, True])
def test_loss_metrics_and_gradient_match_the_formula_in_float64(kind, split):
    mesh = make_mesh(AxisType.Explicit, data=4)
    options = {"mesh": mesh, "strategy": "fsdp", "num_microbatches": 2} if split else {}
    engine, batch = make(kind, **options)
    metrics = engine.train_step(batch).to_dict()
    for name, expected in EXACT[kind](Bigram(), batch).items():
        np.testing.assert_allclose(metrics[name], expected, rtol=1e-5, err_msg=name)

    assert_moved_against_the_slope(engine, lambda model: EXACT[kind](model, batch)["loss"])


def assert_moved_against_the_slope(engine, exact_loss):
    model = Bigram()

    def loss_at(bias):
        model.head.bias.set_value(bias)
        return exact_loss(model)

    slopes = [(loss_at(step) - loss_at(-step)) / 2e-6 for step in 1e-6 * np.eye(VOCABULARY)]
    np.testing.assert_allclose(-np.asarray(engine.model.head.bias[...]), slopes, atol=1e-5)


def test_logprobs_are_forward_only_and_in_eval_mode():
    engine = SFTEngine(Bigram(dropout=0.5), optax.sgd(1.0), num_microbatches=2)
    before = snapshot(engine)
    logprobs = engine.logprobs({"tokens": sft_batch()["tokens"]})
    np.testing.assert_allclose(logprobs, exact_logprobs(engine.model, sft_batch()), atol=1e-5)
    assert_same_bits(snapshot(engine), before)


@pytest.mark.slow
@KINDS
def test_padding_with_minus_100_and_infinite_logits_changes_nothing(kind):
    class Forbidding(Bigram):
        def __call__(self, tokens):
            return super().__call__(tokens).at[..., -1].set(-jnp.inf)

    def pad(batch, token):
        if "chosen" in batch:
            return {key: pad(x, token) for key, x in batch.items()}
        padded = batch | {"tokens": np.where(batch["loss_mask"], batch["tokens"], token)}
        if "old_logprobs" in batch and token:
            padded["old_logprobs"] = np.where(batch["loss_mask"], batch["old_logprobs"], -np.inf)
        return padded

    results = []
    for token in 0, -100, VOCABULARY - 1:
        engine, batch = make(kind, Forbidding())
        metrics = engine.train_step(pad(batch, token)).to_dict()
        assert not metrics["skipped"]
        results.append(snapshot(engine.model) | metrics)
    assert_close(results[1], results[0])
    assert_close(results[2], results[0])


def test_dpo_starts_at_ln_2_and_its_reference_never_moves(tmp_path):
    engine = DPOEngine(Bigram(), optax.adam(0.1))
    metrics = train(engine, [dpo_batch()] * 5)
    np.testing.assert_allclose(metrics[0].loss, np.log(2), rtol=1e-6)
    assert metrics[-1].loss < 0.6
    engine.save(tmp_path)
    resumed = DPOEngine(Bigram(5), optax.adam(0.1))
    resumed.restore(tmp_path)
    for each in engine, resumed:
        each.train_step(dpo_batch())
        assert_same_bits(snapshot(each.reference), snapshot(Bigram()))
    assert_same_bits(snapshot(resumed), snapshot(engine))


def test_the_reference_runs_in_eval_mode_and_the_users_copy_is_left_alone():
    reference = Bigram(1, dropout=0.9)
    engine, batch = make("dpo", reference=reference)
    np.testing.assert_allclose(
        engine.train_step(batch).loss, exact_dpo(Bigram(), batch)["loss"], 1e-5
    )
    assert not reference.dropout.deterministic


def with_qwix(width):
    provider = qwix.LoraProvider(module_path=".*head", rank=2, alpha=2.0)
    tokens = jnp.zeros((1, 6), jnp.int32)
    return qwix.apply_lora_to_model(Bigram(width=width), provider, tokens, rngs=nnx.Rngs(0))


@pytest.mark.parametrize("way", ["nnx", "qwix", "fsdp"])
@pytest.mark.slow
def test_lora_with_a_reference_holds_the_base_once_and_outputs_none_of_it(tmp_path, way):
    def build():
        model = with_qwix(4096) if way == "qwix" else Bigram(lora=True, width=4096)
        options = {"mesh": make_mesh(), "strategy": "fsdp"} if way == "fsdp" else {}
        return DPOEngine(model, optax.sgd(0.1), wrt=nnx.LoRAParam, **options)

    def base(model):
        arrays = jax.tree.leaves(nnx.state(model, nnx.All(nnx.Param, nnx.Not(nnx.LoRAParam))))
        return [x.addressable_shards[0].data.unsafe_buffer_pointer() for x in arrays]

    engine, resumed = build(), build()
    before = base(engine.model)
    metrics = train(engine, [dpo_batch()] * 3)
    assert metrics[-1].loss < metrics[0].loss
    assert base(engine.model) == base(engine.reference) == before
    stats = engine.lower(dpo_batch()).compile().memory_analysis()
    assert stats.output_size_in_bytes < engine.memory_report(dpo_batch())["parameters"] / 10
    engine.save(tmp_path)
    resumed.restore(tmp_path)
    resumed.train_step(dpo_batch())
    assert base(resumed.model) == base(resumed.reference)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dpo", "grpo"])
def test_beta_changes_without_compiling(kind):
    (engine, batch), (expected, _) = make(kind), make(kind, beta=0.5)
    engine.train_step(batch)
    nnx.update(engine.model, nnx.state(Bigram()))
    engine.beta[...] = 0.5
    with compilations() as compiled:
        loss = engine.train_step(batch).loss
    assert loss == expected.train_step(batch).loss and not compiled


def test_group_advantages():
    rewards = np.random.default_rng(0).normal(size=(3, 4))
    expected = (rewards - rewards.mean(1, keepdims=True)) / rewards.std(1, ddof=1, keepdims=True)
    np.testing.assert_allclose(group_advantages(rewards), expected, atol=1e-5)
    np.testing.assert_allclose(group_advantages(rewards.ravel(), 4), expected.ravel(), atol=1e-5)
    with jax.debug_nans():
        assert not group_advantages(np.full((2, 7), 1000.1)).any()
        assert not group_advantages([3.0, 4.0], 1).any()
    with pytest.raises(ValueError, match="groups of 5"):
        group_advantages(rewards.ravel(), 5)


@pytest.mark.slow
def test_several_epochs_over_one_rollout():
    engine = GRPOEngine(Bigram(), optax.sgd(0.5))
    batch = jax.tree.map(jnp.asarray, sft_batch() | {"advantages": np.linspace(-1, 1, 8)})
    on_policy = GRPOEngine(Bigram(), optax.sgd(0.5)).train_step(batch)
    batch["old_logprobs"] = engine.logprobs(batch)
    metrics = train(engine, [batch] * 6)
    np.testing.assert_allclose(metrics[0].grad_norm, on_policy.grad_norm, rtol=1e-5)
    assert metrics[0].aux["clip_fraction"] == 0 < metrics[-1].aux["clip_fraction"]
    assert metrics[-1].aux["kl"] > 0 and not any(x.is_deleted() for x in batch.values())


def test_a_rollout_with_every_row_masked_is_an_empty_step():
    engine, batch = make("grpo")
    batch["loss_mask"] = np.zeros((8, 6), bool)
    assert engine.train_step(batch).skip_reason == SkipReason.EMPTY


def test_an_overflowing_kl_does_not_matter_at_beta_0():
    model = Bigram()
    model.head.bias[0] = 100.0
    engine = GRPOEngine(model, optax.sgd(0.1), reference=Bigram())
    metrics = engine.train_step(sft_batch() | {"advantages": np.ones(8)})
    assert not metrics.skipped and metrics.aux["kl"] == np.inf


def test_logits_can_be_overridden():
    class Tempered(SFTEngine):
        def logits(self, model, batch):
            return model(batch["tokens"]) * batch["scale"]

    loss = Tempered(Bigram(), optax.sgd(1)).train_step(sft_batch() | {"scale": 0.0}).loss
    np.testing.assert_allclose(loss, np.log(VOCABULARY), rtol=1e-6)


def test_errors_name_the_field():
    engine, batch = make("grpo")
    with pytest.raises(ValueError, match='no "advantages"'):
        engine.train_step(sft_batch())
    with pytest.raises(ValueError, match=r'"old_logprobs"\] has shape \(8, 5\).*\(8, 6\)'):
        engine.train_step(batch | {"old_logprobs": np.zeros((8, 5))})
    with pytest.raises(ValueError, match="unshifted"):
        token_logprobs(np.zeros((1, 2, 4)), np.zeros((1, 3), int))
    with pytest.raises(ValueError, match="beta=-1"):
        make("dpo", beta=-1)
    with pytest.raises(ValueError, match="the model itself"):
        make("dpo", model := Bigram(), reference=model)


def test_a_memory_report_from_shapes_counts_a_shared_base_once():
    def build():
        return DPOEngine(Bigram(lora=True), optax.sgd(0.1), wrt=nnx.LoRAParam)

    base, adapters = 16 * 8 + 8 * 16 + 16, 8 * 2 + 2 * 16
    for engine in build(), nnx.eval_shape(build):
        assert engine.memory_report(dpo_batch())["parameters"] == 4 * (base + 2 * adapters)


def exact_variant(model, batch, temperature=1.0, dual_clip=None, ratio="token", average="token"):
    """The losses of dual-clip PPO, GSPO and Dr. GRPO as their papers write them, row by row."""
    logits = exact_logits(model, batch) / temperature
    logprobs = logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))
    objectives = []
    for row, mask in enumerate(counted(batch)):
        [t] = np.nonzero(mask)
        log_ratios = logprobs[row, t - 1, batch["tokens"][row, t]] - batch["old_logprobs"][row, t]
        r = np.exp(np.full(len(t), log_ratios.mean()) if ratio == "sequence" else log_ratios)
        gain = np.broadcast_to(batch["advantages"][row], 6)[t]
        objective = np.minimum(r * gain, np.clip(r, 0.9, 1.3) * gain)
        if dual_clip:
            objective = np.where(gain < 0, np.maximum(objective, dual_clip * gain), objective)
        objectives.append(objective * batch.get("importance_weights", np.ones((8, 6)))[row, t])
    if average == "token":
        return -np.concatenate(objectives).mean()
    return -np.mean([x.sum() / (len(x) if average == "sequence" else average) for x in objectives])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "fields"),
    [
        ({"temperature": 0.7}, ()),
        ({"dual_clip": 1.05}, ()),
        ({"ratio": "sequence", "average": "sequence", "num_microbatches": 2}, ()),
        ({"average": 10, "num_microbatches": 2}, ("advantages", "importance_weights")),
    ],
)
def test_grpo_variants_match_their_papers_in_float64(options, fields):
    engine, batch = make("grpo", beta=0.0, reference=False, **options)
    batch |= {name: np.random.default_rng(len(name)).normal(0.5, 1, (8, 6)) for name in fields}
    formula = {key: x for key, x in options.items() if key != "num_microbatches"}
    expected = exact_variant(Bigram(), batch, **formula)
    assert abs(expected - exact_variant(Bigram(), batch)) > 1e-3
    np.testing.assert_allclose(engine.train_step(batch).loss, expected, rtol=1e-4)
    assert_moved_against_the_slope(engine, lambda model: exact_variant(model, batch, **formula))


@pytest.mark.parametrize("dropout", [False, True])
@pytest.mark.slow
def test_the_policy_is_scored_without_dropout_unless_asked(dropout):
    grpo, batch = make("grpo", Bigram(dropout=0.3), temperature=0.8, dropout=dropout)
    clipped = grpo.train_step(batch | {"old_logprobs": grpo.logprobs(batch)}).aux["clip_fraction"]
    dpo = DPOEngine(Bigram(dropout=0.3), optax.sgd(0.1), dropout=dropout)
    assert (
        (clipped > 0) == (abs(dpo.train_step(dpo_batch()).aux["reward_margin"]) > 1e-6) == dropout
    )
    grpo.score_tokens(grpo.model, sft_batch())
    assert not grpo.model.dropout.deterministic


@pytest.mark.parametrize("ratio", ["token", "sequence"])
def test_one_token_never_costs_the_step(ratio):
    engine, batch = make("grpo", ratio=ratio)
    batch["reference_logprobs"] = batch["old_logprobs"].copy()
    for name, sign in itertools.product(["old_logprobs", "reference_logprobs"], [1, -1]):
        for value in -100, -np.inf, 100:
            changed = batch[name].copy()
            changed[0, 1] = value
            metrics = engine.train_step(batch | {name: changed, "advantages": sign * np.ones(8)})
            assert not metrics.skipped and metrics.grad_norm < 1e3
            nnx.update(engine.model, nnx.state(Bigram()))


def test_rewards_that_are_nan_or_equal_but_for_rounding():
    assert group_advantages([0, np.nan, 1, 2]).tolist() == [-1, 0, 0, 1]
    assert not group_advantages([[np.nan, np.inf, 3], [np.nan] * 3]).any()
    assert not group_advantages([350, 350, 350, np.nextafter(np.float32(350), 400)]).any()
    np.testing.assert_allclose(group_advantages([350, 350.01, 350.02]), [-1, 0, 1], atol=0.01)


@pytest.mark.parametrize("kind", ["dpo", "grpo"])
def test_a_reference_that_is_not_needed_is_neither_kept_nor_run(kind):
    class Counted(Bigram):
        def __call__(self, tokens):
            calls.append(1)
            return super().__call__(tokens)

    calls, (bare, batch) = [], make(kind, reference=False)
    with pytest.raises(ValueError, match="reference_logprobs"):
        bare.train_step(batch)
    expected = EXACT[kind](Bigram(), batch)["loss"]
    for part in batch.values() if kind == "dpo" else [batch]:
        part["reference_logprobs"] = exact_logprobs(Bigram(1), part)
    for engine in bare, make(kind, reference=Counted(2))[0]:
        np.testing.assert_allclose(engine.train_step(batch).loss, expected, rtol=1e-5)
    assert not calls and not any("reference" in path for path in snapshot(bare))


@pytest.mark.parametrize(
    "option", [{"temperature": 0}, {"dual_clip": 1}, {"ratio": "row"}, {"average": 0}]
)
def test_bad_grpo_options_are_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        make("grpo", **option)


@pytest.mark.parametrize("name", ["WithEntropyBonus", "CISPOEngine"])
def test_the_objectives_of_the_docs_have_the_gradients_of_their_formulas(name):
    def exact_loss(model):
        if name == "WithEntropyBonus":
            exact = exact_grpo(model, batch)
            return exact["loss"] - 0.01 * exact["entropy"]
        gains = np.minimum(ratios, 5) * batch["advantages"][:, None]
        return -(gains * exact_logprobs(model, batch))[counted(batch)].mean()

    page, scope = (TESTS.parent / "docs" / "rl.md").read_text(), dict(globals())
    exec(re.search(rf"^class {name}.*?(?=```)", page, re.M | re.S)[0], scope)
    (batch := grpo_batch())["old_logprobs"][0] -= 3
    ratios = np.exp(exact_logprobs(Bigram(), batch) - batch["old_logprobs"])
    options = {"beta": 0.2, "clip_low": 0.1, "clip_high": 0.3} if "Bonus" in name else {}
    engine = scope[name](Bigram(), optax.sgd(1.0), reference=Bigram(1), **options)
    assert engine.train_step(batch).aux["clip_fraction"] > 0
    assert_moved_against_the_slope(engine, exact_loss)
