"""All that the engines may ask of a model, and the one place where they find out what it has."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import jax
from flax import nnx
from jax import Array

from maxengine import Mean
from maxengine._forest import Forest
from maxengine._state.parts import TRAINABLE
from maxengine.post_training._layout import LaidOut
from maxengine.post_training._tokens import Fields, nan_if_packed

NO_BRANCHES = (
    'The batch has branches, in "parents", and the model would not be given them, so each would '
    "attend to the others. Pass branches=False to chat_batches, or give the model an argument "
    "parents= and override neither logits nor hidden_states."
)


class LanguageModel(Protocol):
    """What the engines use of an NNX model. Only `__call__` is required.

    A method gets `segment_ids`, `positions` and `is_padding` only if it names them. One that names
    `parents` is given a `Forest`'s rows, and may also name `ends`, or `forest` for all at once.

    Attributes:
      trainable: An NNX filter for the variables to train, unless the engine is given `wrt`.
      mesh: The mesh to train on, unless the engine is given one.
      tokenizer: The model's. `fit` replaces it with the one that made its batches.
    """

    trainable: nnx.filterlib.Filter
    mesh: jax.sharding.Mesh | None
    tokenizer: Any

    def __call__(self, tokens: Array, segment_ids: Array, positions: Array) -> Array:
        """Returns logits, as [rows, length, vocabulary]. Those at `t` predict token `t + 1`."""

    def hidden_states(
        self, tokens: Array, segment_ids: Array, positions: Array, is_padding: Array, parents: Array
    ) -> Array:
        """Runs the model up to its head. With `project`, all logits are never held at once."""

    def project(self, hidden: Array) -> Array:
        """Runs the head. Each token's logits may depend on its own hidden state alone."""

    def score(self, hidden: Array) -> Array:
        """A reward model's head, from [..., width] to [..., 1]. `RewardEngine` can add one."""

    def with_own_loss(
        self, compute: Callable[[], tuple[Mean, dict[str, Any]]], wrt: nnx.filterlib.Filter
    ) -> tuple[Mean, dict[str, Any]]:
        """Calls `compute` for the engine's loss and its aux, and may add to both."""

    def check_tokenizer(self, tokenizer: Any) -> None:
        """Raises unless this tokenizer's ids are the model's. It needs `tokenizer`."""


@dataclasses.dataclass(frozen=True)
class Abilities:
    """How an engine runs a model, given the model's methods and the engine's overrides.

    Attributes:
      has_halves: Whether `hidden_states` and `project` both exist, on either of the two.
      overrides_logits: Whether the engine's own `logits` is what runs.
      overrides_inputs: Whether the engine passes a batch to the model in a way of its own.
      separates_documents: Whether packed rows are safe.
      takes_forests: Whether the model is given forests, and not flat rows.
    """

    has_halves: bool
    overrides_logits: bool
    overrides_inputs: bool
    separates_documents: bool
    takes_forests: bool

    @property
    def splits_head(self) -> bool:
        return self.has_halves and not self.overrides_logits

    @classmethod
    def of(cls, model: nnx.Module, overrides: list[set[str]]) -> "Abilities":
        """`overrides` has the names that each subclass defines, the most derived one first."""
        overridden = set().union(*overrides)
        halves = "hidden_states", "project"
        has_halves = all(x in overridden or callable(getattr(model, x, None)) for x in halves)
        # An override of `logits` wins over a split head, unless a later subclass defines that.
        latest = next((names for names in overrides if names & {"logits", *halves}), set())
        overrides_logits = "logits" in overridden and (latest.isdisjoint(halves) or not has_halves)
        overrides_inputs = not overridden.isdisjoint({"logits", "hidden_states"})
        is_called = callable(model) and not has_halves
        method = getattr(model, "__call__" if is_called else "hidden_states", None)
        names = inspect.signature(method).parameters if callable(method) else ["segment_ids"]
        takes_forests = "parents" in names and not overrides_inputs
        separates = overrides_inputs or takes_forests or "segment_ids" in names
        return cls(has_halves, overrides_logits, overrides_inputs, separates, takes_forests)


def default_options(model: nnx.Module) -> dict[str, Any]:
    """Returns the `wrt` and the `mesh` that a model asks for."""
    trainable, mesh = getattr(model, "trainable", None), getattr(model, "mesh", None)
    # A flag or a layer of that name is the model's own affair.
    is_filter = not isinstance(trainable, bool | nnx.Pytree | nnx.Variable | None)
    return {
        "wrt": trainable if is_filter else TRAINABLE,
        "mesh": mesh if isinstance(mesh, jax.sharding.Mesh) else None,
    }


def check_tokenizer(model: object, tokenizer: Any) -> None:
    if tokenizer is not None and hasattr(model, "check_tokenizer"):
        model.check_tokenizer(tokenizer)


def tokenizer_of(model: Any) -> Any:
    return model.tokenizer if hasattr(model, "check_tokenizer") else None


def own_method(model: nnx.Module, name: str) -> Callable[..., Array]:
    if not callable(getattr(model, name, None)):
        raise NotImplementedError(
            f"{type(model).__name__} has no method {name}. Give it one, or override {name} in a "
            "subclass of the engine."
        )
    return getattr(model, name)


def call_on(method: Callable[..., Array], inputs: Forest | Fields) -> Array:
    """Calls a model's method on the tokens, and on whichever other inputs it names."""
    names = inspect.signature(method).parameters.keys()
    if isinstance(inputs, Forest):
        wanted = names & {"segment_ids", "positions", "parents", "ends"}
        given: dict[str, Any] = {"is_padding": inputs.padding, "forest": inputs}
        given |= {x: getattr(inputs, x) for x in sorted(wanted)}
        return method(inputs.tokens, **{x: given[x] for x in names & given})
    if "parents" in names:
        layout = LaidOut.as_forest(inputs)
        return layout.in_batch(call_on(method, layout.inputs))
    if inputs.get("parents") is not None:
        raise ValueError(NO_BRANCHES)
    given = {x: inputs[x] for x in names & {"segment_ids", "positions"} if x in inputs}
    if "padding" in inputs and "is_padding" in names:
        given["is_padding"] = inputs["padding"] != 0
    result = method(inputs["tokens"], **given)
    if "segment_ids" in given or inputs.get("segment_ids") is None:
        return result
    return result + nan_if_packed(inputs, result)


def why_it_mixes(model: nnx.Module) -> str:
    return (
        f"The batch is packed, but {type(model).__name__} takes no segment_ids, so its documents "
        "would attend to each other. Give it that argument, override logits or hidden_states to "
        "use batch['segment_ids'], or pad and do not pack."
    )


def input_vocabulary(model: nnx.Module, outputs: int) -> int:
    """Returns how many ids a model takes. It may embed tokens that it never predicts."""
    tables = (x for _, x in nnx.iter_modules(model) if isinstance(x, nnx.Embed))
    return max([outputs, *(table.num_embeddings for table in tables)])


@contextlib.contextmanager
def in_eval_mode(model: nnx.Module) -> Iterator[None]:
    """Unlike a copy in eval mode, this leaves what the model sows or counts where it is read."""
    modes = [(module, dict(vars(module))) for _, module in nnx.iter_modules(model)]
    model.eval()
    try:
        yield
    finally:
        for module, before in modes:
            vars(module).update({k: x for k, x in before.items() if isinstance(x, bool | None)})
