"""Checks that processes which must hold the same numbers do, and evens out their last batches."""

import itertools
import zlib
from collections.abc import Iterable, Iterator

import jax
import numpy as np

from maxengine._numerics.norm import PyTree
from maxengine._runtime.batch import Batch
from maxengine._runtime.graph import Values, is_key
from maxengine._runtime.mesh import Placement, is_global
from maxengine._runtime.processes import gather, gather_arrays


def _checksum(x: PyTree) -> int:
    return zlib.crc32(np.asarray(jax.random.key_data(x) if is_key(x) else x).tobytes())


def check_same_weights(values: Values) -> None:
    """Raises if the processes built different models. Only checksums travel."""
    local = {
        n: [x for x in jax.tree.leaves(value) if not is_global(x)] for n, value in values.items()
    }
    with jax.set_mesh(None):
        everyones = gather([list(map(_checksum, arrays)) for arrays in local.values()])
    for name, *checksums in zip(local, *everyones, strict=False):
        if any(each != checksums[0] for each in checksums):
            raise ValueError(f"{name} differs between the processes. Give them all the same seed.")


def check_same_batch(placement: Placement, batch: Batch) -> None:
    """Raises if the processes' batches differ in shape, or replicas were given different rows."""
    local = [index for index, x in enumerate(batch.leaves) if not is_global(x)]
    part = placement.data_shard[0] if local else 0
    with jax.set_mesh(None):
        mine = {batch.name(i): [batch.shapes[i], _checksum(batch.leaves[i])] for i in local}
    everyones = list(enumerate(gather((part, mine))))
    firsts = {part: process for process, (part, _) in reversed(everyones)}
    for process, (part, fields) in everyones:
        for name in fields | everyones[0][1][1]:
            shape, checksum = fields.get(name, (None, None))
            other = firsts[part] if shape else 0  # A scalar is everyone's.
            if shape != (expected := everyones[0][1][1].get(name, [None])[0]):
                raise ValueError(
                    f"{name} has shape {shape} in process {process}, and {expected} in process 0. "
                    "Give every process as many rows: pad and mask, or drop the remainder."
                )
            if checksum != everyones[other][1][1].get(name, (None, None))[1]:
                raise ValueError(
                    f"{name} differs between processes {other} and {process}, whose devices are "
                    "replicas for it and would diverge. Load the part of the data that "
                    "engine.data_shard names, and the same scalars everywhere."
                )


def evened(placement: Placement, batches: Iterable[PyTree]) -> Iterator[PyTree]:
    """Yields batches to evaluate. Where the processes' parts do not match, each gets all rows."""
    last = None
    for given in itertools.chain(batches, itertools.repeat(None)):
        batch = None if given is None else Batch.of(given)
        if batch is not None and any(map(is_global, batch.leaves)):
            rows, part = -1, 0
        else:
            rows, part = 0 if batch is None else batch.rows, placement.data_shard[0]
        last = batch or last
        counts, parts, known = zip(*gather((rows, part, last is not None)), strict=True)
        if not any(counts):
            return
        if not all(known) or last is None:
            raise ValueError("A process has no batch at all to evaluate. Give each at least one.")
        if len(set(counts)) == 1 and (
            rows < 0 or rows * len(set(parts)) % placement.row_shards == 0
        ):
            yield given
            continue
        sources = [parts.index(each) for each in sorted(set(parts))]
        whole = [_all_rows(placement, x, rows, counts, sources) for x in last.leaves]
        yield last.replace(whole).unpack()


def _all_rows(
    placement: Placement, x: PyTree, rows: int, counts: tuple[int, ...], sources: list[int]
) -> PyTree:
    if not np.ndim(x):
        return x
    padded = np.zeros((max(counts), *x.shape[1:]), x.dtype)
    padded[:rows] = np.asarray(x)[:rows]
    everyones = gather_arrays(padded)
    whole = np.concatenate([everyones[process, : counts[process]] for process in sources])
    everywhere = jax.NamedSharding(placement.mesh, jax.P())
    return jax.make_array_from_callback(whole.shape, everywhere, whole.__getitem__)
