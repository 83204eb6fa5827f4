"""The split head, padding and packing, on a model whose tokens attend to each other."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType

from helpers import assert_close, collective_sizes, make_mesh, snapshot, train
from maxengine import Mean
from maxengine.post_training import (
    DPOEngine,
    GRPOEngine,
    SFTEngine,
    TokenEngine,
    _head,
    pack,
    pad,
)

VOCABULARY = 24


class Causal(nnx.Module):
    """Each token sees its position, and the mean of its document so far."""

    def __init__(self, seed=0, *, head="plain", vocabulary=VOCABULARY):
        rngs, self.kind = nnx.Rngs(seed), head
        self.embed, self.mix = nnx.Embed(vocabulary, 8, rngs=rngs), nnx.Linear(8, 8, rngs=rngs)
        self.head = nnx.Linear(8, vocabulary, rngs=rngs)
        if head == "sharded":
            self.head.kernel.set_metadata(out_sharding=(None, "model"))
            self.head.bias.set_metadata(out_sharding=("model",))
        if head == "normalised":
            self.head = nnx.WeightNorm(self.head, rngs=rngs)

    def body(self, tokens, segment_ids=None, positions=None):
        sees = jnp.tri(tokens.shape[1])[None]
        if segment_ids is not None:
            sees *= segment_ids[:, :, None] == segment_ids[:, None, :]
        positions = jnp.arange(tokens.shape[1]) if positions is None else positions
        x = 3 * self.embed(tokens) + jnp.sin(positions)[..., None]
        return jnp.tanh(self.mix(x + sees @ x / sees.sum(-1, keepdims=True)))

    def project(self, hidden):
        logits = 3 * (self.embed.attend(hidden) if self.kind == "tied" else self.head(hidden))
        return 2 * jnp.tanh(logits / 2) if self.kind == "capped" else logits

    def __call__(self, tokens, segment_ids=None, positions=None):
        return self.project(self.body(tokens, segment_ids, positions))


class Split(TokenEngine):
    def hidden_states(self, model, batch):
        return model.body(batch["tokens"], batch.get("segment_ids"), batch.get("positions"))

    def project(self, model, hidden):
        return model.project(hidden)


class Curious(TokenEngine):
    """A loss of the user's own, which also differentiates the entropy."""

    def loss(self, model, batch):
        scores = self.score_tokens(model, batch)
        return 2 * Mean.of(scores.logprobs**2 - scores.entropy, where=scores.mask)


ENGINES = {"sft": SFTEngine, "dpo": DPOEngine, "grpo": GRPOEngine, "own": Curious}
BODY = nnx.All(nnx.Param, nnx.PathContains("mix"))


def build(kind, split, model=None, **options):
    cls = type("Engine", (Split, ENGINES[kind]), {}) if split else ENGINES[kind]
    model = model or Causal()
    if kind in ("dpo", "grpo"):
        options = {"reference": Causal(1, head=getattr(model, "kind", "")), "beta": 0.3} | options
    return cls(model, optax.sgd(1.0), **options)


def documents(count, seed=0, longest=9):
    rng = np.random.default_rng(seed)
    return [
        {
            "tokens": rng.integers(0, VOCABULARY, size),
            "loss_mask": np.arange(size) >= rng.integers(0, size),
            "advantages": rng.normal(),
            "old_logprobs": rng.normal(-3.5, 0.5, size),
        }
        for size in rng.integers(2, longest + 1, count)
    ]


def batch_for(kind):
    chosen, rejected = documents(8), documents(8, seed=1)
    pairs = [{"chosen": a, "rejected": b} for a, b in zip(chosen, rejected, strict=True)]
    return next(pad(pairs if kind == "dpo" else chosen, length=9, rows=8))


def outcome(engine, batch):
    metrics = engine.train_step(batch).to_dict()
    assert not metrics["skipped"] and metrics["grad_norm"] > 0.01
    return snapshot(engine.model) | metrics


