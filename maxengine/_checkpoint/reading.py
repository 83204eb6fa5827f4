"""Reads a checkpoint's arrays and verifies them. Nothing here changes an engine."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxengine._checkpoint.contents import Entries, describe, from_stored, named_arrays, storable
from maxengine._checkpoint.errors import (
    CheckpointDamaged,
    CheckpointError,
    in_every_process,
    reading,
)
from maxengine._checkpoint.fingerprint import fingerprints
from maxengine._checkpoint.saving import finish_writes
from maxengine._checkpoint.store import Store
from maxengine._device import averaging
from maxengine._device.graph import Values
from maxengine._host.arrays import is_concrete, place
from maxengine._host.processes import gather
from maxengine._host.reporting import warn
from maxengine._numerics.checks import whole_number

Result = TypeVar("Result")
_ATTEMPTS = 2  # A read that fails once may have met a passing fault, which is not damage.


def available_steps(store: Store) -> list[int]:
    """Returns the steps that can be restored, the same in every process."""
    finish_writes()
    gather(None)  # The first process may still have been committing.
    return gather(in_every_process(store.steps, attempts=_ATTEMPTS))[0]


def first_that_loads(
    store: Store,
    step: int | None,
    load: Callable[["Reader"], Result],
    note_damaged: Callable[[Store, int], None] = lambda store, step: None,
) -> Result:
    """Calls `load` on the given step, or on the latest that is undamaged."""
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
            note_damaged(store, candidate)
            problems.append(error)
        else:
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
        arrays = {name: x for name, (_, x) in named_arrays(values).items()}
        self._check_fit(entries, arrays, remedy)
        layouts = {name: x for name, (_, x) in named_arrays(shardings).items()}
        omitted = {n: x for n, x in arrays.items() if entries[n].get("omitted")}
        shared = {n: entries[n]["same_as"] for n in arrays if "same_as" in entries[n]}
        saved = {n: x for n, x in arrays.items() if n not in omitted and n not in shared}
        with jax.set_mesh(None):
            new = self._read(saved, layouts) | omitted | {n: arrays[x] for n, x in shared.items()}
            self._compare_omitted(omitted)
        return {
            owner: jax.tree.map_with_path(
                lambda path, _, owner=owner: new[owner + jax.tree_util.keystr(path)], value
            )
            for owner, value in values.items()
        }

    @functools.cached_property
    def has_average(self) -> bool:
        """Whether it holds an average that has started. Until then, the weights stand for it."""
        if not any(name.startswith(averaging.PREFIX) for name in self.entries):
            return False
        count = self.entries[averaging.COUNT]
        [zero] = fingerprints([np.zeros(count["shape"], count["dtype"])], self._version)  # type: ignore[list-item]
        return count["checksum"] != zero.checksum

    def use_average(self) -> Entries:
        """Makes the weights' names stand for their average. Returns those entries."""
        names = [name for name in self.entries if name.startswith(averaging.PREFIX)]
        if not names:
            raise CheckpointError(f"{self.path} was saved without average_weights. Drop averaged.")
        if not self.has_average:
            return {}
        renamed = {
            "model" + name.removeprefix(averaging.PREFIX): self.entries[name] | {"averaged": True}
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
            context.multiprocessing.active_processes = {jax.process_index()}
            context.multiprocessing.primary_host = jax.process_index()
            with reading(self.path), context:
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

    def _compare_omitted(self, arrays: Values) -> None:
        given = (x if is_concrete(x) else jnp.asarray(x) for x in arrays.values())
        data = [storable(x, self._version) for x in given]
        for name, found in zip(arrays, fingerprints(data, self._version), strict=True):
            if found.checksum != self.entries[name]["checksum"]:
                warn(
                    f"{self.path} was saved without its frozen weights, and {name} had other "
                    "values then."
                )
                return
