"""`wardsum demo`."""

import shlex
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from wardsum.cli import options
from wardsum.cli.options import Json, answer, say
from wardsum.cli.outcome import described
from wardsum.errors import WardsumError
from wardsum.text import counted

if TYPE_CHECKING:
    from wardsum.demo.consortium import Consortium
    from wardsum.researcher.results import Result


def demo(
    paper: Annotated[
        int | None, typer.Option(metavar="N", help="Run the set-up of paper 1 to 5.")
    ] = None,
    data: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="A public set: dermatology, hcv, early-diabetes, heart, pneumonia...",
        ),
    ] = None,
    sites: Annotated[int | None, typer.Option(min=3, max=200, help="How many hospitals.")] = None,
    model: options.Model = None,
    rounds: options.Rounds = None,
    encryption: options.Encryption = None,
    epsilon: options.Epsilon = None,
    review: Annotated[
        bool, typer.Option("--review", help="Stop for you to act as an owner.")
    ] = False,
    keep: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Leave every party's folder here.")
    ] = None,
    save: options.Save = None,
    as_json: Json = False,
) -> None:
    """Run an aggregator, hospitals and a researcher on this machine, on public data.

    \b
    Example: wardsum demo --epsilon 1
    """
    from wardsum.demo.consortium import Consortium
    from wardsum.demo.scenario import Scenario
    from wardsum.study.choices import with_choices

    if keep and keep.exists() and any(keep.iterdir()):
        raise WardsumError(f"{keep} is not empty.", "Give --keep a new folder.")
    scenario = Scenario.of(paper, data, sites)
    tables = scenario.tables()
    with ExitStack() as stack:
        stack.enter_context(options.stdout_kept_clear())
        folder = keep or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="wardsum-")))
        say(f"Starting an aggregator, {counted(len(tables), 'hospital')} and a researcher.")
        consortium = stack.enter_context(Consortium(folder.absolute(), len(tables)))
        consortium.start_sites()
        consortium.publish(scenario.data, tables)
        model = model or ("cnn" if tables[0].schema.image and not paper else None)
        study = with_choices(scenario.study(), False, model, encryption, epsilon, rounds=rounds)
        consortium.wait_for_offers(scenario.data)
        study_id = consortium.researcher.submit(study)
        say(f"The researcher has submitted {study.name!r} on {scenario.data} as {study_id}.")
        _approve(consortium, study_id, review)
        result = consortium.researcher.run(study_id, save, consortium.watcher(study.name))
        consortium.wait_for(
            lambda: all(s.inbox.entry(study_id).state != "accepted" for s in consortium.sites)
        )
        summary = result.summary() | _exact_figures(consortium, result)
        if keep:
            summary["sites"] = [
                {"email": site.email, "home": site.home, "syftbox": site.home / "syftbox"}
                for site in consortium.sites
            ]
    answer(as_json, summary, described(result, summary))


def _approve(consortium: "Consortium", study: str, review: bool) -> None:
    yours, *others = consortium.sites
    consortium.approve(study, others if review else None)
    if not review:
        return say("Each hospital's owner has approved it. With --review, you are one of them.")
    consortium.wait_for(lambda: yours.inbox.find(study))
    home = shlex.quote(str(yours.home))
    say(
        f"\n{yours.review(study).text()}\n\nYou own {yours.email}. In another terminal, run one of:"
    )
    say(f"  wardsum site approve {study} --home {home}")
    return say(f"  wardsum site deny {study} --reason TEXT --home {home}")


def _exact_figures(consortium: "Consortium", result: "Result") -> dict[str, Any]:
    """With noise a researcher sees noised counts. The demo can also add up the owners' own."""
    from wardsum.researcher.results import figures

    own = [metrics for site in consortium.sites if (metrics := site.journal(result.id).figures())]
    if not (own and result.manifest.privacy):
        return {}
    from wardsum.study.layout import Layout

    tally = Layout(result.manifest, result.manifest.stages[-1]).tally
    return {**figures(tally.pooled(own)), "released": figures(result.metrics)}
