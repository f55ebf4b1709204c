"""`wardsum researcher try` for a script: it runs on a site's mock data, as it would there."""

from wardsum.data.schema.mock import mock_table
from wardsum.datasite.release.scripts import run_script
from wardsum.displayed import html
from wardsum.errors import WardsumError
from wardsum.record import Record
from wardsum.sandbox.choosing import own_sandbox
from wardsum.study.messages import Offer
from wardsum.study.request import Request
from wardsum.text import counted, visible

_MOCK_ROWS = 200


class ScriptTrial(Record):
    """What a script wrote and printed on mock data."""

    dataset: str
    site: str
    files: dict[str, bytes]
    log: str

    @property
    def lines(self) -> list[str]:
        return [
            f"It runs on the mock data of {self.dataset} at {self.site}.",
            *(f"It wrote {name}: {counted(len(c), 'byte')}." for name, c in self.files.items()),
        ]

    def __str__(self) -> str:
        printed = ["The code printed:", self.log] if self.log else []
        return visible("\n".join([*printed, *self.lines]), lines=True)

    def _repr_html_(self) -> str:
        return html("trial", self)


def try_script(request: Request, site: str, offer: Offer) -> ScriptTrial:
    data = offer.own_mock.data if offer.own_mock else mock_table(offer.columns, _MOCK_ROWS)
    printed = list[str]()
    with own_sandbox() as sandbox:
        outputs = run_script(request, site, data, sandbox, offer.policy, printed.append)
    if outputs is None:
        raise WardsumError(
            visible(f"The script failed on mock data:\n{printed[0]}", lines=True),
            "Mend it. At a site, only the owner would see this.",
        )
    log = printed[0].partition("\n")[2].strip()
    if not outputs.files:
        raise WardsumError(
            visible(
                f"The script wrote nothing that an owner could release.\n{log}".strip(), lines=True
            ),
            "Write the results to files in outputs/. What it prints stays at the site.",
        )
    return ScriptTrial(dataset=offer.name, site=site, files=outputs.files, log=log)
