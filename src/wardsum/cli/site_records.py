"""A hospital's commands for its ledger and its audit log."""

import json
from pathlib import Path
from typing import Annotated

import typer

from wardsum.cli.options import SITE_HOME, Home, Json, Yes, answer, confirm, open_site, say, table
from wardsum.errors import WardsumError
from wardsum.text import counted

app = typer.Typer()


def _budget(home: Path) -> tuple[dict[str, object], str]:
    site = open_site(home)
    accounts, rows = {}, []
    for name, balance in site.budget().items():
        policy, unbounded = site.policy(name), len(balance.noiseless)
        accounts[name] = {
            "epsilon": None if unbounded else balance.epsilon,
            "epsilon_spent": balance.epsilon,
            "delta_spent": balance.delta,
            **policy.model_dump(include={"epsilon_budget", "delta_budget"}),
            **balance.model_dump(),
        }
        rows.append(
            (
                name,
                f"no bound: {counted(unbounded, 'request')} without noise"
                if unbounded
                else f"{balance.epsilon:.3g}",
                f"{balance.epsilon:.3g} of {policy.epsilon_budget:g}",
                f"{balance.delta:.3g} of {policy.delta_budget:g}",
            )
        )
    frozen = site.records.ledger.frozen
    text = table(["Dataset", "Total ε", "ε spent", "δ spent"], rows)
    warning = (
        "\nThe ledger is frozen. Check it, then run `wardsum site reconcile`." if frozen else ""
    )
    return {"datasets": accounts, "frozen": frozen}, text + warning


@app.command()
def budget(home: Home = SITE_HOME, as_json: Json = False) -> None:
    """Show what studies have cost each dataset's patients.

    \b
    Example: wardsum site budget
    """
    answer(as_json, *_budget(home))


@app.command()
def reconcile(
    dataset: Annotated[
        str | None, typer.Option(metavar="NAME", help="One whose charges are incomplete.")
    ] = None,
    epsilon: Annotated[float, typer.Option(min=0, help="The ε that the ledger lacks for it.")] = 0,
    delta: Annotated[float, typer.Option(min=0, help="The δ that the ledger lacks for it.")] = 0,
    yes: Yes = False,
    home: Home = SITE_HOME,
    as_json: Json = False,
) -> None:
    """Thaw the ledger after a restore, adding whatever was spent since the backup.

    \b
    Example: wardsum site reconcile --dataset heart --epsilon 1 --delta 1e-5
    """
    if (epsilon or delta) and not dataset:
        raise WardsumError("The charge names no dataset.", "Give --dataset.")
    say(_budget(home)[1])
    confirm("With what you add now, does this hold every study that ever ran here?", yes)
    open_site(home).reconcile({dataset: (epsilon, delta)} if dataset else None)
    answer(as_json, *_budget(home))


@app.command()
def audit(
    verify: Annotated[
        bool, typer.Option("--verify", help="Check every signature, link and the end.")
    ] = False,
    export: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write all of it as JSON lines.")
    ] = None,
    study: Annotated[
        str | None, typer.Option(metavar="ID", help="Show only this request's entries.")
    ] = None,
    limit: Annotated[int, typer.Option(min=1, help="How many of the latest entries to show.")] = 50,
    home: Home = SITE_HOME,
    as_json: Json = False,
) -> None:
    """Show, verify or export the log of who decided what, and of every release.

    \b
    Example: wardsum site audit --verify --export audit.jsonl
    """
    site = open_site(home)
    if export:
        site.audit.export(export)
        say(f"Wrote {export}.")
    if verify:
        count = site.audit.verify()
        return answer(
            as_json, {"verified": True, "entries": count}, f"The log is whole: {count:,} entries."
        )
    entries = site.audit.entries(study=study and site.inbox.entry(study).id, limit=limit)[::-1]
    rows = [
        (
            e.number,
            f"{e.time:%Y-%m-%d %H:%M:%S}",
            e.actor,
            e.action,
            e.study or "",
            json.dumps(e.details)[:70],
        )
        for e in entries
    ]
    text = table(["No.", "UTC", "Who", "What", "Request", "Details"], rows)
    return answer(as_json, {"entries": [entry.model_dump(mode="json") for entry in entries]}, text)
