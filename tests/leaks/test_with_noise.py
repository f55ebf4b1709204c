"""With noise, neither a failure nor the time of a release says anything of a patient."""

import html
import itertools
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import torch

import wardsum as ws
from tests.ward import add_patients, patients
from wardsum.datasite.agent.serving import StudyServing
from wardsum.datasite.release import gate as gate_module
from wardsum.datasite.release.pacing import Clock, Deadlines, Part
from wardsum.datasite.release.refusals import Breach, RunFailed
from wardsum.learning.methods.chain import Chain
from wardsum.learning.methods.prepare.scaling import Scaling
from wardsum.learning.methods.trees.ensemble import Ensemble
from wardsum.learning.rows import Rows
from wardsum.learning.tensors import pack, unpack
from wardsum.researcher.reporting.report import render
from wardsum.sandbox import Outcome, SandboxFault
from wardsum.study.code.job import WORKED

CANARY = {"mrn": "canary", "age": 100, "marker": 0.0, "ward": "east", "ill": "yes"}
DP_SGD = {"privacy": ws.DPSGD(epsilon=0.1)}


class Stopwatch(Clock):
    """Time passes only when the test says so."""

    def __init__(self):
        super().__init__()
        self.time = 0.0

    def now(self):
        return self.time

    def sleep(self, seconds):
        self.time += seconds

    def worked(self):
        return self._in_sandbox

    def work(self, seconds):
        self.sleep(seconds)
        self.count(seconds)


@pytest.fixture
def clock():
    return Stopwatch()


def neighbours(ward, rows=1, size=12, **settings):
    """One study on each of two datasets that differ by one patient and declare the same size."""
    others, studies = patients(size, 7), {}
    canary = pd.DataFrame([CANARY] * rows)
    for name, table in {"without": others, "with": pd.concat([others, canary])}.items():
        add_patients(ward.site, table, name)
        usual = {"dataset": name, "sites": [ward.site.email], "holdout": 0, "rounds": 4}
        studies[name] = ward.approved(**usual | settings)
    assert len({study.manifest.cohort[0].rows for study in studies.values()}) == 1
    return studies


def seconds(study, clock, method=None):
    """From before the rows are loaded until the first answer."""
    body, start = study.ready(method).call(), clock.now()
    study.gate(clock=clock).release(body)
    return clock.now() - start


def assert_alike(studies, clock, method=None):
    without, with_canary = (seconds(study, clock, method) for study in studies.values())
    assert with_canary == pytest.approx(without, abs=1e-9)


def meddle(monkeypatch, ward, clock, after):
    """Real runs, each of a second's work. `after(rows, limits)` may replace the outcome."""
    real = ward.sandbox.run

    def run(parts, limits, **options):
        outcome = real(parts, limits, **options)
        if outcome.output and WORKED in (answer := unpack(outcome.output)):
            clock.work(1)
            outcome = replace(outcome, output=pack(answer | {WORKED: np.array(0.0)}))
        return after(unpack(parts["rows"]), limits) or outcome

    monkeypatch.setattr(ward.sandbox, "run", run)


def has_canary(rows):
    """Blank rows may have its age, but not its marker as well."""
    return bool((rows["x"][:, :2] == (1, 0)).all(axis=1).any())


class LongTable(torch.nn.Module):
    """A lookup in 2^24 + 256 entries. float32 rounds the clamp's limit up to the table's length."""

    def __init__(self, inputs, classes):
        super().__init__()
        self.linear = torch.nn.Linear(inputs, classes)

    def forward(self, x):
        table = torch.cat([x[:, :1].expand(1, 2**16 + 1)] * 256, 1)
        return self.linear(x) + table.gather(1, ((x[:, :1] > 0.99).float() * 1e9).long())


def test_a_graph_that_could_fail_on_one_patients_value_is_refused(ward):
    with pytest.raises(ws.WardsumError, match="a dimension is outside"):
        ward.plan(model=LongTable, **DP_SGD)


def serve(ward, study):
    """As the agent would, until it has nothing left to do. Returns what it sent."""
    board = Mock(**{"read.return_value": study.call()})
    serving = StudyServing(ward.site, study.id, board, ward.sandbox, Mock(), Mock())
    serving.call("first")
    serving._work()
    return board.contribute.call_args_list


