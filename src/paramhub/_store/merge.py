"""Merging repeated ids and splitting them by shard."""

import functools

import numpy as np

from paramhub._jit import inline, kernel
from paramhub._store import moves
from paramhub._store.arrays import Floats, Ids, Mask
from paramhub._store.cores import SLICES, in_parts
from paramhub._store.intrinsics import AHEAD, add_row, mix, pointer, prefetch
from paramhub._store.placement import shard_of


class Merge:
    """The distinct ids of one table or of several: by table, then by shard, then in order of first occurrence.

    `ids` holds `sizes[k]` ids of each table k in turn. `inverse` gives each id's place among its own table's distinct
    ids, and `counts[k, s]` says how many of those shard s holds.
    """

    __slots__ = ("counts", "distinct", "inverse", "sizes", "unchanged")

    def __init__(self, ids: Ids, shards: int = 1, modulo: bool | Mask = False, sizes: Ids | None = None) -> None:
        self.sizes = np.array([len(ids)]) if sizes is None else sizes
        by_modulo = modulo if isinstance(modulo, np.ndarray) else np.array([modulo])
        self.distinct, self.inverse, self.counts = _merge(ids, self.sizes, by_modulo, shards)
        self.unchanged = shards == 1 and len(self.distinct) == len(ids)

    def describes(self, ids: Ids) -> bool:
        """Whether these are the ids that were merged, which is far quicker to check than to merge them again."""
        return len(ids) == len(self.inverse) and _same(ids, self.sizes, self.counts, self.distinct, self.inverse)

    def expand(self, rows: Floats, out: Floats, dims: Ids) -> None:
        """From one row for each distinct id to one for each id."""
        if self.unchanged:
            moves.copy(rows, out)
        else:
            work = functools.partial(_expand, rows, out, dims, self.sizes, self.counts, self.inverse)
            in_parts(work, SLICES, len(out) / SLICES)

    def add_up(self, rows: Floats, out: Floats, dims: Ids | int) -> bool:
        """From one row for each id to their sum for each distinct id. Says whether all sums are finite."""
        if self.unchanged:
            return moves.add_to_zero(rows, out)
        widths = dims if isinstance(dims, np.ndarray) else np.array([dims])
        return _add_up(rows, out, widths, self.sizes, self.counts, self.inverse)


@kernel
def _merge(ids: Ids, sizes: Ids, modulo: Mask, shards: int) -> tuple[Ids, Ids, Ids]:
    distinct, inverse = np.empty(len(ids), np.int64), np.empty(len(ids), np.int64)
    counts, first, found = np.zeros((len(sizes), shards), np.int64), 0, 0
    for table in range(len(sizes)):
        stop = first + sizes[table]
        count = number_distinct(ids[first:stop], distinct[found:], inverse[first:stop])
        if shards > 1:
            _sort_by_shard(distinct[found : found + count], inverse[first:stop], modulo[table], counts[table])
        else:
            counts[table, 0] = count
        first, found = stop, found + count
    return distinct[:found], inverse, counts


@kernel
def number_distinct(ids: Ids, distinct: Ids, inverse: Ids) -> int:
    """Lists the distinct ids in order of first occurrence, gives each id its place there, and returns their count."""
    size = 4
    while size <= 2 * len(ids):
        size *= 2
    places = np.zeros(size, np.int32)
    mask, count = np.uint64(len(places) - 1), 0
    for i in range(len(ids)):  # apart from the loop below, so that it runs on vectors
        inverse[i] = mix(np.uint64(ids[i])) & mask
    taken_by, seen = pointer(places, 0), pointer(distinct, -1)
    for i in range(len(ids)):
        if i + AHEAD < len(ids):
            prefetch(places, inverse[i + AHEAD])
        at, key = inverse[i], ids[i]
        seen[count + 1] = key
        while True:
            # A free place stands for the entry just written, so new and repeated ids take the same branch.
            number = taken_by[at] if taken_by[at] else count + 1
            if seen[number] == key:
                break
            at = (at + 1) & (len(places) - 1)
        taken_by[at] = number
        inverse[i] = number - 1
        count = max(count, number)
    return count


