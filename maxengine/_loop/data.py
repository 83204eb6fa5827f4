"""The position in a stream of batches, and how to return to it."""

import base64
import itertools
from collections.abc import Iterable
from typing import Any

import jax

from maxengine._host.processes import gather
from maxengine._host.reporting import warn

END = object()


class Cursor:
    """An iterator over batches that counts them."""

    def __init__(self, batches: Iterable[Any]) -> None:
        self.iterator: Any = iter(batches)
        self.position = 0
        self._resumed_at: int | None = None
        self._stateful = hasattr(self.iterator, "get_state") and hasattr(self.iterator, "set_state")

    def next(self) -> Any:
        """Returns the next batch, or `END`."""
        batch = next(self.iterator, END)
        if batch is END and self.position == self._resumed_at:
            warn(
                f"The checkpoint had used {self.position} batches, and the data has no more, so "
                "nothing is left to train on. For several epochs, chain them in one call of fit."
            )
        self.position += batch is not END
        return batch

    def tell(self) -> dict[str, Any]:
        """Returns the position as JSON, with the iterator's own state in each process."""
        if not self._stateful:
            return {"position": self.position}
        state = self.iterator.get_state()
        encoded = {"base64": base64.b64encode(state).decode()} if isinstance(state, bytes) else None
        return {"position": self.position, "states": gather(encoded or {"json": state})}

    def seek(self, saved: dict[str, Any]) -> None:
        """Moves a new cursor to where `tell` was called."""
        self.position = self._resumed_at = saved["position"]
        states = saved.get("states", ())
        if self._stateful and len(states) == jax.process_count():
            state = states[jax.process_index()]
            self.iterator.set_state(
                base64.b64decode(state["base64"]) if "base64" in state else state["json"]
            )
            return
        for _ in itertools.islice(self.iterator, self.position):
            pass
