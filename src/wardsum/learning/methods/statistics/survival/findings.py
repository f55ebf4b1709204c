"""A survival analysis as figures, tables and plots."""

from bisect import bisect_left, bisect_right

from wardsum.data.schema import spelled
from wardsum.learning.findings import Findings, Plot, TextTable, figure, text_table
from wardsum.learning.methods.statistics.regression.fit import Fit, Test
from wardsum.record import Record


class Curve(Record):
    """Each step ends at one of `times`. Survival is 1 before the first.

    A median is None if it is not reached, or if its group is too small to have one.
    """

    group: str
    times: tuple[float, ...]
    at_risk: tuple[int, ...]  # at any time in the step
    events: tuple[int, ...]
    censored: tuple[int, ...]
    survival: tuple[float, ...]
    low: tuple[float, ...]  # 95%
    high: tuple[float, ...]
    median: float | None = None
    median_low: float | None = None
    median_high: float | None = None

    def at(self, time: float) -> tuple[float, float, float, int]:
        """Survival and its interval by the last step that has ended, and the rows at risk."""
        last = bisect_right(self.times, time) - 1
        at_risk = (*self.at_risk, 0)[bisect_left(self.times, time)]
        if last < 0:
            return 1, 1, 1, at_risk
        return self.survival[last], self.low[last], self.high[last], at_risk

    def at_risk_after(self, time: float) -> int | None:
        """Known only where a step ends and another follows."""
        return dict(zip(self.times, self.at_risk[1:], strict=False)).get(time)


class TermTest(Test):
    term: str


class SurvivalResult(Findings):
    event: str
    time: str  # the column, with its unit
    landmarks: tuple[float, ...]  # the times that the table lists
    curves: tuple[Curve, ...]
    cox: Fit | None  # None without covariates
    log_rank: Test | None = None
    concordance: float | None = None
    proportional_hazards: tuple[TermTest, ...] = ()  # the last is of all terms together
    horizon: float | None = None
    # A row's risk by the horizon is 1 - exp(-exp(log_baseline_hazard + cox.formula)).
    log_baseline_hazard: float | None = None

    def tables(self) -> list[TextTable]:
        overview = (
            [
                curve.group,
                f"{self._rows(curve):,}",
                f"{sum(curve.events):,}",
                _time(curve.median),
                f"{_time(curve.median_low)} to {_time(curve.median_high)}",
            ]
            for curve in self.curves
        )
        by_time = (
            [self._landmark(t), *(self._at(curve, t) for curve in self.curves)]
            for t in self.landmarks
        )
        tests = {"Log-rank test": self.log_rank} if self.log_rank else {}
        tests |= {f"Proportional hazards: {test.term}": test for test in self.proportional_hazards}
        tables = [
            text_table(
                f"Time to {self.event}",
                ["", "Rows", "Events", f"Median {self.time}", "95% CI"],
                overview,
            ),
            text_table(
                "Kaplan-Meier survival (95% CI); still at risk",
                [self.time, *(curve.group for curve in self.curves)],
                by_time,
            ),
            *(self.cox.tables() if self.cox else []),
            text_table(
                "Tests",
                ["", "Chi-squared", "df", "p"],
                ([name, *test.cells()] for name, test in tests.items()),
            ),
            text_table(
                "Discrimination",
                ["", "On the same patients"],
                [] if self.concordance is None else [["Harrell's C", f"{self.concordance:.3f}"]],
            ),
        ]
        return [table for table in tables if table[2]]

    def flow(self) -> dict[str, str]:
        overall = [curve for curve in self.curves if curve.group == "Overall"]
        followed = {"Rows with a time": f"{self._rows(overall[0]):,}"} if overall else {}
        return followed | (self.cox.flow() if self.cox else {})

    def plots(self) -> dict[str, Plot]:
        lines = {c.group: ((0, *c.times), (1, *c.survival)) for c in self.curves}
        at_risk = {
            c.group: {0: c.at_risk[0], **{t: c.at_risk_after(t) for t in self.landmarks}}
            for c in self.curves
        }
        axes = {"ylim": (0, 1.02)}
        plot = Plot(lines, self.time, "Survival", steps=True, at_risk=at_risk, axes=axes)
        return ({"Kaplan-Meier curves": plot} if lines else {}) | (
            self.cox.plots() if self.cox else {}
        )

    def _rows(self, curve: Curve) -> int:
        """With late entry, not all are at risk in the first step."""
        return max(
            curve.at_risk[0], sum(curve.events[:-1]) + sum(curve.censored[:-1]) + curve.at_risk[-1]
        )

    def _landmark(self, time: float) -> str:
        """The curves' end is rounded up, so nobody need have been followed for so long."""
        is_end = time == max(curve.times[-1] for curve in self.curves)
        return f"at the end, by {spelled(time)}" if is_end else spelled(time)

    def _at(self, curve: Curve, time: float) -> str:
        if time not in curve.times:
            return "-"
        (survival, low, high, _), at_risk = curve.at(time), curve.at_risk_after(time)
        return f"{survival:.3f} ({low:.3f} to {high:.3f})" + (f"; {at_risk:,}" if at_risk else "")


def _time(time: float | None) -> str:
    if time is None:
        return "not reached"
    return spelled(time) if float(f"{time:.5g}") == time else figure(time)
