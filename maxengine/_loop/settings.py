"""Rule 5: where a script's settings differ from its run's, the script's win."""

from typing import TypeAlias

import jax.numpy as jnp

from maxengine._core import Core
from maxengine._runtime.arrays import is_concrete
from maxengine._runtime.graph import Graph
from maxengine._runtime.state import State

Settings: TypeAlias = dict[str, float | str]
_OPTIONS = "clip_norm", "skip_spikes", "num_microbatches", "grad_dtype"


def options_of(engine: Core) -> dict[str, str]:
    return {name: str(getattr(engine, name)) for name in _OPTIONS}


def coefficients_of(engine: Core) -> dict[str, float]:
    """Returns the injected hyperparameters, and a subclass's Variables of one float."""
    graph = Graph.of(engine)
    state = State.of(graph, engine.optimizer.wrt)
    candidates = {n: x for n, x in state.statistics.items() if graph.paths[n][0] != "model"}
    for name, x in state.optimizer.items():
        head, injected, key = name.partition(".hyperparams.")
        schedule = f"{head}.hyperparams_states.{key}"  # Its value is worked out at every step.
        if injected and not any(other.startswith(schedule) for other in state.optimizer):
            candidates[name] = x
    return {name: float(jnp.float32(x)) for name, x in candidates.items() if _is_float(x)}


def _is_float(x: object) -> bool:
    if isinstance(x, float):
        return True
    is_number = is_concrete(x) and not x.ndim and not x.is_deleted()  # type: ignore[attr-defined]
    return is_number and jnp.issubdtype(jnp.result_type(x), jnp.floating)


def differences(script: Settings, run: Settings) -> Settings:
    """Returns the script's value of each setting that the run has at another."""
    return {name: x for name, x in script.items() if str(run.get(name, x)) != str(x)}


def set_coefficients(engine: Core, values: dict[str, float]) -> None:
    graph = Graph.of(engine)
    old = graph.values()
    graph.assign({name: jnp.full_like(old[name], x) for name, x in values.items()})


def describe_change(name: str, old: float | str, new: float | str) -> str:
    if isinstance(old, float) and isinstance(new, float):
        old, new = f"{old:.6g}", f"{new:.6g}"
    return f"The run had {name}={old}, and goes on with this script's {new}."
