"""What the site holds, and what studies have cost its patients. No page shows a true record."""

from wardsum.datasite.datasets.dataset import Dataset
from wardsum.datasite.datasets.preview import preview
from wardsum.datasite.site import Site
from wardsum.errors import WardsumError
from wardsum.web.pages import Page, PageError, Pages, Redirect, Reply, Visit

_MOCK_ROWS, _COLUMNS, _CHARGES = 8, 100, 20

pages = Pages()


@pages.get("/datasets")
def datasets(site: Site, visit: Visit) -> Reply:
    return Page("datasets.html", {"datasets": site.datasets.all()})


def dataset_of(site: Site, name: str) -> Dataset:
    if found := site.datasets.find(name):
        return found
    raise PageError(404, "There is no such dataset.", "Choose one from the list.")


@pages.get("/datasets/{name}")
def dataset(site: Site, visit: Visit, name: str, problem: WardsumError | None = None) -> Reply:
    from wardsum.data.schema.mock import published_mock

    found = dataset_of(site, name)
    number, schema = visit.number("page"), found.columns
    columns = schema.columns[number * _COLUMNS : (number + 1) * _COLUMNS]
    mock = published_mock(schema, _MOCK_ROWS)[[column.name for column in columns]]
    own_mock = site.datasets.own_mock(name)
    cards = site.party.roster.cards().values()
    shown = {
        "dataset": found,
        "image": schema.describe_image(),
        "mask": schema.mask and schema.mask.describe(),
        "listing": (columns, number, len(schema.columns) > (number + 1) * _COLUMNS),
        "mock": mock.astype(object).to_numpy(dtype=object, na_value="").tolist(),
        "policy": site.policy(name),
        "own_mock": own_mock and preview(found, own_mock),
        "researchers": [card for card in cards if card.role == "researcher"],
    }
    return Page("dataset.html", shown, problem)


@pages.post("/datasets/{name}/publish")
def publish(site: Site, visit: Visit, name: str) -> Reply:
    try:
        require_shown(site, visit, name)
        if not (visit.text("fit") and (to := visit.text("to"))):
            raise WardsumError(
                "Nothing was published.", "Choose who may see it, and say that it is fit for that."
            )
        site.publish(name, [] if to == "*" else [to])
    except WardsumError as error:
        return dataset(site, visit, name, error)
    return Redirect(f"/datasets/{name}", f"You have published {name}.")


def require_shown(site: Site, visit: Visit, name: str) -> None:
    """A name's version never repeats, even if it is withdrawn and added again."""
    if visit.text("version") != str(dataset_of(site, name).version):
        raise PageError(409, f"{name} has changed since you were shown it.", "Read it again.")


@pages.get("/budget")
def budget(site: Site, visit: Visit) -> Reply:
    accounts = [(name, balance, site.policy(name)) for name, balance in site.budget().items()]
    shown = {"accounts": accounts, "frozen": site.records.ledger.frozen, "most": _CHARGES}
    return Page("budget.html", shown | {"names": site.records.requests.names()})


@pages.post("/alerts/{study}/clear")
def clear_alert(site: Site, visit: Visit, study: str) -> Reply:
    site.clear_alerts(study)
    return Redirect("/budget", "You have cleared the alert.")
