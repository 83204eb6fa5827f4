"""All that a step reads and writes, in groups that say what it may do to each."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT

from maxengine._state.graph import Graph, Leaf, Path, Values, read

AVERAGE = "optimizer.average"  # The name of each weight's moving average starts with this.
UPDATES = "optimizer.step"  # While this count is 0, the average has not started.


def name_of_average(weight: str) -> str:
    return AVERAGE + weight.removeprefix("model")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class State:
    """An engine's values. Each group maps the names that checkpoints use to arrays.

    Attributes:
      weights: What `wrt` selects in the model.
      optimizer: `engine.optimizer`: optax's state and the count of updates.
      guards: `engine.skip_state`.
      statistics: Variables that the loss may write, such as BatchNorm's. A skip undoes that.
      fp8: The scales of fp8 layers, which are overwritten with their gradients.
      rngs: RNG streams. The loss advances them, and a skip keeps that.
      frozen: Every other Param, and arrays outside Variables. A step only reads them.
      clock: `engine.step`.
    """

    weights: Values
    optimizer: Values
    guards: Values
    statistics: Values
    fp8: Values
    rngs: Values
    frozen: Values
    clock: Values

    @classmethod
    def of(cls, graph: Graph, wrt: nnx.filterlib.Filter) -> "State":
        """Sorts an engine's leaves into groups, and raises on any that no step could handle."""
        groups: dict[str, Values] = {field.name: {} for field in dataclasses.fields(cls)}
        selected = nnx.filterlib.to_predicate(wrt)
        for name, leaf in graph.leaves.items():
            groups[_group_of(name, graph.paths[name], leaf, selected)][name] = read(leaf)
        if not jax.tree.leaves(groups["weights"]):
            kinds = {type(x).__name__ for n, x in graph.leaves.items() if n.startswith("model")}
            raise ValueError(
                f"wrt={getattr(wrt, '__name__', wrt)} matches no variable in the model, which "
                f"holds {', '.join(sorted(kinds)) or 'none'}. Pass a filter that selects the "
                "weights to train."
            )
        return cls(**groups)

    def flat(self) -> Values:
        return {name: x for group in vars(self).values() for name, x in group.items()}

    def replace(self, values: Values) -> "State":
        """Returns the state with these values, each in the group that has its name."""
        groups = vars(self).values()
        return State(*({name: values.get(name, x) for name, x in g.items()} for g in groups))


_OWN_GROUPS = {"optimizer": "optimizer", "skip_state": "guards", "step": "clock"}


def _group_of(name: str, path: Path, leaf: Leaf, selected: nnx.filterlib.Predicate) -> str:
    if path[0] in _OWN_GROUPS:
        if not isinstance(leaf, nnx.Variable):
            raise TypeError(
                f"engine.{name} was an nnx.Variable and has been replaced by a plain value. "
                "Put a Variable back, and change values with `variable[...] = value`."
            )
        return _OWN_GROUPS[str(path[0])]
    if not isinstance(leaf, nnx.Variable):
        return "frozen"
    if isinstance(leaf, nnx.RngState):
        return "rngs"
    if path[0] == "model" and _is_fp8(leaf):
        return "fp8"
    if path[0] == "model" and selected(path[1:], leaf):
        if reason := leaf.get_metadata("untrainable", None):
            raise TypeError(f"{name} cannot be trained. {reason}")
        for dtype in map(jnp.result_type, jax.tree.leaves(read(leaf))):
            if not jnp.issubdtype(dtype, jnp.inexact):
                raise TypeError(
                    f"wrt selects {name}, whose dtype {dtype} has no gradient. "
                    "Make it a float, or narrow wrt to leave it out."
                )
        return "weights"
    return "frozen" if isinstance(leaf, nnx.Param) else "statistics"


def _is_fp8(variable: nnx.Variable) -> bool:
    try:
        return isinstance(variable, nnx.variable_type_from_name(OVERWRITE_WITH_GRADIENT))
    except ValueError:  # Flax makes the type with the first fp8 layer.
        return False
