"""A flat view of an engine: each piece of its state, by name, with the role it plays."""

import enum
from collections.abc import Mapping
from typing import Any, Protocol, cast

import jax
import jax.extend.core
import jax.numpy as jnp
from flax import nnx
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT

Path = tuple[Any, ...]
Values = dict[str, Any]  # The array, or pytree of arrays, that each named leaf holds.


class Role(enum.Enum):
    TRAINABLE = enum.auto()  # Selected by `wrt` in the model.
    FROZEN = enum.auto()  # Any other Param, and arrays outside Variables.
    FP8 = enum.auto()  # Overwritten with its gradient.
    STATE = enum.auto()  # The loss may change it. A skip rolls that back.
    RNG = enum.auto()  # The loss may change it. A skip keeps that.
    OPTIMIZER = enum.auto()
    SKIP = enum.auto()
    STEP = enum.auto()


_OWN_ROLES = {"optimizer": Role.OPTIMIZER, "skip_state": Role.SKIP, "step": Role.STEP}


class EngineLike(Protocol):
    """What the layers below `Engine` know of it."""

    model: Any
    loss_fn: Any
    optimizer: Any
    skip_state: Any
    step: Any
    clip_norm: float | None
    max_consecutive_skips: int | None
    num_microbatches: int
    grad_dtype: Any
    donate: bool
    _placement: Any

    def loss(self, model: Any, batch: Any) -> Any: ...


with jax.core.eval_context():
    _NO_TRANSFORM = jax.extend.core.get_opaque_trace_state()


def under_transform() -> bool:
    """Returns whether the caller is being traced by jit, scan, vmap or the like."""
    return jax.extend.core.get_opaque_trace_state() != _NO_TRANSFORM


def name_of(path: Path) -> str:
    """Returns a path as Python would spell it. No two paths share a name."""
    parts = (f".{k}" if isinstance(k, str) and k.isidentifier() else f"[{k!r}]" for k in path)
    return "".join(parts).removeprefix(".")


def from_engine(path: Path) -> Path:
    """Turns a path in `(model, engine)` into one in the engine."""
    return path[1:] if path[0] else ("model", *path[1:])


def read(leaf: Any) -> Any:
    return leaf.get_raw_value() if isinstance(leaf, nnx.Variable) else leaf


def form(value: Any) -> tuple[Any, ...]:
    """Returns the structure, shapes and dtypes of a value, for comparing."""
    leaves, treedef = jax.tree.flatten(value)
    return treedef, *[(getattr(x, "shape", ()), getattr(x, "dtype", type(x))) for x in leaves]


def is_key(x: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(x), jax.dtypes.prng_key)


def shapes(value: Any) -> Any:
    return jax.tree.map(jnp.shape, value)


def _is_sown(leaf: Any) -> bool:
    return isinstance(leaf, nnx.Intermediate) and isinstance(leaf.get_raw_value(), tuple)


class Graph:
    """The leaves of a model and its engine. A leaf is a Variable, or an array outside one.

    Sown intermediates are left out: they grow with every call and belong to none.
    """

    def __init__(self, model: Any, engine: EngineLike | None = None) -> None:
        self.model, self.engine = model, cast(Any, engine)
        # With the model first, a Variable that the engine also holds elsewhere is named
        # after its place in the model.
        self.graphdef, flat = nnx.flatten((model, engine), graph=True)
        self.order: list[str] = []
        self.paths: dict[str, Path] = {}
        self.leaves: dict[str, Any] = {}
        for full_path, leaf in flat:
            path = from_engine(full_path)
            self.order.append(name := name_of(path))
            if not _is_sown(leaf):
                self.paths[name], self.leaves[name] = path, leaf

    @classmethod
    def of(cls, engine: EngineLike) -> "Graph":
        return cls(engine.model, engine)

    def values(self) -> Values:
        return {name: read(leaf) for name, leaf in self.leaves.items()}

    def assign(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            if isinstance(leaf := self.leaves[name], nnx.Variable):
                leaf.set_raw_value(value)

    def changes(self, before: Values) -> Values:
        """Returns the values that are no longer the ones in `before`. New leaves are left out."""

        def differs(old: Any, new: Any) -> bool:
            return old is not new and _identities(old) != _identities(new)

        now = self.values()
        return {n: now[n] for n, old in before.items() if n in now and differs(old, now[n])}

    def roles(self, wrt: Any) -> dict[str, Role]:
        """Returns the role of each leaf, and raises on state that no step could handle."""
        selected, fp8_type = nnx.filterlib.to_predicate(wrt), _fp8_type()

        def role_of(name: str, path: Path, leaf: Any) -> Role:
            _check_leaf(name, path, leaf)
            if path[0] in _OWN_ROLES:
                return _OWN_ROLES[path[0]]
            if not isinstance(leaf, nnx.Variable):
                return Role.FROZEN
            if isinstance(leaf, nnx.RngState):
                return Role.RNG
            if path[0] == "model" and isinstance(leaf, fp8_type):
                return Role.FP8
            if path[0] == "model" and selected(path[1:], leaf):
                _check_differentiable(name, leaf)
                return Role.TRAINABLE
            return Role.FROZEN if isinstance(leaf, nnx.Param) else Role.STATE

        roles = {name: role_of(name, self.paths[name], x) for name, x in self.leaves.items()}
        if not jax.tree.leaves([read(self.leaves[n]) for n in named(roles, Role.TRAINABLE)]):
            kinds = {type(x).__name__ for n, x in self.leaves.items() if n.startswith("model")}
            raise ValueError(
                f"wrt={getattr(wrt, '__name__', wrt)} matches no variable in the model, which "
                f"holds {', '.join(sorted(kinds)) or 'none'}. Pass a filter that selects the "
                "weights to train."
            )
        return roles


def named(roles: Mapping[str, Role], *wanted: Role) -> list[str]:
    """Returns the names that have one of the `wanted` roles, in the graph's order."""
    return [name for name, role in roles.items() if role in wanted]


def _identities(value: Any) -> tuple[Any, ...]:
    leaves, treedef = jax.tree.flatten(value)
    return treedef, *map(id, leaves)


def _fp8_type() -> type | tuple[()]:
    try:
        return nnx.variable_type_from_name(OVERWRITE_WITH_GRADIENT)
    except ValueError:  # Flax makes the type with the first fp8 layer.
        return ()


def _check_leaf(name: str, path: Path, leaf: Any) -> None:
    if path[0] in _OWN_ROLES and not isinstance(leaf, nnx.Variable):
        raise TypeError(
            f"engine.{name} was an nnx.Variable and has been replaced by a plain value. "
            "Put a Variable back, and change values with `variable[...] = value`."
        )
    if isinstance(read(leaf), jax.Ref):
        raise TypeError(
            f"{name} holds a jax.Ref, whose writes a skipped step could not undo. "
            "Convert the model with nnx.vars_as(model, ref=False)."
        )


def _check_differentiable(name: str, variable: nnx.Variable) -> None:
    for x in jax.tree.leaves(variable.get_raw_value()):
        if not jnp.issubdtype(dtype := jnp.result_type(x), jnp.inexact):
            raise TypeError(
                f"wrt selects {name}, whose dtype {dtype} has no gradient. "
                "Make it a float, or narrow wrt to leave it out."
            )
