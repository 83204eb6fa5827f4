"""Draws a run. This module is imported only to draw, since it needs matplotlib."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from maxengine._history.record import Event, counts_when_skipped, main_metric
from maxengine._numerics.metrics import SkipReason
from maxengine._numerics.norm import PyTree

try:
    from matplotlib import pyplot as plt
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, MaxNLocator
except ImportError as error:
    raise ImportError("History.plot needs matplotlib: pip install matplotlib") from error

Columns = dict[str, np.ndarray]
_STYLES = zip("xs^vDP", ["red", "gray", "orange", "purple", "brown", "pink"], strict=True)
_MARKS = dict(zip(list(SkipReason)[1:], itertools.cycle(_STYLES)))
_HELD_OUT_COLORS = "tab:green", "tab:olive", "tab:cyan", "black"
_EVENTS: dict[str, PyTree] = {
    "resume": ("tab:gray", "dotted"),
    "rollback": ("tab:purple", "dashed"),
    "damage": ("tab:red", "dashdot"),
    "stop": ("black", "solid"),
}
_CURVE = "curve"
_TITLES = {"grad_norm": "gradient norm", "answer_length": "answer length", "kl": "KL"}


class _ShownOnce(Figure):
    def _repr_mimebundle_(self, **_: object) -> dict[str, object]:
        plt.close(self)  # Or Jupyter shows a cell's result again, as a figure left open.
        return {}


class Style(NamedTuple):
    """The options of a plot. `History.plot` documents the fields."""

    label: str | None
    smooth: int
    log: bool
    clip_norm: float | None


def plot_run(
    runs: Sequence[Columns],
    events: Sequence[Event],
    keys: Sequence[str],
    given: Sequence[Axes] | None,
    style: Style,
) -> Figure:
    """Draws each key on axes of its own. With no keys, it draws an overview."""
    main = main_metric(runs[0])
    is_overview, keys = not keys, keys or _overview(runs[0], given)
    if given is None:
        size = 9, 1 + max(2.25 * min(len(keys), 3), 1.5 * len(keys))
        figure = plt.figure(figsize=size, layout="constrained", FigureClass=_ShownOnce)
        given = list(figure.subplots(len(keys), 1, sharex=True, squeeze=False)[:, 0])
    if len(given) not in (1, len(keys)):
        raise ValueError(
            f"There are {len(given)} axes for {list(keys)}. Pass one for each, or one."
        )
    if is_overview:
        keys = keys[: len(given)]
    shares_axes = len(given) < len(keys)
    for key, axes in zip(keys, itertools.cycle(given)):
        for number, columns in enumerate(runs):
            label = style.label
            if len(runs) > 1:
                label = f"{label or 'engine'} {number}"
            name = {"loss": "training loss"}.get(key, _TITLES.get(key, key))
            if label:
                name = f"{label}: {name}" if shares_axes else label
            color = _line(axes, columns, key, name, style.smooth)
            if is_overview and not key.startswith("eval/"):
                _held_out_lines(axes, columns, key, label, color)
            if is_overview and not label:
                _mark_skips(axes, columns, labelled=key == main)
        if key == "grad_norm" and not shares_axes:
            _scale_norms(axes, runs[0], style.clip_norm, draws_limit=not style.label)
        elif style.log:
            _use_log_scale(axes)
        axes.set_ylabel("" if shares_axes else _TITLES.get(key, key), parse_math=False)
    for axes in given:
        _mark_events(axes, events, labelled=axes is given[0])
        draw_legend(axes)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=(1, 2, 5, 10)))
    given[-1].set_xlabel("step")
    return given[0].figure  # type: ignore[return-value]


def _overview(columns: Columns, given: Sequence[Axes] | None) -> list[str]:
    """Returns the loss or the rewards, what else describes an RL run, and the gradient norm."""
    main = main_metric(columns)
    between = [x for x in columns if x.startswith("eval/") and x.endswith("/reward")]
    if main == "reward":
        between = [x for x in columns if x.startswith("reward/")]
        between += [x for x in ("answer_length", "entropy", "kl") if x in columns]
    return [main, *between * (given is None or len(given) > 2), "grad_norm"]


def _line(
    axes: Axes, columns: Columns, key: str, label: str, smooth: int = 1, **options: PyTree
) -> PyTree:
    """Draws a curve, and returns its colour. Skipped steps are NaN or spikes, and are left out."""
    is_evaluation = key.startswith("eval/")
    shown = np.isfinite(columns[key])
    if not counts_when_skipped(key, columns):
        shown &= ~columns["skipped"]
    x, y = columns["step"][shown].astype(float), columns[key][shown].astype(float)
    rollbacks = np.flatnonzero(np.diff(x) <= 0) + 1  # The line breaks where the run went back.
    if is_evaluation:
        options |= {"marker": "o", "ms": 4}
    elif smooth > 1:
        y = np.concatenate([_running_mean(part, smooth) for part in np.split(y, rollbacks)])
    else:
        options |= {"lw": 1, "alpha": 0.6}
    x, y = np.insert(x, rollbacks, np.nan), np.insert(y, rollbacks, np.nan)
    return axes.plot(x, y, label=label, gid=_CURVE, **options)[0].get_color()


def _running_mean(values: np.ndarray, window: int) -> np.ndarray:
    if not values.size:
        return values
    # Not differences of a running sum, in which one huge loss would drown all later ones.
    sums = np.convolve(values, np.ones(min(window, len(values))))[: len(values)]
    return sums / np.minimum(np.arange(1, len(values) + 1), window)


def _held_out_lines(
    axes: Axes, columns: Columns, metric: str, label: str | None, color: PyTree
) -> None:
    keys = [key for key in columns if key.startswith("eval/") and key.endswith(f"/{metric}")]
    keys = [key for key in keys if np.isfinite(columns[key]).any()]
    for key, own_color in zip(keys, itertools.cycle(_HELD_OUT_COLORS)):
        sets = key.removesuffix(f"/{metric}").split("/")[1:]
        name = " ".join([f"held-out {_TITLES.get(metric, metric)}", *(f"({x})" for x in sets)])
        if label:
            _line(axes, columns, key, f"{label}: {name}", color=color)
        else:
            _line(axes, columns, key, name, color=own_color)


def _mark_events(axes: Axes, events: Sequence[Event], labelled: bool) -> None:
    for kind, (color, dashes) in _EVENTS.items():
        steps = [event.step for event in events if event.kind == kind]
        if steps:
            label = f"{kind} ({len(steps)})" if labelled else "_unlabelled"
            edges = axes.get_xaxis_transform()
            axes.vlines(steps, 0, 1, color, dashes, label=label, lw=1, transform=edges)


def draw_legend(axes: Axes) -> None:
    """Shows labels as they were typed. Matplotlib would parse "$" and drop a leading "_"."""
    usual = axes.get_legend_handles_labels()[0]
    curves = [line for line in axes.lines if line.get_gid() == _CURVE]
    handles = [*curves, *(handle for handle in usual if handle not in curves)]
    legend = axes.legend(handles, ["?"] * len(handles), loc="upper left", bbox_to_anchor=(1, 1))
    for text, handle in zip(legend.get_texts(), handles, strict=True):
        text.set(text=handle.get_label(), parse_math=False)


def _use_log_scale(axes: Axes) -> None:
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("")
    if np.diff(np.log10(axes.get_ylim())) < 3:
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))


def _scale_norms(axes: Axes, columns: Columns, clip_norm: float | None, draws_limit: bool) -> None:
    applied = ~columns["skipped"]
    clipped = applied & (columns["clip_scale"] < 1)
    if clip_norm is None and clipped.any():
        clip_norm = (columns["clip_scale"] * columns["grad_norm"])[clipped][-1]
    if clip_norm is not None and draws_limit:
        axes.axhline(clip_norm, color="black", ls="--", lw=1, label=f"clip_norm = {clip_norm:.3g}")
    if (columns["grad_norm"][applied] > 0).any():
        _use_log_scale(axes)


def _mark_skips(axes: Axes, columns: Columns, labelled: bool) -> None:
    """Marks skips along the top edge, since their values are NaN or would flatten the curve."""
    for reason, (marker, color) in _MARKS.items():
        x = columns["step"][columns["skip_reason"] == reason]
        if x.size:
            edge: PyTree = {"transform": axes.get_xaxis_transform(), "clip_on": False}
            label = f"skipped: {reason.name} ({x.size})" if labelled else None
            axes.plot(x, np.ones(x.size), marker, ms=6, color=f"tab:{color}", label=label, **edge)
