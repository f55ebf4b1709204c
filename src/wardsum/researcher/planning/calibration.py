"""From a study's ε to the noise of each method. It uses declared sizes alone, never a record."""

import math
from collections.abc import Mapping

from wardsum.errors import WardsumError
from wardsum.learning.methods.releases import Gradients, RowSums
from wardsum.privacy import accounting
from wardsum.privacy.clipping import MAX_SUMMED_STEPS
from wardsum.privacy.noise import MAX_STEPS, MIN_STEPS
from wardsum.study import cost
from wardsum.study.manifest import Manifest
from wardsum.study.stages import Stage, stages_of


def calibrated(manifest: Manifest, epsilon: float | Mapping[str, float]) -> Manifest:
    manifest = _on_grids(_within_budget(manifest, _by_site(manifest, epsilon)))
    tuned = {s.method.name: s.method.tuned(*_noise_and_patients(s)) for s in stages_of(manifest)}
    methods = tuple(tuned.get(method.name, method) for method in manifest.methods)
    return _on_grids(manifest.changed(methods=methods))


def relative_noise(stage: Stage) -> float:
    """The deviation on each value of a round's mean update, as a share of the clipping bound."""
    release, (noise, patients) = stage.release, _noise_and_patients(stage)
    assert not isinstance(release, RowSums)
    if isinstance(release, Gradients):
        return noise / (release.clip * release.sampling_rate * patients)
    cohort, asked = stage.manifest.cohort, stage.manifest.attendance.sites_per_round
    return noise / (release.clip * sum(member.shards for member in cohort) * asked / len(cohort))


def _noise_and_patients(stage: Stage) -> tuple[float, float]:
    """Of a usual round."""
    cohort, asked = stage.manifest.cohort, stage.manifest.attendance.sites_per_round
    return stage.total_noise(cohort[:asked]), stage.patients(cohort, 0) * asked / len(cohort)


def _by_site(manifest: Manifest, epsilon: float | Mapping[str, float]) -> dict[str, float]:
    if not isinstance(epsilon, Mapping):
        return dict.fromkeys(manifest.members, epsilon)
    given = {site.lower(): value for site, value in epsilon.items()}
    if missing := manifest.members.keys() - given.keys():
        raise WardsumError(f"The study gives no ε for {min(missing)}.", "Give one for every site.")
    return {site: given[site] for site in manifest.members}


def _within_budget(manifest: Manifest, wanted: Mapping[str, float]) -> Manifest:
    assert manifest.privacy
    delta, loosest = manifest.privacy.delta, max(wanted.values())
    shares = {stage.method.name: _multiplier_by_share(stage) for stage in stages_of(manifest)}
    manifest = _with(manifest, "multiplier", shares)
    multipliers, site_factors = dict[str, float](), dict.fromkeys(wanted, 1.0)
    for stages in _separate_budgets(manifest):
        exposures = [events for events in cost.exposures(manifest, stages) if events]
        factors = {
            budget: max(accounting.calibrate(events, budget, delta) for events in exposures)
            for budget in set(wanted.values())
        }
        multipliers |= {s.method.name: shares[s.method.name] * factors[loosest] for s in stages}
        for site, budget in wanted.items():
            site_factors[site] = max(site_factors[site], factors[budget] / factors[loosest])
    cohort = tuple(
        member.changed(noise_factor=site_factors[member.email]) for member in manifest.cohort
    )
    return _with(manifest.changed(cohort=cohort), "multiplier", multipliers)


def _separate_budgets(manifest: Manifest) -> list[list[Stage]]:
    """With one fit, held-out patients are in no other release, so they have the whole ε too."""
    stages = list(stages_of(manifest))
    held_out = [stage for stage in stages if stage.method.reads == "held-out"]
    if manifest.split.fits > 1 or len(held_out) in (0, len(stages)):
        return [stages]
    return [[stage for stage in stages if stage.method.reads != "held-out"], held_out]


def _multiplier_by_share(stage: Stage) -> float:
    """Methods of one kind divide that kind's share of the budget."""
    event = cost.event(stage)
    of_kind = sum(other.kind == stage.method.kind for other in stage.manifest.methods)
    effort = event.count * of_kind / stage.method.budget_share
    return event.rate * (effort if event.mechanism == "laplace" else math.sqrt(effort))


def _on_grids(manifest: Manifest) -> Manifest:
    finest = _with(manifest, "unit", {m.name: MAX_SUMMED_STEPS for m in manifest.methods})
    return _with(manifest, "unit", {s.method.name: _coarsest_unit(s) for s in stages_of(finest)})


def _coarsest_unit(stage: Stage) -> int:
    """The coarsest grid on which rounding is negligible, since a finer one takes more bytes."""
    manifest = stage.manifest
    assert manifest.privacy
    noises = [
        stage.noise(member, sites) / stage.unit
        for member in manifest.cohort
        for sites in (manifest.attendance.min_sites, len(manifest.cohort))
    ]
    if math.isinf(max(noises)):
        raise WardsumError(
            f"This {stage.method.name} cannot be run with noise: its intervals would be wrong.",
            "Remove privacy=, or train ws.models.Logistic with ws.DPSGD.",
        )
    # Rounding a vector moves it by up to the root of its length, or under L1 by the length.
    rounding = stage.size ** (1 / manifest.privacy.norm)
    wanted = max(512 * rounding, 2**12, 2 * MIN_STEPS / min(noises))
    return max(1, int(min(wanted, MAX_SUMMED_STEPS, MAX_STEPS / 2 / max(noises))))


def _with(manifest: Manifest, field: str, values: Mapping[str, float]) -> Manifest:
    assert manifest.privacy
    noise = {k: own.changed(**{field: values[k]}) for k, own in manifest.privacy.noise.items()}
    return manifest.changed(privacy=manifest.privacy.changed(noise=noise))
