"""`fit` finds the run that a call belongs to, resumes it, and hands it to the loop.

"Rule 1" and so on are the rules in docs/runs.md. Every refusal here comes before the engine or the
directory has been changed.
"""

import contextlib
import math
from collections.abc import Iterator

from maxengine._checkpoint.errors import CheckpointError, in_first_process
from maxengine._checkpoint.lock import locked
from maxengine._checkpoint.manifest import Manifest
from maxengine._checkpoint.reading import first_that_loads, latest_manifest
from maxengine._checkpoint.saving import checkpointers_of
from maxengine._checkpoint.writing import Checkpointer
from maxengine._fit.cursor import Cursor
from maxengine._fit.frozen import refuse_other_weights
from maxengine._fit.loop import Loop
from maxengine._fit.migration import blank_state, state_of_run
from maxengine._fit.plan import Plan, split_step
from maxengine._fit.run import Run, Status
from maxengine._history.history import History
from maxengine._history.record import read_record
from maxengine._host.interface import Handle
from maxengine._host.runner import Runner, refusing_steps
from maxengine._numerics.norm import PyTree
from maxengine._sharding.processes import gather
from maxengine._state.graph import notes_on

_UNSAVED_ENGINE = (
    "Another engine is about to take a step during a fit that would not save it, so a resume "
    'would lose its state. Pass it as Checkpoints(..., also={"name": engine}).'
)
_REPEATED_STEPS = (
    "Reading the data up to the run's position would make an engine repeat its steps. Pass the "
    "iterator of the last call, or build new engines, which are then restored."
)


def fit(plan: Plan, shows_progress: bool) -> History:
    engine = plan.engine
    if not plan.handle.runner.is_lost:
        engine.wait()
    with _owning_the_directory(plan):
        run = plan.handle.last_run = _open_run(plan)
        notes_on(engine)["history"] = run.history
        Loop(run, shows_progress).train()
    return run.history


def _open_run(plan: Plan) -> Run:
    """Goes on with the engine's last run, resumes the directory's, or starts a new one."""
    last, checkpointer = plan.handle.last_run, plan.checkpointer
    can_go_on = last and last.plan.checkpointer is checkpointer and not plan.handle.runner.is_lost
    if plan.checkpoints is None:
        # The same `batches` object goes on where it stopped, unless it was used up.
        has_same_data = can_go_on and last.cursor.batches is plan.batches
        goes_on = has_same_data and not _is_used_up(last, plan)
        return _go_on(last, plan) if goes_on else _start(plan)
    if (latest := latest_manifest(checkpointer.store)) is not None:
        if can_go_on and _goes_on_from(plan, checkpointer, latest):
            _refuse_passed_totals(plan, last.status, last.cursor.get_state(), latest["step"])
            return _go_on(last, plan)
        return _resume(plan, checkpointer, latest)
    if can_go_on and checkpointer.held is None:  # None of that run's saves has succeeded.
        return _go_on(last, plan)
    checkpointer.held = None
    if plan.checkpoints.fork_from is None:
        return _start(plan)
    directory, step = split_step(plan.checkpoints.fork_from)
    parent = plan.saveable().checkpointer(directory)
    return _resume(plan, parent, first_that_loads(parent.store, step, lambda x: x.manifest))


def _start(plan: Plan) -> Run:
    state, last = blank_state(plan.handle.current_step()), plan.handle.last_run
    run = Run(plan, state)
    run.cursor = _cursor_at(plan, state["cursor"])
    plan.callbacks.set_state({})
    run.losses.first = last and last.losses.first  # Progress counts from the engine's first loss.
    return run


def _go_on(run: Run, plan: Plan) -> Run:
    """Continues the run of this engine's last call, with whatever edits have been made since."""
    is_same = run.cursor.batches is plan.batches
    # After an error, a loader is opened again. An iterator can only go on.
    must_reopen = any(gather(run.cursor.has_failed)) and not isinstance(plan.batches, Iterator)
    if must_reopen or not is_same:
        run.cursor = _cursor_at(plan, run.cursor.get_state(), verify=not is_same)
    plan.callbacks.take_over_from(run.plan.callbacks, is_saved=plan.checkpoints is not None)
    run.plan, run.history = plan, History()
    return run


def _resume(plan: Plan, source: Checkpointer, manifest: Manifest) -> Run:
    """Restores a checkpoint: the latest in the run's directory, or the one to fork from."""
    step, is_fork = plan.handle.current_step(), source is not plan.checkpointer
    # An engine that has restored this checkpoint itself keeps its arrays, with any edits.
    has_arrays = _goes_on_from(plan, source, manifest)
    if not has_arrays:
        _refuse_to_replace(plan, source, manifest)
    # Where the latest step is damaged, a resume falls back to the one before.
    wanted = manifest["step"] if has_arrays or is_fork else None
    restoration = plan.saveable().verify(source, wanted, only_also=has_arrays)
    state, saved_step = state_of_run(restoration.manifest), restoration.manifest["step"]
    if is_fork:  # A fork starts with an empty history, and all of its rollbacks.
        state |= {key: blank_state(step)[key] for key in ("status", "recovery", "record_files")}
    _refuse_passed_totals(plan, Status(**state["status"]), state["cursor"], saved_step)
    if not has_arrays:
        refuse_other_weights(plan.engine, restoration.manifest, state)

    run = Run(plan, state)
    # Seek in the data first: that may step an engine in `also`, which the restore then undoes.
    run.cursor = _cursor_at(plan, state["cursor"], may_step=not has_arrays)
    run.history._records = [read_record(source.store, state["record_files"])]
    verb = "Forked" if is_fork else "Resumed"
    run.notes = [f"{verb} from step {saved_step} in {source.store.root}."]
    run.notes += run.restore(source, restoration, state, only_also=has_arrays)
    return run


