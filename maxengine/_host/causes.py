"""After a skip, looks for what brought the NaN in. A step that is applied pays nothing for this."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from maxengine._host.runner import Runner
from maxengine._numerics.norm import PyTree
from maxengine._runtime.batch import Batch
from maxengine._runtime.faults import nonfinite_input, on_host
from maxengine._runtime.graph import Values, is_variable
from maxengine._runtime.processes import gather


def nonfinite_among(values: Values) -> list[str]:
    """Returns the names of the values that hold NaN or Inf."""
    with jax.set_mesh(None):
        finite = jax.device_get(_all_finite(list(values.values())))
    return [name for name, is_finite in zip(values, finite, strict=True) if not is_finite]


@jax.jit
def _all_finite(trees: list[PyTree]) -> list[jax.Array]:
    return [jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(t)]).all() for t in trees]


def cause_of_skip(
    runner: Runner, explain_skip: Callable[[PyTree], str | None], batch: Batch | None
) -> str | None:
    """Returns the best sentence on why a step was not finite. All processes must call it."""
    state = runner.state()
    # A bare array outside the weights may well be a mask of -inf.
    frozen = {n: x for n, x in state.frozen.items() if is_variable(runner.graph.leaves[n])}
    if bad := nonfinite_among(state.weights | frozen):
        return (
            f"The weights are at fault: {bad[0]} already holds NaN or Inf. Restore a checkpoint. "
            "check_updates=True skips an update that would do this."
        )
    local = None if batch is None else on_host(batch)
    found = None
    if local is not None:
        found = explain_skip(local.unpack()) or nonfinite_input(local)
    for process, sentence in enumerate(gather(found)):
        if sentence:
            return f"In process {process}: {sentence}" if jax.process_count() > 1 else sentence
    return None
