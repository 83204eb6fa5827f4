"""Brings a batch back to the host, and finds the NaN in it."""

import jax
import jax.numpy as jnp
import numpy as np

from maxengine._numerics.metrics import to_host
from maxengine._runtime.batch import Batch
from maxengine._runtime.graph import is_key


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
