import gzip
import json
from contextlib import suppress

import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from wardsum.data.recipes.cohort import Cohort
from wardsum.data.schema import Column, Mapping, Schema
from wardsum.data.table import load_table
from wardsum.errors import WardsumError

CRP = ("http://loinc.org", "1988-5")
DIABETES = ("http://snomed.info/sct", "44054006")
PATIENT = {
    "resourceType": "Patient",
    "id": "1",
    "birthDate": "1960-01-01",
    "identifier": [{"system": "urn:mrn", "value": "A1"}],
}
FLAGS = [
    Column(name=n, kind="category", levels=("no", "yes")) for n in ("died", "condition_44054006")
]
SCHEMA = Schema(
    columns=(
        Column(name="age", kind="integer", bounds=(0, 90)),
        Column(name="observation_1988_5", kind="number", bounds=(0, 1000)),
        *FLAGS,
    )
)


def concept(*pairs):
    return {"coding": [{"system": system, "code": code} for system, code in pairs]}


def resource(kind, id="a", **fields):
    fields = {"resourceType": kind, "id": id, "subject": {"reference": "Patient/1"}} | fields
    return {key: value for key, value in fields.items() if value is not None}


def crp(value=7, id="a", **fields):
    usual = {"effectiveDateTime": "2024-01-01", "valueQuantity": {"value": value, "code": "mg/L"}}
    return resource("Observation", id, **{"code": concept(CRP)} | usual | fields)


def bundle(kind, *entries):
    entries = [{"resource": entry} if "resourceType" in entry else entry for entry in entries]
    return {"resourceType": "Bundle", "type": kind, "entry": entries}


@pytest.fixture
def load(write):
    def load(*resources, **options):
        path = write("\n".join(map(json.dumps, resources)), "export/all.ndjson")
        options = options if "cohort" in options else {"schema": SCHEMA} | options
        return load_table(path.parent, **options)

    return load


def value(table):
    found = table.frame["observation_1988_5"].item()
    return None if pd.isna(found) else found


def test_every_coding_counts(load):
    icd = ("http://hl7.org/fhir/sid/icd-10-cm", "E11.9")
    condition = resource("Condition", code=concept(icd, DIABETES), recordedDate="2024-01-01")
    table = load(PATIENT, condition, crp(code=concept(("urn:local", "CRP"), CRP)))
    assert (table.frame["condition_44054006"].item(), value(table)) == ("yes", 7)
    refuted = condition | {"verificationStatus": concept(("urn:local", "x"), ("hl7", "refuted"))}
    assert load(PATIENT, refuted).frame["condition_44054006"].item() == "no"


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"versionId": "9"}, {"versionId": "10"}),
        ({"lastUpdated": "2025-01-01T12:00:00+02:00"}, {"lastUpdated": "2025-01-01T11:00:00.5Z"}),
    ],
)
def test_the_latest_version_wins_wherever_it_stands(old, new, step, load):
    resources = [
        PATIENT | {"meta": old},
        crp(700, meta=old),
        PATIENT | {"meta": new, "deceasedDateTime": "2024-06-01"},
        crp(700, meta=new, status="entered-in-error"),
    ]
    table = load(*resources[::step])
    assert (table.frame["died"].item(), value(table)) == ("yes", None)
    moved = [crp(meta=old), crp(meta=new, subject={"reference": "Patient/2"})]
    assert value(load(PATIENT, *moved[::step])) is None


def test_a_history_starts_with_its_latest_version_and_may_delete(load):
    assert value(load(PATIENT, bundle("history", crp(7), crp(700)))) == 7
    deletion = {"request": {"method": "DELETE", "url": "Observation/a"}}
    assert value(load(bundle("transaction", deletion), PATIENT, crp())) is None


@pytest.mark.parametrize(
    ("subject", "expected"),
    [
        ({"reference": "Patient/1/_history/2"}, 7),
        ({"reference": "https://here.example/Patient/1"}, 7),
        ({"reference": "urn:uuid:1"}, 7),
        ({"reference": "Patient?identifier=urn:mrn|A1"}, 7),
        ({"reference": "Patient/merged"}, 7),
        ({"identifier": {"system": "urn:mrn", "value": "A1"}}, 7),
        ({"identifier": {"system": "urn:other", "value": "A1"}}, None),
        ({"identifier": {"system": "urn:mrn", "value": "A1"}, "type": "Device"}, None),
        ({"reference": "https://elsewhere.example/Patient/1"}, None),
        ({"reference": "Device/1"}, None),
        ({"reference": "Group/1"}, None),
    ],
)
def test_every_form_of_reference(subject, expected, load):
    link = [{"type": "replaced-by", "other": {"reference": "Patient/1"}}]
    merged = {"resourceType": "Patient", "id": "merged", "link": link}
    patients = bundle(
        "searchset", {"fullUrl": "https://here.example/Patient/1", "resource": PATIENT}
    )
    table = load(crp(subject=subject), patients, merged)
    assert value(table) == expected
    assert any("of no patient" in note for note in table.notes) == (expected is None)


def test_a_value_of_the_foetus_is_not_the_mothers(load):
    assert value(load(PATIENT, crp(focus=[{"reference": "Patient/foetus"}]))) is None


@pytest.mark.parametrize(
    "form",
    [
        {"valueString": "7"},
        {"valueString": "7 mg/L"},
        {"valueInteger": 7},
        {
            "valueRatio": {
                "numerator": {"value": 14, "code": "mg"},
                "denominator": {"value": 2, "code": "L"},
            }
        },
        {"valueString": "< 14"},
        {"valueQuantity": {"value": 14, "comparator": "<", "code": "mg/L"}},
        {"valueRange": {"high": {"value": 14, "code": "mg/L"}}},
    ],
)
def test_every_form_of_value(form, load):
    earlier = [crp(1, id, effectiveDateTime="2020-01-01") for id in "bc"]
    latest = crp(**{"valueQuantity": None} | form)
    assert value(load(PATIENT, *earlier, latest, mapping=Mapping(censored="half"))) == 7


