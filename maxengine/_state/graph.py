"""A flat view of an NNX object: each piece of its state, by name."""

import weakref
from collections.abc import Mapping
from typing import TypeAlias

import jax
import jax.extend.core
import jax.numpy as jnp
from flax import nnx
from flax.typing import Key
from jax import Array

from maxengine._numerics.norm import PyTree

Path: TypeAlias = tuple[Key, ...]
Leaf: TypeAlias = nnx.Variable | Array  # A Variable, or an array outside one.
Values: TypeAlias = dict[str, PyTree]  # What each leaf holds, by name: nearly always one array.

ALSO = "<also>"  # The first key in the paths of what a run saves beside its engine.

with jax.core.eval_context():
    _NO_TRANSFORM = jax.extend.core.get_opaque_trace_state()


def under_transform() -> bool:
    """Returns whether the caller is being traced by jit, scan, vmap or the like."""
    return jax.extend.core.get_opaque_trace_state() != _NO_TRANSFORM


def name_of(path: Path) -> str:
    """Returns a path as it is written in Python. No two paths share a name."""
    parts = (f".{k}" if isinstance(k, str) and k.isidentifier() else f"[{k!r}]" for k in path)
    return "".join(parts).removeprefix(".")


def from_owner(path: Path) -> Path:
    """Turns a path in `Graph.roots` into the path from the owner, which names a leaf."""
    prefixes: dict[object, Path] = {0: ("model",), 1: (), 2: (ALSO,)}
    return (*prefixes[path[0]], *path[1:])


def read(leaf: Leaf) -> PyTree:
    return leaf.get_raw_value() if isinstance(leaf, nnx.Variable) else leaf


def is_concrete(x: object) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)


def is_abstract(tree: PyTree) -> bool:
    """Returns whether a tree holds shapes in place of values, as after `nnx.eval_shape`."""
    return any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(tree))


def is_variable(x: object) -> bool:
    return isinstance(x, nnx.Variable)


def is_nnx(x: object) -> bool:
    return isinstance(x, nnx.Pytree | nnx.Variable)


def is_key(x: PyTree) -> bool:
    return jnp.issubdtype(jnp.result_type(x), jax.dtypes.prng_key)


def shapes(tree: PyTree) -> PyTree:
    return jax.tree.map(jnp.shape, tree)


def signature(tree: PyTree) -> tuple[object, ...]:
    """Returns the containers, shapes and dtypes of a tree: what jit compiles separately for."""
    leaves, treedef = jax.tree.flatten(tree)
    return treedef, *[(getattr(x, "shape", ()), getattr(x, "dtype", type(x))) for x in leaves]


def changes(before: Values, after: Values) -> Values:
    """Returns the values of `before` that `after` has replaced with other objects."""

    def identities(value: PyTree) -> tuple[object, ...]:
        leaves, treedef = jax.tree.flatten(value)
        return treedef, *map(id, leaves)

    pairs = ((name, old, after.get(name, old)) for name, old in before.items())
    return {
        n: new for n, old, new in pairs if old is not new and identities(old) != identities(new)
    }


class Graph:
    """The leaves of a model and of the object that owns it, which is usually an engine.

    Sown intermediates are left out, because they grow with every call.

    Attributes:
      order: The name of every leaf that `graphdef` expects, sown ones included.
    """

    def __init__(self, model: object, owner: object = None, also: object = None) -> None:
        # With the model first, a Variable that the owner also holds elsewhere is named after its
        # place in the model.
        self.roots = model, owner, also
        self.graphdef, flat = nnx.flatten(self.roots, graph=True)
        self.order: list[str] = []
        self.paths: dict[str, Path] = {}
        self.leaves: dict[str, Leaf] = {}
        for full_path, leaf in flat:
            path = from_owner(full_path)
            self.order.append(name := name_of(path))
            _refuse_mutable(name, leaf)
            if not (isinstance(leaf, nnx.Intermediate) and isinstance(read(leaf), tuple)):
                self.paths[name], self.leaves[name] = path, leaf

    @classmethod
    def of(cls, engine: PyTree) -> "Graph":
        return cls(engine.model, engine)

    def values(self) -> Values:
        return {name: read(leaf) for name, leaf in self.leaves.items()}

    def nodes(self) -> list[tuple[Path, PyTree]]:
        """Returns every module, container and attribute, each with its path."""
        return [(from_owner(p), x) for p, x in nnx.iter_graph(self.roots, graph=True) if p]

    def assign(self, values: Mapping[str, PyTree]) -> None:
        for name, value in values.items():
            if isinstance(leaf := self.leaves[name], nnx.Variable):
                leaf.set_raw_value(value)


def _refuse_mutable(name: str, leaf: Leaf) -> None:
    if isinstance(leaf, nnx.Variable) and leaf.hijax:
        raise TypeError(
            f"{name} is a hijax Variable, whose writes a skipped step could not undo. Convert the "
            "model with nnx.with_vars(model, hijax=False), and build the engine under "
            "nnx.var_defaults(hijax=False)."
        )
    if isinstance(read(leaf), jax.Ref):
        raise TypeError(
            f"{name} holds a jax.Ref, whose writes a skipped step could not undo. "
            "Convert the model with nnx.with_vars(model, ref=False)."
        )


def refuse_transform(method: str, remedy: str = "Call it outside.") -> None:
    if under_transform():
        raise RuntimeError(
            f"{method}() works on the host, so it cannot run under jit, scan or vmap. {remedy}"
        )


_NOTES: dict[int, dict[str, PyTree]] = {}


def notes_on(x: object) -> dict[str, PyTree]:
    """Returns a dict that lives as long as `x`, and that neither NNX nor a copy of `x` sees."""
    if id(x) not in _NOTES:
        _NOTES[id(x)] = {}
        try:
            weakref.finalize(x, _NOTES.pop, id(x))
        except TypeError:  # It has slots. Kept alive, it cannot pass its id on to another object.
            _NOTES[id(x)]["owner"] = x
    return _NOTES[id(x)]


def noted(x: object, key: str) -> PyTree:
    """Returns an entry of `notes_on(x)`, or None. It is much faster for an object with no notes."""
    return _NOTES.get(id(x), {}).get(key)
