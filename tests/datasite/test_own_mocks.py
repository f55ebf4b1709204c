"""An owner's own mock files, and datasets that are not tables."""

import gzip
import io

import pytest
from pydantic import ValidationError

from tests.datasite.test_one_off import ask
from tests.ward import patients
from wardsum.cli.site_datasets import datasets
from wardsum.datasite.datasets.own_mocks import check_beside_files
from wardsum.errors import WardsumError
from wardsum.study.messages import OwnMock

PRIVATE, MADE_UP = patients(50, 1), patients(20, 2)


def csv(rows, **options):
    return rows.to_csv(index=False, **options).encode()


def parquet(rows):
    rows.to_parquet(buffer := io.BytesIO())
    return buffer.getvalue()


def jsonl(rows):
    return rows.to_json(orient="records", lines=True).encode()


@pytest.mark.parametrize(
    ("name", "disguised"),
    [
        ("head.csv", lambda rows: csv(rows.head(1))),
        ("new-ids.csv", lambda rows: csv(rows.assign(mrn=range(len(rows))))),
        ("reordered.csv", lambda rows: csv(rows.iloc[::-1, ::-1], sep=";", float_format="%.5f")),
        ("fewer.csv", lambda rows: csv(rows[["age", "marker", "ill"]])),
        ("other.parquet", parquet),
        ("README.md", lambda rows: b"For example:\n" + csv(rows.tail(1), header=False)),
    ],
)
def test_private_rows_are_found_however_they_are_saved(name, disguised):
    private = {"private.csv": csv(PRIVATE)}
    check_beside_files(OwnMock(files={name: disguised(MADE_UP)}), private)
    with pytest.raises(WardsumError, match=f"{name} holds .* private"):
        check_beside_files(OwnMock(files={name: disguised(PRIVATE.tail(9))}), private)


def test_text_is_compared_by_line_and_other_files_whole():
    private = {"a.jsonl": jsonl(PRIVATE), "b.txt": csv(PRIVATE), "c.bin": b"\0\1"}
    check_beside_files(OwnMock(files={"a.jsonl": jsonl(MADE_UP), "b.txt": csv(MADE_UP)}), private)
    for content in (jsonl(PRIVATE.head(2)), b"\0\1"):
        with pytest.raises(WardsumError, match="private"):
            check_beside_files(OwnMock(files={"mock": content}), private)


@pytest.mark.parametrize(
    "paths",
    [["../x"], ["/x"], ["a\\b"], ["C:x"], ["a/syft.pub.yaml"], ["a", "A"], ["a", "a/b"], ["a\n"]],
)
def test_a_site_cannot_choose_where_a_researcher_writes(paths):
    with pytest.raises(ValidationError):
        OwnMock(files=dict.fromkeys(paths, b""))


def test_an_update_withdraws_a_mock_that_was_checked_against_other_rows(ward):
    site, source = ward.site, ward.site.home.with_suffix(".csv")
    site.add_dataset("own", source, patient_id="mrn")
    site.datasets.set_own_mock("own", OwnMock(files={"mine.csv": csv(MADE_UP)}), "owner")
    site.publish("own")
    assert ward.offers("own")[site.email].own_mock
    with pytest.raises(WardsumError, match="already published"):
        site.datasets.set_own_mock("own", OwnMock(files={"unseen.csv": b""}), "owner")
    updated = site.update_dataset("own", source)
    assert ward.offers("own")[site.email].own_mock is None
    assert "withdrawn" in updated.notes[-1]
    assert not list(site.home.rglob("mine.csv"))


def test_a_dataset_made_again_inherits_no_readers_and_no_mock(ward):
    site = ward.site
    site.datasets.add_files("notes", {"a.txt": b"text"}, "owner")
    site.datasets.set_own_mock("notes", OwnMock(files={"mock.txt": b"made up"}), "owner")
    site.publish("notes")
    site.remove_dataset("notes")
    site.datasets.add_files("notes", {"a.txt": b"other text"}, "owner")
    assert (ward.offers("notes"), site.datasets.own_mock("notes")) == ({}, None)


def test_a_site_denies_a_study_on_files(ward):
    manifest = ward.plan().manifest
    ward.site.datasets.add_files("notes", {"a.txt": b"text"}, "owner")
    ward.site.publish("notes")
    ward.file(manifest.changed(dataset="notes"))
    assert "scripts only" in ward.site.requests()[0].reason


def csv_file(name, rows):
    text = rows.to_csv(index=False).encode()
    return {name: gzip.compress(text) if name.endswith(".gz") else text}


@pytest.mark.parametrize(("mock", "private"), [("a.csv.gz", "b.csv"), ("a.csv", "b.csv.gz")])
def test_compression_hides_no_private_row_in_a_mock(mock, private):
    rows = patients(30, 0)
    check_beside_files(OwnMock(files=csv_file(mock, patients(5, 1))), csv_file(private, rows))
    with pytest.raises(WardsumError, match="holds 5 private rows"):
        check_beside_files(OwnMock(files=csv_file(mock, rows[:5])), csv_file(private, rows))


def test_a_script_is_held_to_the_size_that_only_the_site_knows(ward):
    site = ward.site
    site.datasets.publish("clinic", ["*"], "owner", mock_only=True)
    site.set_policy(site.policy().changed(min_patients=50))
    assert ward.offers()[site.email].patients == 10
    assert site.approve(ask(ward)).state == "accepted"
    site.set_policy(site.policy().changed(min_patients=100))
    entry = site.inbox.entry(ask(ward))
    assert (entry.state, site.inbox.status(entry).state) == ("pending", "pending")
    with pytest.raises(WardsumError, match="the dataset has fewer than 100 patients"):
        site.approve(entry.id)
    before = site.inbox.status(entry)
    site.records.syft_jobs.move(entry.researcher, entry.id, "approved", site.email)
    site.inbox.reconcile()
    assert site.inbox.status(site.inbox.entry(entry.id)) == before


def test_why_a_script_is_held_stays_at_the_site(ward):
    site, script = ward.site, ask(ward)
    site.approve(script)
    assert site.inbox.report(script, held="the dataset has fewer than 100 patients.")
    assert site.inbox.status(site.inbox.entry(script)).reason == ""


@pytest.mark.parametrize("mock_only", [True, False])
def test_listings_say_when_only_the_mock_is_published(ward, capsys, mock_only):
    held = ward.site.datasets.publish("clinic", ["*"], "owner", mock_only=mock_only)
    datasets(ward.site.home)
    for shown in (capsys.readouterr().out, held._repr_html_()):
        assert ("(mock only)" in shown) == mock_only
