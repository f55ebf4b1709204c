"""What a plan costs a site's patients, from the releases that it allows."""

from itertools import pairwise

from wardsum.privacy import accounting
from wardsum.privacy.accounting import Event
from wardsum.study.layout import Layout
from wardsum.study.manifest import Manifest, Stage


def event(manifest: Manifest, stage: Stage) -> Event:
    assert manifest.privacy
    layout = Layout(manifest, stage)
    return Event(
        manifest.privacy.mechanism,
        stage.multiplier,
        (stage.rounds + stage.retries) * layout.steps,
        manifest.privacy.sampling_rate if layout.source == "gradient" else 1,
    )


def exposures(manifest: Manifest) -> set[tuple[Event, ...]]:
    """The releases that one patient can be in.

    A patient's lot alone decides whether a fit trains on or evaluates that patient, never both,
    so the study costs what its most exposed lot does.
    """
    edges = sorted({0.0, 1.0, *(edge for held_out in manifest.fits for edge in held_out)})
    events = [(stage.kind == "evaluate", event(manifest, stage)) for stage in manifest.stages]
    return {
        tuple(
            sorted(
                (
                    release
                    for start, end in manifest.fits
                    for evaluates, release in events
                    if evaluates == (start <= lot < end)
                ),
                key=repr,
            )
        )
        for lot, _ in pairwise(edges)
    }


def epsilon(manifest: Manifest, site: str) -> float | None:
    """None without noise."""
    if manifest.privacy is None:
        return None
    factor = manifest.members[site].noise_factor
    return max(
        accounting.epsilon(accounting.scaled(events, factor), manifest.privacy.delta)
        for events in exposures(manifest)
    )
