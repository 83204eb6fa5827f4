"""Steps in flight. They are read once, and late, so that the device always has work."""

import dataclasses
import functools

import jax
from jax import Array

from maxengine._device.guards.guard import Report
from maxengine._numerics.metrics import StepMetrics
from maxengine._runtime.batch import Batch
from maxengine._runtime.graph import Values


@dataclasses.dataclass(eq=False)
class Launch:
    """One call of `train_step`, `train_steps` or `update`.

    It holds no `Structure`, which may refer to the engine and would keep that alive.

    Attributes:
      packed: Its reports, as one array. None for steps taken under a transform of the user's.
      batch: What it trained on, as the engine holds it.
      names: The engine's leaves, which a report's `culprit` indexes.
      has_rate: Whether the reports have a learning rate.
      objective: Changes when anything but the trained weights and `scalars` changes the loss.
      scalars: The Variables of one number that the loss could read, such as coefficients.
      flops: The model's, in all of its steps.
      skips: The warning for each skipped step, by its index here, once it `is_reported`.
    """

    metrics: StepMetrics
    packed: Array | None = None
    batch: Batch | None = None
    names: list[str] = dataclasses.field(default_factory=list)
    has_rate: bool = False
    objective: int = 0
    scalars: Values = dataclasses.field(default_factory=dict)
    flops: float = 0.0
    skips: dict[int, str] = dataclasses.field(default_factory=dict)
    is_reported: bool = False

    @property
    def count(self) -> int:
        """The number of steps."""
        return self.metrics.loss.size

    @functools.cached_property
    def reports(self) -> list[Report]:
        """Waits for the steps, and raises if one failed on the device."""
        return [] if self.packed is None else Report.unpack(self.packed)

    def batch_at(self, index: int) -> Batch | None:
        if self.batch is None or not self.batch.stacked:
            return self.batch
        with jax.set_mesh(None):
            return self.batch.at(index)
