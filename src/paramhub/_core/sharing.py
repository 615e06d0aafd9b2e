"""The keys and secret shares of secure averaging: Bonawitz et al., "Practical Secure Aggregation", CCS 2017.

Key agreement is X25519 followed by HKDF, and shares are sealed with ChaCha20-Poly1305. Sharing is Shamir's.
"""

import math
import secrets
from collections.abc import Iterable, Mapping

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

SECRET_BYTES, SHARE_BYTES = 32, 66
_PRIME = 2**521 - 1


def new_secret() -> bytes:
    """Returns a private key, or the seed of a mask."""
    return secrets.token_bytes(SECRET_BYTES)


def public_key(private: bytes) -> bytes:
    return X25519PrivateKey.from_private_bytes(private).public_key().public_bytes_raw()


def agree(private: bytes, publics: Mapping[int, bytes]) -> dict[int, bytes]:
    """Returns the secret that this key has in common with each of the others, by rank."""
    key = X25519PrivateKey.from_private_bytes(private)
    shared = {rank: key.exchange(X25519PublicKey.from_public_bytes(public)) for rank, public in publics.items()}
    return {rank: HKDF(hashes.SHA256(), SECRET_BYTES, None, b"paramhub").derive(each) for rank, each in shared.items()}


def seal(key: bytes, sender: int, text: bytes) -> bytes:
    """Two workers use their key once in each direction, so the sender's rank is a nonce that never repeats."""
    return ChaCha20Poly1305(key).encrypt(sender.to_bytes(12), text, None)


def unseal(key: bytes, sender: int, sealed: bytes) -> bytes:
    return ChaCha20Poly1305(key).decrypt(sender.to_bytes(12), sealed, None)


def split(secret: bytes, ranks: Iterable[int], threshold: int) -> dict[int, bytes]:
    """Returns a share for each rank. Any `threshold` of them give the secret, and fewer say nothing about it."""
    coefficients, shares = [*(secrets.randbelow(_PRIME) for _ in range(threshold - 1)), int.from_bytes(secret)], {}
    for rank in ranks:
        value = 0
        for coefficient in coefficients:
            value = (value * (rank + 1) + coefficient) % _PRIME
        shares[rank] = value.to_bytes(SHARE_BYTES)
    return shares


def recover(shares: Mapping[int, Mapping[int, bytes]]) -> dict[int, bytes]:
    """Takes each holder's shares of the same secrets, and returns those secrets.

    Raises:
        OverflowError: The shares do not belong together, or are too few.
    """
    weights = {
        holder: math.prod(other + 1 for other in shares if other != holder)
        * pow(math.prod(other - holder for other in shares if other != holder), -1, _PRIME)
        for holder in shares
    }
    sums = {
        owner: sum(weight * int.from_bytes(shares[holder][owner]) for holder, weight in weights.items())
        for owner in next(iter(shares.values()))
    }
    return {owner: (total % _PRIME).to_bytes(SECRET_BYTES) for owner, total in sums.items()}
