"""The masks of secure averaging. Values are integers modulo 2**32, and a mask is the key stream of AES-256-CTR."""

from collections.abc import Iterator, Sequence

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from paramhub._store.arrays import Floats

_PIECE = 2**15  # This many values stay in the cache while all masks go over them.
_ZEROS = memoryview(bytes(4 * _PIECE))


class _Masks:
    """Each tensor's `number` has a range of counters of its own, in which a server can begin at its shard's `start`."""

    def __init__(self, streams: Sequence[tuple[bytes, bool]], number: int, start: int) -> None:
        mode = modes.CTR((number << 64 | start // 4).to_bytes(16))
        self._streams = [(Cipher(algorithms.AES(seed), mode).encryptor(), adds) for seed, adds in streams]
        self._buffer = bytearray(4 * _PIECE + 16)
        self._mask = np.frombuffer(self._buffer, "<u4")

    def apply_next(self, piece: np.ndarray) -> None:
        for encryptor, adds in self._streams:
            encryptor.update_into(_ZEROS[: piece.nbytes], self._buffer)
            (np.add if adds else np.subtract)(piece, self._mask[: len(piece)], out=piece)


def mask(values: Floats, scale: float, streams: Sequence[tuple[bytes, bool]], number: int, out: np.ndarray) -> None:
    """Writes `values * scale` as masked integers. A server may share `out`, so nothing unmasked is ever put there."""
    masks = _Masks(streams, number, 0)
    for span in _spans(len(values)):
        scaled = np.multiply(values[span], scale, dtype=np.float64)
        masks.apply_next(piece := np.rint(scaled, out=scaled).astype(np.int32).view(np.uint32))
        out[span] = piece


def unmask(
    pushes: Sequence[np.ndarray], unit: float, streams: Sequence[tuple[bytes, bool]], number: int, start: int
) -> Floats:
    """Returns `unit` times the sum of masked pushes, once the streams have taken its remaining masks off."""
    masks, out = _Masks(streams, number, start), np.empty(len(pushes[0]), np.float32)
    for span in _spans(len(out)):
        total = pushes[0][span].copy()
        for push in pushes[1:]:
            total += push[span]
        masks.apply_next(total)
        out[span] = total.view(np.int32) * unit
    return out


def _spans(size: int) -> Iterator[slice]:
    return (slice(start, start + _PIECE) for start in range(0, size, _PIECE))
