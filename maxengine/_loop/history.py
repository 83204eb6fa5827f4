"""The numbers of a run, kept on the host."""

import array
import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeAlias

import jax
import numpy as np

from maxengine._numerics.metrics import SkipReason, StepMetrics, html_table, to_host
from maxengine._numerics.norm import PyTree

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Row: TypeAlias = dict[str, PyTree]  # One step, as `StepMetrics.to_dict` gives it.

_DTYPES = {"step": np.int64, "skipped": np.bool_, "skip_reason": np.int64}
_FIELDS = ("step", "loss", "grad_norm", "clip_scale", "weight", "skipped", "skip_reason")


def split_steps(metrics: StepMetrics) -> list[StepMetrics]:
    """Waits for the metrics of `train_steps`, and returns those of each step, on the host."""
    leaves, treedef = jax.tree.flatten(metrics)
    columns = [to_host(x) for x in leaves]
    return [jax.tree.unflatten(treedef, step) for step in zip(*columns, strict=True)]


class History:
    """The metrics of a run, by name. `history["loss"]` is an array with one entry per step.

    A key that only some steps have, such as "eval/loss", is NaN at the others.

    It is what `fit` returns, or is made from the results of `train_step` or `train_steps`.

    >>> history = History(engine.train_steps(jnp.stack([batch] * 2)))
    >>> (history + History([engine.train_step(batch)]))["step"].tolist()
    [1, 2, 3]

    Attributes:
      clip_norm: The threshold that `plot` draws. If None, it is read off the clipped steps.
      preempted: Whether SIGTERM stopped `fit` before its end.
    """

    def __init__(
        self, metrics: Iterable[StepMetrics] | StepMetrics = (), *, clip_norm: float | None = None
    ) -> None:
        self.clip_norm, self.preempted = clip_norm, False
        self._length = 0
        self._scalars = {name: array.array("d") for name in _FIELDS}
        self._arrays: dict[str, dict[int, np.ndarray]] = {}
        for each in [metrics] if isinstance(metrics, StepMetrics) else metrics:
            if not isinstance(each, StepMetrics) or np.ndim(each.loss) > 1:
                raise TypeError(
                    f"History got a {type(each).__name__} that is not one run's StepMetrics. "
                    "Pass a list of what train_step or train_steps returned."
                )
            for step in split_steps(each) if np.ndim(each.loss) else [each]:
                self._append(step.to_dict())

    def _amend(self, row: Row) -> None:
        """Adds keys to the last step."""
        self._length -= 1
        self._append(row)

    def _append(self, row: Row) -> None:
        for name, value in row.items():
            if isinstance(value, np.ndarray):
                self._arrays.setdefault(name, {})[self._length] = value
            else:
                if (column := self._scalars.get(name)) is None:
                    column = self._scalars[name] = array.array("d")
                if len(column) != self._length:  # The last steps lacked it, or were interrupted.
                    column[self._length :] = array.array(
                        "d", [np.nan] * (self._length - len(column))
                    )
                column.append(value)
        self._length += 1

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*self._scalars, *self._arrays]))

    def _padded(self, name: str) -> np.ndarray:
        values = np.full(self._length, np.nan)
        known = self._scalars.get(name, ())[: self._length]
        values[: len(known)] = known
        return values

    def __getitem__(self, name: str) -> np.ndarray:
        if name in self._scalars:
            return self._padded(name).astype(_DTYPES.get(name, np.float64))
        if name not in self._arrays:
            raise KeyError(f"{name!r} is not in this history, which has {list(self)}.")
        rows = [self._arrays[name].get(index) for index in range(self._length)]
        if len({getattr(row, "shape", None) for row in rows}) == 1:
            return np.array(rows)
        return np.fromiter(rows, object)

    def to_dict(self) -> dict[str, np.ndarray]:
        """Returns one-dimensional columns of equal length, as `pandas.DataFrame` takes them."""
        columns = {name: self[name] for name in self}
        return {name: np.fromiter(x, object) if x.ndim > 1 else x for name, x in columns.items()}

    def __add__(self, later: "History") -> "History":
        """Joins two histories, such as those of two calls of `fit`."""
        if not isinstance(later, History):
            return NotImplemented
        joined = History(clip_norm=later.clip_norm if len(later) else self.clip_norm)
        joined.preempted, joined._length = later.preempted, len(self) + len(later)
        for name in self._scalars | later._scalars:
            joined._scalars[name] = array.array(
                "d", np.concatenate([self._padded(name), later._padded(name)])
            )
        for name in self._arrays | later._arrays:
            moved = {len(self) + index: x for index, x in later._arrays.get(name, {}).items()}
            joined._arrays[name] = self._arrays.get(name, {}) | moved
        return joined

    def plot(
        self, *keys: str, axes: "Axes | Sequence[Axes] | None" = None, label: str | None = None
    ) -> "Figure":
        """Draws the run with matplotlib. Skipped steps are left out of the curves.

        >>> first, second = (engine.fit([batch] * 5, progress=False) for _ in range(2))
        >>> figure = first.plot("loss", label="first")
        >>> len(second.plot("loss", axes=figure.axes, label="second").axes[0].lines)
        2

        Args:
          *keys: What to draw. By default the losses, the gradient norm, its limit and the skips.
          axes: Where to draw them: one for each key, or one for all. By default a new figure's.
          label: The run's name in the legend.

        Returns:
          The figure.
        """
        from maxengine._loop.plot import plot_run

        for key in keys:
            if self[key].ndim > 1 or key not in self._scalars:
                raise ValueError(
                    f"{key!r} has an array at each step. Plot a key that has a number."
                )
        given = None if axes is None else list(np.array(axes, object).ravel())
        columns = {name: self[name] for name in self._scalars}
        return plot_run(columns, keys, given, label, self.clip_norm)

    def _summary(self) -> dict[str, str]:
        reasons = collections.Counter(self["skip_reason"].tolist())
        skips = [f"{reasons[r]} {r.name}" for r in SkipReason if r and reasons[r]]
        lines = {"steps": f"{len(self):,}", "skipped": ", ".join(skips) or "none"}
        for name in self._scalars:
            if name == "loss" or name not in (*_FIELDS, "steps_per_second", "throughput"):
                counts = name.startswith("eval/") or ~self["skipped"]
                finite = self[name][np.isfinite(self[name]) & counts]
                lines[name] = f"{finite[0]:.4g} to {finite[-1]:.4g}" if finite.size else "none"
        return lines

    def __repr__(self) -> str:
        return f"History({'; '.join(map(': '.join, self._summary().items()))})"

    def _repr_html_(self) -> str:
        return html_table("History", self._summary())
