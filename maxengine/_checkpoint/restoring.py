"""Puts a checkpoint into a graph. Every array is verified before the first is replaced."""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from flax import nnx

from maxengine._checkpoint.arrays import Entries, filled_with, named_arrays, shape_of
from maxengine._checkpoint.reading import Reader
from maxengine._host.interface import EngineBase, Handle
from maxengine._host.signals import HeldInterrupts
from maxengine._numerics.norm import PyTree, widen
from maxengine._sharding.placing import bytes_on_a_device
from maxengine._sharding.processes import gather, warn
from maxengine._state.graph import Graph, Values, is_abstract, is_nnx
from maxengine._state.state import AVERAGE, UPDATES

_REMEDY = (
    "Build the model and the optimizer as they were saved. To load the model alone, use "
    "restore_model, with strict=False if it has changed."
)
_PIECES, _SMALLEST_PIECE = 16, 256 * 1024  # Each read has a fixed cost, so arrays are grouped.


class Restoration:
    """A checkpoint that fits a graph, and whose every array has been verified.

    The user's state must match the checkpoint exactly. An engine's own need not, because turning
    a guard or the EMA on or off is a usual way to resume a run.

    Args:
      entries: The checkpoint's arrays that are used.
      wanted: The leaves of `graph` to replace.
      engines: The engines among them, by the prefix of their leaves' names.
    """

    def __init__(
        self,
        reader: Reader,
        entries: Entries,
        graph: Graph,
        wanted: Values,
        shardings: Values,
        engines: dict[str, EngineBase],
    ) -> None:
        self.manifest = reader.manifest
        self._reader, self._graph, self._shardings = reader, graph, named_arrays(shardings)
        self._entries, self._wanted = dict(entries), dict(wanted)
        self._derived: dict[str, Callable[[Values], PyTree]] = {}  # Made from what is read.
        self._notes: list[str] = []
        for prefix, engine in engines.items():
            self._adapt_guards(prefix, engine.skip_state.initial_memories(Handle(engine).options))
            self._adapt_average(prefix)
            is_older = "built_with" not in entries.get(prefix + UPDATES, {})
            if is_older and getattr(engine.optimizer, "is_adapted", False):
                self._adapt_moments(f"{prefix}optimizer.opt_state")
        for name in reader.predated(self._wanted, graph):
            del self._wanted[name]
        reader.check(self._entries, named_arrays(self._wanted), _REMEDY)
        reader.check_built_alike(self._entries, graph)
        is_blank = all(map(is_abstract, jax.tree.leaves(self._wanted)))
        self._wanted = jax.tree.map(shape_of, self._wanted)  # Or no old array could be freed.
        self._pieces: list[list[str]] = []
        self._loaded: Values = {}
        if is_blank or all(gather(self._has_room_for_a_copy())):
            self._loaded = self._read(list(self._wanted))
            return
        # Each piece is then read twice: now to verify it, and later to replace the old arrays.
        self._pieces = list(self._in_pieces())
        for piece in self._pieces:
            self._read(piece)

    def apply(self) -> None:
        loaded, self._loaded = self._loaded, {}
        for piece in self._pieces:
            loaded |= self._read(piece)
            self._graph.assign({name: loaded[name] for name in piece})
        assign(self._graph, loaded | {name: make(loaded) for name, make in self._derived.items()})
        for note in self._notes:
            warn(f"{self._reader.path} {note}")

    def _read(self, names: list[str]) -> Values:
        wanted, live = {n: self._wanted[n] for n in names}, named_arrays(self._graph.values())
        arrays = self._reader.read(self._entries, named_arrays(wanted), self._shardings, live)
        return filled_with(arrays, wanted)

    def _has_room_for_a_copy(self) -> bool:
        stored = {n: x for n, x in named_arrays(self._wanted).items() if self._entries[n]["key"]}
        needed = sum(bytes_on_a_device(x, self._shardings[n]) for n, x in stored.items())
        return 2 * needed < free_bytes()  # Reading and converting an array needs room too.

    def _in_pieces(self) -> Iterator[list[str]]:
        """Groups leaves to be read together: one large array, or a sixteenth of the state."""
        by_key: dict[str, list[str]] = {}  # Leaves that share an array must come back together.
        sizes: dict[str, int] = {}
        for owner, value in self._wanted.items():
            arrays = named_arrays({owner: value})
            key = next((self._entries[name]["key"] for name in arrays), None) or owner
            by_key.setdefault(key, []).append(owner)
            sizes[key] = sum(x.size * x.dtype.itemsize for x in arrays.values())
        budget = max(sum(sizes.values()) // _PIECES, _SMALLEST_PIECE, *sizes.values())
        piece, size = list[str](), 0
        for key, owners in by_key.items():
            if size + sizes[key] > budget:
                yield piece
                piece, size = [], 0
            piece += owners
            size += sizes[key]
        yield piece

    def _adapt_guards(self, prefix: str, memories: list[Values]) -> None:
        """Starts afresh each guard's memory that the checkpoint lacks, or has in another shape."""
        entries, wanted = self._entries, self._wanted
        for memory in memories:
            shapes = {prefix + name: wanted[prefix + name].shape for name in memory}
            fits = all(tuple(entries[n]["shape"]) == x for n, x in shapes.items() if n in entries)
            for (name, shape), first in zip(shapes.items(), memory.values(), strict=True):
                if not fits or name not in entries:
                    fresh = np.broadcast_to(first, shape)  # Vmapped engines have one each.
                    self._derived[name] = lambda _, fresh=fresh: fresh  # type: ignore[misc]
                    del wanted[name]
                if not fits and name.endswith(".window"):
                    self._notes.append("has another spike interval, so the window starts empty.")
        for name in entries.keys() - wanted.keys():
            if name.startswith(f"{prefix}skip_state."):
                del entries[name]
        # Skip reasons are only ever appended, so older counts are a prefix of today's.
        counts = f"{prefix}skip_state.counts"
        if counts not in entries:
            return
        if (missing := wanted[counts].shape[-1] - entries[counts]["shape"][-1]) > 0:
            padding = [(0, 0)] * (wanted[counts].ndim - 1) + [(0, missing)]
            wanted[counts] = jax.ShapeDtypeStruct(entries[counts]["shape"], wanted[counts].dtype)
            self._derived[counts] = lambda loaded: np.pad(loaded[counts], padding)

    def _adapt_moments(self, prefix: str) -> None:
        """Starts at 0 the moments that a checkpoint has for whole stacks, and not for layers."""
        saved = {n: tuple(x["shape"]) for n, x in self._entries.items() if n.startswith(prefix)}
        here = {n: jnp.shape(x) for n, x in self._wanted.items() if n.startswith(prefix)}
        others = {name for name, shape in saved.items() ^ here.items() if shape}
        for name in others:
            self._entries.pop(name, None)
            if name in here:
                like = shape_of(self._wanted.pop(name))
                self._derived[name] = lambda _, x=like: np.zeros(x.shape, x.dtype)  # type: ignore[misc]
        if any((here | saved)[name][-1:] != (1,) for name in others):  # Not only placeholders.
            self._notes.append("has moments for whole stacks of layers, so some start at 0.")

    def _adapt_average(self, prefix: str) -> None:
        kept = [name for name in self._wanted if name.startswith(prefix + AVERAGE)]
        saved = [name for name in self._entries if name.startswith(prefix + AVERAGE)]
        for name in () if saved else kept:  # A new EMA starts from the restored weights.
            weight = f"{prefix}model{name.removeprefix(prefix + AVERAGE)}"
            self._derived[name] = lambda loaded, weight=weight: widen(loaded[weight])  # type: ignore[misc]
            del self._wanted[name]
        if saved and not kept:
            self._notes.append("has averaged weights, which this engine does not keep.")
            self._entries = {name: x for name, x in self._entries.items() if name not in saved}


def free_bytes() -> int:
    """Returns how much memory each of this process's devices has left."""
    devices = jax.local_devices()
    if not (stats := devices[0].memory_stats()):  # CPU devices share the host's.
        return psutil.virtual_memory().available // len(devices)
    return stats.get("bytes_limit", 0) - stats["bytes_in_use"]


def assign(graph: Graph, values: Values) -> None:
    with HeldInterrupts():
        graph.assign(values)
        _assign_bare_arrays(graph, values)


def _assign_bare_arrays(graph: Graph, values: Values) -> None:
    """Replaces the arrays that are in no Variable. `nnx.update` cannot, inside a tuple."""
    bare = {
        tuple(map(str, graph.paths[name])): values[name]
        for name, leaf in graph.leaves.items()
        if not isinstance(leaf, nnx.Variable) and values.get(name, leaf) is not leaf
    }
    holders = {path[:end] for path in bare for end in range(len(path) + 1)}

    def replace(prefix: tuple[str, ...], keys: jax.tree_util.KeyPath, x: PyTree) -> PyTree:
        rest = (jax.tree_util.keystr((key,), simple=True) for key in keys)
        new = bare.get((*prefix, *rest), x)
        is_buffer = isinstance(x, np.ndarray) and new is not x  # It must stay writable.
        return np.array(new, x.dtype) if is_buffer else new

    for path, node in graph.nodes():
        if isinstance(node, nnx.Pytree):
            owner = tuple(map(str, path))
            for name, value in list(vars(node).items()):
                if (*owner, name) in holders:
                    in_value = functools.partial(replace, (*owner, name))
                    vars(node)[name] = jax.tree.map_with_path(in_value, value, is_leaf=is_nnx)
