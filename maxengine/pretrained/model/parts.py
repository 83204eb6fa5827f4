"""Makes a model's smallest parts from the tensors of its files, or from stand-ins for those."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from maxengine.pretrained.model.linear import Linear
from maxengine.pretrained.model.quantized import QuantizedWeight

Storage: TypeAlias = Literal["quantizable", "dtype", "float32"]


class Tensor(NamedTuple):
    """A tensor that a model needs.

    Attributes:
      name: As in the files, with "{}" for the number of a layer.
      shape: That of one layer's.
      layers: The numbers of the layers over which it is stacked, along a new first axis.
      storage: Whether it may be quantised, has the model's dtype, or always has float32.
      is_transposed: Whether the files have its last two axes the other way round.
    """

    name: str
    shape: tuple[int, ...]
    layers: range | None = None
    storage: Storage = "dtype"
    is_transposed: bool = False

    @property
    def names(self) -> list[str]:
        return names_in(self.name, self.layers)

    @property
    def stack(self) -> tuple[int, ...]:
        return () if self.layers is None else (len(self.layers),)


def names_in(name: str, layers: range | None) -> list[str]:
    return [name] if layers is None else [name.format(number) for number in layers]


class Weight(nnx.Module):
    """Holds one weight, so that its path in the model is its name in the files."""

    def __init__(self, weight: nnx.Param) -> None:
        self.weight = weight


class Norm(nnx.Module):
    """RMS normalisation, in float32. Some families store each weight less an `offset` of 1."""

    def __init__(self, weight: nnx.Param, epsilon: float, offset: float) -> None:
        self.weight, self.epsilon, self.offset = weight, epsilon, offset

    def __call__(self, x: Array) -> Array:
        scale = self.offset + self.weight[...].astype(jnp.float32)
        return (normalized(x, self.epsilon) * scale).astype(x.dtype)


def normalized(x: Array, epsilon: float) -> Array:
    """Returns `x` divided by its root mean square, in float32."""
    wide = x.astype(jnp.float32)
    return wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + epsilon)


@dataclasses.dataclass(frozen=True)
class Parts:
    """Makes the parts whose tensors have names that start with `path`.

    Attributes:
      read: Returns a tensor's array, or a `QuantizedWeight`.
      epsilon, offset: Those of the norms.
      layers: As for `Tensor`.
      biased: The names of the linear layers that have a bias.
      transposed: The ends of the names of the tensors for which `Tensor.is_transposed` holds.
    """

    read: Callable[[Tensor], Any]
    epsilon: float
    offset: float
    biased: tuple[str, ...]
    transposed: tuple[str, ...] = ()
    path: str = "model"
    layers: range | None = None

    def under(self, name: str) -> Self:
        return dataclasses.replace(self, path=f"{self.path}.{name}")

    def of_layers(self, layers: range) -> Self:
        return dataclasses.replace(self.under("layers.{}"), layers=layers)

    def array(self, name: str, *shape: int, storage: Storage = "dtype") -> Any:
        path = f"{self.path}.{name}"
        return self.read(Tensor(path, shape, self.layers, storage, path.endswith(self.transposed)))

    def param(self, name: str, *shape: int, storage: Storage = "dtype") -> Any:
        found = self.array(name, *shape, storage=storage)
        return found if isinstance(found, QuantizedWeight) else nnx.Param(found)

    def linear(self, name: str, outputs: int, inputs: int) -> Linear:
        weight = self.param(f"{name}.weight", outputs, inputs, storage="quantizable")
        return Linear(weight, self.param(f"{name}.bias", outputs) if name in self.biased else None)

    def norm(self, name: str, size: int) -> Norm:
        return Norm(self.param(f"{name}.weight", size), self.epsilon, self.offset)
