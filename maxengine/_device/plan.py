"""Runs a function of an engine as a pure function of its values."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, cast

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec

from maxengine._device.batch import Batch
from maxengine._device.graph import EngineLike, Graph, Path, Role, Values, named
from maxengine._device.layout import as_written, lay_out
from maxengine._device.mesh import Placement
from maxengine._numerics.norm import wide_dtype


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Outcome:
    """What a step function returns, sorted by how each part is laid out on a mesh.

    Attributes:
      staged: Dicts of values that are not in the engine, each laid out as the leaf of its name.
      result: Scalars, and arrays with one row per row of the batch.
      report: Replicated.
    """

    staged: Any = ()  # First, since donated buffers go to the first outputs that they fit.
    result: Any = None
    report: Any = None


StepFunction = Callable[..., Outcome]  # Takes a Plan, a Graph to mutate, and any arguments.


class Plan:
    """All that a step needs to know of an engine but its values. It holds no arrays."""

    def __init__(self, graph: Graph) -> None:
        self.graphdef, self.order, self.paths = graph.graphdef, graph.order, graph.paths
        self.roles = graph.roles(graph.engine.optimizer.wrt)
        self.placement: Placement = graph.engine._placement
        self.num_microbatches = graph.engine.num_microbatches
        self._grad_dtype = graph.engine.grad_dtype
        sharded = self.placement.mesh is not None
        self.specs = lay_out(self.placement, graph, self.roles) if sharded else {}

    def named(self, *roles: Role) -> list[str]:
        return named(self.roles, *roles)

    def sum_dtype(self, dtype: Any) -> Any:
        """Returns the dtype in which the gradients of a weight of `dtype` are summed."""
        chosen = self._grad_dtype is not None and jnp.issubdtype(dtype, jnp.floating)
        return self._grad_dtype if chosen else wide_dtype(dtype)

    def gradient_dtype(self, dtype: Any) -> Any:
        """Returns the dtype of `train_step`'s gradients. With nothing to sum, none is widened."""
        as_computed = self.num_microbatches == 1 and self._grad_dtype is None
        return dtype if as_computed else self.sum_dtype(dtype)

    def build(self, values: Values) -> EngineLike:
        """Returns a new engine that holds `values`."""
        # Containers are copied, so that code which mutates one does not reach `values`.
        leaves = jax.tree.map(lambda x: x, [values.get(name, ()) for name in self.order])
        return cast(EngineLike, nnx.unflatten(self.graphdef, leaves)[1])

    def specs_of(self, names: Iterable[str]) -> dict[str, Any]:
        return {name: self.specs.get(name) for name in names}

    def pin(self, values: Values) -> Values:
        """Fixes each value to the layout of the leaf of its name."""
        return self.placement.pin(values, self.specs_of(values))

    def run(self, fn: StepFunction, values: Values, *args: Any) -> tuple[Values, Outcome]:
        """Calls `fn` on a new engine. Returns the values that it changed, and its outcome."""

        def pure(values: Values, *args: Any) -> tuple[Any, Any]:
            graph = Graph.of(self.build(values))
            outcome = fn(self, graph, *args)
            changes = graph.changes(values)
            specs = Outcome(
                tuple(map(self.specs_of, outcome.staged)),
                jax.tree.map(self.placement.spec_of_output, outcome.result),
                jax.tree.map(lambda _: PartitionSpec(), outcome.report),
            )
            return (changes, outcome), (self.specs_of(changes), specs)

        return self.placement.run(pure, values, *args)

    def call(self, fn: Callable[[Values, Batch], Any], values: Values, batch: Batch) -> Any:
        """Calls the user's code on the axis types that it was written for."""

        def specs() -> tuple[Any, Any]:
            graph = Graph.of(self.build(values))
            written = as_written(self.placement, graph, self.roles, self.specs)
            return written, jax.tree.map(self.placement.spec_of_field, batch)

        return self.placement.call_model(fn, (values, batch), specs)


def as_params(paths: dict[str, Path], values: Values) -> nnx.State:
    """Returns values of the model in the tree that optax sees: `nnx.state(model, wrt)`, pure."""
    return nnx.from_flat_state([(paths[name][1:], value) for name, value in values.items()])


def from_params(paths: dict[str, Path], params: nnx.State, names: Iterable[str]) -> Values:
    """Undoes `as_params`."""

    def find(node: Any, path: Path) -> Any:
        for key in path:
            node = node[key]
        return node

    return {name: find(params.raw_mapping, paths[name][1:]) for name in names}
