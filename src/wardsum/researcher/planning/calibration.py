"""From a study's ε to the noise of each stage. It uses declared sizes alone, never a record."""

import math
from collections.abc import Mapping

from wardsum.errors import WardsumError
from wardsum.privacy import accounting
from wardsum.privacy.clipping import MAX_SUMMED_STEPS
from wardsum.privacy.noise import MAX_STEPS, MIN_STEPS
from wardsum.study import cost
from wardsum.study.layout import Layout
from wardsum.study.manifest import Manifest, Stage

# How the budget is divided. Under Gaussian noise these are shares of ε², under Laplace of ε.
_SHARES = {"statistics": 0.1, "imputation": 0.15, "pretrain": 0.1}
# DP-SGD's step is the distance over √(steps × (gradient² + noise²)), as for convex losses.
# These and the shares were chosen on scikit-learn's own sets and on synthetic ones.
_DISTANCE, _GRADIENT = 3.5, 0.25


def calibrated(manifest: Manifest, epsilon: float | Mapping[str, float]) -> Manifest:
    assert manifest.privacy
    wanted = _by_site(manifest, epsilon)
    stages = [_with(s, multiplier=_relative_noise(manifest, s)) for s in manifest.stages]
    # With one fit, held-out patients are in no other release, so evaluation has the whole ε too.
    apart = [len(manifest.fits) == 1 and stage.kind == "evaluate" for stage in stages]
    factors = {}
    for group in set(apart):
        own = tuple(stage for stage, place in zip(stages, apart, strict=True) if place == group)
        exposures = [e for e in cost.exposures(manifest.model_copy(update={"stages": own})) if e]
        for budget in set(wanted.values()):
            factors[group, budget] = max(
                accounting.calibrate(events, budget, manifest.privacy.delta) for events in exposures
            )
    loosest = max(wanted.values())
    cohort = tuple(
        member.model_copy(
            update={
                "noise_factor": max(
                    factors[group, wanted[member.email]] / factors[group, loosest]
                    for group in apart
                )
            }
        )
        for member in manifest.cohort
    )
    manifest = manifest.model_copy(update={"cohort": cohort})
    noised = [
        _with(stage, multiplier=stage.multiplier * factors[group, loosest])
        for stage, group in zip(stages, apart, strict=True)
    ]
    return manifest.model_copy(update={"stages": tuple(_on_grid(manifest, s) for s in noised)})


def learning_rate(manifest: Manifest) -> float:
    """The more noise there is, the shorter the way that is worth travelling."""
    assert manifest.privacy
    stage, layout = manifest.training, Layout(manifest, manifest.training)
    noise = relative_noise(manifest) * math.sqrt(layout.size / layout.steps)
    spread = math.sqrt(stage.rounds * layout.steps * (_GRADIENT**2 + noise**2))
    return _DISTANCE / (spread * stage.clip)


def relative_noise(manifest: Manifest) -> float:
    """The deviation on each value of a round's mean update, as a share of the clipping bound."""
    assert manifest.privacy
    layout, members = Layout(manifest, manifest.training), list(manifest.cohort)
    if layout.source == "shards":
        summed = float(sum(member.shards for member in members))
    else:
        summed = sum(member.patients for member in members) * manifest.training_share(0)
    summed *= manifest.privacy.sampling_rate * manifest.sites_per_round / len(members)
    return layout.total_noise(members[: manifest.sites_per_round]) / layout.stage.clip / summed


def _by_site(manifest: Manifest, epsilon: float | Mapping[str, float]) -> dict[str, float]:
    if not isinstance(epsilon, Mapping):
        return dict.fromkeys(manifest.members, epsilon)
    given = {site.lower(): value for site, value in epsilon.items()}
    if missing := manifest.members.keys() - given.keys():
        raise WardsumError(f"The study gives no ε for {min(missing)}.", "Give one for every site.")
    return {site: given[site] for site in manifest.members}


def _relative_noise(manifest: Manifest, stage: Stage) -> float:
    event = cost.event(manifest, stage)
    of_kind = sum(other.kind == stage.kind for other in manifest.stages)
    effort = event.count * of_kind / _SHARES.get(stage.kind, 0.9)
    return event.rate * (effort if event.mechanism == "laplace" else math.sqrt(effort))


def _on_grid(manifest: Manifest, stage: Stage) -> Stage:
    """The coarsest grid on which rounding is negligible, since a finer one takes more bytes."""
    layout = Layout(manifest, _with(stage, unit=MAX_SUMMED_STEPS))
    noises = [
        layout.noise(member, sites) / MAX_SUMMED_STEPS
        for member in manifest.cohort
        for sites in (manifest.min_sites, len(manifest.cohort))
    ]
    if math.isinf(max(noises)):
        raise WardsumError(
            f"This {stage.kind} cannot be run with noise: its intervals would be wrong.",
            "Remove privacy=, or train ws.models.Logistic with ws.DPSGD.",
        )
    # Rounding a vector moves it by up to the root of its length, or under L1 by the length.
    assert manifest.privacy
    rounding = layout.size ** (1 / manifest.privacy.norm)
    wanted = max(512 * rounding, 2**12, 2 * MIN_STEPS / min(noises))
    finest = min(MAX_SUMMED_STEPS, MAX_STEPS / 2 / max(noises))
    return _with(stage, unit=max(1, int(min(wanted, finest))))


def _with(stage: Stage, **changes: float) -> Stage:
    return stage.model_copy(update=changes)
