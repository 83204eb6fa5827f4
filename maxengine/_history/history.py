"""The numbers and the events of a run, kept on the host."""

import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Self

import jax
import numpy as np

from maxengine._checkpoint.errors import CheckpointError
from maxengine._checkpoint.reading import latest_manifest
from maxengine._checkpoint.store import PathLike, Store
from maxengine._history.record import Event, Record, read_record
from maxengine._history.table import counted, table_of
from maxengine._numerics.checks import whole_number
from maxengine._numerics.metrics import SkipReason, StepMetrics, html_table, to_host

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_DTYPES = {"step": np.int64, "skipped": np.bool_, "skip_reason": np.int64, "epoch": np.int64}
_FIELDS = ("step", "loss", "grad_norm", "clip_scale", "weight", "skipped", "skip_reason")
_SPEEDS = "steps_per_second", "throughput", "flops_per_second", "mfu"
_UNSUMMARISED = {*_FIELDS, "epoch", *_SPEEDS} - {"loss"}
_EVENTS_SHOWN = 10


def unstack(metrics: StepMetrics, axis: int = 0) -> list[StepMetrics]:
    """Waits for metrics that are stacked along `axis`, and returns each, on the host."""
    leaves, treedef = jax.tree.flatten(metrics)
    columns = [np.moveaxis(to_host(x), axis, 0) for x in leaves]
    return [jax.tree.unflatten(treedef, each) for each in zip(*columns, strict=True)]


def _by_engine(metrics: StepMetrics) -> list[list[StepMetrics]]:
    """Returns each engine's steps. An axis along which `step` does not rise is one of engines."""
    if not np.ndim(metrics.step):
        return [[metrics]]
    steps = to_host(metrics.step)
    across = [a for a in range(steps.ndim) if not (np.diff(steps, axis=a) > 0).all()]
    if steps.ndim == 1 and not across:
        return [unstack(metrics)]
    parts = unstack(metrics, across[0] if across else 0)
    return [own for part in parts for own in _by_engine(part)]


