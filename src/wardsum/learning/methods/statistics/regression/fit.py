"""A fitted regression as figures, tables and a plot. One that failed has no estimates."""

from typing import Literal, NamedTuple

from wardsum.learning.findings import Findings, Plot, TextTable, figure, text_table, with_unit
from wardsum.record import Record

WITHHELD = -1  # in a state, in place of a count or a time

Measure = Literal["Odds ratio", "Hazard ratio", "Rate ratio", "Difference"]


def p_text(p: float) -> str:
    return "< 0.001" if p < 0.001 else f"{p:.3f}"


class Counts(NamedTuple):
    """What a fit discloses of its rows. It is stored as an array, in this order."""

    rows: float = WITHHELD
    dropped: float = WITHHELD
    events: float = WITHHELD
    patients_repeat: float = False
    sites_stand_alone: float = False


class Test(Record):
    """By the chi-squared distribution."""

    statistic: float
    df: int
    p: float

    @classmethod
    def of(cls, statistic: float, df: int) -> "Test":
        from scipy.special import chdtrc

        return cls(statistic=statistic, df=df, p=chdtrc(df, statistic))

    def cells(self) -> list[str]:
        return [f"{self.statistic:.2f}", str(self.df), p_text(self.p)]


class Estimate(Record):
    """For one of the schema's units, or against the reference level.

    Wald's 95% interval is that of `ratio`, or of the coefficient in a linear regression. The lasso
    gives no errors.
    """

    term: str
    unit: str
    reference: str | None
    coefficient: float
    se: float | None
    ratio: float | None
    low: float | None
    high: float | None
    p: float | None

    @property
    def label(self) -> str:
        return with_unit(self.term, self.unit) + (f" vs {self.reference}" if self.reference else "")

    def cells(self) -> list[str]:
        ratios = [] if self.ratio is None else [self.ratio]
        if self.se is None or self.low is None or self.high is None or self.p is None:
            return [self.label, figure(self.coefficient), "-", *map(figure, ratios), "-", "-"]
        # A narrow interval needs more digits, or a ratio for one mg/dL would read 1.00.
        narrow = 10 * (self.high - self.low)
        low, high, *shown = (
            figure(value, min(value, narrow) if ratios else self.se)
            for value in (self.low, self.high, *ratios)
        )
        estimate = figure(self.coefficient, self.se), figure(self.se)
        return [self.label, *estimate, *shown, f"{low} to {high}", p_text(self.p)]


class Spread(Test):
    """Cochran's Q for one term, over the sites that can estimate it alone."""

    term: str
    i2: float


class Balance(Record):
    """The treated's mean less the others', over the pooled standard deviation before weighting."""

    term: str
    before: float
    after: float


class Fit(Findings):
    """A count is None where it would tell of a small group."""

    title: str
    measure: Measure
    rows: int | None
    dropped: int | None  # for a missing value
    events: int | None
    estimates: tuple[Estimate, ...]
    problem: str | None  # why there are no estimates; also among the notes
    formula: str | None = None  # the linear predictor
    knots: dict[str, tuple[float, ...]] = {}
    heterogeneity: tuple[Spread, ...] = ()
    balance: tuple[Balance, ...] = ()

    def tables(self) -> list[TextTable]:
        ratio = [] if self.measure == "Difference" else [self.measure]
        tables = [
            text_table(
                self.title,
                ["", "Coefficient", "SE", *ratio, "95% CI", "p"],
                (estimate.cells() for estimate in self.estimates),
            ),
            text_table(
                "Heterogeneity between sites",
                ["", "Cochran's Q", "df", "p", "I²"],
                ([own.term, *own.cells(), f"{own.i2:.0%}"] for own in self.heterogeneity),
            ),
            text_table(
                "Standardised differences between the treated and the others",
                ["", "Before weighting", "After weighting"],
                ([own.term, f"{own.before:z.3f}", f"{own.after:z.3f}"] for own in self.balance),
            ),
        ]
        return [table for table in tables if table[2]]

    def flow(self) -> dict[str, str]:
        dropped = {"Rows dropped for a missing value": f"{self.dropped:,}"} if self.dropped else {}
        return dropped | {"Rows in the model": f"{self.rows:,}"} if self.rows else {}

    def plots(self) -> dict[str, Plot]:
        intervals = {
            own.label: (own.low, own.coefficient if own.ratio is None else own.ratio, own.high)
            for own in self.estimates
            if own.term != "Intercept" and own.low is not None and own.high is not None
        }
        axes = {} if self.measure == "Difference" else {"xscale": "log"}
        plot = Plot({}, f"{self.measure} (95% CI)", "", intervals=intervals, axes=axes)
        return {"Forest plot": plot} if intervals else {}
