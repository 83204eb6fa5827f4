"""Holds each fused or tiled path against a plain one, in its results and its gradients.

The path runs in bfloat16 at JAX's default precision, as in training. The plain one runs in float32.
"""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

import gradients
import small
from maxengine.post_training import Forest, SFTEngine, token_logprobs
from maxengine.pretrained import LoRA, generate, load
from maxengine.pretrained.model import attention, grouped, products, recurrence, trials
from maxengine.pretrained.model.attention import Layout, fused
from maxengine.pretrained.model.attention.cudnn import Cudnn
from maxengine.pretrained.model.attention.flash import Flash, tile_sizes
from maxengine.pretrained.model.attention.layout import visible
from maxengine.pretrained.sampling import cache
from table import NotHere, largest_error, run_all, within

LIMIT = 0.03  # Of an array's norm. One rounding to bfloat16 gives about 0.002.
BFLOAT16 = jnp.dtype(jnp.bfloat16)
RNG = np.random.default_rng(0)
SCRATCH = tempfile.TemporaryDirectory()


def normal(*shape: int) -> Array:
    return jnp.asarray(RNG.normal(size=shape), jnp.bfloat16)


def compare(path: Callable[..., Array], plain: Callable[..., Array], *inputs: Any) -> str:
    @functools.partial(jax.jit, static_argnums=0)
    def results(fn: Callable[..., Array], *inputs: Any) -> Any:
        result, pull_back = jax.vjp(fn, *inputs)
        slopes = jax.random.normal(jax.random.key(0), result.shape, jnp.bfloat16)
        return result, pull_back(slopes.astype(result.dtype))

    found = results(path, *inputs)
    with jax.default_matmul_precision("highest"):
        expected = results(plain, *jax.tree.map(jnp.float32, inputs))
    return within(LIMIT, largest_error(found, expected))


def trial_of(trial: trials.Trial, *sizes: Any) -> str:
    """This is the trial that `load`'s models make before they use a fused path."""
    if jax.default_backend() != "gpu":
        raise NotHere("It needs a GPU.")
    return within(trials.TOLERANCE, trial.error(*sizes))


def attention_trials(heads: int, kv_heads: int, features: int) -> dict[str, Callable[[], str]]:
    kernels: dict[str, Any] = {"Our attention": Flash(tile_sizes(features)[0])}
    if features <= 256:
        kernels |= {"cuDNN's attention": Cudnn(False), "cuDNN's, with a mask": Cudnn(True)}
    sizes = BFLOAT16, heads, kv_heads, features
    return {
        f"{name}, with heads of {features}": functools.partial(trial_of, fused.FLASH, x, *sizes)
        for name, x in kernels.items()
    }


def attention_in_a_row_of(length: int) -> str:
    places = jnp.arange(length)[None]
    # Trees of 900 tokens: a prompt and two answers.
    parents = jnp.where(places % 900 == 0, -1, places - 1 - 300 * (places % 900 == 600))
    layout = Layout.of(Forest.of(places, places < 0, parents, None, levels=2)[0])
    window, scale = jnp.int32(500), 64**-0.5

    def plain(query: Array, key: Array, value: Array) -> Array:
        scores = scale * jnp.einsum("rqhf,rsf->rhqs", query, key[:, :, 0])
        weights = jax.nn.softmax(scores, where=visible(layout, layout, window)[:, None])
        return jnp.einsum("rhqs,rsf->rqhf", weights, value[:, :, 0])

    inputs = (normal(1, length, heads, 64) for heads in (2, 1, 1))
    return compare(lambda *x: attention.attend(*x, layout, window, scale), plain, *inputs)  # type: ignore[call-arg]


def delta_rule() -> str:
    def in_chunks(tokens: recurrence.Tokens) -> Array:
        order = recurrence.Order.of_texts(jnp.ones((1, 1200), bool))
        return recurrence.delta_rule(tokens, order, None)[0]

    def one_token(memory: Array, token: recurrence.Tokens) -> tuple[Array, Array]:
        query, key = (x / jnp.linalg.norm(x, axis=-1, keepdims=True) for x in token[:2])
        memory *= jnp.exp(token.log_decay)[:, None, None]
        errors = token.rate[:, None] * (token.value - jnp.einsum("hk,hkv->hv", key, memory))
        memory += key[:, :, None] * errors[:, None]
        return memory, jnp.einsum("hk,hkv->hv", query, memory) / 64**0.5

    def plain(tokens: recurrence.Tokens) -> Array:
        row = jax.tree.map(lambda x: x[0], tokens)
        return jax.lax.scan(one_token, jnp.zeros((2, 64, 64)), row)[1][None]

    gates = (jnp.float32(RNG.uniform(a, b, (1, 1200, 2))) for a, b in ((-0.05, 0), (0, 1)))
    heads = (normal(1, 1200, 2, 64) for _ in range(3))
    return compare(in_chunks, plain, recurrence.Tokens(*heads, *gates))  # type: ignore[call-arg]


