"""Several tables read and pushed as one, on top of `Table`."""

import itertools
from collections.abc import Sequence

import numpy as np

from paramhub._client.table import Table
from paramhub._store.arrays import Floats, Ids
from paramhub._store.merge import Merge


class Lookup:
    def __init__(self, tables: Sequence[Table], ids: list[Ids]) -> None:
        self._tables, self._merges = tables, [Merge(each) for each in ids]
        self.counts = [len(merge.distinct) for merge in self._merges]
        self.edges = [0, *itertools.accumulate(n * table.dim for n, table in zip(self.counts, tables, strict=True))]

    def distinct(self, i: int) -> Ids:
        return self._merges[i].distinct

    def new_total(self) -> Floats:
        return np.zeros(self.edges[-1], np.float32)

    def add_up(self, i: int, grads: Floats, total: Floats) -> None:
        out = total[self.edges[i] : self.edges[i + 1]]
        self._merges[i].add_up(np.ascontiguousarray(grads).reshape(-1), out, self._tables[i].dim)

    def push(self, total: Floats) -> None:
        for i, table in enumerate(self._tables):
            table.push(self.distinct(i), total[self.edges[i] : self.edges[i + 1]].reshape(-1, table.dim))


class TableBatch:
    def __init__(self, tables: Sequence[Table], zeros: Sequence[bool]) -> None:
        self._tables, self._zeros = tables, zeros

    def pull(self, ids: Ids, sizes: list[int]) -> tuple[Lookup, Floats]:
        parts = np.split(ids.copy(), np.cumsum(sizes)[:-1])
        reads = zip(self._tables, parts, self._zeros, strict=True)
        rows = [table.pull(part, "zeros" if zeros else "init").reshape(-1) for table, part, zeros in reads]
        return Lookup(self._tables, parts), np.concatenate(rows)

    def prefetch(self, ids: Ids, sizes: list[int], stale: bool = False) -> None:
        """A hint may be ignored."""
