"""What Wardsum says of stored things, asked through public names alone.

The release that stored them was asked in the same way, so the answers can be compared.
"""

import html
import json
import re

import wardsum as ws

PASSWORD = "correct horse battery staple"
SITES = ("hospital-01", "hospital-02", "hospital-03")

_DECISION = {
    *("id", "kind", "name", "researcher", "dataset", "received", "expires", "epsilon"),
    *("state", "reason", "approved_by", "note", "shares_figures"),
}
_STEP = {"round", "sites", "upload_bytes", "seconds", "accuracy", "balanced_accuracy", "auc"}


def decisions(site):
    return {e.id: e.model_dump(mode="json", include=_DECISION) for e in site.requests()}


def charges(site):
    return {
        dataset: {charge.study: [charge.epsilon, charge.delta] for charge in balance.charges}
        for dataset, balance in site.budget().items()
    }


def audit_entries(site):
    return [entry.model_dump(mode="json") for entry in site.audit.entries(limit=10**6)][::-1]


def policies(site):
    return {name or "": site.policy(name).model_dump(mode="json") for name in (None, "scans")}


def own_figures(site, study):
    own = site.journal(study).figures()
    return own and own.model_dump(include={"rows", "accuracy", "balanced_accuracy", "auc"})


def history(result):
    steps = (step.model_dump() for step in result.history)
    return [{name: (step | step.get("figures", {})).get(name) for name in _STEP} for step in steps]


def report_rows(researcher, study, folder):
    """The text of each cell of the report's tables, row by row, without the headings."""
    page = researcher.report(study, folder / "report.html").read_text("utf-8")
    rows = [row for row in re.findall(r"<tr.*?</tr>", page, re.S) if "<td" in row]
    return [
        [
            html.unescape(cell).strip()
            for cell in re.findall(r"<t[dh][^>]*>(.*?)</t[dh]>", row, re.S)
        ]
        for row in rows
    ]


def new_patients(folder, name):
    return folder / ("new.npz" if name in ("cnn", "vae-forest") else "new.csv")


def predictions(model, source):
    return json.loads(model.predict(source).to_json(orient="records"))


def saved_predictions(folder, name):
    return predictions(ws.TrainedModel.load(folder / "models" / name), new_patients(folder, name))
