"""Reads a checkpoint's arrays and verifies them. Nothing here changes an engine."""

import functools
from collections.abc import Callable, Iterable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxengine._checkpoint.arrays import Entries, digests, from_stored, shape_of, storable
from maxengine._checkpoint.errors import (
    CheckpointDamaged,
    CheckpointError,
    in_every_process,
    reporting_damage,
)
from maxengine._checkpoint.manifest import Manifest, read_manifest
from maxengine._checkpoint.store import Store, checksums_of_metadata
from maxengine._checkpoint.writing import finish_writes, orbax
from maxengine._numerics.checks import whole_number
from maxengine._numerics.norm import PyTree
from maxengine._sharding.placing import place
from maxengine._sharding.processes import gather, warn
from maxengine._state.graph import Graph, Values, is_abstract, name_of
from maxengine._state.state import AVERAGE, UPDATES

Result = TypeVar("Result")
_ATTEMPTS = 2  # A read that fails once may have met a passing fault, which is not damage.


def available_steps(store: Store) -> list[int]:
    """Returns the steps that can be restored, oldest first, and the same in every process."""
    finish_writes()
    gather(None)  # The first process may still have been committing.
    return gather(in_every_process(lambda: sorted(store.steps()), attempts=_ATTEMPTS))[0]


def latest_manifest(store: Store) -> Manifest | None:
    """Returns the latest manifest that is valid, or None if the store has no checkpoint."""
    if not available_steps(store):
        return None
    return first_that_loads(store, None, lambda reader: reader.manifest, is_quiet=True)


def first_that_loads(
    store: Store,
    step: int | None,
    load: Callable[["Reader"], Result],
    damaged: set[int] | None = None,
    is_quiet: bool = False,
) -> Result:
    """Calls `load` on the given step, or on the latest that is undamaged. Adds to `damaged`."""
    steps, damaged = available_steps(store), set() if damaged is None else damaged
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
            damaged.add(candidate)
            problems.append(error)
        else:
            damaged.discard(candidate)  # It may have been repaired.
            for problem in () if is_quiet else problems:
                warn(f"{problem} Restored step {candidate} instead.")
            return result
    remedy = "No other checkpoint is left." if step is None else "Restore another step."
    raise CheckpointDamaged(" ".join([*map(str, problems), remedy])) from problems[0]


