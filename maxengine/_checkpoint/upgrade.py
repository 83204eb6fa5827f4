"""Fits a checkpoint to an engine whose own state has changed since it was written.

The user's state must match a checkpoint exactly. The guards' memory need not: a later release has
more guards, and turning one on or off is a usual way to resume a run.
"""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from maxengine._device.graph import Values

Entries = dict[str, dict[str, Any]]  # What a manifest says of each array, by its name.


def load_upgraded(
    entries: Entries,
    values: Values,
    memories: Iterable[Values],
    load: Callable[[Entries, Values], Values],
) -> tuple[Values, list[str]]:
    """Returns the restored `values`, and the names of saved arrays that had to start afresh.

    Args:
      entries: The checkpoint's arrays.
      values: The engine's arrays.
      memories: The initial memory of each guard. One is restored whole or starts afresh whole.
      load: Reads the given entries into arrays like the given values.
    """
    fresh: Values = {}
    for memory in memories:
        if any(entries.get(n, {}).get("shape") != list(x.shape) for n, x in memory.items()):
            fresh |= memory
    wanted = {name: x for name, x in values.items() if name not in fresh}
    usable = {n: e for n, e in entries.items() if n in wanted or not n.startswith("skip_state.")}

    # Reasons are only ever appended, so older counts are a prefix of today's.
    counts, known = values["skip_state.counts"], entries["skip_state.counts"]["shape"][0]
    if known < counts.shape[0]:
        wanted["skip_state.counts"] = jax.ShapeDtypeStruct((known,), counts.dtype)
    loaded = load(usable, wanted)
    loaded["skip_state.counts"] = np.pad(loaded["skip_state.counts"], (0, counts.shape[0] - known))
    return loaded | fresh, [name for name in fresh if name in entries]
