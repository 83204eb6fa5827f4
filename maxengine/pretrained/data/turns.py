"""Follows how a template's text changes from each answer of a conversation to the next.

Most templates only add to it. Some rewrite earlier turns, as by dropping their reasoning, and the
next answer then starts a new row, which shares the text before the change with the last one.

Writing the whole conversation for every answer would take quadratic time. So most answers are
written after only the messages just before them, and the result is checked against the whole
conversation at doubling intervals and at its end. If that fails, all are written in full.
"""

import bisect
import contextlib
import itertools
from collections.abc import Callable
from typing import NamedTuple

from maxengine.pretrained.data.messages import Message

_FEW_ANSWERS = 8  # These are always written in full.


class Turn(NamedTuple):
    """An answer with its end token, the text before it, and what the template writes after it."""

    before: str
    answer: str
    rest: str


class Draft(NamedTuple):
    """A row of text.

    Attributes:
      parts: Context and answers by turns.
      shared: If it is 3, the text before the previous row's third end token starts this row too,
        and `parts` begins with that token. If it is 0, `parts` has the whole row.
    """

    parts: list[str]
    shared: int


def rows_of(
    messages: list[Message],
    answers: list[int],
    write: Callable[[list[Message]], Turn],
    end: str,
    shares: bool,
) -> list[Draft]:
    """Returns the rows in which each answer follows the text that it is given at inference.

    Args:
      answers: The indices of the messages that are learned.
      write: Writes the last of some messages after the others.
      end: The token that ends a turn, at which texts are compared and cut.
      shares: Whether a row may leave out the text that it shares with the row before it.
    """
    if len(answers) == 1:  # Most examples have one, and nothing to compare it with.
        return [Draft(list(write(messages[: answers[0] + 1])), 0)]
    users = [index for index, message in enumerate(messages) if message["role"] == "user"]

    def follow(takes_shortcuts: bool) -> list[Draft] | None:
        text = _Text(end)
        for number, index in enumerate(answers):
            is_checked = number < _FEW_ANSWERS or number.bit_count() == 1 or index == answers[-1]
            if takes_shortcuts and users and not is_checked:
                earlier = _recent(messages, users, *answers[number - 2 : number + 1])
                later = [*earlier, *messages[answers[number - 1] + 1 : index + 1]]
                with contextlib.suppress(ValueError):  # These may make no sense without the others.
                    if text.add(write(later), after=write(earlier)):
                        continue
            if not (text.is_exact or text.equals(write(messages[: answers[number - 1] + 1]))):
                return None
            text.add(write(messages[: index + 1]))
        return text.rows

    rows = follow(takes_shortcuts=True)
    # Whole rows hold quadratic text anyway, so shortcuts would save little there.
    if rows is None or (rows[1:] and not shares and len(answers) > _FEW_ANSWERS):
        rows = follow(takes_shortcuts=False)
    assert rows is not None
    return rows if shares else _written_out(rows, end)


def _recent(
    messages: list[Message], users: list[int], before_last: int, last: int, answer: int
) -> list[Message]:
    """Returns the messages up to the `last` answer that decide how the next `answer` is written.

    A user's message may change all since the one before it. A tool's result changes only the last
    answer, so a long loop of calls is left out.
    """
    count = bisect.bisect(users, last)
    query, earlier_query = (users[max(count - back, 0)] for back in (1, 2))
    if count and count == bisect.bisect(users, answer) and query < before_last:
        start, kept = query, [query, *range(before_last, last + 1)]
    else:
        start = min(earlier_query, last)
        kept = list(range(start, last + 1))
    # The first question stays, with an answer. Qwen's later "questions" may all be tools' results.
    opening = [*range(users[0] + 1), start - 1] if start > users[0] + 1 else range(start)
    return [messages[index] for index in (*opening, *kept)]


class _Text:
    """The rows so far, and the text up to the latest answer, in pieces between its end tokens."""

    def __init__(self, end: str) -> None:
        self.rows: list[Draft] = []
        self.is_exact = True
        self._end, self._pieces = end, [""]

    def equals(self, turn: Turn) -> bool:
        return self._end.join(self._pieces) == turn.before + turn.answer

    def add(self, turn: Turn, after: Turn | None = None) -> bool:
        """Adds the next answer, and returns whether it could.

        Args:
          after: If `turn` was written in a shortened conversation, the previous turn there. What
            changed between the two is applied to the whole text, if that has the same ending.
        """
        end, pieces = self._end, self._pieces
        old_text = end.join(pieces) if after is None else after.before + after.answer
        old, new = old_text.split(end), turn.before.split(end)
        goes_on = bool(self.rows) and turn.before.startswith(old_text)
        pairs = zip(old[:-1], new[:-1], strict=False)
        same = sum(1 for _ in itertools.takewhile(lambda x: x[0] == x[1], pairs))
        dropped = 1 if goes_on else len(old) - same
        if after is not None and not (same and pieces[-dropped - 1 :] == old[-dropped - 1 :]):
            return False
        if goes_on:
            added = turn.before[len(old_text) :]
            self.rows[-1].parts[-1:] = added, turn.answer, turn.rest
            pieces[-1:] = (pieces[-1] + added + turn.answer).split(end)
        else:
            shared, before = len(pieces) - dropped, end.join(new[same:])
            self.rows.append(Draft([end * bool(shared) + before, turn.answer, turn.rest], shared))
            pieces[shared:] = (before + turn.answer).split(end)
        self.is_exact = after is None
        return True


def _written_out(rows: list[Draft], end: str) -> list[Draft]:
    """Returns the rows with their own copies of the text that they share."""
    whole: list[Draft] = []
    for (first, *others), shared in rows:
        start = end.join("".join(whole[-1].parts).split(end)[:shared]) if shared else ""
        whole.append(Draft([start + first, *others], 0))
    return whole
