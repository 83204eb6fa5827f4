"""Linear layers with their adapters, and trained rows of the embedding and the head."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from maxengine._sharding.axes import Axes, shards_along
from maxengine.pretrained.model import products
from maxengine.pretrained.model.products import times_transpose
from maxengine.pretrained.model.quantized import QuantizedWeight
from maxengine.pretrained.model.remat import COPIES_WEIGHTS, PRODUCT

# Joining weights copies them, which only this many tokens on a device make up for.
_FEWEST_TO_JOIN = 512


class Linear(nnx.Module):
    """`x @ weight.T + bias`, plus `scale * x @ lora_A.T @ lora_B.T` once it has an adapter.

    Products are in the dtype of `x`, whose gradient comes back in it too: one float32 operand would
    halve a product's speed. Adapters are stored in float32, so that small updates add up.
    """

    def __init__(self, weight: Any, bias: nnx.Param | None = None) -> None:
        self.weight, self.bias = weight, nnx.data(bias)
        self.lora_A: nnx.LoRAParam | None = nnx.data(None)
        self.lora_B: nnx.LoRAParam | None = nnx.data(None)
        self.scale = 0.0

    def __call__(self, x: Array, *, in_float32: bool = False) -> Array:
        """Logits want `in_float32`, since bfloat16 would round one of 20 by up to 0.06."""
        if not in_float32 and _are_joined(x, [self]):
            return project(x, self)[0]
        # As one matrix, or XLA's CPU compiler transposes every activation.
        y = self._of_rows(x.reshape(-1, x.shape[-1]), in_float32)
        y = checkpoint_name(y.astype(jnp.float32 if in_float32 else x.dtype), PRODUCT)
        return y.reshape(*x.shape[:-1], y.shape[-1])

    @property
    def multiplies_in_fp8(self) -> bool:
        return getattr(self.weight, "kind", None) == "fp8"

    def _of_rows(self, rows: Array, in_float32: bool) -> Array:
        """The portable path."""
        # Added to a result that is already rounded, an adapter's small change would be lost.
        product = _to_float32 if in_float32 or self.lora_A is not None else times_transpose
        if self.multiplies_in_fp8:
            y = products.in_fp8(rows, [self.weight])
        elif isinstance(self.weight, QuantizedWeight):
            # The backward pass unpacks it again, or XLA would keep every layer's unpacked copy.
            y = jax.checkpoint(lambda x, weight: product(x, weight.unpacked()))(rows, self.weight)
        else:
            y = product(rows, self.weight[...])
        if self.bias is not None:
            y += self.bias[...].astype(jnp.float32)  # So that its gradient is summed in that.
        if self.lora_A is not None and self.lora_B is not None:
            low = times_transpose(rows, self.lora_A[...].astype(rows.dtype))
            y += times_transpose(self.scale * low, self.lora_B[...].astype(rows.dtype))
        return y

    def merged(self) -> Array:
        """Returns the weight with the adapter added in, in float32."""
        is_quantized = isinstance(self.weight, QuantizedWeight)
        weight = (self.weight.unpacked() if is_quantized else self.weight[...]).astype(jnp.float32)
        if self.lora_A is None or self.lora_B is None:
            return weight
        change = jnp.matmul(self.lora_B[...], self.lora_A[...], precision="highest")
        return weight + self.scale * change


def project(x: Array, *layers: Linear) -> list[Array]:
    """Returns each layer's result for `x`. In a large step on a GPU, one product gives them all."""
    if not _are_joined(x, layers):
        return [layer(x) for layer in layers]
    results = checkpoint_name(_of_all(x.reshape(-1, x.shape[-1]), layers), PRODUCT)
    results = results.reshape(*x.shape[:-1], -1)
    ends = np.cumsum([0, *(layer.weight.shape[0] for layer in layers)])
    # XLA fuses the gradient of slices into what computes it, and not that of `jnp.split`.
    return [results[..., start:end] for start, end in itertools.pairwise(ends)]


