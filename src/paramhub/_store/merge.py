"""Merging repeated ids and splitting them by shard."""

import functools

import numpy as np

from paramhub._core.jit import kernel
from paramhub._store import moves
from paramhub._store.arrays import Floats, Ids, Mask
from paramhub._store.cores import SLICES, in_parts
from paramhub._store.intrinsics import (
    AHEAD,
    add_row,
    copy_row,
    empty,
    mix,
    part,
    pointer,
    prefetch,
    prefetch_row,
    zeros,
)
from paramhub._store.placement import shard_of


class Merge:
    """The distinct ids of one table or of several, and where each one's row travels.

    `ids` holds `sizes[k]` ids of each table k in turn. `distinct` lists each table's `counts[k]` distinct ids in order
    of first occurrence, and `inverse` gives each id's place among those of its table. `routed` has the same ids by
    shard and then by table, which is the order of their rows on the wire. Shard s has `by_shard[s, k]` of table k.
    `positions` says where each id's row starts among the routed values.
    """

    def __init__(self, ids: Ids, sizes: Ids, dims: Ids, modulo: Mask, shards: int) -> None:
        self.sizes, self.dims, self.shards = sizes, dims, shards
        count, tables = len(ids), len(sizes)
        words = np.empty((edges_at := 4 * count + tables * (shards + 1)) + 2 * shards + 2, np.int64)
        _merge(ids, sizes, dims, modulo, shards, words)
        edges = words[edges_at:].tolist()
        # These say where each shard's part starts among the routed ids and values.
        self.id_edges: list[int] = edges[: shards + 1]
        self.value_edges: list[int] = edges[shards + 1 :]
        self.distinct, self.inverse = words[: edges[shards]], words[count : 2 * count]
        self.positions, self.counts = words[2 * count : 3 * count], words[4 * count : 4 * count + tables]
        self.routed = self.distinct if shards == 1 else words[3 * count : 3 * count + edges[shards]]
        self.by_shard = words[4 * count + tables : edges_at].reshape(shards, tables)
        self.unchanged = shards == 1 and len(self.distinct) == len(ids)

    def describes(self, ids: Ids, sizes: Ids) -> bool:
        """Whether these are the ids that were merged, which is far quicker to check than to merge them again."""
        return _same(ids, sizes, self.sizes, self.counts, self.distinct, self.inverse)

    def expand(self, routed: Floats, out: Floats) -> None:
        """Copies the routed rows to `out`, which has one row for each id."""
        if self.unchanged:
            moves.copy(routed, out)
        else:
            arguments = self.dims, self.sizes, self.positions
            in_parts(functools.partial(_expand, routed, out, *arguments), SLICES, len(out) / SLICES, "large")

    def ids_of(self, table: int) -> Ids:
        """One table's ids, as they were given."""
        ids: Ids = self.distinct[self.counts[:table].sum() :][self.inverse[self._span(table)]]
        return ids

    def all_ids(self) -> Ids:
        return np.concatenate([self.ids_of(table) for table in range(len(self.sizes))])

    def expand_table(self, table: int, routed: Floats, out: Floats) -> None:
        """One table's part of `expand`."""
        moves.gather(routed, 1, self.positions[self._span(table)], out, self.dims.item(table))

    def add_up(self, rows: Floats, routed: Floats) -> bool:
        """Sums `rows`, one for each id, into the routed rows. Returns whether all sums are finite."""
        if self.unchanged:
            return moves.add_to_zero(rows, routed)
        return _add_up(rows, routed, self.dims, self.sizes, self.inverse, self.positions)

    def route(self, rows: Floats, routed: Floats) -> bool:
        """Copies `rows`, one for each of `distinct`, to the routed rows. Returns whether all are finite."""
        if self.shards > 1:
            _reorder(rows, routed, self.dims, self.sizes, self.inverse, self.positions, True)
        return moves.add_to_zero(routed if self.shards > 1 else rows, routed)

    def unroute(self, routed: Floats) -> Floats:
        """Returns a copy of the routed rows, in the order of `distinct`."""
        if self.shards == 1:
            return routed.copy()
        _reorder(rows := np.empty_like(routed), routed, self.dims, self.sizes, self.inverse, self.positions, False)
        return rows

    def keep_last(self, rows: Floats, routed: Floats) -> None:
        """Copies one table's `rows`, one for each id, to the routed rows. Of repeated ids, the last wins."""
        moves.scatter(rows, self.dims.item(), self.positions, routed, 1)

    def routed_positions(self) -> Ids:
        """Where each id is among the routed ones, in a merge of one table."""
        positions: Ids = self.positions // self.dims.item()
        return positions

    def _span(self, table: int) -> slice:
        return slice(first := self.sizes[:table].sum(), first + self.sizes[table])


def sum_repeats(ids: Ids, rows: Floats, dim: int) -> tuple[Ids, Floats]:
    """The distinct ids of one table in order of first occurrence, and the sum of each one's rows."""
    merge = Merge(ids, np.array([len(ids)]), np.array([dim]), np.array([False]), 1)
    merge.add_up(rows, sums := np.empty(len(merge.distinct) * dim, np.float32))
    return merge.distinct, sums


