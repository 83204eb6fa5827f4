"""Which rows of a batch each process holds, whatever the order of the mesh's devices."""

from collections.abc import Sequence

import numpy as np


def data_shards(processes: np.ndarray, row_axes: Sequence[int]) -> dict[int, tuple[int, int]]:
    """Returns, for each process, which part of the data it loads and how many parts there are.

    Args:
      processes: The process of each device, in the shape of the mesh.
      row_axes: The axes of the mesh that split the rows, outermost first.
    """
    by_rows = np.moveaxis(processes, row_axes, range(len(row_axes)))
    by_rows = by_rows.reshape(int(np.prod(by_rows.shape[: len(row_axes)])), -1)
    held = {int(p): tuple(np.flatnonzero((by_rows == p).any(axis=1))) for p in np.unique(processes)}
    parts = sorted(set(held.values()))
    if len(set(map(len, parts))) > 1 or sum(map(len, parts)) != len(by_rows):
        raise ValueError(
            "On this mesh the processes hold unequal or overlapping sets of rows, so the data "
            "cannot be split among them. Reorder the mesh's devices, or pass global jax.Arrays."
        )
    return {process: (parts.index(shards), len(parts)) for process, shards in held.items()}
