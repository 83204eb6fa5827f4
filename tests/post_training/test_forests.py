"""A forest trains as its separate rows do, and a model that gets one wrong is refused."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from forests import as_batch, random_parents, separate_rows, text_of
from helpers import assert_close, make_mesh, snapshot, train
from maxengine.post_training import (
    DistillEngine,
    DPOEngine,
    Forest,
    GRPOEngine,
    RewardEngine,
    SFTEngine,
)
from maxengine.post_training._sizing import levels_of
from maxengine.pretrained.model import attention, recurrence
from tiny import tuned


def random_forest(seed, rows=2, length=150, forks=0.06):
    rng = np.random.default_rng(seed)
    parents = np.stack([random_parents(rng, length, forks) for _ in range(rows)])
    tokens, mask = rng.integers(40, size=parents.shape), rng.random(parents.shape) < 0.7
    is_padding = np.arange(length) >= length - rng.integers(9, size=(rows, 1))
    tokens[is_padding], mask[is_padding], parents[is_padding] = -100, False, -1
    return {"tokens": tokens, "loss_mask": mask, "parents": parents}


@pytest.mark.parametrize("seed", range(5))
def test_a_forests_numbers_are_those_of_walking_up_its_trees(seed):
    [parents] = rows = random_forest(seed, 1, 90, 0.2)["parents"]
    forest, *_ = Forest.of(rows, rows < -1, rows, None, levels=2)
    texts = [text_of(parents, place) for place in range(90)]
    ends = [1 + max(q for q in range(90) if k in texts[q]) for k in range(90)]
    forks = [sum(k in parents[q + 1 :] for k in range(q)) for q in range(90)]
    assert forest.ends.tolist() == [ends] and forest.open_forks.tolist() == [forks]
    assert forest.positions.tolist() == [[len(text) - 1 for text in texts]]
    assert levels_of({"parents": rows}) == 1 + max(forks) > 2


def loss_and_gradients(engine, batch):
    """The gradients are the change that one step of SGD makes, which is then undone."""
    before = jax.tree.map(np.array, nnx.state(engine.model, nnx.LoRAParam))
    old, loss = snapshot(engine.model, nnx.LoRAParam), engine.train_step(batch).loss
    changes = {name: x - old[name] for name, x in snapshot(engine.model, nnx.LoRAParam).items()}
    nnx.update(engine.model, before)
    assert max(abs(x).max() for x in changes.values()) > 1e-3
    return changes | {"loss": np.asarray(loss)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options", "axes"),
    [
        ("llama", {}, {}),
        ("mistral", {}, {}),
        ("gemma3", {"remat": "offload"}, {}),
        ("gemma4", {}, {}),
        ("gemma4_moe", {"remat": True}, {}),
        ("gpt_oss", {}, {}),
        ("gemma4_unified", {}, {}),
        ("qwen3_moe", {"quantize": "int8"}, {}),
        ("qwen3_5", {}, {}),
        ("qwen3_5_moe", {"remat": True, "quantize": "nf4"}, {"fsdp": 2, "model": 2}),
    ],
)
def test_random_forests_have_the_loss_and_gradients_of_their_rows(name, options, axes, monkeypatch):
    monkeypatch.setattr(attention, "_LONGEST_DENSE", 100)  # So that the forests run in tiles.
    monkeypatch.setattr(attention, "_CPU_TILE", 64)
    monkeypatch.setattr(recurrence, "CHUNK", 16)
    model = tuned(name, mesh=make_mesh(**axes) if axes else None, **options)
    engine = SFTEngine(model, optax.sgd(1.0), check_model=bool(axes))
    batches = [x for x in map(random_forest, range(40)) if levels_of(x) == 4][:4]
    assert len(batches) == 4
    for batch in batches:  # With equal levels they share a program.
        rows = as_batch(separate_rows(batch), 32, 150)
        assert_close(*(loss_and_gradients(engine, x) for x in (batch, rows)), 2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("cls", [GRPOEngine, DistillEngine])
def test_other_losses_take_forests_in_microbatches_and_in_bfloat16(cls):
    def result(batch):
        model = functools.partial(tuned, dtype=jnp.bfloat16)
        options = {"teacher": model("gemma3")} if cls is DistillEngine else {"beta": 0.1}
        engine = cls(model("qwen3"), optax.sgd(1.0), num_microbatches=2, **options)
        found = loss_and_gradients(engine, batch | {"advantages": np.ones(len(batch["tokens"]))})
        return np.concatenate([x.ravel() for x in found.values()])

    forest = random_forest(0, 2, 700, 0.01)
    found, expected = result(forest), result(as_batch(separate_rows(forest), 24, 700))
    assert np.linalg.norm(found - expected) < 0.03 * np.linalg.norm(expected)


class Summing(nnx.Module):
    """Each state is the mean of the embeddings that it sees, with a fault if that is asked for."""

    def __init__(self, fault=None):
        self.fault, self.embed = (
            fault,
            nnx.Embed(40, 40, embedding_init=jax.random.normal, rngs=nnx.Rngs(0)),
        )

    def __call__(self, tokens, parents=None, ends=None, positions=None, segment_ids=None):
        places = jnp.arange(tokens.shape[1])
        sees = jnp.tri(len(places), dtype=bool) & (segment_ids[:, None] == segment_ids[..., None])
        if self.fault != "mask":
            sees &= places[:, None] < ends[:, None]
        x = (
            self.embed(tokens)
            * jnp.cos(places if self.fault == "positions" else positions)[..., None]
        )
        before = jnp.broadcast_to(places - 1, parents.shape) if self.fault == "conv" else parents
        x += jnp.where(parents[..., None] < 0, 0, jnp.take_along_axis(x, before[..., None], axis=1))
        return x + (sees @ x) / sees.sum(axis=-1, keepdims=True)


ROWS = np.random.default_rng(0).integers(40, size=(3, 2, 9))
PAIRS = {"prompt": ROWS[0]} | {
    name: {"tokens": x, "loss_mask": x >= 0}
    for name, x in [("chosen", ROWS[1]), ("rejected", ROWS[2])]
}


@pytest.mark.parametrize(("cls", "batch"), [(SFTEngine, random_forest(1)), (DPOEngine, PAIRS)])
@pytest.mark.parametrize(
    ("fault", "message"),
    [("mask", "another branch"), ("conv", "another branch"), ("positions", "from positions")],
)
def test_the_check_finds_a_model_that_mixes_up_branches(cls, batch, fault, message):
    with pytest.raises(ValueError, match=message):
        cls(Summing(fault), optax.sgd(0.1)).train_step(batch)


@pytest.mark.slow
def test_a_users_model_that_names_parents_is_given_forests():
    engine, batch = SFTEngine(Summing(), optax.sgd(0.1)), random_forest(1)
    losses = [
        float(engine.eval_step(x).loss) for x in (batch, as_batch(separate_rows(batch), 32, 150))
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_plain_rows_show_a_fault_that_only_joining_them_would_meet(dtype):
    model = Summing("positions")
    model.embed.dtype = jnp.dtype(dtype)
    with pytest.raises(ValueError, match="from positions"):
        SFTEngine(model, optax.sgd(0.1)).train_step(PAIRS["chosen"])


@pytest.mark.slow
def test_a_model_of_trees_gets_them_from_every_method():
    class Body(Summing):
        hidden_states = Summing.__call__

        def project(self, hidden):
            return hidden

    engine, batch = SFTEngine(Summing(), optax.sgd(0.1)), random_forest(1)
    logprobs = jax.nn.log_softmax(engine.logits(engine.model, batch))
    expected = logprobs[np.arange(2)[:, None], batch["parents"], batch["tokens"]]
    np.testing.assert_allclose(
        engine.logprobs(batch), expected * (batch["parents"] >= 0), atol=1e-5
    )
    assert not RewardEngine(Body(), optax.sgd(0.1)).train_step(PAIRS).skipped


@pytest.mark.slow
def test_padding_anywhere_in_a_row_changes_no_other_tokens_score():
    engine, tokens = engine_for_orders(), np.array([[-100, 1, 2, -100, -100, 3, 4]])
    expected = engine.logprobs({"tokens": np.array([[1, 2, 3, 4]])})[0]
    for more in {}, {"parents": None}, {"parents": np.arange(-1, 6)[None]}:
        found = np.asarray(engine.logprobs({"tokens": tokens, **more}))
        np.testing.assert_allclose(found[tokens >= 0], expected, atol=1e-5)
    direct = jax.jit(lambda f: f(tokens)[0, 6] - f(tokens[tokens >= 0][None])[0, 3])(engine.model)
    assert abs(direct).max() < 1e-5


@pytest.mark.parametrize("check_model", [True, False])
def test_any_other_model_is_refused_branches(check_model):
    class Overriding(SFTEngine):
        def hidden_states(self, model, batch):
            return model.hidden_states(batch["tokens"], batch["segment_ids"])

    for cls, model in (Overriding, tuned()), (SFTEngine, nnx.Embed(40, 40, rngs=nnx.Rngs(0))):
        batch = random_forest(0, 1, 20, 0)
        with pytest.raises(ValueError, match="branches=False"):
            cls(model, optax.sgd(0.1), check_model=check_model).train_step(
                batch | {"segment_ids": np.ones((1, 20), int)}
            )


@pytest.mark.parametrize("parents", [[-1, 0, 0, 1, 3], [-1, 2, 0, 2, 3], [-1, 0, -1, 1, 3]])
def test_another_order_is_refused_and_on_a_device_is_skipped(parents):
    good = {"tokens": np.ones((1, 5), int), "loss_mask": np.ones((1, 5), bool)}
    engine, bad = engine_for_orders(), good | {"parents": np.array([parents])}
    with pytest.raises(ValueError, match="not depth-first"):
        engine.eval_step(bad)
    assert np.isfinite(
        engine.eval_step(jax.device_put(good | {"parents": np.arange(-1, 4)[None]})).loss
    )
    assert np.isnan(engine.eval_step(jax.device_put(bad)).loss)


@functools.cache
def engine_for_orders():
    return SFTEngine(tuned(), optax.sgd(0.1), check_model=False)


@pytest.mark.slow
def test_deep_nesting_on_a_device_is_skipped_by_a_recurrent_model_which_says_why(warnings_of):
    engine, batch = (
        SFTEngine(tuned("qwen3_5"), optax.sgd(0.1), check_model=False),
        random_forest(0, forks=0.3),
    )
    assert levels_of(batch) > 3
    assert train(engine, [jax.device_put(batch)])[0].skipped and "NumPy arrays" in warnings_of()[-1]
