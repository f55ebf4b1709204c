"""A paragraph on a study's methods, fit to paste into a paper."""

from collections.abc import Iterator

from wardsum.learning.rows import OWN_TEST_SHARE
from wardsum.researcher.reporting.results import Result
from wardsum.study.manifest import Manifest
from wardsum.study.splits import Folds, Holdout, KeptOut, SiteFolds
from wardsum.text import counted


def methods_paragraph(result: Result) -> str:
    manifest = result.manifest
    sentences = [
        *_patients(result),
        *_held_out(result),
        *dict.fromkeys(filter(None, (method.sentence() for method in manifest.steps))),
        *_protection(result),
    ]
    return " ".join(sentences)


def _patients(result: Result) -> Iterator[str]:
    manifest, task = result.manifest, result.manifest.task
    patients = sum(member.patients for member in manifest.cohort)
    sites = counted(len(manifest.cohort), "simulated site" if result.simulated else "site")
    yield (
        f"The study was run with Wardsum across {sites}, which declared about {patients:,} "
        f"patients in the dataset {manifest.dataset}."
    )
    where = f" where {task.where}, and" if task.where else ""
    yield f"Records were eligible{where} if their outcome was known."
    yield f"The outcome was {task.outcome.describe()}."
    names = ", ".join(column.name for column in task.features)
    yield "The inputs were images." if task.image else f"The variables were {names}."
    if task.encoder:
        yield f"Each site turned them into features with {task.encoder.describe()}."
    if formulas := task.describe_formulas():
        yield f"Derived variables were {'; '.join(formulas)}."


def _held_out(result: Result) -> Iterator[str]:
    manifest = result.manifest
    draw = "a random draw" + (", stratified by outcome" if manifest.task.classes else "")
    how = draw if result.simulated else "a keyed hash that only each site can compute"
    match manifest.split:
        case Holdout(share=share) if share:
            yield _holdout(result, share, how)
        case Folds(count=count):
            if not result.simulated and any(member.own_split for member in manifest.cohort):
                how += ", with the dataset's own test split in the first folds"
            yield (
                f"Patients were divided into {count} folds by {how}. The model was fitted without "
                "each fold in turn, its predictions for the folds were pooled, and the final model "
                "was fitted on all patients."
            )
        case SiteFolds():
            yield (
                "Each site was held out in turn (internal-external cross-validation), the "
                "predictions were pooled, and the final model was fitted on all sites."
            )
        case KeptOut(site=site):
            yield f"The model was judged on the patients of {site}, which took no part in training."
        case Holdout() if manifest.model:
            yield "No patient was held out, so the model was not evaluated."


def _holdout(result: Result, share: float, how: str) -> str:
    cohort = result.manifest.cohort
    drawn = f"{100 * share:.3g}% of patients were held out for evaluation, chosen by {how}"
    if result.simulated:
        own = "The dataset's own test split was held out for evaluation."
        return own if result.simulated == "own-split" else f"{drawn}."
    if not (having := sum(member.own_split is not False for member in cohort)):
        return f"About {drawn}."
    if share < OWN_TEST_SHARE:
        part = f"{100 * share / OWN_TEST_SHARE:.3g}% of the dataset's own test split"
    else:
        more = (share - OWN_TEST_SHARE) / (1 - OWN_TEST_SHARE)
        part = "the dataset's own test split"
        part += f", with {100 * more:.3g}% of the other patients," if more else ""
    if all(member.own_split for member in cohort):
        return f"At each site, {part} was held out for evaluation."
    sites = (
        "a site that had one" if None in (m.own_split for m in cohort) else counted(having, "site")
    )
    return f"At {sites}, {part} was held out. Elsewhere about {drawn}."


def _protection(result: Result) -> Iterator[str]:
    manifest: Manifest = result.manifest
    if manifest.carriage.hides_sites:
        steps = ", then ".join(manifest.carriage.steps())
        yield f"No record left a site: its sums were {steps}, so that only their total was opened."
    else:
        yield "No record left a site, which sent only sums with noise."
    if privacy := manifest.privacy:
        has_ids = all(member.max_rows_per_patient for member in manifest.cohort)
        yield (
            f"With {privacy.mechanism.capitalize()} noise, everything released was together "
            f"(ε = {result.epsilon:.3g}, δ = {privacy.delta:g})-differentially private for one "
            f"{'patient' if has_ids else 'row'} added to or removed from one site."
        )
    elif manifest.rules.min_cell > 1:
        yield (
            "No noise was added, and figures that would rest on fewer than "
            f"{manifest.rules.min_cell} patients were withheld."
        )
    else:
        yield "No noise was added."
