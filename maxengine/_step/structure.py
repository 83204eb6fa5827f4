"""All that a step needs to know of an engine but its values."""

import dataclasses
import functools
from collections.abc import Iterable

import jax
import optax
from flax import nnx
from jax.tree_util import PyTreeDef

from maxengine._numerics.norm import PyTree
from maxengine._sharding.mesh import Placement
from maxengine._state.graph import Path, Values
from maxengine._state.options import Options
from maxengine._state.state import State


@dataclasses.dataclass(frozen=True, eq=False)
class Structure:
    """The part of an engine that is compiled into its programs. It holds no arrays.

    Attributes:
      graphdef, order, paths: As in `Graph`.
      names: A `State` with None for every value, which says what is in each group.
      specs: The PartitionSpec of every array on a mesh. Without one it is empty.
      opt_state: The names of the leaves of optax's state, in the order of `opt_state_treedef`.
      gradient_specs: The PartitionSpec of each weight's gradient.
      normalised: The leaves under a SpectralNorm or a WeightNorm, which rewrites them on each call.
      batch_stats: The model's other `nnx.BatchStat`s.
      offloaded: The leaves of optax's state that live in the host's memory.
      branches: Whether a skip is a `cond`, and not a `where`.
      scales_loss: Whether the backward pass is scaled.
    """

    graphdef: nnx.GraphDef
    order: list[str]
    paths: dict[str, Path]
    names: State
    placement: Placement
    specs: Values
    tx: optax.GradientTransformation
    opt_state: list[str]
    opt_state_treedef: PyTreeDef
    gradient_specs: Values
    normalised: frozenset[str]
    batch_stats: list[str]
    offloaded: frozenset[str]
    branches: bool
    options: Options
    scales_loss: bool

    @property
    def may_scale_loss(self) -> bool:
        """Whether scaling is off only because no float16 has been met."""
        return self.options.loss_scaling is None and not self.scales_loss

    def opt_state_in(self, values: Values) -> optax.OptState:
        return self.opt_state_treedef.unflatten([values[name] for name in self.opt_state])

    def values_of(self, opt_state: optax.OptState) -> Values:
        """Undoes `opt_state_in`."""
        leaves = self.opt_state_treedef.flatten_up_to(opt_state)
        return dict(zip(self.opt_state, leaves, strict=True))

    def with_loss_scaling(self) -> "Structure":
        return dataclasses.replace(self, scales_loss=True)

    @functools.cached_property
    def learning_rate(self) -> str | None:
        """The name of the first learning rate that optax.inject_hyperparams holds, if any."""
        return next((n for n in self.opt_state if n.endswith(".hyperparams.learning_rate")), None)

    def build(self, values: Values) -> PyTree:
        """Returns a new engine that holds `values`, for the user's code to run on."""
        # Containers are copied, so that code which mutates one does not reach `values`.
        leaves = jax.tree.map(lambda x: x, [values.get(name, ()) for name in self.order])
        return nnx.unflatten(self.graphdef, leaves)[1]

    def indices_of(self, names: Iterable[str]) -> jax.Array:
        """Returns where these leaves are in `order`, which is how a report names a leaf."""
        index = {name: index for index, name in enumerate(self.order)}
        return jax.numpy.array([index[name] for name in names], "int32")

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
