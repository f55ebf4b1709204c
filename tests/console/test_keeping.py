"""Datasets, opt-outs and the policy, in the owner's console."""

import pandas as pd
import pytest
from playwright.sync_api import expect

from tests.console.browsing import accessible, follow, press, upload
from tests.ward import SCHEMA, patients
from wardsum.data.schema.mock import published_mock
from wardsum.study.policy import Policy


def table(rows):
    return upload("rows.csv", rows.to_csv(index=False))


def offered(ward):
    return ward.offers("ward").get(ward.site.email)


@pytest.mark.slow
def test_add_preview_publish_update_and_withdraw(ward, page, address):
    def choose(rows):
        page.get_by_label("Records One table").set_input_files(table(rows))

    rows = patients(60, 7)
    follow(page, "Datasets")
    follow(page, "Add a dataset")
    page.get_by_label("Name Lower-case").fill("ward")
    choose(pd.concat([rows, rows]))
    press(page, "Add the dataset")
    expect(page.get_by_role("alert")).to_contain_text("--independent-rows")
    assert str(ward.site.home) not in page.content() and not ward.site.datasets.find("ward")
    accessible(page)
    choose(rows)
    page.get_by_label("Schema --schema").set_input_files(upload("schema.toml", SCHEMA))
    page.get_by_label("Column of patients' ids").fill("mrn")
    press(page, "Add the dataset")
    expect(page.get_by_role("form", name="Publishing")).to_contain_text("published to nobody")
    assert not offered(ward) and not [*(ward.site.home / "uploads").iterdir()]
    accessible(page)
    page.get_by_label("Publish to").select_option(ward.researcher.card.email)
    page.get_by_label("fit to be public").check()
    press(page, "Publish")
    first = offered(ward)
    assert ward.site.audit.entries(limit=1)[0].actor == "Privacy Officer"

    follow(page, "update or withdraw")
    choose(patients(400, 7))
    press(page, "Update the dataset")
    expect(page.locator("#unconfirmed")).to_contain_text("about 400 patients")
    accessible(page)
    page.get_by_label("fit to be public").check()
    choose(patients(900, 7))  # not the one that was confirmed
    press(page, "Update the dataset")
    assert offered(ward) == first
    page.get_by_label("fit to be public").check()
    choose(patients(900, 7))
    press(page, "Update the dataset")
    assert offered(ward).version == 2

    follow(page, "update or withdraw")
    for name in ("wart", "ward"):
        assert offered(ward)
        page.get_by_label("Type its name").fill(name)
        press(page, "Withdraw it")
    assert not ward.site.datasets.find("ward")
    accessible(page)


@pytest.mark.slow
def test_a_list_with_an_absent_patient_opts_nobody_out_unless_allowed(ward, page, address):
    page.goto(f"{address}/datasets/clinic/change")
    page.get_by_label("Their ids").fill("P0-1\nP0-2\nP9-9")
    press(page, "Opt them out")
    expect(page.get_by_role("alert")).to_contain_text("lacks 1 of the list's 3 ids")
    assert len(ward.site.datasets.table("clinic")) == 60
    page.get_by_label("also names patients").check()
    press(page, "Opt them out")
    expect(page.get_by_role("status")).to_contain_text("2 patients of clinic opted out")
    follow(page, "Opt out")
    page.get_by_label("Or a file of ids").set_input_files(upload("ids.csv", "mrn\nP0-3\n"))
    press(page, "Opt them out")
    assert len(ward.site.datasets.table("clinic")) == 57


@pytest.mark.slow
def test_the_policy_changes_only_as_typed(ward, page, address):
    site = ward.site
    follow(page, "Policy")
    assert page.locator("main label").count() == len(Policy.model_fields) - 1
    press(page, "Set the policy")
    expect(page.get_by_role("status")).to_contain_text("nothing was changed")
    page.get_by_label("require_noise").select_option("yes")
    page.get_by_label("min_sites").fill("1")
    press(page, "Set the policy")
    expect(page.get_by_role("alert")).to_contain_text("min_sites")
    assert site.policy() == Policy(version=1)
    accessible(page)
    page.get_by_label("min_sites").fill("4")
    press(page, "Set the policy")
    assert site.policy() == Policy(version=1, require_noise=True, min_sites=4)

    page.goto(f"{address}/datasets/clinic/policy")
    stricter = site.set_policy(Policy(version=1, epsilon_budget=1))
    for expected in (stricter, stricter.changed(min_cell=11)):
        page.get_by_label("min_cell").fill("11")
        press(page, "Set the policy")
        assert (site.policy("clinic"), site.policy()) == (expected, stricter)


def test_no_field_names_a_path_on_the_server(ward, officer):
    there, head = ward.site.home.with_suffix(".csv"), ward.site.audit.head()
    (ids := there.with_name("ids.txt")).write_text("P0-1\n")
    for path, fields in [
        ("/add-dataset", {"name": "ward", "source": there}),
        ("/datasets/clinic/change/update", {"version": 1, "source": there}),
        ("/datasets/clinic/change/opt-out", {"ids": ids}),
        ("/datasets/clinic/change/opt-out", {"list": ids}),
    ]:
        assert officer.send_form(path, **{n: str(v) for n, v in fields.items()}).status_code == 400
    for name in ("../rows.csv", str(there), "..", "rows.npz", "x" * 300):
        files = {"source": (name, there.read_bytes())}
        assert officer.send_form("/add-dataset", files, name="ward").status_code == 400, name
    assert ward.site.audit.head() == head


def test_a_change_needs_its_confirmation_and_the_version_that_was_shown(ward, officer):
    ward.submit()
    head, rows = ward.site.audit.head(), ward.site.home.with_suffix(".csv").read_bytes()
    for action, fields, status in [
        ("publish", {"version": "1", "to": "*"}, 400),
        ("publish", {"version": "0", "to": "*", "fit": "yes"}, 409),
        ("change/update", {"version": "1"}, 400),
        ("change/withdraw", {"version": "0", "name": "clinic"}, 409),
    ]:
        reply = officer.send_form(
            f"/datasets/clinic/{action}", {"source": ("a.csv", rows)}, **fields
        )
        assert reply.status_code == status, action
    assert ward.site.audit.head() == head


@pytest.mark.slow
def test_everyone_is_shown_the_same_mock_rows(ward, page, address):
    site = ward.site
    published = pd.read_csv(site.records.syft_datasets.folders("clinic")[0] / "mock.csv")
    markers = [f"{value:g}" for value in published["marker"][:3]]
    page.goto(f"{address}/datasets/clinic")
    cells = page.get_by_role("region", name="Mock rows").locator("td:nth-child(2)")
    assert cells.all_inner_texts()[:3] == markers
    for rows in (3, 200):
        shown = published_mock(site.datasets.get("clinic").columns, rows)
        assert len(shown) == rows and [f"{value:g}" for value in shown["marker"][:3]] == markers