@pytest.mark.parametrize("failing", ["graph", "sums", "loading"])
def test_a_failure_on_one_patient_ends_the_study_unexplained(ward, clock, monkeypatch, failing):
    studies, site = neighbours(ward, scale=failing == "sums", **DP_SGD), ward.site
    of, measure = Rows.of, Scaling.measure

    def checked(rows):
        assert not has_canary(vars(rows))
        return rows

    if failing == "graph":
        crash = Outcome(None, "crashed", "")
        meddle(monkeypatch, ward, clock, lambda rows, _: has_canary(rows) and crash)
    elif failing == "sums":
        monkeypatch.setattr(Scaling, "measure", lambda m, rows, *a: measure(m, checked(rows), *a))
    else:
        monkeypatch.setattr(Rows, "of", lambda *arguments: checked(of(*arguments)))
    assert serve(ward, studies["without"]) and not site.alerts()
    assert not serve(ward, studies["with"])
    status = site.inbox.status(site.inbox.entry(studies["with"].id))
    assert (status.state, status.failed) == ("ended", None)
    assert "failed on the records" in site.alerts()[0].text
    assert [charge.study for charge in site.budget()["with"].breached] == [studies["with"].id]


def test_a_graph_that_fails_on_blank_rows_never_meets_a_patient(ward, clock, monkeypatch):
    study, met = neighbours(ward, **DP_SGD)["with"], []
    too_big = Outcome(None, "over-limit", "")
    meddle(monkeypatch, ward, clock, lambda rows, _: met.append(has_canary(rows)) or too_big)
    with pytest.raises(RunFailed):
        seconds(study, clock)
    assert met == [False]


def test_a_graph_that_overruns_on_one_patient_is_a_breach(ward, clock, monkeypatch):
    studies = neighbours(ward, **DP_SGD)
    meddle(monkeypatch, ward, clock, lambda rows, _: clock.work(9 * has_canary(rows)))
    assert seconds(studies["without"], clock)
    with pytest.raises(Breach, match="far longer"):
        seconds(studies["with"], clock)


def test_a_graph_reports_its_own_processor_time(ward, clock):
    seconds(ward.approved(**DP_SGD), clock)
    assert clock.worked() > 0


def test_a_second_try_has_the_same_sample(ward, clock, monkeypatch):
    study, samples = ward.approved(privacy=ws.DPSGD(epsilon=1, sampling_rate=0.5)), []

    def killed_once(rows, limits):
        samples.append(rows["x"].tobytes())
        return len(samples) == 2 and Outcome(None, "crashed", "")

    meddle(monkeypatch, ward, clock, killed_once)
    assert seconds(study, clock)
    assert len(samples) == 4 and samples[1] == samples[3]


@pytest.mark.parametrize(
    "mishap",
    [
        lambda clock, run: clock.sleep(9),
        lambda clock, run: clock.sleep(86_400 * (run == 2)),
        lambda clock, run: clock.work(50 * (run == 2)),
        lambda clock, run: clock.work(9 * (run >= 2)),
    ],
    ids=["a busy machine", "a pause", "a pause counted as work", "a slower processor"],
)
def test_the_machines_troubles_only_make_a_release_late(ward, clock, monkeypatch, mishap):
    study, runs = ward.approved(**DP_SGD), iter(range(1, 9))
    meddle(monkeypatch, ward, clock, lambda *_: mishap(clock, next(runs)))
    assert 9 < seconds(study, clock) < 86_400 + 100


def test_a_sandbox_that_dies_or_a_damaged_file_is_no_breach(ward, clock, monkeypatch):
    study = neighbours(ward, **DP_SGD)["with"]

    def dying(rows, limits):
        if has_canary(rows):
            raise SandboxFault("It stopped.", "Try again.")

    meddle(monkeypatch, ward, clock, dying)
    with pytest.raises(SandboxFault):
        seconds(study, clock)
    for file in ward.site.home.rglob("rows-*.safetensors"):
        file.write_bytes(b"")
    with pytest.raises(ws.WardsumError, match="changed outside"):
        study.gate()


def test_a_late_release_takes_a_later_slot(ward, clock, monkeypatch):
    studies = neighbours(ward, **DP_SGD)
    meddle(monkeypatch, ward, clock, lambda rows, _: clock.sleep(3.7 + 0.3 * has_canary(rows)))
    assert_alike(studies, clock)


