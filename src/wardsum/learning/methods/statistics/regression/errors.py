"""After a fit: its estimates in the columns' own units, and their standard errors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from wardsum.learning.methods.method import Rules, State
from wardsum.learning.methods.statistics import leverage, linear_algebra
from wardsum.learning.methods.statistics.procedure import Advance, Status, Step, Sum, Sums
from wardsum.learning.methods.statistics.regression.census import small_at_site
from wardsum.learning.methods.statistics.regression.families import Generalised
from wardsum.learning.methods.statistics.regression.model import Fitting, Model
from wardsum.learning.methods.statistics.regression.sample import Sample
from wardsum.learning.tensors import Floats, Tensors


class _Baseline(NamedTuple):
    """A site's own intercept. Summed over sites, it is their mean, weighted by information."""

    information: float
    intercept: float  # times the information, as are the means
    meat: float
    means: Floats
    shared_meat: Floats

    def packed(self) -> Floats:
        return np.hstack(self)

    @classmethod
    def unpacked(cls, values: Floats) -> Self:
        means, shared_meat = values[3:].reshape(2, -1)
        return cls(values[0], values[1], values[2], means, shared_meat)


@dataclass
class Errors(Step):
    """Its `estimates` are the coefficients, their errors, and their degrees of freedom or 0.

    The terms come first. With site effects each site follows, against the first that is `shown`.
    """

    model: Model
    rules: Rules
    sites: Sequence[str] = ()

    def sums(self) -> dict[str, Sum]:
        draws, width = self.model.draws, self.model.width
        pairs, baseline = (draws, linear_algebra.triangle_size(width)), (draws, 3 + 2 * width)
        sums = {
            "weight": Sum((draws,)),
            "squares": Sum((draws,)),
            "information": Sum(pairs),
            "dominant": Sum(),
            "sites": Sum(),
        }
        if self.model.robust is not False:
            sums["meat"] = Sum(pairs)
        if self.sites:
            sums |= {"baselines": Sum(baseline), "baseline": Sum(baseline, own=True)}
        return sums

    def start(self) -> Tensors:
        return {
            self.model.key("estimates"): np.zeros((3, self.model.width + len(self.sites))),
            self.model.key("shown"): np.zeros(len(self.sites)),
        }

    def measure(self, sample: Sample, state: State) -> Sums:
        sums = {name: np.zeros(kind.shape) for name, kind in self.sums().items()}
        sums["sites"] += sample.size > 0
        for fitting in self.model.fittings(sample, state):
            self._add(fitting, sums)
        if self.sites and self._may_stand_apart(sample):
            sums["baseline"] = sums["baselines"]
        return sums

    def absorb(self, sums: Sums, state: State) -> Advance:
        model, own = self.model, sums.get("baseline", {})
        if sums["dominant"] and self.rules.min_cell > 1:
            return Advance(failure=Status.NO_FIT)
        shown = [site for site in self.sites if site in own and own[site].any()]
        baselines = [own[site] for site in shown] or [sums["baselines"]] if self.sites else []
        fitted, draws = model.fitted(state), []
        rows, _ = state["census/used"]
        freedom = rows - fitted.sum() - (sums["sites"] if self.sites else 0)
        for draw, trial in enumerate(state[model.key("trial")]):
            information = linear_algebra.square(sums["information"][draw])
            root = linear_algebra.whitening(
                information + np.diag(model.ridge(sums["weight"][draw])), fitted
            )
            if freedom < 1 or (linear_algebra.kept(root) != fitted).any():
                return Advance(failure=Status.NO_FIT)
            sites = [_Baseline.unpacked(baseline[draw]) for baseline in baselines]
            covariance = self._covariance(root, sites, sums, draw, freedom, state)
            draws.append(self._in_own_units(trial, covariance, sites, state))
        is_exact = model.likelihood.has_dispersion and not self._is_robust(state)
        # How much imputations differ would tell whether anyone at all lacks a value.
        counts_draws = state["census/incomplete"][1] >= max(self.rules.min_cell, 1)
        pooled = _rubin(np.array(draws), freedom if is_exact else np.inf, counts_draws)
        estimates = np.zeros((3, model.width + len(self.sites)))
        places = [*range(model.width), *(model.width + self.sites.index(s) for s in shown[1:])]
        estimates[:, places] = pooled
        if model.penalty and model.l1_ratio:
            estimates[1:] = 0
        estimates[:, : model.width] *= np.append(model.likelihood.has_intercept, fitted[1:])
        flags = np.array([site in shown for site in self.sites], np.float64)
        return Advance({model.key("estimates"): estimates, model.key("shown"): flags})

    def _is_robust(self, state: State) -> bool:
        robust = self.model.robust
        return _has_repeats(state, self.rules) if robust is None else robust

    def _add(self, fitting: Fitting, sums: Tensors) -> None:
        model, draw = self.model, fitting.draw
        found, meat = model.likelihood.derivatives(fitting), np.zeros((model.width,) * 2)
        root, stored = fitting.state[model.key("root")], np.zeros(model.width, bool)
        for block, scores, weighted, squares in model.likelihood.influences(fitting):
            sums["squares"][draw] += squares
            if "meat" in sums:
                scores = block.by_patient(scores)
                meat += scores @ scores.T
            if not draw:
                tallies = leverage.tallies(root @ weighted, block.starts, stored)
                sums["dominant"] += leverage.near_one(tallies).sum()
        sums["weight"][draw] = found.weight
        sums["information"][draw] = linear_algebra.triangle(found.information)
        if "meat" in sums:
            sums["meat"][draw] = linear_algebra.triangle(meat)
        if self.sites and (information := found.information[0, 0]):
            assert isinstance(model.likelihood, Generalised)
            intercept, means = model.likelihood.own_baseline(fitting)
            own = information, intercept * information, meat[0, 0], means * information, meat[0]
            sums["baselines"][draw] = _Baseline(*own).packed()

    def _may_stand_apart(self, sample: Sample) -> bool:
        small = small_at_site(sample, self.rules.min_cell)
        enough = len(sample.starts) >= max(self.rules.min_patients, self.rules.min_cell)
        return enough and not any(small[factor.parts].any() for factor in self.model.needed)

    def _covariance(
        self,
        root: Floats,
        sites: list[_Baseline],
        sums: Sums,
        draw: int,
        freedom: float,
        state: State,
    ) -> Floats:
        """Of the coefficients, and then of each site's linear predictor at its own means."""
        width, likelihood = self.model.width, self.model.likelihood
        bread = np.diag([0] * width + [1 / site.information for site in sites]).astype(np.float64)
        bread[:width, :width] = root.T @ root
        if not self._is_robust(state):
            return bread * (sums["squares"][draw] / freedom if likelihood.has_dispersion else 1)
        meat = np.diag([0] * width + [site.meat for site in sites]).astype(np.float64)
        meat[:width, :width] = linear_algebra.square(sums["meat"][draw])
        for place, site in enumerate(sites, width):
            meat[place, :width] = meat[:width, place] = site.shared_meat
        rows, patients = state["census/used"]
        if likelihood.has_intercept and _has_repeats(state, self.rules) and patients > 1:
            meat *= patients / (patients - 1) * (rows - 1) / freedom
        return bread @ meat @ bread

    def _in_own_units(
        self, trial: Floats, covariance: Floats, sites: list[_Baseline], state: State
    ) -> Floats:
        """Estimates and their variances."""
        width, (origin, unit) = self.model.width, self.model.likelihood.units(state)
        centre, scale = (state[name][self.model.places] for name in ("centre", "scale"))
        values, each = np.append(trial, np.zeros(len(sites))), np.eye(width + len(sites))
        for place, site in enumerate(sites, width):
            values[place] = (site.intercept + site.means @ trial) / site.information
            each[place, :width] = -site.means / site.information
        intercept = each[width if sites else 0] - (centre / scale) @ each[:width]
        slopes, contrasts = each[1:width] / scale[1:, None], each[width + 1 :] - each[width:][:1]
        contrasts = unit * np.vstack([intercept, slopes, contrasts])
        estimates = contrasts @ values
        estimates[0] += origin
        return np.array([estimates, ((contrasts @ covariance) * contrasts).sum(axis=1)])


def _has_repeats(state: State, rules: Rules) -> bool:
    return bool(state["census/repeated"][1] >= max(rules.min_cell, 1))


def _rubin(draws: Floats, freedom: float, counts_draws: bool) -> Floats:
    """Rubin's rules, with Barnard and Rubin's degrees of freedom."""
    count, estimates, within = len(draws), draws[:, 0], draws[:, 1].mean(axis=0)
    between = (1 + 1 / count) * estimates.var(axis=0, ddof=1) if count > 1 else 0 * within
    total, inverse = within + between, np.full(len(within), 1 / freedom)
    if count > 1 and counts_draws:
        share = between / np.where(total > 0, total, 1)
        observed = (1 + 2 / (freedom + 1)) / (freedom * (1 - share).clip(1e-9))
        inverse = share**2 / (count - 1) + observed
    degrees = np.where(inverse > 1e-6, 1 / inverse.clip(1e-6), 0)
    return np.array([estimates.mean(axis=0), np.sqrt(total.clip(0)), degrees])
