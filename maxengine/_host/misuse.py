"""Refuses two ways of using an engine that would silently train on stale weights."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import NoReturn

import jax
from flax import nnx

from maxengine._numerics.norm import PyTree
from maxengine._state.graph import Graph, notes_on


class _OutOfReach:
    """Stands in for an array while a step is traced. Only its shape and dtype can be read."""

    def __init__(self, array: PyTree, message: str) -> None:
        self._array, self._message = array, message

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise ValueError(self._message)

    def __getattr__(self, name: str) -> PyTree:
        if name in ("shape", "dtype", "ndim", "size") or not hasattr(self._array, name):
            return getattr(self._array, name)
        self._refuse()

    __getitem__ = __jax_array__ = __array__ = __float__ = __int__ = __neg__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = __pow__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rmatmul__ = _refuse


@contextlib.contextmanager
def out_of_reach(graph: Graph, names: dict[str, str]) -> Iterator[None]:
    """Makes reading the named leaves raise. Each is given with the name that leads to it."""
    values = {name: nnx.Variable.get_raw_value(graph.leaves[name]) for name in names}  # type: ignore[arg-type]
    for name, via in names.items():
        message = (
            f"The loss reads {name} through `{via}`, from outside its arguments, where it would "
            "get no gradient and never change. Use the loss's own model argument, or `self` in "
            "a subclass of Engine."
        )
        graph.assign({name: _OutOfReach(values[name], message)})
    try:
        yield
    finally:
        graph.assign(values)


class ModuleIds:
    """Ids for detecting shared modules that were copied. Copies of an engine keep its ids.

    All instances compare equal, so that engines which are built alike share their programs.
    """

    _numbers = itertools.count()

    def __init__(self, model: nnx.Pytree) -> None:
        owners = (x for _, x in Graph(model).nodes() if isinstance(x, nnx.Pytree))
        modules = [x for x in owners if any(isinstance(v, nnx.Param) for v in vars(x).values())]
        self.modules = {notes_on(x).setdefault("number", next(self._numbers)) for x in modules}
        self.engine = next(self._numbers)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ModuleIds)

    def __hash__(self) -> int:
        return 0


_latest_trace: list[PyTree] = [None, []]  # A trace, and the engines that have stepped in it.


def refuse_split_modules(ids: ModuleIds, graph: Graph) -> None:
    """Raises if two engines that shared a module step in one trace, each with a copy of it."""
    trace, leaves = jax.extend.core.get_opaque_trace_state(), set(map(id, graph.leaves.values()))
    if trace != _latest_trace[0]:
        _latest_trace[:] = trace, []
    for other, other_leaves in _latest_trace[1]:
        once_shared = other.engine != ids.engine and other.modules & ids.modules
        if once_shared and not leaves & other_leaves:
            raise ValueError(
                "Two engines that share a module were passed through a JAX transform, which gave "
                "each a copy of it, so neither would see the other's updates. Use nnx.scan or "
                "nnx.jit, which keep the module shared."
            )
    _latest_trace[1].append((ids, leaves))