@inline
def _sort_by_shard(distinct: Ids, inverse: Ids, modulo: bool, counts: Ids) -> None:
    ids, moved_to, places = distinct.copy(), np.empty(len(distinct), np.int64), np.zeros(len(counts), np.int64)
    for i in range(len(ids)):
        moved_to[i] = shard_of(ids[i], len(counts), modulo)
        counts[moved_to[i]] += 1
    for shard in range(1, len(counts)):
        places[shard] = places[shard - 1] + counts[shard - 1]
    for i in range(len(ids)):
        place = places[moved_to[i]]
        places[moved_to[i]] += 1
        distinct[place], moved_to[i] = ids[i], place
    for i in range(len(inverse)):
        inverse[i] = moved_to[inverse[i]]


@inline
def _total(counts: Ids, table: int) -> int:
    total = 0
    for shard in range(counts.shape[1]):
        total += counts[table, shard]
    return total


@kernel
def _same(ids: Ids, sizes: Ids, counts: Ids, distinct: Ids, inverse: Ids) -> bool:
    differences, first, found = 0, 0, 0
    for table in range(len(sizes)):
        merged, given, places = pointer(distinct, found), pointer(ids, first), pointer(inverse, first)
        for i in range(sizes[table]):
            differences |= given[i] ^ merged[places[i]]
        first, found = first + sizes[table], found + _total(counts, table)
    return differences == 0


@kernel
def _expand(rows: Floats, out: Floats, dims: Ids, sizes: Ids, counts: Ids, inverse: Ids, start: int, stop: int) -> None:
    first, source, target = 0, 0, 0
    for table in range(len(sizes)):
        size, dim = sizes[table], dims[table]
        low, high = size * start // SLICES, size * stop // SLICES
        moves.gather(rows[source:], dim, inverse[first + low : first + high], out[target + low * dim :], dim)
        first, source, target = first + size, source + _total(counts, table) * dim, target + size * dim


@kernel
def _add_up(rows: Floats, out: Floats, dims: Ids, sizes: Ids, counts: Ids, inverse: Ids) -> bool:
    first, source, target, finite = 0, 0, 0, True
    for table in range(len(sizes)):
        size, dim = sizes[table], dims[table]
        total = out[target : target + _total(counts, table) * dim]
        moves.clear(total)
        moves.scatter_add(rows[source:], dim, inverse[first : first + size], total, np.float32(1))
        finite &= moves.all_finite(total)
        first, source, target = first + size, source + size * dim, target + len(total)
    return finite


@kernel
def add_strided(rows: Floats, inverse: Ids, total: Floats) -> None:
    """`add_up` for one table, onto `total`. `rows` has two dimensions, and each row's values lie side by side."""
    dim, stride = rows.shape[1], rows.strides[0] // 4
    for i in range(len(inverse)):
        if i + AHEAD < len(inverse):
            prefetch(rows, (i + AHEAD) * stride)
        add_row(total, inverse[i] * dim, rows, i * stride, dim, np.float32(1))


@kernel
def transpose(source: np.ndarray, target: np.ndarray, counts: Ids, widths: Ids, by_shard: bool) -> None:
    """Copies rows from their order by table into their order by shard, in which they travel, or back."""
    starts, at = np.empty(counts.shape, np.int64), 0
    for table in range(counts.shape[0]):
        for shard in range(counts.shape[1]):
            starts[table, shard], at = at, at + counts[table, shard] * widths[table]
    at = 0
    for shard in range(counts.shape[1]):
        for table in range(counts.shape[0]):
            read = pointer(source, starts[table, shard] if by_shard else at)
            into = pointer(target, at if by_shard else starts[table, shard])
            for i in range(counts[table, shard] * widths[table]):
                into[i] = read[i]
            at += counts[table, shard] * widths[table]
