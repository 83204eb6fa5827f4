"""The temporaries of each engine's head, for 8,192 tokens and a vocabulary of 152,000."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from maxengine.post_training import DistillEngine, DPOEngine, GRPOEngine, SFTEngine, TokenEngine
from timing import print_row

ROW = {"tokens": np.ones((1, 8192), np.int32), "loss_mask": np.ones((1, 8192), bool)}
BATCHES: dict[type[TokenEngine], dict[str, Any]] = {
    SFTEngine: ROW,
    GRPOEngine: ROW | {"advantages": np.ones(1)},
    DPOEngine: {"chosen": ROW, "rejected": ROW},
    DistillEngine: ROW,
}


class Whole(nnx.Module):
    """A head of width 576, and as little else as can be trained."""

    def __init__(self) -> None:
        self.embed = nnx.Embed(152_000, 576, rngs=nnx.Rngs(0))
        self.scale = nnx.LoRAParam(jnp.ones(576))

    def __call__(self, tokens: jax.Array) -> jax.Array:
        return self.embed.attend(self.embed(tokens) * self.scale)


class Split(Whole):
    def hidden_states(self, tokens: jax.Array) -> jax.Array:
        return self.embed(tokens) * self.scale

    def project(self, hidden: jax.Array) -> jax.Array:
        return self.embed.attend(hidden)


def gib(cls: type[TokenEngine], model: type[Whole], wrt: type) -> str:
    def build() -> TokenEngine:
        options: dict[str, Any] = {"teacher": model()} if cls is DistillEngine else {}
        return cls(model(), optax.sgd(0.1), wrt=wrt, clip_norm=1.0, **options)

    return f"{nnx.eval_shape(build).memory_report(BATCHES[cls])['temporaries'] / 2**30:.2f}"


if __name__ == "__main__":
    print(f"GiB, compiled by jax {jax.__version__} for a {jax.default_backend()} and not run.\n")
    print_row("Engine", "Whole logits", "Split, frozen", "Split, trained", header=True)
    for cls in BATCHES:
        cases = (Whole, nnx.LoRAParam), (Split, nnx.LoRAParam), (Split, nnx.Param)
        print_row(cls.__name__, *(gib(cls, *case) for case in cases))
