"""Line charts as SVG text."""

import io
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from wardsum.text import visible

Line = tuple[Sequence[float], Sequence[float | None]]

# matplotlib's settings and font cache are global.
_drawing = threading.Lock()


class _Evaluated(Protocol):
    @property
    def fit(self) -> int: ...
    @property
    def kind(self) -> str: ...
    @property
    def after_round(self) -> int: ...


def chart(
    lines: Mapping[str, Line],
    x: str,
    y: str,
    *,
    diagonal: bool = False,
    steps: bool = False,
    **axes: Any,
) -> str:
    """`axes` are matplotlib's own, such as `ylim` and `xscale`."""
    import matplotlib
    from matplotlib.figure import Figure

    style: Any = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "wardsum"}
    with _drawing, matplotlib.rc_context(style):
        figure = Figure((5, 3.6), layout="constrained")
        plot = figure.subplots()
        if diagonal:
            plot.plot([0, 1], [0, 1], ":", color="grey")
        drawn = [
            plot.plot(
                xs,
                np.array(ys, float),
                marker="." if len(xs) < 30 else "",
                drawstyle="steps-post" if steps else "default",
            )[0]
            for xs, ys in lines.values()
        ]
        plot.set(xlabel=visible(x), ylabel=visible(y), **axes)
        if axes.get("xscale") == "log":
            plot.xaxis.set_major_formatter("{x:g}")
            plot.minorticks_off()
        plot.grid(alpha=0.25)
        plot.spines[["top", "right"]].set_visible(False)
        if 1 < len(lines) <= 12:
            plot.legend(drawn, [visible(name)[:40] for name in lines], fontsize=8, frameon=False)
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata={"Date": None})
    return text.getvalue()


def learning_curve(history: Iterable[_Evaluated]) -> str:
    """From a study's steps. With folds it shows the latest."""
    steps = [step for step in history if step.kind == "evaluate"]
    steps = [step for step in steps if step.fit == steps[-1].fit]
    rounds = [step.after_round for step in steps]
    names = {"Accuracy": "accuracy", "Balanced accuracy": "balanced_accuracy", "AUC": "auc"}
    lines = {
        title: (rounds, [getattr(step, name) for step in steps]) for title, name in names.items()
    }
    return chart(lines, "Round", "On held-out patients")
