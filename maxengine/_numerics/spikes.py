"""The rule that tells a spike from ordinary noise."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import Array
from jax.typing import ArrayLike

from maxengine._numerics.checks import real_number, whole_number
from maxengine._numerics.metrics import SkipReason

_NEARLY_RIGHT = 20  # The median loss is under the first by this factor.
_EARLY_STEPS, _EARLY_NORMS = 8, 10


@dataclasses.dataclass(frozen=True)
class SpikeRule:
    """Calls a loss or norm a spike if `value - mean > scaling_factor * std` over recent steps.

    Attributes:
      interval: How many recorded steps the mean and the standard deviation cover.
      scaling_factor: How many standard deviations over the mean make a spike.
      winsorize: The share of the largest values that are capped at the next largest, so that
        one spike does not hide those after it. Unless it is 0, a spike must also exceed
        `cap * cap / median`, which spares the ordinary steps of a heavy-tailed loss, and once the
        model is nearly right, a step that is no worse than its first steps is not a spike.
      min_norm_ratio: A norm must also exceed this multiple of its mean.

    `SpikeRule(winsorize=0, min_norm_ratio=0)` is the rule that OLMo-core published.
    """

    interval: int = 128
    scaling_factor: float = 6.0
    winsorize: float = 0.1
    min_norm_ratio: float = 2.0

    def __post_init__(self) -> None:
        vars(self).update(
            interval=whole_number("interval", self.interval),
            scaling_factor=real_number("scaling_factor", self.scaling_factor),
            winsorize=real_number("winsorize", self.winsorize, below=1),
            min_norm_ratio=real_number("min_norm_ratio", self.min_norm_ratio),
        )

    def replay(
        self, losses: npt.ArrayLike, grad_norms: npt.ArrayLike | None = None
    ) -> list[SkipReason]:
        """Returns what an engine with this rule would decide at each step of a logged run.

        >>> SpikeRule(interval=4).replay([2.0, 2.1, 2.0, 9.0])[-1].name
        'LOSS_SPIKE'
        """
        with np.errstate(over="ignore"):
            losses = np.asarray(losses, np.float32)
            # A constant norm is never a spike, so it leaves the loss to be judged alone.
            norms = np.ones_like(losses) if grad_norms is None else np.asarray(grad_norms, "f4")
        if losses.ndim != 1 or norms.shape != losses.shape:
            raise ValueError(
                f"losses has shape {losses.shape} and grad_norms {norms.shape}. "
                "Pass one number per step in each."
            )
        return [SkipReason(reason) for reason in _replay(self, losses, norms).tolist()]


class Window(NamedTuple):
    """The last recorded losses (row 0) and norms (row 1), and how many were ever recorded."""

    values: Array
    recorded: Array

    @classmethod
    def empty(cls, interval: int) -> "Window":
        return cls(jnp.zeros((2, interval), jnp.float32), jnp.zeros((), jnp.int32))

    def record(self, observed: Array, keep: Array) -> "Window":
        """Puts `observed` in place of the oldest entry, if `keep`."""
        interval = self.values.shape[1]
        slot = (np.arange(interval) == self.recorded % interval) & keep
        return Window(jnp.where(slot, observed[:, None], self.values), self.recorded + keep)


def find_spikes(rule: SpikeRule, window: Window, observed: Array) -> tuple[Array, Array]:
    """Returns whether the loss and the norm in `observed` are spikes, and their limits."""
    n = jnp.clip(window.recorded, 1, rule.interval)
    filled = np.arange(rule.interval) < n
    # A table made in float64, because float32 rounds some products across a whole number.
    capped = np.floor(rule.winsorize * np.arange(rule.interval + 1)).astype(np.int32)
    needed = max(int(capped[-1]), rule.interval // 2 if rule.winsorize else 0) + 1
    largest, _ = jax.lax.top_k(jnp.where(filled, window.values, -jnp.inf), needed)
    cap = largest[:, jnp.asarray(capped)[n]]
    # Measured from the cap, a window of equal values has a mean and a spread of exactly 0.
    offsets = jnp.where(filled, jnp.minimum(window.values - cap[:, None], 0), 0)
    shift = jnp.sum(offsets / n, axis=1)
    deviations = jnp.where(filled, offsets - shift[:, None], 0)
    margin = rule.scaling_factor * jnp.sqrt(jnp.sum(deviations**2, axis=1) / jnp.maximum(n - 1, 1))
    mean = cap + shift
    floor = jnp.where(np.array([False, True]), rule.min_norm_ratio * mean, -jnp.inf)
    if rule.winsorize:
        # Where the top of the window is many times its median, as for a classifier that is nearly
        # always right, a value must stand as many times over the top. The rest is its usual tail.
        median = largest[:, (n - 1) // 2] / 2 + largest[:, n // 2] / 2
        tail = cap * (cap / jnp.where(median > 0, median, 1))
        floor = jnp.where(median > 0, jnp.maximum(floor, tail), floor)
    warm = window.recorded + 1 >= max(2, rule.interval // 2)
    spikes = warm & (observed - cap - shift > margin) & (observed > floor)
    return spikes, jnp.maximum(mean + margin, floor)


def _is_rare_example(rule: SpikeRule, window: Window, origin: Array, observed: Array) -> Array:
    """Returns whether a nearly right model has met a batch that it still has to learn.

    The loss of such a batch is no worse than at the start of training. A corrupt batch's is.
    """
    n = jnp.clip(window.recorded, 1, rule.interval)
    losses = jnp.where(np.arange(rule.interval) < n, window.values[0], -jnp.inf)
    largest, _ = jax.lax.top_k(losses, rule.interval // 2 + 1)
    median = largest[(n - 1) // 2] / 2 + largest[n // 2] / 2
    first_loss, early_norm = origin
    is_nearly_right = (median > 0) & (median < first_loss / _NEARLY_RIGHT)
    return is_nearly_right & (observed[0] < first_loss) & (observed[1] < _EARLY_NORMS * early_norm)


def judge_spike(
    rule: SpikeRule, window: Window, origin: Array, loss: Array, norm: Array, record: ArrayLike
) -> tuple[Array, Array, Window, Array]:
    """Returns a step's kind of spike or 0, the limit that it broke, and the memory after it.

    Args:
      origin: The run's first loss, and the largest of its first norms.
    """
    observed = jnp.stack([loss, norm]).astype(jnp.float32)
    spikes, limits = find_spikes(rule, window, observed)
    if rule.winsorize:
        spikes &= ~_is_rare_example(rule, window, origin, observed)
    reason = jnp.where(spikes[1], int(SkipReason.GRAD_SPIKE), 0)
    reason = jnp.where(spikes[0], int(SkipReason.LOSS_SPIKE), reason)
    # A run of zero norms would make every ordinary norm after it a spike.
    keep = jnp.logical_and(record, norm != 0)
    is_early = keep & (window.recorded < np.array([1, _EARLY_STEPS]))
    origin = jnp.where(is_early, jnp.maximum(origin, observed), origin)
    return reason, jnp.where(spikes[0], limits[0], limits[1]), window.record(observed, keep), origin


@functools.partial(jax.jit, static_argnums=0)
def _replay(rule: SpikeRule, losses: Array, norms: Array) -> Array:
    def step(memory: tuple[Window, Array], observed: Array) -> tuple[tuple[Window, Array], Array]:
        finite = jnp.isfinite(observed).all()
        reason, _, window, origin = judge_spike(rule, *memory, observed[0], observed[1], finite)
        return (window, origin), jnp.where(finite, reason, int(SkipReason.NONFINITE))

    first = Window.empty(rule.interval), jnp.zeros(2, jnp.float32)
    return jax.lax.scan(step, first, jnp.stack([losses, norms], axis=1))[1]
