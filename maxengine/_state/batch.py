"""Turns whatever a data loader yields into checked, flat arrays."""

import dataclasses
import functools
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.tree_util import GetAttrKey, PyTreeDef

from maxengine._numerics.checks import check_depth
from maxengine._numerics.metrics import to_host
from maxengine._numerics.norm import PyTree
from maxengine._state.graph import is_concrete, is_key


@jax.tree_util.register_pytree_with_keys_class
class _Fields:
    """Stands in for a dataclass that is not a pytree, and unflattens into that dataclass."""

    def __init__(self, cls: type, fields: dict[str, PyTree]) -> None:
        self.cls, self.fields = cls, fields

    def tree_flatten_with_keys(self) -> tuple[list[tuple[GetAttrKey, PyTree]], object]:
        children = [(GetAttrKey(name), value) for name, value in self.fields.items()]
        return children, (self.cls, tuple(self.fields))

    @classmethod
    def tree_unflatten(
        cls, static: tuple[type, tuple[str, ...]], children: Iterable[PyTree]
    ) -> object:
        record: object = object.__new__(static[0])
        for name, value in zip(static[1], children, strict=True):
            object.__setattr__(record, name, value)
        return record


class MustRead(str):
    """The key of a field without which a batch means something else.

    A loss that ignores the field is refused with the message `why`. Being a key, the mark survives
    copying, stacking and `jax.device_put`.
    """

    why: str


def _is_leaf(x: object) -> bool:
    """Treats a list of numbers as one array, and an RNG stream as a leaf that must advance."""
    while isinstance(x, list) and x:
        if isinstance(x := x[0], int | float | np.generic):
            return True
        if not isinstance(x, list):
            return False
    return isinstance(x, nnx.RngStream)


def _is_list_of_numbers(x: object) -> bool:
    return isinstance(x, list) and _is_leaf(x)


def _open_containers(tree: PyTree, forks: bool = True) -> PyTree:
    """Replaces the mappings and dataclasses that JAX takes for leaves with pytrees."""

    def open_one(x: PyTree) -> PyTree:
        if isinstance(x, nnx.RngStream) and forks:
            # The step gets a copy, so the user's stream has to advance here.
            return nnx.vmap(lambda stream: stream.fork())(x) if x.key.ndim else x.fork()
        if isinstance(x, Mapping):
            return _open_containers(dict(x), forks)
        if dataclasses.is_dataclass(x):
            fields = {f.name: getattr(x, f.name) for f in dataclasses.fields(x)}
            return _Fields(
                type(x), {name: _open_containers(y, forks) for name, y in fields.items()}
            )
        return x

    return jax.tree.map(open_one, tree, is_leaf=_is_leaf)


def _flatten(tree: PyTree) -> tuple[list[PyTree], PyTreeDef]:
    check_depth("The batch", tree)  # First, since JAX does not recover from a RecursionError.
    leaves, treedef = jax.tree.flatten(tree, is_leaf=_is_leaf)
    if all(isinstance(x, np.ndarray | jax.Array | int | float) for x in leaves):
        return leaves, treedef
    return jax.tree.flatten(_open_containers(tree), is_leaf=_is_list_of_numbers)


@functools.cache
def _device_dtype(dtype: np.dtype, x64: bool) -> np.dtype | None:
    numeric = jnp.issubdtype(dtype, jnp.number) or dtype.kind == "b"
    return jax.dtypes.canonicalize_dtype(dtype.newbyteorder("=")) if numeric else None


def _as_array(x: PyTree) -> tuple[PyTree, bool]:
    """Returns `x` as jit takes it, or None if it holds no numbers, and whether it overflowed."""
    is_plain = type(x) in (bool, float) or (type(x) is int and abs(x) < 2**31)
    if is_plain or isinstance(x, jax.Array | jax.ShapeDtypeStruct):
        return x, False
    try:
        array = np.asarray(x)
    except ValueError:  # A ragged list.
        return None, False
    dtype = _device_dtype(array.dtype, jax.config.jax_enable_x64)  # type: ignore[attr-defined]
    if dtype is None:
        return None, False
    # Always a copy: the step runs after the call returns, and loaders reuse their buffers.
    copy = array.astype(dtype)
    return copy, dtype.kind in "iu" and dtype != array.dtype and bool((copy != array).any())


_stack, _concatenate = jax.jit(jnp.stack), jax.jit(jnp.concatenate)
_AT_ONCE = 32  # Compiling takes longer with each argument, so long blocks are joined in stages.


def _stack_on_device(arrays: Sequence[PyTree]) -> jax.Array:
    def joined(join: Callable[..., jax.Array], parts: Sequence[PyTree]) -> list[jax.Array]:
        return [join(parts[i : i + _AT_ONCE]) for i in range(0, len(parts), _AT_ONCE)]

    parts = joined(_stack, arrays)
    while len(parts) > 1:
        parts = joined(_concatenate, parts)
    return parts[0]


