"""Makes 0.1.0.tar.xz: what that release stores, and in said.json what it says of it.

Run it from the root of a clone, with the Python of an installation of that release:

    python -m tests.upgrade.make

Every row is invented. The keys and passwords in the archive protect nothing.
"""

import json
import lzma
import os
import tarfile
import tempfile
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch

import wardsum as ws
from tests.upgrade import observe
from wardsum.aggregator import certificate
from wardsum.demo.consortium import Consortium
from wardsum.web.logins import Logins

# Requests, the certificate and the aggregator's slots must all outlast the tests.
DAYS = 18_250

SCHEMA = """version = 1
[columns]
age = {kind = "integer", bounds = [0, 100]}
marker = {kind = "number", bounds = [-5, 5]}
ward = {kind = "category", levels = ["east", "north", "west"]}
days = {kind = "integer", bounds = [0, 40]}
ill = {kind = "category", levels = ["no", "yes"]}
"""
POLICY = f"version = 1\nmin_sites = 2\nepsilon_budget = 20\nmax_days = {2 * DAYS}\n"
SCRIPT = """import os
import pandas as pd
import syft as sy

rows = pd.read_csv(sy.resolve_dataset_file_path("clinic"))
os.makedirs("outputs", exist_ok=True)
with open("outputs/rows.txt", "w") as file:
    file.write(str(len(rows)))
"""


def network(inputs, classes):
    layers = torch.nn.Linear(inputs, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, classes)
    return torch.nn.Sequential(*layers)


@ws.training_function
def train(model, data, round):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    for _ in range(5):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(data.x), data.y).backward()
        optimizer.step()


class TableForest(torch.nn.Module):
    rounds = 0

    def __init__(self, inputs, classes):
        super().__init__()
        self.latent, self.forest = inputs, {"trees": 4, "depth": 3, "bins": 8}

    def forward(self, x):
        return torch.tanh(x)


def study(name, **changes):
    usual = {"dataset": "clinic", "label": "ill", "encryption": ws.Masks()}
    if "analysis" not in changes:
        usual |= {"model": ws.models.Logistic, "rounds": 2}
    return ws.Study(name=name, purpose="An example.", **usual | changes).model_copy(
        update={"days": DAYS}
    )


def finished_studies(sites):
    scans = {"dataset": "scans", "label": "label"}
    vae = partial(ws.models.VAEForest, maps=1, width=2, trees=3, depth=3)
    epsilons = {site.email: 1.0 + number for number, site in enumerate(sites)}
    laplace = ws.UpdateNoise(epsilon=epsilons, mechanism="laplace", shards=2, shard_seconds=1)
    return [
        study("logistic", class_weights="balanced", where="age >= 25", encryption=ws.Paillier()),
        study("own-code", model=network, train=train, label="marker > 0.3", scale=False),
        study("three-classes", label="ward", class_weights=[1, 2, 1], strategy=ws.FedProx()),
        study("rdbn", model=partial(ws.models.RDBN, layers=2, width=6), labelled=0.8),
        study("median", impute="median"),
        study("imputed", impute="model"),
        study("fedadam", strategy=ws.FedAdam()),
        study("folds", folds=2),
        study("no-holdout", holdout=0),
        study("site-figures", site_figures=True),
        study("kept-out", kept_out=sites[2].email),
        study("dp-sgd", privacy=ws.DPSGD(epsilon=2), impute="median", class_weights=[1, 2]),
        study("update-noise", privacy=ws.UpdateNoise(epsilon=3, shards=2, shard_seconds=1)),
        study(
            "noised-folds", privacy=ws.DPSGD(epsilon=2, local_steps=2, sampling_rate=0.5), folds=2
        ),
        study("changing", privacy=ws.DPSGD(epsilon=1), min_sites=2, label="ward", encryption=None),
        study("laplace", privacy=laplace, model=network, train=train, site_figures=True, rounds=1),
        study("balanced", class_weights="balanced", scale=False),
        study("cnn", model=partial(ws.models.CNN, width=4), **scans),
        study("vae-forest", model=vae, rounds=None, pretraining_rounds=1, **scans),
        study("forest", model=TableForest, rounds=None),
        study("table-one", analysis=ws.TableOne(by="ill"), where="age >= 25"),
        study("noised-table", analysis=ws.TableOne(), privacy=ws.UpdateNoise(epsilon=2)),
        study("regression", analysis=ws.LogisticRegression()),
        study("survival", analysis=ws.Survival(time="days", by="ward")),
        study("curves", analysis=ws.Survival(time="days"), features=["days"]),
    ]


