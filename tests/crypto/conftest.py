import pytest

from wardsum.crypto import ckks, paillier
from wardsum.crypto.carriers import Integers, PackedPaillier
from wardsum.crypto.shares import Shares


@pytest.fixture(scope="session")
def paillier_key():
    return paillier.generate_keypair()[1]


@pytest.fixture(scope="session")
def ckks_keys():
    pytest.importorskip("tenseal")
    return ckks.generate_keys()


@pytest.fixture(scope="session")
def carriers(request, paillier_key):
    """For a carrier's name: the sites' one, with public keys alone, and the researcher's."""
    numbers = paillier_key.public_key.n, paillier_key.p
    modulus, factor = (number.to_bytes(256, "little") for number in numbers)
    packed = PackedPaillier(modulus), PackedPaillier(modulus, factor)

    def pair(name):
        if name == "ckks":
            public, secret = request.getfixturevalue("ckks_keys")
            return ckks.PackedCkks(public), ckks.PackedCkks(public, secret)
        return {
            "masks": (Integers(), Integers()),
            "paillier": packed,
            "shares": (Shares(), Shares()),
            "paillier shares": tuple(map(Shares, packed)),
        }[name]

    return pair
