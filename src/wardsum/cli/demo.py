"""`wardsum demo`."""

import math
import sys
import tempfile
from contextlib import ExitStack, redirect_stdout, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from wardsum.cli import options
from wardsum.cli.options import Json, answer, say
from wardsum.cli.outcome import described
from wardsum.errors import WardsumError
from wardsum.text import counted

if TYPE_CHECKING:
    from wardsum.datasite.site import Site
    from wardsum.demo.consortium import Consortium
    from wardsum.researcher.reporting.results import Result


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
        bool, typer.Option("--review", help="Decide as an owner, in your browser.")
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
    from wardsum.sandbox.choosing import own_sandbox

    if keep and keep.exists() and any(keep.iterdir()):
        raise WardsumError(f"{keep} is not empty.", "Give --keep a new folder.")
    with ExitStack() as stack:
        sandbox = stack.enter_context(own_sandbox())  # It warms up during these imports.
        from wardsum.demo.consortium import Consortium
        from wardsum.demo.crowding import with_time_for_shards
        from wardsum.demo.owner import Owner
        from wardsum.demo.scenario import Scenario
        from wardsum.study.choices import with_choices

        scenario = Scenario.of(paper, data, sites)
        tables, stdout = scenario.tables(), sys.stdout
        stack.enter_context(options.stdout_kept_clear())
        folder = keep or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="wardsum-")))
        say(f"Starting an aggregator, {counted(len(tables), 'hospital')} and a researcher.")
        consortium = stack.enter_context(
            Consortium(folder.absolute(), len(tables), sandbox=sandbox)
        )
        owner = Owner(consortium) if review else None
        consortium.start_sites(scenario.shared_processes)
        consortium.publish(scenario.data, tables)
        model = model or ("cnn" if tables[0].schema.image and not paper else None)
        study = with_choices(scenario.study(), False, model, encryption, epsilon, rounds=rounds)
        consortium.wait_for_offers(study.dataset)  # Until then the hospitals are busy starting.
        study_id = consortium.submit(with_time_for_shards(study, len(tables)))
        say(f"The researcher has submitted {study.name!r} on {scenario.data} as {study_id}.")
        if owner:
            say(owner.invite(study_id))
        else:
            consortium.approve(study_id)
            say("Each hospital's owner has approved it. With --review, you are one of them.")
        stays = None if as_json else owner
        try:
            result = consortium.researcher.run(study_id, save, consortium.watcher(study.name))
        except WardsumError as error:
            if not stays:
                raise
            say(error.cause)
            _stay(consortium)
            raise typer.Exit(1) from None
        consortium.wait_for(lambda: all(_has_closed(site, study_id) for site in consortium.sites))
        if late := sum("] timed-out" in s.journal(study_id).read() for s in consortium.sites):
            say(
                f"At {counted(late, 'hospital')} some shards were late and counted as zero, so "
                "the model may be worse. That happens when this machine is too busy."
            )
        summary = result.summary() | _exact_figures(consortium, result)
        if keep:
            summary["sites"] = [
                {"email": site.email, "home": site.home, "syftbox": site.home / "syftbox"}
                for site in consortium.sites
            ]
        if stays:
            with redirect_stdout(stdout):
                answer(as_json, summary, described(result, summary))
            say(stays.offer_diagnosis(study_id, tables[0]))
            return _stay(consortium)
    return answer(as_json, summary, described(result, summary))


def _has_closed(site: "Site", study: str) -> bool:
    """It posts the news last, after it has erased the key and closed the job in Syft."""
    return site.inbox.entry(study).state != "accepted" and not site.records.requests.unposted()


def _stay(consortium: "Consortium") -> None:
    with suppress(KeyboardInterrupt):
        say("The console and the dashboard stay up. Ctrl-C stops.")
        consortium.wait_for(lambda: False, math.inf)


def _exact_figures(consortium: "Consortium", result: "Result") -> dict[str, Any]:
    """With noise a researcher sees noised counts. The demo can also add up the owners' own."""
    own = [metrics for site in consortium.sites if (metrics := site.journal(result.id).figures())]
    if not (own and result.manifest.privacy):
        return {}
    exact = result.manifest.task.outcome.pooled(own)
    return {**result.figures(exact), "released": result.figures(result.metrics)}