def _are_joined(x: Array, layers: Sequence[Linear]) -> bool:
    axes, tokens = Axes.current(), x.size // x.shape[-1]
    # Tensor parallelism splits each weight by itself, so joining them would move them all.
    if tokens < _FEWEST_TO_JOIN * shards_along(axes.rows) or shards_along(axes.tensor) > 1:
        return False
    # A layer of another type may compute something else.
    if not COPIES_WEIGHTS.value or any(type(layer) is not Linear for layer in layers):
        return False
    if layers[0].multiplies_in_fp8:  # On every device, so that all round the same gradients.
        return True
    has_adapter = any(layer.lora_A is not None for layer in layers)
    return has_adapter and x.dtype.itemsize == 2 and products.JOINED.passes(x.dtype)


def _of_all(rows: Array, layers: Sequence[Linear]) -> Array:
    """Returns the layers' results side by side."""
    weights, adapted = [x.weight for x in layers], [x for x in layers if x.lora_A is not None]
    # Each B goes beside its own weight. A bias is one more column there, which multiplies ones.
    downs = [x.lora_A[...] for x in adapted]  # type: ignore[index]
    blocks = [
        jnp.zeros((x.weight.shape[0], 0)) if x.lora_B is None else x.scale * x.lora_B[...]
        for x in layers
    ]
    up = jax.scipy.linalg.block_diag(*blocks)
    down = jnp.concatenate([jnp.zeros((0, rows.shape[1])), *downs]).astype(rows.dtype)
    low = checkpoint_name(times_transpose(rows, down), PRODUCT)
    if any(x.bias is not None for x in layers):
        biases = [jnp.zeros(x.weight.shape[0]) if x.bias is None else x.bias[...] for x in layers]
        up = jnp.column_stack([up, jnp.concatenate(biases)])
        low = jnp.pad(low, [(0, 0), (0, 1)], constant_values=1)
    # Tensor cores want rows of whole 16-byte words.
    low, up = (jnp.pad(x, [(0, 0), (0, -x.shape[1] % 8)]).astype(rows.dtype) for x in (low, up))
    if not layers[0].multiplies_in_fp8:
        return products.joined(rows, weights, low, up)
    return (products.in_fp8(rows, weights) + times_transpose(low, up)).astype(rows.dtype)


@jax.custom_jvp
def _to_float32(x: Array, weight: Array) -> Array:
    """As `times_transpose`, without rounding the result. Only its gradient is rounded."""
    return jnp.einsum("ri,oi->ro", x, weight, preferred_element_type=jnp.float32)


_to_float32.defjvps(
    lambda change, _, x, weight: times_transpose(change, weight).astype(jnp.float32),
    lambda change, _, x, weight: times_transpose(x, change).astype(jnp.float32),
)


class TokenRows(nnx.Module):
    """Trained changes to a few tokens' rows, in an embedding and a head that are frozen.

    With tied weights, `head` is `embedding`.
    """

    def __init__(self, ids: tuple[int, ...], embedding: Array, head: Array | None) -> None:
        # Older checkpoints lack these rows, which then stay at 0 and have no effect.
        metadata: Any = {"built_with": f"the token rows {list(ids)}", "is_new_in_format_4": True}
        self.ids, self.embedding = ids, nnx.LoRAParam(embedding, **metadata)
        self.head = self.embedding if head is None else nnx.LoRAParam(head, **metadata)

    def add_to_embeddings(self, x: Array, tokens: Array) -> Array:
        ids = jnp.array(self.ids)
        places = jnp.minimum(jnp.searchsorted(ids, tokens, method="compare_all"), len(ids) - 1)
        return x + jnp.where((ids[places] == tokens)[..., None], self.embedding[...][places], 0)

    def add_to_logits(self, logits: Array, hidden: Array) -> Array:
        changes = hidden.astype(jnp.float32) @ self.head[...].T
        return logits.at[..., jnp.array(self.ids)].add(changes, unique_indices=True)
