"""CKKS on TenSEAL, as a carrier of exact integers. TenSEAL loads only when a key is used."""

from wardsum.crypto.ckks.carrier import PackedCkks
from wardsum.crypto.ckks.seal import PUBLIC_KEY_BYTES, check_public_key, generate_keys

__all__ = ["PUBLIC_KEY_BYTES", "PackedCkks", "check_public_key", "generate_keys"]
