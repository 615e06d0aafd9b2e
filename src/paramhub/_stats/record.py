"""What processes recorded, in the form that travels between them and adds up."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from typing import Annotated, Literal, NamedTuple, TypeVar, get_args

import msgspec
from msgspec import Meta

from paramhub._stats.curve import Curve
from paramhub._stats.phase import Phase, Window

Key = Literal[
    "driver.split",
    "driver.broadcast",
    "driver.fit",
    "driver.validate",
    "server.aggregate",
    "server.update",
    "server.pull",
    "server.compile",
    "worker.pull",
    "worker.compute",
    "worker.local_update",
    "worker.push",
    "worker.wait",
    "worker.compile",
]
CounterName = Literal[
    "rounds", "steps", "steps_dropped", "bytes_pulled", "bytes_pushed", "epochs", "batches", "bytes_in", "bytes_out"
]
MarkKind = Literal["death", "rebuild", "resize", "checkpoint"]

KEYS: tuple[Key, ...] = get_args(Key)
COUNTERS: tuple[CounterName, ...] = get_args(CounterName)
# The rest only describe the load on a server, and are no part of the interface of `Stats`.
PUBLIC_KEYS = tuple(key for key in KEYS if key != "server.pull")
PUBLIC_COUNTERS = tuple(name for name in COUNTERS if name not in ("bytes_in", "bytes_out"))

_Amount = Annotated[int, Meta(ge=0)]
_Tables = dict[str, tuple[_Amount, _Amount]]  # Each table's name gives its rows and evictions.
_Name = TypeVar("_Name")
_Value = TypeVar("_Value")


class DiskUse(NamedTuple):
    """A table's file on one server, the ids that were read there, and the rows that had to come from the disk."""

    nbytes: _Amount = 0
    ids_read: _Amount = 0
    misses: _Amount = 0


class Traffic(NamedTuple):
    """What the workers moved of one table. Tables that are pulled together share that pull, by their bytes."""

    pulls: float = 0.0
    pull_seconds: float = 0.0
    bytes_pulled: _Amount = 0
    bytes_pushed: _Amount = 0


class TableStats(NamedTuple):
    """One table, over all servers and workers.

    Attributes:
        rows: The stored rows, without replicas.
        evictions: The rows that `max_rows` or `expire_after` has removed.
        memory: Its bytes in memory, with replicas.
        disk: Its bytes in `spill_dir`, with replicas.
        hit_rate: The share of the ids that were read without the disk. It is None without a `spill_dir` or a read.
        bytes_pulled: What the workers have read of it.
        bytes_pushed: What the workers have sent to it.
        seconds: The workers' time for its pulls and its share, by bytes, of their time for pushing.
    """

    rows: int
    evictions: int
    memory: int
    disk: int
    hit_rate: float | None
    bytes_pulled: int
    bytes_pushed: int
    seconds: float


class Mark(msgspec.Struct, frozen=True, array_like=True):
    """Something that happened to the cluster, at a wall-clock time and a round."""

    kind: MarkKind
    text: str
    time: float
    round: _Amount

    def __str__(self) -> str:
        link = {"resize": "to", "rebuild": "on"}.get(self.kind, "of")
        return f"{self.kind} {link} {self.text}"


