"""A model that follows `LanguageModel` gives every engine the same numbers by each of its ways."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import qwix
from flax import nnx

from helpers import snapshot
from maxengine.post_training import DPOEngine, LanguageModel, SFTEngine
from tiny import TOKENS, make_tokenizer, tuned

BATCH = {"tokens": TOKENS, "loss_mask": TOKENS > 0}


class Toy(nnx.Module):
    """Each state is the sum of its document's embeddings so far, weighted by position."""

    mesh = None
    trainable = nnx.PathContains("head")

    def __init__(self):
        self.embed, self.tokenizer = nnx.Embed(40, 8, rngs=nnx.Rngs(0)), make_tokenizer()
        self.head = nnx.Linear(8, 40, rngs=nnx.Rngs(1))

    def __call__(self, tokens, segment_ids=None, positions=None, parents=None):
        return self.project(self.hidden_states(tokens, segment_ids, positions, parents=parents))

    def hidden_states(self, tokens, segment_ids=None, positions=None, parents=None):
        sees = jnp.tri(length := tokens.shape[1])
        if segment_ids is not None:
            sees *= segment_ids[:, :, None] == segment_ids[:, None]
        if parents is not None:  # The sum over all numbers of steps up the tree.
            sees = jnp.linalg.inv(jnp.eye(length) - (parents[..., None] == jnp.arange(length)))
        positions = jnp.arange(length) if positions is None else positions
        return sees @ (self.embed(tokens) / (1 + positions[..., None]))

    def project(self, hidden):
        return self.head(hidden)

    def with_own_loss(self, compute, wrt):
        return compute()

    def check_tokenizer(self, tokenizer):
        if tokenizer.get_vocab() != self.tokenizer.get_vocab():
            raise ValueError("These are other ids.")


MODELS = pytest.mark.parametrize(
    "make", [Toy, lambda: tuned("gemma3", tokenizer=make_tokenizer())], ids=["toy", "decoder"]
)


@MODELS
def test_a_model_has_every_name_and_its_methods_agree(make):
    model = make()
    names = {*LanguageModel.__annotations__, *(x for x in vars(LanguageModel) if x[0] != "_")}
    assert {name for name in names if not hasattr(model, name)} == {"score"}

    @jax.jit
    def ways(model):
        places = jnp.arange(24)[None]
        tree = jnp.concatenate([TOKENS[:1, :5], TOKENS[1:, 5:9], TOKENS[:1, 5:9]], axis=1)
        parents, depths = places[:, :13].at[0, 9].set(5) - 1, np.r_[:9, 5:9][None]
        return (
            model(TOKENS),
            model.project(model.hidden_states(TOKENS)),
            model(TOKENS.reshape(1, 24), segment_ids=places // 12, positions=places % 12),
            model(tree, positions=depths, parents=parents),
        )

    logits, split, packed, branched = ways(model)
    np.testing.assert_allclose(split, logits, atol=1e-5)
    np.testing.assert_allclose(packed.reshape(logits.shape), logits, atol=1e-4)
    np.testing.assert_allclose(branched[0, 9:], logits[0, 5:9], atol=1e-4)
    model.check_tokenizer(model.tokenizer)
    with pytest.raises(ValueError, match="id"):
        model.check_tokenizer(make_tokenizer(alphabet="zyx"))


@pytest.mark.slow
@MODELS
def test_a_model_passes_the_check_and_only_what_it_calls_trainable_trains(make):
    engine = SFTEngine(model := make(), optax.sgd(0.1))
    before = snapshot(model)
    engine.train_step(BATCH)
    changed = {name for name, x in snapshot(model).items() if not np.array_equal(x, before[name])}
    assert changed == set(snapshot(model, model.trainable)) < set(before)


def test_a_check_that_cannot_call_the_model_raises():
    class Masked(nnx.Embed):
        def __call__(self, tokens, mask):
            return super().__call__(jnp.roll(tokens, -1)) * mask[..., None]

    class Own(SFTEngine):
        def loss(self, model, batch):
            return model(batch["tokens"], batch["loss_mask"]).mean()

    def engine(**options):
        return Own(Masked(40, 40, rngs=nnx.Rngs(0)), optax.sgd(0.1), **options)

    with pytest.raises(TypeError) as error:
        engine().train_step(BATCH)
    assert "check_model=False" in error.value.__notes__[-1]
    assert not engine(check_model=False).train_step(BATCH).skipped


@pytest.mark.slow
def test_dpo_refuses_a_model_that_is_random_in_eval_mode():
    def engine(dropout, **options):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.Embed(40, 8, rngs=rngs), nnx.Linear(8, 40, rngs=rngs))
        provider = qwix.LoraProvider(module_path=".*1", rank=2, alpha=2, dropout=dropout)
        model = qwix.apply_lora_to_model(model, provider, TOKENS, rngs=rngs)
        model.set_attributes(qwix_rngs=nnx.Rngs(1))
        nnx.update(
            model, jax.tree.map(lambda x: x + rngs.normal(x.shape), nnx.state(model, nnx.LoRAParam))
        )
        return DPOEngine(model, optax.sgd(0.1), wrt=nnx.LoRAParam, **options)

    pairs = {"chosen": BATCH, "rejected": BATCH | {"tokens": TOKENS[::-1]}}
    with pytest.raises(ValueError, match="random in eval mode"):
        engine(0.5).train_step(pairs)
    assert engine(0.0).train_step(pairs).loss == pytest.approx(np.log(2))
