"""After a skip, looks for what brought the NaN in. A step that is applied pays nothing for this."""

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from maxengine._device.batch import Batch
from maxengine._device.graph import is_key, is_variable
from maxengine._host.processes import gather
from maxengine._numerics.metrics import to_host
from maxengine._numerics.norm import PyTree

if TYPE_CHECKING:
    from maxengine._engine import Engine


def on_host(batch: Batch) -> Batch | None:
    """Returns this process's rows as NumPy arrays, or None if the user has since donated them."""
    if any(isinstance(x, jax.Array) and x.is_deleted() for x in batch.leaves):
        return None
    keeps = [not isinstance(x, jax.Array) or is_key(x) for x in batch.leaves]
    return batch.replace(
        [x if keep else to_host(x) for x, keep in zip(batch.leaves, keeps, strict=True)]
    )


def nonfinite_input(batch: Batch) -> str | None:
    """Names the first field with a NaN, or failing that an Inf, which may be an intended mask."""
    floats = {
        i: x for i, x in enumerate(batch.leaves) if jnp.issubdtype(jnp.result_type(x), jnp.inexact)
    }
    for kind, test in ("NaN", np.isnan), ("Inf", np.isinf):
        for index, x in floats.items():
            if (found := test(np.asarray(x))).any():
                if not found.ndim:
                    return f"{batch.name(index)} is {kind}."
                first, *others = np.flatnonzero(found.reshape(len(found), -1).any(axis=1))
                more = f" and {len(others)} more" if others else ""
                return f"{batch.name(index)} has {kind} in row {first}{more}."
    return None


def nonfinite_weight(engine: "Engine") -> str | None:
    runner = engine._host
    runner.bind(engine)
    state = runner.structure.names.replace(runner.values())
    # A bare array outside the weights may well be a mask of -inf.
    frozen = {n: x for n, x in state.frozen.items() if is_variable(runner.graph.leaves[n])}
    weights = state.weights | frozen
    with jax.set_mesh(None):
        finite = jax.device_get(_all_finite(list(weights.values())))
    if bad := [name for name, is_finite in zip(weights, finite, strict=True) if not is_finite]:
        return (
            f"The weights are at fault: {bad[0]} already holds NaN or Inf. Restore a checkpoint. "
            "check_updates=True skips an update that would do this."
        )
    return None


@jax.jit
def _all_finite(trees: list[PyTree]) -> list[jax.Array]:
    return [jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(t)]).all() for t in trees]


def cause_of_skip(engine: "Engine | None", batch: Batch | None) -> str | None:
    """Returns the best sentence on why a step was not finite. Only an engine allows collectives."""
    local = None if batch is None else on_host(batch)
    if engine is None:
        return None if local is None else nonfinite_input(local)
    if weights := nonfinite_weight(engine):
        return weights
    found = None
    if local is not None:
        found = engine._fault_in_batch(local.unpack()) or nonfinite_input(local)
    for process, sentence in enumerate(gather(found)):
        if sentence:
            return f"In process {process}: {sentence}" if jax.process_count() > 1 else sentence
    return None
