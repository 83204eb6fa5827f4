"""All that a step needs to know of an engine but its values."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING

import jax
from flax import nnx
from jax.tree_util import PyTreeDef
from jax.typing import DTypeLike

from maxengine._device.graph import Graph, Path, Values, from_owner, is_variable
from maxengine._device.layout import gradient_layouts, lay_out
from maxengine._device.mesh import Placement
from maxengine._device.options import FixedOptions
from maxengine._device.state import State
from maxengine._numerics.norm import PyTree
from maxengine._numerics.spikes import SpikeRule

if TYPE_CHECKING:
    import optax

    from maxengine._engine import Engine

# Where the update is skipped by a branch. Elsewhere it is computed and then selected, which works
# in place on accelerators, needs less memory, and never makes a GPU's host wait for a predicate.
BRANCHING_PLATFORMS = {"cpu"}


@dataclasses.dataclass(frozen=True, eq=False)
class Structure:
    """The part of an engine that is compiled into its programs. It holds no arrays.

    Attributes:
      graphdef, order, paths: As in `Graph`.
      names: A `State` with None for every value, which says what is in each group.
      specs: The PartitionSpec of every array on a mesh. Without one it is empty.
      moments: The names of the leaves of optax's state, in the order of `moments_treedef`.
      gradient_specs: That of each weight's gradient.
      normalised: The leaves under a SpectralNorm or a WeightNorm, which rewrites them on each call.
      batch_stats: The model's other `nnx.BatchStat`s.
      offloaded: The moments that live in the host's memory.
      branches: Whether a skip is a `cond`, and not a `where`.
    """

    graphdef: nnx.GraphDef
    order: list[str]
    paths: dict[str, Path]
    names: State
    placement: Placement
    specs: Values
    tx: "optax.GradientTransformation"
    moments: list[str]
    moments_treedef: PyTreeDef
    gradient_specs: Values
    normalised: frozenset[str]
    batch_stats: list[str]
    offloaded: frozenset[str]
    branches: bool
    fixed: FixedOptions
    clip_norm: float | None
    spike_rule: SpikeRule | None
    num_microbatches: int
    grad_dtype: DTypeLike | None

    @classmethod
    def of(cls, engine: "Engine", graph: Graph) -> "Structure":
        state, placement = State.of(graph, engine.optimizer.wrt), engine._placement
        variables, treedef = jax.tree.flatten(engine.optimizer.opt_state, is_leaf=is_variable)
        for variable in variables:
            if not is_variable(variable):
                raise TypeError(
                    f"A Variable in engine.optimizer.opt_state has been replaced by {variable!r}. "
                    "Put the Variable back, and change values with `variable[...] = value`."
                )
        name_by_id = {id(leaf): name for name, leaf in graph.leaves.items()}
        moments, fixed = [name_by_id[id(variable)] for variable in variables], engine._fixed_options
        specs = {} if placement.mesh is None else lay_out(placement, graph, state)
        normalised = _normalised(graph)
        is_statistic = (n for n in state.statistics if isinstance(graph.leaves[n], nnx.BatchStat))
        return cls(
            graphdef=graph.graphdef,
            order=graph.order,
            paths=graph.paths,
            names=state.replace(dict.fromkeys(graph.leaves)),
            placement=placement,
            specs=specs,
            tx=engine.optimizer.tx,
            moments=moments,
            moments_treedef=treedef,
            gradient_specs=gradient_layouts(placement, state, specs),
            normalised=normalised,
            batch_stats=[
                n for n in is_statistic if graph.paths[n][0] == "model" and n not in normalised
            ],
            offloaded=frozenset(
                n for n in moments if fixed.offload_optimizer and state.optimizer[n].ndim
            ),
            branches=_platform(placement, state) in BRANCHING_PLATFORMS,
            fixed=fixed,
            clip_norm=engine.clip_norm,
            spike_rule=engine.skip_state.rule,
            num_microbatches=engine.num_microbatches,
            grad_dtype=engine.grad_dtype,
        )

    @functools.cached_property
    def learning_rate(self) -> str | None:
        """The name of the first learning rate that optax.inject_hyperparams holds, if any."""
        return next((n for n in self.moments if n.endswith(".hyperparams.learning_rate")), None)

    def build(self, values: Values) -> "Engine":
        """Returns a new engine that holds `values`, for the user's code to run on."""
        # Containers are copied, so that code which mutates one does not reach `values`.
        leaves = jax.tree.map(lambda x: x, [values.get(name, ()) for name in self.order])
        return nnx.unflatten(self.graphdef, leaves)[1]

    def specs_of(self, names: Iterable[str]) -> Values:
        return {name: self.specs.get(name) for name in names}

    def pin(self, values: Values) -> Values:
        """Fixes each value to the layout of the leaf of its name."""
        return self.placement.pin(values, self.specs_of(values))

    def pin_gradients(self, grads: Values) -> Values:
        return self.placement.pin(grads, {name: self.gradient_specs.get(name) for name in grads})


def as_params(paths: dict[str, Path], values: Values) -> nnx.State:
    """Returns values of the model in the tree that optax sees: `nnx.state(model, wrt)`, pure."""
    return nnx.from_flat_state([(paths[name][1:], value) for name, value in values.items()])


def from_params(paths: dict[str, Path], params: nnx.State, names: Iterable[str]) -> Values:
    """Undoes `as_params`."""

    def find(node: PyTree, path: Path) -> PyTree:
        for key in path:
            node = node[key]
        return node

    return {name: find(params.raw_mapping, paths[name][1:]) for name in names}


def _normalised(graph: Graph) -> frozenset[str]:
    nodes = nnx.iter_graph(graph.roots, graph=True)
    wrappers = [from_owner(p) for p, x in nodes if isinstance(x, nnx.SpectralNorm | nnx.WeightNorm)]
    return frozenset(n for p in wrappers for n, path in graph.paths.items() if path[: len(p)] == p)


def _platform(placement: Placement, state: State) -> str:
    if placement.mesh is not None:
        return placement.mesh.devices.flat[0].platform
    weight = jax.tree.leaves(state.weights)[0]
    is_placed = isinstance(weight, jax.Array) and not isinstance(weight, jax.core.Tracer)
    return next(iter(weight.sharding.device_set)).platform if is_placed else jax.default_backend()