class Reader:
    """One checkpoint, whose manifest has been verified."""

    def __init__(self, store: Store, step: int) -> None:
        self.path = store.path(step)
        self.manifest = in_every_process(lambda: read_manifest(self.path), attempts=_ATTEMPTS)
        self.entries: Entries = self.manifest["arrays"]
        self._folder = store.arrays(self.manifest, step)
        self._version: int = self.manifest.get("arrays_version") or self.manifest["format_version"]

    @functools.cached_property
    def has_average(self) -> bool:
        """Whether it holds an EMA that has started. Until then, the weights stand for the EMA."""
        if not any(name.startswith(AVERAGE) for name in self.entries):
            return False
        count = self.entries[UPDATES]
        [zero] = digests([np.zeros(count["shape"], count["dtype"])], self._version)  # type: ignore[list-item]
        return count["checksum"] != zero.checksum

    def predated(self, names: Iterable[str], graph: Graph) -> list[str]:
        """Returns the arrays that are newer than this checkpoint, and so keep their values.

        These are the Variables with the metadata `is_new_in_format_4`, and their moments.
        """
        if "metadata" in self.manifest:  # A resume may have raised an older manifest's version.
            return []
        new = (n for n, leaf in graph.leaves.items() if getattr(leaf, "is_new_in_format_4", False))
        endings = {name_of(graph.paths[name][-2:]) for name in new}
        return [x for x in names if x not in self.entries and any(end in x for end in endings)]

    def check(self, entries: Entries, arrays: Values, remedy: str) -> None:
        """Raises unless `entries` describe just these arrays, and those left out are as saved."""
        for name in arrays | entries:
            entry, x = entries.get(name), arrays.get(name)
            saved = "absent" if entry is None else f"{entry['dtype']}{entry['shape']}"
            here = "absent" if x is None else f"{jnp.result_type(x)}{list(jnp.shape(x))}"
            if saved != here:
                raise CheckpointError(
                    f"{name} is {saved} in {self.path}, but {here} here. {remedy}"
                )
            if entries[name].get("omitted") and is_abstract(x):
                raise CheckpointError(
                    f"{self.path} was saved with include_frozen=False, so it lacks {name}. "
                    "Load the frozen weights into the model first."
                )
        with jax.set_mesh(None):
            omitted = {n: jnp.asarray(x) for n, x in arrays.items() if entries[n].get("omitted")}
        for name, found in zip(omitted, digests([*omitted.values()], self._version), strict=True):
            if found.checksum != entries[name]["checksum"]:
                raise CheckpointError(
                    f"{self.path} was saved without its frozen weights, and {name} had other "
                    "values then. Load the base that it was trained on. To put its weights on "
                    "another base, use restore_model(..., strict=False)."
                )

    def check_built_alike(self, entries: Entries, graph: Graph) -> None:
        """Raises if the saved numbers would mean something else in the graph's Variables."""
        for name in entries.keys() & graph.leaves.keys():
            saved, leaf = entries[name].get("built_with"), graph.leaves[name]
            if saved and (here := getattr(leaf, "built_with", saved)) != saved:
                raise CheckpointError(
                    f"{name} has {saved} in {self.path}, but {here} here. Build the model as it "
                    "was saved."
                )

    def read(self, entries: Entries, wanted: Values, shardings: Values, live: Values) -> Values:
        """Returns the arrays named in `wanted`, verified. `live` has those that were left out."""
        left_out = {n for n in wanted if entries[n].get("omitted") or "same_as" in entries[n]}
        arrays = {name: live[entries[name].get("same_as", name)] for name in left_out}
        names = {key: name for name in wanted if (key := entries[name]["key"])}

        def target(name: str) -> jax.ShapeDtypeStruct:
            like = jax.eval_shape(lambda x: storable(x, self._version), shape_of(wanted[name]))
            return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=shardings[name])

        with jax.set_mesh(None), orbax() as ocp:
            targets = {key: target(name) for key, name in names.items()}
            stored = in_every_process(lambda: self._load(ocp, targets), attempts=_ATTEMPTS)
            for key, found in zip(stored, digests([*stored.values()], self._version), strict=True):
                if found.checksum != entries[names[key]]["checksum"]:
                    raise CheckpointDamaged(
                        f"{self.path} is damaged ({names[key]} does not match its checksum)."
                    )
                # Converted by key, so that leaves which shared an array share one again.
                stored[key] = from_stored(stored[key], jnp.result_type(wanted[names[key]]))
            for name in (name for name in wanted if name not in left_out):
                if (x := stored.get(entries[name]["key"])) is None:  # It has no elements.
                    empty = jnp.zeros(target(name).shape, target(name).dtype)
                    x = from_stored(empty, jnp.result_type(wanted[name]))
                arrays[name] = place(x, shardings[name])
        return arrays

    def _load(self, ocp: PyTree, targets: dict[str, jax.ShapeDtypeStruct]) -> dict[str, Array]:
        context = ocp.v1.Context()
        context.pytree.loading.partial_load = True  # restore_model leaves the rest on disk.
        # Each process reads by itself. At Orbax's barriers, the others would wait for ever for
        # one whose read has failed. Orbax's id of a process is not JAX's index on a TPU pod.
        context.multiprocessing.active_processes = {ocp.v1.multihost.process_index()}
        context.multiprocessing.primary_host = ocp.v1.multihost.process_index()
        # Orbax reports an outage and a missing file alike, and reading these tells them apart.
        with reporting_damage(self.path):
            found = checksums_of_metadata(self._folder)
        if found != self.manifest.get("metadata", found):
            raise CheckpointDamaged(f"{self.path} is damaged (Orbax's metadata has changed).")
        with reporting_damage(self.path), context:
            return ocp.v1.load(self._folder, targets) if targets else {}
