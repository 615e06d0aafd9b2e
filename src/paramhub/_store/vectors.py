"""`dot`, `axpy` and `copy` on whole shards of tensors. They spare the copies that a function's chunks need."""

import functools
import math

import numpy as np

from paramhub._core.jit import kernel
from paramhub._store.arrays import Floats
from paramhub._store.cores import in_parts
from paramhub._store.intrinsics import add_row, clear_row, copy_row, dot_of_rows, empty

_RUN = 1024  # This many products are summed in float32, and then those sums in float64.


def dot(a: Floats, b: Floats) -> float:
    total = sum(in_parts(functools.partial(_dot, a, b), len(a)))
    return total if math.isfinite(total) else float(np.einsum("i,i", a, b, dtype=np.float64))


def combine(a: Floats, b: Floats, alpha: float, adds: bool, writes: bool) -> bool:
    """Works out `alpha * b`, plus `a` if it `adds`, and `writes` that to `a`. Returns whether it is finite."""
    return all(in_parts(functools.partial(_combine, a, b, alpha, adds, writes), len(a)))


@kernel
def _dot(a: Floats, b: Floats, start: int, stop: int) -> float:
    total = 0.0
    for at in range(start, stop, _RUN):
        total += dot_of_rows(a, at, b, at, min(_RUN, stop - at))
    return total


@kernel
def _combine(a: Floats, b: Floats, alpha: float, adds: bool, writes: bool, start: int, stop: int) -> bool:
    run, finite, factor = empty(_RUN, np.float32), True, np.float32(alpha)
    for at in range(start, stop, _RUN):
        count = min(_RUN, stop - at)
        if adds and writes:
            finite &= add_row(a, at, b, at, count, factor, False)
            continue
        if adds:
            copy_row(run, 0, a, at, count)
        else:
            clear_row(run, 0, count)
        finite &= add_row(run, 0, b, at, count, factor, False)
        if writes:
            copy_row(a, at, b, at, count)
    return finite
