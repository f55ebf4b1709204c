import io
import os
import sqlite3
from contextlib import closing

import pandas as pd
import pytest
import sqlalchemy
from lifelines import CoxPHFitter

from wardsum.bundled import bundled
from wardsum.data.recipes.cohort import Cohort
from wardsum.data.schema import Mapping, Schema
from wardsum.data.table import load_table
from wardsum.errors import WardsumError
from wardsum.learning.task import resolve_task

GIBLEED = bundled("domains/datasets/gibleed.cohort.toml")
COHORT = """
version = 1
[concepts]
a = { omop = [100], omop_except = [102] }
b.omop = [200]
bleed.omop = [300]
creatinine.omop = [400]
[index]
event = ["a", "b"]
column = "drug"
[features]
last = { concepts = "creatinine", take = "last", days = 30, unit = "mg/dL", convert = { "g/L" = 100 }, bounds = [0, 20] }
highest = { concepts = "creatinine", take = "highest", unit = "mg/dL", convert = { "g/L" = 100 }, bounds = [0, 20] }
tests = { concepts = "creatinine", take = "count", days = 30, bounds = [0, 9] }
earlier = { concepts = "bleed" }
[outcomes]
bled = { concepts = "bleed", days = 100, time = "days" }
again = { concepts = "bleed", days = 100, recurrent = true }
died = { concepts = "death", days = 100 }
"""  # noqa: E501
PEOPLE = range(1, 10)
ENDS = {3: "2020-01-21", 7: "2019-12-01"}
TABLES = {
    "person": "person_id,gender_concept_id,year_of_birth,month_of_birth\n"
    + "".join(f"{n},8532,{2010 if n == 2 else 1960},\n" for n in PEOPLE),
    "observation_period": "person_id,observation_period_start_date,observation_period_end_date\n"
    + "".join(f"{n},2019-01-01,{ENDS.get(n, '2021-01-01')}\n" for n in PEOPLE)
    + "3,2020-02-01,2021-01-01\n",
    "concept": "concept_id,concept_name,concept_code,domain_id,standard_concept\n"
    "300,Bleed,1,Condition,S\n301,Old code,2,Condition,\n"
    "8,mg per dL,mg/dL,Unit,S\n9,g per L,g/L,Unit,S\n",
    "concept_ancestor": "ancestor_concept_id,descendant_concept_id\n"
    "1e+02,101\n100.0,102\n100,103\n102,103\n",
    "drug_exposure": "person_id,drug_concept_id,drug_exposure_start_date\n"
    "1,200,2020-06-01\n1,101,2020-01-01\n2,200,2020-01-01\n3,100,2020-01-01\n4,100,2020-01-01\n"
    "5,100,2020-01-01\n6,200,2020-01-01\n7,100,2020-01-01\n"
    "8,103,2020-01-01\n9,100,2020-01-01\n9,200,2020-01-01\n",
    "condition_occurrence": "person_id,condition_concept_id,condition_start_date\n"
    "1,300,2020-04-10\n2,300,2020-04-11\n3,300,2020-03-01\n4,300,2020-01-01\n4,300,2020-01-02\n",
    "measurement": "person_id,measurement_concept_id,measurement_date,value_as_number,"
    "unit_concept_id,operator_concept_id\n"
    "1,400,2019-12-01,9,8,\n1,400,2019-12-02,2,8,\n1,400,2020-01-01,0.011,9,\n"
    "1,400,2020-01-02,15,8,\n2,400,2019-12-31,0.004,9,4171756\n",
    "death": "person_id,death_date\n5,2020-01-31\n",
}
COLUMNS = ["drug", "last", "highest", "tests", "earlier", "days", "bled", "again", "died"]
EXPECTED = {
    "1": ["a", 1.1, 9, 2, "no", 100, "1", "1", "0"],  # bleeds on the window's last day
    "2": ["b", 0.2, 0.2, 1, "no", 100, "0", "0", "0"],  # and one day too late
    "3": ["a", None, None, 0, "no", 20, "0", None, None],  # bleeds in a later period
    "4": ["a", None, None, 0, "yes", None, None, "1", "0"],  # bled on the index date
    "5": ["a", None, None, 0, "no", 30, "0", "0", "1"],
    "6": ["b", None, None, 0, "no", 100, "0", "0", "0"],
    "7": ["a", None, None, 0, "no", 0, "0", None, None],  # starts after observation ends
}


def typed(name, date=lambda days: days.dt.date):
    frame = pd.read_csv(io.StringIO(TABLES[name]))
    dates = frame.columns[frame.columns.str.endswith("_date")]
    return frame.assign(**{d: date(pd.to_datetime(frame[d]).dt.as_unit("s")) for d in dates})


def rows(table, columns=COLUMNS):
    values = table.frame[columns].astype(object).to_numpy(na_value=None).tolist()
    return dict(zip(table.patient_ids, values, strict=True))


