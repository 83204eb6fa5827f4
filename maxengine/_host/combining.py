"""Adds up what several batches reported."""

import collections
import functools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np

from maxengine._device.loss import Aux
from maxengine._numerics.metrics import Mean, add_means, resolve
from maxengine._numerics.norm import PyTree
from maxengine._runtime.waiting import awaiting


def combine_aux(auxes: list[Aux]) -> dict[str, jax.Array]:
    """Adds the Means of several batches, and joins those per-row arrays that can be joined."""
    combined: Aux = {}
    for key in dict.fromkeys(key for aux in auxes for key in aux):
        parts: list[PyTree] = [aux[key] for aux in auxes if key in aux]
        if all(isinstance(x, Mean) for x in parts):
            combined[key] = functools.reduce(add_means, parts)
        elif len({x.shape[1:] if isinstance(x, jax.Array) else None for x in parts}) == 1:
            combined[key] = jnp.concatenate(parts)
    return resolve(combined)


def exact_means(launched: Iterable[dict[str, Mean]]) -> dict[str, PyTree]:
    """Returns each key's mean over all batches. It sums in float64, which stays exact longer."""
    totals: dict[str, PyTree] = collections.defaultdict(float)
    weights: dict[str, PyTree] = collections.defaultdict(float)

    def add(means: dict[str, Mean]) -> None:
        with awaiting("an evaluation step"):
            for key in sorted(means, key=lambda key: key != "loss"):
                totals[key] += np.asarray(means[key].total, np.float64)
                weights[key] += np.asarray(means[key].weight, np.float64)

    previous: dict[str, Mean] = {}
    for means in launched:
        add(previous)  # One batch late, so that the device always has work.
        previous = means
    add(previous)
    if not totals:
        raise ValueError(
            "There were no batches to evaluate. If they come from an iterator, it may be used "
            "up: pass a list, or something else that can be iterated again."
        )
    # A mean of nothing is NaN here. A loss of 0 would look like the best result of all.
    results = {key: x / np.where(weights[key], weights[key], np.nan) for key, x in totals.items()}
    return {key: x if x.ndim else float(x) for key, x in results.items()}
