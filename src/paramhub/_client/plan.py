"""Read plans: which rows and tensors a pull asks for, and which shard has each."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from paramhub._core.spec import TableSpec, TensorSpec
from paramhub._store.arrays import Floats, Ids
from paramhub._store.merge import Merge
from paramhub._store.placement import tensor_range


class TableList:
    """Tables that are read or pushed to together. `zeros` says for each whether a missing id gives zeros."""

    def __init__(self, specs: Sequence[TableSpec], zeros: Sequence[bool] | None = None) -> None:
        self.specs = specs
        self.names = tuple(spec.name for spec in specs)
        self.zeros = tuple(zeros) if zeros else (False,) * len(specs)
        self.key = self.names, self.zeros
        self.widths = [spec.dim for spec in specs]
        self.dims = np.array(self.widths, np.int64)
        self.bits = tuple(spec.bits for spec in specs) if any(spec.bits < 32 for spec in specs) else ()
        self.modulo = np.array([spec.placement == "modulo" for spec in specs], np.bool)

    def merge(self, ids: Ids, sizes: Ids, shards: int) -> Merge:
        return Merge(ids, sizes, self.dims, self.modulo, shards)


class ReadPlan:
    """A read of `sizes[k]` of the ids from each table k in turn, whose rows go to `out` in that order.

    Its merge has the distinct ids by shard, and the way back from their rows to `out`. The backward pass and the push
    use that merge again. With `use_routed`, rows that arrive merged go to that function instead, which must not keep
    them. If `out` is given as a number of values, it takes memory only when it is used.
    """

    __slots__ = ("_out", "ids", "merge", "sizes", "tables", "use_routed", "values")

    def __init__(
        self,
        tables: TableList,
        ids: Ids,
        sizes: Ids,
        out: Floats | int,
        use_routed: Callable[[Floats, Ids], None] | None = None,
    ) -> None:
        self.tables, self.ids, self.sizes, self.use_routed = tables, ids, sizes, use_routed
        self._out: Floats | None
        self._out, self.values = (None, out) if isinstance(out, int) else (out, len(out))
        self.merge: Merge | None = None

    @property
    def out(self) -> Floats:
        if self._out is None:
            self._out = np.empty(self.values, np.float32)
        return self._out

    def deliver(self, merge: Merge, routed: Floats) -> None:
        self.merge = merge
        if self.use_routed:
            self.use_routed(routed, merge.positions)
        elif routed is not self.out:
            merge.expand(routed, self.out)

    def merged(self, shards: int) -> Merge:
        """Returns the merge for this many shards. After the first call, the caller may overwrite `ids`."""
        if not (merge := self.merge) or merge.shards != shards:
            merge = self.merge = self.tables.merge(merge.all_ids() if merge else self.ids, self.sizes, shards)
        return merge

    def by_table(self) -> Iterator[tuple[str, bool, Ids, Floats]]:
        """Yields each table's name, its `zeros`, its ids and its part of `out`."""
        first = start = 0
        for name, zeros, size, dim in zip(*self.tables.key, self.sizes.tolist(), self.tables.widths, strict=True):
            yield name, zeros, self.ids[first : first + size], self.out[start : start + size * dim]
            first, start = first + size, start + size * dim


class TensorLayout:
    """How a tensor is cut into shards. It is worked out once, and not in every step."""

    def __init__(self, spec: TensorSpec) -> None:
        self.spec, self.name, self.size = spec, spec.name, spec.size
        self.key = spec.name, spec.size, spec.rule.whole, spec.bits
        self._ranges: dict[int, list[tuple[int, int, int]]] = {}

    def ranges(self, shards: int) -> list[tuple[int, int, int]]:
        """Each shard that holds any of it, with its first flat position and the one after its last."""
        if shards not in self._ranges:
            spans = ((shard, *tensor_range(self.spec, shard, shards)) for shard in range(shards))
            self._ranges[shards] = [(shard, start, stop) for shard, start, stop in spans if start < stop]
        return self._ranges[shards]


TensorRead = tuple[TensorLayout, Floats]  # with the flat array to fill