def patients(count, seed):
    random = np.random.default_rng(seed)
    marker = random.normal(size=count).round(2)
    return pd.DataFrame(
        {
            "mrn": [f"P{seed}-{number}" for number in range(count)],
            "age": random.integers(20, 90, count),
            "marker": np.where(random.random(count) < 0.1, np.nan, marker),
            "ward": random.choice(["east", "north", "west"], count),
            "days": random.integers(1, 41, count),
            "ill": np.where(marker + random.normal(0, 0.8, count) > 0.4, "yes", "no"),
        }
    )


def write_scans(path, count, seed):
    random = np.random.default_rng(seed)
    labels, images = np.arange(count) % 2, 40 * random.integers(0, 4, (count, 8, 8))
    images[:, 2:6, 2:6] += 100 * labels[:, None, None]
    np.savez(path, images=images.astype(np.uint8), labels=labels)


def furnish(site, seed, scratch):
    patients(120, seed).to_csv(scratch / "rows.csv", index=False)
    write_scans(scratch / "scans.npz", 60, seed)
    (scratch / "schema.toml").write_text(SCHEMA)
    (scratch / "policy.toml").write_text(POLICY)
    site.set_policy(scratch / "policy.toml")
    site.add_dataset(
        "clinic", scratch / "rows.csv", schema=scratch / "schema.toml", patient_id="mrn"
    )
    site.add_dataset("scans", scratch / "scans.npz")
    (scratch / "policy.toml").write_text(f"{POLICY}min_patients = 20\n")
    site.set_policy(scratch / "policy.toml", "scans")
    site.opt_out("clinic", [f"P{seed}-{number}" for number in range(7)])
    for name in ("clinic", "scans"):
        site.publish(name)


class StoppedError(Exception):
    pass


class After:
    """A watcher that acts once so many releases are in; by default, all."""

    def __init__(self, action, releases=None):
        self.action, self.releases = action, releases

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def waiting(self, why):
        pass

    def progress(self, progress, total):
        if len(progress.history) == (self.releases or total):
            self.action()


def interrupt():
    raise StoppedError


def make_requests(group, folder, scratch):
    researcher, sites, ids = group.researcher, group.sites, {}

    def submit(wanted, approved=True):
        ids[wanted.name] = request = group.submit(wanted)
        group.approve(request, sites if approved else [])
        group.wait_for(lambda: all(site.inbox.find(request) for site in sites))
        return request

    for wanted in finished_studies(sites):
        researcher.run(submit(wanted), save=folder / "models" / wanted.name)
    sites[0].deny(submit(study("denied"), approved=False), "Please add noise")
    researcher.cancel(submit(study("cancelled", privacy=ws.DPSGD(epsilon=1))))
    submit(study("pending"), approved=False)
    submit(study("approved", privacy=ws.DPSGD(epsilon=1)))
    for wanted in [
        study("midway", privacy=ws.DPSGD(epsilon=1.5), rounds=5),
        study("midway-regression", analysis=ws.LogisticRegression()),
    ]:
        with suppress(StoppedError):
            researcher.run(submit(wanted), watcher=After(interrupt, 2))

    for name in ("released-script", "unreleased-script", "pending-script"):
        (script := scratch / f"{name}.py").write_text(SCRIPT)
        ids[name] = researcher.submit_script(script, "clinic", sites=[sites[0].email], days=DAYS)
    for request in (ids["released-script"], ids["unreleased-script"]):
        group.approve(request, sites[:1])
        group.wait_for(partial(sites[0].outputs, request))
    sites[0].release(ids["released-script"])
    group.wait_for(lambda: researcher.outputs(ids["released-script"], scratch))

    # The sites stop before they hear that two studies have finished, and that one is asked for.
    # Of the first, the researcher has not yet told the aggregator either.
    unannounced = submit(study("unannounced"))
    unheard = submit(study("unheard"))
    for _ in range(3):
        researcher.studies()

    def stop_sites():
        group.stop([group.processes.pop(sites[0].home)])

    with patch.object(type(researcher), "_tidy"):
        researcher.run(unannounced, save=folder / "models" / "unannounced")
    researcher.run(unheard, save=folder / "models" / "unheard", watcher=After(stop_sites))
    ids["unreceived"] = researcher.submit(study("unreceived"))
    return ids


