"""A study in plain words. Every sentence derives from the manifest, which the site enforces."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby

from wardsum.data.schema import Schema, listed
from wardsum.study.code.ready import ready_model
from wardsum.study.manifest import Manifest
from wardsum.study.stages import Stage
from wardsum.text import counted, visible


def patients_and_columns(manifest: Manifest) -> list[str]:
    task = manifest.task
    inputs = "the images" if task.image else ", ".join(visible(c.name) for c in task.features)
    return [
        f"Patients: {visible(task.describe_rows())} of the dataset {manifest.dataset}.",
        f"Columns: {inputs}.",
        *_features(manifest),
        *(f"Also read, for subgroups: {visible(c.name)}." for c in task.subgroup_columns),
        f"Outcome: {task.outcome.describe()}.",
        *(f"Derived: {formula}." for formula in task.describe_formulas()),
        *([manifest.split.describe()] if manifest.model or manifest.validates else []),
        *_own_split(manifest),
        *manifest.split.describe_stopping(),
        *_labelled(manifest),
    ]


def _features(manifest: Manifest) -> list[str]:
    if not (encoder := manifest.task.encoder):
        return []
    return [
        f"The model sees no image, only features from {encoder.describe()}. Each site runs it "
        "with its own code, and fetches its weights from the Hugging Face Hub if it has no copy."
    ]


def whose_code(manifest: Manifest) -> list[str]:
    if not (manifest.model and (code := manifest.model.code)):
        return []
    if name := ready_model(code):
        return [
            f"Only this site's own. The code below just names Wardsum's {name} and fit, with any "
            "options as constants, so it holds no logic to read."
        ]
    sees = (
        "each image's features, which can identify a patient as the image can, and the study's "
        "columns"
        if manifest.task.encoder
        else "the records described above"
    )
    return [f"The researcher's, in the sandbox. It sees {sees}."]


def _labelled(manifest: Manifest) -> list[str]:
    share = manifest.main.share_used()
    return (
        [f"Training uses the outcomes of {100 * share:.6g}% of its patients."] if share < 1 else []
    )


def _own_split(manifest: Manifest) -> list[str]:
    split = manifest.split
    if not (split.kind == "holdout" and split.share and any(m.own_split for m in manifest.cohort)):
        return []
    return ["Where a dataset has its own test split, that split stands for the first 20%."]


def unpublished_levels(manifest: Manifest, schema: Schema) -> list[str]:
    held, levels = schema.by_name(), list[str]()
    for wanted in manifest.task.stored:
        if (own := held.get(wanted.name)) and own.other:
            levels += [f"{own.name}={level}" for level in wanted.levels if level not in own.levels]
    if not levels:
        return []
    return [
        "It tells apart some levels that this site publishes only as other, if its rows have them: "
        f"{listed(levels, len(levels))}."
    ]


def limits_on_rows(manifest: Manifest) -> list[str]:
    """What noise needs done to the records. How many it touched would depend on the patients."""
    if not manifest.privacy:
        return []
    return [*_clipping(manifest), *_caps(manifest)]


def _clipping(manifest: Manifest) -> Iterator[str]:
    task, names = manifest.task, defaultdict[str, list[str]](list)
    is_measured = not (task.classes or task.outcome.kind in ("labels", "mask"))
    features = () if task.beyond_bounds else task.features
    for column in (*features, *([task.outcome.column] if is_measured else [])):
        if column.bounds:
            names["from {:.12g} to {:.12g}".format(*column.bounds)].append(visible(column.name))
    if names:
        ranges = "; ".join(f"{', '.join(alike)} {bounds}" for bounds, alike in names.items())
        yield f"With noise, values are clipped to the schema's bounds: {ranges}."


def _caps(manifest: Manifest) -> Iterator[str]:
    sites = defaultdict[int, list[str]](list)
    for member in manifest.cohort:
        if member.max_rows_per_patient:
            sites[member.max_rows_per_patient].append(member.email)
    for cap, alike in sites.items():
        where = f" at {', '.join(alike)}" if len(alike) < len(manifest.cohort) else ""
        yield f"With noise, the study uses at most {counted(cap, 'row')} of each patient{where}."


def what_leaves(manifest: Manifest, stages: Sequence[Stage]) -> list[str]:
    sums = [stage for stage in stages if stage.part == "sums"]
    lines = [_releases(list(alike)) for _, alike in groupby(sums, lambda s: s.method.kind)]
    if manifest.asks_for_figures:
        lines.append("A site's own figures are shown apart only if its owner agrees.")
    return lines


def _releases(stages: Sequence[Stage]) -> str:
    """Of stages that release the same kind of thing."""
    contents, size = stages[0].method.describe(), counted(max(s.size for s in stages), "number")
    times = counted(sum(stage.fits * stage.rounds for stage in stages), "time")
    retries = sum(stage.fits * stage.retries for stage in stages)
    again = f", and up to {counted(retries, 'repeat')} after faults" if retries else ""
    start = contents[0].upper() + contents[1:]
    if stages[0].hidden:
        return (
            f"{start}. It comes from sums that only the sites can open: {size}, at most "
            f"{times}{again}."
        )
    if stages[0].manifest.privacy:
        return f"{start}, as sums with noise: {size}, {times}{again}."
    return f"{start}, as exact sums: {size}, {times}{again}."


def protection(manifest: Manifest, stages: Sequence[Stage]) -> list[str]:
    lines = secrecy(manifest, [stage.hidden for stage in stages if stage.part == "sums"])
    if not manifest.carriage.hides_sites:
        return lines
    if not manifest.fixed_cohort:
        return [*lines, "Sites may come and go, so none can check what the researcher sends it."]
    return [*lines, "Each site checks every total, and works out the next round for itself."]


def secrecy(manifest: Manifest, hidden: Sequence[bool] = ()) -> list[str]:
    """`hidden` says of each stage's sums whether only the sites can open them."""
    researcher = manifest.researcher.email
    if not manifest.carriage.hides_sites:
        return [f"{researcher} can read each site's own noised numbers.", *_noise(manifest)]
    sites = f"{'all' if manifest.fixed_cohort else 'at least'} {manifest.attendance.min_sites}"
    reads = f"can read only the total over {sites} sites"
    if any(hidden):
        totals = "none of the sums" if all(hidden) else f"exact sums only over {sites} sites"
        reads = f"can read the results listed, but {totals}"
    sets_apart = not all(map(manifest.split.trains, manifest.members))
    caveat = ["A site that is held out is alone in its evaluation, and absent from training."]
    return [
        f"{researcher} {reads}. The aggregator can read nothing.",
        *(caveat if sets_apart else []),
        f"Each site's numbers are {', then '.join(manifest.carriage.steps())}.",
        *_noise(manifest),
    ]


