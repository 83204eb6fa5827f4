"""The metrics that several engines report."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from maxengine._numerics.metrics import Mean, nonzero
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
