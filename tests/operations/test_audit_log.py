import hashlib
import json

import pytest
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from wardsum.datasite.site import Site

TAMPERING = {
    "edited": (
        "UPDATE audit SET entry = replace(entry, 'ann', 'bob') WHERE number = 3",
        "entry 3 was edited",
    ),
    "last edited": (
        "UPDATE audit SET entry = replace(entry, 'ann', 'bob') WHERE number = 6",
        "entry 6 was edited",
    ),
    "hidden from its study": ("UPDATE audit SET study = NULL WHERE number = 2", "2 was edited"),
    "removed": ("DELETE FROM audit WHERE number = 3", "entry 3 was removed"),
    "first removed": ("DELETE FROM audit WHERE number = 1", "entry 1 was removed"),
    "removed and renumbered": (
        "DELETE FROM audit WHERE number = 3; UPDATE audit SET number = number - 1 WHERE number > 3",
        "entry 3 was removed",
    ),
    "reordered": (
        "UPDATE audit SET number = 0 WHERE number = 3;"
        "UPDATE audit SET number = 3 WHERE number = 4;"
        "UPDATE audit SET number = 4 WHERE number = 0",
        "entry 3 was removed or moved",
    ),
    "cut tail": ("DELETE FROM audit WHERE number > 4", "once reached an entry 6"),
    "emptied": ("DELETE FROM audit", "once reached an entry 6"),
}


@pytest.fixture
def logged(tmp_path):
    site = Site.create(tmp_path / "site", name="St Olav", email="data@st-olav.example")
    for number in range(6):
        site.audit.add("ann", "approved", f"study{number}", note="Blåbær")
    yield site
    site.records.database.close()


@pytest.mark.parametrize("name", TAMPERING)
def test_tampering_is_detected_and_later_entries_do_not_hide_it(logged, command, name):
    assert command(logged.home, "audit", "--verify") == (0, {"verified": True, "entries": 6})
    statements, cause = TAMPERING[name]
    for statement in statements.split(";"):
        logged.records.database.execute(statement)
    for _ in range(2):
        status, answer = command(logged.home, "audit", "--verify")
        assert status == 1
        assert cause in answer["error"]
        for _ in range(7):
            logged.audit.add("ann", "paused")


@pytest.mark.parametrize("forged", [False, True])
def test_a_cut_tail_is_not_hidden_by_changing_the_head_file(logged, command, forged):
    logged.records.database.execute("DELETE FROM audit WHERE number > 4")
    path = logged.home / "audit-head.json"
    if forged:
        head = {"head": logged.audit.head().model_dump()}
        path.write_text(json.dumps(json.loads(path.read_text()) | head))
    else:
        path.unlink()
    status, answer = command(logged.home, "audit", "--verify")
    assert status == 1
    assert "missing or was edited" in answer["error"]


def test_the_export_verifies_with_its_public_key_alone(logged, command, tmp_path):
    assert command(logged.home, "audit", "--export", tmp_path / "audit.jsonl")[0] == 0
    heading, *lines = map(json.loads, (tmp_path / "audit.jsonl").read_text().splitlines())
    key, previous = Ed25519PublicKey.from_public_bytes(bytes.fromhex(heading["public_key"])), ""
    for line in lines:
        entry, signature = line["entry"].encode(), bytes.fromhex(line["signature"])
        key.verify(signature, entry)
        with pytest.raises(InvalidSignature):
            key.verify(signature, entry.replace(b"ann", b"bob"))
        assert json.loads(entry)["previous"] == previous
        previous = hashlib.sha256(entry).hexdigest()
    assert (len(lines), previous) == (6, logged.audit.head().hash)
