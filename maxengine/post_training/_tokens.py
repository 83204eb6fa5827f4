"""What all engines for language models share."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from maxengine import Engine


def token_logprobs(logits: ArrayLike, tokens: ArrayLike) -> Array:
    """Returns the log-probability of each token given those before it, in at least float32.

    `logits[..., t, :]` predicts `tokens[..., t + 1]`, as a causal model returns them. Entry 0 of
    the result is 0, and so is that of a negative id, such as -100 for padding. An id beyond the
    vocabulary gives NaN.

    >>> jnp.exp(token_logprobs(jnp.zeros((1, 3, 4)), jnp.array([[2, 1, -100]]))).tolist()
    [[1.0, 0.25, 1.0]]
    """
    logits, tokens = jnp.asarray(logits), jnp.asarray(tokens)
    if logits.shape[:-1] != tokens.shape or not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise ValueError(
            f"The logits have shape {logits.shape}, and the tokens {tokens.dtype}{tokens.shape}. "
            "Pass integer tokens, and one vector of logits per token, unshifted."
        )
    logits = logits.astype(jnp.promote_types(logits.dtype, jnp.float32))
    # The ids move and the logits stay, which saves a copy of the largest array of the step.
    targets = jnp.roll(tokens, -1, axis=-1).astype(jnp.int32).at[..., -1].set(-1)
    scored = targets >= 0
    logits = jnp.where(scored[..., None], logits, 0)  # Padding may have any logits, even -inf.
    picked = jnp.take_along_axis(logits, jnp.maximum(targets, 0)[..., None], axis=-1)[..., 0]
    return jnp.roll(jnp.where(scored, picked - jax.nn.logsumexp(logits, axis=-1), 0), 1, axis=-1)


def field(batch: Any, name: str, like: Any = None) -> Any:
    """Returns `batch[name]`, or raises if it is missing or does not have the shape `like`."""
    if not isinstance(batch, Mapping) or name not in batch:
        found = list(batch) if isinstance(batch, Mapping) else type(batch).__name__
        raise ValueError(f'The batch has no "{name}" (it is {found}). Pass a dict that has one.')
    if like is not None and jnp.shape(batch[name]) != like:
        raise ValueError(
            f'batch["{name}"] has shape {jnp.shape(batch[name])}. Give it the shape {like}.'
        )
    return batch[name]


def loss_mask(batch: Any) -> Array:
    """Returns which tokens count: those with a true mask and a real id, but never the first."""
    tokens = field(batch, "tokens")
    mask = jnp.asarray(field(batch, "loss_mask", tokens.shape))
    return jnp.where(tokens >= 0, mask, jnp.zeros_like(mask)).at[..., 0].set(False)


def coefficient(name: str, value: float, *, below: float = math.inf) -> nnx.Variable:
    """Returns a Variable, so that the value can change between steps without compiling."""
    if not isinstance(value, jax.core.Tracer) and not 0 <= value < below:
        raise ValueError(f"{name}={value} is out of range. Pass a number in [0, {below}).")
    return nnx.Variable(jnp.asarray(value, jnp.float32))


class TokenEngine(Engine):
    """An engine for a causal language model."""

    def __init__(self, model: Any, tx: optax.GradientTransformation, **options: Any) -> None:
        super().__init__(model, tx, None, **options)

    def logits(self, model: Any, batch: Any) -> Array:
        """Returns the logits for `batch["tokens"]`. Override it for a model with other inputs."""
        return model(batch["tokens"])

    def logprobs(self, batch: Any) -> Array:
        """Returns the model's `token_logprobs` for the batch, in eval mode. Changes nothing."""
        return self.predict(_all_logprobs, batch)

    def _score(self, model: Any, batch: Any, where: Array) -> tuple[Array, Array]:
        """Returns the logits, and the log-probabilities of the tokens in `where`, else 0."""
        tokens = batch["tokens"]
        # As an index, an id of -100 would wrap around or give NaN.
        logits = self.logits(model, {**batch, "tokens": jnp.maximum(tokens, 0)})
        return logits, token_logprobs(logits, jnp.where(where, tokens.astype(jnp.int32), -1))

    def _keep_reference(self, reference: Any) -> None:
        """Keeps a copy of `reference`, or of the model, in eval mode."""
        if reference is self.model:
            raise ValueError("reference is the model itself, so it would move. Leave it out.")
        self.reference = self.copy_model() if reference is None else nnx.clone(reference)
        self.reference.eval()

    def _reference_logprobs(self, batch: Any, where: Array) -> Array:
        # A clone, since even in eval mode a layer may advance an RNG stream or write a weight.
        reference = nnx.clone(self.reference)
        reference.eval()
        return jax.lax.stop_gradient(self._score(reference, batch, where)[1])


def _all_logprobs(engine: TokenEngine, batch: Any) -> Array:
    return engine._score(engine.model, batch, field(batch, "tokens") >= 0)[1]
