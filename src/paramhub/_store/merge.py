"""Merging repeated ids and splitting them by shard."""

import numpy as np
from numpy.typing import NDArray

from paramhub._jit import kernel
from paramhub._store import moves
from paramhub._store.arrays import Floats, Ids
from paramhub._store.cores import in_parts
from paramhub._store.intrinsics import AHEAD, mix, pointer, prefetch
from paramhub._store.placement import shard_of


class Merge:
    """The distinct ids of a batch, by shard and then in the order in which they first occur.

    `ids[i]` is `distinct[inverse[i]]`, and shard `s` holds `distinct[edges[s]:edges[s + 1]]`.
    """

    __slots__ = ("distinct", "edges", "inverse", "unchanged")

    def __init__(self, ids: Ids, shards: int = 1, modulo: bool = False) -> None:
        self.inverse, distinct = np.empty(len(ids), np.int64), np.empty(len(ids), np.int64)
        places = np.zeros(4 << (len(ids) >> 1).bit_length(), np.int32)
        self.distinct = distinct[: _number(ids, places, distinct, self.inverse)]
        self.edges: list[int] = [0, len(self.distinct)]
        if shards > 1:
            self.edges = _sort_by_shard(self.distinct, self.inverse, shards, modulo).tolist()
        self.unchanged = shards == 1 and len(self.distinct) == len(ids)

    def describes(self, ids: Ids) -> bool:
        """Whether these are the ids that were merged: far quicker to check than to merge them again."""
        return len(ids) == len(self.inverse) and _same(ids, self.distinct, self.inverse)

    def expand(self, rows: Floats, out: Floats, dim: int) -> None:
        """From one row for each distinct id to one for each id."""
        if self.unchanged:
            moves.copy(rows, out)
        else:
            inverse = self.inverse
            in_parts(
                lambda start, stop: moves.gather(rows, dim, inverse[start:stop], out[start * dim :], dim),
                len(inverse),
                dim,
            )

    def add_up(self, rows: Floats, out: Floats, dim: int) -> bool:
        """From one row for each id to their sum for each distinct id. Says whether all sums are finite."""
        if self.unchanged:
            return moves.add_to_zero(rows, out)
        out.fill(0)
        moves.scatter_add(rows, dim, self.inverse, out, np.float32(1))
        return moves.all_finite(out)


@kernel
def _number(ids: Ids, places: NDArray[np.int32], distinct: Ids, inverse: Ids) -> int:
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


@kernel
def _sort_by_shard(distinct: Ids, inverse: Ids, shards: int, modulo: bool) -> Ids:
    ids, moved_to, edges = distinct.copy(), np.empty(len(distinct), np.int64), np.zeros(shards + 2, np.int64)
    for i in range(len(ids)):
        moved_to[i] = shard_of(ids[i], shards, modulo)
        edges[moved_to[i] + 2] += 1
    for shard in range(shards):
        edges[shard + 2] += edges[shard + 1]
    for i in range(len(ids)):
        position = edges[moved_to[i] + 1]
        edges[moved_to[i] + 1] += 1
        distinct[position], moved_to[i] = ids[i], position
    for i in range(len(inverse)):
        inverse[i] = moved_to[inverse[i]]
    return edges[:-1]


@kernel
def _same(ids: Ids, distinct: Ids, inverse: Ids) -> bool:
    differences, merged = 0, pointer(distinct, 0)
    for i in range(len(ids)):
        differences |= ids[i] ^ merged[inverse[i]]
    return differences == 0
