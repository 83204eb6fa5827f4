"""Decides which groups are started, and which of them make up the next batch.

A group is a prompt and its answers. Each process numbers its groups from 0, in the order of their
prompts. Under `max_lag`, more are started than a batch takes, and the rest go on in the next one.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from maxengine.pretrained.rl.answering import Writing
from maxengine.pretrained.rl.answers import Episode


@dataclasses.dataclass(eq=False)
class Group:
    """A prompt's answers.

    Attributes:
      epoch: The pass over the examples that its prompt belongs to.
      age: How many batches have been made since it was started.
    """

    number: int
    epoch: int
    episodes: list[Episode]
    age: int = 0

    @property
    def is_complete(self) -> bool:
        return all(x.is_complete for x in self.episodes)


class Backlog(NamedTuple):
    """What one batch leaves to the next, as plain data.

    Attributes:
      drawn: How many groups have been numbered.
      postponed: The numbers of those that have yet to start, in order.
      started: For each of the others that no batch has taken, its number, age and answers.
    """

    drawn: int = 0
    postponed: tuple[int, ...] = ()
    started: tuple[tuple[int, int, list[dict[str, Any]]], ...] = ()

    @property
    def first(self) -> int:
        """The number of the oldest group that no batch has taken."""
        return min([self.drawn, *self.postponed, *(x[0] for x in self.started)])

    def restarted(self) -> "Backlog":
        """Returns the same prompts, without what has been written for them."""
        return Backlog(self.drawn, (*(x[0] for x in self.started), *self.postponed))


class Schedule:
    """Takes one batch's groups from a backlog, which it leaves as it is.

    Args:
      new_group: Returns the group of a number, with empty answers.
      rows: The groups in a batch.
    """

    def __init__(
        self,
        backlog: Backlog,
        new_group: Callable[[int], Group],
        writing: Writing,
        rows: int,
        max_lag: int,
    ) -> None:
        self._new_group, self._writing, self._rows, self._max_lag = (
            new_group,
            writing,
            rows,
            max_lag,
        )
        self._drawn, self._postponed = backlog.drawn, list(backlog.postponed)
        self._groups: list[Group] = []
        for number, age, states in backlog.started:
            prompt = (group := new_group(number)).episodes[0].prompt
            group.age, group.episodes = age, [Episode.from_state(prompt, x) for x in states]
            self._start(group)

    def take(self, count: int) -> list[Group]:
        """Samples until `count` groups can be taken. Later calls of one batch may ask for fewer."""
        while len(self._groups) < count + self._max_lag * self._rows:
            if not self._postponed:
                self._postponed.append(self._drawn)
                self._drawn += 1
            self._start(self._new_group(self._postponed.pop(0)))
        self._writing.write_until(lambda: self._choose(count) is not None)
        chosen = self._choose(count) or []
        self._groups = [group for group in self._groups if group not in chosen]
        return chosen

    def backlog(self) -> Backlog:
        """Returns what is left for the next batch, whose weights will be newer."""
        self._writing.join_all()
        while self._groups and not any(x.draft.tokens for x in self._groups[-1].episodes):
            self._postponed.insert(0, self._groups.pop().number)
        started = []
        for group in self._groups:
            for episode in group.episodes:
                episode.total_lag += sum(episode.draft.is_sampled)
            started.append((group.number, group.age + 1, [x.get_state() for x in group.episodes]))
        return Backlog(self._drawn, tuple(self._postponed), tuple(started))

    def _start(self, group: Group) -> None:
        self._groups.append(group)
        self._writing.add(group.episodes)

    def _choose(self, count: int) -> list[Group] | None:
        """Returns the oldest complete groups, or None if the batch has to wait for others.

        It waits rather than take a group from a later epoch than an incomplete one's. It also waits
        unless the next batches can take all the rest, oldest first, before any is over `max_lag`.
        """
        chosen, rest = list[Group](), list[Group]()
        for group in self._groups:
            is_due = len(chosen) < count and not (rest and rest[0].epoch < group.epoch)
            (chosen if is_due and group.is_complete else rest).append(group)
        lags = (group.age + 1 + index // self._rows for index, group in enumerate(rest))
        return chosen if len(chosen) == count and max(lags, default=0) <= self._max_lag else None