def test_a_comparator_is_never_passed_over(load):
    with pytest.raises(WardsumError, match=r"(?s)'<5'.*censored"):
        load(PATIENT, crp(valueQuantity={"value": 5, "comparator": "<", "code": "mg/L"}))


@pytest.mark.parametrize(
    "when",
    [
        {"effectiveInstant": "2024-02-01T00:00:00.123456789Z"},
        {"effectivePeriod": {"start": "2024-02-01"}, "issued": "2020-01-01T00:00:00Z"},
        {"effectivePeriod": {"end": "2024-02-01"}},
        {"effectiveTiming": {"event": ["2024-02-01"]}},
        {"effectiveTiming": {"repeat": {"boundsPeriod": {"start": "2024-02-01"}}}},
        {"effectiveDateTime": "2024-02"},
        {"effectiveDateTime": "2024-01-01T08:00:00-05:00"},
        {"effectiveDateTime": "2024-01-01T23:59:60Z"},
        {"issued": "2024-02-01T00:00:00Z"},
        {"encounter": {"reference": "Encounter/e"}},
    ],
)
def test_every_form_of_time_orders_the_values(when, load):
    visit = resource("Encounter", "e", period={"start": "2024-02-01"})
    earlier = crp(700, "b", effectiveDateTime="2024-01-01T12:00:00+01:00")
    assert value(load(PATIENT, crp(**{"effectiveDateTime": None} | when), earlier, visit)) == 7


def test_other_resources_and_files_are_passed_over(load, write):
    account = resource("Account", subject=[{"reference": "Patient/1"}])
    write('{"transactionTime": "2025", "output": []}', "export/manifest.json")
    nested = bundle("batch-response", account, bundle("searchset", crp()), {"response": {}})
    write(gzip.compress(json.dumps(nested).encode()), "export/more.ndjson.gz")
    assert value(load(PATIENT)) == 7


@pytest.mark.parametrize("late", ["2024-06-02", "2024-06-01", "2024-06", "2024", None])
def test_no_feature_comes_from_the_day_of_death_or_later(late, load):
    dead = PATIENT | {"deceasedDateTime": "2024-06-01T10:00:00Z"}
    autopsy = resource("Condition", code=concept(DIABETES), onsetDateTime=late, recordedDate=late)
    table = load(dead, crp(), crp(700, "b", effectiveDateTime=late), autopsy)
    assert table.frame.iloc[0].tolist() == [64, 7, "yes", "no"]


@pytest.mark.parametrize(
    "onset",
    [
        {"onsetDateTime": "2024-03-01", "recordedDate": "2025-01-01"},
        {"onsetPeriod": {"start": "2024-03-01"}},
        {"onsetAge": {"value": 64.2, "code": "a"}},
        {"onsetRange": {"low": {"value": 770, "code": "mo"}}},
        {"onsetString": "in spring", "recordedDate": "2024-03-01"},
    ],
)
def test_no_feature_comes_from_after_a_condition_that_is_the_label(onset, load):
    condition = resource("Condition", code=concept(DIABETES), **onset)
    resources = PATIENT, crp(), condition, crp(700, "b", effectiveDateTime="2024-04-01")
    table = load(*resources, outcome="condition_44054006 == 'yes'")
    assert (table.frame["condition_44054006"].item(), value(table)) == ("yes", 7)
    assert value(load(*resources)) == 700


@pytest.mark.parametrize("contained", [False, True])
def test_a_cohort_finds_a_drug_behind_a_reference(contained, load):
    rxnorm = "http://www.nlm.nih.gov/research/umls/rxnorm"
    drug = resource("Medication", "m", code=concept((rxnorm, "860975")), subject=None)
    taken = resource(
        "MedicationStatement",
        medicationReference={"reference": "#m" if contained else "Medication/m"},
        effectivePeriod={"start": "2024-01-02", "end": "2030-01-01"},
        contained=[drug] if contained else None,
    )
    cohort = Cohort.model_validate(
        {
            "concepts": {
                "metformin": {"codes": {"rxnorm": [860975]}},
                "crp": {"codes": {"loinc": ["1988-5"]}},
            },
            "index": {"event": "metformin"},
            "features": {"crp": {"concepts": "crp", "take": "last"}},
        }
    )
    later = crp(700, "b", effectiveDateTime="2024-01-03")
    table = load(PATIENT, taken, crp(), later, *[] if contained else [drug], cohort=cohort)
    assert table.frame[["age", "crp"]].iloc[0].tolist() == [64, 7]


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data(), st.sampled_from([None, 0, 1e308, "", "0001", "9999-12-31", [], [1], {"a": 1}]))
def test_a_damaged_resource_is_read_or_explained(load, data, junk):
    condition = resource("Condition", code=concept(DIABETES), onsetAge={"value": 50})
    dead = PATIENT | {"deceasedDateTime": "2025", "meta": {"lastUpdated": "2025-01-01T00:00:00Z"}}
    resources = json.loads(json.dumps([dead, PATIENT | {"id": "2"}, crp(), condition]))
    node, key = data.draw(st.sampled_from(list(places(resources))))
    node[key] = junk
    with suppress(WardsumError):
        assert set(load(*resources).frame) == set(SCHEMA.names)
