"""Fits a checkpoint to an engine whose own state has changed since it was written.

The user's state must match a checkpoint exactly. The engine's own need not: a later release has
more guards, and turning one of them or averaging on or off is a usual way to resume a run.
"""

import jax
import numpy as np

from maxengine._checkpoint.reading import Reader
from maxengine._numerics.norm import widen
from maxengine._runtime.graph import Values
from maxengine._runtime.log import warn
from maxengine._runtime.state import AVERAGE

# For each engine in a graph, by the prefix of its names: what each of its guards starts with.
Memories = dict[str, list[Values]]


class Upgrade:
    """Says what to read, and makes the rest from it.

    Attributes:
      entries: Those of the checkpoint that are used.
      wanted: The leaves to read.
    """

    def __init__(self, reader: Reader, values: Values, memories: Memories) -> None:
        self.entries, self.wanted = dict(reader.entries), dict(values)
        self._fresh: Values = {}
        self._started_from: dict[str, str] = {}
        self._padding: dict[str, list[tuple[int, int]]] = {}
        self._notes: list[str] = []
        for prefix, guards in memories.items():
            self._fit_guards(prefix, guards)
            self._fit_counts(f"{prefix}skip_state.counts")
            self._fit_average(prefix, reader.path)
        if any(name.endswith(".window") and name in reader.entries for name in self._fresh):
            self._notes.append(
                f"{reader.path} was saved with another spike interval, so the window starts empty."
            )

    def _saved_shape(self, name: str) -> tuple[int, ...] | None:
        return tuple(self.entries[name]["shape"]) if name in self.entries else None

    def _fit_guards(self, prefix: str, guards: list[Values]) -> None:
        for memory in guards:
            shapes = {prefix + name: self.wanted[prefix + name].shape for name in memory}
            # If any part has another shape, the rest no longer describes it.
            fits = all(self._saved_shape(name) in (None, shape) for name, shape in shapes.items())
            for (name, shape), x in zip(shapes.items(), memory.values(), strict=True):
                if not fits or name not in self.entries:
                    self._fresh[name] = np.broadcast_to(x, shape)  # Under vmap, for each seed.
                    del self.wanted[name]
        for name in list(self.entries):
            if name.startswith(f"{prefix}skip_state.") and name not in self.wanted:
                del self.entries[name]

    def _fit_counts(self, name: str) -> None:
        """Reasons are only ever appended, so older counts are a prefix of today's."""
        counts, saved = self.wanted[name], self._saved_shape(name)
        if saved and saved[-1] < counts.shape[-1]:
            self.wanted[name] = jax.ShapeDtypeStruct((*counts.shape[:-1], saved[-1]), counts.dtype)
            self._padding[name] = [(0, 0)] * (counts.ndim - 1) + [(0, counts.shape[-1] - saved[-1])]

    def _fit_average(self, prefix: str, path: object) -> None:
        average = prefix + AVERAGE
        kept = [name for name in self.wanted if name.startswith(average)]
        saved = [name for name in self.entries if name.startswith(average)]
        if not saved:
            for name in kept:
                self._started_from[name] = f"{prefix}model{name.removeprefix(average)}"
                del self.wanted[name]
        elif not kept:
            self._notes.append(f"{path} has averaged weights, which this engine does not keep.")
            for name in saved:
                del self.entries[name]

    def complete(self, loaded: Values) -> Values:
        """Returns the leaves that the checkpoint lacks, given all that were read."""
        for note in self._notes:
            warn(note)
        averages = {name: widen(loaded[weight]) for name, weight in self._started_from.items()}
        counts = {name: np.pad(loaded[name], pad) for name, pad in self._padding.items()}
        return self._fresh | averages | counts
