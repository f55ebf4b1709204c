"""`wardsum site serve`."""

from contextlib import ExitStack, suppress
from typing import Annotated

import typer

from wardsum.cli import consoles
from wardsum.cli.options import SITE_HOME, Home, Json, answer, names, open_site

app = typer.Typer()


@app.command()
def serve(
    bind: consoles.Bind = consoles.LOOPBACK,
    url: consoles.Url = None,
    hosts: consoles.Hosts = None,
    cert: consoles.Cert = None,
    key: consoles.Key = None,
    no_console: Annotated[bool, typer.Option("--no-console", help="Run the agent alone.")] = False,
    webhook: Annotated[
        str | None,
        typer.Option(envvar="WARDSUM_WEBHOOK", metavar="URL", help="Announce new requests here."),
    ] = None,
    mail_to: Annotated[
        list[str] | None,
        typer.Option(
            envvar="WARDSUM_MAIL_TO", metavar="ADDRESS", help="Announce them by mail; repeatable."
        ),
    ] = None,
    smtp: Annotated[
        str | None,
        typer.Option(
            envvar="WARDSUM_SMTP", metavar="URL", help="The mail server: smtp://USER:PASSWORD@HOST."
        ),
    ] = None,
    home: Home = SITE_HOME,
    as_json: Json = False,
) -> None:
    """Run the agent, which dials out to the aggregator, and the owner's console, until stopped.

    \b
    Example: wardsum site serve
    """
    from wardsum.datasite.agent.notifications import Channel, Mail, Notifier, Webhook
    from wardsum.datasite.approval.attention import needs

    consoles.keep_log()
    site, address = open_site(home), None
    channels: list[Channel] = [Webhook(webhook, site.party)] if webhook else []
    if smtp or mail_to:
        channels.append(Mail(smtp, site.email, names(mail_to)))
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        if not no_console:
            from wardsum.datasite.console import console

            address = stack.enter_context(
                consoles.announced(console(site), site.party, bind, url, hosts, cert, key)
            )
        serving = {"email": site.email, "console": address}
        notifier = stack.enter_context(Notifier(channels, address))
        notifier.watch(lambda: needs(site.inbox, site.scripts))
        site.serve(
            ready=lambda: answer(as_json, serving, f"Serving {site.email}. Ctrl-C stops."),
            received=notifier,
            alerted=notifier.alert,
        )
