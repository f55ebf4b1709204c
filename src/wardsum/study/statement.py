"""A request in plain words. Every sentence derives from the terms that the site enforces."""

from wardsum.study.layout import Layout, carrier_for
from wardsum.study.manifest import Manifest, OneOff, Stage
from wardsum.text import counted, visible

_ANALYSES = {
    "table-one": "counts, sums and sums of squares for a table of patient characteristics",
    "logistic-regression": "sums for a logistic regression",
    "survival": "counts of events over time, and sums for a Cox model",
}
_CONTENTS = {
    "imputation": "sums from which missing values are filled in",
    "statistics": "sums of the columns, for scaling",
    "pretrain": "changes to the model's weights, learned without the outcome",
    "train": "changes to the model's weights",
    "forest": "counts of patients by outcome, from which a forest is grown",
    "evaluate": "counts of right and wrong predictions for held-out patients",
}


def patients_and_columns(terms: Manifest | OneOff) -> list[str]:
    if isinstance(terms, OneOff):
        return [f"The script can read every row and column of the table {terms.dataset}."]
    task = terms.task
    inputs = "the images" if task.image else ", ".join(visible(c.name) for c in task.features)
    return [
        f"Patients: {visible(task.describe_rows())} of the dataset {terms.dataset}.",
        f"Columns: {inputs}.",
        f"Outcome: {task.describe_outcome()}.",
    ]


def what_leaves(terms: Manifest | OneOff) -> list[str]:
    if isinstance(terms, OneOff):
        return [
            "The files that the script writes, but only after an owner has seen and released them."
        ]
    lines = []
    for kind in dict.fromkeys(stage.kind for stage in terms.stages):
        stages = [
            stage
            for fit in range(len(terms.fits))
            for stage in terms.stages_of(fit).values()
            if stage.kind == kind
        ]
        if stages:
            lines.append(_releases(terms, stages))
    if terms.site_figures:
        lines.append("A site's own evaluation counts are shown apart only if its owner agrees.")
    if terms.kept_out:
        lines.append(f"{terms.kept_out} does not train; the evaluation counts are its alone.")
    return lines


def _releases(manifest: Manifest, stages: list[Stage]) -> str:
    contents = _ANALYSES[manifest.analysis.kind] if manifest.analysis else _CONTENTS[stages[0].kind]
    size = max(Layout(manifest, stage).size for stage in stages)
    rounds, retries = sum(s.rounds for s in stages), sum(s.retries for s in stages)
    again = f", and up to {counted(retries, 'repeat')} after faults" if retries else ""
    return f"{contents.capitalize()}: {counted(size, 'number')}, {counted(rounds, 'time')}{again}."


def protection(terms: Manifest | OneOff) -> list[str]:
    researcher = terms.researcher.email
    if isinstance(terms, OneOff):
        return [f"{researcher} receives this site's files as they are, with no masks and no noise."]
    if terms.encryption == "none":
        return [f"{researcher} can read each site's own noised numbers.", *_noise(terms)]
    sites = f"{'all' if terms.min_sites == len(terms.cohort) else 'at least'} {terms.min_sites}"
    return [
        f"{researcher} can read only the total over {sites} sites, and the aggregator nothing.",
        f"Each site's numbers are {encryption(terms)}.",
        *_noise(terms),
    ]


def encryption(manifest: Manifest) -> str:
    steps = [
        (True, "masked"),
        (manifest.auxiliaries, f"split into shares for {', '.join(manifest.auxiliaries)}"),
        (manifest.modulus, f"encrypted under a {8 * len(manifest.modulus)}-bit Paillier key"),
        (manifest.ckks_key, "encrypted under CKKS"),
    ]
    return ", then ".join(words for applies, words in steps if applies)


def _noise(manifest: Manifest) -> list[str]:
    if not (privacy := manifest.privacy):
        return ["No noise is added."]
    if manifest.code is None:
        method = "The site's own code limits each patient's influence; no submitted code runs."
    else:
        method = "The code runs on separate groups of patients, and the site limits each result."
    noise = f"{privacy.mechanism.capitalize()} noise"
    if privacy.sharing == "local":
        return [method, f"Each site adds the whole {noise} itself."]
    return [method, f"The sites share the {noise}. It suffices even if one of them colludes."]


def upload_bytes(manifest: Manifest) -> int:
    """What one site sends in one training round."""
    return carrier_for(manifest).size(Layout(manifest, manifest.training).shape)
