"""What DPO and GRPO share: a frozen reference, and a policy that is scored as that is."""

import weakref
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

from maxengine._state.graph import is_concrete
from maxengine.post_training._engine import M, TokenEngine
from maxengine.post_training._tokens import Fields, field


class ReferenceEngine(TokenEngine[M]):
    """An engine with a reference model. `DPOEngine` documents the arguments."""

    def __init__(
        self,
        model: M,
        tx: optax.GradientTransformation,
        *,
        reference: M | Literal[False] | None,
        dropout: bool,
        **options: Any,
    ) -> None:
        if reference is model:
            raise ValueError("reference is the model itself, so it would move. Leave it out.")
        if not (reference is None or reference is False or isinstance(reference, nnx.Module)):
            raise TypeError(f"reference={reference!r} is not a model. Pass one, None or False.")
        super().__init__(model, tx, **options)
        self.dropout = dropout
        if reference is False:
            self.reference: M | None = nnx.data(None)
        elif reference is None:
            self._copy_the_model()
        else:
            self.reference = frozen(reference)

    def _copy_the_model(self) -> None:
        self.reference = self.copy_model()
        self.reference.eval()
        arrays = _weights(self.model), _weights(self.reference)
        # Under a transform these are not yet the arrays that the engine will hold.
        is_placed = all(map(is_concrete, arrays[1]))
        refs = [[weakref.ref(x) for x in each if is_concrete(x)] for each in arrays]
        self._memo.copied = (refs[0], refs[1] if is_placed else [])

    def check_batch(self, batch: Fields) -> None:
        self._follow_the_model()
        super().check_batch(batch)

    def _follow_the_model(self) -> None:
        """Weights that are loaded before the first step are the reference's too."""
        if self._memo.copied is None or self._memo.is_checking or self.reference is None:
            return
        ours, theirs = self._memo.copied
        if not all(map(is_concrete, _weights(self.reference))):
            return
        was_replaced = bool(theirs) and not _are(theirs, _weights(self.reference))
        if was_replaced or int(self.step[...]):
            self._memo.copied = None
        elif not _are(ours, _weights(self.model)):
            self._copy_the_model()

    def _must_be_deterministic(self) -> bool:
        return not self.dropout

    def _language_models(self) -> list[M]:
        return [self.model] if self.reference is None else [self.model, self.reference]

    def _reference_scores(self, batch: Fields, mask: Array) -> Array | None:
        """Returns the reference's log-probabilities, from the batch if it has them."""
        if batch.get("reference_logprobs") is not None:
            return jnp.where(mask, field(batch, "reference_logprobs", mask.shape), 0)
        if self.reference is None:
            return None
        return jax.lax.stop_gradient(self.score_tokens(frozen(self.reference), batch).logprobs)


def frozen(model: M) -> M:
    """Returns a clone in eval mode, where a layer may still advance a stream or write a weight."""
    clone = nnx.clone(model)
    clone.eval()
    return clone


def _weights(model: nnx.Module) -> list[Any]:
    return jax.tree.leaves(nnx.state(model, nnx.Param))


def _are(refs: list[weakref.ref], arrays: list[Any]) -> bool:
    return [id(ref()) for ref in refs] == list(map(id, arrays))
