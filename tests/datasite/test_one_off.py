import pytest

from tests.hosts import without_landlock
from wardsum.errors import WardsumError
from wardsum.researcher.planning import plan as planning
from wardsum.study.terms import Script

SCRIPT = """
import json, os
import pandas as pd
import syft as sy

rows = pd.read_csv(sy.resolve_dataset_file_path("clinic"))
os.makedirs("outputs", exist_ok=True)
with open("outputs/result.json", "w") as file:
    json.dump({"rows": len(rows), "columns": list(rows)}, file)
"""


def ask(ward, source=SCRIPT):
    said = {"name": "count", "purpose": "", "ethics_ref": "", "dataset": "clinic"}
    terms = planning.terms_of(ward.researcher.card, ward.cards, ward.offers(), 1, **said)
    return ward.file(Script(**dict(terms), source=source)).id


def test_a_plain_syft_script_runs_and_its_files_wait_for_the_owner(ward):
    site, request = ward.site, ask(ward)
    with pytest.raises(WardsumError, match="pending"):
        site.scripts.run(request, ward.sandbox)
    site.approve(request)
    site.scripts.run(request, ward.sandbox)
    written = b'{"rows": 60, "columns": ["age", "marker", "ward", "ill"]}'
    assert site.outputs(request) == {"result.json": written}
    assert site.scripts.released(request) is None
    site.release(request)
    assert site.scripts.released(request).files == {"result.json": written}
    assert site.budget()["clinic"].noiseless


def test_revoked_files_cannot_be_released(ward):
    site, request = ward.site, ask(ward)
    site.approve(request)
    site.scripts.run(request, ward.sandbox)
    site.revoke(request)
    with pytest.raises(WardsumError, match="revoked"):
        site.release(request)
    assert not site.budget()["clinic"].charges


def test_a_failing_script_tells_the_researcher_nothing(ward):
    site, request = ward.site, ask(ward, SCRIPT + "raise ValueError(rows)")
    site.approve(request)
    before = site.inbox.status(site.inbox.entry(request))
    site.scripts.run(request, ward.sandbox)
    assert site.inbox.status(site.inbox.entry(request)) == before
    assert "ValueError" in site.journal(request).read()
    with pytest.raises(WardsumError, match="no files"):
        site.release(request)


def test_dp_only_refuses_scripts(ward):
    ward.site.set_policy("dp-only")
    assert ward.site.inbox.entry(ask(ward)).reason == "the policy requires noise"


def test_a_site_without_landlock_refuses_scripts(ward):
    denied = ward.site.inbox.entry(without_landlock(lambda: ask(ward)))
    assert denied.state == "denied"
    assert "without Landlock" in denied.reason
    approved_elsewhere = ward.site.approve(ask(ward)).id
    with pytest.raises(WardsumError, match="without Landlock"):
        without_landlock(lambda: ward.site.scripts.run(approved_elsewhere, ward.sandbox))


@pytest.mark.parametrize("start", ["", "#!/bin/python\n", "\r"])
def test_a_script_cannot_hide_code_in_a_comment_by_its_encoding(ward, start):
    source, ran = f"{start}# coding: utf-7\n# a note +AAo-hidden = True\n", {}
    exec(source.encode(), ran)
    assert ran["hidden"]
    entry = ward.site.inbox.entry(ask(ward, source))
    assert entry.state == "denied" and "another encoding" in entry.reason
    assert ward.site.inbox.entry(ask(ward, "# -*- coding: utf-8 -*-\n")).state == "pending"


def test_a_dataset_with_only_its_mock_published_serves_scripts_alone(ward):
    site, manifest = ward.site, ward.plan().manifest
    site.datasets.publish("clinic", ["*"], site.actor, mock_only=True)
    study = site.inbox.entry(ward.file(manifest).id)
    assert study.state == "denied" and "scripts only" in study.reason
    assert site.inbox.entry(ask(ward)).state == "pending"


@pytest.mark.slow
def test_reserved_names_are_refused_in_a_script_s_folder_and_its_outputs(ward):
    site, request = ward.site, ask(ward, "open('outputs/syft.pub.yaml', 'w').close()")
    with pytest.raises(ValueError, match="reserved for a device"):
        site.inbox.request(request).terms.changed(beside={"con.txt": ""})
    site.approve(request)
    site.scripts.run(request, ward.sandbox)
    assert site.outputs(request) == {}
    assert "reserved for Syft's own files" in site.journal(request).read()
