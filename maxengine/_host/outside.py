"""Refuses a loss that reads the engine's own changing state from outside its arguments."""

import contextlib
from collections.abc import Iterator
from typing import NoReturn

from flax import nnx

from maxengine._numerics.norm import PyTree
from maxengine._runtime.graph import Graph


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
