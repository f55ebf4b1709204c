"""The owner's console."""

from wardsum.datasite.approval.attention import needs
from wardsum.datasite.console import datasets, diagnosis, keeping, policy, requests, studies, trail
from wardsum.datasite.site import Site
from wardsum.web.pages import Console


def console(site: Site) -> Console[Site]:
    parts = requests, studies, datasets, keeping, policy, diagnosis, trail
    return Console(
        title="Owner's console",
        package=__name__,
        actions=[action for part in parts for action in part.pages],
        subject=site.acting_as,
        everywhere=lambda: {
            "counts": site.records.requests.counts(),
            "paused": site.records.paused,
            "alerts": site.alerts(),
            "needs": {need.entry.id: need for need in needs(site.inbox, site.scripts)},
            "trouble": site.records.trouble,
        },
    )
