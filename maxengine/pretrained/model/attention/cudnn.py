"""cuDNN's attention, as one causal call, with its two passes apart.

JAX offers the backward pass only as the function that `jax.vjp` returns. That is a tree of what the
forward pass saved, so the saved result is put into it, and XLA drops the second forward pass.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from maxengine.pretrained.model.attention.layout import Layout, visible

kernel = functools.partial(jax.nn.dot_product_attention, is_causal=True, implementation="cudnn")


class Cudnn(NamedTuple):
    """The kernel. Without a mask it is faster, and right only for rows of one text."""

    has_mask: bool

    @property
    def log_of_e(self) -> float:
        """In the base of the logarithms that `forward` returns."""
        return 1.0

    def forward(self, heads: Any, layout: Layout, window: Array, scale: float) -> Any:
        """Returns the result, and the logarithm of each softmax's total as [rows, heads, length].

        Args:
          heads: The queries, the keys and the values.
        """
        result, pull_back = self._vjp(heads, layout, window, scale)
        [log_totals] = (x for x in jax.tree.leaves(pull_back) if _is_log_totals(x))
        return result, log_totals

    def backward(self, heads: Any, layout: Layout, window: Array, scale: float, *saved: Any) -> Any:
        """Returns the gradients of `heads`, from what `forward` gave and the result's gradient."""
        result, log_totals, by_result = saved
        again, pull_back = self._vjp(heads, layout, window, scale)

        def as_saved(x: Array) -> Array:
            return result if x is again else log_totals if _is_log_totals(x) else x

        return jax.tree.map(as_saved, pull_back)(by_result)

    def _vjp(self, heads: Any, layout: Layout, window: Array, scale: float) -> Any:
        mask = visible(layout, layout, window)[:, None] if self.has_mask else None
        return jax.vjp(functools.partial(kernel, mask=mask, scale=scale), *heads)


def _is_log_totals(x: Array) -> bool:
    return x.dtype == jnp.float32 and x.ndim == 3
