"""Ways to the aggregator: its own certificate, private authorities and proxies."""

import socket
import ssl
import subprocess
import sys
from contextlib import ExitStack
from datetime import datetime

import pytest
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from tests.aggregator.hub import eventually, free_port
from wardsum.aggregator import certificate
from wardsum.aggregator.home import Aggregator
from wardsum.errors import WardsumError
from wardsum.protocol.board import Board, Listing, Unreachable
from wardsum.protocol.invitation import Route


@pytest.fixture(scope="module")
def issued(tmp_path_factory):
    """A private authority's bundle, and the certificate and key that it gave to 127.0.0.1."""
    folder, authority = tmp_path_factory.mktemp("authority"), trustme.CA()
    leaf = authority.issue_cert("127.0.0.1")
    paths = [folder / name for name in ("bundle.pem", "cert.pem", "key.pem")]
    for pem, path in zip(
        (authority.cert_pem, leaf.cert_chain_pems[0], leaf.private_key_pem), paths, strict=True
    ):
        pem.write_to_path(path)
    return paths


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def proxy(issued):
    """A real proxy that wants a password: the process, its HTTP port and its HTTPS port."""
    plain, secure = free_port(), free_port()
    # Where uvloop is installed, pproxy would use it in a way that uvloop no longer allows.
    start = "import sys; sys.modules['uvloop'] = None; import pproxy.server; pproxy.server.main()"
    command = [sys.executable, "-c", start, "--ssl", f"{issued[1]},{issued[2]}"]
    command += ["-l", f"http://127.0.0.1:{plain}#ward:p!ss"]
    command += ["-l", f"http+ssl://127.0.0.1:{secure}#ward:p!ss"]
    with ExitStack() as stack:
        process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL))
        stack.callback(process.kill)
        eventually(lambda: listens(secure))
        yield process, plain, secure


def test_an_own_certificate_needs_an_authority_that_the_party_accepts(own_hub, issued):
    bundle, cert, key = issued
    hub = own_hub(cert=cert, key=key).start()
    party = hub.party()
    with pytest.raises(Unreachable, match="join with --ca-bundle"):
        hub.member(party=party)
    with pytest.raises(WardsumError, match="readable file of PEM"):
        hub.member(party=party, ca_bundle=key)
    assert not party.joined
    assert hub.member(party=party, ca_bundle=bundle).board.listing() == Listing()
    route = party.route.model_copy(update={"url": f"https://localhost:{hub.port}"})
    with (
        Board(party.identity, route) as board,
        pytest.raises(Unreachable, match=r"(?s)mismatch.*names this host"),
    ):
        board.check()


def test_only_the_invitations_certificate_is_accepted(hub, tmp_path):
    certificate.generate("127.0.0.1", tmp_path / "cert", tmp_path / "key")
    other = ssl.PEM_cert_to_DER_cert((tmp_path / "cert").read_text())
    for pinned in (other, None):
        with (
            Board(hub.party().identity, Route(url=hub.url, certificate=pinned)) as board,
            pytest.raises(Unreachable, match=r"(?s)verify failed.*has changed"),
        ):
            board.check()


def test_the_generated_certificate_passes_the_strict_checks_of_newer_pythons(hub):
    trust = hub.trust()
    trust.verify_flags |= ssl.VERIFY_X509_STRICT
    plain = socket.create_connection(("127.0.0.1", hub.port))
    with trust.wrap_socket(plain, server_hostname="127.0.0.1") as line:
        assert line.version() == "TLSv1.3"


