"""The copies of a model's weights from which it is sampled, with the adapters added in.

A decoding step is bound by reading the weights, and by its number of kernels. So it pays to unpack
the weights and to add their adapters once, and not for every token.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.sharding import Sharding

from maxengine._numerics.rounding import hashed_bits, round_stochastically
from maxengine.pretrained.model.decoder import Decoder
from maxengine.pretrained.model.linear import Linear
from maxengine.pretrained.model.quantized import QuantizedWeight


@dataclasses.dataclass(frozen=True, eq=False)
class _Structure:
    tree: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Flat:
    """A module that is flattened once. Doing that for each token would keep the device waiting."""

    leaves: list[Array]
    structure: _Structure = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, module: Any) -> "Flat":
        leaves, tree = jax.tree.flatten(module)
        return cls(leaves, _shared_structure(tree))

    def module(self) -> Any:
        return self.structure.tree.unflatten(self.leaves)


# Equal structures become one object, which jit then compares by identity.
_shared_structure = functools.lru_cache(64)(_Structure)


def _plain_layers(module: Any) -> Iterator[tuple[Any, str, Linear]]:
    """Routers and experts stay as they are, and so does a layer that rounds its input."""
    for _, parent in list(nnx.iter_modules(module)):
        for name, child in sorted(vars(parent).items()):
            if type(child) is Linear and not child.multiplies_in_fp8:
                yield parent, name, child


def _to_merge(model: Decoder) -> list[Linear]:
    layers = (layer for *_, layer in _plain_layers(model.layers))
    return [x for x in layers if x.lora_A is not None or isinstance(x.weight, QuantizedWeight)]


def merged_bytes(model: Decoder) -> int:
    """Returns what `merged` adds to each device."""
    shapes = (_sharding_of(x).shard_shape(x.weight.shape) for x in _to_merge(model))
    return sum(map(math.prod, shapes)) * model.dtype.itemsize


def merged(model: Decoder) -> Decoder:
    """Returns a model whose layers have plain weights, and which shares all else with this one."""
    layers = _to_merge(model := nnx.clone(model))
    weights = merging(tuple(map(_sharding_of, layers)), model.dtype)(layers) if layers else []
    for layer, weight in zip(layers, weights, strict=True):
        layer.weight, layer.lora_A, layer.lora_B = nnx.Param(weight), None, None
    return model


@functools.lru_cache(8)
def merging(shardings: tuple[Sharding, ...], dtype: Any) -> Any:
    def of_one_layer(inputs: tuple[Linear, Array]) -> Array:
        layer, seed = inputs
        # Rounded to the nearest, a weight would lose most of an adapter's small change.
        return round_stochastically(layer.merged(), dtype, hashed_bits(layer.weight.shape, seed))

    def merge(stacked: list[Linear]) -> list[Array]:
        seeds = (i + len(stacked) * jnp.arange(x.weight.shape[0]) for i, x in enumerate(stacked))
        return [jax.lax.map(of_one_layer, each) for each in zip(stacked, seeds, strict=True)]

    return jax.jit(merge, out_shardings=list(shardings))


def _sharding_of(layer: Linear) -> Sharding:
    return jax.tree.leaves(layer.weight)[0].sharding


@jax.jit
def taken_apart(stacked: Flat, index: Array) -> Flat:
    """Returns one layer of a stack and its constants, with its weights as a CPU wants them."""
    layer, constants = jax.tree.map(lambda x: x[index], stacked.module())
    for parent, name, child in _plain_layers(layer):
        setattr(parent, name, Transposed(child))
    return Flat.of((layer, constants))


class Transposed(nnx.Module):
    """A linear layer with its adapter added in, and its weight as [inputs, outputs] in float32.

    With few rows, a CPU multiplies by this in two thirds of the time, as it need not repack it.
    """

    def __init__(self, layer: Linear) -> None:
        self.weight, self.bias = nnx.Param(layer.merged().T), nnx.data(layer.bias)

    def __call__(self, x: Array, *, in_float32: bool = False) -> Array:
        y = x.reshape(-1, x.shape[-1]) @ self.weight[...]
        if self.bias is not None:
            y += self.bias[...]
        return y.astype(jnp.float32 if in_float32 else x.dtype).reshape(*x.shape[:-1], -1)


transposed = jax.jit(Transposed)
