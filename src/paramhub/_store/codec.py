"""Values in fewer bits, for the wire.

16 bits are bfloat16. Below that, each row of a table or block of a tensor has one float32 scale, and its values are
evenly spaced levels. Blocks start at multiples of 256, which no shard splits, so codes do not depend on the servers.
"""

import functools
from typing import Any

import numpy as np

from paramhub._core.jit import inline, kernel
from paramhub._store.arrays import Bytes, Floats, Ids
from paramhub._store.cores import in_parts
from paramhub._store.descriptor import floats_at
from paramhub._store.intrinsics import mix, pointer

_BLOCK = 256
_LARGEST = float(np.finfo(np.float32).max)
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@inline
def _run_bytes(count: int, bits: int) -> int:
    """The bytes of the code of one row or block."""
    return count * bits // 8 if bits >= 16 else 4 + (count * bits + 7) // 8


@inline
def _scale_of(code: Bytes, at: int) -> Any:
    return pointer(floats_at(np.int64(code.ctypes.data) + at, 1), 0)  # type: ignore[arg-type]


@inline
def _noise(key: np.uint64, i: int) -> float:
    """A uniform number in [0, 1) for stochastic rounding. With the key 0 it is 0.5, which rounds to the nearest."""
    return np.float64(np.int64(mix(key + np.uint64(i) * _GOLDEN) >> np.uint64(48))) / 65536 if key else 0.5


@inline
def _encode_run(values: Floats, start: int, count: int, bits: int, key: np.uint64, code: Bytes, at: int) -> None:
    source, target = pointer(values, start), pointer(code, at)
    if bits == 32:
        for i in range(count):
            _scale_of(code, at + 4 * i)[0] = source[i]
    elif bits == 16:
        for i in range(count):
            exact = np.int64(np.float32(source[i]).view(np.uint32))
            rounded = (exact + np.int64(_noise(key, i) * 65536)) >> 16
            rounded = exact >> 16 if rounded & 0x7F80 == 0x7F80 else rounded  # A value never rounds up to infinity.
            target[2 * i], target[2 * i + 1] = rounded & 0xFF, rounded >> 8
    elif bits == 8:
        largest = np.float32(0)
        for i in range(count):
            largest = max(largest, abs(source[i]))
        _scale_of(code, at)[0], factor = largest, 127 / np.float64(largest) if largest else 0.0
        for i in range(count):
            target[4 + i] = min(max(np.int64(source[i] * factor + 128 + _noise(key, i)), 1), 255)
    else:
        _encode_levels(values, start, count, bits, code, at)