class History:
    """The metrics of a run, by name. `history["loss"]` is an array with one entry per step.

    A key that only some steps have, such as "eval/loss", is NaN at the others.

    It is what `fit` returns and what `load` reads, or is made from the results of `train_step`
    or `train_steps`. For vmapped engines, each column has a second axis, of the engines.

    >>> history = History(engine.train_steps(jnp.stack([batch] * 2)))
    >>> (history + History([engine.train_step(batch)]))["step"].tolist()
    [1, 2, 3]

    Attributes:
      clip_norm: The threshold that `plot` draws. If None, it is read off the clipped steps.
    """

    def __init__(
        self, metrics: Iterable[StepMetrics] | StepMetrics = (), *, clip_norm: float | None = None
    ) -> None:
        self.clip_norm = clip_norm
        self._records = [Record()]  # One for each engine.
        for each in [metrics] if isinstance(metrics, StepMetrics) else metrics:
            if not isinstance(each, StepMetrics):
                raise TypeError(
                    f"History got a {type(each).__name__}, which is not StepMetrics. "
                    "Pass a list of what train_step or train_steps returned."
                )
            engines = _by_engine(each)
            self._make_room_for(len(engines))
            for record, steps in zip(self._records, engines, strict=True):
                for step in steps:
                    record.append(step.to_dict())

    @classmethod
    def load(cls, directory: PathLike) -> Self:
        """Reads a run's whole record, across restarts and rollbacks, up to its last checkpoint.

        >>> from maxengine import Checkpoints
        >>> for end in 2, 3:
        ...     checkpoints = Checkpoints("run", every=10)
        ...     _ = engine.fit([batch] * 3, until_step=end, checkpoints=checkpoints, progress=False)
        >>> History.load("run")["step"].tolist()
        [1, 2, 3]
        """
        store = Store(directory)
        run = (latest_manifest(store) or {}).get("run")
        if run is None or "record_files" not in run:
            raise CheckpointError(
                f"{store.root} holds no record of a run. Pass the directory of fit's Checkpoints."
            )
        history = cls(clip_norm=run["clip_norm"])
        history._records = [read_record(store, run["record_files"])]
        return history

    def _make_room_for(self, engines: int) -> None:
        if engines == len(self._records):
            return
        if len(self):
            raise ValueError(
                f"These metrics are of {engines} engines, and those before them of "
                f"{len(self._records)}. Make a History of each."
            )
        self._records = [Record() for _ in range(engines)]

    @property
    def events(self) -> list[Event]:
        """What happened in `fit`, in order: skips, resumes, rollbacks, damage and stops."""
        return self._records[0].events

    def __len__(self) -> int:
        return self._records[0].length

    def __iter__(self) -> Iterator[str]:
        record = self._records[0]
        return iter(dict.fromkeys([*_FIELDS, *record.scalars, *record.arrays]))

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in list(self):
            raise KeyError(f"{name!r} is not in this history, which has {list(self)}.")
        columns = [_column(record, name) for record in self._records]
        return columns[0] if len(columns) == 1 else np.stack(columns, axis=1)

    def to_dict(self) -> dict[str, np.ndarray]:
        """Returns one-dimensional columns of equal length, as `pandas.DataFrame` takes them."""
        columns = {name: self[name] for name in self}
        return {name: np.fromiter(x, object) if x.ndim > 1 else x for name, x in columns.items()}

    def __iadd__(self, later: "History") -> Self:
        """Appends another history, such as that of the next call of `fit`, in place."""
        if not isinstance(later, History):
            return NotImplemented
        if len(later):
            self._make_room_for(len(later._records))
            self.clip_norm = later.clip_norm
        for record, more in zip(self._records, later._records, strict=False):
            record.extend(more)
        return self

    def __add__(self, later: "History") -> "History":
        if not isinstance(later, History):
            return NotImplemented
        joined = History(clip_norm=self.clip_norm)
        joined += self
        joined += later
        return joined

    def plot(
        self,
        *keys: str,
        axes: "Axes | Sequence[Axes] | None" = None,
        label: str | None = None,
        smooth: int | None = None,
        log: bool = False,
    ) -> "Figure":
        """Draws the run with matplotlib, and marks its events. Skipped steps are left out.

        >>> first, second = (engine.fit([batch] * 5, progress=False) for _ in range(2))
        >>> figure = first.plot("loss", label="first")
        >>> len(second.plot("loss", axes=figure.axes, label="second").axes[0].lines)
        2

        Args:
          *keys: What to draw. By default the losses, the gradient norm, its limit and the skips.
            An RL run has each reward, the answers' length, the entropy and the KL, and no loss.
          axes: Where to draw them: one for each key, or one for all. By default a new figure's.
          label: The run's name in the legend.
          smooth: Draws the mean of the last this many steps. Evaluations stay as they are.
          log: Whether the vertical axes are logarithmic.

        Returns:
          The figure.
        """
        from maxengine._history.plot import Style, plot_run

        names = [name for name in self if name not in self._records[0].arrays]
        for key in keys:
            if key not in names:
                self[key]  # It raises for a key that is missing altogether.
                raise ValueError(
                    f"{key!r} has an array at each step. Plot a key that has a number."
                )
        window = 1 if smooth is None else whole_number("smooth", smooth)
        given = None if axes is None else list(np.array(axes, object).ravel())
        runs = [{name: _column(record, name) for name in names} for record in self._records]
        return plot_run(runs, self.events, keys, given, Style(label, window, log, self.clip_norm))

    def _summary(self) -> dict[str, str]:
        reasons = collections.Counter(self["skip_reason"].ravel().tolist())
        skips = [f"{reasons[r]} {r.name}" for r in SkipReason if r and reasons[r]]
        lines = {"steps": f"{len(self):,}"}
        if len(self._records) > 1:
            lines["engines"] = str(len(self._records))
        if "epoch" in list(self) and len(set(self["epoch"].tolist())) > 1:
            lines["epochs"] = f"{self['epoch'][0]} to {self['epoch'][-1]}"
        lines["skipped"] = ", ".join(skips) or "none"
        for name in self._records[0].scalars:
            if name not in _UNSUMMARISED:
                lines[name] = ", ".join(_first_and_last(each, name) for each in self._records)
        return lines

    def _latest_events(self) -> dict[str, str]:
        """Returns the latest events, apart from skips, which the summary counts."""
        events = [event for event in self.events if event.kind != "skip"]
        hidden = max(len(events) - _EVENTS_SHOWN, 0)
        lines = {"...": f"{hidden} more in events"} if hidden else {}
        for number, event in enumerate(events[hidden:], hidden + 1):
            lines[f"{number}. {event.kind}"] = event.message
        return lines

    def __repr__(self) -> str:
        summary = "; ".join(f"{name}: {text}" for name, text in self._summary().items())
        story = "".join(f"\n  {name}: {text}" for name, text in self._latest_events().items())
        return f"History({summary}){story}"

    def __str__(self) -> str:
        """Returns a table of each metric's mean over a few spans of steps, and then the events."""
        if not len(self) or len(self._records) > 1:
            return repr(self)
        record, summary = self._records[0], self._summary()
        names = [name for name in record.scalars if name not in _UNSUMMARISED]
        counts = "; ".join(f"{name}: {x}" for name, x in summary.items() if name not in names)
        events = (f"{name}: {text}" for name, text in self._latest_events().items())
        return "\n".join([*table_of(record, names), counts, *events])

    def _repr_html_(self) -> str:
        return html_table("History", self._summary() | self._latest_events())


def _column(record: Record, name: str) -> np.ndarray:
    if name not in record.arrays:
        values = record.column(name)
        if name in _DTYPES and not np.isnan(values).any():
            return values.astype(_DTYPES[name])
        return values
    rows = [record.arrays[name].get(index) for index in range(record.length)]
    if len({getattr(row, "shape", None) for row in rows}) == 1:
        return np.array(rows)
    return np.fromiter(rows, object)


def _first_and_last(record: Record, name: str) -> str:
    values = (values := counted(record, name))[np.isfinite(values)]
    return f"{values[0]:.4g} to {values[-1]:.4g}" if values.size else "none"
