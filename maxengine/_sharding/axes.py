"""What each axis of a mesh is for. The engine, the loader, the layers and the sampler read this."""

import contextlib
import math
from collections.abc import Iterable
from typing import NamedTuple, Self

import jax
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

# The axes accompany JAX's current mesh. Like it, they are part of the key of every jit's cache.
_IN_USE = jax.make_user_context(None)


def axes_of(entries: Iterable[str | tuple[str, ...] | None]) -> tuple[str, ...]:
    """Returns the mesh axes that the entries of a PartitionSpec name."""
    groups = (entry if isinstance(entry, tuple) else (entry,) for entry in entries)
    return tuple(axis for group in groups for axis in group if axis is not None)


def shards_along(axes: tuple[str, ...], mesh: Mesh | None = None) -> int:
    """Returns into how many parts these axes split an array, by default on the current mesh."""
    return math.prod((mesh or jax.sharding.get_abstract_mesh()).shape[axis] for axis in axes)


class Axes(NamedTuple):
    """The names of a mesh's axes, by their job. An axis may have several jobs.

    Attributes:
      rows: The axes that split a batch's rows.
      fsdp: The axes over which FSDP splits a weight.
      tensor: The axes for tensor parallelism, which split the heads and the MLP.
    """

    rows: tuple[str, ...] = ()
    fsdp: tuple[str, ...] = ()
    tensor: tuple[str, ...] = ()

    @classmethod
    def of(cls, mesh: Mesh | AbstractMesh | None, batch_spec: PartitionSpec | None = None) -> Self:
        """Gives "model" to tensor parallelism, and by default all other axes to the rows."""
        names = () if mesh is None else mesh.axis_names
        rows = tuple(name for name in names if name != "model")
        rows = rows if batch_spec is None else axes_of(tuple(batch_spec)[:1])
        return cls(rows, rows, ("model",) if "model" in names and "model" not in rows else ())

    @classmethod
    def current(cls) -> Self:
        """Returns the axes that traced code may name in a sharding constraint."""
        mesh = jax.sharding.get_abstract_mesh()
        axes = _IN_USE.value or cls.of(mesh)
        return cls(*(tuple(name for name in job if name in mesh.auto_axes) for job in axes))

    def in_use(self) -> contextlib.AbstractContextManager[object]:
        """Returns a context in which these are the current axes."""
        return _IN_USE(self)
