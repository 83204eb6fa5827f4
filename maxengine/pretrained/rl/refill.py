"""Replaces the groups whose rewards are all equal by further prompts, as DAPO does."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from maxengine._sharding.processes import gather
from maxengine.pretrained.rl.answers import Episode
from maxengine.pretrained.rl.batches import Arrays, advantages_of

REFILLS = 3  # The most times that one row of a batch is replaced.


class Scored(NamedTuple):
    """A group's answers, and each of their rewards by its field's name."""

    episodes: list[Episode]
    scores: Arrays


def refilled(take: Callable[[int], list[Scored]], rows: int, refills: int) -> list[list[Scored]]:
    """Returns each row's groups, of which the last is the one to train on."""
    tries = [[group] for group in take(rows)]
    for _ in range(refills):
        teaches = advantages_of(np.stack([x[-1].scores["rewards"] for x in tries]), True).any(
            axis=1
        )
        idle = np.flatnonzero(~teaches)
        if not any(gather(len(idle))):
            break
        for row, group in zip(idle, take(len(idle)), strict=True):
            tries[row].append(group)
    return tries


def fields_of_replaced(tries: list[list[Scored]]) -> Arrays:
    """Returns how many groups each row has replaced, and their rewards, which NaN fills up."""
    fields: Arrays = {"refilled": np.array([len(groups) - 1 for groups in tries], np.int32)}
    for name, first in tries[0][0].scores.items():
        rewards = np.full((len(tries), REFILLS, len(first)), np.nan, np.float32)
        for row, groups in enumerate(tries):
            for index, group in enumerate(groups[:-1]):
                rewards[row, index] = group.scores[name]
        fields[f"refilled/{name}"] = rewards.reshape(len(tries), -1)
    return fields


def why_nothing_differs(tries: list[list[Scored]]) -> str:
    rewards = np.array([group.scores["rewards"] for groups in tries for group in groups])
    known = rewards[np.isfinite(rewards)]
    found = f"from {known.min():.3g} to {known.max():.3g}" if known.size else "all None"
    return (
        f"In each of {len(rewards)} groups, all answers had the same reward ({found}), so this "
        "step is skipped. The task is too easy or too hard for the model. Give it other examples, "
        "a reward with partial credit, or a larger n. Later such steps are not logged."
    )
