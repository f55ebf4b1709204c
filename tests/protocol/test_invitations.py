import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from wardsum.errors import WardsumError
from wardsum.protocol.invitation import Invitation, Route

INVITATIONS = st.builds(
    Invitation,
    url=st.sampled_from(["https://hub.example", "https://[::1]:8443", "https://127.0.0.1:1/"]),
    email=st.from_regex(r"[a-z][a-z.+]{0,9}@[a-z]{1,9}", fullmatch=True),
    role=st.sampled_from(["site", "researcher"]),
    token=st.binary(min_size=32, max_size=32),
    certificate=st.none() | st.binary(max_size=500),
)


@given(INVITATIONS, st.integers(1, 100))
def test_an_invitation_survives_being_wrapped_in_a_mail(invitation, width):
    mailed = "\r\n  ".join(textwrap.wrap(invitation.to_text(), width))
    assert Invitation.from_text(f" {mailed}\n") == invitation


@given(INVITATIONS, st.data())
def test_a_cut_invitation_is_explained(invitation, data):
    text = invitation.to_text()
    with pytest.raises(WardsumError, match="Paste all of it"):
        Invitation.from_text(text[: data.draw(st.integers(0, len(text) - 1))])


@given(st.sampled_from(["", "wardsum1."]), st.text())
def test_other_text_is_explained(prefix, text):
    with pytest.raises(WardsumError, match="invitation"):
        Invitation.from_text(prefix + text)


def test_another_versions_invitation_names_the_remedy():
    with pytest.raises(WardsumError, match="install the Wardsum release"):
        Invitation.from_text("wardsum2.e30=")


@pytest.mark.parametrize(
    "url",
    [
        "http://hub.example",
        "https://hub.example/path",
        "https://user@hub.example",
        "https://hub.example:0",
        "https://hub.example:65536",
        "https://hub.example\n",
        "https://[:]",
    ],
)
def test_an_aggregators_address_is_an_https_origin(url):
    with pytest.raises(ValueError):
        Route(url=url)
