"""Finds out whether a model sees what it must not: later tokens, other texts or padding.

Such a model trains to a low loss and is useless, and nothing else shows it. So some tokens are
changed, and the scores that cannot depend on them must stay as they were.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from maxengine._forest import Forest, take
from maxengine.post_training._layout import LaidOut, roll_rows
from maxengine.post_training._tokens import Fields, PyTree, document_starts, is_grouped, is_packed

_LEAKS = [
    "A scored token depends on later tokens, so the model would learn to copy its answer. Make "
    "its attention and its convolutions causal, and return its logits unshifted.",
    "A scored token depends on another document in its row. Have the model, or your override of "
    "logits or hidden_states, use batch['segment_ids'], or pad and do not pack.",
    "A scored token depends on padding. Have your override of logits or hidden_states mask "
    "batch['padding'], or pad on the right alone.",
    "A scored token depends on another branch of its tree. Have the model follow parents: query q "
    "sees key k if k <= q < ends[k]. Or take that argument away, and it is given flat rows.",
    "A branch scores differently from the same text in a row of its own. Have the model take each "
    "token's position from positions, and not from its place in the row.",
]
# In log-probability. A right model's scores are mostly equal to the bit, but not if it sorts its
# tokens among experts, or convolves by FFT.
_ROUNDING, _HALF_PRECISION_ROUNDING = 1e-4, 2e-2


class Memo:
    """A cache on the host. All instances compare equal, so updating it never recompiles the step.

    Attributes:
      checked: The kinds of batch on which the model has been checked.
      forms: The sets of fields that batches have had.
      vocabulary: How many ids the model takes, once that is known.
      copied: While a default reference follows its model, the arrays of both at the last copy.
      checked_beta: The last value of GRPO's `beta` that was read.
      sizes: The numbers of tokens whose compilation has been announced.
    """

    def __init__(self) -> None:
        self.is_checking = False
        self.checked: set[str] = set()
        self.vocabulary: int | None = None
        self.copied: tuple[list[weakref.ref], list[weakref.ref]] | None = None
        self.checked_beta: object = None
        self.forms: set[frozenset[str]] = set()
        self.sizes: set[int] = set()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Memo)

    def __hash__(self) -> int:
        return 0

    def new_kinds(self, batch: Fields) -> set[str]:
        """Returns the kinds of batch that this one is, and that the model has not been tried on."""
        if jax.process_count() > 1 or is_grouped(batch):  # Processes must all decide alike.
            return {"grouped" if is_grouped(batch) else f"with {sorted(batch)}"} - self.checked
        real, parents = batch["tokens"] >= 0, batch.get("parents", -1)
        found = {
            "any": True,
            "packed": is_packed(batch),
            "padded": (real[..., 1:] & ~real[..., :-1]).any(),  # On the right, it is a later token.
            "branching": ((parents >= 0) & (parents < np.arange(real.shape[-1]) - 1)).any(),
        }
        return {kind for kind, is_so in found.items() if is_so} - self.checked


def sample_of(batch: Fields) -> Fields:
    """Returns what the model is tried on. Of a group, that is its first answer, twice."""
    if not is_grouped(batch) or np.ndim(batch["tokens"]) not in (2, 3):
        return batch
    answers = batch["tokens"].reshape(len(batch["tokens"]), -1, batch["tokens"].shape[-1])
    return {"prompt": batch["prompt"], "tokens": answers[:, :1].repeat(2, axis=1)}


def examine(
    probe: Callable[[PyTree, LaidOut], Array], model: nnx.Module, layout: LaidOut, is_fixed: bool
) -> dict[str, PyTree]:
    """Returns the arguments of `refuse_leaks`. If `is_fixed`, the model may not be random."""
    inputs, is_forest = layout.inputs, isinstance(layout.inputs, Forest)
    tokens, padding = layout.fields["tokens"], layout.fields["padding"] != 0
    # With nothing to attend to, padding may see anything.
    scored = (layout.paired_with_targets(tokens)[1] >= 0) & ~padding
    place, rank = jnp.arange(tokens.shape[1]), jnp.cumsum(scored, axis=1)
    middle = (rank >= (rank[:, -1:] + 1) // 2).argmax(axis=1, keepdims=True)
    starts = inputs.parents < 0 if is_forest else document_starts(inputs)
    document = jnp.cumsum(starts, axis=1)
    last = jnp.where(scored, document, 0).max(axis=1, keepdims=True)
    # A document's last token stays, since a model may find the boundaries by that.
    is_earlier = (document < last) & ~jnp.roll(starts, -1, axis=1) & ~padding

    def changed(where: Array) -> tuple[PyTree, Array]:
        ids = jnp.where(where, jnp.where(tokens > 0, tokens - 1, 1).astype(tokens.dtype), tokens)
        new = dataclasses.replace(inputs, tokens=ids) if is_forest else {**inputs, "tokens": ids}
        return new, layout.targets

    shift = (~padding).argmax(axis=1)
    variants = [changed(x) for x in (jnp.bool_(False), place > middle, is_earlier, padding)]
    if layout.has_branches:
        on_path, alone, depths = _last_branch(inputs, layout.targets)
        variants += changed(~on_path), alone
    elif not is_forest:
        variants.append(roll_rows(variants[0], -shift, tokens.shape))

    @functools.partial(jax.jit, inline=True)  # So that looking at it costs no second trace.
    def once(variant: tuple[PyTree, Array]) -> Array:
        # A clone, so that each variant gets the same noise and may write to its own state.
        return probe(nnx.clone(model), layout._replace(inputs=variant[0], targets=variant[1]))

    is_half = "f16[" in str(once.trace(variants[0]).jaxpr)  # Or bf16, anywhere.
    base, *others = jax.lax.map(once, jax.tree.map(lambda *x: jnp.stack(x), *variants))

    def gaps(scores: Array, where: Array) -> Array:
        gaps = jnp.abs(scores - base) / jnp.maximum(jnp.abs(base) / 10, 1)
        return jnp.where(where & scored & jnp.isfinite(gaps), gaps, 0)

    later, documents, pads = map(gaps, others, [place <= middle, document == last, scored])
    pads, of_branches = pads.max(axis=1), [jnp.zeros(())] * 2
    if layout.has_branches:
        # At other places the sums are rounded differently, so only a large mean gap counts.
        count = (on_path & scored).sum()
        moved = gaps(take(others[4], depths), on_path).sum() / jnp.maximum(count, 1)
        of_branches = [gaps(others[3], on_path).max(), moved / 100]
    elif not is_forest:  # A model may know padding by its id. Then it does as well without any.
        has_more = (padding & (place > shift[:, None]) & (rank < rank[:, -1:])).any(axis=1)
        unpadded = gaps(roll_rows(others[3], shift, tokens.shape), place >= shift[:, None])
        pads = jnp.where(has_more, pads, jnp.minimum(pads, unpadded.max(axis=1)))
    noise = jnp.zeros(())
    if is_fixed and nnx.state(model := nnx.clone(model), nnx.RngState):
        # The second pass goes on with the first one's streams.
        noise = jnp.nan_to_num(jnp.abs(probe(model, layout) - probe(model, layout))).max()
    leaks = jnp.array([later.max(), documents.max(), pads.max(), *of_branches])
    return {"leaks": leaks, "noise": noise, "is_half": is_half}


def _last_branch(forest: Forest, targets: Array) -> tuple[Array, tuple[Forest, Array], Array]:
    """Finds, in each row, the last scored token that has another branch before it in its tree.

    Returns:
      Which tokens are in its text. That text alone, with its targets. And their places there.
    """
    place, depths = jnp.arange(targets.shape[1]), forest.depths
    roots = jax.lax.cummax(jnp.where(forest.parents < 0, place, 0), axis=1)
    tip = jnp.where((targets >= 0) & (depths < place - roots), place, -1).max(axis=1, keepdims=True)
    on_path = (place <= tip) & (tip < forest.ends)
    numbers = forest.parents, forest.positions
    alone, _, sources = Forest.of(forest.tokens, ~on_path, *numbers, forest.levels)
    return on_path, (alone, jnp.where(alone.padding, -1, take(targets, sources))), depths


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
            is_beyond &= np.asarray(batch.get("loss_mask", 1)) == 0
        if is_beyond.any():
            place = np.argwhere(is_beyond)[0]
            return (
                f"Row {place[0]} has the token id {batch[name][tuple(place)]}, which is "
                f"beyond the model's vocabulary of {size}. Check the tokenizer."
            )
    return None
