"""Checks a run's steps, and rolls the run back or ends it if the weights are damaged.

Non-finite weights and stalls always need action. A finite loss may rise on purpose, so it is acted
on only under `on_damage="rollback"` or `"raise"`, and only if a checkpoint does far better.
"""

import math
import statistics
from typing import NoReturn

from maxengine._checkpoint.arrays import filled_with, named_arrays
from maxengine._checkpoint.errors import CheckpointDamaged
from maxengine._checkpoint.reading import Reader, available_steps
from maxengine._fit.losses import Outcome
from maxengine._fit.recorder import Recorder
from maxengine._fit.run import Run
from maxengine._host.causes import nonfinite_among
from maxengine._host.reporting import TrainingStalled
from maxengine._numerics.norm import PyTree, widen
from maxengine._sharding.processes import warn
from maxengine._state.graph import Values
from maxengine._state.state import AVERAGE, name_of_average
from maxengine._step.step import score

_LASTING_STEPS = 100  # With no checkpoint to compare, a rise of this length counts as damage.
_FIRST_PAUSE, _LONGEST_PAUSE = 8, 64  # The steps between two comparisons while losses stay high.


class RolledBack(Exception):
    """The run went back to a checkpoint, so the rest of the step no longer applies."""


class Health:
    """Checks one call of `fit`. Raises `RolledBack`, or `TrainingStalled` if it cannot roll back.

    Attributes:
      stall: A stall that bad data caused. The loop saves the sound weights before raising it.
    """

    def __init__(self, run: Run, recorder: Recorder) -> None:
        self._run, self._plan, self._engine = run, run.plan, run.plan.engine
        self._recorder, self._recovery = recorder, run.recovery
        options = run.plan.checkpoints
        self._budget = options.max_rollbacks if options else 0
        keep = options.keep if options else None
        self._most_good = max((keep or 3) - 1, 1)  # The latest checkpoint takes the other place.
        # A weight that holds -inf from the start, such as a mask, is not damage.
        self._masks = set(nonfinite_among(run.plan.handle.bind().state().weights))
        self.stall: TrainingStalled | None = None

    def check(self, batch: PyTree, is_end: bool = False) -> None:
        """Judges the steps that are due, or all of them at the end of the run.

        Args:
          batch: The latest batch, or None if the data has ended without notice.
        """
        losses = self._run.losses
        until = math.inf if is_end else self._recorder.step - self._plan.lag
        self._recorder.read(until)
        for outcome in losses.judge(until):
            self._update_good_checkpoints(outcome)
            if outcome.stall is not None:
                message, last_update = outcome.stall
                stall = TrainingStalled(message, step=outcome.step, last_update=last_update)
                self._after_stall(stall, batch)
            elif losses.high_since is not None and outcome.step >= self._recovery.next_comparison:
                self._after_rise(outcome.step, statistics.median_low(losses.recent), batch, False)
        if is_end and (ruined := self._nonfinite_weights()):
            self.undo(f"{min(ruined)} holds NaN or Inf")
        if is_end and len(losses.recent) > 1 and losses.is_high(loss := min(losses.recent[-2:])):
            self._after_rise(self._recorder.step, loss, batch, True)

    def needed(self, batch: PyTree) -> PyTree:
        """Returns the batch if judging the latest steps may need it, and otherwise None."""
        self._recorder.read()
        losses, warns = self._run.losses, self._plan.on_damage == "warn"
        is_sound = all(x.is_applied for x in losses.unjudged) and math.inf not in losses.recent
        return None if warns and is_sound else batch

    def _update_good_checkpoints(self, outcome: Outcome) -> None:
        losses, recovery = self._run.losses, self._recovery
        # A step's loss is computed before its update, so it confirms the checkpoint before it.
        if (step := recovery.unconfirmed) is not None and outcome.step > step:
            if outcome.is_applied and losses.are_usual and losses.high_since is None:
                recovery.good = [*recovery.good, step][-self._most_good :]
                recovery.unconfirmed = None
            elif losses.high_since is not None:
                recovery.unconfirmed = None
        if recovery.spared and statistics.median_high(losses.recent) < recovery.spared[1]:
            recovery.spared = None

    def _after_stall(self, stall: TrainingStalled, batch: PyTree) -> None:
        what = f"stalled at step {stall.step}, with no update since step {stall.last_update}"
        if self._nonfinite_weights() or (batch is not None and self._compare(batch)):
            self.undo(f"training {what}", stall=stall)
        said = f"Training {what}."
        if self._target() is not None:
            said += " A checkpoint does no better, so the data is at fault."
        if len(self._recovery.rollbacks) < self._budget:
            self._recovery.rollbacks.append([None, None])
            said += f" Keeping the weights and going on ({self._spent()})."
            return self._recorder.tell("skip", said)
        self._recorder.tell("stop", said)
        self._engine.skip_state.restart_streak()
        stall.add_note(f"{said} {self._why_no_rollback()}")
        self.stall = stall

    def _after_rise(self, step: int, loss: float, batch: PyTree, is_end: bool) -> None:
        losses, recovery, warns = self._run.losses, self._recovery, self._plan.on_damage == "warn"
        since, has_target = losses.high_since or step, self._target() is not None
        rise = f"the loss has risen from {losses.level:.4g} to {loss:.4g}"
        # Weights with a non-finite loss can never be updated again, so act on them in any mode.
        if has_target and batch is not None and (not warns or loss == math.inf):
            if evidence := self._compare(batch, only_nonfinite=warns):
                may_roll_back = self._plan.on_damage != "raise" or loss == math.inf
                self.undo(evidence, may_roll_back)
        elif not (warns or has_target) and (is_end or step - since >= _LASTING_STEPS):
            self.undo(rise)
        elif (warns or is_end) and loss < math.inf and recovery.next_comparison <= since:
            said = f"By step {step} {rise}."
            if has_target:
                recovered_at = losses.level + losses.margin / 2
                recovery.spared = recovery.spared or [recovery.good[-1], recovered_at]
                said += f" Step {recovery.spared[0]} is from before that, and is kept."
            if warns:
                said += " If it should only fall, pass on_damage='rollback' and Checkpoints."
            self._recorder.tell("damage", said, logs_once=True)
        # Bad data may yet damage the weights, so they are compared again, ever more rarely.
        recovery.next_comparison = step + min(max(step - since, _FIRST_PAUSE), _LONGEST_PAUSE)

    def undo(
        self, evidence: str, may_roll_back: bool = True, stall: TrainingStalled | None = None
    ) -> NoReturn:
        """Rolls back if that is allowed and a good checkpoint exists. Otherwise ends the run."""
        step, target = self._recorder.step, self._target()
        said = f"By step {step} the weights are damaged: {evidence}."
        if target is not None and may_roll_back and len(self._recovery.rollbacks) < self._budget:
            self._recovery.note_rollback(step, target)
            said += f" Rolled back to step {target}, and going on ({self._spent()})."
            self._recorder.tell("rollback", said)
            self._run.roll_back(target)
            self._recorder.start_at(target)
            self.stall = None
            raise RolledBack
        if target is not None:
            fork = f"Checkpoints(..., fork_from='{self._plan.checkpointer.store.path(target)}')"
            said += f" Step {target} is from before that: go on from it with {fork}."
        if may_roll_back:
            said += f" {self._why_no_rollback()}"
        if self._plan.on_damage != "warn":
            said += " If the loss is meant to rise, pass on_damage='warn'."
        self._recorder.tell("damage", said)
        self._engine.skip_state.restart_streak()
        if stall is not None:
            stall.add_note(said)
            raise stall
        last_update = int(self._engine.skip_state.last_update[...])
        raise TrainingStalled(said, step=step, last_update=last_update)

    def _target(self) -> int | None:
        """Returns the checkpoint to go back to, if there is one."""
        if not (steps := self._recovery.good):
            return None
        checkpointer, rollbacks = self._plan.checkpointer, self._recovery.rollbacks
        steps = sorted({*steps} & {*available_steps(checkpointer.store)} - checkpointer.damaged)
        last, restored = next((x for x in reversed(rollbacks) if x[0] is not None), (0, 0))
        # If the loss diverges again near the step where it last did, use an older checkpoint.
        if (restored + last) / 2 < self._recorder.step <= last:
            steps = [x for x in steps if x < restored] or steps[:1]
        return steps[-1] if steps else None

    def _compare(self, batch: PyTree, only_nonfinite: bool = False) -> str | None:
        """Returns the evidence if the checkpoint does far better on this batch, or None."""
        if (target := self._target()) is None:
            return None
        losses, mine = self._run.losses, self._score(batch, self._weights_at(None))
        if not losses.is_high(mine) or (only_nonfinite and mine < math.inf):
            return None
        try:
            theirs = self._score(batch, self._weights_at(target))
        except CheckpointDamaged as error:  # The checkpoint before it takes its place.
            self._plan.checkpointer.damaged.add(target)
            warn(str(error))
            return self._compare(batch, only_nonfinite)
        # On unusual data even untrained weights may do better, so demand a wide gap there.
        margin = max(losses.margin, abs(theirs)) if losses.is_high(theirs) else losses.margin
        if theirs == math.inf or (mine < math.inf and mine <= theirs + margin):
            return None
        return f"their loss is {mine:.4g} where that of step {target} is {theirs:.4g}"

    def _score(self, batch: PyTree, weights: Values) -> float:
        flat = self._plan.handle.training_batch(batch)
        loss = float(self._plan.handle.runner.forward(score, flat, weights))
        return loss if math.isfinite(loss) else math.inf

    def _weights_at(self, step: int | None) -> Values:
        """Returns a checkpoint's trained weights and their EMA, or for None the live ones."""
        runner = self._plan.handle.bind()
        state = runner.state()
        average = {name: x for name, x in state.optimizer.items() if name.startswith(AVERAGE)}
        if step is None:
            return state.weights | average
        reader = Reader(self._plan.checkpointer.store, step)
        wanted = state.weights | (average if reader.has_average else {})
        shardings = named_arrays(runner.shardings)
        arrays = reader.read(reader.entries, named_arrays(wanted), shardings, {})
        weights = filled_with(arrays, wanted)
        if average and not reader.has_average:
            weights |= {name_of_average(name): widen(x) for name, x in weights.items()}
        return weights

    def _nonfinite_weights(self) -> set[str]:
        return set(nonfinite_among(self._plan.handle.bind().state().weights)) - self._masks

    def _spent(self) -> str:
        return f"rollback {len(self._recovery.rollbacks)} of {self._budget}"

    def _why_no_rollback(self) -> str:
        if self._budget and len(self._recovery.rollbacks) >= self._budget:
            return f"All {self._budget} rollbacks have been used."
        return "To go on by itself, fit needs Checkpoints with max_rollbacks, and a good one."