@kernel
def _merge(ids: Ids, sizes: Ids, dims: Ids, modulo: Mask, shards: int, words: Ids) -> None:
    """Fills `words` with the arrays of a `Merge`, but `routed` only for several shards."""
    tables, total, first, found = len(sizes), len(ids), 0, 0
    distinct, inverse, positions = part(words, 0, 0), part(words, total, 0), part(words, 2 * total, 0)
    routed, counts, by_shard = part(words, 3 * total, 0), part(words, 4 * total, 0), pointer(words, 4 * total + tables)
    edges = pointer(words, 4 * total + tables * (shards + 1))
    for at in range(shards * tables + 2 * shards + 2):  # The edges follow.
        by_shard[at] = 0
    places = empty(len(ids) if shards > 1 else 0, np.int64)  # each distinct id's shard, and later its row's position
    for k in range(tables):
        count = counts[k] = number_distinct(
            part(ids, first, sizes[k]), part(distinct, found, 0), part(inverse, first, 0)
        )
        by_shard[k] = count * (shards == 1)
        for i in range(found, found + count * (shards > 1)):
            places[i] = shard_of(distinct[i], shards, modulo[k])
            by_shard[places[i] * tables + k] += 1
        first, found = first + sizes[k], found + count
    starts = empty(2 * tables * shards, np.int64)
    at_id = at_value = first = found = 0
    for shard in range(shards):
        for k in range(tables):
            starts[2 * (k * shards + shard)], starts[2 * (k * shards + shard) + 1] = at_id, at_value
            at_id, at_value = at_id + by_shard[shard * tables + k], at_value + by_shard[shard * tables + k] * dims[k]
        edges[shard + 1], edges[shards + shard + 2] = at_id, at_value
    for k in range(tables):
        next_place, own, dim = pointer(starts, 2 * k * shards), pointer(places, found), dims[k]
        numbers, results, start = pointer(inverse, first), pointer(positions, first), next_place[1]
        for i in range(counts[k] * (shards > 1)):
            at = 2 * own[i]
            routed[next_place[at]], own[i] = distinct[found + i], next_place[at + 1]
            next_place[at] += 1
            next_place[at + 1] += dim
        for i in range(sizes[k]):
            results[i] = own[numbers[i]] if len(places) else start + numbers[i] * dim
        first, found = first + sizes[k], found + counts[k]


@kernel
def number_distinct(ids: Ids, distinct: Ids, inverse: Ids) -> int:
    """Lists the distinct ids in order of first occurrence, gives each id its place there, and returns their count."""
    size = 4
    while size <= 2 * len(ids) + min(2 * len(ids), 2**18):  # Few collisions pay for the room, within the cache.
        size *= 2
    places = zeros(size, np.int32)
    mask, count = np.uint64(len(places) - 1), 0
    for i in range(len(ids)):  # Hashing has a loop of its own, so that the compiler vectorises it.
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


@kernel
def _same(ids: Ids, sizes: Ids, merged_sizes: Ids, counts: Ids, distinct: Ids, inverse: Ids) -> bool:
    differences, first, found = 0, 0, 0
    for table in range(len(sizes)):
        if differences or len(sizes) != len(merged_sizes) or sizes[table] != merged_sizes[table]:
            return False
        merged, given, places = pointer(distinct, found), pointer(ids, first), pointer(inverse, first)
        for i in range(sizes[table]):
            differences |= given[i] ^ merged[places[i]]
        first, found = first + sizes[table], found + counts[table]
    return differences == 0


@kernel
def _expand(routed: Floats, out: Floats, dims: Ids, sizes: Ids, positions: Ids, start: int, stop: int) -> None:
    first, target = 0, 0
    for k in range(len(sizes)):
        low, high = sizes[k] * start // SLICES, sizes[k] * stop // SLICES
        moves.gather(routed, 1, part(positions, first + low, high - low), part(out, target + low * dims[k], 0), dims[k])
        first, target = first + sizes[k], target + sizes[k] * dims[k]


@kernel
def _add_up(rows: Floats, routed: Floats, dims: Ids, sizes: Ids, inverse: Ids, positions: Ids) -> bool:
    first, source, finite = 0, 0, True
    for k in range(len(sizes)):
        own, numbers, dim, seen = pointer(positions, first), pointer(inverse, first), dims[k], 0
        for i in range(sizes[k]):
            if i + AHEAD < sizes[k]:
                prefetch_row(routed, own[i + AHEAD], dim)
            finite &= add_row(routed, own[i], rows, source + i * dim, dim, 1, numbers[i] == seen)
            seen += numbers[i] == seen
        first, source = first + sizes[k], source + sizes[k] * dim
    return finite


@kernel
def _reorder(rows: Floats, routed: Floats, dims: Ids, sizes: Ids, inverse: Ids, positions: Ids, routes: bool) -> None:
    first, at = 0, 0
    for k in range(len(sizes)):
        seen = 0
        for i in range(first, first + sizes[k]):
            if inverse[i] == seen:
                if routes:
                    copy_row(routed, positions[i], rows, at, dims[k])
                else:
                    copy_row(rows, at, routed, positions[i], dims[k])
                seen, at = seen + 1, at + dims[k]
        first += sizes[k]
