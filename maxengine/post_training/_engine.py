"""What all engines for language models share: scoring tokens, with a model or a reference."""

import contextlib
import inspect
import math
from collections.abc import Iterator, Mapping
from typing import Any, Literal, TypeVar

import flax.errors
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

from maxengine import Engine
from maxengine.post_training import _tokens
from maxengine.post_training._head import score_in_chunks
from maxengine.post_training._tokens import Batch, TokenScores, field

M = TypeVar("M", bound=nnx.Module)


def coefficient(name: str, value: float, *, below: float = math.inf) -> nnx.Variable:
    """Returns a Variable, so that the value can change between steps without compiling."""
    if not isinstance(value, jax.core.Tracer) and not 0 <= value < below:
        raise ValueError(f"{name}={value} is out of range. Pass a number in [0, {below}).")
    return nnx.Variable(jnp.asarray(value, jnp.float32))


class TokenEngine(Engine[M]):
    """An engine for a causal language model. A subclass writes its `loss` with `score_tokens`.

    By default the model is called on `batch["tokens"]`. Override `hidden_states` and `project`,
    and the logits are never whole, and are computed only for the tokens that count.

    >>> class Likelihood(TokenEngine):
    ...     def hidden_states(self, model, batch):
    ...         return model(batch["tokens"])
    ...     def project(self, model, hidden):
    ...         return model.attend(hidden)
    ...     def loss(self, model, batch):
    ...         return -self.score_tokens(model, batch).logprobs.mean()
    >>> engine = Likelihood(nnx.Embed(16, 4, rngs=nnx.Rngs(0)), optax.adam(0.1))
    >>> bool(engine.train_step({"tokens": jnp.array([[1, 2, 3]])}).loss > 0)
    True

    Args:
      model, tx, **options: As for `Engine`.
    """

    _sampling_temperature = 1.0
    _keeps_dropout = True

    def __init__(self, model: M, tx: optax.GradientTransformation, **options: Any) -> None:
        super().__init__(model, tx, None, **options)
        spec = options.get("batch_spec")
        if self.mesh is not None and spec is None:
            spec = self.mesh.axis_names
        rows = tuple(spec or ())[:1]
        self._row_axes = tuple(jax.tree.leaves(rows))

    def logits(self, model: M, batch: Batch) -> Array:
        """Computes the logits of every token. Override it for a model with other inputs.

        Args:
          model: The model or the reference.
          batch: The batch, with 0 for each negative id and `padding` true there. An override
            has to keep its model from attending to padding on the left.

        Returns:
          One vector per token, unshifted: `model(tokens)`, with the batch's `segment_ids` and
          `positions` as keywords if the model names them.
        """
        if self._defines("hidden_states") and self._defines("project"):
            return self.project(model, self.hidden_states(model, batch))
        named = _named_arguments(model) if batch.get("segment_ids") is not None else ()
        extras = {key: batch[key] for key in ("segment_ids", "positions") if key in batch}
        logits = model(batch["tokens"], **{k: x for k, x in extras.items() if k in named})  # type: ignore[operator]
        # Under the user's own transform, nothing has been able to refuse such a batch.
        return logits if self._separates(model, batch) else logits + nan_if_packed(batch, logits)

    def hidden_states(self, model: M, batch: Batch) -> Array:
        """Runs the model up to its head. Override it together with `project`.

        Args:
          model, batch: As for `logits`, but rows that were padded on the left have been moved
            to the start, unless the batch has an array of more than two axes.

        Returns:
          One vector per token.
        """
        raise NotImplementedError("Override hidden_states and project to split the model's head.")

    def project(self, model: M, hidden: Array) -> Array:
        """Runs the model's head. It may be tied, soft-capped, adapted or sharded.

        Args:
          model: The model or the reference.
          hidden: Some of the hidden states, as `[rows, tokens, width]`, in no particular order.

        Returns:
          The logits of each, which may depend on no other.
        """
        raise NotImplementedError("Override hidden_states and project to split the model's head.")

    def score_tokens(self, model: M, batch: Batch) -> TokenScores:
        """Scores the tokens that count. The class's docstring has an example.

        Args:
          model: The model, or another of its kind such as a reference.
          batch: Has `tokens`, and may have `loss_mask`, `segment_ids` and `positions`.

        Returns:
          Their log-probabilities, and more. Gradients flow through `logprobs` and `entropy`.
        """
        tokens = jnp.asarray(field(batch, "tokens"))
        # An override of `logits` may put a prefix, such as an image, where the negative ids are.
        is_padding = self._has_split_head() or not self._defines("logits")
        mask = _tokens.loss_mask(batch, leading_ids_are_padding=is_padding)
        targets = jnp.where(mask, tokens.astype(jnp.int32), -1)
        # As an index, an id of -100 would wrap around or give NaN.
        inputs = {"padding": tokens < 0, **batch, "tokens": jnp.maximum(tokens, 0)}
        # A causal model would attend to padding on the left. A batch with larger arrays, such as
        # attention masks of its own, cannot be moved with certainty, and its owner has `padding`.
        is_flat = tokens.ndim == 2 and all(jnp.ndim(x) <= 2 for x in jax.tree.leaves(inputs))
        moves = is_padding and is_flat
        shift = (tokens >= 0).argmax(axis=-1)

        def rolled(x: Array, by: Array) -> Array:
            return jax.vmap(jnp.roll)(x, by) if moves and jnp.shape(x) == tokens.shape else x

        inputs, targets = jax.tree.map(lambda x: rolled(x, -shift), (inputs, targets))
        with contextlib.nullcontext() if self._keeps_dropout else _in_eval_mode(model):
            scores = self._score_targets(model, inputs, _tokens.next_tokens(targets))
        logprobs, entropy, correct = (rolled(jnp.roll(x, 1, axis=-1), shift) for x in scores)
        return TokenScores(logprobs, mask, correct, entropy)

    def logprobs(self, batch: Batch) -> Array:
        """Scores every token of a batch in eval mode, whatever its `loss_mask`. Changes nothing.

        Args:
          batch: As for `score_tokens`.

        Returns:
          The log-probabilities, in the shape of `tokens`.
        """
        return self.predict(_all_logprobs, batch)

    def _score_targets(self, model: M, batch: Batch, targets: Array) -> tuple[Array, Array, Array]:
        def tempered(logits: Array) -> Array:
            scale = self._sampling_temperature
            return logits if scale == 1 else logits.astype(jnp.result_type(logits, "f4")) / scale

        mesh = jax.sharding.get_abstract_mesh()
        if self._has_split_head() and not mesh.explicit_axes:
            hidden = self.hidden_states(model, batch)
            _tokens.check_logits(hidden, batch["tokens"])
            shards = math.prod(
                mesh.shape[axis] for axis in self._row_axes if axis in mesh.auto_axes
            )
            shards = 1 if len(hidden) % shards else shards
            platform = (
                jax.default_backend() if self.mesh is None else self.mesh.devices.flat[0].platform
            )
            try:
                return score_in_chunks(
                    lambda x: tempered(self.project(model, x)), hidden, targets, shards, platform
                )
            except flax.errors.TraceContextError:  # A head that writes state can be run only once.
                logits = self.project(model, hidden)
        else:
            logits = self.logits(model, batch)
        _tokens.check_logits(logits, batch["tokens"])
        return _tokens.score_all(tempered(logits), targets)

    def _defines(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(TokenEngine, method)

    def _has_split_head(self) -> bool:
        """An override of `logits` in a later subclass wins over the split that it inherits."""
        for cls in type(self).__mro__:
            if "hidden_states" in vars(cls) or "project" in vars(cls):
                return self._defines("hidden_states") and self._defines("project")
            if "logits" in vars(cls):
                return False
        return False

    def _separates(self, model: M, batch: Batch) -> bool:
        """Returns False if the documents of a packed row would attend to each other."""
        is_own = self._defines("logits") or self._has_split_head()
        return (
            batch.get("segment_ids") is None or is_own or "segment_ids" in _named_arguments(model)
        )

    def check_batch(self, batch: Batch) -> None:
        for part in token_batches(batch):
            if (
                callable(self.model)
                and not self._separates(self.model, part)
                and _tokens.is_packed(part)
            ):
                raise ValueError(
                    f"The batch is packed, but {type(self.model).__name__} takes no segment_ids, "
                    "so its documents would attend to each other. Give it that argument, override "
                    "logits or hidden_states to use batch['segment_ids'], or pad and do not pack."
                )

    def explain_skip(self, batch: Batch) -> str | None:
        parts = list(token_batches(batch))
        try:
            # For every part first, since all processes must launch the same programs.
            sizes = [int(self.predict(_vocabulary_size, x).addressable_data(0)[0]) for x in parts]
        except Exception:  # A subclass's loss may call its model in a way that `logits` does not.
            return None
        for part, size in zip(parts, sizes, strict=True):
            if len(beyond := np.argwhere(part["tokens"] >= size)):
                return (
                    f"Row {beyond[0][0]} has the token id {part['tokens'][tuple(beyond[0])]}, "
                    f"which is beyond the model's vocabulary of {size}. Check the tokenizer."
                )
        return None

    def _keep_reference(self, reference: M | Literal[False] | None, dropout: bool) -> None:
        """Keeps a copy of `reference`, or of the model, in eval mode."""
        self._keeps_dropout = dropout
        if reference is self.model:
            raise ValueError("reference is the model itself, so it would move. Leave it out.")
        if not (reference is None or reference is False or isinstance(reference, nnx.Module)):
            raise TypeError(f"reference={reference!r} is not a model. Pass one, None or False.")
        if reference is False:
            self.reference: M | None = nnx.data(None)
            return
        self.reference = self.copy_model() if reference is None else nnx.clone(reference)
        self.reference.eval()

    def _reference_scores(self, batch: Batch, mask: Array) -> Array | None:
        """Returns the reference's log-probabilities, from the batch if it has them."""
        if batch.get("reference_logprobs") is not None:
            return jnp.where(mask, field(batch, "reference_logprobs", mask.shape), 0)
        if self.reference is None:
            return None
        # A clone, since even in eval mode a layer may advance an RNG stream or write a weight.
        reference = nnx.clone(self.reference)
        reference.eval()
        return jax.lax.stop_gradient(self.score_tokens(reference, batch).logprobs)


def token_batches(batch: Batch) -> Iterator[Batch]:
    """Yields the batch if it has tokens, and otherwise its parts that do, as DPO's answers."""
    if isinstance(batch, Mapping):
        parts = [batch] if "tokens" in batch else batch.values()
        yield from (part for part in parts if isinstance(part, Mapping) and "tokens" in part)


def nan_if_packed(batch: Batch, like: Array) -> Array:
    return jnp.where(_tokens.is_packed(batch), jnp.nan, 0).astype(like.dtype)


def _named_arguments(model: nnx.Module) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(model.__call__).parameters  # type: ignore[attr-defined]


@contextlib.contextmanager
def _in_eval_mode(model: nnx.Module) -> Iterator[None]:
    """Unlike a copy in eval mode, this leaves what the model sows or counts where it is read."""
    modes = [(module, dict(vars(module))) for _, module in nnx.iter_modules(model)]
    model.eval()
    try:
        yield
    finally:
        for module, before in modes:
            vars(module).update({k: x for k, x in before.items() if isinstance(x, bool | None)})


def _all_logprobs(engine: TokenEngine, batch: Batch) -> Array:
    everything = {"loss_mask": field(batch, "tokens") >= 0}
    if batch.get("segment_ids") is not None and "loss_mask" in batch:  # Less what `pad` added.
        everything["loss_mask"] &= (batch["segment_ids"] != 0) | (batch["loss_mask"] != 0)
    return engine.score_tokens(engine.model, {**batch, **everything}).logprobs


def _vocabulary_size(engine: TokenEngine, batch: Batch) -> Array:
    logits = engine.logits(engine.model, {"padding": batch["tokens"] < 0, **batch})
    return jnp.full(
        len(logits), logits.shape[-1]
    )  # Only the shape is used, so the model never runs.
