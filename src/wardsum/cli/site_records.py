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
        policy, unit = site.policy(name), site.datasets.get(name).unit
        unbounded = ", ".join(
            f"{counted(len(charges), 'request')} {which}"
            for charges, which in [
                (balance.noiseless, "without noise"),
                (balance.breached, "ended by an alert"),
            ]
            if charges
        )
        accounts[name] = {
            "unit": unit,
            "epsilon": None if unbounded else balance.epsilon,
            "epsilon_spent": balance.epsilon,
            "delta_spent": balance.delta,
            "epsilon_budget": policy.epsilon_budget,
            **balance.model_dump(),
        }
        rows.append(
            (
                name,
                unit,
                f"no bound: {unbounded}" if unbounded else f"{balance.epsilon:.3g}",
                f"{balance.epsilon:.3g} of {policy.epsilon_budget:g}",
                f"{balance.delta:.3g} of {policy.delta_budget:g}",
            )
        )
    frozen, alerts = site.records.ledger.frozen, site.alerts()
    lines = [table(["Dataset", "For each", "Total ε", "ε spent", "δ spent"], rows)]
    if frozen:
        lines.append("The ledger is frozen. Check it, then run `wardsum site reconcile`.")
    lines += [f"Alert: {alert.text}" for alert in alerts]
    if alerts:
        lines.append("When you have looked into it, run `wardsum site clear-alerts`.")
    shown = {"datasets": accounts, "frozen": frozen, "alerts": [a.model_dump() for a in alerts]}
    return shown, "\n".join(lines)


@app.command()
def budget(home: Home = SITE_HOME, as_json: Json = False) -> None:
    """Show what studies have cost each dataset's patients.

    \b
    Example: wardsum site budget
    """
    answer(as_json, *_budget(home))


@app.command("clear-alerts")
def clear_alerts(yes: Yes = False, home: Home = SITE_HOME, as_json: Json = False) -> None:
    """Show the alerts and clear them, which lets automatic approval resume.

    \b
    Example: wardsum site clear-alerts
    """
    site = open_site(home)
    if shown := site.alerts():
        say("\n".join(alert.text for alert in shown))
        confirm("Have you looked into each?", yes)
    for alert in shown:
        site.clear_alerts(alert.study)
    cleared = [alert.study for alert in shown]
    answer(as_json, {"cleared": cleared}, f"Cleared {counted(len(cleared), 'alert')}.")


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
