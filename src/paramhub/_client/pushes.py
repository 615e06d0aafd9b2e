"""What a worker has pushed in its current step, merged and laid out where the servers will read it."""

from typing import NamedTuple

import numpy as np

from paramhub._client.inputs import FLOAT32, INT64
from paramhub._messages.queries import Step
from paramhub._spec import TableSpec, TensorSpec
from paramhub._store import moves
from paramhub._store.arrays import Floats
from paramhub._store.merge import Merge
from paramhub._wire.link import Ask
from paramhub._wire.memory import NO_IDS, Buffer, Region

Ranges = list[tuple[int, int]]  # of a tensor's flat positions, by shard


class _Rows(NamedTuple):
    spec: TableSpec
    edges: list[int]
    ids: Buffer
    grads: Buffer


class Pushes:
    def __init__(self, region: Region, shards: int) -> None:
        self._region, self._shards = region, shards
        self.clear()

    def clear(self) -> None:
        self._region.used = 0
        self.not_finite: str | None = None  # the name of a parameter whose gradient is not
        self.has_whole_rule = False
        self._tables: dict[str, list[_Rows]] = {}
        self._tensors: dict[str, tuple[Ranges, Buffer]] = {}

    @property
    def names(self) -> list[str]:
        return [*self._tables, *self._tensors]

    def add_rows(self, spec: TableSpec, merge: Merge, grads: Floats) -> None:
        self._tables.setdefault(spec.name, []).append(self._merged(spec, merge, grads))

    def add_values(self, spec: TensorSpec, ranges: Ranges, grad: Floats) -> None:
        if spec.name in self._tensors:
            total = self._tensors[spec.name][1]
            moves.add_scaled(grad, total.array, np.float32(1))
            finite = moves.all_finite(total.array)
        else:
            total = self._region.take(len(grad), FLOAT32)
            finite = moves.add_to_zero(grad, total.array)
            self._tensors[spec.name] = ranges, total
            self.has_whole_rule |= spec.rule.whole
        if not finite:
            self.not_finite = spec.name

    def asks(self) -> list[Ask]:
        """Each shard's part of the step."""
        names: list[list[str]] = [[] for _ in range(self._shards)]
        inputs: list[list[Buffer]] = [[] for _ in range(self._shards)]
        for name, pushes in self._tables.items():
            if len(pushes) > 1:
                pushes[:] = [self._joined(pushes)]
            spec, edges, ids, grads = pushes[0]
            for shard in range(self._shards):
                if (start := edges[shard]) < (stop := edges[shard + 1]):
                    names[shard].append(name)
                    inputs[shard] += ids.part(start, stop), grads.part(start * spec.dim, stop * spec.dim)
        for name, (ranges, grad) in self._tensors.items():
            for shard, (start, stop) in enumerate(ranges):
                if start < stop:
                    names[shard].append(name)
                    inputs[shard] += NO_IDS, grad.part(start, stop)
        return [Ask(shard, Step(names[shard]), inputs[shard]) for shard in range(self._shards)]

    def sparse_loads(self) -> dict[str, tuple[list[int], int]]:
        """After `asks`: for each table, the edges of its shards among the distinct ids, and the bytes of a row."""
        return {name: (rows.edges, 8 + 4 * rows.spec.dim) for name, (rows,) in self._tables.items()}

    def _merged(self, spec: TableSpec, merge: Merge, grads: Floats) -> _Rows:
        count = len(merge.distinct)
        ids, total = self._region.take(count, INT64), self._region.take(count * spec.dim, FLOAT32)
        ids.array[:] = merge.distinct
        if not merge.add_up(grads, total.array, spec.dim):
            self.not_finite = spec.name
        return _Rows(spec, merge.edges, ids, total)

    def _joined(self, pushes: list[_Rows]) -> _Rows:
        spec = pushes[0].spec
        merge = Merge(np.concatenate([rows.ids.array for rows in pushes]), self._shards, spec.placement == "modulo")
        return self._merged(spec, merge, np.concatenate([rows.grads.array for rows in pushes]))
