"""What all engines for language models share: scoring tokens, with a model that is checked."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, TypeAlias, TypeVar

import flax.errors
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

from maxengine import Engine
from maxengine._forest import USUAL_LEVELS, Forest
from maxengine._sharding.axes import Axes, shards_along
from maxengine._sharding.processes import warn
from maxengine._state.sampled import Sampled
from maxengine.post_training import _tokens
from maxengine.post_training._check import Memo, examine, first_texts, refuse_leaks, unknown_id
from maxengine.post_training._contract import (
    NO_BRANCHES,
    Abilities,
    call_on,
    check_tokenizer,
    default_options,
    in_eval_mode,
    input_vocabulary,
    own_method,
    why_it_mixes,
)
from maxengine.post_training._head import Score, Scores, Sharing, score_in_chunks
from maxengine.post_training._layout import LaidOut
from maxengine.post_training._metrics import describe_all
from maxengine.post_training._sizing import SizedBatch, Splits, levels_of, size_of, sized
from maxengine.post_training._tokens import Fields, TokenScores, field, is_grouped, token_batches

M = TypeVar("M", bound=nnx.Module)
Head: TypeAlias = Callable[[Array], Array]


def coefficient(name: str, value: float, *, below: float = math.inf) -> nnx.Variable:
    """Returns a Variable, so that the value can change between steps without compiling."""
    if not isinstance(value, jax.core.Tracer) and not 0 <= value < below:
        raise ValueError(f"{name}={value} is out of range. Pass a number in [0, {below}).")
    return nnx.Variable(jnp.asarray(value, jnp.float32))


class TokenEngine(Engine[M]):
    """An engine for a causal language model. A subclass writes its `loss` with `score_tokens`.

    `LanguageModel` lists what is used of the model. If it has methods named `hidden_states` and
    `project`, or you override those here, logits are computed a chunk at a time, and only for the
    tokens that count.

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
      check_model: Whether to refuse a model whose scores depend on later tokens, other texts or
        padding. It is tried on the first batch, and on the first packed or padded one.
      model, tx, **options: As for `Engine`. `wrt` and `mesh` default to the model's `trainable`
        and `mesh`, if it has them.
    """

    traced_methods: ClassVar[tuple[str, ...]] = "loss", "logits", "hidden_states", "project"
    _scores_whole_rows: ClassVar[bool] = False  # If so, a row may not hold several answers.

    def __init__(
        self,
        model: M,
        tx: optax.GradientTransformation,
        *,
        check_model: bool = True,
        **options: Any,
    ) -> None:
        defaults = default_options(model)
        super().__init__(model, tx, None, **defaults | options)
        self.check_model, self._memo = check_model, Memo()
        # Under FSDP the head stays split, and each chunk's tokens go to it.
        self._has_split_head = options.get("strategy") == "fsdp" or defaults["mesh"] is not None
        self._batch_spec = options.get("batch_spec")

    def logits(self, model: M, batch: Fields) -> Array:
        """Computes the logits of every token. Override it for a model with other inputs.

        Args:
          model: The model or the reference.
          batch: The batch. An override is given 0 for each negative id and `padding` true there,
            and has to keep its model from attending to padding on the left.

        Returns:
          One vector per token, unshifted: `model(tokens)`, with the batch's `segment_ids` and
          `positions` as keywords if the model names them.
        """
        rows = LaidOut.as_rows(self._with_usual_fields(batch), moves_padding="padding" not in batch)
        if self._abilities(model).has_halves:
            return rows.in_batch(self.project(model, self.hidden_states(model, rows.inputs)))
        return rows.in_batch(call_on(model.__call__, rows.inputs))  # type: ignore[attr-defined]

    def hidden_states(self, model: M, batch: Fields) -> Array:
        """Runs the model up to its head. By default it calls the model's method of this name.

        Args:
          model, batch: As for an override of `logits`, but rows that were padded on the left have
            been moved to the start, unless the batch has an array of more than two axes.

        Returns:
          One vector per token.
        """
        return call_on(own_method(model, "hidden_states"), batch)

    def project(self, model: M, hidden: Array) -> Array:
        """Runs the model's head, by default its method of this name. It may be tied or sharded.

        Args:
          model: The model or the reference.
          hidden: Some of the hidden states, as `[rows, tokens, width]`, in no particular order.

        Returns:
          The logits of each, which may depend on no other.
        """
        return own_method(model, "project")(hidden)

    def score_tokens(self, model: M, batch: Fields) -> TokenScores:
        """Scores the tokens that count. The class's docstring has an example.

        Args:
          model: The model, or another of its kind such as a reference.
          batch: Has `tokens`, and may have `loss_mask`, `segment_ids`, `positions` and `parents`.
            With a `prompt` of shape [G, P], `tokens` are its answers, of shape [G, n, A] or [G, A].

        Returns:
          Their log-probabilities, and more. Gradients flow through `logprobs` and `entropy`.
        """
        layout = self._lay_out(batch, model)
        with in_eval_mode(model) if self._must_be_deterministic() else contextlib.nullcontext():
            scores = self._score_layout(model, layout)
        logprobs, entropy, correct = map(layout.scores_in_batch, scores)
        return TokenScores(logprobs, layout.mask, correct, entropy)

    def logprobs(self, batch: Fields) -> Array:
        """Scores every token of a batch in eval mode, whatever its `loss_mask`. Changes nothing.

        Args:
          batch: As for `score_tokens`.

        Returns:
          The log-probabilities, in the shape of `tokens`.
        """
        field(batch, "tokens")
        scores = self.predict(_all_logprobs, self._with_size(batch, repads=True))
        if missing := np.shape(batch["tokens"])[-1] - scores.shape[-1]:  # If negative, it crops.
            return jax.lax.pad(scores, 0.0, [(0, 0, 0)] * (scores.ndim - 1) + [(0, missing, 0)])
        return scores

    def evaluate(self, batches: Iterable[Any], *, averaged: bool = False) -> dict[str, Any]:
        """As `Engine.evaluate`. Of rollouts that its loss cannot take, it gives the rewards."""
        if not isinstance(batches, Sampled) or batches.has_a_loss:
            return super().evaluate(batches, averaged=averaged)
        self.check_data_source(batches, trains=False)
        return describe_all(batches.for_evaluation(averaged))

    def batch_for_loss(self, batch: Fields, stacked: bool) -> Fields:
        """Counts the real tokens, so that a model which takes forests computes little padding."""
        size = size_of(batch := self._with_size(batch, stacked, hasattr(self.loss, "any_width")))
        if size and size.tokens not in self._memo.sizes:
            self._memo.sizes.add(size.tokens)
            warn(f"Compiling for a new size, of {size.tokens:,} tokens at a time on each device.")
        return batch

    def check_data_source(self, source: object, trains: bool) -> None:
        """Also refuses a tokenizer whose ids are not those of every model of this engine."""
        super().check_data_source(source, trains)
        tokenizer = getattr(source, "tokenizer", None)
        if hasattr(tokenizer, "backend_tokenizer"):  # A user's loader may hold any other kind.
            for each in [*vars(self).values()]:
                check_tokenizer(each, tokenizer)
            if trains and hasattr(self.model, "check_tokenizer"):
                self.model.tokenizer = tokenizer  # type: ignore[attr-defined]

    def check_batch(self, batch: Fields) -> None:
        """Refuses a batch that the model would get wrong, and a model that leaks."""
        if self._memo.is_checking:  # The check itself predicts on this batch.
            return
        for part in token_batches(batch):
            # Reading values on a device waits for it, so only the first such batch is read.
            if frozenset(part) not in self._memo.forms or _tokens.is_on_host(part):
                self._check_part(self._with_usual_fields(part))
                self._memo.forms.add(frozenset(part))

    def explain_skip(self, batch: Fields) -> str | None:
        for part in token_batches(batch):
            if fault := self._fault_in(self._with_usual_fields(part), has_failed=True):
                return fault
        return None

    def _fault_in(self, batch: Fields, *, has_failed: bool) -> str | None:
        """Says what the model would get wrong in a batch, if anything."""
        if self._scores_whole_rows and _tokens.is_packed(batch):
            name = type(self).__name__
            return (
                f"{name} scores one answer in each row, so it cannot take a packed batch. Use pad."
            )
        if not self._abilities(self.model).separates_documents and _tokens.is_packed(batch):
            return why_it_mixes(self.model)
        if has_failed and not size_of(batch) and levels_of(batch) > USUAL_LEVELS:
            return "A recurrent model needs trees that are nested so deeply as NumPy arrays."
        if has_failed or (self.check_model and _tokens.is_on_host(batch)):
            return unknown_id(batch, self._memo.vocabulary, scored_too=has_failed)
        return None

    def _check_part(self, batch: Fields) -> None:
        fault = self._fault_in(batch, has_failed=False)
        takes_forests = self._abilities(self.model).takes_forests
        if not fault and (kind := self._memo.new_kinds(batch, takes_forests)):
            self._check_model_on(batch)  # Only this finds out the vocabulary.
            self._memo.checked |= kind
            fault = self._fault_in(batch, has_failed=False)
        if fault:
            raise ValueError(fault)

    def _check_model_on(self, batch: Fields) -> None:
        self._memo.is_checking = True
        try:
            found = self.predict(_examine, first_texts(batch))
        except (TypeError, AttributeError, KeyError, NotImplementedError) as error:
            if not self.check_model:  # A subclass's loss may call the model in a way of its own.
                return
            error.add_note(
                f"This is from the model check, which calls {type(self.model).__name__} through "
                "engine.logits. Override logits(model, batch) to call it as your loss does, or "
                "pass check_model=False."
            )
            raise
        finally:
            self._memo.is_checking = False
        with jax.set_mesh(None):
            found = jax.device_get(jax.tree.map(lambda x: x.max(axis=0), found))
        self._memo.vocabulary = int(found.pop("vocabulary"))
        if found:
            refuse_leaks(type(self.model).__name__, **found)

    def _abilities(self, model: nnx.Module) -> Abilities:
        """Not kept, because a notebook may redefine a method at any time."""
        subclasses = itertools.takewhile(lambda x: x is not TokenEngine, type(self).__mro__)
        return Abilities.of(model, [set(vars(each)) for each in subclasses])

    def _language_models(self) -> list[M]:
        """Returns the models that are run on a batch."""
        return [self.model]

    def _with_size(self, batch: Fields, stacked: bool = False, repads: bool = False) -> Fields:
        if not all(self._abilities(x).takes_forests for x in self._language_models()):
            return batch
        shards = shards_along(Axes.of(self.mesh, self._batch_spec).rows, self.mesh)
        is_shared = self.mesh is not None and self.mesh.is_multi_process
        splits = Splits(self.data_shard[1], shards, self.num_microbatches, is_shared)
        # An override could lose the size, and would then compute all the added padding.
        repads &= type(self).score_tokens is TokenEngine.score_tokens
        # A mesh that splits the width may not divide another one.
        repads &= len(self._batch_spec or ()) < 2
        return sized(batch, splits, stacked, repads)

    def _with_usual_fields(self, batch: Fields) -> Fields:
        """An override has its own way with other fields, such as an attention mask."""
        is_own = "padding" in batch or self._abilities(self.model).overrides_inputs
        return batch if is_own or is_grouped(batch) else _tokens.with_usual_fields(batch)

    def _lay_out(self, batch: Fields, *models: M) -> LaidOut:
        """Returns a layout that all of these models take."""
        field(batch, "tokens")
        batch, abilities = self._with_usual_fields(batch), list(map(self._abilities, models))
        if all(x.takes_forests for x in abilities):
            return LaidOut.as_forest(batch)
        if batch.get("parents") is not None:
            raise ValueError(NO_BRANCHES)
        # An override of `logits` may put a prefix, such as an image, where the negative ids are.
        return LaidOut.as_rows(batch, moves_padding=not abilities[0].overrides_logits)

    def _probe(self, model: M, layout: LaidOut) -> Array:
        """Returns a number for each token that depends on its own text alone, up to that token."""
        return self._score_layout(model, layout)[0]

    def _vocabulary(self, model: M, layout: LaidOut) -> int:
        def logits() -> Array:
            states, head = self._states_and_head(nnx.clone(model), layout)
            return states if head is None else head(states)

        return input_vocabulary(model, jax.eval_shape(logits).shape[-1])

    def _must_be_deterministic(self) -> bool:
        return False

    def _tempered(self, logits: Array) -> Array:
        return logits

    def _states_and_head(self, model: M, layout: LaidOut) -> tuple[Array, Head | None]:
        """Returns the hidden states and the head. A model with no split gives logits and None."""
        if splits_head := self._abilities(model).splits_head:
            states = self.hidden_states(model, layout.inputs)
        elif isinstance(layout.inputs, Forest):
            states = call_on(model.__call__, layout.inputs)  # type: ignore[attr-defined]
        else:
            states = self.logits(model, layout.inputs)
        _tokens.check_logits(states, layout.fields["tokens"])
        return states, functools.partial(self.project, model) if splits_head else None

    def _score_layout(self, model: M, layout: LaidOut) -> Scores:
        """Returns the scores of `layout.paired_with_targets`."""
        states, head = self._states_and_head(model, layout)
        states, targets = layout.paired_with_targets(states)
        if head is not None:

            def score(hidden: Array, targets: Array) -> Scores:
                return _tokens.score_logits(self._tempered(head(hidden)), targets)

            rows = states.reshape(len(states), -1, states.shape[-1])
            try:
                size = jax.eval_shape(head, rows).shape[-1]
                scores = self._in_chunks(score, size, rows, targets)
                return self._nan_if_broken(scores, layout, model, size)
            except flax.errors.TraceContextError:  # A head that writes state can be run only once.
                states = head(rows).reshape(*targets.shape, -1)
        scores = _tokens.score_all(self._tempered(states), targets)
        return self._nan_if_broken(scores, layout, model, states.shape[-1])

    def _nan_if_broken(self, scores: Scores, layout: LaidOut, model: M, vocabulary: int) -> Scores:
        """JAX clamps an index that is too large. On the device that cannot be refused."""
        is_beyond = layout.fields["tokens"].max(axis=-1) >= input_vocabulary(model, vocabulary)
        is_broken = (is_beyond & self.check_model) | layout.overflows
        return scores[0] + jnp.where(is_broken[..., None], jnp.nan, 0), scores[1], scores[2]

    def _in_chunks(self, score: Score, size: int, hidden: Array, targets: Array) -> Scores:
        sharing = Sharing.of(len(hidden), self.mesh, self._has_split_head)
        return score_in_chunks(score, size, hidden, targets, sharing)


def _all_logprobs(engine: TokenEngine, batch: Fields) -> Array:
    mask = field(batch, "tokens") >= 0
    if batch.get("segment_ids") is not None and batch.get("loss_mask") is not None:
        mask &= (batch["segment_ids"] != 0) | (batch["loss_mask"] != 0)  # Less what `pad` added.
    everything = SizedBatch({**batch, "loss_mask": mask}, size_of(batch))
    return engine.score_tokens(engine.model, everything).logprobs


def _examine(engine: TokenEngine, batch: Fields) -> dict[str, Array]:
    """Runs the model check, with a row of results for each of the batch's, as `predict` needs."""
    layout = engine._lay_out(batch, engine.model)
    found: dict[str, Any] = {"vocabulary": engine._vocabulary(engine.model, layout)}
    if engine.check_model and layout.targets.ndim == 2:
        found |= examine(engine._probe, engine.model, layout, engine._must_be_deterministic())
    return {k: jnp.broadcast_to(x, (len(batch["tokens"]), *jnp.shape(x))) for k, x in found.items()}
