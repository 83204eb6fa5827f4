"""Counts a batch's real tokens on the host, so that one number decides which program runs.

The count is rounded up to one of two sizes in each doubling. It depends on the batch alone, so a
resumed run computes the same bits.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from maxengine._forest import PADDING, Images
from maxengine._numerics.sizes import power_of_two, two_in_a_doubling
from maxengine._sharding.processes import gather_arrays
from maxengine._state.graph import is_abstract, under_transform
from maxengine._step.microbatches import count_microbatches
from maxengine.post_training._tokens import Fields, PyTree, get, is_grouped, token_batches

Loss = TypeVar("Loss", bound=Callable[..., Any])

_SMALLEST = 128


class Size(NamedTuple):
    """The shape of a forest: `rows` rows of a batch go into one of `tokens` places."""

    rows: int
    tokens: int
    levels: int


@jax.tree_util.register_pytree_with_keys_class
class SizedBatch(dict):
    """A batch with its `Size`, which holds for as long as its ids are not replaced."""

    def __init__(self, fields: Any, size: Size | None = None) -> None:
        super().__init__(fields)
        self.size, self.counted = size, _ids_in(self)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
        names = tuple(sorted(self))
        return [(jax.tree_util.DictKey(x), self[x]) for x in names], (names, size_of(self))

    @classmethod
    def tree_unflatten(cls, static: Any, values: Iterable[Any]) -> Self:
        return cls(zip(static[0], values, strict=True), static[1])


def _ids_in(batch: Fields) -> list[PyTree]:
    return [batch.get("prompt"), batch.get("parents"), *(x["tokens"] for x in token_batches(batch))]


def size_of(batch: Fields) -> Size | None:
    if isinstance(batch, SizedBatch) and all(map(operator.is_, batch.counted, _ids_in(batch))):
        return batch.size
    return None


def any_width(loss: Loss) -> Loss:
    """Marks an engine's `loss` as unchanged by more padding, so that no width compiles it again."""
    loss.any_width = True  # type: ignore[attr-defined]
    return loss


class Splits(NamedTuple):
    """Into how many parts a batch's rows are split, and whether processes run one program."""

    processes: int
    shards: int
    microbatches: int
    spans_processes: bool

    def largest(self, *numbers: PyTree) -> list[int]:
        """Returns the largest of each number over the processes."""
        own = np.array(numbers, np.int32)
        return (gather_arrays(own).max(axis=0) if self.spans_processes else own).tolist()

    def fullest(self, counts: np.ndarray) -> tuple[int, int]:
        """From each row's count, returns how many a device runs at once, and their largest sum."""
        rows = counts.shape[1]
        microbatches = count_microbatches(rows * self.processes, self.microbatches)
        together, left = divmod(rows * self.processes, microbatches * self.shards)
        if left or rows % (together * microbatches):
            return 1, counts.max()
        # Microbatch i takes the rows i, i + microbatches, and so on.
        return together, counts.reshape(-1, together, microbatches).sum(axis=1).max()


def sized(batch: Fields, splits: Splits, stacked: bool, repads: bool) -> Fields:
    """Returns the batch with its size, if it needs one. If `repads`, that decides its widths."""
    parts = list(token_batches(batch))
    ids = [x for x in _ids_in(batch) if x is not None] if parts and isinstance(batch, dict) else []
    if is_planned := "parents" not in batch and is_abstract(ids):  # For `memory_report`.
        ids = [np.broadcast_to(0, x.shape) for x in ids]
        splits = splits._replace(processes=1, spans_processes=False)
    is_on_host = all(isinstance(x, np.ndarray) and x.ndim > 1 + stacked and x.size for x in ids)
    if not is_on_host or len({x.shape[stacked] for x in ids}) != 1 or under_transform():
        return batch
    if batch.get("parents") is not None:
        return SizedBatch(batch, Size(1, ids[0].shape[-1], *splits.largest(levels_of(batch))))
    if not (is_grouped(batch) or (repads and _are_plain(parts))):
        return batch
    leading = ids[0].shape[:2] if stacked else (1, len(ids[0]))
    real = [(x >= 0).reshape(*leading, -1, x.shape[-1]) for x in ids]
    return _counted(batch, real, splits, is_planned, repads)


