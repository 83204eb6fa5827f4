"""All that a checkpoint keeps of a run, beside the engine's own state."""

import base64
import dataclasses
import uuid
from typing import Self

import jax
import numpy as np

from maxengine._checkpoint.checkpointer import run_in
from maxengine._checkpoint.manifest import Manifest
from maxengine._loop.cursor import Position
from maxengine._loop.encoding import decode, encode
from maxengine._loop.health import Health
from maxengine._loop.plan import Plan
from maxengine._numerics.metrics import StepMetrics, to_host
from maxengine._numerics.norm import PyTree, widen


@dataclasses.dataclass
class Duties:
    """What remains to be done after the latest steps, so that an interruption loses none of it.

    Attributes:
      metrics: Of each of those steps.
      evaluate, save: Whether that is due.
      called: How many calls of callbacks have been made for them.
    """

    metrics: list[StepMetrics]
    evaluate: bool
    save: bool
    called: int = 0

    def as_json(self) -> dict[str, PyTree]:
        on_host = jax.tree.map(lambda x: widen(to_host(x)), self.metrics)
        return vars(self) | {"metrics": [encode(vars(each)) for each in on_host]}

    @classmethod
    def from_json(cls, saved: dict[str, PyTree]) -> Self:
        metrics = [StepMetrics(**decode(each)) for each in saved["metrics"]]
        metrics = [dataclasses.replace(m, step=np.int32(m.step)) for m in metrics]  # type: ignore[arg-type]
        return cls(metrics, saved["evaluate"], saved["save"], saved["called"])


@dataclasses.dataclass
class RunState:
    """A run. docs/checkpoints.md describes its JSON, which is part of the format.

    Attributes:
      began: The engine's step when `fit` was first called on it.
      id: Tells it from other runs, for `KeepBest`.
      aim: The `until_step` and the `epochs` of the latest call.
      is_open: Whether that call has yet to finish.
      is_stopped: Whether a callback has ended it.
      stops: What has ended each stopped call, as `Roster.stop_key` spells it.
      is_interim: Whether this checkpoint only bridges an interruption.
      evaluated: The step of the last evaluation.
      rollbacks: For each so far, the step at which its trouble began, and the step restored.
      edited: The step of the last edit between calls, which no rollback may undo.
      good: A checkpoint from before the latest damage.
      settings: The options, and the value that each coefficient started with.
      callbacks: Their states, by name.
      record_files: How many files its record has.
    """

    began: int
    id: str | None = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)
    aim: list[int | None] = dataclasses.field(default_factory=lambda: [0, 0])
    is_open: bool = False
    is_stopped: bool = False
    stops: list[PyTree] = dataclasses.field(default_factory=list)
    is_interim: bool = False
    position: Position = dataclasses.field(default_factory=Position)
    duties: Duties | None = None
    evaluated: int | None = None
    health: Health = dataclasses.field(default_factory=Health)
    rollbacks: list[list[int]] = dataclasses.field(default_factory=list)
    edited: int = 0
    good: int | None = None
    settings: dict[str, float | str] = dataclasses.field(default_factory=dict)
    callbacks: dict[str, PyTree] = dataclasses.field(default_factory=dict)
    record_files: int = 0
    clip_norm: float | None = None

    def as_json(self) -> dict[str, PyTree]:
        saved = dataclasses.asdict(dataclasses.replace(self, duties=None))
        return saved | {"duties": self.duties and self.duties.as_json()}

    @classmethod
    def from_json(cls, saved: dict[str, PyTree]) -> "RunState":
        if "fit" in saved:
            return _from_older_format(saved["fit"], saved["step"])
        saved = jax.tree.map(lambda x: x, saved)  # A copy, since the run changes its lists.
        parts = {
            "position": Position(**saved["position"]),
            "health": Health(**saved["health"]),
            "duties": saved["duties"] and Duties.from_json(saved["duties"]),
        }
        return cls(**saved | parts)

    def go_back(self, manifest: Manifest) -> None:
        """Takes from a checkpoint what a rollback restores."""
        saved = run_in(manifest)
        then = RunState(began=0) if saved is None else RunState.from_json(saved)
        self.health, self.callbacks, self.evaluated = then.health, then.callbacks, then.evaluated
        self.health.vouched = manifest["step"]
        self.health.reopen()
        if self.is_stopped:
            self.stops.pop()
        self.is_stopped, self.duties = False, None

    def is_beyond(self, plan: Plan, step: int) -> bool:
        """Returns whether a later call of the script wrote this, at `step`. See rule 4."""
        until_step, epochs = self.aim
        if plan.has_reached(step) and _is_further(until_step, plan.until_step):
            return True
        if plan.has_used_up(self.position.epochs_done) and _is_further(epochs, plan.epochs):
            return True
        earlier_stops = self.stops[:-1] if self.is_stopped else self.stops
        return plan.roster.made_any_of(earlier_stops, plan.aim)


def _is_further(total: int | None, than: int | None) -> bool:
    return than is not None and (total is None or total > than)


def _from_older_format(fit: dict[str, PyTree], step: int) -> RunState:
    """Reads `extra["fit"]`, of formats 1 and 2. Each earlier call over whole data was an epoch."""
    data, passes = fit["data"], fit.get("passes", [])
    index = data["position"]
    marks = data.get("fingerprints", [])
    bookmarks: list[dict[str, PyTree]] = [{} for _ in marks or data.get("states", [])]
    for bookmark, (first, last) in zip(bookmarks, marks, strict=False):
        known = {index - 1: last, 0: first}
        bookmark["marks"] = [[i, x] for i, x in known.items() if x is not None]
    for bookmark, state in zip(bookmarks, data.get("states", []), strict=False):
        bookmark["anchor"] = [_older_state(state)], data.get("states_at", index)
    return RunState(
        began=step - index - sum(length for _, _, length in passes),
        id=None,
        aim=[step, 0],
        position=Position(len(passes), index, bookmarks=bookmarks),
        evaluated=step,
        health=Health(**fit.get("health", {"vouched": step})),
        rollbacks=fit["rollbacks"] if isinstance(fit.get("rollbacks"), list) else [],
        settings=fit.get("settings", {}),
        callbacks={name: encode(x) for name, x in fit.get("callbacks", {}).items()},
    )


def _older_state(saved: dict[str, PyTree]) -> PyTree:
    if "base64" in saved:
        return encode(base64.b64decode(saved["base64"]))
    return encode(saved["json"]) if "json" in saved else saved["state"]
