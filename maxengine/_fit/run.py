"""A run: all that `fit` saves beside the engine's arrays, and how it saves and restores that."""

import contextlib
import copy
import dataclasses
import uuid
from typing import NamedTuple

import jax

from maxengine._checkpoint.encoding import decode, encode, encoded_state, state_methods
from maxengine._checkpoint.errors import CheckpointError
from maxengine._checkpoint.manifest import Manifest, run_in
from maxengine._checkpoint.restoring import Restoration
from maxengine._checkpoint.saving import Saveable, part_of_also
from maxengine._checkpoint.writing import Checkpointer
from maxengine._fit.cursor import Cursor
from maxengine._fit.frozen import checksum_of_loaded, checksums
from maxengine._fit.losses import Losses, Recovery
from maxengine._fit.migration import state_of_run
from maxengine._fit.plan import Plan
from maxengine._fit.settings import RunSettings
from maxengine._history.history import History
from maxengine._history.record import Journal
from maxengine._host.interface import Handle
from maxengine._numerics.metrics import StepMetrics, to_host
from maxengine._numerics.norm import PyTree
from maxengine._sharding.processes import gather, warn
from maxengine._state.graph import is_nnx


@dataclasses.dataclass
class Status:
    """How far a run has come. The fields are JSON.

    Attributes:
      first_step: The engine's step when the run began.
      id: A unique id, by which `KeepBest` recognises the run.
      totals: The `Totals` of the latest call that had work to do.
      passed: The totals of earlier calls that finished, and that the run has since gone beyond.
      is_finished: Whether the latest call has reached its end.
      is_stopped: Whether a callback ended the run.
      evaluated: The step of the last evaluation.
      rewritten: A step that format 3 saved again, with the edits made between two calls.
    """

    first_step: int
    id: str | None = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)
    totals: list[int | None] = dataclasses.field(default_factory=list)
    passed: list[list[int | None]] = dataclasses.field(default_factory=list)
    is_finished: bool = True
    is_stopped: bool = False
    evaluated: int | None = None
    rewritten: int | None = None


class Unfinished(NamedTuple):
    """The steps since `before`, whose evaluation and callbacks are still to come."""

    before: int
    each_step: list[StepMetrics]
    batch: PyTree

    def encoded(self) -> PyTree:
        metrics, batch = jax.tree.map(to_host, list(map(vars, self.each_step))), None
        with contextlib.suppress(TypeError):  # Only a rollback needs the batch, so it may be lost.
            batch = encode(self.batch) if jax.process_count() == 1 else None
        return gather([self.before, encode(metrics), batch])

    @classmethod
    def decoded(cls, by_process: PyTree) -> "Unfinished":
        before, metrics, batch = by_process[jax.process_index() % len(by_process)]
        return cls(before, [StepMetrics(**x) for x in decode(metrics)], decode(batch))


def _spike_rules(saveable: Saveable) -> list[object]:
    return [Handle(engine).options.skip_spikes for engine in saveable.engines.values()]


