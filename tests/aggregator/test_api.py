import hashlib

import pytest
import requests
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families
from pydantic_core import to_json
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance

from tests.aggregator.hub import WORDS
from wardsum.protocol import sealing, wire
from wardsum.protocol.identity import PROTOCOL

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=4,
) | st.sampled_from([-1, 0, 2**30, 2**63, "a\0@b.c", "a@b.c", ["a@b.c"] * 2])


@pytest.fixture(scope="module")
def member(hub):
    return hub.member()


@pytest.fixture(scope="module")
def client(hub, member):
    return hub.http(member.identity)


@pytest.fixture(scope="module")
def described(hub, client):
    schema = schemathesis.openapi.from_dict(client.get("/openapi.json").json())
    schema.config.update(base_url=hub.url)
    schema.validate()
    return schema


@pytest.fixture(scope="module")
def session():
    with requests.Session() as session:
        session.trust_env = False
        yield session


def test_schemathesis_finds_no_server_error(described, hub, member, session):
    answered = set()
    for operation in (found.ok() for found in described.get_all_operations()):
        # Only an operation with parameters can be called wrongly.
        for mode in GenerationMode if operation.query else [GenerationMode.POSITIVE]:

            @settings(max_examples=20, suppress_health_check=list(HealthCheck))
            @given(operation.as_strategy(generation_mode=mode))
            def call(case):
                token = wire.Token.issue(member.identity, hub.url)
                response = case.call_and_validate(
                    session=session,
                    headers={"Authorization": f"Bearer {token}"},
                    verify=str(hub.aggregator.cert),
                    checks=[not_a_server_error, response_schema_conformance],
                )
                answered.add(response.status_code)

            call()
    assert answered >= {200, 204, 410, 422}, "It did not get past admission."


@settings(max_examples=150)
@given(st.data())
def test_a_rightly_signed_message_with_any_wrong_field_is_no_server_error(
    hub, member, client, data
):
    """Schemathesis cannot sign, so it never gets this far."""
    heading, payload = sealing.seal(member.identity, "slot", [member.card], bytes(4))
    digest = hashlib.sha256(payload).digest()
    terms = wire.Terms(name="sum", cohort=(member.email,), adder=WORDS, size=len(payload))
    receipt = wire.Receipt(owner=member.email, name="sum", size=len(payload), digest=digest)
    messages = {
        "/sum": (None, terms),
        "/contribution": (wire.CONTRIBUTION, receipt),
        "/slot?sequence=1": (wire.POST, wire.Heading.model_validate_json(heading.body)),
        "/member": (
            wire.ENROLMENT,
            wire.Enrolment(audience=hub.url, token=digest, card=member.card),
        ),
    }
    target = data.draw(st.sampled_from(list(messages)))
    purpose, record = messages[target]
    fields = record.model_dump(mode="json")
    content = to_json(fields | {data.draw(st.sampled_from(list(fields))): data.draw(JSON)})
    if purpose:
        signed = member.identity.sign(purpose, content)
        content = signed.to_bytes() if target == "/member" else wire.framed(signed) + payload
    assert client.put(target, content=content).status_code < 500


@given(st.text(st.characters(min_codepoint=33, max_codepoint=255, exclude_characters="\x7f")))
def test_any_other_token_is_refused(client, token):
    headers = {"authorization": f"Bearer x{token}".encode("latin-1")}
    assert client.get("/listing", headers=headers).status_code == 401


def test_only_enrolment_and_monitoring_are_open_to_anyone(hub, client):
    stranger = hub.http()
    open_paths = {
        path
        for path, operations in client.get("/openapi.json").json()["paths"].items()
        for method in operations
        if stranger.request(method, path).status_code != 401
    }
    assert open_paths == {"/member", "/health", "/metrics", "/openapi.json"}
    assert stranger.get("/blobs").status_code == 404


def test_health_and_metrics_count_and_name_nobody(hub):
    owner, site = hub.member("researcher"), hub.member()
    names = ("sums", "sum_bytes", "awaited_contributions", "slots")
    before = [hub.metric(f"wardsum_{name}") for name in names]
    owner.board.open_sum("heart", [site.email, owner.email], WORDS, 40)
    owner.board.post("heart", [site.card], b"")
    after = [hub.metric(f"wardsum_{name}") for name in names]
    assert [new - old for new, old in zip(after, before, strict=True)] == [1, 40, 2, 1]
    text = hub.http().get("/metrics").text
    assert "wardsum_request_seconds" in {each.name for each in text_string_to_metric_families(text)}
    assert 'route="open_sum",status="204"' in text
    assert "example.org" not in text and "heart" not in text
    assert hub.http().get("/health").json()["protocol"] == PROTOCOL
