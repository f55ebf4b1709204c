"""Why a study cannot be served. Nothing here depends on a patient."""

import math
from collections.abc import Iterator, Sequence

from wardsum.privacy.graph.spec import problems as graph_problems
from wardsum.privacy.noise import MAX_STEPS, MIN_STEPS
from wardsum.study.manifest import Manifest
from wardsum.study.needs import Needs
from wardsum.study.policy import Policy
from wardsum.study.stages import Stage


def of_plan(manifest: Manifest, stages: Sequence[Stage]) -> list[str]:
    """At any site, whatever its policy."""
    graph = manifest.model.graph if manifest.model else None
    problems = graph_problems(graph) if graph else []
    manifest.carriage.check_key()
    for stage in stages:
        name = stage.method.name
        if manifest.privacy and math.isinf(stage.sensitivity):
            return [f"the {name} step cannot be run with noise"]
        if not stage.fits_a_word:
            problems.append(f"the sums of the {name} step would not fit in 64 bits")
        if manifest.privacy and not all(
            MIN_STEPS <= stage.noise(member, sites) <= MAX_STEPS
            for member in manifest.cohort
            for sites in (manifest.attendance.min_sites, len(manifest.cohort))
        ):
            problems.append(f"the noise of the {name} step does not suit its grid")
    return problems


def under_policy(
    manifest: Manifest, stages: Sequence[Stage], policy: Policy, site: str
) -> Iterator[str]:
    yield from _sums(manifest, policy)
    yield from _small_cells(manifest, policy, site)
    releases = sum(stage.fits * (stage.rounds + stage.retries) for stage in stages)
    if releases > policy.max_releases:
        yield f"it plans {releases:,} releases; the policy allows {policy.max_releases:,}"
    values = sum(tensor.size for tensor in manifest.chain.setup.tensors.values())
    if values > policy.max_model_values:
        yield f"the model has {values:,} values; the policy allows {policy.max_model_values:,}"
    yield from Needs.of(manifest, site).beyond(
        "the policy allows",
        memory=policy.study_memory_mb << 20,
        run_memory=policy.run_memory_mb << 20,
        disk=policy.scratch_disk_mb << 20,
    )
    cap, allowed = manifest.members[site].row_cap, policy.max_rows_per_patient
    if manifest.privacy and cap > allowed:
        yield f"it uses up to {cap:,} rows of a patient; the policy allows {allowed:,}"
    if manifest.privacy and manifest.privacy.shard_seconds > policy.run_seconds:
        yield f"a shard would run for more than {policy.run_seconds:g} seconds"


def _sums(manifest: Manifest, policy: Policy) -> Iterator[str]:
    privacy = manifest.privacy
    if not (privacy or manifest.carriage.hides_sites):
        yield "updates would leave neither masked nor noised"
    idle = sum(not manifest.split.trains(site) for site in manifest.members)
    in_a_sum = manifest.attendance.min_sites - idle
    if not (privacy and privacy.sharing == "local"):
        if in_a_sum < policy.min_sites:
            yield (
                f"the policy needs {policy.min_sites} sites in every sum, or local noise; "
                f"the study allows {in_a_sum}"
            )
        elif manifest.asks_for_figures and manifest.rules.min_sites < policy.min_sites:
            yield f"sites that keep their figures could make a sum of fewer than {policy.min_sites}"
    may_change = {"never": False, "with-noise": bool(privacy), "always": True}
    if not (manifest.fixed_cohort or may_change[policy.changing_cohort]):
        yield f"the cohort may change between rounds; the policy says {policy.changing_cohort!r}"


def _small_cells(manifest: Manifest, policy: Policy, site: str) -> Iterator[str]:
    alone = policy.small_cells == "site" or not manifest.fixed_cohort
    declaring = [manifest.members[site]] if alone else manifest.cohort
    if sum(member.patients for member in declaring) < policy.min_patients:
        who = "the dataset declares" if alone else "the sites together declare"
        yield f"{who} fewer than {policy.min_patients} patients"
    if manifest.privacy:
        return
    rules = manifest.rules
    if rules.min_cell < policy.min_cell or rules.min_patients < policy.min_patients:
        yield (
            f"the policy needs {policy.min_cell} patients in every figure and "
            f"{policy.min_patients} in every step; the study was planned with {rules.min_cell} "
            f"and {rules.min_patients}"
        )
    if policy.small_cells == "site":
        for method in manifest.steps:
            if not method.protects_one_site:
                yield (
                    "the policy protects small cells at this site alone, which the sums of the "
                    f"{method.name} step cannot"
                )
