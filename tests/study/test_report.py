"""What a report says of its patients and methods, and its tables as CSV."""

import base64
import csv
import re
from dataclasses import replace

import pytest

import wardsum as ws
from tests.leaks.test_evaluation import by_marker
from tests.ward import add_patients, patients
from wardsum.learning.findings import text_table
from wardsum.researcher.reporting.paragraph import methods_paragraph
from wardsum.researcher.reporting.report import render
from wardsum.researcher.reporting.results import Result
from wardsum.researcher.reporting.tables import as_csv, tables_of, write_tables
from wardsum.researcher.running.checkpoint import Checkpoint


def unrun(ward, own_split=False, **settings):
    plan = ward.plan(**settings)
    cohort = tuple(member.changed(own_split=own_split) for member in plan.manifest.cohort)
    request = ward.file(plan.manifest.changed(cohort=cohort)).study
    return Result.of(Checkpoint.starting(request, plan.weights))


@pytest.mark.slow
def test_the_flow_counts_patients_and_each_table_is_a_csv(ward, tmp_path):
    frames = [patients(80, seed) for seed in range(3)]
    for site, frame in zip(ward.sites, frames, strict=True):
        frame.loc[:0, ["age", "ill"]] = 50, None
        add_patients(site, frame.loc[[*frame.index, *frame.index[:30]]], "visits")
    settings = {"where": "age >= 30", "folds": 2, "rounds": 1, "train": by_marker}
    result = ward.approved(dataset="visits", **settings).run()
    young = sum((frame.age < 30).sum() for frame in frames)
    assert tables_of(result)["1-patient-flow.csv"][2][1:] == [
        ["Excluded by the row filter", str(young)],
        ["Excluded for an unknown outcome", "< 5"],
        ["Included", str(237 - young)],
        ["Evaluated", str(237 - young)],
    ]
    write_tables(result, tmp_path / "tables")
    links = re.findall(r'download="(.*?)".*?base64,(.*?)"', render(result))
    assert len(links) == len(tables_of(result)) == 5
    for name, content in links:
        assert (tmp_path / "tables" / name).read_bytes() == base64.b64decode(content)


def test_no_cell_is_a_formula():
    table = text_table("Title", ["=a", "b"], [["  @SUM(1)", "-0.5"], ["+cmd|x", 'a,"b"\n≈']])
    assert list(csv.reader(as_csv(table).decode("utf-8-sig").splitlines())) == [
        ["'=a", "b"],
        ["'  @SUM(1)", "-0.5"],
        ["'+cmd|x", 'a,"b"\\n≈'],
    ]


def test_the_methods_say_how_patients_were_held_out(ward):
    hashed = unrun(ward)
    assert ward.plan().manifest.cohort[0].own_split is False
    for result, words in [
        (hashed, "About 20% of patients were held out for evaluation, chosen by a keyed hash"),
        (unrun(ward, True), "At each site, the dataset's own test split was held out"),
        (unrun(ward, True, holdout=0.1), "50% of the dataset's own test split"),
        (unrun(ward, True, holdout=0.6), "own test split, with 50% of the other patients"),
        (replace(hashed, simulated="drawn"), "chosen by a random draw, stratified by outcome"),
        (replace(hashed, simulated="own-split"), "The dataset's own test split was held out"),
        (unrun(ward, folds=3), "3 folds by a keyed hash"),
    ]:
        paragraph = methods_paragraph(result)
        assert words in paragraph
        assert ("keyed hash" in paragraph) == ("keyed hash" in words)


def test_a_table_ones_flow_is_not_shown_twice(ward):
    result = ward.approved(model=None, rounds=None, analysis=ws.TableOne()).run()
    assert [title for title, *_ in tables_of(result).values()] == ["Patient flow", "Table 1"]
