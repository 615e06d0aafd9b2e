"""One shard of every parameter, by name."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from paramhub._store.applying import RoundPlan
from paramhub._store.arrays import Ids
from paramhub._store.pager import Pager
from paramhub._store.reading import Located, TableReader
from paramhub._store.shards import AnyShard
from paramhub._store.table import TableShard
from paramhub._store.tensor import TensorShard

_Kind = TypeVar("_Kind", TableShard, TensorShard)
Reads = dict[tuple[str, ...], Located]  # the last read of each list of tables
_MOST_CACHED = 4096  # lists of names; a model with optional inputs may use ever new ones


class Targets(NamedTuple):
    """The parameters that one section of a step pushes to."""

    shards: list[AnyShard]
    handles: Ids
    descriptors: Ids
    has_secure: bool


class ParameterStore:
    """A job names the same lists of parameters in every step, so what a list needs is looked up once and kept.

    A handle is a parameter's number here. It outlives a load, so that a step staged before still finds its parameter.
    """

    def __init__(self, shard: int, shards: int, pager: Pager | None = None) -> None:
        self.shard, self.shards, self.pager = shard, shards, pager or Pager()
        self._by_name: dict[str, AnyShard] = {}
        self.by_name: Mapping[str, AnyShard] = self._by_name
        self._handles: dict[str, int] = {}
        self._handles_given = 0
        self.reads: dict[int, Reads] = {}  # by member, since its last step; only those that step have an entry
        self.forget_lists()

    def forget_lists(self) -> None:
        """Call it when a parameter has changed in more than its values and its rule."""
        self._readers: dict[tuple[tuple[str, ...], tuple[bool, ...]], TableReader] = {}
        self.forget_rules()
        for reads in list(self.reads.values()):
            reads.clear()

    def forget_rules(self) -> None:
        """Call it when a parameter's rule has changed, as a schedule does in every step."""
        self._targets: dict[tuple[str, ...], Targets] = {}
        self._plans: dict[tuple[str, ...], RoundPlan] = {}

    def get(self, name: str) -> AnyShard:
        if name not in self._by_name:
            raise KeyError(f"there is no parameter {name!r}")
        return self._by_name[name]

    def find(self, name: str, kind: type[_Kind]) -> _Kind:
        shard = self.get(name)
        if not isinstance(shard, kind):
            raise TypeError(f"{name!r} is {shard.spec}")
        return shard

    def install(self, shard: AnyShard) -> None:
        self.pager.adopt(shard)
        self._by_name[name := shard.spec.name] = shard
        if name not in self._handles:
            self._handles[name], self._handles_given = self._handles_given, self._handles_given + 1
        self.forget_lists()

    def drop(self, name: str) -> None:
        self._by_name.pop(name, None)
        self._handles.pop(name, None)
        self.forget_lists()

    def handles(self, names: Iterable[str]) -> Ids:
        return np.array([self._handles[name] for name in names], np.int64)

    def reader(self, names: tuple[str, ...], zeros: tuple[bool, ...]) -> TableReader:
        if not (reader := self._readers.get((names, zeros))):
            self._limit_lists()
            tables = [self.find(name, TableShard) for name in names]
            reader = self._readers[names, zeros] = TableReader(tables, zeros, self.pager)
        return reader

    def targets(self, names: tuple[str, ...]) -> Targets:
        """Raises if a parameter has no rule that can run."""
        if not (targets := self._targets.get(names)):
            self._limit_lists()
            shards = [self.get(name) for name in names]
            if len(set(map(type, shards))) != 1:
                raise ValueError("a section of a step must have either tables or tensors")
            for shard in shards:
                shard.prepare()
            has_secure = any(isinstance(shard, TensorShard) and shard.spec.secure_range for shard in shards)
            descriptors = np.array([shard.address for shard in shards], np.int64)
            targets = self._targets[names] = Targets(shards, self.handles(names), descriptors, has_secure)
        return targets

    def plan(self, names: tuple[str, ...]) -> RoundPlan:
        """A parameter may have been dropped while the round's steps waited."""
        if not (plan := self._plans.get(names)):
            self._limit_lists()
            present = [name for name in names if name in self._by_name]
            plan = RoundPlan([self._by_name[name] for name in present], [self._handles[name] for name in present])
            self._plans[names] = plan
        return plan

    def _limit_lists(self) -> None:
        if len(self._readers) + len(self._targets) + len(self._plans) >= _MOST_CACHED:
            self.forget_lists()
