"""`wardsum site serve`."""

import logging
from contextlib import suppress

import typer

from wardsum.cli.options import SITE_HOME, Home, Json, answer, open_site

app = typer.Typer()


@app.command()
def serve(home: Home = SITE_HOME, as_json: Json = False) -> None:
    """Run the agent, which dials out to the aggregator, until stopped.

    \b
    Example: wardsum site serve
    """
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("wardsum").setLevel(logging.INFO)
    site = open_site(home)
    with suppress(KeyboardInterrupt):
        site.serve(
            ready=lambda: answer(
                as_json, {"email": site.email}, f"Serving {site.email}. Ctrl-C stops."
            )
        )
