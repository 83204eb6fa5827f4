"""How far training has got in the examples, and how that is saved."""

from typing import Any, NamedTuple, Self

from maxengine.pretrained.rl.schedule import Backlog


class Share(NamedTuple):
    """One process's share of the examples: `rows` in each run of `parts * rows`."""

    part: int
    parts: int
    rows: int

    def place_of(self, group: int) -> int:
        """Returns how many prompts, of all processes and epochs, come before this group's."""
        run, row = divmod(group, self.rows)
        return (run * self.parts + self.part) * self.rows + row


class Position(NamedTuple):
    """All that decides the next batch, apart from the weights.

    Attributes:
      batch: Its number, from which its key is made.
      step: The engine's, when the batch before was made.
      settled: How many prompts, from the first on, have all been trained on or refilled.
      ends_epoch: Whether the batch before has settled the last prompt of an epoch.
    """

    batch: int = 0
    backlog: Backlog = Backlog()
    step: int = 0
    settled: int = 0
    ends_epoch: bool = False

    @classmethod
    def at(cls, batch: int, share: Share) -> Self:
        """Returns the position after batches that have left nothing and refilled nothing."""
        drawn = batch * share.rows
        return cls(batch, Backlog(drawn), settled=drawn * share.parts)

    def is_told_by_its_batch(self, share: Share) -> bool:
        plain = self.at(self.batch, share)
        return (self.backlog, self.settled) == (plain.backlog, plain.settled)

    def get_state(self, share: Share, task: str) -> dict[str, Any]:
        """`task` describes all that the backlog's answers were written under."""
        return self._asdict() | {
            "backlog": tuple(self.backlog),
            "share": tuple(share),
            "task": task,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], share: Share, task: str) -> Self:
        """With another share of the examples, some prompts come again, and none is passed over."""
        backlog = Backlog(*state["backlog"])
        if state["share"] != share:
            backlog = Backlog(state["settled"] // (share.parts * share.rows) * share.rows)
        elif state["task"] != task:
            backlog = backlog.restarted()
        return cls._make(state[name] for name in cls._fields)._replace(backlog=backlog)
