"""Puts rows on the devices of a model's mesh, for programs that run outside an engine."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from maxengine._forest import PADDING
from maxengine._numerics.sizes import power_of_two
from maxengine._sharding.axes import Axes, shards_along
from maxengine._sharding.mesh import with_auto_axes
from maxengine._sharding.processes import gather_arrays
from maxengine.pretrained.model.decoder import Decoder

SHORTEST = 32


class Shards(NamedTuple):
    """How rows are split.

    Attributes:
      axes: The mesh's axes that split them.
      local: Into how many parts this process's rows are split.
    """

    mesh: Mesh | None
    axes: tuple[str, ...] = ()
    local: int = 1

    @property
    def spans_processes(self) -> bool:
        return self.mesh is not None and self.mesh.is_multi_process

    @property
    def first(self) -> int:
        """The number of this process's first part, which only processes with its rows share."""
        if self.mesh is None:
            return 0
        sharding = NamedSharding(self.mesh, jax.P(self.axes))
        shape = (shards_along(self.axes, self.mesh),)
        indices: Any = sharding.addressable_devices_indices_map(shape).values()
        return min(index[0].start or 0 for index in indices)

    def largest(self, sizes: Any) -> Any:
        """Returns the largest of the processes' sizes, since all must run the same programs."""
        own = np.array(sizes, np.int32)
        return (gather_arrays(own).max(axis=0) if self.spans_processes else own).tolist()

    def wait_for(self, tree: Any) -> None:
        """Lets a program end before the processes compare sizes, so that no collectives overlap."""
        if self.spans_processes:
            jax.block_until_ready(tree)

    def place(self, tree: Any) -> Any:
        """Puts this process's rows on its devices."""
        if self.mesh is None:
            return tree
        sharding = NamedSharding(self.mesh, jax.P(self.axes))
        return jax.tree.map(lambda x: jax.make_array_from_process_local_data(sharding, x), tree)

    def padded(self, rows: Sequence[np.ndarray]) -> np.ndarray:
        """Pads rows of ids to a power of two, in length and in number, so that few shapes occur."""
        height = self.local * power_of_two(self.largest(-(-len(rows) // self.local)))
        width = power_of_two(self.largest(max([SHORTEST, *map(len, rows)])))
        padded = np.full((height, width), PADDING, np.int32)
        for index, row in enumerate(rows):
            padded[index, : len(row)] = row
        return padded


def on_auto_axes(model: Decoder) -> tuple[Decoder, Shards]:
    """An engine may have put the weights on a mesh of its own. Renaming its axes copies nothing."""
    sharding = model.embed_tokens[...].sharding
    if not (isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh)):
        # A step commits the weights to their device, and JAX would then compile all again.
        return jax.device_put(model, sharding), Shards(None)
    mesh = with_auto_axes(sharding.mesh)
    if mesh != sharding.mesh:
        with jax.set_mesh(None):
            model = jax.tree.map(
                lambda x: jax.device_put(x, NamedSharding(mesh, x.sharding.spec)), model
            )
    with jax.set_mesh(mesh):
        axes = Axes.current().rows
    return model, Shards(mesh, axes, shards_along(axes, mesh.local_mesh))