class Record(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Phases, counters and bytes held of each parameter, all by process ("driver", "worker 3", "server 0").

    Nothing changes a record once it is made, so a sum shares all that it does not touch with its operands.
    Decoding checks every field, and raises `ValueError` for a malformed one.
    """

    phases: dict[str, dict[Key, Phase]] = {}
    counters: dict[str, dict[CounterName, _Amount]] = {}
    parameters: dict[str, dict[str, _Amount]] = {}
    tables: dict[str, _Tables] = {}  # A server reports only the shards that it leads.
    metrics: dict[str, Curve] = {}  # Only the coordinator records this field and the next.
    marks: list[Mark] = []
    disk: dict[str, dict[str, DiskUse]] = {}
    traffic: dict[str, Traffic] = {}  # by table, over all workers

    def __add__(self, other: Record) -> Record:
        """Adds times and counts. Sizes and numbers of rows are not added: those of `other` replace the earlier."""
        return Record(
            _merge(self.phases, other.phases, _add_by_name),
            _merge(self.counters, other.counters, _add_by_name),
            _merge(self.parameters, other.parameters, operator.or_),
            _merge(self.tables, other.tables, _add_evictions),
            _merge(self.metrics, other.metrics, operator.add),
            self.marks + other.marks,
            _merge(self.disk, other.disk, operator.or_),
            _merge(self.traffic, other.traffic, lambda a, b: Traffic._make(map(operator.add, a, b))),
        )

    def processes(self, role: str = "") -> list[str]:
        """Everyone, or everyone in a role, who recorded anything: "worker 2" comes before "worker 10"."""
        everyone = self.phases.keys() | self.counters.keys() | self.parameters.keys()
        return sorted((who for who in everyone if who.startswith(role)), key=_natural_order)

    def phases_of(self, key: str) -> dict[str, Phase]:
        """The phase of each process that used this key."""
        return {who: phase for who, phases in self.phases.items() for name, phase in phases.items() if name == key}

    def seconds(self, who: str, *keys: Key) -> float:
        """The time that a process spent under these keys."""
        return sum(phase.total for key, phase in self.phases.get(who, {}).items() if key in keys)

    def extent(self) -> Window | None:
        """From the first span's start to the last one's end, or None if that is no time at all."""
        extents = [phase.extent for phases in self.phases.values() for phase in phases.values()]
        begin, end = min((e[0] for e in extents), default=0.0), max((e[1] for e in extents), default=0.0)
        return (begin, end) if begin < end else None

    def rows(self) -> dict[str, tuple[int, int]]:
        """Each table's rows and evictions, over all servers. Replicas do not count."""
        totals: dict[str, tuple[int, int]] = {}
        for tables in self.tables.values():
            totals = _merge(totals, tables, lambda a, b: (a[0] + b[0], a[1] + b[1]))
        return totals

    def table_stats(self) -> dict[str, TableStats]:
        stats, pushing = {}, sum(self.seconds(who, "worker.push") for who in self.processes("worker"))
        for name, (rows, evictions) in self.rows().items():
            _, pulling, pulled, pushed = self.traffic.get(name, Traffic())
            seconds = pulling + pushing * min(pushed / max(self.counted("bytes_pushed"), 1), 1)
            memory = sum(sizes.get(name, 0) for sizes in self.parameters.values())
            uses = [each[name] for each in self.disk.values() if name in each]
            disk, ids_read, misses = map(sum, zip(DiskUse(), *uses, strict=True))
            hit_rate = max(1 - misses / ids_read, 0) if ids_read else None
            stats[name] = TableStats(rows, evictions, memory, disk, hit_rate, pulled, pushed, seconds)
        return {name: each for name, each in stats.items() if each.rows or each.evictions}

    def counted(self, name: CounterName) -> int:
        """A counter's sum over all processes."""
        return sum(counters.get(name, 0) for counters in self.counters.values())


def _merge(
    left: dict[_Name, _Value], right: dict[_Name, _Value], combine: Callable[[_Value, _Value], _Value]
) -> dict[_Name, _Value]:
    if not right:
        return left
    return left | {name: combine(left[name], value) if name in left else value for name, value in right.items()}


def _add_by_name(left: dict[_Name, _Value], right: dict[_Name, _Value]) -> dict[_Name, _Value]:
    return _merge(left, right, operator.add)


def _add_evictions(left: _Tables, right: _Tables) -> _Tables:
    return _merge(left, right, lambda earlier, later: (later[0], earlier[1] + later[1]))


def _natural_order(who: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(12), who)
