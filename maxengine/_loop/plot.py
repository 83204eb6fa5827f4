"""Draws a run. Only `History.plot` imports this module, since it needs matplotlib."""

import itertools
from collections.abc import Sequence

import numpy as np

from maxengine._numerics.metrics import SkipReason
from maxengine._numerics.norm import PyTree

try:
    from matplotlib import pyplot as plt
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator
except ImportError as error:
    raise ImportError("History.plot needs matplotlib: pip install matplotlib") from error

Columns = dict[str, np.ndarray]
_STYLES = zip("xs^vDP", ["red", "gray", "orange", "purple", "brown", "pink"], strict=True)
_MARKS = dict(zip(list(SkipReason)[1:], itertools.cycle(_STYLES)))
_TITLES = {"grad_norm": "gradient norm"}


class _ShownOnce(Figure):
    def _repr_mimebundle_(self, **_: object) -> dict[str, object]:
        plt.close(self)  # Or Jupyter shows a cell's result again, as a figure left open.
        return {}


def plot_run(
    columns: Columns,
    keys: Sequence[str],
    given: Sequence[Axes] | None,
    label: str | None,
    clip_norm: float | None,
) -> Figure:
    """Draws each key on axes of its own. With no keys, the loss and the gradient norm."""
    is_overview, keys = not keys, keys or ["loss", "grad_norm"]
    if given is None:
        size = 9, 1 + 2.25 * len(keys)
        figure = plt.figure(figsize=size, layout="constrained", FigureClass=_ShownOnce)
        given = list(figure.subplots(len(keys), 1, sharex=True, squeeze=False)[:, 0])
    if len(given) not in (1, len(keys)):
        raise ValueError(
            f"There are {len(given)} axes for {list(keys)}. Pass one for each, or one."
        )
    shares_axes = len(given) < len(keys)
    if is_overview and shares_axes:
        keys, shares_axes = keys[:1], False
    for key, axes in zip(keys, itertools.cycle(given)):
        name = {"loss": "training loss"}.get(key, _TITLES.get(key, key))
        named = f"{label}: {name}" if label and shares_axes else label or name
        color = _line(axes, columns, key, named)
        held_out = [k for k in columns if k.startswith("eval/") and k.endswith("/loss")]
        colors = itertools.cycle(["tab:green", "tab:olive", "tab:cyan", "black"])
        for other in held_out if is_overview and key == "loss" else ():
            name = " ".join(["held-out loss", *(f"({part})" for part in other.split("/")[1:-1])])
            options = {"color": color if label else next(colors)}
            _line(axes, columns, other, f"{label}: {name}" if label else name, **options)
        if key == "grad_norm" and not shares_axes:
            _scale_norms(axes, columns, clip_norm, draws_limit=not label)
        if is_overview and not label:
            _mark_skips(axes, columns, labelled=key == "loss")
        axes.set_ylabel("" if shares_axes else _TITLES.get(key, key))
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    given[-1].set_xlabel("step")
    return given[0].figure  # type: ignore[return-value]


def _line(axes: Axes, columns: Columns, key: str, label: str, **options: PyTree) -> PyTree:
    """Returns its colour. A skipped step's numbers are NaN, spikes or empty zeros, so not drawn."""
    is_evaluation = key.startswith("eval/")
    shown = np.isfinite(columns[key])
    shown &= is_evaluation or key in ("skipped", "skip_reason") or ~columns["skipped"]
    x, y = columns["step"][shown].astype(float), columns[key][shown].astype(float)
    rollbacks = np.flatnonzero(np.diff(x) <= 0) + 1  # The line breaks where the run went back.
    options |= {"marker": "o", "ms": 4} if is_evaluation else {"lw": 1, "alpha": 0.6}
    x, y = np.insert(x, rollbacks, np.nan), np.insert(y, rollbacks, np.nan)
    return axes.plot(x, y, label=label, **options)[0].get_color()


def _scale_norms(axes: Axes, columns: Columns, clip_norm: float | None, draws_limit: bool) -> None:
    applied = ~columns["skipped"]
    clipped = applied & (columns["clip_scale"] < 1)
    if clip_norm is None and clipped.any():
        clip_norm = (columns["clip_scale"] * columns["grad_norm"])[clipped][-1]
    if clip_norm is not None and draws_limit:
        axes.axhline(clip_norm, color="black", ls="--", lw=1, label=f"clip_norm = {clip_norm:.3g}")
    if (columns["grad_norm"][applied] > 0).any():
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
        if np.diff(np.log10(axes.get_ylim())) < 3:
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))


def _mark_skips(axes: Axes, columns: Columns, labelled: bool) -> None:
    """They sit along the top edge: their values are NaN, or large enough to flatten the curve."""
    for reason, (marker, color) in _MARKS.items():
        if (x := columns["step"][columns["skip_reason"] == reason]).size:
            edge: PyTree = {"transform": axes.get_xaxis_transform(), "clip_on": False}
            label = f"skipped: {reason.name} ({x.size})" if labelled else None
            axes.plot(x, np.ones(x.size), marker, ms=6, color=f"tab:{color}", label=label, **edge)
