"""Runs a GPU's paths on the CPU: our kernels interpreted, and a stand-in for cuDNN's."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp

from maxengine.pretrained.model import linear, recurrence, trials
from maxengine.pretrained.model.attention import cudnn, fused


def scores_of(query, key, mask, scale):
    keys = jnp.float32(key).repeat(query.shape[2] // key.shape[2], axis=2)
    scores = scale * jnp.einsum("rqhf,rshf->rhqs", jnp.float32(query), keys)
    is_seen = jnp.tri(query.shape[1], dtype=bool) & (True if mask is None else mask)
    return jnp.where(is_seen, scores, -jnp.inf)


def forward(scale, query, key, value, mask):
    scores = scores_of(query, key, mask, scale)
    values = value.repeat(query.shape[2] // key.shape[2], axis=2)
    result = jnp.einsum("rhqs,rshf->rqhf", jax.nn.softmax(scores), values).astype(query.dtype)
    return result, (query, key, value, mask, jax.nn.logsumexp(scores, axis=-1), result)


def backward(scale, saved, by_result):
    """Like cuDNN's, it depends on the saved result and totals."""
    *heads, mask, log_totals, result = saved

    def linear_part(query, key, value):
        weights = jnp.exp(scores_of(query, key, mask, scale) - log_totals[..., None])
        values = value.repeat(query.shape[2] // key.shape[2], axis=2)
        mixed = jnp.einsum("rhqs,rshf->rqhf", weights, values)
        return jnp.sum(by_result * (mixed - result * weights.sum(-1).mT[..., None]))

    return *jax.grad(linear_part, (0, 1, 2))(*heads), None


stand_in = jax.custom_vjp(lambda *inputs: forward(*inputs)[0], nondiff_argnums=(0,))
stand_in.defvjp(forward, backward)


def like_cudnn(query, key, value, *, mask, scale):
    return stand_in(scale, query, key, value, mask)


@contextlib.contextmanager
def fused_paths():
    """Returns a context in which short rows take every fused path. It yields those that did."""
    taken = set()

    def passes(trial, *sizes):
        taken.add(trial.name)
        return True

    patch = mock.patch.object
    with (
        patch(trials.Trial, "passes", passes),
        patch(cudnn, "kernel", like_cudnn),
        patch(linear, "_FEWEST_TO_JOIN", 16),
        patch(fused, "_SHORTEST_SPARSE", 16),
        patch(fused, "SPARSE", 2),  # So that rows of trees go to our own kernel.
        patch(recurrence, "_FEWEST_AT_ONCE", 16),
    ):
        jax.clear_caches()
        yield taken
    jax.clear_caches()
