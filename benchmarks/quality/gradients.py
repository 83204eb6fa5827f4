"""Compares each tensor's gradient in bfloat16 with float32's, in full tuning of every family."""

import argparse
import itertools
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import optax
from flax import nnx

import small
from maxengine.post_training import SFTEngine
from maxengine.pretrained import Decoder, load
from maxengine.pretrained.model import remat
from timing import machine, print_row

Gradients = dict[str, np.ndarray]
LENGTH = 1024


def natural_rows(tokens: int, vocabulary: int) -> dict[str, np.ndarray]:
    """Returns ids with Zipf's frequencies. Half of the time, an id decides the next."""
    rng, odds = np.random.default_rng(0), 1 / np.arange(1, vocabulary + 1)
    ids = rng.choice(vocabulary, (tokens // LENGTH, LENGTH), p=odds / odds.sum())
    follows = rng.random(ids[:, ::2].shape) < 0.5
    ids[:, 1::2] = np.where(follows, ids[:, ::2] * 7 % vocabulary, ids[:, 1::2])
    return {"tokens": ids, "loss_mask": np.ones(ids.shape, bool)}


def gradients(model: Decoder, tokens: int) -> Gradients:
    """Returns what an engine gives its optimizer. Under remat, a tile has 64 tokens of each row."""
    zeros = optax.tree.zeros_like
    keeping = optax.GradientTransformation(zeros, lambda grads, *_: (zeros(grads), grads))
    engine = SFTEngine(model, keeping, check_model=False)
    with mock.patch.object(remat, "_SMALL_TILE", 1):
        engine.train_step(natural_rows(tokens, model.config.vocab_size))
    flat = nnx.to_flat_state(nnx.as_pure(engine.optimizer.opt_state))
    return {".".join(map(str, path)): np.asarray(x, np.float64) for path, x in flat}


def worst(found: Gradients, expected: Gradients) -> tuple[float, str]:
    """Returns the largest error of a tensor, over its norm, and that tensor's name."""
    norm = np.linalg.norm
    return max((float(norm(found[name] - x) / norm(x)), name) for name, x in expected.items())


def errors(folder: Path | str, tokens: int) -> list[tuple[float, str]]:
    """Returns the worst without remat, and then with remat and tiles."""
    expected = gradients(load(folder, dtype="float32", remat=False), tokens)
    models = (load(folder, dtype="bfloat16", remat=x) for x in (False, True))
    return [worst(gradients(model, tokens), expected) for model in models]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=small.FAMILIES)
    parser.add_argument("--tokens", type=int, nargs="+", default=[16_384, 65_536])
    args = parser.parse_args()
    print(f"The worst tensor's error over its norm, on {machine()}.\n")
    print_row("Family", "Tokens", "Without remat", "With remat and tiles", header=True)
    with tempfile.TemporaryDirectory() as parent:
        for family, tokens in itertools.product(args.families, args.tokens):
            kinds: dict[str, Any] = {family: {}}
            if family.endswith("moe"):
                kinds[f"{family}, all experts chosen"] = small.ALL_EXPERTS
            for name, changes in kinds.items():
                found = errors(small.written(family, Path(parent), **changes), tokens)
                print_row(name, f"{tokens:,}", *(f"{x:.2%}, in {where}" for x, where in found))


if __name__ == "__main__":
    main()
