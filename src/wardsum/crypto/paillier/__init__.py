"""Paillier encryption in batches, with phe's keys and standard ciphertexts."""

from wardsum.crypto.paillier.encryptor import Encryptor
from wardsum.crypto.paillier.integers import decrypt_many, encrypt_many
from wardsum.crypto.paillier.keys import generate_keypair, study_private_key, study_public_key
from wardsum.crypto.paillier.operations import add_blocks, decrypt_blocks

__all__ = [
    "Encryptor",
    "add_blocks",
    "decrypt_blocks",
    "decrypt_many",
    "encrypt_many",
    "generate_keypair",
    "study_private_key",
    "study_public_key",
]
