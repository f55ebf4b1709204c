import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from wardsum.errors import WardsumError
from wardsum.protocol.identity import Identity
from wardsum.protocol.party import Party
from wardsum.protocol.roster import ROSTER_BYTES, Roster, RosterFile, read_roster_file

# Few addresses and few keys, so that they often clash.
CARDS = st.sampled_from(
    [
        Identity(f"{name}@example.org", name, "site", bytes([seed]) * 32).card
        for name in "abc"
        for seed in range(3)
    ]
)


@given(st.lists(st.tuples(st.lists(CARDS, max_size=3), st.lists(CARDS, max_size=2)), max_size=5))
def test_pinning_is_all_or_nothing_and_never_changes_a_key_unasked(steps):
    with tempfile.TemporaryDirectory() as folder:
        roster, expected = Roster(Path(folder) / "roster.json"), set()
        for cards, replacing in steps:
            wanted = expected - set(replacing) | set(cards)
            emails, keys = {c.email for c in wanted}, {c.signing_key for c in wanted}
            if len(wanted) == len(emails) == len(keys):
                roster.pin(cards, replacing=replacing)
                expected = wanted
            else:
                with pytest.raises(WardsumError, match="Nothing was pinned"):
                    roster.pin(cards, replacing=replacing)
            assert set(roster.cards().values()) == expected


@given(st.lists(CARDS, max_size=3), st.data())
def test_a_roster_file_is_read_whole_or_explained(cards, data):
    content = RosterFile(cards=tuple(cards)).to_bytes()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "roster.json"
        path.write_bytes(content)
        assert read_roster_file(path) == cards
        path.write_bytes(content[: data.draw(st.integers(0, len(content) - 2))])
        with pytest.raises(WardsumError, match="not valid"):
            read_roster_file(path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b" " * (ROSTER_BYTES + 1), "is over"),
        (b"[" * 100_000, "not valid"),
        (b"\xff\xfe", "not valid"),
        (b'{"format": 2, "cards": []}', "format"),
        (b'{"cards": [' + b"{}," * 1_000_000 + b"{}]}", "not valid"),
    ],
    ids=["large", "deep", "binary", "newer", "many faults"],
)
def test_a_bad_roster_file_is_explained_briefly(tmp_path, content, cause):
    (tmp_path / "roster.json").write_bytes(content)
    with pytest.raises(WardsumError, match=cause) as refused:
        read_roster_file(tmp_path / "roster.json")
    assert len(str(refused.value)) < 1000


def test_a_home_is_private_and_is_never_overwritten(tmp_path):
    details = {"name": "St Olav", "email": "Data@St-Olav.example", "role": "site"}
    party = Party.create(tmp_path, **details)
    with pytest.raises(WardsumError, match="already initialised"):
        Party.create(tmp_path, **details)
    with pytest.raises(WardsumError, match="belongs to a site"):
        Party.open(tmp_path, "researcher")
    assert Party.open(tmp_path, "site").card == party.card
    assert party.card.email == "data@st-olav.example"
    assert not (tmp_path.stat().st_mode | (tmp_path / "identity.json").stat().st_mode) & 0o077


def test_a_replaced_key_is_remembered_and_repinned(tmp_path):
    party = Party.create(tmp_path, name="St Olav", email="data@st-olav.example", role="site")
    old = party.card
    party.roster.pin([old])
    party.replace_key()
    party = Party.open(tmp_path, "site")
    assert party.former_cards == (old,) and party.card != old
    assert party.roster.cards() == {old.email: party.card}