@pytest.fixture(autouse=True)
def chunks_of_four_tokens(request, monkeypatch):
    if "temporaries" not in request.node.name:
        monkeypatch.setitem(_head._BUDGETS, "cpu", 4 * 4 * VOCABULARY)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "head", "options"),
    [
        ("sft", "plain", {"wrt": BODY}),
        ("sft", "tied", {"num_microbatches": 2}),
        ("sft", "normalised", {}),
        ("dpo", "capped", {}),
        ("dpo", "tied", {"wrt": BODY, "num_microbatches": 2}),
        ("grpo", "capped", {"wrt": BODY, "temperature": 0.7}),
        ("own", "plain", {"wrt": BODY}),
        ("own", "tied", {}),
    ],
)
def test_the_split_head_gives_the_step_of_whole_logits(kind, head, options):
    split, whole = (build(kind, way, Causal(head=head), **options) for way in (True, False))
    assert_close(outcome(split, batch_for(kind)), outcome(whole, batch_for(kind)))


@pytest.mark.parametrize(("axes", "wrt"), [(AxisType.Auto, BODY), (AxisType.Explicit, nnx.Param)])
@pytest.mark.slow
def test_on_a_mesh_rows_stay_where_they_are_and_the_head_stays_sharded(axes, wrt):
    mesh, batch = make_mesh(axes, data=4, model=2), batch_for("sft")
    engine, whole = (
        build("sft", True, Causal(head="sharded"), mesh=mesh, wrt=wrt),
        build("sft", False, wrt=wrt),
    )
    np.testing.assert_allclose(engine.logprobs(batch), whole.logprobs(batch), atol=1e-5)
    compiled = engine.lower(batch).compile()
    assert collective_sizes(compiled)
    assert "all-gather" not in compiled.as_text() and "all-to-all" not in compiled.as_text()
    assert_close(outcome(engine, batch), outcome(whole, batch))


def test_the_head_works_only_on_the_chunks_that_scored_tokens_fill():
    class Counting(Split, SFTEngine):
        def project(self, model, hidden):
            jax.debug.callback(lambda: calls.append(hidden.shape))
            return model.project(hidden)

    calls, batch = [], {"tokens": np.ones((4, 16), int), "loss_mask": np.zeros((4, 16), bool)}
    batch["loss_mask"][:, [3, 9]] = True
    engine = Counting(Causal(), optax.sgd(1.0), wrt=BODY)
    engine.check_batch(batch)
    jax.effects_barrier()
    calls.clear()
    train(engine, [batch])
    jax.effects_barrier()
    assert calls == [(1, 4, 8)] * 2  # And none in the backward pass.


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sft", "dpo", "grpo"])
def test_temporaries_at_8192_tokens_and_a_large_vocabulary(kind):
    class Bare(Causal):
        def body(self, tokens, *_):
            return self.mix(self.embed(tokens))

    def engine():
        options = {} if kind == "sft" else {"reference": None}
        return build(kind, True, Bare(vocabulary=152_000), **options)

    row = {"tokens": np.ones((1, 8192), int), "loss_mask": np.ones((1, 8192), bool)}
    batch = {"chosen": row, "rejected": row} if kind == "dpo" else row | {"advantages": np.ones(1)}
    assert nnx.eval_shape(engine).memory_report(batch)["temporaries"] < 2**29


def test_a_later_override_of_logits_wins_over_a_split():
    class Flat(Split, SFTEngine):
        def logits(self, model, batch):
            return 0 * super().logits(model, batch)

    loss = Flat(Causal(), optax.sgd(1.0)).train_step(batch_for("sft")).loss
    np.testing.assert_allclose(loss, np.log(VOCABULARY), rtol=1e-6)


@pytest.mark.parametrize(
    ("kind", "split", "options"),
    [
        ("sft", False, {}),
        ("grpo", True, {"ratio": "sequence", "average": "sequence"}),
        ("grpo", False, {"average": 9}),
    ],
)
@pytest.mark.slow
def test_a_packed_batch_has_the_loss_and_gradients_of_its_documents_apart(kind, split, options):
    [packed], [apart] = pack(documents(8), length=20, rows=3), pad(documents(8), length=9, rows=8)
    del apart["segment_ids"], apart["positions"]
    assert packed["segment_ids"].max() >= 3
    together = outcome(build(kind, split, **options), packed)
    assert_close(together, outcome(build(kind, False, **options), apart))


