"""The board against a server that is no honest aggregator."""

import gzip
import socket
import ssl
import threading

import pytest

from wardsum.aggregator import certificate
from wardsum.errors import WardsumError
from wardsum.protocol import sealing, wire
from wardsum.protocol.board import Board, Unreachable
from wardsum.protocol.identity import Identity
from wardsum.protocol.invitation import Route

PARTY = Identity("site@example.org", "Site", "site", bytes(32))


@pytest.fixture
def answering(tmp_path):
    """Makes a board whose one request gets this reply."""
    cert, key = tmp_path / "cert", tmp_path / "key"
    certificate.generate("127.0.0.1", cert, key)
    tls, listener = certificate.server_context(cert, key), socket.create_server(("127.0.0.1", 0))
    url = f"https://127.0.0.1:{listener.getsockname()[1]}"
    route = Route(url=url, certificate=ssl.PEM_cert_to_DER_cert(cert.read_text()))

    def serve(reply):
        with tls.wrap_socket(listener.accept()[0], server_side=True) as line:
            line.recv(2**16)
            line.sendall(reply)

    def board(body, status=200, headers="wardsum-protocol: 1", length=None):
        head = f"HTTP/1.1 {status} X\r\n{headers}\r\ncontent-length: {length or len(body)}\r\n\r\n"
        threading.Thread(target=serve, args=[head.encode() + body], daemon=True).start()
        return only

    with listener, Board(PARTY, route) as only:
        yield board


@pytest.mark.parametrize(("status", "passing"), [(200, False), (403, False), (502, True)])
def test_a_proxys_page_is_told_from_an_aggregators_answer(answering, status, passing):
    with pytest.raises(WardsumError, match="not as a Wardsum aggregator") as refused:
        answering(b"<html>", status, "server: proxy").check()
    assert isinstance(refused.value, Unreachable) == passing


def test_a_redirect_is_not_followed(answering):
    with pytest.raises(WardsumError, match="status 307"):
        answering(b"", 307, "location: /elsewhere").listing()


def test_the_aggregators_words_cannot_steer_a_terminal(answering):
    problem = wire.Problem(cause="\x1b[2J", remedy="\u202e")
    with pytest.raises(WardsumError) as refused:
        answering(problem.to_bytes(), 403).listing()
    assert str(refused.value) == "\\x1b[2J\n\\u202e"


def test_a_long_reply_is_read_only_up_to_its_bound(answering):
    with pytest.raises(WardsumError, match="longer than"):
        answering(b" " * 2**15, length=2**40).check()
    with pytest.raises(WardsumError, match="heading is over"):
        answering(b"\xff" * 4, length=2**40).read(PARTY.card, "round", 9)


def test_a_compressed_reply_is_not_expanded(answering):
    body = gzip.compress(wire.Listing().to_bytes())
    with pytest.raises(WardsumError, match="does not follow the protocol"):
        answering(body, headers="wardsum-protocol: 1\r\ncontent-encoding: gzip").listing()


@pytest.mark.parametrize("kept", [0, 2, 50, -1])
def test_a_download_that_breaks_off_can_be_repeated_and_is_no_forgery(answering, kept):
    heading, ciphertext = sealing.seal(PARTY, "round", [PARTY.card], b"weights")
    whole = wire.framed(heading) + ciphertext
    with pytest.raises(Unreachable):
        answering(whole[:kept], length=len(whole)).read(PARTY.card, "round", 9)
    assert answering(whole).read(PARTY.card, "round", 9) == b"weights"
