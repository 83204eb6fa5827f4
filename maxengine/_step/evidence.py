"""What a guard is given, what it answers, and the report of a step that the host reads."""

from collections.abc import Callable
from typing import NamedTuple, get_type_hints

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from maxengine._numerics.metrics import Mean
from maxengine._state.graph import Values
from maxengine._state.options import Options
from maxengine._state.state import State
from maxengine._step.structure import Structure


class Evidence(NamedTuple):
    """A step, after its backward pass and before its update.

    Attributes:
      squared_norm: The square of the gradient norm. Test this for overflow, and not its root: XLA
        may turn `sqrt(x * x)` into `|x|`, and an overflowed square would then pass as finite.
      writes: What an update would write besides the optimizer's work, such as batch statistics.
      dry_run: Returns the weights and the optimizer's state as the update would leave them.
      cleared: Whether every guard before this one has let the step pass.
    """

    structure: Structure
    state: State
    loss: Mean
    squared_norm: Array
    writes: Values
    dry_run: Callable[[], Values]
    cleared: ArrayLike = True

    def first(self, flags: dict[str, Array]) -> tuple[Array, Array]:
        """Returns whether any leaf is flagged, and a `culprit` for the first that is."""
        if not flags:
            return jnp.bool_(False), jnp.int32(-1)
        raised = jnp.stack(list(flags.values()))
        culprit = self.structure.indices_of(flags)[raised.argmax()]
        return raised.any(), jnp.where(raised.any(), culprit, -1)


class Finding(NamedTuple):
    """A guard's answer.

    Attributes:
      reason: The `SkipReason`, or 0 to let the step pass.
      value, limit: What was measured and what it may be, for the warning.
      culprit: The leaf to blame, as an index into `Structure.order`. -1 blames the weight with
        the largest gradient.
      harmless: Whether the skip is routine. It then does not count towards a stall, and only the
        first is logged.
    """

    reason: ArrayLike
    value: ArrayLike = 0.0
    limit: ArrayLike = 0.0
    culprit: ArrayLike = -1
    harmless: ArrayLike = False


class Report(NamedTuple):
    """What the host needs to know of a step. `guard` is an index into `GUARDS`."""

    step: int
    streak: int
    last_update: int
    loss: float
    norm: float
    guard: int
    reason: int
    value: float
    limit: float
    culprit: int
    harmless: int
    learning_rate: float = 0.0

    def pack(self) -> Array:
        """Returns the traced fields as one array, which reaches the host in one transfer."""
        fields = (jnp.asarray(x, _LAYOUT[name]) for name, x in self._asdict().items())
        return jnp.stack([jax.lax.bitcast_convert_type(x, jnp.int32) for x in fields], axis=-1)

    @classmethod
    def unpack(cls, packed: Array) -> list["Report"]:
        """Waits for one packed report, or for a stack of them."""
        return list(map(cls._make, np.asarray(packed).reshape(-1).view(_LAYOUT).tolist()))


_LAYOUT = np.dtype([(n, "f4" if t is float else "i4") for n, t in get_type_hints(Report).items()])


class Guard(NamedTuple):
    """One reason to skip a step.

    Attributes:
      check: A pure function of the evidence and the guard's memory. It returns its finding, and
        the arrays of its memory that change.
      explain: Returns the cause for the warning, or None to log nothing.
      memory: Returns the arrays that the guard starts with, given the options and whether the
        model has batch statistics. They are kept, and saved, as attributes of `skip_state`.
    """

    check: Callable[[Evidence, Values], tuple[Finding, Values]]
    explain: Callable[[Report], str | None]
    memory: Callable[[Options, bool], Values] = lambda options, has_batch_stats: {}
