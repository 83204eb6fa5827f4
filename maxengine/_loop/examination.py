"""Answers whether the weights or the data are at fault, by scoring weights on known batches."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from maxengine._checkpoint.checkpointer import Checkpointer
from maxengine._checkpoint.contents import named_arrays
from maxengine._checkpoint.errors import CheckpointDamaged
from maxengine._checkpoint.reading import Reader
from maxengine._device import step as step_functions
from maxengine._host.runner import Runner
from maxengine._loop.health import Health, Witness
from maxengine._numerics.norm import widen
from maxengine._runtime.arrays import place
from maxengine._runtime.graph import Values, is_key
from maxengine._runtime.log import warn
from maxengine._runtime.state import AVERAGE, UPDATES, name_of_average

_SUDDEN = 32  # Within this many steps, weights do not unlearn a batch by adapting to others.


class Verdict(NamedTuple):
    """Whether the weights are damaged, how that shows, and the checkpoint to go back to."""

    damaged: bool
    evidence: str = ""
    good: int | None = None


class _Score(NamedTuple):
    rise: float  # The least by which the loss has risen on batches that were ordinary.
    latest: float  # The loss on the batch that gave cause.


class Examination:
    """Judges the weights that a bound runner holds."""

    def __init__(self, runner: Runner, health: Health) -> None:
        self._runner, self._health, self._state = runner, health, runner.state()
        # A loss may read the average as its target, and a ruined one would spoil every score.
        self._average = {n: x for n, x in self._state.optimizer.items() if n.startswith(AVERAGE)}
        self._weights = self._state.weights | self._average

    def verdict(self, checkpointer: Checkpointer | None, steps: Iterable[int]) -> Verdict:
        """Compares the weights with their own past, and with the checkpoints at `steps`."""
        health = self._health
        latest = health.latest
        # A subclass may take its steps out of sight, and a callback may have changed the loss.
        if latest is None or latest.launch.batch is None:
            return Verdict(False)
        now = self._score(self._weights)
        if now.rise <= health.margin and now.rise < math.inf:
            return Verdict(False)
        saved: dict[int, _Score] = {}
        for step in steps:
            assert checkpointer is not None
            try:
                saved[step] = self._score(self._load(Reader(checkpointer.store, step)))
            except CheckpointDamaged as error:
                checkpointer.damaged.add(step)
                warn(str(error))
        return self._against_checkpoints(now, saved) or self._against_the_past(now, saved)

    def has_healed(self) -> bool:
        """Returns whether the weights know the batches from before the trouble again."""
        health = self._health
        if health.latest is None or health.latest.launch.batch is None:
            return False
        now = self._score(self._weights)
        return now.rise <= health.margin and now.latest < math.inf

    def _load(self, reader: Reader) -> Values:
        """Reads the trained weights alone, which take no more room than a step's gradients."""
        wanted = self._weights if reader.has_average else self._state.weights
        entries = {n: reader.entries[n] for n in named_arrays(wanted) if n in reader.entries}
        remedy = "Give this run a directory of its own."
        loaded = reader.load(entries, wanted, self._runner.shardings, remedy)
        if self._average and not reader.has_average:
            loaded |= {name_of_average(name): widen(x) for name, x in loaded.items()}
        return loaded

    def _score(self, weights: Values) -> _Score:
        health = self._health
        assert health.latest is not None
        rises = [self._loss(weights, each, each) - each.loss for each in health.witnesses]
        latest = self._loss(weights, health.latest, health.latest)
        return _Score(min(rises, default=math.nan), latest)

    def _loss(self, weights: Values, witness: Witness, moment: Witness) -> float:
        """Scores a witness's batch, with the clock and the coefficients as at `moment`.

        Under today's, a penalty that grows would look like damage.
        """
        runner, step = self._runner, moment.step - 1
        since = int(self._state.clock["step"]) - step
        counts = {"step": step, UPDATES: max(int(self._state.optimizer[UPDATES]) - since, 0)}
        clock = {name: place(np.int32(x), runner.shardings[name]) for name, x in counts.items()}
        scalars = {n: x for n, x in moment.launch.scalars.items() if n in self._state.statistics}
        batch = witness.launch.batch_at(witness.index)
        loss = float(runner.forward(step_functions.score, batch, weights | scalars | clock))
        return loss if math.isfinite(loss) else math.inf

    def _against_checkpoints(self, now: _Score, saved: dict[int, _Score]) -> Verdict | None:
        """Finds damage if some checkpoint does far better than the weights."""
        health = self._health
        # Weights that have adapted to new data do worse on old batches too. So compare on the new
        # batch, unless it is so corrupt that no weights can make sense of it.
        if any(score.latest < math.inf for score in saved.values()):
            mine, ordinary = now.latest, health.level + health.margin
            losses = {step: score.latest for step, score in saved.items()}
        else:
            mine, ordinary = now.rise, health.margin
            losses = {step: score.rise for step, score in saved.items()}
        losses = {step: loss for step, loss in losses.items() if loss < math.inf}
        if not losses:
            return None
        best, margin = min(losses.values()), health.margin
        if best > ordinary and mine < math.inf:
            # On strange data even untrained weights may do better, so they must by a wide gap.
            margin = max(margin, abs(best)) if health.witnesses else math.inf
        if mine < math.inf and mine <= best + margin:
            return None
        # The latest that is about as good as the best, or that still knows the old batches.
        good = max(
            step
            for step, loss in losses.items()
            if loss <= best + margin / 2 or saved[step].rise <= health.margin / 2
        )
        evidence = f"their loss is {now.latest:.4g} where that of step {good} is "
        return Verdict(True, evidence + f"{saved[good].latest:.4g}", good)

    def _against_the_past(self, now: _Score, saved: dict[int, _Score]) -> Verdict:
        """Where no checkpoint can say, finds a sudden harm to old and new batches alike."""
        health, evidence = self._health, "their loss on batches that they had learned"
        if now.rise == math.inf:
            return Verdict(True, f"{evidence} is not finite")
        if not health.witnesses or any(x.rise <= health.margin for x in saved.values()):
            return Verdict(False)
        witness, latest = health.witnesses[-1], health.latest
        assert latest is not None
        is_sudden = not health.asked and latest.step - witness.step <= _SUDDEN
        is_alike = now.rise / 3 < now.latest - health.level < now.rise * 3
        is_damaged = is_sudden and is_alike and not self._has_loss_moved(witness, latest)
        return Verdict(is_damaged, f"{evidence} has risen by {now.rise:.4g}")

    def _has_loss_moved(self, then: Witness, now: Witness) -> bool:
        """Returns whether the loss follows the clock, a coefficient, or a number in the batch."""
        if _numbers_in(then) != _numbers_in(now):
            return True
        return self._loss(self._weights, then, then) != self._loss(self._weights, then, now)


def _numbers_in(witness: Witness) -> list[float]:
    batch = witness.launch.batch_at(witness.index)
    assert batch is not None
    return [float(x) for x in batch.leaves if not np.ndim(x) and not is_key(x)]
