import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from wardsum.errors import WardsumError
from wardsum.protocol import sealing
from wardsum.protocol.identity import Card, Forged, Identity, Signed, checked_email, context

ALICE, BOB, CAROL = (
    Identity(f"{name}@example.org", name, "site", bytes([seed]) * 32)
    for seed, name in enumerate(["alice", "bob", "carol"])
)
SLOTS = st.from_regex(r"[a-z0-9][a-z0-9/@.]{0,30}", fullmatch=True)


def flipped(content, bit):
    number = int.from_bytes(content) ^ (1 << bit % (8 * len(content)))
    return number.to_bytes(len(content))


def opened(recipient, sender, slot, signed, ciphertext):
    heading = sealing.verified_heading(signed, sender.card, slot)
    return sealing.unseal(recipient, sender.card, heading, ciphertext)


@given(st.text(), st.binary())
def test_a_signature_survives_its_encoding(purpose, body):
    sent = ALICE.sign(purpose, body).to_bytes()
    assert Signed.model_validate_json(sent).verified(ALICE.card, purpose) == body


@given(st.binary(min_size=1), st.sampled_from(["body", "signature"]), st.integers(0))
def test_any_changed_bit_is_forged(body, field, bit):
    signed = ALICE.sign("approval", body)
    changed = signed.model_copy(update={field: flipped(getattr(signed, field), bit)})
    with pytest.raises(Forged):
        changed.verified(ALICE.card, "approval")


@given(st.text(), st.text())
def test_a_signature_serves_one_purpose(purpose, other):
    assume(purpose != other)
    with pytest.raises(Forged):
        ALICE.sign(purpose, b"yes").verified(ALICE.card, other)


def test_a_signature_holds_for_one_key_and_one_address():
    signed = ALICE.sign("approval", b"yes")
    same_address = Identity(ALICE.card.email, "alice", "site", BOB.seed)
    same_key = Identity(BOB.card.email, "bob", "site", ALICE.seed)
    for card in (BOB.card, same_address.card, same_key.card):
        for claim in (signed, signed.model_copy(update={"signer": card.email})):
            with pytest.raises(Forged):
                claim.verified(card, "approval")


@given(*[st.lists(st.text('a", \\', max_size=3), max_size=3)] * 2)
def test_different_labels_never_share_a_context(one, other):
    assert (context(*one) == context(*other)) == (one == other)


def test_a_seed_gives_the_same_keys_in_every_release():
    assert ALICE.card.fingerprint == "0b02 3feb f26f ff77 53c1 5c7f b76e b65a"
    secrets = {each.secret(label) for each in (ALICE, BOB) for label in ("a", "b", "a")}
    assert len(secrets) == 4


@pytest.mark.parametrize("field", Card.model_fields)
def test_the_fingerprint_covers_every_field(field):
    other = Identity("bob@example.org", "bob", "researcher", BOB.seed).card
    changed = ALICE.card.model_copy(update={field: getattr(other, field)})
    assert changed.fingerprint != ALICE.card.fingerprint


@given(st.text() | st.text("aB./@\n -", max_size=8) | st.emails())
def test_an_accepted_address_is_a_safe_folder_name(text):
    try:
        email = checked_email(text)
    except WardsumError as error:
        assert "\x1b" not in str(error)
    else:
        assert email == text.lower() and email[0].isalnum() and email.count("@") == 1
        assert email.isascii() and email.isprintable() and not set(email) & set("/\\ ")


@given(SLOTS, st.binary(), st.sets(st.sampled_from([ALICE, BOB, CAROL])))
def test_exactly_the_recipients_open_a_post(slot, body, recipients):
    post = sealing.seal(ALICE, slot, [each.card for each in recipients], body)
    for reader in (ALICE, BOB, CAROL):
        if reader in recipients:
            assert opened(reader, ALICE, slot, *post) == body
        else:
            with pytest.raises(Forged):
                opened(reader, ALICE, slot, *post)


def test_another_key_under_the_recipients_address_opens_nothing():
    post = sealing.seal(ALICE, "round", [BOB.card], b"weights")
    with pytest.raises(Forged):
        opened(Identity(BOB.card.email, "bob", "site", CAROL.seed), ALICE, "round", *post)


@given(st.binary(), st.integers(0))
def test_a_changed_ciphertext_is_forged(body, bit):
    signed, ciphertext = sealing.seal(ALICE, "round", [BOB.card], body)
    with pytest.raises(Forged):
        opened(BOB, ALICE, "round", signed, flipped(ciphertext, bit))


def test_a_recipient_cannot_write_in_the_senders_name():
    signed, _ = sealing.seal(ALICE, "round", [BOB.card, CAROL.card], b"weights")
    wrapped = sealing.verified_heading(signed, ALICE.card, "round").keys[BOB.card.email]
    key = sealing._SUITE.decrypt(wrapped, BOB.sealing_key, sealing._binding(ALICE.card, "round"))
    counterfeit = sealing.AESGCM(key).encrypt(sealing._NONCE, b"poisons", None)
    with pytest.raises(Forged):
        opened(CAROL, ALICE, "round", signed, counterfeit)


def test_a_post_cannot_be_claimed_by_another_sender_or_moved_to_another_slot():
    signed, ciphertext = sealing.seal(ALICE, "round/1", [CAROL.card], b"weights")
    with pytest.raises(Forged):
        opened(CAROL, BOB, "round/1", BOB.sign(sealing.POST, signed.body), ciphertext)
    with pytest.raises(Forged):
        opened(CAROL, ALICE, "round/2", signed, ciphertext)


def test_the_same_message_is_never_sealed_the_same_way():
    assert len({sealing.seal(ALICE, "round", [BOB.card], b"yes")[1] for _ in range(5)}) == 5


def test_nothing_is_sealed_to_a_key_of_low_order():
    with pytest.raises(WardsumError, match="Nothing can be sealed"):
        sealing.seal(ALICE, "round", [BOB.card.model_copy(update={"sealing_key": bytes(32)})], b"")