@pytest.mark.parametrize(
    ("issue", "reason", "remedy"),
    [
        ({"not_after": datetime(2020, 1, 1)}, "has expired", "in date"),
        ({"not_before": datetime(2999, 1, 1)}, "not yet valid", "clock"),
    ],
)
def test_a_certificate_out_of_date_is_named(own_hub, tmp_path, issue, reason, remedy):
    authority, bundle, both = trustme.CA(), tmp_path / "bundle.pem", tmp_path / "both.pem"
    authority.cert_pem.write_to_path(bundle)
    authority.issue_cert("127.0.0.1", **issue).private_key_and_cert_chain_pem.write_to_path(both)
    with pytest.raises(Unreachable, match=reason) as refused:
        own_hub(cert=both, key=both).start().member(ca_bundle=bundle)
    assert remedy in refused.value.remedy
    assert "--ca-bundle" not in refused.value.remedy


def test_an_authority_that_newer_pythons_refuse_is_named(own_hub, tmp_path, monkeypatch):
    """Like one from `openssl req -x509`, it does not say what its key is for."""
    authority = trustme.CA()
    sound = x509.load_pem_x509_certificate(authority.cert_pem.bytes())
    key = serialization.load_pem_private_key(authority.private_key_pem.bytes(), None)
    lax = x509.CertificateBuilder(
        *(sound.issuer, sound.subject, sound.public_key(), sound.serial_number),
        *(datetime(2020, 1, 1), datetime(2999, 1, 1)),
        [each for each in sound.extensions if not isinstance(each.value, x509.KeyUsage)],
    ).sign(key, hashes.SHA256())
    bundle, both = tmp_path / "bundle.pem", tmp_path / "both.pem"
    bundle.write_bytes(lax.public_bytes(serialization.Encoding.PEM))
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(both)
    hub, usual = own_hub(cert=both, key=both).start(), ssl.create_default_context

    def as_from_python_3_13(**options):
        trust = usual(**options)
        trust.verify_flags |= ssl.VERIFY_X509_STRICT
        return trust

    monkeypatch.setattr(ssl, "create_default_context", as_from_python_3_13)
    with pytest.raises(Unreachable, match="key usage") as refused:
        hub.member(ca_bundle=bundle)
    assert "3.13" in refused.value.remedy


def test_a_certificate_without_its_key_is_refused_and_init_can_be_repeated(tmp_path, issued):
    bundle, cert, key = issued
    url = "https://127.0.0.1:8443"
    with pytest.raises(WardsumError, match="go together"):
        Aggregator.create(tmp_path, url, cert)
    with pytest.raises(WardsumError, match="matching key"):
        Aggregator.create(tmp_path, url, bundle, key)
    assert Aggregator.create(tmp_path, url, cert, key).cert == cert


def test_a_party_dials_through_its_proxy_and_never_around_it(hub, proxy, issued):
    process, plain, secure = proxy
    with pytest.raises(Unreachable) as refused:
        hub.member(proxy=f"http://ward:guess@127.0.0.1:{plain}")
    assert "guess" not in str(refused.value)
    members = [
        hub.member(proxy=f"http://ward:p%21ss@127.0.0.1:{plain}"),
        hub.member(proxy=f"https://ward:p%21ss@127.0.0.1:{secure}", ca_bundle=issued[0]),
    ]
    body = bytes(range(256)) * 5000
    for member in members:
        member.board.post("round/1", [member.card], body)
        assert member.board.read(member.card, "round/1", len(body)) == body
    process.kill()
    process.wait()
    for member in members:
        with pytest.raises(Unreachable):
            member.board.listing()


def test_the_environments_proxy_is_ignored(hub, monkeypatch):
    monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{free_port()}")
    monkeypatch.delenv("no_proxy", raising=False)
    monkeypatch.delenv("NO_PROXY", raising=False)
    assert hub.member().board.listing() == Listing()


@pytest.mark.parametrize(
    "proxy", ["127.0.0.1:3128", "socks5://u:secret@127.0.0.1", "http://u:secret@[", "http://", ""]
)
def test_a_bad_proxy_address_is_explained_without_its_password(hub, proxy):
    with pytest.raises(WardsumError, match="proxy's address") as refused:
        Board(hub.party().identity, Route(url=hub.url, proxy=proxy))
    assert "secret" not in str(refused.value)
