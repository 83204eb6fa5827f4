"""Linear layers with their adapters, and trained rows of the embedding and the head."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from maxengine.pretrained.model.quantized import QuantizedWeight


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
        # As one matrix, or XLA's CPU compiler transposes every activation.
        rows = x.reshape(-1, x.shape[-1])
        # Added to a result that is already rounded, an adapter's small change would be lost.
        product = _to_float32 if in_float32 or self.lora_A is not None else _times_transpose
        if isinstance(self.weight, QuantizedWeight):
            # The backward pass unpacks it again, or XLA would keep every layer's unpacked copy.
            y = jax.checkpoint(lambda x, weight: product(x, weight.unpacked()))(rows, self.weight)
        else:
            y = product(rows, self.weight[...])
        if self.bias is not None:
            y += self.bias[...].astype(jnp.float32)  # So that its gradient is summed in that.
        if self.lora_A is not None and self.lora_B is not None:
            low = _times_transpose(rows, self.lora_A[...].astype(x.dtype))
            y += _times_transpose(self.scale * low, self.lora_B[...].astype(x.dtype))
        return y.astype(jnp.float32 if in_float32 else x.dtype).reshape(*x.shape[:-1], y.shape[-1])

    def merged(self) -> Array:
        """Returns the weight with the adapter added in, in float32."""
        is_quantized = isinstance(self.weight, QuantizedWeight)
        weight = (self.weight.unpacked() if is_quantized else self.weight[...]).astype(jnp.float32)
        if self.lora_A is None or self.lora_B is None:
            return weight
        change = jnp.matmul(self.lora_B[...], self.lora_A[...], precision="highest")
        return weight + self.scale * change


def _times_transpose(x: Array, weight: Array) -> Array:
    return jnp.einsum("ri,oi->ro", x, weight)


@jax.custom_jvp
def _to_float32(x: Array, weight: Array) -> Array:
    """As `_times_transpose`, without rounding the result. Only its gradient is rounded."""
    return jnp.einsum("ri,oi->ro", x, weight, preferred_element_type=jnp.float32)


_to_float32.defjvps(
    lambda change, _, x, weight: _times_transpose(change, weight).astype(jnp.float32),
    lambda change, _, x, weight: _times_transpose(x, change).astype(jnp.float32),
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
