"""One causal attention for every forest: rows, packed documents, groups and branches."""

import jax
import jax.numpy as jnp
from jax import Array

from maxengine.pretrained.model import device
from maxengine.pretrained.model.attention import fused, tiled
from maxengine.pretrained.model.attention.layout import Layout, visible

__all__ = ["Layout", "attend"]

_LONGEST_DENSE = 512  # Up to this length, one tile holds all of a row's scores.
_CPU_TILE = 128  # Its scores stay in a CPU's caches, and few are masked among short answers.
_SCORES_IN_A_TILE = 2**25  # On an accelerator, for all rows and heads. Each takes 4 bytes.


def attend(
    query: Array,
    key: Array,
    value: Array,
    layout: Layout,
    window: Array,
    scale: float,
    sinks: Array | None = None,
) -> Array:
    """Attends within rows, in memory that grows with their length and not with its square.

    Args:
      query: [rows, length, heads, features].
      key, value: The same, with a divisor of that many heads.
      window: How many positions back a query sees, its own included.
      sinks: A score for each head that takes part in its softmax, and has no value.
    """
    rows, length, heads, _ = query.shape
    if kernels := fused.kernels_for(query, key, sinks is not None, layout.reach is not None):
        return fused.attend(query, key, value, layout, window, scale, kernels, sinks)
    if length > _LONGEST_DENSE:
        fits = int((_SCORES_IN_A_TILE / (device.rows_per_device(rows) * heads)) ** 0.5)
        largest = _CPU_TILE if device.is_cpu() else max(fits // 128, 1) * 128
        return tiled.attend(query, key, value, layout, window, scale, largest, sinks)
    return _dense(query, key, value, visible(layout, layout, window), scale, sinks)


def _dense(
    query: Array, key: Array, value: Array, mask: Array, scale: float, sinks: Array | None
) -> Array:
    """JAX's own attention asks for a kind of bfloat16 product that a T4 and a V100 lack."""
    grouped = query.reshape(*key.shape[:3], -1, query.shape[-1])
    scores = jnp.einsum("rqkgf,rskf->rkgqs", grouped, key, preferred_element_type=jnp.float32)
    scores = jnp.where(mask[:, None, None], scale * scores, tiled.MASKED)
    weights = jax.nn.softmax(scores)
    if sinks is not None:
        totals = jax.nn.logsumexp(scores, axis=-1, keepdims=True)
        weights *= jax.nn.sigmoid(totals - sinks.reshape(*scores.shape[1:3], 1, 1))
    return jnp.einsum("rkgqs,rskf->rqkgf", weights.astype(value.dtype), value).reshape(query.shape)
