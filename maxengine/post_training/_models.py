"""What an engine assumes of a model that it is given, and how it calls one."""

import inspect
from collections.abc import Callable, Mapping

from flax import nnx
from jax import Array

from maxengine.post_training import _tokens
from maxengine.post_training._tokens import Batch


def default_wrt(model: nnx.Module) -> nnx.filterlib.Filter:
    declared = getattr(model, "trainable", None)
    return declared if isinstance(declared, type) else nnx.Param


def own_method(model: nnx.Module, name: str) -> Callable[..., Array]:
    if not callable(getattr(model, name, None)):
        raise NotImplementedError(
            f"{type(model).__name__} has no method {name}. Give it one, or override {name} in a "
            "subclass of the engine."
        )
    return getattr(model, name)


def named_arguments(method: Callable[..., Array]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(method).parameters


def call_on(method: Callable[..., Array], batch: Batch) -> Array:
    """Calls a model's method on the tokens, and on the fields that it names."""
    named = named_arguments(method)
    extras = {x: batch[x] for x in ("segment_ids", "positions") if x in named and x in batch}
    result = method(batch["tokens"], **extras)
    if "segment_ids" in named or batch.get("segment_ids") is None:
        return result
    return result + _tokens.nan_if_packed(batch, result)


def why_it_mixes(model: nnx.Module) -> str:
    return (
        f"The batch is packed, but {type(model).__name__} takes no segment_ids, so its documents "
        "would attend to each other. Give it that argument, override logits or hidden_states to "
        "use batch['segment_ids'], or pad and do not pack."
    )


def input_vocabulary(model: nnx.Module, outputs: int) -> int:
    """A model may embed tokens that it never predicts."""
    tables = (x for _, x in nnx.iter_modules(model) if isinstance(x, nnx.Embed))
    return max([outputs, *(table.num_embeddings for table in tables)])
