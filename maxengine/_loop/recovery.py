"""Decides what a run does about damaged weights or a stall. The loop acts on it."""

from typing import NamedTuple

from maxengine._core import Core
from maxengine._host.reporting import TrainingStalled
from maxengine._loop.examination import Examination, Verdict
from maxengine._loop.plan import Plan
from maxengine._loop.run import Run

_GRACE = 100  # Steps in which damage that cannot be rolled back may heal, before the run is ended.


class Decision(NamedTuple):
    """To go on, to go back to the step `back_to`, or to stop with `error`.

    Attributes:
      kind, message: The event to record, if any.
    """

    kind: str = ""
    message: str = ""
    back_to: int | None = None
    error: TrainingStalled | None = None


class Recovery:
    def __init__(self, engine: Core, run: Run, plan: Plan) -> None:
        self._engine, self._run, self._state = engine, run, run.state
        self._budget = plan.checkpoints.max_rollbacks if plan.checkpoints else 0
        self._raises = plan.on_damage == "raise"

    @property
    def _has_budget(self) -> bool:
        return len(self._state.rollbacks) < self._budget

    def reconsider(self) -> None:
        """Lets a known damage be questioned again, if there is now a budget to undo it."""
        if self._has_budget and self._state.good is not None:
            self._state.health.reopen()

    def after_high_losses(self, step: int) -> Decision:
        verdict = self._examine(step, step)
        if not verdict.damaged:
            return Decision()
        trouble = f"By step {step} the weights are damaged: {verdict.evidence}."
        if rollback := self._roll_back(trouble, step):
            return rollback
        if self._raises and verdict.good is None:
            # Harder data can jolt sound weights too. Only time tells, so nothing is said yet.
            return Decision()
        return Decision("damage", f"{trouble} {self._advice()}")

    def after_stall(self, stall: TrainingStalled) -> Decision:
        trouble = (
            f"Training stalled at step {stall.step}, with no update since step {stall.last_update}."
        )
        if self._examine(stall.last_update, stall.step).damaged:
            stall.add_note(f"The weights are damaged. {self._advice()}")
            stop = Decision("damage", f"{trouble} The weights are damaged.", error=stall)
            return self._roll_back(trouble, stall.last_update) or stop
        trouble += " The weights are sound, so the data is at fault."
        if not self._has_budget:
            stall.add_note(f"The weights are sound, so the data is at fault. {self._budget_note()}")
            return Decision("stop", trouble, error=stall)
        self._state.rollbacks.append([-1, stall.step])
        return Decision("skip", f"{trouble} Keeping them and going on ({self._spent()}).")

    def after_nonfinite(self, step: int, cause: str) -> Decision:
        """Deals with weights that hold NaN or Inf, whatever their loss is."""
        verdict = self._examine(step, step)
        self._state.health.note_answer(step, damaged=True)
        if not verdict.damaged:
            self._state.good = self._last_vouched(self._candidates(step))
        trouble = f"By step {step} the weights are damaged: {cause}."
        return self._roll_back(trouble, step) or self._stop(trouble, step)

    def on_lasting_damage(self, step: int, *, is_end: bool) -> Decision:
        """Ends a run whose damage has not healed."""
        health = self._state.health
        if health.damaged_at is None or not (is_end or step >= health.damaged_at + _GRACE):
            return Decision()
        trouble = f"The run ends with weights that were damaged by step {health.damaged_at}."
        is_finite = not health.recent or health.recent[-1] < float("inf")
        if (self._raises or is_end) and self._examination().has_healed():
            health.start_afresh(step)  # The losses are high because the data is harder.
            return Decision()
        if self._raises or (is_end and not is_finite):
            return self._stop(trouble, step)
        return Decision("damage", f"{trouble} {self._advice()}") if is_end else Decision()

    def _stop(self, trouble: str, step: int) -> Decision:
        last_update = int(self._engine.skip_state.last_update[...])
        message = f"{trouble} {self._advice()}"
        error = TrainingStalled(message, step=step, last_update=last_update)
        return Decision("damage", message, error=error)

    def _roll_back(self, trouble: str, onset: int) -> Decision | None:
        state = self._state
        if state.good is None or not self._has_budget:
            return None
        furthest = max([onset, *(earlier for earlier, _ in state.rollbacks)])
        state.rollbacks.append([furthest, state.good])
        message = f"{trouble} Rolled back to step {state.good}, and going on ({self._spent()})."
        return Decision("rollback", message, back_to=state.good)

    def _candidates(self, onset: int) -> list[int]:
        """Returns the checkpoints that may be from before a trouble that began at `onset`."""
        steps, rollbacks = self._run.steps_to_go_back_to(), self._state.rollbacks
        before = onset
        # A trouble that is back before the run has passed it may have a cause further back.
        if rollbacks and onset <= rollbacks[-1][0]:
            before = min(onset, rollbacks[-1][1])
        # With nothing further back, the oldest is worth another try on new data.
        return [x for x in steps if x < before] or [x for x in steps[:1] if x <= onset]

    def _last_vouched(self, steps: list[int]) -> int | None:
        return max((x for x in steps if x <= self._state.health.vouched), default=None)

    def _examination(self) -> Examination:
        self._engine._host.bind(self._engine)
        return Examination(self._engine._host, self._state.health)

    def _examine(self, onset: int, step: int) -> Verdict:
        """Judges the weights, given a trouble that began at `onset` and showed at `step`."""
        health, candidates = self._state.health, self._candidates(onset)
        vouched = [x for x in candidates if x <= health.vouched]
        worth_scoring = vouched[-2:] + candidates[len(vouched) :]
        verdict = self._examination().verdict(self._run.checkpointer, worth_scoring)
        health.note_answer(step, verdict.damaged)
        if verdict.damaged and verdict.good is not None:
            self._state.good = verdict.good
        elif verdict.damaged:
            self._state.good = self._last_vouched(self._candidates(onset))
        return verdict

    def _advice(self) -> str:
        """Says what to do about damaged weights that were not rolled back."""
        checkpointer, good = self._run.checkpointer, self._state.good
        advice = "To have such damage undone, pass Checkpoints to fit."
        if checkpointer is not None and good is None:
            advice = f"{checkpointer.store.root} has no whole checkpoint from before that."
        elif checkpointer is not None:
            fork = f"Checkpoints(..., fork_from='{checkpointer.store.path(good or 0)}')"
            advice = f"Step {good} is from before that, and is kept: go on from it with {fork}."
            advice += f" {self._budget_note()}"
        if self._raises:
            advice += " If the loss is meant to rise, pass on_damage='warn'."
        return advice

    def _spent(self) -> str:
        return f"rollback {len(self._state.rollbacks)} of {self._budget}"

    def _budget_note(self) -> str:
        if self._budget:
            return f"All {self._budget} rollbacks have been used."
        return "With Checkpoints and max_rollbacks above 0, fit would go on by itself."
