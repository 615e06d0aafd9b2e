"""Pools bags of ids straight from their distinct rows, and sums the bags' gradients straight into such rows.

One call serves all tables. A plain look-up counts as bags of one id each.
"""

import functools
import itertools
import struct
from collections.abc import Sequence

import numpy as np

from paramhub._core.jit import inline, kernel
from paramhub._store.arrays import Floats, Ids
from paramhub._store.cores import SLICES, in_parts
from paramhub._store.descriptor import Record, Records, floats_at, ids_at, record_type
from paramhub._store.intrinsics import AHEAD, add_row, clear_row, copy_row, pointer, prefetch_row, rescale_row

# How one table's ids form bags, as the first six fields below. Its holder must keep alive the memory that it names.
Bags = tuple[int, int, int, int, int, bool]
_JOB = record_type(
    *("ids", "dim", "bags"),
    "edges_at",  # where each bag starts among the ids, and the last one ends; 0 if all bags are of one size
    "weights_at",  # a float32 for each id, or 0
    "mean",
    *("data_at", "stride"),  # The data has a row for each bag: its output or its gradient.
)
_pack = struct.Struct(f"{_JOB.itemsize // 8}q").pack


def pool(rows: Floats, positions: Ids, jobs: Sequence[tuple[int, ...]], parallel: bool) -> None:
    """Writes each table's outputs.

    Args:
        positions: Where each id's row starts in `rows`. If it is empty, `rows` has the row of each id in turn.
        jobs: For each table, its `Bags` followed by the address and the stride of its output.
    """
    work = functools.partial(_pool, rows, positions, _records(jobs))
    in_parts(work, SLICES, _values(jobs) / SLICES if parallel else 0)


def spread(sums: Floats, positions: Ids, inverse: Ids, jobs: Sequence[tuple[int, ...]], parallel: bool) -> bool:
    """Sums each table's gradients into its rows of `sums`, and returns whether all are finite.

    The arguments are as in `pool` and `Merge`. A table whose gradient has the address 0 is left out.
    """
    work = functools.partial(_spread, sums, positions, inverse, _records(jobs))
    return all(in_parts(work, len(jobs), _values(jobs) / len(jobs) if parallel else 0))


def _records(jobs: Sequence[tuple[int, ...]]) -> Records:
    return np.frombuffer(b"".join(itertools.starmap(_pack, jobs)), _JOB)  # This is much faster than np.array.


def _values(jobs: Sequence[tuple[int, ...]]) -> int:
    return sum(job[0] * job[1] for job in jobs)


@inline
def _edge(job: Record, size: int, bag: int) -> int:
    return ids_at(job.edges_at, 0)[np.uint64(bag)] if job.edges_at else bag * size


@kernel
def _pool(rows: Floats, positions: Ids, jobs: Records, start: int, stop: int) -> None:
    first = values = 0
    for k in range(len(jobs)):
        job = jobs[k]
        count, dim, size, own = job.ids, job.dim, job.ids // max(job.bags, 1), pointer(positions, first)
        out, weights, weighted = floats_at(job.data_at, 0), pointer(floats_at(job.weights_at, 0), 0), job.weights_at
        for bag in range(job.bags * start // SLICES, job.bags * stop // SLICES):
            low, high, at = _edge(job, size, bag), _edge(job, size, bag + 1), bag * job.stride
            if low == high:
                clear_row(out, at, dim)
            for i in range(low, high):
                position = own[i] if len(positions) else values + i * dim
                if len(positions) and i + AHEAD < count:
                    prefetch_row(rows, own[i + AHEAD], dim)
                if i == low and not weighted:
                    copy_row(out, at, rows, position, dim)
                else:
                    add_row(out, at, rows, position, dim, weights[i] if weighted else np.float32(1), i == low)
            if job.mean and high - low > 1:
                rescale_row(out, at, dim, high - low, 1)
        first, values = first + count, values + count * dim


@kernel
def _spread(sums: Floats, positions: Ids, inverse: Ids, jobs: Records, start: int, stop: int) -> bool:
    first, finite = 0, True
    for k in range(stop):
        job = jobs[k]
        count, dim, size, seen = job.ids, job.dim, job.ids // max(job.bags, 1), 0
        own, numbers, grads = pointer(positions, first), pointer(inverse, first), floats_at(job.data_at, 0)
        weights, weighted, stride = pointer(floats_at(job.weights_at, 0), 0), job.weights_at, job.stride
        for bag in range(job.bags if k >= start and job.data_at else 0):
            low, high = _edge(job, size, bag), _edge(job, size, bag + 1)
            share = np.float32(1) / np.float32(high - low) if job.mean else np.float32(1)
            prefetch_row(grads, (bag + AHEAD // 2) * stride, dim)
            for i in range(low, high):
                if i + AHEAD < count:
                    prefetch_row(sums, own[i + AHEAD], dim)
                is_first = numbers[i] == seen  # Distinct ids are numbered in the order in which they first occur.
                finite &= add_row(sums, own[i], grads, bag * stride, dim, weights[i] if weighted else share, is_first)
                seen += is_first
        first += count
    return finite