def experts() -> str:
    stack = load(small.written("qwen3_moe", Path(SCRATCH.name))).layers.mlp.experts
    chosen = jnp.asarray(RNG.permuted(np.tile(np.arange(4), (1, 700, 1)), axis=-1)[..., :2])

    def plain(layer: Any, x: Array, weights: Array) -> Array:
        both = jnp.einsum("rti,eoi->rteo", x, layer.gate_up_proj.weight[...])
        gate, up = jnp.split(both, 2, axis=-1)
        each = jnp.einsum("rtei,eoi->rteo", jax.nn.silu(gate) * up, layer.down_proj.weight[...])
        return jnp.einsum("rtco,rtc->rto", jnp.take_along_axis(each, chosen[..., None], 2), weights)

    inputs = jax.tree.map(lambda x: x[0], stack), normal(1, 700, 64), jnp.float32(normal(1, 700, 2))
    return compare(lambda layer, x, weights: layer(x, chosen, weights), plain, *inputs)


def head_in_chunks() -> str:
    model = load(small.written("qwen3", Path(SCRATCH.name)))
    engine, tokens = SFTEngine(model, optax.sgd(0.0)), RNG.integers(small.VOCABULARY, size=(4, 300))

    def in_chunks(model: Any) -> Array:
        return engine.score_tokens(model, {"tokens": jnp.asarray(tokens)}).logprobs

    return compare(in_chunks, lambda model: token_logprobs(model(tokens), tokens), model)


def remat(setting: Any, quantize: Any = None) -> str:
    folder, options = small.written("qwen3", Path(SCRATCH.name)), {"quantize": quantize}
    models = (load(folder, lora=LoRA(8), remat=x, **options) for x in (setting, False))
    return within(LIMIT, largest_error(*(gradients.gradients(x, 2048) for x in models)))


def sampling(family: str) -> str:
    """The KV cache and the recurrent states give the log-probabilities of whole rows."""
    model, prompt = load(small.written(family, Path(SCRATCH.name))), RNG.integers(3, 200, 130)
    samples = generate(model, [list(prompt)], n=2, max_tokens=40, stop=[], key=jax.random.key(0))
    rows = np.concatenate([np.tile(prompt, (2, 1)), samples.tokens[0]], axis=1)
    expected = nnx.jit(lambda model: token_logprobs(model(rows), rows))(model)[:, len(prompt) :]
    return within(LIMIT, float(np.abs(samples.logprobs[0] - expected).max()))


if __name__ == "__main__":
    partial = functools.partial
    checks: dict[str, Callable[[], str]] = {
        **attention_trials(32, 8, 128),
        **attention_trials(16, 4, 256),
        **attention_trials(8, 2, 512),
        "A weight and its adapter in one product": partial(trial_of, products.JOINED, BFLOAT16),
        "The product in fp8": partial(trial_of, products.FP8_PRODUCT, BFLOAT16),
        "The experts' grouped product": partial(trial_of, grouped.GROUPED, BFLOAT16, 128),
        "The delta rule at once": partial(trial_of, recurrence.AT_ONCE, BFLOAT16),
        "The KV cache in place": partial(trial_of, cache.IN_PLACE, BFLOAT16, 4, 128),
        "The same for a reply": partial(trial_of, cache.IN_PLACE, BFLOAT16, 64, 128),
        "Attention on 400 tokens": partial(attention_in_a_row_of, 400),
        "Attention on 5,000 tokens": partial(attention_in_a_row_of, 5000),
        "The delta rule in chunks": delta_rule,
        "Experts in tiles": experts,
        "The head in chunks": head_in_chunks,
        "The default plan, on an fp8 base": partial(remat, None, "fp8"),
        "Remat, on an NF4 base": partial(remat, True, "nf4"),
        "Offloaded inputs": partial(remat, "offload"),
        **{f"Sampling from {x}": partial(sampling, x) for x in ("gemma4", "qwen3_5")},
    }
    run_all("Fused and tiled paths against plain ones", checks)
