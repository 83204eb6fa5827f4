"""What goes into a checkpoint: each array's name, its entry in the manifest and its stored form."""

import dataclasses
from collections.abc import Collection
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from maxengine._checkpoint.errors import StateNotFinite
from maxengine._checkpoint.fingerprint import fingerprints
from maxengine._checkpoint.store import FORMAT_VERSION
from maxengine._device.graph import Graph, Values, is_key
from maxengine._numerics.norm import PyTree

Entries: TypeAlias = dict[str, dict[str, PyTree]]  # What a manifest says of each array, by name.


def named_arrays(values: Values) -> dict[str, tuple[str, PyTree]]:
    """Returns every array by its name in a checkpoint, with the name of the leaf that holds it."""
    return {
        owner + jax.tree_util.keystr(path): (owner, x)
        for owner, value in values.items()
        for path, x in jax.tree.leaves_with_path(value)
    }


def describe(x: PyTree) -> dict[str, PyTree]:
    return {"shape": list(jnp.shape(x)), "dtype": str(jnp.result_type(x))}


def _stored_dtype(dtype: DTypeLike) -> DTypeLike:
    """TensorStore lacks most dtypes of a byte or less. These hold all of their values exactly."""
    if jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize == 1:
        return jnp.bfloat16
    narrow = jnp.issubdtype(dtype, jnp.integer) and jax.dtypes.itemsize_bits(dtype) < 8
    return jnp.int8 if narrow else dtype


def storable(x: Array, version: int = FORMAT_VERSION) -> Array:
    if is_key(x):
        return jax.random.key_data(x)
    dtype = x.dtype if version == 1 else _stored_dtype(x.dtype)
    return x if dtype == x.dtype else x.astype(dtype)


def from_stored(stored: Array, dtype: np.dtype) -> Array:
    """Undoes `storable`."""
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(stored, dtype=dtype)  # type: ignore[arg-type]
    return stored if stored.dtype == dtype else stored.astype(dtype)


@dataclasses.dataclass(frozen=True)
class Contents:
    """The state to save.

    Attributes:
      values: The placed value of each leaf of `graph`.
      weights: The leaves that may hold neither NaN nor Inf.
      learned: Those that may not hold NaN.
      frozen: Those that are stored once if they share an array.
      omitted: Those to leave out.
    """

    graph: Graph
    values: Values
    weights: Collection[str]
    learned: Collection[str]
    frozen: Collection[str]
    omitted: Collection[str] = ()

    def checksums(self, version: int) -> dict[str, int]:
        arrays = {name: storable(x, version) for name, (_, x) in named_arrays(self.values).items()}
        found = fingerprints(list(arrays.values()), version)
        return {name: each.checksum for name, each in zip(arrays, found, strict=True)}

    def gather(self) -> tuple[Entries, dict[str, Array]]:
        """Returns the manifest's entry for each array, and the arrays to write, by key."""
        arrays = named_arrays(self.values)
        # The leaves' own arrays show which frozen weights are one and the same.
        originals = {name: id(x) for name, (_, x) in named_arrays(self.graph.values()).items()}
        with jax.set_mesh(None):
            data = [storable(x) for _, x in arrays.values()]
        entries: Entries = {}
        written, keys, left_out = {}, dict[object, str](), dict[object, str]()
        for (name, (owner, x)), stored, found in zip(
            arrays.items(), data, fingerprints(data), strict=True
        ):
            if (found.has_nan and owner in self.learned) or (
                found.has_inf and owner in self.weights
            ):
                raise StateNotFinite(
                    f"{name} holds {'NaN' if found.has_nan else 'Inf'}, so it was not saved in "
                    "place of a good checkpoint. Restore an earlier step."
                )
            entry = entries[name] = describe(x) | {"checksum": found.checksum, "key": None}
            identity = originals[name] if owner in self.frozen else name
            # A copy of the model that was built under jit has equal arrays, not the same ones.
            likeness = self.graph.paths[owner][1:], name.removeprefix(owner), str(entry)
            if owner in self.omitted:
                entry["omitted"], left_out[identity], left_out[likeness] = True, name, name
            elif owner in self.frozen and (
                same := left_out.get(identity) or left_out.get(likeness)
            ):
                entry["same_as"] = same
            elif stored.size:  # Orbax refuses an empty array.
                entry["key"] = key = keys.setdefault(identity, f"a{len(keys)}")
                written[key] = stored
        return entries, written