def _counted(batch: Fields, real: list, splits: Splits, is_planned: bool, repads: bool) -> Fields:
    """`real` marks the tokens of the prompt and of each part, as [steps, rows, texts, width]."""
    rows, most = splits.fullest(np.sum([x.sum(axis=(2, 3)) for x in real], axis=0))
    used = (x.shape[3] - x.any(axis=(0, 1, 2))[::-1].argmax() for x in real)
    most, is_padded, *longest = splits.largest(most, not all(map(np.all, real)), *used)
    # Rounding up would only add padding to plain rows, and to full batches of a fixed shape.
    is_round = not is_grouped(batch) or all(x.shape[3].bit_count() == 1 for x in real)
    is_fixed = len(real) == 1 or (is_round and not (is_padded or is_planned))
    if (tokens := rounded_up(most)) >= rows * sum(x[0, 0].size for x in real) and is_fixed:
        return batch
    answers = sum(x.shape[2] for x in real[is_grouped(batch) :])
    if repads:  # Few texts have eight times the mean length, and only those need another program.
        least = (min(8 * tokens // (rows * x.shape[2]), tokens) for x in real)
        widths = [power_of_two(max(x)) for x in zip(least, longest, strict=True)]
        batch = _with_widths(batch, widths)
    return SizedBatch(batch, Size(rows, tokens, levels=min(answers, 2)))


def _are_plain(parts: list[Fields]) -> bool:
    """Returns whether rows are marked by negative ids alone. Pairs must also be fit for groups."""
    if len(parts) == 1:
        return parts[0].keys().isdisjoint({"segment_ids", "positions", "attention_mask"})
    usual = {"tokens", "loss_mask"}
    return any(all(x.keys() == y for x in parts) for y in (usual, {*usual, "reference_logprobs"}))


def rounded_up(tokens: int) -> int:
    """Returns the next of 128, 192, 256, 384 and so on."""
    return two_in_a_doubling(max(tokens, _SMALLEST), _SMALLEST // 2)


def with_width(x: PyTree, name: str, width: int) -> PyTree:
    """Pads or crops a field's last axis. Ids are padded with -100, and all else with 0."""
    if isinstance(x, jax.ShapeDtypeStruct):
        return x.update(shape=(*x.shape[:-1], width))
    xp: PyTree = np if isinstance(x, np.ndarray) else jnp
    x, filler = (x.astype("i4"), PADDING) if name in ("prompt", "tokens") else (x, 0)
    added = xp.full((*x.shape[:-1], max(width - x.shape[-1], 0)), filler, x.dtype)
    return xp.concatenate([x[..., :width], added], axis=-1)


def _with_widths(batch: Fields, widths: list[int]) -> Fields:
    """Pads or crops the prompt, if there is one, and then each part that has tokens."""

    def of_part(part: Fields) -> Fields:
        width, shape = widths.pop(0), part["tokens"].shape
        arrays = {k: x for k, x in part.items() if k != "prompt" and not isinstance(x, Images)}
        per_token = (name for name, x in arrays.items() if np.shape(x) == shape)
        return {**part, **{name: with_width(part[name], name, width) for name in per_token}}

    if is_grouped(batch):
        batch = {**batch, "prompt": with_width(batch["prompt"], "prompt", widths.pop(0))}
    if "tokens" in batch:
        return of_part(batch)
    parts = {k: of_part(x) for k, x in batch.items() if isinstance(x, dict) and "tokens" in x}
    empty = with_width(with_width(next(iter(parts.values()))["tokens"], "prompt", 0), "prompt", 1)
    return {"prompt": empty, **batch, **parts}  # With that, flat pairs are groups too.


def levels_of(batch: Fields) -> int:
    """Returns `Forest.levels` for a batch's `parents`, but at least 2. Raises on another order."""
    levels, given = 2, np.atleast_2d(get(batch, "parents", -1))
    for parents in given.reshape(-1, given.shape[-1]):
        forks = np.flatnonzero((parents != np.arange(len(parents)) - 1) & (parents >= 0))
        opened = np.zeros(len(parents) + 1, int)
        for parent, child in dict(zip(parents[forks], forks, strict=True)).items():
            if parent >= child or parents[parent + 1 : child].min() < parent:
                raise ValueError(
                    f'batch["parents"] has {parent} at place {child}, which is not depth-first '
                    "order. Put each token right before all that follow from it."
                )
            opened[[parent + 1, child]] += 1, -1
        levels = max(levels, 1 + opened.cumsum().max())
    return levels
