import base64
import time

import pytest

from tests.aggregator.hub import WORDS
from wardsum.errors import WardsumError
from wardsum.protocol import wire
from wardsum.protocol.board import Board, Listing
from wardsum.protocol.identity import Identity
from wardsum.protocol.invitation import Invitation


def test_an_invitation_enrols_one_key(hub):
    party = hub.party()
    invitation = hub.aggregator.invite(party.card.email.upper(), "site")
    for _ in range(2):  # as after a crash before the answer came
        party.join(invitation)
    thief = hub.party(email=party.card.email)
    with pytest.raises(WardsumError, match="has been used"):
        thief.join(invitation)
    assert party.joined and not thief.joined
    assert party.card in hub.aggregator.roster()


def test_an_expired_or_superseded_invitation_is_refused(hub):
    party = hub.party()
    first = hub.aggregator.invite(party.card.email, "site")
    second = hub.aggregator.invite(party.card.email, "site", days=1e-9)
    with pytest.raises(WardsumError, match="a newer one has replaced it"):
        party.join(first)
    with pytest.raises(WardsumError, match="has expired"):
        party.join(second)


@pytest.mark.parametrize("change", [{"role": "researcher"}, {"email": "else@example.org"}])
def test_an_invitation_holds_for_its_own_address_and_role(hub, change):
    invited = hub.party().card.email
    text = hub.aggregator.invite(invited, "site")
    party = hub.party(**{"email": invited} | change)
    for attempt in (text, Invitation.from_text(text).model_copy(update=change).to_text()):
        with pytest.raises(WardsumError, match="The invitation is"):
            party.join(attempt)


def test_one_key_cannot_enrol_under_two_addresses(hub):
    member = hub.member()
    twin = Identity("twin@example.org", "Twin", "site", member.identity.seed)
    token = Invitation.from_text(hub.aggregator.invite("twin@example.org", "site")).token
    with Board(twin, member.party.route) as board, pytest.raises(WardsumError, match="another"):
        board.enrol(token)


def test_enrolling_a_card_needs_its_private_key(hub):
    card = hub.party().card
    token = Invitation.from_text(hub.aggregator.invite(card.email, "site")).token
    claim = wire.Enrolment(audience=hub.url, token=token, card=card).to_bytes()
    signed = hub.party(email=card.email).identity.sign(wire.ENROLMENT, claim)
    assert hub.http().put("/member", content=signed.to_bytes()).status_code == 403
    assert card not in hub.aggregator.roster()


def test_a_removed_party_is_shut_out_with_its_invitation(hub):
    site, party = hub.member(), hub.party("researcher")
    invitation = hub.aggregator.invite(party.card.email, "researcher")
    party.join(invitation)
    with party.board() as board:
        board.post("request/1", [site.card], b"code")
        board.open_sum("1", [site.email], WORDS, 4)
        hub.aggregator.remove(party.card.email)
        with pytest.raises(WardsumError, match="does not know this key"):
            board.listing()
    with pytest.raises(WardsumError, match="unknown here"):
        party.join(invitation)
    with pytest.raises(wire.Gone):
        site.board.contribute(party.card.email, "1", b"part")
    assert site.board.listing() == Listing()
    with pytest.raises(WardsumError, match="neither a member nor invited"):
        hub.aggregator.remove(party.card.email)


def test_a_fresh_invitation_replaces_a_key(hub):
    old, other = hub.member(), hub.member()
    old.board.post("catalog", [other.card], b"signed by the old key")
    other.board.post("catalog", [old.card], b"sealed to the old key")
    old.party.replace_key()
    assert not old.party.joined
    new = hub.member(party=old.party)
    assert new.board.listing() == other.board.listing() == Listing()
    assert new.card in hub.aggregator.roster()
    with pytest.raises(WardsumError, match="does not know this key"):
        old.board.listing()


def test_a_token_needs_the_members_key_this_audience_and_a_near_expiry(hub):
    member, client = hub.member(), hub.http()

    def refusal(identity=member.identity, purpose=wire.TOKEN, audience=hub.url, lasts=60):
        token = wire.Token(audience=audience, expiry=int(time.time()) + lasts)
        bearer = base64.urlsafe_b64encode(identity.sign(purpose, token.to_bytes()).to_bytes())
        response = client.get("/listing", headers={"authorization": b"Bearer " + bearer})
        return response.json().get("cause")

    assert refusal() is None
    assert "does not know" in refusal(identity=Identity.generate(member.email, "Forger", "site"))
    assert "does not know" in refusal(purpose=wire.POST)
    assert "another aggregator" in refusal(audience="https://other.example")
    assert "behind" in refusal(lasts=-1)
    assert "ahead" in refusal(lasts=3600)


def test_another_protocol_version_is_named(hub, monkeypatch):
    party = hub.member().party
    assert "speaks version 2" in hub.http().get("/health", headers={wire.VERSION_HEADER: "2"}).text
    monkeypatch.setattr("wardsum.protocol.channel.PROTOCOL", 2)
    with party.board() as board, pytest.raises(WardsumError, match=r"version 1 .* version 2"):
        board.check()


def test_the_check_measures_a_wrong_clock(hub, monkeypatch):
    board, now = hub.member().board, time.time
    assert board.check().clock_agrees
    monkeypatch.setattr(time, "time", lambda: now() + 1000)
    check = board.check()
    assert check.clock_skew == pytest.approx(1000, abs=30)
    assert not check.clock_agrees
