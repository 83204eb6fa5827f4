"""Turns whatever a data loader yields into checked, flat arrays."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import GetAttrKey, KeyPath


@jax.tree_util.register_pytree_with_keys_class
class _Fields:
    """Stands in for a dataclass that is not a pytree, and unflattens into that dataclass."""

    def __init__(self, cls: type, fields: dict[str, Any]) -> None:
        self.cls, self.fields = cls, fields

    def tree_flatten_with_keys(self) -> tuple[list[tuple[GetAttrKey, Any]], Any]:
        children = [(GetAttrKey(name), value) for name, value in self.fields.items()]
        return children, (self.cls, tuple(self.fields))

    @classmethod
    def tree_unflatten(cls, static: tuple[type, tuple[str, ...]], children: Any) -> Any:
        record: Any = object.__new__(static[0])
        for name, value in zip(static[1], children, strict=True):
            object.__setattr__(record, name, value)
        return record


def _is_list_of_numbers(x: Any) -> bool:
    if not isinstance(x, list) or not x:
        return False
    return isinstance(x[0], int | float | np.generic) or _is_list_of_numbers(x[0])


def _open_containers(tree: Any) -> Any:
    """Replaces the mappings and dataclasses that JAX takes for leaves with pytrees."""

    def open_one(x: Any) -> Any:
        if isinstance(x, Mapping):
            return _open_containers(dict(x))
        if dataclasses.is_dataclass(x):
            fields = {f.name: _open_containers(getattr(x, f.name)) for f in dataclasses.fields(x)}
            return _Fields(type(x), fields)
        return x

    return jax.tree.map(open_one, tree, is_leaf=_is_list_of_numbers)


@functools.cache
def _device_dtype(dtype: np.dtype, x64: bool) -> np.dtype | None:
    numeric = jnp.issubdtype(dtype, jnp.number) or dtype.kind == "b"
    return jax.dtypes.canonicalize_dtype(dtype.newbyteorder("=")) if numeric else None


def _as_array(x: Any) -> Any:
    """Returns `x` in a form that jit takes, or None if it holds no numbers."""
    if isinstance(x, jax.Array | jax.ShapeDtypeStruct) or type(x) in (bool, int, float):
        return x
    try:
        array = np.asarray(x)
    except ValueError:  # A ragged list.
        return None
    dtype = _device_dtype(array.dtype, jax.config.jax_enable_x64)  # type: ignore[attr-defined]
    # Always a copy: the step runs after the call returns, and loaders reuse their buffers.
    return None if dtype is None else array.astype(dtype)


def _name(path: KeyPath) -> str:
    return "batch" + jax.tree_util.keystr(path).replace("'", '"')


@jax.tree_util.register_pytree_node_class
class Batch:
    """A batch's leaves: arrays that share their number of rows, and scalars."""

    def __init__(self, leaves: list[Any], treedef: Any, source: Any = None) -> None:
        self.leaves, self.treedef, self._source = leaves, treedef, source

    def tree_flatten(self) -> tuple[list[Any], Any]:
        return self.leaves, self.treedef

    @classmethod
    def tree_unflatten(cls, treedef: Any, leaves: Any) -> "Batch":
        return cls(list(leaves), treedef)

    @classmethod
    def of(cls, tree: Any) -> "Batch":
        """Flattens a user's batch, and raises on a field that is not numbers."""
        leaves, treedef = jax.tree.flatten(tree, is_leaf=_is_list_of_numbers)
        if not all(isinstance(x, np.ndarray | jax.Array) for x in leaves):
            tree = _open_containers(tree)
            leaves, treedef = jax.tree.flatten(tree, is_leaf=_is_list_of_numbers)
        batch = cls([_as_array(x) for x in leaves], treedef, tree)
        for index, (given, array) in enumerate(zip(leaves, batch.leaves, strict=True)):
            if array is None:
                kind = getattr(given, "dtype", type(given).__name__)
                raise TypeError(
                    f"{batch.name(index)} is not an array of numbers (it is of type {kind}). "
                    "Tokenize text, pad rows to one length, or leave the field out of the batch."
                )
        return batch

    def name(self, index: int) -> str:
        """Returns how a user would write leaf `index`, such as `batch["labels"]`."""
        return _name(jax.tree.leaves_with_path(self._source, _is_list_of_numbers)[index][0])

    def replace(self, leaves: list[Any]) -> "Batch":
        return Batch(leaves, self.treedef, self._source)

    def unpack(self) -> Any:
        """Returns the batch in the containers that the user passed."""
        return self.treedef.unflatten(self.leaves)

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(getattr(x, "shape", ()) for x in self.leaves)

    @property
    def rows(self) -> int:
        """The number of rows. A batch of nothing but scalars counts as one."""
        return next((shape[0] for shape in self.shapes if shape), 1)

    def check_rows(self, num_microbatches: int, shards: int) -> None:
        """Raises unless the fields agree on a number of rows that splits evenly."""
        lengths = {index: shape[0] for index, shape in enumerate(self.shapes) if shape}
        if not lengths:
            if num_microbatches > 1:
                raise ValueError(
                    f"The batch holds only scalars, which num_microbatches={num_microbatches} "
                    "cannot split. Give it arrays with a leading axis of rows."
                )
            return
        first, rows = next(iter(lengths.items()))
        for index, length in lengths.items():
            if length != rows:
                raise ValueError(
                    f"{self.name(index)} has {length} rows, but {self.name(first)} has {rows}. "
                    "Give every array the same leading axis. Keep an array that all rows share "
                    "in an nnx.Variable on the engine, and pass keys made by jax.random.key."
                )
        if rows == 0:
            raise ValueError(f"{self.name(first)} has no rows. Leave this batch out.")
        multiple = num_microbatches * shards
        if rows % multiple:
            on_mesh = f" on each of the mesh's {shards} batch shards" if shards > 1 else ""
            raise ValueError(
                f"{self.name(first)} has {rows} rows, which num_microbatches={num_microbatches}"
                f"{on_mesh} does not divide. Pad the batch to {rows + -rows % multiple} rows and "
                "mask the padding, or drop the remainder."
            )


def check_iterable(name: str, batches: Any) -> None:
    """Raises on a single batch, or a function, given where many batches belong."""
    iterable = hasattr(batches, "__iter__") or hasattr(batches, "__getitem__")
    if not iterable or isinstance(batches, Mapping | str):
        raise TypeError(
            f"{name} is a {type(batches).__name__}, not an iterable of batches. "
            "Pass a list, a generator or a data loader; put a single batch in a list."
        )