def test_lateness_cannot_be_measured_round_after_round(clock):
    """With the canary, a busy machine only just misses the slot."""

    def rounds(*needed):
        pacer, ends = Deadlines(None, clock), [clock.now()]
        for each in needed:
            with pacer.slot(Part("a step", slack=1)):
                clock.sleep(each)
            ends.append(clock.now())
        return np.diff(ends).round(6).tolist()

    assert rounds(0.99, 0.5) == [1, 1]
    assert rounds(1.01, 0.99, 1.01, 0.5) == rounds(1.4, 1.01, 0.99, 1.4) == [1.5] * 4


@pytest.mark.parametrize("slow", ["loading", "preparing", "counting", "drawing"])
def test_the_sites_own_work_leaves_at_its_deadline(ward, clock, monkeypatch, slow):
    studies = neighbours(ward, scale=True, **DP_SGD)
    draws = itertools.count()
    owner, name, takes_longer = {
        "loading": (Rows, "of", lambda task, table, *_: "canary" in table.patient_ids),
        "preparing": (Chain, "inputs", lambda chain, x, *_: has_canary({"x": x})),
        "counting": (Scaling, "measure", lambda method, rows, *_: has_canary(vars(rows))),
        "drawing": (gate_module.noise, "gaussian", lambda *_: next(draws) == 3),
    }[slow]
    real = getattr(owner, name)

    def timed(*arguments):
        clock.work(1.4 if takes_longer(*arguments) else 1)
        return real(*arguments)

    monkeypatch.setattr(owner, name, timed)
    assert_alike(studies, clock, "scaling")
    assert clock.now() > 3


def test_evaluation_leaves_at_its_deadline(ward, clock, monkeypatch):
    studies = neighbours(ward, rounds=1, holdout=0.999999, **DP_SGD)
    meddle(monkeypatch, ward, clock, lambda rows, _: clock.work(has_canary(rows)))
    assert_alike(studies, clock, "evaluate")


def test_a_patient_with_many_rows_is_no_more_work(ward, clock, monkeypatch):
    """The filter keeps only the canary, who is in one sample of a thousand."""
    privacy = ws.DPSGD(epsilon=0.1, sampling_rate=0.001)
    ward.site.set_policy(ward.site.policy().changed(max_rows_per_patient=5))
    studies, sizes = neighbours(ward, 150, 2000, where="age > 99", privacy=privacy), []
    monkeypatch.setattr(gate_module.noise, "sample_patients", lambda n, _: np.full(n, n == 1))

    def by_the_row(rows, limits):
        sizes.append((len(rows["x"]), (rows["patients"] >= 0).sum()))
        clock.work(len(rows["x"]))

    meddle(monkeypatch, ward, clock, by_the_row)
    assert_alike(studies, clock)
    assert sizes[1::2] == [(sizes[0][0], 0), (sizes[0][0], 5)]


def test_the_owner_hears_of_rows_past_the_cap_and_the_researcher_of_the_cap(ward):
    studies = neighbours(ward, 130, 2000, **DP_SGD)
    told = "With noise, the study uses at most 100 rows of each patient."
    reviews = {name: ward.site.review(study.id) for name, study in studies.items()}
    assert "Up to 30 rows of 1 patient will be left out" in reviews["with"].warnings[0]
    assert told in reviews["with"].text() and not reviews["without"].warnings
    assert ward.offers("with")[ward.site.email].max_rows_per_patient == 100
    assert studies["with"].request.limits_on_rows() == studies["without"].request.limits_on_rows()

    manifest = studies["with"].manifest
    greedy = manifest.changed(cohort=(manifest.cohort[0].changed(max_rows_per_patient=101),))
    assert "the policy allows 100" in ward.site.inbox.entry(ward.file(greedy).id).reason


def test_the_cap_on_a_patients_rows_depends_on_nobody_else(ward):
    visits = patients(60, 3).assign(mrn=np.repeat(list("abcd"), [3, 7, 20, 30]))
    add_patients(ward.site, visits.sample(frac=1, random_state=0), "visits")
    rows = Rows.of(ward.plan().manifest.task, ward.site.datasets.table("visits"), b"key")
    capped = rows.capped(7)
    assert sorted(capped.by_patient[1]) == [3, 7, 7, 7]
    for patient in np.unique(rows.patients):
        alone = rows.take(rows.patients == patient).capped(7)
        assert np.array_equal(alone.x, capped.x[capped.patients == patient])


