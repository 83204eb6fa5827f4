"""What goes into a checkpoint: each array's name, its entry in the manifest and its stored form."""

import dataclasses
from collections.abc import Collection
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from maxengine._checkpoint.errors import StateNotFinite
from maxengine._checkpoint.fingerprint import fingerprints
from maxengine._checkpoint.forms import storable
from maxengine._numerics.norm import PyTree
from maxengine._runtime.arrays import duplicate
from maxengine._runtime.graph import Graph, Values, is_key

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

    def gather(self) -> tuple[Entries, dict[str, Array]]:
        """Returns the manifest's entry for each array, and the arrays to write, by key."""
        arrays = named_arrays(self.values)
        # The leaves' own arrays show which frozen weights are one and the same.
        originals = {name: id(x) for name, (_, x) in named_arrays(self.graph.values()).items()}
        prints = fingerprints([x for _, x in arrays.values()])
        entries: Entries = {}
        written, keys, left_out = {}, dict[object, str](), dict[object, str]()
        for (name, (owner, x)), found in zip(arrays.items(), prints, strict=True):
            if (found.has_nan and owner in self.learned) or (
                found.has_inf and owner in self.weights
            ):
                raise StateNotFinite(f"{name} holds {'NaN' if found.has_nan else 'Inf'}")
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
            elif x.size:  # Orbax refuses an empty array.
                entry["key"] = key = keys.setdefault(identity, f"a{len(keys)}")
                written[key] = x
        with jax.set_mesh(None):
            return entries, {key: _to_write(x) for key, x in written.items()}


def _to_write(x: Array) -> Array:
    if x.sharding.memory_kind == "pinned_host":
        # Orbax reads these in place, and the next step would write over them meanwhile.
        return duplicate(x)
    stored = storable(x)
    if stored is x or is_key(x):
        return stored
    # Each widened array leaves the device before the next is made: all at once may not fit.
    on_host = jax.device_put(stored, stored.sharding.with_memory_kind("pinned_host"))
    return on_host.block_until_ready()
