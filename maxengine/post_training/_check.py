"""Finds out whether a model sees what it must not: later tokens, other texts or padding.

Such a model trains to a low loss and is useless, and nothing else shows it. So some tokens are
changed, and the scores that cannot depend on them must stay as they were.
"""

import weakref
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from maxengine._forest import PADDING, Forest, take
from maxengine.post_training import _tokens
from maxengine.post_training._layout import LaidOut, roll_rows
from maxengine.post_training._tokens import Fields, PyTree, get, is_grouped

Probe: TypeAlias = Callable[[PyTree, LaidOut], Array]

_LEAKS = [
    "A scored token depends on later tokens, so the model would learn to copy its answer. Make "
    "its attention and its convolutions causal, and return its logits unshifted.",
    "A scored token depends on another document in its row. Have the model, or your override of "
    "logits or hidden_states, use batch['segment_ids'], or pad and do not pack.",
    "A scored token depends on padding. Have your override of logits or hidden_states mask "
    "batch['padding'], or pad on the right alone.",
    "A scored token depends on another branch of its tree. Have the model follow parents: query q "
    "sees key k if k <= q < ends[k]. Or take that argument away, and it is given flat rows.",
    "A text scores differently from itself in a row of its own. Have the model take each "
    "token's position from positions, and not from its place in the row.",
]
# In log-probability. A right model's scores are mostly equal to the bit, but not if it sorts its
# tokens among experts, or convolves by FFT.
_ROUNDING, _HALF_PRECISION_ROUNDING = 1e-4, 2e-2


class Memo:
    """A cache on the host. All instances compare equal, so updating it never compiles the step."""

    def __init__(self) -> None:
        self.is_checking = False
        self.checked: set[str] = set()  # The kinds of batch that the model has been tried on.
        self.forms: set[frozenset[str]] = set()  # The sets of fields that batches have had.
        self.sizes: set[int] = set()  # The numbers of tokens whose compilation was announced.
        self.vocabulary: int | None = None
        self.checked_beta: object = None  # The last value of GRPO's `beta` that was read.
        # While a default reference follows its model, the arrays of both at the last copy.
        self.copied: tuple[list[weakref.ref], list[weakref.ref]] | None = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Memo)

    def __hash__(self) -> int:
        return 0

    def new_kinds(self, batch: Fields, takes_forests: bool) -> set[str]:
        """Returns the kinds of batch that this one is, and that the model has not been tried on."""
        kinds = {"any"}
        if takes_forests or is_grouped(batch):  # Its trial has every kind, or it is never packed.
            return kinds - self.checked
        if jax.process_count() > 1:  # All must decide alike, and each has rows of its own.
            return {f"with {sorted(batch)}"} - self.checked
        real = batch["tokens"] >= 0
        kinds |= {"packed"} if _tokens.is_packed(batch) else set()
        # Padding on the right is among the later tokens.
        kinds |= {"padded"} if (real[..., 1:] & ~real[..., :-1]).any() else set()
        return kinds - self.checked


def first_texts(batch: Fields) -> Fields:
    """Returns rows as they are. Of each group, it returns the prompt and one answer."""
    if not is_grouped(batch) or np.ndim(batch["tokens"]) != 3:
        return batch
    return {"prompt": batch["prompt"], "tokens": batch["tokens"][:, 0]}


def examine(probe: Probe, model: nnx.Module, layout: LaidOut, is_fixed: bool) -> dict[str, PyTree]:
    """Returns the arguments of `refuse_leaks`. If `is_fixed`, the model may not be random."""
    measure = _leaks_in_forests if isinstance(layout.inputs, Forest) else _leaks_in_rows
    # A clone, so that each variant gets the same noise and may write to its own state.
    leaks, is_half = measure(lambda x: probe(nnx.clone(model), x), layout)
    noise, copy = jnp.zeros(()), nnx.clone(model)
    if is_fixed and nnx.state(model, nnx.RngState):  # The second pass goes on with the streams.
        noise = jnp.nan_to_num(jnp.abs(probe(copy, layout) - probe(copy, layout))).max()
    return {"leaks": leaks, "noise": noise, "is_half": is_half}


def _gaps(score: Callable[[PyTree], Array], *variants: PyTree) -> tuple[Array, bool]:
    """Returns how far each later variant's scores are from the first's, and `is_half`."""
    once = jax.jit(score, inline=True)  # So that looking at it costs no second trace.
    is_half = "f16[" in str(once.trace(variants[0]).jaxpr)  # Or bf16, anywhere.
    scores = jax.lax.map(once, jax.tree.map(lambda *x: jnp.stack(x), *variants))
    gaps = jnp.abs(scores[1:] - scores[0]) / jnp.maximum(jnp.abs(scores[0]) / 10, 1)
    return jnp.where(jnp.isfinite(gaps), gaps, 0), is_half


def _changed(tokens: Array, where: PyTree) -> Array:
    return jnp.where(where, jnp.where(tokens > 0, tokens - 1, 1).astype(tokens.dtype), tokens)


