"""What a plan costs a site's patients, from the releases that it allows."""

from collections.abc import Sequence
from itertools import pairwise

from wardsum.learning.methods.releases import Gradients
from wardsum.privacy import accounting
from wardsum.privacy.accounting import Event
from wardsum.study.manifest import Manifest
from wardsum.study.stages import Stage, stages_of


def event(stage: Stage) -> Event:
    privacy = stage.manifest.privacy
    assert privacy
    return Event(
        privacy.mechanism,
        privacy.noise[stage.method.name].multiplier,
        (stage.rounds + stage.retries) * stage.steps,
        stage.release.sampling_rate if isinstance(stage.release, Gradients) else 1,
    )


def exposures(manifest: Manifest, stages: Sequence[Stage] | None = None) -> set[tuple[Event, ...]]:
    """The sets of releases, among those of `stages`, that one patient can be in.

    A patient's split point alone decides whether a fit trains on or evaluates that patient, never
    both, so the study costs what its most exposed point does.
    """
    spans = manifest.split.spans()
    edges = sorted({0.0, 1.0, *(edge for span in spans for edge in span)})
    events = [
        (stage.method.reads == "held-out", event(stage)) for stage in stages or stages_of(manifest)
    ]

    def at(point: float) -> tuple[Event, ...]:
        held_out = [start <= point < end for start, end in spans]
        releases = (one for held in held_out for evaluates, one in events if evaluates == held)
        return tuple(sorted(releases, key=repr))

    return {at(point) for point, _ in pairwise(edges)}


def epsilon(manifest: Manifest, site: str) -> float | None:
    """None without noise."""
    if manifest.privacy is None:
        return None
    factor = manifest.members[site].noise_factor
    return max(
        accounting.epsilon(accounting.scaled(events, factor), manifest.privacy.delta)
        for events in exposures(manifest)
    )
