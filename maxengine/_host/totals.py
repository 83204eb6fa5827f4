"""Combines what several batches reported."""

import functools
import itertools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np

from maxengine._numerics.metrics import Mean, Reduction, combine, is_reduction, resolve
from maxengine._numerics.norm import PyTree
from maxengine._sharding.processes import awaiting
from maxengine._step.loss import Aux


def combine_aux(auxes: list[Aux]) -> dict[str, jax.Array]:
    """Combines several batches' reductions, and joins the per-row arrays that fit together."""
    combined: Aux = {}
    for key in dict.fromkeys(key for aux in auxes for key in aux):
        parts: list[PyTree] = [aux[key] for aux in auxes if key in aux]
        if all(map(is_reduction, parts)):
            combined[key] = functools.reduce(combine, parts)
        elif len({x.shape[1:] if isinstance(x, jax.Array) else None for x in parts}) == 1:
            combined[key] = jnp.concatenate(parts)
    return resolve(combined)


def combine_evaluations(launched: Iterable[dict[str, Reduction]]) -> dict[str, PyTree]:
    """Returns each key's value over all batches. It sums in float64, which stays exact longer."""
    totals: dict[str, PyTree] = {}
    # Each batch is read once the next has been launched, so that the device always has work.
    for reductions, _ in itertools.pairwise(itertools.chain(launched, [{}])):
        with awaiting("an evaluation step"):
            for key in sorted(reductions, key=lambda key: key != "loss"):
                x = jax.tree.map(lambda x: np.asarray(x, np.float64), reductions[key])
                totals[key] = combine(totals[key], x) if key in totals else x
    if not totals:
        raise ValueError(
            "There were no batches to evaluate. If they come from an iterator, it may be used "
            "up: pass a list, or something else that can be iterated again."
        )

    def value(x: PyTree) -> PyTree:
        # A mean of nothing is NaN here. A loss of 0 would look like the best result of all.
        array = x.total / np.where(x.weight, x.weight, np.nan) if isinstance(x, Mean) else x.value
        return array if array.ndim else float(array)

    return {key: value(x) for key, x in totals.items()}
