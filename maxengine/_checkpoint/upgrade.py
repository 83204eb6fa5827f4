"""Fits a checkpoint to an engine whose own state has changed since it was written.

The user's state must match a checkpoint exactly. The engine's own need not: a later release has
more guards, and turning one of them or averaging on or off is a usual way to resume a run.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import jax
import numpy as np

from maxengine._checkpoint.reading import Reader
from maxengine._device import averaging
from maxengine._device.graph import Values
from maxengine._host.reporting import warn
from maxengine._numerics.norm import widen

if TYPE_CHECKING:
    from maxengine._engine import Engine

_REMEDY = (
    "Build the model and the optimizer as they were saved. To load the model alone, use "
    "restore_model, with strict=False if it has changed."
)


def load_upgraded(
    reader: Reader, values: Values, shardings: Values, engines: Mapping[str, "Engine"]
) -> Values:
    """Returns the restored `values`. `engines` holds those among them, by their names' prefix."""
    entries, wanted, fresh, padding = dict(reader.entries), dict(values), {}, {}

    starts: dict[str, str] = {}

    def saved_shape(name: str) -> tuple[int, ...] | None:
        return tuple(entries[name]["shape"]) if name in entries else None

    for prefix, engine in engines.items():
        for memory in engine.skip_state.initial_memories():  # Each is restored whole or not at all.
            shapes = {prefix + name: values[prefix + name].shape for name in memory}
            if any(saved_shape(name) != shape for name, shape in shapes.items()):
                for (name, shape), x in zip(shapes.items(), memory.values(), strict=True):
                    fresh[name] = np.broadcast_to(x, shape)  # Under vmap, once for each seed.
                    del wanted[name]
        for name in [name for name in entries if name.startswith(f"{prefix}skip_state.")]:
            if name not in wanted:
                del entries[name]

        average = prefix + averaging.PREFIX
        kept = [name for name in wanted if name.startswith(average)]
        saved = [name for name in entries if name.startswith(average)]
        if not saved:  # It starts from the restored weights.
            starts |= {name: f"{prefix}model{name.removeprefix(average)}" for name in kept}
            wanted = {name: x for name, x in wanted.items() if name not in starts}
        elif not kept:
            warn(f"{reader.path} has averaged weights, which this engine does not keep.")
            entries = {name: x for name, x in entries.items() if not name.startswith(average)}

        # Reasons are only ever appended, so older counts are a prefix of today's.
        counts = values[name := f"{prefix}skip_state.counts"]
        if (shape := saved_shape(name)) and shape[-1] < counts.shape[-1]:
            wanted[name] = jax.ShapeDtypeStruct((*counts.shape[:-1], shape[-1]), counts.dtype)
            padding[name] = [(0, 0)] * (counts.ndim - 1) + [(0, counts.shape[-1] - shape[-1])]

    loaded = reader.load(entries, wanted, shardings, _REMEDY)
    loaded |= {name: widen(loaded[weight]) for name, weight in starts.items()}
    if fresh.keys() & reader.entries.keys():
        warn(f"{reader.path} was saved with another spike interval, so the window starts empty.")
    return loaded | fresh | {name: np.pad(loaded[name], pad) for name, pad in padding.items()}
