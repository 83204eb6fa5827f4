"""How a pretrained model, or a part of a model, has a say in its training under any engine."""

import dataclasses
import functools
from collections.abc import Callable, Iterator

import jax
import optax
from flax import nnx
from jax.sharding import Mesh

from maxengine._numerics.norm import PyTree
from maxengine._state.graph import Graph, Path, noted, notes_on

TRAINABLE = nnx.All(nnx.Param)  # The default of `wrt`, which stands for `trainable_in(model)`.


@dataclasses.dataclass(eq=False)
class Budget:
    """What a model needs to know to fit a step's activations in a device's memory.

    Attributes:
      held: The bytes on each device of all the engine's state and gradients, a teacher's too.
      refusals: How many times the compiled step has not fitted. Take that much slower a plan.
      could_take_less: Set by a model that has a slower plan than the one that it took.
    """

    held: int
    refusals: int = 0
    could_take_less: bool = False

    @staticmethod
    @functools.lru_cache(256)
    def of(held: int, refusals: int = 0) -> "Budget":
        """Returns the same one each time, which still has what a cached trace has set on it."""
        return Budget(held, refusals)


BUDGET = jax.make_user_context(None)  # That of the step being traced. It is a key of jit's cache.


class Part(nnx.Module):
    """A module that an engine consults, wherever in its model it is. `mesh` is its default."""

    mesh: Mesh | None
    frozen_paths: frozenset[Path]  # Those of a base under adapters.
    loaded_as: int  # A checksum of the weights as they were loaded.

    def optimizer_for(self, tx: optax.GradientTransformation, path: Path, params: PyTree) -> PyTree:
        """Returns `tx`, or a form of it that suits this part, which is at `path` in `params`."""
        return tx

    def accept_data(self, source: object, trains: bool) -> None:
        """Raises unless it can be trained, or evaluated, on this source of batches."""


def outermost(root: object, is_wanted: Callable[[object], bool]) -> Iterator[tuple[Path, PyTree]]:
    """Yields the wanted modules that are not inside another such, each with its path."""
    nodes = nnx.iter_graph(root, graph=True)
    found = {path: x for path, x in nodes if isinstance(x, nnx.Module) and is_wanted(x)}
    return ((p, x) for p, x in found.items() if not any(p[:n] in found for n in range(len(p))))


def parts_of(model: object) -> dict[Path, Part]:
    return dict(outermost(model, lambda x: isinstance(x, Part)))


def trainable_in(model: object) -> nnx.filterlib.Filter:
    """Goes by path. A tag on each Variable would be copied to other models by `nnx.update`."""
    graph, parts = Graph(model), parts_of(model).values()
    base = {id(x) for part in parts for p, x in nnx.iter_graph(part) if p in part.frozen_paths}
    paths = [graph.paths[name][1:] for name, x in graph.leaves.items() if id(x) in base]
    return nnx.All(nnx.Param, nnx.Not(nnx.filterlib.PathIn(*paths))) if paths else nnx.Param


def made_by(source: object, batch: dict[str, PyTree]) -> dict[str, PyTree]:
    """Returns the batch. For as long as its first array lives, `source_of` finds its source.

    A loop of the user's own shows an engine only its batches, and not what made them.
    """
    notes_on(next(iter(batch.values())))["source"] = source
    return batch


def source_of(batch: PyTree) -> object:
    """Returns the source that `made_by` noted for a batch, or None."""
    for field in batch.values() if isinstance(batch, dict) else ():
        if (source := noted(field, "source")) is not None:
            return source
    return None
