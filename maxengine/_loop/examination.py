"""Answers whether the weights or the data are at fault, by scoring weights on known batches."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from maxengine._checkpoint.contents import named_arrays
from maxengine._checkpoint.errors import CheckpointDamaged
from maxengine._checkpoint.reading import Reader
from maxengine._checkpoint.store import Store
from maxengine._device import averaging
from maxengine._device import step as step_functions
from maxengine._device.graph import Values
from maxengine._host.reporting import warn
from maxengine._loop.health import Health, Witness
from maxengine._numerics.norm import widen

if TYPE_CHECKING:
    from maxengine._engine import Engine

_CHANGED = "Give this run a directory of its own."


class Verdict(NamedTuple):
    """Whether the weights are damaged, how that shows, and the checkpoint to go back to."""

    damaged: bool
    evidence: str = ""
    good: int | None = None


class _Score(NamedTuple):
    rise: float  # The least by which the loss has risen on batches that were ordinary.
    latest: float  # The loss on the batch that gave cause.


def examine(engine: "Engine", health: Health, store: Store | None, steps: Iterable[int]) -> Verdict:
    """Judges the engine's weights. `steps` are the checkpoints to compare them with."""
    runner, latest = engine._host, health.latest
    if latest is None:  # A subclass takes its steps out of sight.
        return Verdict(False)
    runner.bind(engine)
    state = runner.structure.names.replace(runner.values())
    # A loss may read the average as its target, and a ruined one would spoil every score.
    average = {n: x for n, x in state.optimizer.items() if n.startswith(averaging.PREFIX)}
    current = state.weights | average

    def score(values: Values) -> _Score:
        def loss_on(witness: Witness) -> float:
            loss = float(runner.forward(step_functions.score, witness.fetch(), values))
            return loss if math.isfinite(loss) else math.inf

        rises = [loss_on(witness) - witness.loss for witness in health.witnesses]
        return _Score(min(rises, default=math.nan), loss_on(latest))

    now = score(current)
    if now.rise <= health.margin and now.rise < math.inf:
        return Verdict(False)

    saved: dict[int, _Score] = {}
    for step in steps if store is not None else ():
        try:
            reader = Reader(store, step)  # type: ignore[arg-type]
            wanted = current if reader.has_average else state.weights
            entries = {n: reader.entries[n] for n in named_arrays(wanted) if n in reader.entries}
            loaded = reader.load(entries, wanted, runner.shardings, _CHANGED)
            if average and not reader.has_average:
                loaded |= {averaging.name_of_average(n): widen(x) for n, x in loaded.items()}
            saved[step] = score(loaded)
        except CheckpointDamaged as error:
            engine._saver.note_damaged(store, step)  # type: ignore[arg-type]
            warn(str(error))
    return _weigh(health, now, saved)


def _weigh(health: Health, now: _Score, saved: dict[int, _Score]) -> Verdict:
    # Weights that have adapted to new data do worse on old batches too. So compare on the new
    # batch, unless it is so corrupt that no weights can make sense of it.
    on_latest = any(score.latest < math.inf for score in saved.values())
    losses = {step: score.latest if on_latest else score.rise for step, score in saved.items()}
    mine, best = now.latest if on_latest else now.rise, min(losses.values(), default=math.inf)
    is_ordinary = best <= health.level * on_latest + health.margin
    margin = health.margin if is_ordinary else max(health.margin, abs(best))
    if best < math.inf and (mine == math.inf or mine > best + margin):
        # The latest that is about as good as the best, or that still knows the old batches.
        finite = {step: x for step, x in losses.items() if x < math.inf}
        good = max(
            s
            for s, x in finite.items()
            if x <= best + margin / 2 or saved[s].rise <= health.margin / 2
        )
        evidence = f"their loss is {mine:.4g} where that of step {good} is {losses[good]:.4g}"
        return Verdict(True, evidence if on_latest else _risen(now), good)
    if now.rise == math.inf:
        return Verdict(True, _risen(now))
    if not health.witnesses or health.asked or any(x.rise <= health.margin for x in saved.values()):
        return Verdict(False)
    # No checkpoint can say. Damage harms old and new batches about alike, and new data does not.
    return Verdict(now.rise / 3 < now.latest - health.level < now.rise * 3, _risen(now))


def _risen(score: _Score) -> str:
    change = f"has risen by {score.rise:.4g}" if score.rise < math.inf else "is not finite"
    return f"their loss on batches that they had learned {change}"
