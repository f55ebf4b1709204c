"""Adding, updating and withdrawing a dataset, and opting its patients out."""

import hashlib
from typing import Any

from wardsum.datasite.console.datasets import dataset_of, require_shown
from wardsum.datasite.console.received import Received, received
from wardsum.datasite.datasets.dataset import Dataset
from wardsum.datasite.site import Site
from wardsum.errors import WardsumError
from wardsum.study.messages import OPEN
from wardsum.text import counted
from wardsum.web.app import MOST_FILES
from wardsum.web.pages import Page, Pages, Redirect, Reply, Visit

UPLOAD_BYTES = 256 << 20

_LIMITS = {"megabytes": UPLOAD_BYTES >> 20, "most_files": MOST_FILES}

pages = Pages()


@pages.get("/add-dataset")
def adding(site: Site, visit: Visit, problem: WardsumError | None = None) -> Reply:
    from wardsum.data.recipes.choice import RECIPES

    shown = {"typed": visit.text, "recipes": RECIPES, "datasets": site.datasets.all()}
    return Page("add_dataset.html", shown | _LIMITS, problem)


@pages.post("/add-dataset", UPLOAD_BYTES)
def add(site: Site, visit: Visit) -> Reply:
    try:
        with received(site, visit) as files:
            added = site.add_dataset(
                visit.text("name").strip(),
                files.required("source"),
                **_reading(visit, files),
                drop=_names(visit.text("drop")),
                keep=_names(visit.text("keep")),
                recipe=visit.text("recipe") or None,
                outcome=visit.text("outcome").strip() or None,
                summary=visit.text("summary"),
                same_patients_as=visit.text("same_patients_as") or None,
            )
    except WardsumError as error:
        return adding(site, visit, error)
    notice = f"You have added {added.name}. Nobody sees anything of it until you publish it."
    return Redirect(f"/datasets/{added.name}", notice)


@pages.get("/datasets/{name}/change")
def changing(
    site: Site,
    visit: Visit,
    name: str,
    problem: WardsumError | None = None,
    unconfirmed: Dataset | None = None,
) -> Reply:
    shown = {
        "dataset": dataset_of(site, name),
        "open_requests": _open_requests(site, name),
        "unconfirmed": unconfirmed,
        "digest": unconfirmed and _digest(unconfirmed),
        "typed": visit.text,
    }
    return Page("change_dataset.html", shown | _LIMITS, problem)


@pages.post("/datasets/{name}/change/opt-out", UPLOAD_BYTES)
def opt_out(site: Site, visit: Visit, name: str) -> Reply:
    try:
        with received(site, visit) as files:
            listed = files.optional("list")
            ids = [line.strip() for line in visit.text("ids").splitlines() if line.strip()]
            if listed and (ids or listed.is_dir()):
                raise WardsumError("There are two lists.", "Type the ids, or choose one file.")
            allow_absent = bool(visit.text("allow_absent"))
            named, held = site.opt_out(name, listed or ids, allow_absent=allow_absent)
    except WardsumError as error:
        return changing(site, visit, name, error)
    rest = f" The other {named - held:,} stay out of later versions." if held < named else ""
    return Redirect(f"/datasets/{name}", f"{counted(held, 'patient')} of {name} opted out.{rest}")


@pages.post("/datasets/{name}/change/update", UPLOAD_BYTES)
def update(site: Site, visit: Visit, name: str) -> Reply:
    unconfirmed: list[Dataset] = []

    def confirm(new: Dataset) -> bool:
        if not (confirmed := visit.text("confirmed") == _digest(new)):
            unconfirmed.append(new)
        return confirmed

    try:
        require_shown(site, visit, name)
        if (count := _open_requests(site, name)) and visit.text("ends") != str(count):
            raise WardsumError(
                f"The update would end {counted(count, 'open request')}.",
                "Nothing was changed. Tick the box that says so.",
            )
        with received(site, visit) as files:
            site.update_dataset(
                name,
                files.required("source"),
                **_reading(visit, files),
                confirm=confirm,
            )
    except WardsumError as error:
        return changing(site, visit, name, error, *unconfirmed)
    return Redirect(f"/datasets/{name}", f"You have updated {name}.")


@pages.post("/datasets/{name}/change/withdraw")
def withdraw(site: Site, visit: Visit, name: str) -> Reply:
    try:
        require_shown(site, visit, name)
        if visit.text("name").strip() != name:
            raise WardsumError("Nothing was withdrawn.", f"Type its name, `{name}`, to confirm.")
        site.remove_dataset(name)
    except WardsumError as error:
        return changing(site, visit, name, error)
    return Redirect("/datasets", f"You have withdrawn {name}, and its rows are deleted.")


def _reading(visit: Visit, files: Received) -> dict[str, Any]:
    """The fields that the forms for adding and for updating share."""
    return {
        **{name: files.optional(name) for name in ("schema", "mapping", "labels", "cohort")},
        "patient_id": visit.text("patient_id").strip() or None,
        "independent_rows": bool(visit.text("independent_rows")),
    }


def _open_requests(site: Site, name: str) -> int:
    return sum(entry.dataset == name for entry in site.requests(*OPEN))


def _digest(dataset: Dataset) -> str:
    """Of all that the owner is asked to confirm."""
    public = f"{dataset.patients} {dataset.rows} {dataset.unit} {dataset.columns.to_toml()}"
    return hashlib.sha256(public.encode()).hexdigest()


def _names(typed: str) -> list[str]:
    return [name.strip() for name in typed.split(",") if name.strip()]
