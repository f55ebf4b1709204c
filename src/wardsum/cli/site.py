"""`wardsum site`: a hospital's commands."""

from wardsum.cli import (
    consoles,
    site_datasets,
    site_operations,
    site_records,
    site_requests,
    site_service,
)
from wardsum.cli.enrolment import add_enrolment
from wardsum.cli.options import commands
from wardsum.cli.setup import set_up_site

app = commands("Hold a hospital's datasets, decide on requests, and enforce privacy.")
app.command("setup")(set_up_site)
add_enrolment(app, "site")
for group in (site_datasets, site_service, site_requests, site_records, site_operations):
    app.add_typer(group.app)
consoles.add_logins(app, "site")
