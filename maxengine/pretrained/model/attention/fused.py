"""Attention on a GPU, by whichever of its kernels suits the rows at hand.

cuDNN is the fastest for each tile, but skips only those above the diagonal. Our own kernel skips
all that is masked. A batch's shape does not say which is better, so the step holds both and chooses
on the device. They save the same two arrays, so the forward pass is never needed twice.
"""

import functools
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from maxengine._sharding.axes import Axes, shards_along
from maxengine.pretrained.model import device, kernels, trials
from maxengine.pretrained.model.attention import tiled
from maxengine.pretrained.model.attention.cudnn import Cudnn
from maxengine.pretrained.model.attention.flash import Flash, tile_sizes
from maxengine.pretrained.model.attention.layout import Layout, needed_by_row
from maxengine.pretrained.model.remat import MIXED
from maxengine.pretrained.model.tiles import padded

Kernel: TypeAlias = Cudnn | Flash

MULTIPLE = 128  # Rows are padded to this.
SPARSE = 0.4  # Below this share of a causal row's tiles, skipping makes up for a slower kernel.
_LONGEST_MASK = 8192  # Longer rows are seldom dense, unless they are one text.
_SHORTEST_SPARSE = 1024  # Shorter rows have too few tiles to skip.


def kernels_for(
    query: Array, key: Array, has_sinks: bool = False, looks_ahead: bool = False
) -> tuple[Kernel, ...]:
    """Returns those that work on the card and have room. The last takes any rows."""
    rows, length, heads, features = query.shape
    if query.dtype.itemsize != 2:
        if length >= _SHORTEST_SPARSE:
            FLASH.warn_of_fallback(trials.IN_FLOAT32)
        return ()
    shape, tokens = (
        (query.dtype, heads, key.shape[2], features, has_sinks, looks_ahead),
        device.rows_per_device(rows) * length,
    )
    # cuDNN's backward pass holds float32 gradients for every head of the queries. A mask takes two
    # bytes for each pair of tokens, and under jax 0.10 as much again for its unused gradient.
    workspace, mask, room = (
        4 * tokens * heads * features,
        4 * tokens * length,
        device.memory() // 32,
    )
    if length < _SHORTEST_SPARSE and not looks_ahead and CUDNN.passes(Cudnn(True), *shape):
        return (Cudnn(True),)
    ours = next((x for x in map(Flash, tile_sizes(features)) if FLASH.passes(x, *shape)), None)
    has_mask = length <= _LONGEST_MASK and workspace + mask <= room if ours else mask <= 2 * room
    wanted = [Cudnn(False)] * (workspace <= room) + [Cudnn(True)] * has_mask
    found = [x for x in wanted if not looks_ahead and CUDNN.passes(x, *shape)]
    if ours or Cudnn(True) in found:
        return (*found, ours) if ours else tuple(found)
    if length >= _SHORTEST_SPARSE:
        FLASH.passes_or_warns(Flash(tile_sizes(features)[-1]), *shape)
    return ()


def attend(
    query: Array,
    key: Array,
    value: Array,
    layout: Layout,
    window: Array,
    scale: float,
    choices: tuple[Kernel, ...],
    sinks: Array | None = None,
) -> Array:
    """As the package's `attend`, with one of the kernels that `kernels_for` gave."""
    axes = Axes.current()
    rows = axes.rows if len(key) % shards_along(axes.rows) == 0 else ()
    heads = jax.P(rows, None, axes.tensor if key.shape[2] % shards_along(axes.tensor) == 0 else ())
    specs = heads, jax.P(rows), jax.P()
    fn = kernels.on_each_device(functools.partial(_attend, choices, scale), specs, heads)
    if sinks is not None:  # Shaped so that a mesh splits them as it does the queries.
        sinks = jnp.broadcast_to(jnp.float32(sinks), (len(query), 1, len(sinks)))
    arrays = padded((query, key, value), MULTIPLE), sinks
    return fn(arrays, layout.filled_to(MULTIPLE), jnp.int32(window))[:, : query.shape[1]]


