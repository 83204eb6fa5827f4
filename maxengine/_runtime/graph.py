"""A flat view of an NNX object: each piece of its state, by name."""

from collections.abc import Mapping
from typing import Protocol, TypeAlias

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

with jax.core.eval_context():
    _NO_TRANSFORM = jax.extend.core.get_opaque_trace_state()


def under_transform() -> bool:
    """Returns whether the caller is being traced by jit, scan, vmap or the like."""
    return jax.extend.core.get_opaque_trace_state() != _NO_TRANSFORM


def name_of(path: Path) -> str:
    """Returns a path as Python would spell it. No two paths share a name."""
    parts = (f".{k}" if isinstance(k, str) and k.isidentifier() else f"[{k!r}]" for k in path)
    return "".join(parts).removeprefix(".")


def from_owner(path: Path) -> Path:
    """Turns a path in the pair `(model, owner)` into one in the owner."""
    return path[1:] if path[0] else ("model", *path[1:])


def read(leaf: Leaf) -> PyTree:
    return leaf.get_raw_value() if isinstance(leaf, nnx.Variable) else leaf


def is_variable(x: object) -> bool:
    return isinstance(x, nnx.Variable)


def is_key(x: PyTree) -> bool:
    return jnp.issubdtype(jnp.result_type(x), jax.dtypes.prng_key)


def shapes(tree: PyTree) -> PyTree:
    return jax.tree.map(jnp.shape, tree)


def signature(tree: PyTree) -> tuple[object, ...]:
    """Returns the containers, shapes and dtypes of a tree: what jit compiles separately for."""
    leaves, treedef = jax.tree.flatten(tree)
    return treedef, *[(getattr(x, "shape", ()), getattr(x, "dtype", type(x))) for x in leaves]


def changes(before: Values, after: Values) -> Values:
    """Returns the values in `after` that are other objects than in `before`. New ones are not."""

    def identities(value: PyTree) -> tuple[object, ...]:
        leaves, treedef = jax.tree.flatten(value)
        return treedef, *map(id, leaves)

    pairs = ((name, old, after.get(name, old)) for name, old in before.items())
    return {
        n: new for n, old, new in pairs if old is not new and identities(old) != identities(new)
    }


class Owner(Protocol):
    """Whatever holds a model and other state beside it."""

    model: PyTree


class Graph:
    """The leaves of a model and of the object that owns it, which is usually an engine.

    Sown intermediates are left out: they grow with every call and belong to none.

    Attributes:
      order: The name of every leaf that `graphdef` expects, sown ones included.
    """

    def __init__(self, model: object, owner: object = None) -> None:
        # With the model first, a Variable that the owner also holds elsewhere is named after its
        # place in the model.
        self.roots = model, owner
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
    def of(cls, engine: Owner) -> "Graph":
        return cls(engine.model, engine)

    def values(self) -> Values:
        return {name: read(leaf) for name, leaf in self.leaves.items()}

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
