"""The row that an id has before it is stored. Saved models depend on it, so it never changes.

Each 32 bits of a counter-based hash pick a point on the distribution's quantile function, which is a table of straight
pieces. That takes only adding and multiplying, so every machine gets the same bits.
"""

import functools
import hashlib
import statistics

import numpy as np

from paramhub._core.jit import kernel
from paramhub._core.spec import TableSpec
from paramhub._store.arrays import Floats, Ids
from paramhub._store.descriptor import Records, floats_at, table_at
from paramhub._store.intrinsics import clear_row, copy_row, empty, mix, pointer, prefetch_row, words32, zeros
from paramhub._store.narrowing import BFLOAT16, FLOAT16, round_to_nearest, widen_row

_PIECES = 4096
_BATCH = 128  # This many hashes are computed at a time.
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class Initial:
    def __init__(self, spec: TableSpec) -> None:
        init = spec.init
        self._key = np.frombuffer(hashlib.sha256(f"{spec.seed}:{spec.name}".encode()).digest(), "<u8")[0]
        quantiles = _quantiles(init.distribution) if init.scale else np.zeros(1)
        self._knots = (init.offset + init.scale * quantiles).astype(np.float32)

    def describe(self, descriptor: Records) -> None:
        descriptor["key"], descriptor["knots_at"] = self._key.view(np.int64), self._knots.ctypes.data
        descriptor["knots"] = len(self._knots)


@functools.cache
def _quantiles(distribution: str) -> np.ndarray:
    levels = np.linspace(0, 1, _PIECES + 1)
    if distribution == "uniform":
        return levels
    levels[0], levels[-1] = 0.15 / _PIECES, 1 - 0.15 / _PIECES  # These end points keep the variance at 1.
    return np.array(list(map(statistics.NormalDist().inv_cdf, levels.tolist()))).round(6)


@kernel
def fill_initial(address: int, ids: Ids, rows: Ids, target: Floats, stride: int, narrow: bool | None) -> None:
    """Writes the initial values of each id to the next of `rows`, and zeros to the rest of that row.

    Args:
        address: That of the table's descriptor.
        narrow: With True, a 16-bit table's values are written as it stores them. With False they are rounded alike,
            but written as float32. None is for float32 tables only, and spares them the compiling of the rest.
    """
    table = table_at(address)
    dim, key, knots = table.width, np.uint64(table.key), floats_at(table.knots_at, table.knots)
    knot, words = pointer(knots, 0), (dim + 1) // 2
    batch = max(_BATCH // words, 1)
    hashes = empty(min(batch, len(ids)) * words, np.uint64)
    bits, values = words32(hashes, 0), empty(2 * len(hashes), np.float32)
    packed = zeros(words, np.float32)
    for at in range(len(values)):
        values[at] = knot[0]
    for first in range(0, len(ids), batch):
        count = min(batch, len(ids) - first)
        for i in range(count):
            prefetch_row(target, rows[first + i] * stride, stride)
        if len(knots) > 1:  # The loops are not nested further, so that the compiler vectorises them.
            for i in range(count):
                counter, its = mix(np.uint64(ids[first + i]) ^ key), pointer(hashes, i * words)
                for word in range(words):
                    its[word] = counter + np.uint64(word + 1) * _GOLDEN
            for at in range(count * words):
                hashes[at] = mix(hashes[at])
            for at in range(2 * count * words):
                piece = bits[at] & np.uint32(_PIECES - 1)
                along = np.float32(np.int32(bits[at] >> np.uint32(12))) * np.float32(2**-20)
                values[at] = knot[piece] + along * (knot[piece + 1] - knot[piece])
        for i in range(count):
            at = rows[first + i] * stride
            if narrow is not None:  # noqa: SIM102 - Numba leaves a branch out only if its condition is this simple.
                if table.dtype == BFLOAT16 or table.dtype == FLOAT16:
                    round_to_nearest(packed, 0, values, 2 * i * words, dim, table.dtype, 0)
                    if narrow:
                        copy_row(target, at, packed, 0, words)
                        clear_row(target, at + words, stride - words)
                    else:
                        widen_row(target, at, packed, 0, dim, table.dtype)
                    continue
            copy_row(target, at, values, 2 * i * words, dim)
            clear_row(target, at + dim, stride - dim)
