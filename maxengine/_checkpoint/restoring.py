"""Puts a checkpoint into a graph, with room for the graph's state and one piece more."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx

from maxengine._checkpoint.reading import Reader
from maxengine._checkpoint.upgrade import Memories, Upgrade
from maxengine._numerics.norm import PyTree
from maxengine._runtime.graph import Graph, Values, from_owner
from maxengine._runtime.signals import HeldInterrupts

_REMEDY = (
    "Build the model and the optimizer as they were saved. To load the model alone, use "
    "restore_model, with strict=False if it has changed."
)


class Restoration:
    """A checkpoint that fits a graph, and whose every array has been verified.

    The arrays are read twice, a piece at a time: first to verify them, so that a damaged
    checkpoint changes nothing, and then to replace the graph's. Both at once may not fit.
    """

    def __init__(self, reader: Reader, graph: Graph, shardings: Values, memories: Memories) -> None:
        self.manifest = reader.manifest
        self._reader, self._graph, self._shardings = reader, graph, shardings
        self._upgrade = upgrade = Upgrade(reader, graph.values(), memories)
        reader.check(upgrade.entries, upgrade.wanted, _REMEDY)
        leaves = jax.tree.leaves(upgrade.wanted)
        is_blank = all(isinstance(x, jax.ShapeDtypeStruct) for x in leaves)
        upgrade.wanted = jax.tree.map(_shape_of, upgrade.wanted)  # Or no old array could be freed.
        self._pieces = [list(upgrade.wanted)] if is_blank else list(reader.pieces(upgrade.wanted))
        self._whole: Values | None = None
        if len(self._pieces) == 1:
            self._whole = self._read(self._pieces[0])
        else:
            for piece in self._pieces:
                self._read(piece)

    def _read(self, piece: list[str]) -> Values:
        wanted = {name: self._upgrade.wanted[name] for name in piece}
        shardings = {name: self._shardings[name] for name in piece}
        return self._reader.read(self._upgrade.entries, wanted, shardings, self._graph.values())

    def apply(self) -> None:
        loaded: Values = {}
        for piece in self._pieces:
            loaded |= self._whole or self._read(piece)
            self._graph.assign({name: loaded[name] for name in piece})
        self._whole = None
        assign(self._graph, loaded | self._upgrade.complete(loaded))


def _shape_of(x: PyTree) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x))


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
        return bare.get((*prefix, *rest), x)

    for path, node in list(nnx.iter_graph(graph.roots, graph=True)):
        if isinstance(node, nnx.Pytree):
            owner = tuple(map(str, from_owner(path)))
            for name, value in list(vars(node).items()):
                if (*owner, name) in holders:
                    vars(node)[name] = jax.tree.map_with_path(
                        functools.partial(replace, (*owner, name)),
                        value,
                        is_leaf=lambda x: isinstance(x, nnx.Pytree | nnx.Variable),
                    )