def _goes_on_from(plan: Plan, source: Checkpointer, manifest: Manifest) -> bool:
    """Returns whether this is the checkpoint that the engine last saved or restored."""
    return source.holds(manifest) and plan.handle.current_step() >= manifest["step"]


def _refuse_to_replace(plan: Plan, source: Checkpointer, manifest: Manifest) -> None:
    """Rule 3: raises if a restore would overwrite training that is not saved anywhere."""
    step, root = plan.handle.current_step(), source.store.root
    if step in (0, state_of_run(manifest)["status"]["first_step"]):
        return
    if source is plan.checkpointer:
        raise CheckpointError(
            f"{root} holds a run at step {manifest['step']}, and this engine, at step {step}, does "
            "not come from there, so one would replace the other. To resume the run, call "
            f"engine.restore({str(root)!r}) first. To go on with this engine, pass a new "
            f"directory, with fork_from='{root}/<step>' to keep that step's place in the data."
        )
    if not any(x.held and x.held["step"] == step for x in checkpointers_of(plan.engine).values()):
        raise CheckpointError(
            f"fork_from would replace this engine, whose step {step} is not saved anywhere. "
            "Save it first, or fork with a new engine."
        )


def _refuse_passed_totals(plan: Plan, status: Status, position: PyTree, step: int) -> None:
    """Rule 2: raises if the run is beyond this call's end, whose weights no longer exist."""
    totals, epoch = plan.totals, position["epoch"]
    is_beyond = totals.are_reached(step - 1, epoch)
    is_beyond |= step == status.rewritten and totals.are_reached(step, epoch + position["ended"])
    if list(totals) in status.passed or (is_beyond and status.totals[:2] != list(totals[:2])):
        raise CheckpointError(
            f"The run in {plan.checkpointer.store.root} is at step {step}, in epoch {epoch}, and "
            f"has gone past this call's until_step={totals.until_step}, epochs={totals.epochs} or "
            "EarlyStopping. To go on, make one call with epochs= or until_step= at the run's full "
            "length. For work between calls, use a callback, or give each stage a directory of "
            "its own. To branch from an earlier step, use fork_from."
        )


def _is_used_up(run: Run, plan: Plan) -> bool:
    """Returns whether the last call read its data to the end, so that this one starts anew."""
    if not run.status.is_finished or plan.totals.are_reached(plan.handle.current_step(), 0):
        return False
    cursor, epochs = run.cursor, min(x.totals.epochs or math.inf for x in (plan, run.plan))
    if cursor.epochs_done < epochs == cursor.current.number + 1:
        return not all(gather(bool(cursor.peek(1))))  # until_step may have come just at the end.
    return cursor.epochs_done >= epochs


def _cursor_at(plan: Plan, position: PyTree, may_step: bool = False, verify: bool = True) -> Cursor:
    """Seeks to a position in the data. Rule 1: with checkpoints, the data must be the run's."""
    cursor = Cursor(plan.batches, position["epoch"], is_saved=plan.checkpoints is not None)
    verify &= plan.checkpoints is not None and plan.checkpoints.check_data
    with refusing_steps(() if may_step else Runner.everyone, CheckpointError(_REPEATED_STEPS)):
        is_same = cursor.set_state(position, verify)
    if not all(gather(is_same)):
        raise CheckpointError(
            f"These batches are not those of the run in {plan.checkpointer.store.root}, which has "
            f"used {position['index']} of epoch {position['epoch']}. A directory holds one run "
            "over one source of data: give another stage a directory of its own, and repeat data "
            "with epochs=. If the loader differs on purpose, as an unseeded shuffle does, pass "
            "Checkpoints(..., check_data=False)."
        )
    return cursor


@contextlib.contextmanager
def _owning_the_directory(plan: Plan) -> Iterator[None]:
    """Locks the run's directory, and refuses steps of engines that it does not save (rule 4)."""
    with contextlib.ExitStack() as exits:
        if (checkpointer := plan.checkpointer) is not None:
            unsaved = Runner.everyone - {Handle(x).runner for x in plan.saveable().engines.values()}
            exits.enter_context(refusing_steps(unsaved, CheckpointError(_UNSAVED_ENGINE)))
            in_first_process(lambda: exits.enter_context(locked(checkpointer.store)))
            checkpointer.is_in_fit = True
            exits.callback(setattr, checkpointer, "is_in_fit", False)
        yield
