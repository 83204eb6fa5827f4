"""The metrics that several engines report."""

import dataclasses
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxengine._numerics.metrics import Mean, nonzero
from maxengine._sharding.processes import gather
from maxengine.post_training._tokens import Fields, field, is_grouped


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class MeanOrNan(Mean):
    """A mean that is NaN if it is of nothing, for a metric where 0 would pass for a result."""

    @property
    def value(self) -> Array:
        return jnp.where(self.weight == 0, jnp.nan, self.total / nonzero(self.weight))


def describe_answers(batch: Fields) -> dict[str, Mean]:
    """Returns the metrics of a batch from `rollouts`, and none for any other."""
    if not is_grouped(batch) or "finished" not in batch:
        return {}
    lengths = (batch["tokens"] >= 0).sum(axis=-1)
    values = {"answer_length": lengths, "cut_off": field(batch, "finished", lengths.shape) == 0}
    values |= {x: field(batch, x, lengths.shape) for x in ("turns", "lag") if x in batch}
    # The groups that fill up an evaluation's last batch have no tokens.
    means = {name: Mean.of(x, where=lengths > 0) for name, x in values.items()}
    for name in batch:
        if name in ("rewards", "busy_slots") or name.startswith("rewards/"):
            own = field(batch, name, lengths.shape)
            if f"refilled/{name}" in batch:  # Those groups were sampled too.
                own = jnp.concatenate([own, batch[f"refilled/{name}"]], axis=1)
            column = name.replace("rewards", "reward", 1)
            means[column] = MeanOrNan.of(own, where=jnp.isfinite(own))
    return means


def describe_all(batches: Iterable[Fields]) -> dict[str, float]:
    """Returns `describe_answers` over the batches of all processes, without running the model."""
    sums: dict[str, np.ndarray] = {}
    for batch in batches:
        with jax.set_mesh(None):
            for name, mean in describe_answers(batch).items():
                sums[name] = sums.get(name, 0) + np.array([mean.total, mean.weight], float)
    everyones = gather({name: x.tolist() for name, x in sums.items()})
    pairs = {name: np.sum([own[name] for own in everyones], axis=0) for name in sums}
    return {name: float(x / weight if weight else np.nan) for name, (x, weight) in pairs.items()}
