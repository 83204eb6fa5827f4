"""The model check, and the fields of a batch that must not be ignored."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from helpers import assert_same_bits, compilations, make_mesh, snapshot
from maxengine import Mean, restore_model
from maxengine.post_training import (
    DPOEngine,
    GRPOEngine,
    SFTEngine,
    TokenEngine,
    pack,
    pad,
    token_logprobs,
)

RNG = np.random.default_rng(0)
EXAMPLES = [{"tokens": RNG.integers(1, 16, n), "loss_mask": np.ones(n, bool)} for n in [5, 7] * 4]
PACKED, PADDED = (next(way(EXAMPLES, length=12, rows=4)) for way in (pack, pad))
LEFT = {
    "tokens": np.where(np.arange(12) < 4, -100, PACKED["tokens"]),
    "loss_mask": np.ones((4, 12)),
}


class Attention(nnx.Module):
    def __init__(self, seed=0, *, reach=0, dtype=jnp.float32):
        rngs, self.reach, self.dtype = nnx.Rngs(seed), reach, dtype
        self.table = nnx.Param(rngs.normal((16, 8)))
        self.head = nnx.Linear(8, 16, rngs=rngs, dtype=dtype)

    def __call__(self, tokens, segment_ids=None, visible=True):
        x = self.table[...][tokens].astype(self.dtype)[:, :, None]
        mask = jnp.tri(tokens.shape[1], k=self.reach, dtype=bool)[None] & visible
        if segment_ids is not None:
            mask &= segment_ids[:, :, None] == segment_ids[:, None, :]
        return self.head(jax.nn.dot_product_attention(x / 3, x, x, mask=mask[:, None])[:, :, 0])


class Forgetful(SFTEngine):
    def logits(self, model, batch):
        return model(batch["tokens"])


class ById(SFTEngine):
    def logits(self, model, batch):
        return model(batch["tokens"], visible=(batch["tokens"] != 0)[:, None, :])


SETUPS = pytest.mark.parametrize(
    "setup",
    [
        lambda: ({}, {}),
        lambda: ({"dtype": jnp.bfloat16}, {"mesh": make_mesh(data=2), "num_microbatches": 2}),
    ],
    ids=["plain", "bfloat16 on a mesh"],
)


@pytest.mark.slow
@SETUPS
@pytest.mark.parametrize(
    ("cls", "reach", "batch", "leak"),
    [
        (SFTEngine, 99, PADDED, "later tokens"),
        (SFTEngine, 1, PADDED, "later tokens"),
        (Forgetful, 0, PACKED, "another document"),
        (Forgetful, 0, LEFT, "padding"),
    ],
)
def test_each_leak_is_named_on_the_first_batch_of_its_kind(setup, cls, reach, batch, leak):
    layers, options = setup()
    engine = cls(Attention(reach=reach, **layers), optax.sgd(0.1), **options)
    if cls is Forgetful:
        engine.train_step(PADDED)
    before = snapshot(engine)
    for _ in range(2):
        with pytest.raises(ValueError, match=f"depends on {leak}.*check_model=False"):
            engine.train_step(batch)
    assert_same_bits(snapshot(engine), before)
    engine.check_model = False
    assert not engine.train_step(batch).skipped


@pytest.mark.slow
@SETUPS
def test_right_models_pass_with_one_more_compilation_for_each_form(setup):
    layers, options = setup()
    engine = SFTEngine(Attention(**layers), optax.sgd(0.1), **options)
    with compilations() as compiled:
        for batch in [PADDED, PACKED, LEFT] * 2:
            assert not engine.train_step(batch).skipped
    assert compiled.count("jit(predict)") == compiled.count("jit(train_step)") == 2
    assert not ById(Attention(**layers), optax.sgd(0.1), **options).train_step(LEFT).skipped


def loss_of(batch):
    return SFTEngine(Attention(), optax.sgd(0.1)).evaluate([batch])["loss"]


@pytest.mark.slow
def test_an_attention_mask_and_positions_alone_are_honoured():
    masked = {"tokens": abs(LEFT["tokens"]) % 16, "attention_mask": LEFT["tokens"] >= 0}
    assert loss_of(LEFT | masked) == pytest.approx(loss_of(LEFT))
    by_positions = {key: x for key, x in PACKED.items() if key != "segment_ids"}
    assert loss_of(by_positions) == pytest.approx(loss_of(PACKED))
    for name, x in ("position_ids", PACKED["positions"]), ("attention_mask", np.ones((4, 12, 12))):
        with pytest.raises(ValueError, match=f"{name}.* would be ignored"):
            loss_of(LEFT | {name: x})


def test_an_id_beyond_the_vocabulary_in_a_prompt_is_refused_or_on_the_device_skipped(warnings_of):
    engine = SFTEngine(Attention(), optax.sgd(0.1))
    batch = {"tokens": np.array([[1, 16, 2, 3]]), "loss_mask": np.array([[0, 0, 1, 1]])}
    with pytest.raises(ValueError, match="token id 16, which is beyond"):
        engine.train_step(batch)
    assert engine.train_step(jax.device_put(batch)).skipped
    engine.wait()
    assert "token id 16" in warnings_of()[0]


def test_a_loss_that_calls_logits_has_its_padding_handled():
    class Own(TokenEngine):
        def loss(self, model, batch):
            logprobs = token_logprobs(self.logits(model, batch), batch["tokens"])
            return Mean.of(-logprobs, where=np.arange(12) > 4)

    assert Own(Attention(), optax.sgd(0.1)).evaluate([LEFT])["loss"] == pytest.approx(loss_of(LEFT))


@pytest.mark.slow
def test_the_reference_follows_weights_that_are_loaded_before_the_first_step(tmp_path):
    SFTEngine(Attention(1), optax.sgd(0.1)).save(tmp_path)
    engine, pair = DPOEngine(Attention(), optax.sgd(0.1)), {"chosen": PADDED, "rejected": LEFT}
    engine.eval_step(pair)
    restore_model(tmp_path, engine.model)
    assert engine.train_step(pair).loss == pytest.approx(np.log(2))
    assert engine.train_step(pair).loss < np.log(2)
    assert_same_bits(snapshot(engine.reference), snapshot(Attention(1)))


def test_assigning_an_option_of_grpo_takes_effect_or_raises():
    engine, built = (GRPOEngine(Attention(), optax.sgd(0.1), temperature=t) for t in (1.0, 0.7))
    engine.logprobs(PADDED)
    engine.temperature = 0.7
    np.testing.assert_array_equal(engine.logprobs(PADDED), built.logprobs(PADDED))
    with pytest.raises(ValueError, match="ratio='row' is unknown"):
        engine.ratio = "row"