def choose(choices: tuple[Kernel, ...], layout: Layout, window: Array) -> Array:
    """Returns the index of the first kernel that suits these rows."""

    def suits(kernel: Kernel) -> Array:
        if kernel == Cudnn(has_mask=False):
            return layout.is_causal(window)
        needed = needed_by_row(layout, window, MULTIPLE)
        return needed.sum() >= SPARSE * jnp.tril(jnp.ones_like(needed)).sum()

    return jnp.array([*map(suits, choices[:-1]), True]).argmax()


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(choices: Any, scale: float, arrays: Any, layout: Layout, window: Array) -> Array:
    return _forward(choices, scale, arrays, layout, window)[0]


def _forward(choices: Any, scale: float, arrays: Any, layout: Layout, window: Array) -> Any:
    heads, sinks = arrays

    def by(kernel: Kernel) -> Any:
        result, log_totals = kernel.forward(heads, layout, window, scale)
        if sinks is None:
            return result, log_totals
        # With the sinks in both saved arrays, a kernel's backward pass is right as it is.
        without = log_totals / kernel.log_of_e
        share = jax.nn.sigmoid(without.mT - sinks)[..., None]
        totals = kernel.log_of_e * jnp.logaddexp(without, sinks.mT)
        return (result * share).astype(result.dtype), totals

    branches = [functools.partial(by, kernel) for kernel in choices]
    saved = jax.lax.switch(choose(choices, layout, window), branches)
    result, log_totals = (checkpoint_name(x, MIXED) for x in saved)
    return result, (arrays, layout, window, result, log_totals)


def _backward(choices: Any, scale: float, saved: Any, by_result: Array) -> Any:
    (heads, sinks), layout, window, result, log_totals = saved

    def by(kernel: Kernel, result: Array, log_totals: Array, by_result: Array) -> Any:
        by_heads = kernel.backward(heads, layout, window, scale, result, log_totals, by_result)
        if sinks is None:
            return by_heads, None
        weights = jnp.exp(sinks - log_totals.mT / kernel.log_of_e)
        mean_slopes = jnp.sum(jnp.float32(by_result) * result, axis=-1)
        return by_heads, -(weights * mean_slopes).sum(axis=1, keepdims=True)

    branches, index = [functools.partial(by, x) for x in choices], choose(choices, layout, window)
    return jax.lax.switch(index, branches, result, log_totals, by_result), None, None


_attend.defvjp(_forward, _backward)


def _error(
    kernel: Kernel,
    dtype: Any,
    heads: int,
    kv_heads: int,
    features: int,
    has_sinks: bool = False,
    looks_ahead: bool = False,
) -> float:
    """Tries two rows of trees under a window, or of one text if the kernel takes no other."""
    places = np.arange(380)
    # Each tree has a trunk of 20 tokens and two branches.
    lengths = np.array([[70], [130]])
    spans = np.where(places % (2 * lengths) < 20, 2 * lengths, lengths)
    ends, window = np.minimum((places // spans + 1) * spans, len(places)), 100
    if kernel == Cudnn(has_mask=False):
        ends, window = np.full_like(ends, len(places)), len(places)
    layout = Layout(*jnp.broadcast_arrays(places, ends, places, False))
    if looks_ahead:
        layout = layout._replace(reach=jnp.minimum(layout.places | 15, layout.ends - 1))
    shapes = [(2, len(places), x, features) for x in (heads, kv_heads, kv_heads)]

    def through(fn: Any, option: Any, *arrays: Array) -> Array:
        sinks = 4 + arrays[3] if has_sinks else None  # About as large as the rest of a softmax.
        return fn(*arrays[:3], layout, window, features**-0.5, option, sinks)

    return trials.largest_error(
        functools.partial(through, attend, (kernel,)),
        functools.partial(through, tiled.attend, 128),
        *trials.normal(dtype, *shapes, *[(heads,)] * has_sinks),
    )


CUDNN = trials.Trial("cuDNN's attention", _error)
FLASH = trials.Trial("Fused attention", _error)