@pytest.fixture
def load(write, tmp_path):
    def load(*edits, without=(), source=None):
        text = COHORT
        for old, new in edits:
            assert old in text
            text = text.replace(old, new)
        for name in () if source else TABLES.keys() - without:
            write(TABLES[name], f"omop/{name}.csv")
        cohort = Cohort.load(write(text, "cohort.toml"))
        mapping = Mapping(censored="half")
        return load_table(source or tmp_path / "omop", cohort=cohort, mapping=mapping)

    return load


def test_features_end_at_the_index_date_and_outcomes_begin_after_it(load):
    table = load()
    assert rows(table) == EXPECTED
    assert table.frame["age"].tolist() == [60, 10, 60, 60, 60, 60, 60]
    assert "Left out 1 patient with several index events on one day." in table.notes


def test_units_without_a_vocabulary_ask_for_the_concept_table(load):
    with pytest.raises(WardsumError, match=r"(?s)concept ids: '8', '9'.*CONCEPT table"):
        load(without={"concept"})


def test_no_outcome_or_time_is_a_feature_unless_it_is_listed(load, write):
    schemas = {"site": Schema.load(write(load().schema.to_toml(), "schema.toml"))}
    names = [column.name for column in resolve_task(schemas, "bled").features]
    assert names == ["age", "sex", *COLUMNS[:5]]
    assert resolve_task(schemas, "bled", ["died"]).features[0].name == "died"


@pytest.mark.parametrize("form", ["parquet", "tabs"])
def test_other_files_give_the_same_rows(form, load, tmp_path):
    for name in TABLES:
        frame = typed(name).rename(columns=str.upper)
        if form == "parquet":
            frame.to_parquet(tmp_path / f"{name}.parquet")
        else:
            frame.to_csv(tmp_path / f"{name.upper()}.csv.gz", sep="\t", index=False)
    assert rows(load(source=tmp_path)) == EXPECTED


@pytest.mark.parametrize(
    "read",
    [
        lambda name: pd.read_csv(io.StringIO(TABLES[name]), dtype="str"),
        lambda name: typed(name, date=lambda days: days.astype(int) * 1.0),
    ],
    ids=["text", "seconds"],
)
def test_sqlite_gives_the_same_rows(read, load, tmp_path):
    with closing(sqlite3.connect(tmp_path / "omop.db")) as database:
        for name in TABLES:
            read(name).rename(columns=str.upper).to_sql(name.upper(), database, index=False)
    assert rows(load(source=f"sqlite:///{tmp_path}/omop.db")) == EXPECTED


def test_a_schema_in_postgresql_gives_the_same_rows(load):
    if not (url := os.environ.get("WARDSUM_TEST_POSTGRES")):
        pytest.skip("WARDSUM_TEST_POSTGRES is not set")
    engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool)
    with engine.begin() as connection:
        connection.exec_driver_sql("DROP SCHEMA IF EXISTS test_cdm CASCADE; CREATE SCHEMA test_cdm")
        for name in TABLES:
            typed(name).to_sql(name, connection, schema="test_cdm", index=False)
    try:
        assert rows(load(source=f"{url}?options=-csearch_path=test_cdm")) == EXPECTED
    finally:
        with engine.begin() as connection:
            connection.exec_driver_sql("DROP SCHEMA test_cdm CASCADE")


@pytest.mark.parametrize(
    ("criterion", "patients"),
    [
        ("min_age = 18", "134567"),
        ("max_age = 10", "2"),
        ("observed_days = 365", "123456"),
        ('require = "creatinine"', "12"),
        ('exclude = ["bleed"]', "123567"),
    ],
)
def test_who_enters(criterion, patients, load):
    assert load(("[index]", f"[index]\n{criterion}")).patient_ids.tolist() == list(patients)


def test_an_outcome_on_the_index_date_moves_the_features_before_it(load):
    table = load(('time = "days"', 'time = "days", from_day = 0'))
    found = rows(table, ["last", "earlier", "days", "bled"])
    assert (found["1"], found["4"]) == ([2, "no", 100, "1"], [None, "no", 0, "1"])


def test_a_site_without_an_arm_a_test_or_an_event_has_the_same_columns(load):
    table = load(("[200]", "[201]"), ("[300]", "[302]"), ("[400]", "[401]"))
    assert table.schema == load().schema
    assert rows(table)["1"] == ["a", None, None, 0, "no", 100, "0", "0", "0"]
    assert sum("No record is in the concept set" in note for note in table.notes) == 3


def test_a_registry_follows_patients_who_left(load):
    table = load(('"death", days = 100', '"death", days = 100, assume_followed = true'))
    assert table.frame["died"].tolist() == list("0000100")