def _noise(manifest: Manifest) -> list[str]:
    if not (privacy := manifest.privacy):
        least = manifest.rules.min_cell
        floor = f"No figure of Wardsum's own methods rests on fewer than {least} patients."
        floors = [floor] if manifest.fixed_cohort and least > 1 else []
        return ["No noise is added.", *floors, *_start(manifest)]
    if manifest.files:
        method = "The code runs on separate groups of patients, and the site limits each result."
    else:
        method = "The site's own code limits each patient's influence; no submitted code runs."
    noise = f"{privacy.mechanism.capitalize()} noise"
    if privacy.sharing == "local":
        return [method, f"Each site adds the whole {noise} itself."]
    return [method, f"The sites share the {noise}. It suffices even if one of them colludes."]


def _start(manifest: Manifest) -> list[str]:
    model = manifest.model
    if model and model.checkpoint:
        return [f"The model starts from the public weights {model.checkpoint}, which sites check."]
    return []


def warnings(manifest: Manifest, site: str) -> Iterator[str]:
    if manifest.privacy:
        return
    if manifest.fixed_cohort:
        yield (
            "Without noise, patients are protected by rules on small groups, not by a proof. The "
            "rules rely on the other hospitals: one that helps the researcher can open the totals."
        )
    else:
        yield (
            "Rounds may go on without a site. The researcher then reads every total and chooses "
            "what each round computes on, so the totals can reveal a site or a single patient."
        )
    if manifest.model:
        yield "A model trained without noise can reveal patients."
    if manifest.model and manifest.model.supplied and not manifest.model.checkpoint:
        yield (
            "The starting weights come from a file of the researcher's, which this site cannot "
            "check. Crafted weights can draw patients' rows out of honest code."
        )
    yield from dict.fromkeys(warning for method in manifest.steps for warning in method.warnings())
    if manifest.split.needs_consent:
        yield (
            "Each site is left out in turn. The researcher will see this site's own figures, and "
            "can work out its own means and updates by subtraction. So the rules on small groups "
            "are applied to each site alone, and approval needs your consent to its own figures."
        )
    elif not manifest.split.trains(site):
        yield (
            "This site is the one kept out: the researcher will see its own figures. Beside a "
            "study in which it trains, its own means and updates follow by subtraction."
        )
