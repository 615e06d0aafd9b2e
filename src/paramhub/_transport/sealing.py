"""Encrypts uploads with AES-256-CTR, so that a server can read them only once their step brings the key.

A worker may yet clip a gradient, add noise to it or discard it. What it had uploaded then stays unreadable.
"""

import numpy as np

from paramhub._protocol.queries import PIECE
from paramhub._store.arrays import Bytes

KEY_BYTES = 32
_BLOCK = 16


def seal(key: bytes, address: int, data: Bytes, out: Bytes) -> None:
    """Encrypts, or decrypts, the bytes for this address of an inbox. `out` may be `data`."""
    from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

    cipher = Cipher(algorithms.AES(key), modes.CTR((address // _BLOCK).to_bytes(_BLOCK))).encryptor()
    cipher.update(bytes(address % _BLOCK))
    step = PIECE // 4
    buffer = np.empty(step + _BLOCK, np.uint8)
    for start in range(0, len(data), step):
        count = cipher.update_into(data[start : start + step].data, buffer.data)
        out[start : start + count] = buffer[:count]