@pytest.mark.parametrize(
    ("edit", "complaint"),
    [
        (('concepts = "death"', 'concepts = "stroke"'), r"no \[concepts.NAME\] for 'stroke'"),
        (('column = "drug"', 'column = "Days"'), "several columns"),
        (("days = 30", "days = -30"), "features.last.days"),
        (("[300]", "[301]"), "'301' are not standard"),
        (("b.omop = [200]", "b.codes.atc = ['M01']"), "'b' has no OMOP concepts"),
        ((', convert = { "g/L" = 100 }', ""), "has values in 'g/L'"),
        (("[index]", "[index]\nobserved_days = 366"), "(?s)No patient.*not observed for 366"),
    ],
)
def test_a_mistaken_cohort_is_explained(edit, complaint, load):
    with pytest.raises(WardsumError, match=complaint):
        load(edit)


@pytest.mark.parametrize("name", ["death", "concept_ancestor", "condition_occurrence"])
def test_a_lost_table_is_not_read_as_no_events(name, load):
    with pytest.raises(WardsumError, match=name.upper()):
        load(without=[name])


def test_a_cohort_is_never_ignored(write, tmp_path):
    with pytest.raises(WardsumError, match="needs a cohort file"):
        load_table(tmp_path, recipe="omop")
    with pytest.raises(WardsumError, match="cohort file is for"):
        load_table(write("a,b\n1,2\n"), cohort=Cohort.load(GIBLEED))


def test_gibleed_gives_the_published_cohorts_and_hazard_ratio(public_data):
    frame = load_table(public_data / "omop-gibleed", cohort=Cohort.load(GIBLEED)).frame
    frame = frame.assign(celecoxib=frame["drug"] == "celecoxib", bleed=frame["bleed"] == "1")
    counts = frame.groupby("drug")["bleed"].agg(["size", "sum"])
    assert counts.to_numpy().tolist() == [[850, 124], [1844, 355]]
    fit = CoxPHFitter().fit(frame[["celecoxib", "days", "bleed"]].astype(int), "days", "bleed")
    found = fit.summary.iloc[0][["exp(coef)", "exp(coef) lower 95%", "exp(coef) upper 95%"]]
    assert found.tolist() == pytest.approx([1.3466, 1.0976, 1.6521], abs=1e-4)


def test_one_cohort_gives_the_same_rows_from_synthea_and_its_fhir_export(public_data):
    cohort = Cohort.model_validate(
        {
            "concepts": {
                "sinusitis": {"codes": {"snomed": [444814009]}},
                "review": {"codes": {"snomed": [314529007]}},
            },
            "index": {"event": "review"},
            "features": {"visits": {"concepts": "visit", "take": "count", "bounds": [0, 99]}},
            "outcomes": {"ill": {"concepts": "sinusitis", "recurrent": True}},
        }
    )
    table = load_table(public_data / "synthea/csv", cohort=cohort)
    columns = ["age", "sex", "visits", "ill"]
    found = rows(load_table(public_data / "synthea/fhir", cohort=cohort), columns)
    assert len(found) == 5
    assert {row[-1] for row in found.values()} == {"0", "1"}
    assert found == {patient: rows(table, columns)[patient] for patient in found}


def test_mimics_diagnoses_are_known_only_from_discharge(write, tmp_path):
    write("subject_id,gender,dob,dod\n1,F,2100-01-01,2150-01-20\n2,M,2100-01-01,\n", "patients.csv")
    stays = "1,10,2150-01-01 08:00:00,2150-01-09\n2,20,2150-01-01,2150-01-05\n"
    write("subject_id,hadm_id,admittime,dischtime\n" + stays, "admissions.csv")
    write("hadm_id,icd9_code\n10,4280\n20,V420\n", "diagnoses_icd.csv")
    results = (
        "1,50912,2150-01-01 09:00:00,1.5,mg/dL\n1,50912,2150-01-02,4,mg/dL\n2,1,2150-01-01,9,\n"
    )
    write("subject_id,itemid,charttime,value,valueuom\n" + results, "labevents.csv")
    cohort = Cohort.model_validate(
        {
            "concepts": {
                "failure": {"codes": {"icd9": ["428.*"]}},
                "creatinine": {"codes": {"mimic-lab": [50912]}},
            },
            "index": {"event": "admission"},
            "features": {
                "known": {"concepts": "failure"},
                "creatinine": {"concepts": "creatinine", "take": "last", "bounds": [0, 9]},
            },
            "outcomes": {
                "coded": {"concepts": "failure", "time": "until"},
                "died": {"concepts": "death", "days": 30, "assume_followed": True},
            },
        }
    )
    table = load_table(tmp_path, cohort=cohort)
    assert rows(table, ["known", "creatinine", "coded", "until", "died"]) == {
        "1": ["no", 1.5, "1", 8, "1"],
        "2": ["no", None, "0", 4, "0"],
    }