class Run:
    """The state of a run in this process, which lasts from one call of `fit` to the next.

    Attributes:
      plan, history: The arguments and the result of the latest call.
      notes: Messages for the start of that call, such as the step that it resumed from.
      has_returned: Whether a call in this process has come to its end.
    """

    cursor: Cursor

    def __init__(self, plan: Plan, state: dict[str, PyTree]) -> None:
        self.plan, self.history, self.notes, self.has_returned = plan, History(), list[str](), False
        self.status, self.recovery = Status(**state["status"]), Recovery(**state["recovery"])
        self.journal, self.losses = Journal(state["record_files"]), Losses()
        self.settings = RunSettings(plan.saveable())
        self.frozen = state["frozen"] or (plan.checkpoints and checksums(plan.engine))
        self.unfinished = state["unfinished"] and Unfinished.decoded(state["unfinished"])

    def note_edits(self, step: int) -> None:
        """Records any edit of the weights or the loss, after which the loss may jump on purpose."""
        runner = self.plan.handle.runner
        if runner.loss_was_edited:
            self.losses.edits.append(step)
        runner.was_edited = runner.loss_was_edited = False

    def get_state(self) -> dict[str, PyTree]:
        also = {}
        for name, x in self.plan.also.items():
            if not is_nnx(x) and (methods := state_methods(x)):
                also[name] = gather(encoded_state(f'also["{name}"]', methods[0]()))
        self.journal.close_file()
        return {
            "status": dataclasses.asdict(self.status),
            "losses": dataclasses.asdict(self.losses),
            "recovery": dataclasses.asdict(self.recovery),
            "cursor": self.cursor.get_state(),
            "settings": self.settings.get_state(self.plan.saveable()),
            "callbacks": self.plan.callbacks.get_state(),
            "also": also,
            "frozen": self.frozen,
            "loaded": checksum_of_loaded(self.plan.engine),
            "unfinished": self.unfinished and self.unfinished.encoded(),
            "record_files": self.journal.files,
            "clip_norm": self.plan.handle.options.clip_norm,
        }

    def restore(
        self, source: Checkpointer, restoration: Restoration, state: PyTree, only_also: bool = False
    ) -> list[str]:
        """Restores the state that resuming and rollback share. Returns notes on what differs."""
        handle, saveable = self.plan.handle, self.plan.saveable()
        edits = False, False
        if only_also:  # The engine keeps its arrays, and so its edits.
            runner = handle.bind()
            edits = runner.was_edited, runner.loss_was_edited
        rules = _spike_rules(saveable)
        self.settings.set_state(saveable, state["settings"])
        if rules != _spike_rules(saveable):
            # Another rule resizes the guards' state, so compare the arrays again.
            saveable = self.plan.saveable()
            restoration = saveable.verify(source, restoration.manifest["step"], only_also)
        saveable.apply(source, restoration)
        notes = self.settings.set_state(saveable, state["settings"])
        runner = handle.bind()
        runner.was_edited, runner.loss_was_edited = edits  # The restore itself is no edit.
        self.losses = Losses(**copy.deepcopy(state["losses"]))
        self.plan.callbacks.set_state(state["callbacks"])
        for name, x in self.plan.also.items():
            if (methods := state_methods(x)) and (by_process := state["also"].get(name)):
                methods[1](decode(by_process[jax.process_index() % len(by_process)]))
            elif name not in map(part_of_also, restoration.manifest["arrays"]):
                notes.append(f'The checkpoint has no state of its own for also["{name}"].')
        return notes

    def roll_back(self, step: int) -> None:
        """Restores a checkpoint. The position in the data and the history go on."""
        self._finish_write()
        restoration = self.plan.saveable().verify(self.plan.checkpointer, step)
        self.status.is_stopped, self.status.evaluated = False, None
        now, state = self.get_state(), state_of_run(restoration.manifest)
        for key in "status", "cursor", "recovery", "record_files", "clip_norm", "unfinished":
            state[key] = now[key]
        self.restore(self.plan.checkpointer, restoration, state)
        # The later steps are deleted at once, or a restart would resume from the damaged weights.
        manifest = restoration.manifest | {"run": state}
        self._write(manifest, None, wait=True, is_last_try=False, keep=None, overwrite=True)

    def is_saved(self, step: int) -> bool:
        """Waits for the write under way, and returns whether the directory has this step."""
        self._finish_write()
        held = self.plan.checkpointer.held or {}
        is_behind = (held.get("run") or {}).get("unfinished") and not self.unfinished
        return held.get("step") == step and not is_behind

    def save(self, step: int, *, wait: bool = False, keeps_arrays: bool = False) -> None:
        """Starts a checkpoint. If the step has these arrays already, only its manifest is replaced.

        Args:
          keeps_arrays: If this step is saved already, keep its arrays even after an edit.
        """
        options: PyTree = self.plan.checkpoints
        has_failed = not self._finish_write()
        held = self.plan.checkpointer.held
        entries, arrays = self.plan.saveable().arrays(options.include_frozen)
        self.note_edits(step)
        state = self.get_state()
        manifest = {"step": step, "extra": None, "arrays": entries, "run": state}
        has_arrays = self.is_saved(step) and (keeps_arrays or held["arrays"] == entries)
        if has_arrays:
            if keeps_arrays and run_in(held):  # The settings must go on describing those arrays.
                state["settings"] = state_of_run(held)["settings"]
            manifest = held | {"run": state}
        self._write(manifest, None if has_arrays else arrays, wait, has_failed, keep=options.keep)

    def _write(
        self, manifest: Manifest, arrays: PyTree, wait: bool, is_last_try: bool, **options: PyTree
    ) -> None:
        """Writes a checkpoint. A second failure in a row ends the run."""
        options |= {"files": self.journal.unwritten, "protected": self.recovery.protected}
        try:
            self.plan.checkpointer.save(manifest, arrays, **options)
            if wait or is_last_try:
                self.plan.checkpointer.wait()
        except CheckpointError as error:
            if is_last_try:
                raise
            warn(f"{error} Saving step {manifest['step']} again.")
            self._write(manifest, arrays, True, is_last_try=True, **options)

    def _finish_write(self) -> bool:
        """Waits for the write under way, and returns False if it failed."""
        try:
            self.plan.checkpointer.wait()
        except CheckpointError as error:
            warn(str(error))
            return False
        return True
