"""Reads a checkpoint's arrays and verifies them. Nothing here changes an engine."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxengine._checkpoint.contents import Entries, describe, named_arrays
from maxengine._checkpoint.errors import (
    CheckpointDamaged,
    CheckpointError,
    in_every_process,
    reading,
)
from maxengine._checkpoint.fingerprint import fingerprints
from maxengine._checkpoint.forms import from_stored, storable
from maxengine._checkpoint.store import Store
from maxengine._checkpoint.writing import finish_writes
from maxengine._numerics.checks import whole_number
from maxengine._runtime.arrays import is_concrete, place
from maxengine._runtime.graph import Values
from maxengine._runtime.log import warn
from maxengine._runtime.processes import gather
from maxengine._runtime.state import AVERAGE, UPDATES

Result = TypeVar("Result")
_PIECES, _SMALLEST_PIECE = 16, 256 * 1024  # Each read has a fixed cost, so arrays are grouped.
_ATTEMPTS = 2  # A read that fails once may have met a passing fault, which is not damage.


def available_steps(store: Store) -> list[int]:
    """Returns the steps that can be restored, the same in every process."""
    finish_writes()
    gather(None)  # The first process may still have been committing.
    return gather(in_every_process(store.steps, attempts=_ATTEMPTS))[0]


def has_step(store: Store, step: int | None) -> bool:
    """Returns whether the store has this step or, for None, any."""
    steps = available_steps(store)
    return bool(steps) if step is None else step in steps


def first_that_loads(
    store: Store,
    step: int | None,
    load: Callable[["Reader"], Result],
    damaged: set[int] | None = None,
) -> Result:
    """Calls `load` on the given step, or on the latest that is undamaged. Adds to `damaged`."""
    steps = available_steps(store)
    if step is not None and whole_number("step", step, minimum=0) not in steps:
        raise CheckpointError(f"{store.root} has no step {step}. Its steps are {steps}.")
    if not steps:
        raise CheckpointError(
            f"{store.root} holds no checkpoint. Pass the directory that was given to save(), "
            "or missing_ok=True to restore to start afresh."
        )
    problems = []
    for candidate in steps[::-1] if step is None else [int(step)]:
        try:
            result = load(Reader(store, candidate))
        except CheckpointDamaged as error:
            if damaged is not None:
                damaged.add(candidate)
            problems.append(error)
        else:
            if damaged is not None:
                damaged.discard(candidate)  # It may have been repaired.
            for problem in problems:
                warn(f"{problem} Restored step {candidate} instead.")
            return result
    remedy = "No other checkpoint is left." if step is None else "Restore another step."
    raise CheckpointDamaged(" ".join([*map(str, problems), remedy])) from problems[0]


class Reader:
    """One checkpoint, whose manifest has been verified."""

    def __init__(self, store: Store, step: int) -> None:
        self.manifest = in_every_process(lambda: store.manifest(step), attempts=_ATTEMPTS)
        self.path, self._folder = store.path(step), store.arrays(self.manifest, step)
        self.entries: Entries = self.manifest["arrays"]
        self._version: int = self.manifest["format_version"]

    def load(self, entries: Entries, values: Values, shardings: Values, remedy: str) -> Values:
        """Returns `values` with each array replaced by the checkpoint's.

        Raises unless `entries` are exactly those arrays, and then names the `remedy`.
        """
        self.check(entries, values, remedy)
        return self.read(entries, values, shardings, values)

    def check(self, entries: Entries, values: Values, remedy: str) -> None:
        """Raises unless `entries` are the arrays of `values`, and those left out are as saved."""
        arrays = {name: x for name, (_, x) in named_arrays(values).items()}
        self._check_fit(entries, arrays, remedy)
        self._check_omitted({n: x for n, x in arrays.items() if entries[n].get("omitted")})

    def read(self, entries: Entries, wanted: Values, shardings: Values, live: Values) -> Values:
        """Returns the leaves of `wanted`, verified. `live` has those that were left out."""
        arrays = {name: x for name, (_, x) in named_arrays(wanted).items()}
        layouts = {name: x for name, (_, x) in named_arrays(shardings).items()}
        own = {name: x for name, (_, x) in named_arrays(live).items()}
        new = {}
        for name in arrays:
            if entries[name].get("omitted") or "same_as" in entries[name]:
                new[name] = own[entries[name].get("same_as", name)]
        with jax.set_mesh(None):
            new |= self._read({n: x for n, x in arrays.items() if n not in new}, layouts)
        return {
            owner: jax.tree.map_with_path(
                lambda path, _, owner=owner: new[owner + jax.tree_util.keystr(path)], value
            )
            for owner, value in wanted.items()
        }

    def pieces(self, wanted: Values) -> Iterator[list[str]]:
        """Groups leaves to be read together: one large array, or a sixteenth of the whole."""
        by_key: dict[str, list[str]] = {}  # Leaves that share an array must come back together.
        sizes: dict[str, int] = {}
        for owner, value in wanted.items():
            arrays = named_arrays({owner: value})
            key = next((self.entries[name]["key"] for name in arrays), None) or owner
            by_key.setdefault(key, []).append(owner)
            sizes[key] = sum(math.prod(x.shape) * x.dtype.itemsize for _, x in arrays.values())
        budget = max(sum(sizes.values()) // _PIECES, _SMALLEST_PIECE, *sizes.values())
        piece, size = list[str](), 0
        for key, owners in by_key.items():
            if size + sizes[key] > budget:
                yield piece
                piece, size = [], 0
            piece += owners
            size += sizes[key]
        yield piece

    @functools.cached_property
    def has_average(self) -> bool:
        """Whether it holds an average that has started. Until then, the weights stand for it."""
        if not any(name.startswith(AVERAGE) for name in self.entries):
            return False
        count = self.entries[UPDATES]
        [zero] = fingerprints([np.zeros(count["shape"], count["dtype"])], self._version)  # type: ignore[list-item]
        return count["checksum"] != zero.checksum

    def use_average(self) -> Entries:
        """Makes the weights' names stand for their average. Returns those entries."""
        names = [name for name in self.entries if name.startswith(AVERAGE)]
        if not names:
            raise CheckpointError(f"{self.path} was saved without average_weights. Drop averaged.")
        if not self.has_average:
            return {}
        renamed = {
            "model" + name.removeprefix(AVERAGE): self.entries[name] | {"averaged": True}
            for name in names
        }
        self.entries = self.entries | renamed
        return renamed

    def _check_fit(self, entries: Entries, arrays: Values, remedy: str) -> None:
        def spelled(entry: Values | None) -> str:
            return "absent" if entry is None else f"{entry['dtype']}{entry['shape']}"

        for name in arrays | entries:
            saved = spelled(entries.get(name))
            here = spelled(describe(arrays[name]) if name in arrays else None)
            if saved != here:
                raise CheckpointError(
                    f"{name} is {saved} in {self.path}, but {here} here. {remedy}"
                )
            if entries[name].get("omitted") and isinstance(arrays[name], jax.ShapeDtypeStruct):
                raise CheckpointError(
                    f"{self.path} was saved with include_frozen=False, so it lacks {name}. "
                    "Load the frozen weights into the model first."
                )

    def _read(self, arrays: Values, layouts: Values) -> dict[str, Array]:
        import orbax.checkpoint as ocp

        def target(name: str) -> jax.ShapeDtypeStruct:
            like = jax.ShapeDtypeStruct(jnp.shape(arrays[name]), jnp.result_type(arrays[name]))
            like = jax.eval_shape(lambda x: storable(x, self._version), like)
            return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=layouts[name])

        def read_keys() -> dict[str, Array]:
            context = ocp.v1.Context()
            context.pytree.loading.partial_load = True  # restore_model leaves the rest on disk.
            # Each process reads by itself. At Orbax's barriers, the others would wait for ever
            # for one whose read has failed.
            # Orbax goes by the distributed client's id, which on a TPU pod is not JAX's index.
            context.multiprocessing.active_processes = {ocp.v1.multihost.process_index()}
            context.multiprocessing.primary_host = ocp.v1.multihost.process_index()
            with reading(self.path), context:
                # Orbax reports an outage and a missing file alike, and reading tells them apart.
                for name in "_CHECKPOINT_METADATA", "state/_METADATA":
                    (self._folder / name).stat()
                return ocp.v1.load(self._folder, {key: target(n) for key, n in names.items()})

        keys = {name: self.entries[name]["key"] for name in arrays}
        names = {key: name for name, key in keys.items() if key}
        stored = in_every_process(read_keys, attempts=_ATTEMPTS) if names else {}
        for key, found in zip(stored, fingerprints([*stored.values()], self._version), strict=True):
            if found.checksum != self.entries[names[key]]["checksum"]:
                raise CheckpointDamaged(
                    f"{self.path} is damaged ({names[key]} does not match its checksum)."
                )
        # Converted by key, so that leaves which shared an array share one again.
        loaded = {
            key: from_stored(x, jnp.result_type(arrays[names[key]])) for key, x in stored.items()
        }

        def restored(name: str) -> Array:
            if keys[name]:
                return loaded[keys[name]]
            empty = np.zeros(target(name).shape, target(name).dtype)
            return from_stored(jnp.asarray(empty), jnp.result_type(arrays[name]))

        return {name: place(restored(name), layouts[name]) for name in arrays}

    def _check_omitted(self, arrays: Values) -> None:
        with jax.set_mesh(None):
            given = [x if is_concrete(x) else jnp.asarray(x) for x in arrays.values()]
        for name, found in zip(arrays, fingerprints(given, self._version), strict=True):
            if found.checksum != self.entries[name]["checksum"]:
                raise CheckpointError(
                    f"{self.path} was saved without its frozen weights, and {name} had other "
                    "values then. Load the base that it was trained on. To put its weights on "
                    "another base, use restore_model(..., strict=False)."
                )
