"""Loops that move and add rows. Arrays are flat, and callers vouch for every row number."""

import numpy as np

from paramhub._core.jit import kernel
from paramhub._store.arrays import Floats, Ids
from paramhub._store.cores import in_parts
from paramhub._store.intrinsics import AHEAD, add_row, copy_row, is_finite_row, prefetch_row, write_lines

CACHE_BYTES = 1 << 25  # Of a longer copy, the start has left the cache before anyone reads it.
_FEW = 1 << 16  # Fewer values than this are not worth sharing among cores.


@kernel
def gather(source: Floats, stride: int, rows: Ids, target: Floats, width: int) -> None:
    """Copies the first `width` values of each of `rows` to the next row of `target`. It skips rows below 0."""
    for i in range(len(rows)):
        if i + AHEAD < len(rows):
            prefetch_row(source, max(rows[i + AHEAD], 0) * stride, width)
        if rows[i] >= 0:
            copy_row(target, i * width, source, rows[i] * stride, width)


@kernel
def scatter(source: Floats, width: int, rows: Ids, target: Floats, stride: int) -> None:
    """Copies each row of `source` to the start of the next of `rows`. Of repeats, the last wins."""
    for i in range(len(rows)):
        if i + AHEAD < len(rows):
            prefetch_row(target, rows[i + AHEAD] * stride, width)
        copy_row(target, rows[i] * stride, source, i * width, width)


@kernel
def add(source: Floats, target: Floats, to_zero: bool) -> bool:
    """Adds `source` to `target` or, with `to_zero`, to zeros in its place. Returns whether all sums are finite."""
    if to_zero:  # As a constant, it spares the reading of the target.
        return add_row(target, 0, source, 0, len(source), 1, True)  # type: ignore[no-any-return]
    return add_row(target, 0, source, 0, len(source), 1, False)  # type: ignore[no-any-return]


@kernel
def past_cache(source: Floats, target: Floats, to_zero: bool) -> bool:
    """A copy or, with `to_zero`, `add`, to a target that is aligned to four bytes.

    It bypasses the cache, which would first read each line of the target.
    """
    first = min((64 - int(target.ctypes.data % 64)) % 64 // 4, len(source))
    lines = (len(source) - first) // 16 * 16
    finite: bool = write_lines(target, first, source, first, lines, to_zero)
    for edge in range(len(source) - lines):
        at = edge if edge < first else edge + lines
        target[at] = np.float32(0) + source[at] if to_zero else source[at]
        finite &= is_finite_row(target, at, 1)
    return finite


@kernel
def equal(these: Floats, those: Floats) -> bool:
    """As `np.array_equal` for arrays of one length, but with no array of booleans between."""
    differences = np.int32(0)
    for i in range(len(these)):
        differences |= np.int32(these[i] != those[i])
    return not differences


def all_finite(values: Floats) -> bool:
    return bool(np.isfinite(values).all()) if len(values) < _FEW else _all_finite(values)


@kernel
def _all_finite(values: Floats) -> bool:
    return is_finite_row(values, 0, len(values))  # type: ignore[no-any-return]


def copy(source: Floats, target: Floats) -> None:
    if len(source) < _FEW:
        target[:] = source
    else:
        in_parts(lambda start, stop: np.copyto(target[start:stop], source[start:stop]), len(source), parts="large")


def copy_piece(source: Floats, target: Floats, whole: int) -> None:
    """Copies one piece of a copy of `whole` bytes, in this thread."""
    if whole > CACHE_BYTES and target.flags.aligned:
        past_cache(source, target, False)
    else:
        target[:] = source


def add_to_zero(source: Floats, target: Floats, earlier: int = 0) -> bool:
    """Sets `target` to the bits that a sum from zero would have, and says whether all are finite.

    Args:
        earlier: The bytes that the same work has written before.
    """
    if len(source) < _FEW:
        return add(source, target, True)
    work = past_cache if source.nbytes + earlier > CACHE_BYTES else add
    return all(in_parts(lambda low, high: work(source[low:high], target[low:high], True), len(source), parts="large"))
