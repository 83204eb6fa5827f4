"""Writes a run as a short table of text."""

import numpy as np

from maxengine._history.record import Record, counts_when_skipped, main_metric

_SPANS = 6


def counted(record: Record, name: str) -> np.ndarray:
    """Returns a column, with NaN at the skipped steps if it means nothing there."""
    values = record.column(name)
    if counts_when_skipped(name, record.scalars):
        return values
    return np.where(record.column("skipped") == 0, values, np.nan)


def table_of(record: Record, names: list[str]) -> list[str]:
    """Returns a line for each name, with its mean in each span. Evaluations come last.

    A column that has no value in any span is left out.
    """
    spans = np.array_split(np.arange(record.length), min(_SPANS, record.length))
    ends = (record.column("step")[span[[0, -1]]].astype(int) for span in spans)
    rows = [["step", *(f"{x}" if x == y else f"{x}-{y}" for x, y in ends)]]
    main = main_metric(record.scalars)
    for name in sorted(names, key=lambda x: (x.startswith("eval/"), main not in x)):
        values = counted(record, name)
        known = (values[span][np.isfinite(values[span])] for span in spans)
        if any(cells := [f"{x.mean():.4g}" if x.size else "" for x in known]):
            rows.append([name, *cells])
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ([name.ljust(first), *map(str.rjust, cells, widths)] for name, *cells in rows)
    return ["  ".join(line).rstrip() for line in lines]