@inline
def _encode_levels(values: Floats, start: int, count: int, bits: int, code: Bytes, at: int) -> None:
    """Levels are centred on zero, at the spacing that is best for normal values (Max, 1960)."""
    source, target, squares = pointer(values, start), pointer(code, at + 4), 0.0
    for i in range(count):
        squares += np.float64(source[i]) ** 2
    spacing = (1.596 if bits == 1 else 0.996 if bits == 2 else 0.335) * np.sqrt(squares / count)
    factor, levels, product, norm = 1 / spacing if spacing else 0.0, 1 << bits, 0.0, 0.0
    byte = 0
    for i in range(count):
        level = min(max(int(source[i] * factor + levels // 2), 0), levels - 1)
        shift = (i * bits) & 7
        byte = (byte if shift else 0) | level << shift
        target[(i * bits) >> 3] = byte
        centred = level - (levels - 1) / 2
        product, norm = product + centred * source[i], norm + centred * centred
    # With the least-squares scale, the error is always smaller than the block, so a carried error cannot grow.
    _scale_of(code, at)[0] = min(product / norm, 2 * _LARGEST / max(levels - 1, 2))


@inline
def _add_run(code: Bytes, at: int, bits: int, values: Floats, start: int, count: int) -> None:
    source, target = pointer(code, at), pointer(values, start)
    if bits == 32:
        for i in range(count):
            target[i] += _scale_of(code, at + 4 * i)[0]
    elif bits == 16:
        for i in range(count):
            target[i] += np.uint32(np.int64(source[2 * i]) << 16 | np.int64(source[2 * i + 1]) << 24).view(np.float32)
    elif bits == 8:
        scale = np.float64(_scale_of(code, at)[0]) / 127
        for i in range(count):
            target[i] += np.float32((np.float64(source[4 + i]) - 128) * scale)
    else:
        scale, mask = np.float64(_scale_of(code, at)[0]), (1 << bits) - 1
        for i in range(count):
            level = (np.int64(source[4 + ((i * bits) >> 3)]) >> ((i * bits) & 7)) & mask
            target[i] += np.float32((level - mask / 2) * scale)


@kernel
def block_bytes(count: int, bits: int) -> int:
    rest = count % _BLOCK
    return count // _BLOCK * _run_bytes(_BLOCK, bits) + (_run_bytes(rest, bits) if rest else 0)


def encode_blocks(values: Floats, bits: int) -> Bytes:
    """A run of a tensor, rounded to the nearest."""
    code = np.empty(block_bytes(len(values), bits), np.uint8)
    in_parts(functools.partial(_encode_blocks, values, bits, code), -(-len(values) // _BLOCK), 4 * _BLOCK)
    return code


def add_blocks(code: Bytes, bits: int, values: Floats) -> None:
    """Adds what `encode_blocks` encoded to `values`."""
    if len(code) != block_bytes(len(values), bits):
        raise ValueError("a tensor's code has the wrong length")
    in_parts(functools.partial(_add_blocks, code, bits, values), -(-len(values) // _BLOCK), 2 * _BLOCK)


@kernel
def _encode_blocks(values: Floats, bits: int, code: Bytes, first: int, stop: int) -> None:
    size = _run_bytes(_BLOCK, bits)
    for block in range(first, stop):
        count = min(_BLOCK, len(values) - block * _BLOCK)
        _encode_run(values, block * _BLOCK, count, bits, np.uint64(0), code, block * size)


@kernel
def _add_blocks(code: Bytes, bits: int, values: Floats, first: int, stop: int) -> None:
    size = _run_bytes(_BLOCK, bits)
    for block in range(first, stop):
        _add_run(code, block * size, bits, values, block * _BLOCK, min(_BLOCK, len(values) - block * _BLOCK))


@kernel
def row_bytes(counts: Ids, dims: Ids, bits: Ids) -> int:
    total = 0
    for k in range(len(counts)):
        total += counts[k] * _run_bytes(dims[k], bits[k])
    return total


@kernel
def encode_rows(values: Floats, counts: Ids, dims: Ids, bits: Ids, ids: Ids, seed: int) -> Bytes:
    """Encodes rows of several tables. With a `seed` the rounding is unbiased, and depends on it and the id alone."""
    code, row, start, at = np.empty(row_bytes(counts, dims, bits), np.uint8), 0, 0, 0
    for k in range(len(counts)):
        for _ in range(counts[k]):
            key = mix(mix(np.uint64(ids[row])) + np.uint64(seed)) | np.uint64(1) if seed else np.uint64(0)
            _encode_run(values, start, dims[k], bits[k], key, code, at)
            row, start, at = row + 1, start + dims[k], at + _run_bytes(dims[k], bits[k])
    return code


@kernel
def decode_rows(code: Bytes, counts: Ids, dims: Ids, bits: Ids, values: Floats) -> None:
    if len(code) != row_bytes(counts, dims, bits):
        raise ValueError("the code of some rows has the wrong length")
    for i in range(len(values)):
        values[i] = -0.0  # Adding a zero to -0.0 keeps that zero's sign.
    start, at = 0, 0
    for k in range(len(counts)):
        for _ in range(counts[k]):
            _add_run(code, at, bits[k], values, start, dims[k])
            start, at = start + dims[k], at + _run_bytes(dims[k], bits[k])