def what_is_said(group, ids, folder, scratch):
    researcher, site = group.researcher, group.sites[0]
    overviews = {overview.name: overview for overview in researcher.studies()}
    done = [n for n, each in overviews.items() if (each.state, each.kind) == ("done", "study")]
    results = {name: researcher.result(ids[name]) for name in done}
    models = [name for name, result in results.items() if result.analysis is None]
    return {
        "ids": ids,
        "url": group.aggregator.url,
        "overviews": {n: each.model_dump(exclude={"sites"}) for n, each in overviews.items()},
        "summaries": {name: result.summary() for name, result in results.items()},
        "histories": {name: observe.history(result) for name, result in results.items()},
        "reports": {name: observe.report_rows(researcher, ids[name], scratch) for name in done},
        "predictions": {n: observe.saved_predictions(folder, n) for n in [*models, "simulated"]},
        "decisions": {each.home.name: observe.decisions(each) for each in group.sites},
        "charges": {each.home.name: observe.charges(each) for each in group.sites},
        "policies": observe.policies(site),
        "own_figures": {name: observe.own_figures(site, ids[name]) for name in done},
        "code": {name: site.review(i).code for name, i in ids.items() if name != "unreceived"},
        "audit": observe.audit_entries(site),
    }


def fill(folder, scratch):
    patients(12, 99).to_csv(folder / "new.csv", index=False)
    write_scans(folder / "new.npz", 6, 99)
    patients(150, 98).to_csv(scratch / "held.csv", index=False)
    ws.simulate(
        data=scratch / "held.csv",
        **{"label": "ill", "patient_id": "mrn", "folds": 2, "rounds": 2, "encryption": "shares"},
        save=folder / "models" / "simulated",
    )
    with Consortium(folder, 3) as group:
        assert tuple(site.home.name for site in group.sites) == observe.SITES
        for seed, site in enumerate(group.sites):
            furnish(site, seed, scratch)
        group.start("site", *(site.home for site in group.sites))
        ids = make_requests(group, folder, scratch)
        for home in (group.sites[0].home, group.researcher.party.home):
            Logins(home).add("Privacy Officer")
            Logins(home).reset("Privacy Officer", observe.PASSWORD)
        from wardsum.datasite.backup import back_up

        back_up(group.sites[0], folder / "site.backup")
        group.sites[0].audit.export(folder / "audit.jsonl")
        with patch.object(type(group.researcher), "_tidy"):
            said = what_is_said(group, ids, folder, scratch)
        (folder / "said.json").write_text(json.dumps(said, indent=1))
    settings = group.aggregator.settings
    limits = settings.limits.model_copy(update={"slot_days": DAYS, "sum_days": DAYS})
    settings.model_copy(update={"limits": limits}).write(folder / "aggregator" / "aggregator.toml")


def without_owner(member):
    return (
        None if member.name.endswith("demo.log") else member.replace(uname="", gname="", deep=False)
    )


def main():
    os.environ["LOGNAME"] = "owner"
    certificate.timedelta = lambda days: timedelta(DAYS)
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as scratch:
        fill(Path(folder), Path(scratch))
        archive = Path(__file__).with_name("0.1.0.tar.xz")
        with tarfile.open(archive, "w:xz", preset=9 | lzma.PRESET_EXTREME) as tar:
            tar.add(folder, ".", filter=without_owner)


if __name__ == "__main__":
    main()