def stack(batches: Sequence[PyTree]) -> PyTree:
    """Returns batches stacked for `train_steps`, or None if they differ in form."""
    flat = [_flatten(batch) for batch in batches]
    if any(treedef != flat[0][1] for _, treedef in flat):
        return None
    leaves = []
    for column in zip(*(leaves for leaves, _ in flat), strict=True):
        if len({(type(x), np.shape(x), getattr(x, "dtype", None)) for x in column}) > 1:
            return None
        # NumPy would give Python's numbers a dtype, and they would then promote bfloat16.
        by_jax = isinstance(column[0], jax.Array) or type(column[0]) in (int, float)
        leaves.append(_stack_on_device(column) if by_jax else np.stack(column))
    return flat[0][1].unflatten(leaves)


@jax.tree_util.register_pytree_node_class
class Batch:
    """A batch's leaves: scalars, and arrays whose first axis counts rows.

    Attributes:
      stacked: Whether it is several batches, along a leading axis.
      overflowed: The leaves whose integers did not fit the device's dtype.
    """

    def __init__(self, leaves: list[PyTree], treedef: PyTreeDef, stacked: bool = False) -> None:
        self.leaves, self.treedef, self.stacked = leaves, treedef, stacked
        self.overflowed: list[int] = []

    def tree_flatten(self) -> tuple[list[PyTree], tuple[PyTreeDef, bool]]:
        return self.leaves, (self.treedef, self.stacked)

    @classmethod
    def tree_unflatten(cls, static: tuple[PyTreeDef, bool], leaves: Iterable[PyTree]) -> "Batch":
        return cls(list(leaves), *static)

    @classmethod
    def of(cls, tree: PyTree, stacked: bool = False) -> "Batch":
        """Flattens a user's batch, and raises on a field that is not numbers."""
        batch = cls(*_flatten(tree), stacked)
        for index, given in enumerate(batch.leaves):
            batch.leaves[index], overflowed = _as_array(given)
            if batch.leaves[index] is None:
                kind = getattr(given, "dtype", type(given).__name__)
                raise TypeError(
                    f"{batch.name(index)} is not an array of numbers (it is of type {kind}). "
                    "Tokenize text, pad rows to one length, or leave the field out of the batch."
                )
            if overflowed:
                batch.overflowed.append(index)
        if stacked:
            batch._check_steps()
        return batch

    def _check_steps(self) -> None:
        for index, shape in enumerate(map(jnp.shape, self.leaves) if self.leaves else [()]):
            if shape[:1] in ((), (0,)) or shape[0] != jnp.shape(self.leaves[0])[0]:
                raise ValueError(
                    f"{self.name(index) if self.leaves else 'The batch'} has shape {shape}. "
                    "train_steps needs every field to start with the same axis of steps. Stack "
                    "batches with jax.tree.map(lambda *xs: np.stack(xs), *batches)."
                )

    def name(self, index: int) -> str:
        """Returns how a user would write leaf `index`, such as `batch["labels"]`."""
        return "batch" + jax.tree_util.keystr(self._paths()[index]).replace("'", '"')

    def _paths(self) -> list[jax.tree_util.KeyPath]:
        blank = _open_containers(self.treedef.unflatten([""] * len(self.leaves)), forks=False)
        return [path for path, _ in jax.tree.leaves_with_path(blank)]

    def required_fields(self) -> dict[int, MustRead]:
        """Returns the keys that are `MustRead`, by the indices of their leaves."""
        keys = ((i, getattr(x, "key", None)) for i, path in enumerate(self._paths()) for x in path)
        return {index: key for index, key in keys if isinstance(key, MustRead)}

    def replace(self, leaves: list[PyTree]) -> "Batch":
        batch = Batch(leaves, self.treedef, self.stacked)
        batch.overflowed = self.overflowed
        return batch

    def rearranged(self, tree: PyTree) -> "Batch":
        """Returns `tree`, which was made from this batch. A field that overflowed stays marked."""
        batch, marked = Batch.of(tree, self.stacked), set(map(self.name, self.overflowed))
        batch.overflowed += [
            i for i in range(len(batch.leaves)) if marked and batch.name(i) in marked
        ]
        return batch

    def refuse_overflow(self, is_read: Sequence[bool]) -> None:
        """Raises if the step reads a field whose integers have wrapped around."""
        for index in self.overflowed:
            if is_read[index]:
                raise ValueError(
                    f"{self.name(index)} holds integers that do not fit in 32 bits, so the step "
                    "would see other numbers. Split it in two, or set jax_enable_x64."
                )

    def at(self, index: int) -> "Batch":
        """Returns one of several stacked batches."""
        return self.filled([x[index] if jnp.ndim(x) else None for x in self.leaves])

    def steps(self) -> list["Batch"]:
        """Returns each stacked batch. On the device slicing is slow, so only the first."""
        if not self.stacked:
            return [self]
        is_on_device = any(isinstance(x, jax.Array) and x.ndim > 1 for x in self.leaves)
        with jax.set_mesh(None):
            return [self.at(index) for index in range(1 if is_on_device else len(self.leaves[0]))]

    def filled(self, slices: list[PyTree]) -> "Batch":
        """Returns the batch with these leaves. None stands for a scalar that all batches share."""
        pairs = zip(slices, self.leaves, strict=True)
        return Batch([shared if x is None else x for x, shared in pairs], self.treedef)

    def unpack(self) -> PyTree:
        """Returns the batch in the containers that the user passed."""
        return self.treedef.unflatten(self.leaves)

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """The shape of each leaf in one batch."""
        return tuple([getattr(x, "shape", ())[self.stacked :] for x in self.leaves])

    @property
    def row_counts(self) -> set[int]:
        """The arrays' numbers of rows. A batch of nothing but scalars counts as one row."""
        return {shape[0] for shape in self.shapes if shape} or {1}

    @property
    def rows(self) -> int:
        return max(self.row_counts)

    def check_rows(self, num_microbatches: int, shards: int) -> None:
        """Raises unless the rows of every array split evenly."""
        if num_microbatches > 1 and not any(self.shapes):
            raise ValueError(
                f"The batch holds only scalars, which num_microbatches={num_microbatches} "
                "cannot split. Give it arrays with a leading axis of rows."
            )
        multiple = num_microbatches * shards
        for index, shape in enumerate(self.shapes):
            if shape and shape[0] == 0:
                raise ValueError(f"{self.name(index)} has no rows. Leave this batch out.")
            if shape and (rows := shape[0]) % multiple:
                on_mesh = f" on each of the mesh's {shards} batch shards" if shards > 1 else ""
                raise ValueError(
                    f"{self.name(index)} has {rows} rows, which num_microbatches={num_microbatches}"
                    f"{on_mesh} does not divide. Pad the batch to {rows + -rows % multiple} rows "
                    "and mask the padding, or drop the remainder. Keep an array that all rows "
                    "share in an nnx.Variable on the engine."
                )

    def on_host(self) -> "Batch | None":
        """Returns this process's rows as NumPy arrays, or None if the user has donated them."""
        if any(isinstance(x, jax.Array) and x.is_deleted() for x in self.leaves):
            return None
        return self.replace(
            [to_host(x) if is_concrete(x) and not is_key(x) else x for x in self.leaves]
        )


