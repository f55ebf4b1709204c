"""The owner's console."""

from wardsum.datasite.console import datasets, diagnosis, requests, studies, trail, uploads
from wardsum.datasite.site import Site
from wardsum.web.pages import Console


def console(site: Site) -> Console[Site]:
    uploads.discard_leftovers(site)
    return Console(
        title="Owner's console",
        package=__name__,
        actions=[a for part in (requests, studies, datasets, diagnosis, trail) for a in part.pages],
        subject=site.acting_as,
        everywhere=lambda: {
            "counts": site.records.requests.counts(),
            "paused": site.records.paused,
            "alerts": site.alerts(),
        },
    )