def test_results_and_reports_name_the_bounds(ward):
    result = ward.approved(rounds=1, **DP_SGD).run()
    told = "values are clipped to the schema's bounds: age from 0 to 100; marker from -5 to 5."
    assert told in " ".join(result.summary()["notes"]) and told in html.unescape(render(result))
    assert not ward.plan().request.limits_on_rows()


def unchanged(model, data, round):
    pass


SHARDS = {"train": unchanged, "privacy": ws.UpdateNoise(epsilon=0.1, shards=2, shard_seconds=5)}


@pytest.mark.parametrize(
    ("trick", "load"),
    [("hang", 1), ("crash", 1), ("flood", 1), ("dawdle", 1), ("dawdle", 3), ("dawdle", 7)],
)
def test_nothing_that_a_shard_does_shows_in_the_time(ward, clock, monkeypatch, trick, load):
    """The model is so large that clipping its update takes longer than a whole shard may."""
    studies, clip, starts = neighbours(ward, **SHARDS), gate_module.clip_to_grid, []

    def slow_clip(*arguments, **options):
        clock.work(0.1 if trick == "flood" else 20)
        clock.sleep(20 * (load - 1))
        return clip(*arguments, **options)

    def shard(rows, limits):
        starts.append(clock.now())
        if not has_canary(rows):
            return None
        if trick == "flood":  # Reading what it prints is work for the site's own thread.
            return clock.work(limits.seconds)
        clock.sleep(limits.seconds * (trick != "crash"))
        return None if trick == "dawdle" else Outcome(None, "crashed", "")

    monkeypatch.setattr(gate_module, "clip_to_grid", slow_clip)
    meddle(monkeypatch, ward, clock, shard)
    assert_alike(studies, clock)
    assert starts[3] - starts[2] == pytest.approx(starts[1] - starts[0])


def test_a_shards_long_list_of_tensors_is_not_read(ward, clock, monkeypatch):
    study = ward.approved(**SHARDS)
    many = pack({str(number): np.zeros(0) for number in range(100)})
    meddle(monkeypatch, ward, clock, lambda *_: Outcome(many, None, ""))
    seconds(study, clock)
    assert "list of tensors is too long" in ward.site.journal(study.id).read()


def test_the_sandbox_does_not_rest_while_a_shard_waits(ward, clock, monkeypatch):
    """Only a shard that ends early would let it, and the next would wait for it to wake."""
    study, servers, awake = ward.approved(**SHARDS), ward.sandbox._servers, []
    body, gate = study.call(), study.gate(clock=clock)
    monkeypatch.setattr(clock, "sleep", lambda _: awake.append(servers._running))
    gate.release(body)
    assert awake and all(awake)


def trees_applied(ward, monkeypatch, clock, **settings):
    """Two studies, of all the rows and of a few, in which a tree is a second's work for a row."""
    real = Ensemble.places

    def places(self, binned, *where):
        clock.work(len(binned))
        return real(self, binned, *where)

    monkeypatch.setattr(Ensemble, "places", places)
    trees = {"model": ws.models.BoostedTrees(depth=1), "rounds": 80, "scale": True, **DP_SGD}
    return [ward.approved(**trees, **settings, where=where) for where in (None, "age > 80")]


def test_a_site_that_has_many_trees_to_catch_up_on_does_not_show_its_rows(ward, monkeypatch, clock):
    taken = []
    for study in trees_applied(ward, monkeypatch, clock, min_sites=2, holdout=0):
        gate = study.ready("trees").gate(clock=clock)
        gate.release(study.call())
        start = clock.now()
        gate.release(study.call({"trees/grown": np.array([72])}, round=2))
        taken.append(clock.now() - start)
    assert taken[0] == pytest.approx(taken[1])


def test_trees_are_the_same_work_to_judge_however_many_are_grown(ward, monkeypatch, clock):
    trees = trees_applied(ward, monkeypatch, clock)[0].manifest.main
    taken = []
    for grown in (0, 80):
        start = clock.worked()
        trees.outputs(np.zeros((1, 3)), trees.start() | {"grown": np.array([grown])})
        taken.append(clock.worked() - start)
    assert taken == [80, 80]
