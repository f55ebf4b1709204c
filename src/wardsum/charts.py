"""Line charts as SVG text."""

import io
import threading
from typing import Any

import numpy as np

from wardsum.learning.findings import Plot
from wardsum.text import visible

# matplotlib's settings and font cache are global.
_drawing = threading.Lock()


def chart(plot: Plot) -> str:
    import matplotlib
    from matplotlib.figure import Figure

    style: Any = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "wardsum"}
    with _drawing, matplotlib.rc_context(style):
        figure = Figure((5, 3.6), layout="constrained")
        axes = figure.subplots()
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
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        if 1 < len(plot.lines) <= 12:
            axes.legend(
                drawn, [visible(name)[:40] for name in plot.lines], fontsize=8, frameon=False
            )
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata={"Date": None})
    return text.getvalue()
