"""Keeps a resume from replacing what the script has loaded, such as a teacher or a base."""

from maxengine._checkpoint.arrays import digests, named_arrays
from maxengine._checkpoint.errors import CheckpointError
from maxengine._checkpoint.manifest import Manifest
from maxengine._host.interface import EngineBase
from maxengine._numerics.norm import PyTree
from maxengine._state.graph import Graph, is_abstract, is_variable
from maxengine._state.parts import parts_of
from maxengine._state.state import State


def checksum_of_loaded(engine: EngineBase) -> int:
    return sum(part.loaded_as for part in parts_of(engine.model).values())


def checksums(
    engine: EngineBase, group: str = "frozen", only_loaded: bool = False
) -> dict[str, int]:
    """Returns the checksum of each array in one group of the engine's `State`.

    Modules' bare arrays, such as tables of sines, are left out, since they vary with the device.
    """
    graph, loaded = Graph.of(engine), {*map(id, Graph(engine.loaded_modules()).leaves.values())}
    values = {
        name: x
        for name, x in getattr(State.of(graph, engine.optimizer.wrt), group).items()
        if (is_variable(graph.leaves[name]) or len(graph.paths[name]) == 1) and not is_abstract(x)
        if id(graph.leaves[name]) in loaded or not only_loaded
    }
    arrays = named_arrays(values)
    return {name: x.checksum for name, x in zip(arrays, digests([*arrays.values()]), strict=True)}


def refuse_other_weights(engine: EngineBase, manifest: Manifest, run: PyTree) -> None:
    """Raises if a loaded array differs from the checkpoint's, and the run did not change it."""
    saved, first = {name: x["checksum"] for name, x in manifest["arrays"].items()}, run["frozen"]
    # Format 1's checksums cannot be compared. A run that did not record its first ones is checked
    # only for the arrays of `loaded_modules`.
    own = checksums(engine, only_loaded=first is None) if "files" in manifest else {}
    own = {
        name: x for name, x in own.items() if first is None or first.get(name) == saved.get(name)
    }
    if run["loaded"] and run["loaded"] != checksum_of_loaded(engine):
        own |= checksums(engine, "weights")  # Allow an export of this very checkpoint.
    for name in (name for name, x in own.items() if saved.get(name, x) != x):
        raise CheckpointError(
            f"{name} has other values than in the run that this call would resume. Load the "
            "weights that it began with, or give a new run a new directory. To take the "
            "checkpoint's instead, call engine.restore(directory) first."
        )
