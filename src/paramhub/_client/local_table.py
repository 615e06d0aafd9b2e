"""A table that lies in this process, and is trained there with a server's arithmetic."""

from collections.abc import Sequence

import numpy as np

from paramhub._client.local import LocalReader
from paramhub._client.session import Session
from paramhub._client.table import Table
from paramhub._client.whole import Replacement
from paramhub._core.rule import Rule
from paramhub._core.spec import Change, TableSpec
from paramhub._store.applying import RoundPlan
from paramhub._store.arrays import Floats, Ids
from paramhub._store.pushes import NOT_LOCATED, Pushes, table_pushes
from paramhub._store.table import TableShard
from paramhub.init import Zeros


def holding(spec: TableSpec, ids: Ids, rows: Floats) -> Table:
    """A read-only table with a copy of these rows."""
    shard = TableShard(spec, 0, 1)
    shard.check(ids, flat := np.ascontiguousarray(rows).reshape(-1))
    shard.assign(np.ascontiguousarray(ids), flat, 0)
    return Table(Session(LocalReader({spec.name: shard}, 0)), spec)


class LocalTable:
    """Keeps a rule's state for each id. The caller keeps the rows themselves."""

    def __init__(self, name: str, dim: int, rule: Rule) -> None:
        self._shard = TableShard(TableSpec(name, dim, rule._spec, "sum", Zeros()._spec(), 0), 0, 1)
        self.table = Table(Session(LocalReader({name: self._shard}, 0)), self._shard.spec)

    @property
    def spec(self) -> TableSpec:
        return self._shard.spec

    def configure(self, rule: Rule) -> None:
        if rule._spec.settings != self.spec.rule.settings:
            self._shard.configure(Change(rule._spec.settings))

    def replace(self, replacements: Sequence[Replacement]) -> None:
        for _, part, (values, ids, ages), rounds in replacements:
            self._shard.check_part(part, ids, flat := values.reshape(-1), ages)
            self._shard.replace_part(part, ids, flat, ages, rounds, 0)

    def step(self, ids: Ids, rows: Floats, grads: Floats) -> Floats:
        """The rows of distinct ids after one step of the rule."""
        shard, ids = self._shard, np.ascontiguousarray(ids)
        shard.check(ids, values := np.ascontiguousarray(rows).reshape(-1))
        shard.assign(ids, values, 0)
        flat = np.ascontiguousarray(grads).reshape(-1)
        handles, descriptors, counts = np.array([0]), np.array([shard.address]), np.array([len(ids)])
        step = Pushes(table_pushes(handles, descriptors, counts, ids, flat, NOT_LOCATED))
        RoundPlan([shard], [0]).prepare([step], [1.0]).apply(0)
        return shard.values_of(ids).reshape(rows.shape)
