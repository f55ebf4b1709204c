"""One function for each thing that a notebook shows."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from markupsafe import Markup

from wardsum.notebook.markup import code, figure, folded, page, paragraph, section, table, title
from wardsum.text import counted

if TYPE_CHECKING:
    from wardsum.data.schema import Schema
    from wardsum.datasite.approval.review import Review
    from wardsum.datasite.approval.trial import Trial as OwnersTrial
    from wardsum.datasite.datasets.dataset import Dataset
    from wardsum.datasite.store.ledger import Balance
    from wardsum.datasite.store.requests import Entry
    from wardsum.learning.findings import Findings, Metrics
    from wardsum.researcher.reporting.overview import Overview
    from wardsum.researcher.reporting.results import Result
    from wardsum.simulator.scripts import ScriptTrial
    from wardsum.simulator.simulate import Simulation
    from wardsum.simulator.trial import Trial
    from wardsum.study.messages import Offer

_MOST_COLUMNS = 200


# Results


def findings(found: "Findings") -> str:
    return page(*_found([found]), section("Notes", found.notes))


def metrics(measured: "Metrics") -> str:
    figures = measured.headline()
    return page(table("", [*measured.titles.values()], [map(_number, figures.values())]))


def result(shown: "Result") -> str:
    return page(*_result(shown))


def simulation(shown: "Simulation") -> str:
    summary, titles = shown.summary, shown.result.titles
    baselines = summary.get("baselines") or {}
    alone = enumerate(baselines.get("single_site", ()), 1)
    compared = {
        "Federated, exactly": summary,
        "Pooled": baselines.get("pooled"),
        **{f"Site {number} alone": own for number, own in alone},
        **{f"ε = {point['epsilon']:g}": point for point in summary.get("curve", ())},
    }
    rows = [
        [name, *(_number(figures.get(key)) for key in titles)]
        for name, figures in compared.items()
        if figures
    ]
    exact = table("In this simulation", ["Held-out patients", *titles.values()], rows)
    return page(*_result(shown.result), exact if shown.result.metrics else Markup())


def _result(shown: "Result") -> list[Markup]:
    curve, request = shown.learning_curve(), shown.request
    noise = (
        "No noise was added."
        if shown.epsilon is None
        else f"ε = {shown.epsilon:.3g}, δ = {request.delta:g}."
    )
    return [
        title(f"{shown.manifest.name} ({shown.id})"),
        paragraph(f"{counted(len(shown.manifest.cohort), 'site')} took part. {noise}"),
        *_found(shown.findings),
        figure("Learning curves", curve) if curve else Markup(),
        section("Notes", shown.notes),
        folded("What left each site", section("", [*request.what_leaves(), *request.protection()])),
    ]


def _found(each: Sequence["Findings"]) -> list[Markup]:
    return [
        *(table(*text) for found in each for text in found.tables()),
        *(figure(*plot) for found in each for plot in found.plots().items()),
    ]


def trial(tried: "Trial | OwnersTrial | ScriptTrial") -> str:
    return page(section("On mock data", tried.lines), code("The code printed", tried.log))


# Requests


def status(overview: "Overview") -> str:
    planned = counted(overview.out_of, "release")
    sites = [(site, standing.words) for site, standing in overview.sites.items()]
    return page(
        title(f"{overview.name} ({overview.id}): {overview.state}"),
        paragraph(f"{overview.releases:,} of {planned}." if overview.planned else ""),
        table("", ["Site", "Standing"], sites),
    )


def studies(overviews: Sequence["Overview"]) -> str:
    rows = [
        (each.id, each.state, f"{each.releases}/{each.out_of}", each.dataset, each.name)
        for each in overviews
    ]
    return _listing(["Id", "State", "Releases", "Dataset", "Name"], rows, "Nothing is submitted.")


def requests(entries: Sequence["Entry"]) -> str:
    rows = [
        (e.id, e.state, e.kind, e.researcher, e.dataset, _epsilon(e.epsilon), e.name)
        for e in entries
    ]
    columns = ["Id", "State", "Kind", "From", "Dataset", "ε", "Name"]
    return _listing(columns, rows, "There are no such requests.")


def request(entry: "Entry") -> str:
    return requests([entry])


def review(shown: "Review") -> str:
    entry = shown.entry
    return page(
        paragraph(f"Request {entry.id} is {entry.state}. {entry.reason or entry.held}"),
        title(entry.name),
        section("Warnings", shown.warnings),
        section("In the way", shown.obstacles),
        section("Needs your override", shown.overlaps),
        *(section(heading, lines) for heading, lines in shown.answers.items()),
        *(code(f"Code in {path}", text or " ") for path, text in shown.files.items()),
        *(
            section(f"Changes from {shown.replaces}: {heading.lower()}", lines)
            for heading, lines in shown.changes.items()
        ),
        code("Changes in the code", shown.diff),
    )


# Datasets


def offered(published: Mapping[str, Mapping[str, "Offer"]]) -> str:
    blocks = [block for name, offers in published.items() for block in _offers(name, offers)]
    return page(*blocks or [paragraph("No pinned site has published a dataset to you.")])


def offers(by_site: Mapping[str, "Offer"]) -> str:
    return offered({offer.name: by_site for offer in by_site.values()})


def _offers(name: str, by_site: Mapping[str, "Offer"]) -> list[Markup]:
    rows = [
        (
            site,
            offer.version,
            _size(offer),
            "required" if offer.policy.require_noise else "optional",
            offer.policy.min_sites,
            offer.summary,
        )
        for site, offer in by_site.items()
    ]
    holders = dict["Schema", list[str]]()
    for site, offer in by_site.items():
        if not offer.scripts_only:
            holders.setdefault(offer.columns, []).append(site)
    return [
        table(name, ["Site", "Version", "Size", "Noise", "Fewest sites", "About"], rows),
        *(
            folded(f"Columns at {', '.join(sites)}", *_columns(schema))
            for schema, sites in holders.items()
        ),
    ]


def datasets(held: Sequence["Dataset"]) -> str:
    rows = [(d.name, d.version, _size(d), _readers(d), d.summary) for d in held]
    return _listing(["Name", "Version", "Size", "Published to", "About"], rows, "There are none.")


def dataset(held: "Dataset") -> str:
    return page(
        title(f"{held.name}, version {held.version}"),
        paragraph(f"{_size(held).capitalize()}. Published to {_readers(held)}. {held.summary}"),
        *([] if held.scripts_only else _columns(held.columns)),
        section("Notes, for you alone", held.notes),
    )


def budget(balances: Mapping[str, "Balance"]) -> str:
    rows = [
        (name, _epsilon(spent.epsilon), f"{spent.delta:g}", len(spent.noiseless + spent.breached))
        for name, spent in balances.items()
    ]
    columns = ["Dataset", "ε of studies with noise", "δ", "Requests with no bound"]
    return _listing(columns, rows, "There are no datasets.")


def _columns(schema: "Schema") -> list[Markup]:
    rows = [
        (
            column.name,
            column.kind,
            "{:g} to {:g}".format(*column.bounds) if column.bounds else ", ".join(column.levels),
            column.unit,
            column.description,
        )
        for column in schema.columns[:_MOST_COLUMNS]
    ]
    rest = len(schema.columns) - len(rows)
    return [
        paragraph(f"Images of {image}." if (image := schema.describe_image()) else ""),
        paragraph(f"Masks of {schema.mask.describe()}." if schema.mask else ""),
        table("", ["Column", "Kind", "Values", "Unit", "Meaning"], rows),
        paragraph(f"And {counted(rest, 'more column')}." if rest else ""),
    ]


def _size(held: "Dataset | Offer") -> str:
    if held.scripts_only:
        return "for scripts only"
    return f"about {counted(held.patients, held.unit)}"


def _readers(held: "Dataset") -> str:
    return held.readers("every pinned researcher")


def _listing(columns: Sequence[str], rows: Sequence[Iterable[object]], otherwise: str) -> str:
    return page(table("", columns, rows) if rows else paragraph(otherwise))


def _epsilon(value: float | None) -> str:
    return "no noise" if value is None else f"{value:.3g}"


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"
