"""Draws a run. Only `History.plot` imports this module, since it needs matplotlib."""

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

_MARKS = {
    SkipReason.NONFINITE: ("x", "tab:red"),
    SkipReason.EMPTY: ("s", "tab:gray"),
    SkipReason.LOSS_SPIKE: ("^", "tab:orange"),
    SkipReason.GRAD_SPIKE: ("v", "tab:purple"),
}


class _ShownOnce(Figure):
    def _repr_mimebundle_(self, **_: object) -> dict[str, object]:
        plt.close(self)  # Or Jupyter shows a cell's result again, as a figure left open.
        return {}


def plot_run(columns: dict[str, np.ndarray], clip_norm: float | None) -> Figure:
    figure = plt.figure(figsize=(9, 5.5), layout="constrained", FigureClass=_ShownOnce)
    losses, norms = figure.subplots(2, 1, sharex=True)
    steps, reasons = columns["step"], columns["skip_reason"]
    applied = reasons == SkipReason.NONE

    def line(axes: Axes, name: str, shown: np.ndarray, style: str, **options: PyTree) -> None:
        x, y = steps[shown].astype(float), columns[name][shown]
        rollbacks = np.flatnonzero(np.diff(x) <= 0) + 1  # The line breaks where the run went back.
        axes.plot(
            np.insert(x, rollbacks, np.nan), np.insert(y, rollbacks, np.nan), style, **options
        )

    line(losses, "loss", applied, "-", lw=1, color="tab:blue", alpha=0.5, label="training loss")
    if "eval/loss" in columns:
        evaluated = np.isfinite(columns["eval/loss"])
        line(losses, "eval/loss", evaluated, "o-", ms=4, color="tab:green", label="held-out loss")
    line(norms, "grad_norm", applied, "-", linewidth=1, color="tab:blue")
    clipped = applied & (columns["clip_scale"] < 1)
    if clip_norm is None and clipped.any():
        clip_norm = (columns["clip_scale"] * columns["grad_norm"])[clipped][-1]
    if clip_norm is not None:
        norms.axhline(clip_norm, color="black", ls="--", lw=1, label=f"clip_norm = {clip_norm:.3g}")
        norms.legend(loc="upper left", bbox_to_anchor=(1, 1))

    # Skips sit along the top edge: their values are NaN, or large enough to flatten the curve.
    for reason, (marker, color) in _MARKS.items():
        if (x := steps[reasons == reason]).size:
            for axes in losses, norms:
                edge = {"transform": axes.get_xaxis_transform(), "clip_on": False}
                label = f"skipped: {reason.name} ({x.size})"
                axes.plot(x, np.ones(x.size), marker, ms=6, color=color, label=label, **edge)
    losses.set(ylabel="loss")
    losses.legend(loc="upper left", bbox_to_anchor=(1, 1))
    scale = "log" if (columns["grad_norm"][applied] > 0).any() else "linear"
    norms.set(xlabel="step", ylabel="gradient norm", yscale=scale)
    if scale == "log":
        norms.yaxis.set_major_formatter("{x:g}")
        norms.yaxis.set_minor_formatter("")
        if np.diff(np.log10(norms.get_ylim())) < 3:
            norms.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    return figure