@pytest.mark.slow
def test_what_cannot_take_a_packed_batch_says_so_and_takes_a_padded_one():
    class Unaware(Causal):
        def __call__(self, tokens):
            return super().__call__(tokens)

    [packed], engine = pack(documents(8), length=20, rows=3), build("sft", False, Unaware())
    with pytest.raises(ValueError, match="Unaware takes no segment_ids"):
        engine.train_step(packed)
    assert nnx.jit(SFTEngine.train_step)(engine, packed).skipped
    assert not engine.train_step(batch_for("sft")).skipped
    with pytest.raises(ValueError, match="cannot take a packed batch"):
        build("dpo", True).train_step({"chosen": packed, "rejected": packed})


@pytest.mark.slow
@pytest.mark.parametrize("split", [False, True])
def test_padding_on_the_left_gives_the_result_of_padding_on_the_right(split):
    right = batch_for("grpo")
    right["tokens"] = np.where(right.pop("segment_ids"), right["tokens"], -100)
    del right["positions"]
    shifts = (right["tokens"] < 0).sum(axis=1)
    left = {
        key: np.stack(list(map(np.roll, x, shifts))) if x.ndim == 2 else x
        for key, x in right.items()
    }
    assert_close(outcome(build("grpo", split), left), outcome(build("grpo", split), right))


def test_an_override_sees_the_padding():
    class Seeing(SFTEngine):
        def logits(self, model, batch):
            assert batch["padding"].tolist() == [[True, False, False]]
            return model(batch["tokens"])

    engine = Seeing(Causal(), optax.sgd(1.0))
    scores = engine.score_tokens(engine.model, {"tokens": np.array([[-100, 4, 5]])})
    assert scores.mask.tolist() == [[False, True, True]] and scores.logprobs[0, 2] < 0


@pytest.mark.slow
@pytest.mark.parametrize("split", [False, True])
def test_a_token_beyond_the_vocabulary_is_named(split, warnings_of):
    batch = batch_for("sft")
    batch["tokens"][5, 1], batch["loss_mask"][5, 1] = 99, True
    train(build("sft", split), [batch])
    [warning] = warnings_of()
    assert "Row 5 has the token id 99, which is beyond the model's vocabulary of 24" in warning


@given(seed=st.integers(0, 1000), rows=st.integers(1, 4), way=st.sampled_from([pad, pack]))
def test_every_example_comes_out_whole_and_once(seed, rows, way):
    examples, found = documents(30, seed), []
    for batch in way(iter(examples), length=9, rows=rows):
        assert (
            batch["tokens"].shape == (rows, 9)
            and not batch["loss_mask"][batch["segment_ids"] == 0].any()
        )
        for row, segment in itertools.product(range(rows), range(1, 10)):
            if (where := batch["segment_ids"][row] == segment).any():
                assert batch["positions"][row, where].tolist() == list(range(where.sum()))
                advantage = np.broadcast_to(batch["advantages"][row], 9)[where]
                found.append((set(advantage), batch["tokens"][row, where].tolist()))
    expected = [({x["advantages"]}, x["tokens"].tolist()) for x in examples]
    assert (
        sorted(found, key=repr) == sorted(expected, key=repr) if way is pack else found == expected
    )


def test_packing_streams_and_fills_its_rows():
    endless = itertools.cycle(documents(200, longest=64))
    batches = list(itertools.islice(pack(endless, length=64, rows=4), 20))
    assert np.mean([batch["segment_ids"] > 0 for batch in batches]) > 0.9


@pytest.mark.parametrize("way", [pad, pack])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tokens": [1] * 10}, "Example 1 has 10 tokens"),
        ({"tokens": []}, "Pass some ids"),
        ({"loss_mask": [True]}, '"loss_mask" of bool'),
        ({"text": "Hello"}, '"text" of'),
        ({"extra": 1.0}, "the same fields"),
    ],
)
def test_a_bad_example_is_named(way, change, message):
    good = {"tokens": [1, 2], "loss_mask": [False, True]}
    with pytest.raises(ValueError, match=message):
        list(way([good, good | change], length=9, rows=2))


def test_a_nan_batch_is_skipped_by_a_subclass_that_calls_its_model_in_its_own_way():
    class Own(SFTEngine):
        def loss(self, model, batch):
            return model.inner(batch["tokens"]).mean() * batch["scale"]

    engine = Own(nnx.Dict(inner=Causal()), optax.sgd(1.0), check_model=False)
    assert train(engine, [batch_for("sft") | {"scale": np.nan}])[0].skipped
