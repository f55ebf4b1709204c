"""A study's result as text."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from wardsum.cli.options import table
from wardsum.text import counted, visible

if TYPE_CHECKING:
    from wardsum.researcher.reporting.results import Result


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def described(result: "Result", summary: Mapping[str, Any]) -> str:
    if result.analysis:
        return str(result)
    baselines = summary.get("baselines", {})
    rows = {
        "Federated": summary,
        "As released, with noise": summary.get("released"),
        **summary["site_figures"],
        **{visible(name): own for name, own in summary.get("subgroups", {}).items()},
        "Pooled": baselines.get("pooled"),
        **{f"Site {n} alone": own for n, own in enumerate(baselines.get("single_site", ()), 1)},
        **{f"ε = {point['epsilon']:g}": point for point in summary.get("curve", ())},
    }
    cells = [
        [name, *(_figure(row[key]) for key in result.titles)] for name, row in rows.items() if row
    ]
    epsilon, size = summary["epsilon"], counted(summary["parameters"], "parameter")
    size = counted(summary["trees"], "tree") if "trees" in summary else size
    lines = [
        table(["Held-out patients", *result.titles.values()], cells),
        "",
        f"{counted(len(summary['cohort']), 'site')}, {counted(summary['rounds'], 'round')}, "
        f"{size}, encryption: {summary['encryption']}.",
        f"A round takes {summary['seconds_per_round']:.2f} s and "
        f"{counted(summary['upload_bytes_per_site'], 'byte')} from each site.",
        "No noise was added."
        if epsilon is None
        else f"ε = {epsilon:.3g}, δ = {summary['delta']:g}.",
    ]
    if len(levels := summary.get("dice_by_level", {})) > 1:  # A mean hides a level that is missed.
        each = ([visible(name), _figure(dice)] for name, dice in levels.items())
        lines[2:2] = [table(["Level", "Dice"], list(each)), ""]
    lines += result.notes
    if audit := summary.get("audit"):
        lines.append(
            f"Audit: with {audit['confidence']:.0%} confidence, ε is at least "
            f"{audit['epsilon_lower_bound']:.2f} "
            f"({audit['correct']} of {audit['guesses']} guesses right)."
        )
    return "\n".join(lines)
