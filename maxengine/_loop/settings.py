"""Compares the settings of a script with those of the run that it resumes."""

from typing import TYPE_CHECKING

import jax.numpy as jnp

from maxengine._device.graph import Graph
from maxengine._device.state import State
from maxengine._host.arrays import is_concrete
from maxengine._host.reporting import warn

if TYPE_CHECKING:
    from maxengine._engine import Engine

Settings = dict[str, float | str]
_OPTIONS = "clip_norm", "skip_spikes", "num_microbatches", "grad_dtype"


def settings_of(engine: "Engine") -> Settings:
    """Returns the options, the injected hyperparameters and a subclass's coefficients."""
    graph = Graph.of(engine)
    state = State.of(graph, engine.optimizer.wrt)
    found: Settings = {name: str(getattr(engine, name)) for name in _OPTIONS}
    for name, x in (state.optimizer | state.statistics).items():
        head, injected, key = name.partition(".hyperparams.")
        schedule = f"{head}.hyperparams_states.{key}"
        if injected and any(other.startswith(schedule) for other in state.optimizer):
            continue  # Worked out again at every step.
        is_subclasses = name in state.statistics and graph.paths[name][0] != "model"
        is_number = isinstance(x, float) or (is_concrete(x) and not x.ndim and not x.is_deleted())
        if (
            (injected or is_subclasses)
            and is_number
            and jnp.issubdtype(jnp.result_type(x), jnp.floating)
        ):
            found[name] = float(jnp.float32(x))
    return found


def warn_of_differences(
    script: Settings, first: Settings, restored: Settings, root: object
) -> None:
    """Names each setting in which the script differs from the run, and which of them wins.

    Args:
      script: The engine's settings before the restore.
      first: Those that the run started with. A Variable that the loss writes moves on from there.
      restored: The engine's settings after the restore.
    """
    for name, value in script.items():
        if name in _OPTIONS and first.get(name, value) != value:
            warn(f"The run had {name}={first[name]}, and goes on with this script's {value}.")
        elif restored.get(name, value) != value and (
            ".hyperparams." in name or first.get(name) != value
        ):
            variable = name.replace(".hyperparams.", ".hyperparams['") + "']" * (".hyperp" in name)
            warn(
                f"{name} is {value:.6g} in this script, but the run goes on with its saved "
                f"{restored[name]:.6g}. To change it, call engine.restore({str(root)!r}) and set "
                f"engine.{variable}[...] before fit."
            )
