"""The row that an id has before it is stored. Saved models depend on it, so it never changes.

Each 32 bits of a counter-based hash pick a point on the distribution's quantile function, which is a table of straight
pieces. That takes only adding and multiplying, so every machine gets the same bits.
"""

import functools
import hashlib
import statistics

import numpy as np

from paramhub._jit import kernel
from paramhub._spec import TableSpec
from paramhub._store.arrays import Floats, Ids
from paramhub._store.machine import mix, pointer

_PIECES = 4096
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class Initial:
    def __init__(self, spec: TableSpec) -> None:
        self._dim, init = spec.dim, spec.init
        self._key = np.frombuffer(hashlib.sha256(f"{spec.seed}:{spec.name}".encode()).digest(), "<u8")[0]
        quantiles = _quantiles(init.distribution) if init.scale else np.zeros(1)
        self._knots = (init.offset + init.scale * quantiles).astype(np.float32)

    def fill(self, ids: Ids, rows: Ids, target: Floats, stride: int) -> None:
        """Writes the initial values of each id to the next of `rows`, and zeros to the rest of that row."""
        _fill(ids, rows, target, stride, self._dim, self._key, self._knots)


@functools.cache
def _quantiles(distribution: str) -> np.ndarray:
    levels = np.linspace(0, 1, _PIECES + 1)
    if distribution == "uniform":
        return levels
    levels[0], levels[-1] = 0.15 / _PIECES, 1 - 0.15 / _PIECES  # ends that keep the variance at 1
    return np.array(list(map(statistics.NormalDist().inv_cdf, levels.tolist()))).round(6)


@kernel
def _fill(ids: Ids, rows: Ids, target: Floats, stride: int, dim: int, key: np.uint64, knots: Floats) -> None:
    knot = pointer(knots, 0)
    for i in range(len(ids)):
        row = pointer(target, rows[i] * stride)
        for j in range(dim, stride):
            row[j] = 0
        if len(knots) == 1:
            for j in range(dim):
                row[j] = knot[0]
            continue
        counter = mix(np.uint64(ids[i]) ^ key)
        for pair in range(0, dim, 2):
            counter += _GOLDEN
            bits = mix(counter)
            for j in range(pair, min(pair + 2, dim)):
                piece = np.int64(bits & np.uint64(_PIECES - 1))
                along = np.float32(np.int32((bits >> np.uint64(12)) & np.uint64(0xFFFFF))) * np.float32(2**-20)
                row[j] = knot[piece] + along * (knot[piece + 1] - knot[piece])
                bits >>= np.uint64(32)
