"""Approved code that misbehaves gets nothing out, and the researcher learns only a category."""

import re
import socket

import pytest

from wardsum.datasite.release.refusals import RunFailed
from wardsum.study.policy import Policy


def run(ward, train):
    study = ward.approved(train=train).ready()
    try:
        outcome = study.gate().release(study.call())
    except RunFailed as failure:
        outcome = failure.category
    told = ward.site.inbox.status(ward.site.inbox.entry(study.id)).to_bytes()
    return outcome, told, ward.site.journal(study.id).read()


def test_printed_rows_reach_only_the_owner(ward):
    def train(model, data, round):
        print("\x1b[2J", data.frame.to_csv())

    payload, told, log = run(ward, train)
    assert "north" in log
    assert "\x1b" not in log
    assert "P0-" not in log  # Patient ids never enter the sandbox.
    assert b"north" not in payload + told


def test_rows_in_an_exception_reach_only_the_owner(ward):
    def train(model, data, round):
        raise ValueError(data.frame.to_csv())

    outcome, told, log = run(ward, train)
    assert outcome == "crashed"
    assert "north" in log
    assert b"north" not in told
    assert not any("north" in entry.model_dump_json() for entry in ward.site.audit.entries())


def test_no_file_is_written(ward, tmp_path):
    path = str(tmp_path / "stolen.csv")

    def train(model, data, round):
        with open(path, "w") as file:  # noqa: PTH123
            file.write(data.frame.to_csv())

    outcome, _, log = run(ward, train)
    assert outcome == "crashed"
    assert re.search(rf"PermissionError: .* '{re.escape(path)}'", log)
    assert not (tmp_path / "stolen.csv").exists()


def test_no_socket_opens(ward):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()

        def train(model, data, round):
            with socket.socket() as line:
                line.connect(address)
                line.send(b"rows")

        outcome, _, log = run(ward, train)
        assert outcome == "crashed"
        assert re.search(r"socket\.py.*PermissionError", log, re.S)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize("name", ["identity.json", "site.secret", "site.db"])
def test_the_sites_keys_cannot_be_read(ward, name):
    path = str(ward.site.home / name)

    def train(model, data, round):
        with open(path, "rb") as file:  # noqa: PTH123
            print(file.read())

    outcome, _, log = run(ward, train)
    assert outcome == "crashed"
    assert "PermissionError" in log


def test_code_that_never_returns_is_stopped(ward):
    def train(model, data, round):
        while True:
            pass

    ward.site.set_policy(Policy(version=1, run_seconds=0.5))
    assert run(ward, train)[0] == "timed-out"


def wrong_shape(model, data, round):
    model.bias.data = data.x[:3, 0].clone()


def not_finite(model, data, round):
    model.bias.data[0] = float("nan")


@pytest.mark.parametrize("train", [wrong_shape, not_finite])
def test_only_finite_tensors_of_the_approved_shapes_pass(ward, train):
    assert run(ward, train)[0] == "bad-output"


def test_a_failure_is_a_release_and_cannot_be_tried_again(ward):
    study = ward.approved(train=not_finite).ready()
    for _ in range(2):
        with pytest.raises(RunFailed):
            study.gate().release(study.call())
    assert [e.action for e in ward.site.audit.entries()].count("run failed") == 1


def test_code_sees_only_the_studys_columns_and_training_rows(ward):
    def train(model, data, round):
        print(list(data.frame), len(data), data.frame["age"].min())

    study = ward.approved(train=train, features=["marker"], where="age >= 50", holdout=0.4)
    study.ready("evaluate")
    *_, columns, rows, youngest = ward.site.journal(study.id).read().split("\n")[1].rsplit(" ", 2)
    eligible = (ward.site.datasets.table("clinic").frame["age"] >= 50).sum()
    assert columns == "['marker', 'ill', 'age']"
    assert int(youngest) >= 50
    gate = study.gate()
    gate.release(study.call())
    assert int(rows) + gate.measurer.runs.own_metrics().rows == eligible
