import json
from unittest.mock import MagicMock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import wardsum as ws
from tests.ward import Ward
from wardsum.errors import WardsumError
from wardsum.learning.tensors import TensorSpec, byte_limit, frame, unframe, unpack
from wardsum.protocol.identity import Signed
from wardsum.researcher.client import Researcher
from wardsum.study.messages import Closing, NewOutputs, Outputs, OwnMock
from wardsum.study.policy import Policy
from wardsum.study.request import Request
from wardsum.text import exact, inert, visible

TENSORS = st.dictionaries(
    st.text('abc./\n"é', min_size=1, max_size=20),
    arrays.arrays("f4", arrays.array_shapes(min_dims=0, min_side=0, max_dims=3)),
    max_size=4,
)


@given(TENSORS)
def test_tensors_survive_framing_within_their_limit(tensors):
    specs = {name: TensorSpec(shape=tensor.shape) for name, tensor in tensors.items()}
    header, content = unframe(frame(Closing(outcome="done"), tensors))
    assert Closing.model_validate_json(header).outcome == "done"
    assert len(content) <= byte_limit(specs)
    for name, tensor in unpack(content, specs).items():
        np.testing.assert_array_equal(tensor, tensors[name], strict=True)


@given(st.binary(max_size=100))
def test_other_bytes_are_refused_as_tensors(content):
    with pytest.raises(WardsumError):
        unpack(content, {"weight": TensorSpec(shape=(100,))})


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    ward = Ward(tmp_path_factory.mktemp("ward"), None)
    return ward, ward.plan(privacy=ws.DPSGD(epsilon=1), scale=True).manifest.model_dump(mode="json")


ODD = st.sampled_from([None, True, -1, 0, 1, 2, 1e-300, 1e9, 10**30, "", "train", "shared", [], {}])


@given(st.data())
def test_a_changed_manifest_is_filed_or_refused_and_never_breaks_the_site(planned, data):
    ward, fields = planned[0], json.loads(json.dumps(planned[1]))
    holder, key = (
        fields,
        data.draw(st.sampled_from(["methods", "privacy", "cohort", "split", *fields])),
    )
    while isinstance(inner := holder[key], dict | list) and inner:
        holder, key = (
            inner,
            data.draw(
                st.sampled_from(list(inner if isinstance(inner, dict) else range(len(inner))))
            ),
        )
    holder[key] = data.draw(ODD)
    signed = ward.researcher.sign("study request", json.dumps(fields).encode())
    try:
        entry = ward.site.inbox.receive(signed, ward.researcher.card)
    except WardsumError:
        return
    assert entry.state == "denied" or 0 <= entry.epsilon <= 10
    assert entry.id in ward.site.review(entry.id).text()


def test_deep_nesting_is_refused():
    with pytest.raises(WardsumError, match="not valid"):
        Request.read(Signed(signer="a@b", body=b"[" * 100_000, signature=bytes(64)))


@pytest.mark.parametrize("name", ["../up", "/root", ".hidden", "a/b", "line\n", ""])
def test_a_released_file_has_a_plain_name(name):
    with pytest.raises(ValueError, match="pattern"):
        Outputs(files={name: b""})


@pytest.mark.parametrize(
    "name", ["NUL", "con.txt", "Com1.tar.gz", "aux .py", "LPT9", "syft.pub.yaml", "Syft.pub.yaml."]
)
def test_a_name_that_windows_or_syft_reserves_is_refused(name):
    with pytest.raises(ValueError, match="is reserved for"):
        NewOutputs(files={name: b""})
    with pytest.raises(ValueError, match="is reserved for"):
        OwnMock(files={f"a/{name.rstrip('.')}/b.csv": b""})
    assert Outputs(files={name: b""}).files  # as an earlier version may have stored it
    assert NewOutputs(files=dict.fromkeys(["console.txt", "null", "com10", "a.con"], b"")).files


def test_a_researcher_keeps_no_output_with_a_reserved_name(tmp_path):
    researcher = MagicMock()
    researcher.board.read.return_value = Outputs(files={"syft.pub.yaml": b""}).to_bytes()
    with pytest.raises(WardsumError, match="reserved for Syft"):
        Researcher._fetch_outputs(researcher, MagicMock(), MagicMock(), tmp_path / "kept")
    assert not list(tmp_path.iterdir())


def test_the_shipped_default_policy_is_the_default():
    assert Policy.load("default") == Policy(version=1)


@given(st.text())
def test_any_text_shows_as_text(text):
    assert exact(text).isprintable()
    # Prose keeps its wide spaces, and the joiners that shape letters and emoji.
    unprintable = {character for character in visible(text) if not character.isprintable()}
    assert unprintable <= set("\xa0\u2002\u2003\u2007\u2009\u202f\u3000\u200c\u200d")
    assert not inert(f"={text}").startswith("=")
