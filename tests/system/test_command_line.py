"""Owners and a researcher at the command line, with real processes talking HTTPS."""

import hashlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import wardsum as ws
from tests.datasite.test_one_off import SCRIPT
from tests.ward import SCHEMA, add_patients, patients, study
from wardsum.crypto.fixed_point import signed
from wardsum.crypto.masks import StudyKey
from wardsum.demo.consortium import Consortium
from wardsum.errors import WardsumError
from wardsum.researcher.running.store import Stored
from wardsum.researcher.running.watching import Watcher
from wardsum.study.acceptance import Acceptance

pytestmark = pytest.mark.slow

STUDY = """
import torch
import wardsum as ws

print("a researcher's script may print")
RATE = {rate}

def network(inputs: int, classes: int) -> torch.nn.Module:
    return torch.nn.Linear(inputs, classes)

@ws.training_function
def train(model: torch.nn.Module, data: ws.Data, round: ws.Round) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=RATE)
    for x, y in data.batches(8):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()

study = ws.Study(
    name="risk \\x1b[31m\\u202e", dataset="clinic", label="ill", where="age >= 35",
    model=network, train=train, rounds=4,
)
"""


@pytest.fixture(scope="module")
def group(tmp_path_factory):
    with Consortium(tmp_path_factory.mktemp("consortium"), 4) as consortium:
        consortium.start_sites()
        for seed, site in enumerate(consortium.sites):
            add_patients(site, patients(100, seed))
        consortium.wait_for_offers("clinic")
        consortium.home = consortium.researcher.party.home
        yield consortium


def ended(group, study_id, state):
    group.wait_for(lambda: all(s.inbox.entry(study_id).state == state for s in group.sites), 60)


def test_from_a_denied_request_to_predictions(group, wardsum, tmp_path):
    owner, file = group.sites[0], tmp_path / "study.py"
    assert len(wardsum("researcher", "datasets", home=group.home)["datasets"]) == 4
    file.write_text(STUDY.format(rate=5.0))
    assert wardsum("researcher", "try", file, home=group.home)["parameters"] == 12
    first = wardsum("researcher", "submit", file, home=group.home)["id"]
    group.wait_for(lambda: owner.inbox.find(first))
    wardsum("site", "deny", first[:8], "--reason", "The rate is too high", home=owner.home)
    refusal = wardsum("researcher", "run", first, home=group.home, fails=True)
    assert "The rate is too high" in refusal["error"]

    file.write_text(STUDY.format(rate=0.05))
    second = wardsum("researcher", "resubmit", first, file, home=group.home)["id"]
    group.approve(second, group.sites[1:])
    group.wait_for(lambda: owner.inbox.find(second))
    review = wardsum("site", "show", second, home=owner.home)
    assert "-RATE = 5.0\n+RATE = 0.05" in review["diff"]
    assert "may print" not in review["code"]
    text = owner.review(second).text()
    assert "risk \\x1b[31m\\u202e" in text
    group.wait_for(
        lambda: sum(s.awaited for s in group.researcher.status(second).sites.values()) == 1
    )
    assert wardsum("researcher", "status", second, home=group.home)["waiting_for"] == [owner.email]
    wardsum(
        "site", "approve", second, "--note", "Board 14", "--until", "2999-01-01", home=owner.home
    )

    result = wardsum("researcher", "run", second, "--save", tmp_path / "model", home=group.home)
    assert (result["rounds"], result["encryption"], result["epsilon"]) == (4, "paillier", None)
    assert result["auc"] > 0.85
    torch.nn.Linear(5, 2).load_state_dict(load_file(tmp_path / "model" / "model.safetensors"))
    new = patients(200, 50)
    new.drop(columns="ill").to_csv(tmp_path / "new.csv", index=False, sep=";")
    predicted = [
        p["class"]
        for p in wardsum("predict", tmp_path / "model", tmp_path / "new.csv")["predictions"]
    ]
    assert [name is None for name in predicted] == list(new["age"] < 35)
    assert np.mean((new["ill"] == predicted)[new["age"] >= 35]) > 0.78

    wardsum("researcher", "report", second, "-o", tmp_path / "report.html", home=group.home)
    report = (tmp_path / "report.html").read_text()
    assert all(part in report for part in ["Specificity", "Calibration", "2048-bit", "\\u202e"])
    ended(group, second, "done")
    assert [entry.id for entry in owner.models()] == [second]
    assert wardsum("site", "audit", "--verify", home=owner.home)["entries"] > 10
    assert wardsum("site", "budget", home=owner.home)["datasets"]["clinic"]["epsilon"] is None
    group.wait_for(
        lambda: group.researcher.studies() and Stored.find(group.home, second).standing().tidied
    )
    assert not any(second in notice.slot for notice in owner.party.board().listing().notices)


def test_an_owner_adds_publishes_and_withdraws_a_dataset(group, wardsum, tmp_path):
    home, source, schema = group.sites[0].home, tmp_path / "rows.csv", tmp_path / "schema.toml"
    patients(40, 77).to_csv(source, index=False)
    schema.write_text(SCHEMA)
    added = wardsum(
        "site", "add-dataset", "extra", source, "--schema", schema, "--patient-id", "mrn", home=home
    )
    assert added["patients"] == 40
    assert (
        "Not confirmed"
        in wardsum("site", "publish", "extra", home=home, fails=True, input="")["error"]
    )
    assert "extra" not in group.researcher.datasets()
    wardsum("site", "publish", "extra", "--yes", home=home)
    assert wardsum("site", "policy", "set", "dp-only", "--dataset", "extra", home=home)[
        "require_noise"
    ]
    group.wait_for(
        lambda: any(
            o.policy.require_noise for o in group.researcher.datasets().get("extra", {}).values()
        )
    )
    (tmp_path / "out.txt").write_text("\ufeffp77-1\r\n\r\nP77-2 \r\n")
    assert (
        wardsum("site", "opt-out", "extra", "--patients", tmp_path / "out.txt", home=home)["found"]
        == 2
    )
    wardsum("site", "remove-dataset", "extra", "--yes", home=home)
    group.wait_for(lambda: "extra" not in group.researcher.datasets())


