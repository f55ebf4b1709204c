"""A hospital's commands for backups and for finding faults."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from wardsum.cli.options import SITE_HOME, Home, Json, Yes, answer, confirm, open_site
from wardsum.text import counted

if TYPE_CHECKING:
    from wardsum.datasite.operations.doctor import Finding

app = typer.Typer()


@app.command()
def backup(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The new ZIP archive.")],
    home: Home = SITE_HOME,
    as_json: Json = False,
) -> None:
    """Write the site's state to one archive. The agent may go on serving.

    \b
    Example: wardsum site backup /backups/site-monday.zip
    """
    from wardsum.datasite.operations.backup import back_up

    label = back_up(open_site(home), file)
    answer(
        as_json,
        {"file": file, **label.model_dump(mode="json")},
        f"Wrote {file}. It holds patients' rows and the site's keys, and is not encrypted.",
    )


@app.command()
def restore(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="What `backup` wrote.")],
    yes: Yes = False,
    home: Home = SITE_HOME,
    as_json: Json = False,
) -> None:
    """Go back to a backup. Open studies end, and the ledger is frozen until `reconcile`.

    \b
    Example: wardsum site restore /backups/site-monday.zip
    """
    from wardsum.datasite.operations import backup

    if any(home.expanduser().glob("*")):
        confirm(f"Move {home} aside, end its open studies, and restore {file}?", yes)
    restored = backup.restore(file, home)
    lines = [f"Restored {restored.backup.email} as of {restored.backup.made:%Y-%m-%d %H:%M} UTC."]
    lines += [f"Ended {study}, which was open then." for study in restored.ended]
    if restored.replaced:
        lines.append(
            f"What it replaced is in {restored.replaced}. From there it keeps "
            f"{counted(restored.charges_kept, 'later charge')} and "
            f"{counted(restored.opt_outs_kept, 'later opt-out')}."
        )
    else:
        lines.append("Repeat the opt-outs and other decisions made since then.")
    lines += [
        *restored.warnings,
        "Next: `wardsum site serve`, which fetches later charges from the aggregator. "
        "Then check `wardsum site budget`, and run `wardsum site reconcile`.",
    ]
    answer(as_json, restored.model_dump(mode="json"), "\n".join(lines))


@app.command()
def doctor(home: Home = SITE_HOME, as_json: Json = False) -> None:
    """Check the network, clock, sandbox, disk, datasets, roster, audit log and ledger.

    \b
    Example: wardsum site doctor
    """
    from wardsum.datasite.operations.doctor import examine

    findings = examine(home)
    healthy = all(each.ok for each in findings)
    checks = [each.model_dump() for each in findings]
    answer(as_json, {"ok": healthy, "checks": checks}, checklist(findings))
    if not healthy:
        raise typer.Exit(1)


def checklist(findings: "list[Finding]") -> str:
    lines = [
        f"{'ok' if each.ok else 'FAILED':7}{each.check:9}{each.detail}\n{each.remedy}".rstrip()
        for each in findings
    ]
    return "\n".join(line.replace("\n", "\n" + " " * 16) for line in lines)
