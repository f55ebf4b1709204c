"""Line charts and forest plots as SVG text."""

import io
import threading
from typing import TYPE_CHECKING, Any

import numpy as np

from wardsum.learning.findings import Plot
from wardsum.text import visible

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_NAMED_LINES, _MOST_INTERVALS = 12, 100

# matplotlib's settings and font cache are global.
_drawing = threading.Lock()


def chart(plot: Plot) -> str:
    import matplotlib
    from matplotlib.figure import Figure

    style: Any = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "wardsum"}
    with _drawing, matplotlib.rc_context(style):
        counted = len(plot.at_risk) if len(plot.at_risk) <= _MOST_NAMED_LINES else 0
        height = max(3.6, 0.8 + 0.22 * min(len(plot.intervals), _MOST_INTERVALS))
        figure = Figure((5, height + 0.2 * counted), layout="constrained")
        if counted:
            axes, beneath = figure.subplots(2, sharex=True, height_ratios=[16, counted])
            axes.tick_params(labelbottom=True)
            _numbers_at_risk(beneath, plot)
        else:
            axes = figure.subplots()
        if plot.intervals:
            _forest(axes, plot)
        if plot.diagonal:
            axes.plot([0, 1], [0, 1], ":", color="grey")
        drawn = [
            axes.plot(
                xs,
                np.array(ys, float),
                marker="." if len(xs) < 30 else "",
                linestyle="" if name in plot.points else "-",
                drawstyle="steps-post" if plot.steps else "default",
            )[0]
            for name, (xs, ys) in plot.lines.items()
        ]
        axes.set(xlabel=visible(plot.x), ylabel=visible(plot.y), **plot.axes)
        if plot.axes.get("xscale") == "log":
            axes.xaxis.set_major_formatter("{x:g}")
            axes.minorticks_off()
            if plot.intervals:
                _round_ratios(axes)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        if 1 < len(plot.lines) <= _MOST_NAMED_LINES:
            axes.legend(
                drawn, [visible(name)[:40] for name in plot.lines], fontsize=8, frameon=False
            )
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata={"Date": None})
    return text.getvalue()


def _forest(axes: "Axes", plot: Plot) -> None:
    names = list(plot.intervals)[:_MOST_INTERVALS]
    low, middle, high = np.array([plot.intervals[name] for name in names]).T
    if plot.axes.get("xscale") == "log":
        low, middle, high = (ratios.clip(1e-12, 1e12) for ratios in (low, middle, high))
    places = np.arange(len(names))
    axes.axvline(1 if plot.axes.get("xscale") == "log" else 0, linestyle=":", color="grey")
    axes.hlines(places, low, high)
    axes.plot(middle, places, "s", markersize=4)
    axes.set_yticks(places, [visible(name)[:40] for name in names], fontsize=8)
    axes.set_ylim(len(names) - 0.5, -0.5)
    if len(names) < len(plot.intervals):
        axes.set_title(f"The first {len(names)} of {len(plot.intervals):,} terms", fontsize=9)


def _round_ratios(axes: "Axes") -> None:
    """Powers of ten alone would leave most forest plots with a single tick."""
    from matplotlib.ticker import LogLocator, MaxNLocator

    low, high = axes.get_xlim()
    if high / low < 1000:
        locator = MaxNLocator(5) if high / low < 5 else LogLocator(subs=(1, 2, 5))
        axes.xaxis.set_major_locator(locator)


def _numbers_at_risk(axes: "Axes", plot: Plot) -> None:
    for place, counts in enumerate(plot.at_risk.values()):
        for time, count in counts.items():
            if count is not None:
                axes.text(time, place, f"{count:,}", ha="center", va="center", fontsize=8)
    axes.set_yticks(range(len(plot.at_risk)), [visible(n)[:20] for n in plot.at_risk], fontsize=8)
    axes.set_ylim(len(plot.at_risk) - 0.5, -0.5)
    axes.set_title("At risk", fontsize=8, loc="left")
    axes.tick_params(length=0, labelbottom=False)
    axes.spines[:].set_visible(False)