def test_table_one_and_a_script(group, wardsum, tmp_path):
    researcher = group.researcher
    group.approve(described := researcher.describe(study(where="age >= 50"), by="ill"))
    tables = researcher.run(described, watcher=Watcher()).analysis.tables()
    everyone = [patients(100, seed) for seed in range(4)]
    assert str(sum((rows["age"] < 50).sum() for rows in everyone)) in str(tables[0])

    (tmp_path / "count.py").write_text(SCRIPT)
    owner = group.sites[0]
    script = ["submit-script", tmp_path / "count.py", "--dataset", "clinic", "--site", owner.email]
    request = wardsum("researcher", *script, home=group.home)["id"]
    group.approve(request, [owner])
    group.wait_for(lambda: owner.outputs(request))
    assert researcher.outputs(request, tmp_path) == {}
    wardsum("site", "release", request, "--yes", home=owner.home)
    group.wait_for(lambda: researcher.outputs(request, tmp_path))
    assert '"rows": 100' in (tmp_path / owner.email / "result.json").read_text()


def test_the_aggregators_store_and_the_researchers_keys_open_no_sites_update(group):
    def unchanged(model, data, round):
        pass

    first, *others = group.sites
    study_id = group.researcher.submit(
        study(train=unchanged, model=ws.models.MLP, encryption=ws.Paillier())
    )
    group.approve(study_id)

    class PauseBeforeTraining(Watcher):
        def progress(self, progress, total):
            if progress.history and progress.history[-1].part == "result":
                for site in others:
                    site.pause()

    running = ThreadPoolExecutor(1).submit(
        group.researcher.run, study_id, None, PauseBeforeTraining()
    )
    board, stored = group.researcher.board, Stored.find(group.home, study_id)
    group.wait_for(
        lambda: any(
            len(s.missing) == 3 for s in board.listing().sums if f"{study_id}/0-2" in s.name
        )
    )
    assert not group.researcher.status(study_id).sites[first.email].awaited

    manifest, keys = stored.request.manifest, stored.keys()
    shape, carrier = stored.request.main_stage.shape, manifest.carriage.carrier(keys.carrier_secret)
    held = [path.read_bytes() for path in group.aggregator.home.rglob("*") if path.is_file()]
    (alone,) = {content for content in held if len(content) == carrier.size(shape)}
    body = first.party.board().read(group.researcher.party.card, f"round/{study_id}", 2**24)
    assert not any(body[-256:] in content or b"unchanged" in content for content in held)
    words = carrier.unload(alone, shape)
    key = Acceptance.model_validate_json(stored.standing().sites[first.email].acceptance.body).key
    StudyKey(keys.mask_secret).mask(words, [key], hashlib.sha256(body).digest())
    assert signed(words, shape.bits).std() / 2**27 == pytest.approx(3**-0.5, rel=0.05)

    group.researcher.cancel(study_id)
    with pytest.raises(WardsumError, match="The study was cancelled"):
        running.result(60)
    for site in others:
        site.pause(False)
    ended(group, study_id, "cancelled")


def test_a_study_with_noise_goes_on_without_a_silent_site(group):
    settings = {"privacy": ws.DPSGD(epsilon=1), "min_sites": 3, "patience": 3, "rounds": 3}
    study_id = group.researcher.submit(study(**settings))
    group.approve(study_id)
    group.wait_for(
        lambda: {s.state for s in group.researcher.status(study_id).sites.values()} == {"accepted"}
    )
    group.sites[0].pause()
    try:
        result = group.researcher.run(study_id, watcher=Watcher())
    finally:
        group.sites[0].pause(False)
    assert [step.sites for step in result.history] == [3, 3, 3, 3]
    assert group.sites[0].progress(study_id) == 0


def test_a_failure_reaches_the_researcher_as_a_category(group):
    def train(model, data, round):
        if len(data) < 100:  # So that it passes the rehearsal.
            raise ValueError(data.frame.to_csv())

    group.approve(study_id := group.researcher.submit(study(train=train)))
    with pytest.raises(WardsumError, match=r"did not answer round 1: crashed\n") as failure:
        group.researcher.run(study_id, watcher=Watcher())
    assert "north" not in str(failure.value)
    group.sites[0].revoke(study_id, "It crashes")
    group.wait_for(lambda: group.researcher.status(study_id).state == "stopped")
    with pytest.raises(WardsumError, match="reports it as revoked: It crashes"):
        group.researcher.run(study_id, watcher=Watcher())


@pytest.mark.parametrize("command", ["--help", "site requests", "site budget", "researcher list"])
def test_light_commands_import_no_heavy_library(group, command):
    home = {"site": group.sites[0].home, "researcher": group.home}.get(command.split()[0])
    arguments = [*command.split(), *(["--home", home] if home else [])]
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "wardsum", *arguments],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert not imported & {"torch", "pandas", "numba", "scipy", "sqlalchemy"}
