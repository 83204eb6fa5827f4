"""A run as a live process has it, from one call of `fit` to the next."""

import dataclasses
import weakref
from collections.abc import Callable

import jax

from maxengine._checkpoint.checkpointer import Checkpointer
from maxengine._checkpoint.reading import available_steps
from maxengine._core import Core
from maxengine._loop.cursor import Cursor
from maxengine._loop.history import History
from maxengine._loop.journal import Journal, file_name
from maxengine._loop.roster import Roster
from maxengine._loop.run_state import RunState
from maxengine._numerics.norm import PyTree
from maxengine._runtime.log import warn


class Run:
    """Its saved `state`, and what cannot be saved.

    Attributes:
      checkpointer: That of its directory, if it has one.
      roster: The callbacks of the latest call.
      has_returned: Whether a call of this process has come to its end.
      was_replayed: Whether the last call was a replay, so that the next restores again.
      overrides: The settings in which the script differs, to be set after each such restore.
      catch_up: While `fit` runs, reads the steps in flight into the record.
    """

    def __init__(self, state: RunState, checkpointer: Checkpointer | None, cursor: Cursor) -> None:
        self.state, self.checkpointer, self.cursor = state, checkpointer, cursor
        self.roster = Roster([])
        self.journal = Journal()
        self.has_returned = self.was_replayed = False
        self.overrides: dict[str, float] = {}
        self.catch_up: Callable[[], None] | None = None
        self._arrays: dict[str, list[weakref.ref]] = {}

    def describe(self) -> PyTree:
        """Returns the run as JSON, for any save into its directory."""
        assert self.checkpointer is not None
        if self.was_replayed:
            warn(
                f"Nothing was saved in {self.checkpointer.store.root}: the last fit was a replay, "
                "and the run there has gone further. Save in another directory."
            )
            return None
        if self.catch_up is not None:
            self.catch_up()
        self.cursor.bookmark()
        self.state.callbacks |= self.roster.states()
        file = self.journal.take()
        if file is not None:
            self.checkpointer.files[file_name(self.state.record_files)] = file
            self.state.record_files += 1
        return self.state.as_json()

    def steps_to_go_back_to(self) -> list[int]:
        """Leaves out interim checkpoints, or the result would depend on where the run was cut."""
        checkpointer = self.checkpointer
        if checkpointer is None:
            return []
        unusable = checkpointer.interim | checkpointer.damaged
        steps = available_steps(checkpointer.store)
        return [step for step in steps if step >= self.state.edited and step not in unusable]

    def note_arrays(self, engine: Core) -> None:
        """Remembers which arrays the engine holds, and keeps none of them alive."""
        self._arrays = {name: list(map(weakref.ref, x)) for name, x in _arrays_of(engine).items()}

    def edits(self, engine: Core) -> set[str]:
        """Returns the names of the leaves that hold other arrays than at `note_arrays`."""
        return {
            name
            for name, arrays in _arrays_of(engine).items()
            if list(map(id, arrays)) != [id(ref()) for ref in self._arrays.get(name, ())]
        }


def _arrays_of(engine: Core) -> dict[str, list[PyTree]]:
    engine._host.bind(engine)
    return {name: jax.tree.leaves(x) for name, x in engine._host.graph.values().items()}


@dataclasses.dataclass
class Session:
    """What an engine remembers of its last call of `fit`."""

    run: Run | None = None
    history: History | None = None
