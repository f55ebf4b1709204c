"""What the site holds, and what studies have cost its patients. No page shows a true record."""

from wardsum.data.schema import describe_image
from wardsum.datasite.site import Site
from wardsum.web.pages import Page, PageError, Pages, Redirect, Reply, Visit

_MOCK_ROWS, _COLUMNS, _CHARGES = 8, 100, 20

pages = Pages()


@pages.get("/datasets")
def datasets(site: Site, visit: Visit) -> Reply:
    return Page("datasets.html", {"datasets": site.datasets.all()})


@pages.get("/datasets/{name}")
def dataset(site: Site, visit: Visit, name: str) -> Reply:
    if not (found := site.datasets.find(name)):
        raise PageError(404, "There is no such dataset.", "Choose one from the list.")
    number, schema = visit.number("page"), found.columns
    columns = schema.columns[number * _COLUMNS : (number + 1) * _COLUMNS]
    mock = site.datasets.mock(name, _MOCK_ROWS).frame[[column.name for column in columns]]
    shown = {
        "dataset": found,
        "image": schema.image and describe_image(schema.image),
        "listing": (columns, number, len(schema.columns) > (number + 1) * _COLUMNS),
        "mock": mock.astype(object).to_numpy(dtype=object, na_value="").tolist(),
        "policy": site.policy(name),
        "own_mock": (own := site.datasets.own_mock(name)) and list(own.files),
    }
    return Page("dataset.html", shown)


@pages.get("/budget")
def budget(site: Site, visit: Visit) -> Reply:
    accounts = [(name, balance, site.policy(name)) for name, balance in site.budget().items()]
    shown = {"accounts": accounts, "frozen": site.records.ledger.frozen, "most": _CHARGES}
    return Page("budget.html", shown)


@pages.post("/alerts/{study}/clear")
def clear_alert(site: Site, visit: Visit, study: str) -> Reply:
    site.clear_alerts(study)
    return Redirect("/budget", "You have cleared the alert.")