def _leaks_in_forests(score: Callable[[LaidOut], Array], layout: LaidOut) -> tuple[Array, bool]:
    """Cuts each row in four: a document, and then a trunk with two branches."""
    quarter = max(layout.targets.shape[1] // 4, 4)
    place = np.arange(4 * quarter)
    parents = np.where(place == quarter, -1, place - 1 - quarter * (place == 3 * quarter))
    # A text is repeated in place of its padding, which would be one id throughout.
    lengths = jnp.maximum((~layout.inputs.padding).sum(axis=1, keepdims=True), 1)
    tokens, part = take(layout.inputs.tokens, jnp.asarray(place) % lengths), place // quarter

    def in_batch(tokens: Array) -> Array:
        rows = {"tokens": tokens, "parents": jnp.broadcast_to(parents, tokens.shape)}
        return (forest := LaidOut.as_forest(rows)).scores_in_batch(score(forest))

    is_later, is_on_path = place > 2.5 * quarter, part % 2 == 1
    changed = (_changed(tokens, x) for x in (is_later, part == 0, part == 2))
    gaps, is_half = _gaps(in_batch, tokens, *changed, jnp.where(is_on_path, tokens, PADDING))
    compared = np.array([~is_later, part > 0, part == 3, is_on_path])[:, None]
    later, documents, branches, _ = jnp.where(compared, gaps, 0).max(axis=(1, 2))
    # At other places sums are rounded differently, so only a mean gap of 0.3, or 0.01, counts.
    moved = gaps[3].mean(where=is_on_path) / (15 if is_half else 100)
    return jnp.array([later, documents, 0, branches, moved]), is_half


def _leaks_in_rows(score: Callable[[LaidOut], Array], layout: LaidOut) -> tuple[Array, bool]:
    inputs, tokens, padding = layout.inputs, layout.inputs["tokens"], layout.inputs["padding"] != 0
    # With nothing to attend to, padding may see anything.
    scored = (_tokens.next_tokens(layout.targets) >= 0) & ~padding
    place, rank = jnp.arange(tokens.shape[1]), jnp.cumsum(scored, axis=1)
    middle = (rank >= (rank[:, -1:] + 1) // 2).argmax(axis=1, keepdims=True)
    document = jnp.cumsum(starts := _tokens.document_starts(inputs), axis=1)
    last = jnp.where(scored, document, 0).max(axis=1, keepdims=True)
    # A document's last token stays, since a model may find the boundaries by that.
    is_earlier = (document < last) & ~jnp.roll(starts, -1, axis=1) & ~padding

    def run(variant: tuple[Array, Array]) -> Array:
        ids, by = variant
        moved, targets = roll_rows(({**inputs, "tokens": ids}, layout.targets), -by, ids.shape)
        return roll_rows(score(layout._replace(inputs=moved, targets=targets)), by, ids.shape)

    shift = (~padding).argmax(axis=1)
    changed = (
        (_changed(tokens, x), 0 * shift) for x in (False, place > middle, is_earlier, padding)
    )
    gaps, is_half = _gaps(run, *changed, (tokens, shift))
    compared = jnp.stack([place <= middle, document == last, scored, place >= shift[:, None]])
    later, documents, pads, by_position = jnp.where(compared & scored, gaps, 0).max(axis=2)
    # A model may know padding by its id. Then it does as well on the row without any.
    has_more = (padding & (place > shift[:, None]) & (rank < rank[:, -1:])).any(axis=1)
    pads = jnp.where(has_more, pads, jnp.minimum(pads, by_position))
    return jnp.array([later.max(), documents.max(), pads.max(), 0, 0]), is_half


def refuse_leaks(model: str, leaks: np.ndarray, noise: float, is_half: bool) -> None:
    limit = _HALF_PRECISION_ROUNDING if is_half else _ROUNDING
    if noise > limit:
        raise ValueError(
            f"{model} is random in eval mode: two passes differ by {noise:.2g} in "
            "log-probability, which would count as a change of policy. Turn its dropout off, as "
            "with qwix's dropout=0, or pass dropout=True to train with the noise."
        )
    for distance, leak in zip(leaks, _LEAKS, strict=True):
        if distance > limit:
            raise ValueError(
                f"{model} failed the model check, by {distance:.2g} in log-probability. "
                f"{leak} If it does so on purpose, pass check_model=False."
            )


def unknown_id(batch: Fields, size: int | None, *, scored_too: bool) -> str | None:
    """A scored id gives NaN, and its step is skipped. Another would be silently clamped."""
    for name in "prompt", "tokens":
        if size is None or batch.get(name) is None:
            continue
        is_beyond = np.asarray(batch[name]) >= size
        if name == "tokens" and not scored_too:
            is_beyond &= np.asarray(get(batch, "loss_mask", 1)) == 0
        if is_beyond.any():
            place = np.argwhere(is_beyond)[0]
            return (
                f"Row {place[0]} has the token id {batch[name][tuple(place)]}, which is "
                f"beyond the model's vocabulary of {size}. Check the tokenizer."
            )
    return None