def _numbers_in(tree: PyTree) -> Iterator[np.ndarray]:
    for x in jax.tree.leaves(tree, is_leaf=is_rng_stream):
        if isinstance(x, Mapping):
            yield from _numbers_in(dict(x))
        elif dataclasses.is_dataclass(x):
            yield from _numbers_in([getattr(x, field.name) for field in dataclasses.fields(x)])
        elif is_rng_stream(x) or (isinstance(x, jax.Array) and (is_key(x) or x.is_deleted())):
            continue
        elif isinstance(x, jax.Array) and not x.is_fully_addressable:
            yield from _numbers_in([shard.data for shard in x.addressable_shards])
        elif (array := np.asarray(x)).dtype != object:
            yield array


def checksum(batch: PyTree) -> int:
    """Returns a checksum of this process's numbers in a tree. Checkpoints store such checksums."""
    return functools.reduce(lambda seed, x: zlib.crc32(x.tobytes(), seed), _numbers_in(batch), 0)


def checksum_of_rows(batches: Iterable[PyTree]) -> int:
    """Returns a checksum of all rows, whatever their order and the size of the batches."""
    if isinstance(name := getattr(batches, "contents", getattr(batches, "fingerprint", 0)), str):
        return zlib.crc32(name.encode())
    arrays = ([x for x in _numbers_in(batch) if x.ndim] for batch in batches)
    rows = (row for each in arrays for row in itertools.zip_longest(*each))
    return sum(checksum(row) for row in rows if any(map(np.any, row)))  # Zeros are padding.


def is_rng_stream(x: object) -> bool:
    return isinstance(x, nnx.Rngs | nnx.RngStream)


def check_iterable(name: str, batches: object) -> None:
    """Raises on a single batch, or a function, given where many batches belong."""
    ranks = {getattr(x, "ndim", None) for x in batches} if isinstance(batches, tuple) else set()
    is_inputs_and_targets = len(ranks) > 1 and None not in ranks
    if hasattr(batches, "ndim") or is_inputs_and_targets:
        raise TypeError(
            f"{name} holds rows and not batches, so each row would be taken for a batch. Pass "
            "minibatches(arrays, rows), or list(array) if its first axis does count batches."
        )
    iterable = hasattr(batches, "__iter__") or hasattr(batches, "__getitem__")
    if not iterable or isinstance(batches, Mapping | str):
        raise TypeError(
            f"{name} is a {type(batches).__name__}, not an iterable of batches. "
            "Pass a list, a generator or a data loader; put a single batch in a list."
        )
