"""A patient who leaves is never the difference between two releases, and leaves nothing behind."""

import pytest

import wardsum as ws
from tests.datasite.test_one_off import ask
from tests.ward import add_patients, patients
from wardsum.datasite.store.requests import Held
from wardsum.errors import WardsumError

TABLE = {"model": None, "analysis": ws.TableOne()}


def begun(ward, **changes):
    study = ward.approved(**changes)
    study.gate().release(study.call())
    return study


def state(ward, study):
    return ward.site.inbox.entry(study.id).state


def copied(ward, name, rows):
    for site in ward.sites:
        add_patients(site, rows, name)


def saved(ward, rows):
    rows.to_csv(path := ward.site.home.with_suffix(".csv"), index=False)
    return path


@pytest.mark.slow
def test_an_opt_out_ends_begun_studies_without_noise_wherever_the_patient_is(ward):
    copied(ward, "copy", patients(60, 0))
    copied(ward, "others", patients(60, 0).iloc[30:])
    here, there, unaffected = (
        begun(ward, dataset=name, **TABLE) for name in ("clinic", "copy", "others")
    )
    noised = begun(ward, privacy=ws.DPSGD(epsilon=1))
    ward.site.opt_out("clinic", ["P0-5"])
    assert [state(ward, study) for study in (here, there)] == ["ended"] * 2
    assert [state(ward, study) for study in (unaffected, noised)] == ["accepted"] * 2
    with pytest.raises(Held, match="ended"):
        there.gate()
    assert "p0-5" not in ward.site.datasets.table("copy").patient_ids


def test_an_update_ends_them_on_datasets_that_hold_a_dropped_patient(ward):
    copied(ward, "copy", patients(60, 0))
    study = begun(ward, dataset="copy", **TABLE)
    ward.site.update_dataset("clinic", saved(ward, patients(60, 0)))
    assert state(ward, study) == "accepted"
    ward.site.update_dataset("clinic", saved(ward, patients(60, 0).iloc[1:]))
    assert state(ward, study) == "ended"


def test_an_opt_out_that_arrives_by_joining_two_accounts_counts_too(ward):
    add_patients(ward.site, patients(60, 9), "other")
    ward.site.opt_out("other", ["P0-5"], allow_absent=True)
    study = begun(ward, **TABLE)
    add_patients(ward.site, patients(60, 9).iloc[:30], "bridge", same_patients_as="clinic")
    assert state(ward, study) == "ended"


def test_an_update_publishes_no_new_size_unconfirmed(ward):
    source, shown = saved(ward, patients(200, 0)), []
    with pytest.raises(WardsumError, match="not confirmed"):
        ward.site.update_dataset("clinic", source)
    assert ward.offers()[ward.site.email].patients == len(ward.site.datasets.table("clinic")) == 60
    ward.site.update_dataset("clinic", source, confirm=lambda new: not shown.append(new.patients))
    assert shown == [ward.offers()[ward.site.email].patients] == [200]


def test_a_scripts_files_cannot_be_released_after_an_opt_out(ward):
    site, request = ward.site, ask(ward)
    site.approve(request)
    site.scripts.run(request, ward.sandbox)
    site.opt_out("clinic", ["P0-5"])
    with pytest.raises(WardsumError, match="ended"):
        site.release(request)


def test_nothing_that_a_script_wrote_outlives_its_dataset(ward, monkeypatch):
    site, done, running = ward.site, ask(ward), ask(ward, "print('a record')")
    site.approve(done)
    site.approve(running)
    site.scripts.run(done, ward.sandbox)
    assert site.outputs(done) and site.journal(done).read()
    run = ward.sandbox.run
    monkeypatch.setattr(ward.sandbox, "run", lambda *a: site.remove_dataset("clinic") or run(*a))
    site.scripts.run(running, ward.sandbox)
    assert not [*site.home.glob("outputs/*"), *site.home.glob("logs/*")]


def test_a_log_that_cannot_be_written_fails_nothing(ward):
    study = ward.approved(train=chatter)
    (ward.site.records.folder("logs") / f"{study.id}.log").symlink_to("/dev/full")
    assert study.gate().release(study.call())


def chatter(model, data, round):
    print("a record")


def test_a_study_that_has_not_begun_goes_on_unless_another_had_the_patient(ward):
    first = ward.approved(**TABLE)
    ward.site.opt_out("clinic", ["P0-5"])
    first.gate().release(first.call())
    second = ward.approved(**TABLE)  # The same 59 patients need no override.
    ward.site.opt_out("clinic", ["P0-6"])
    assert state(ward, second) == "ended"
