"""The statistics of all runs. Steps are counted here, so that a killed worker takes none with it."""

from msgspec import Struct, structs

from paramhub._core import limits
from paramhub._protocol import control
from paramhub._stats.curve import Curve
from paramhub._stats.record import CounterName, Mark, MarkKind, Record

_MOST_MARKS = 250  # Of each kind, so that frequent checkpoints crowd out no death.


class Tally(Struct):
    now: float = 0.0  # The wall-clock time that came with the latest input.
    rounds: int = 0
    steps: dict[int, int] = {}
    dropped: dict[int, int] = {}
    records: dict[str, Record] = {}
    metrics: dict[str, Curve] = {}
    marks: dict[MarkKind, list[Mark]] = {}

    def count_step(self, rank: int, applied: bool) -> None:
        self.steps[rank] = self.steps.get(rank, 0) + 1
        if not applied:
            self.dropped[rank] = self.dropped.get(rank, 0) + 1

    def log(self, round: int, values: dict[str, float]) -> None:
        """Workers keep to the limit on names, but together they may pass it. Names past it are not kept."""
        for name, value in values.items():
            if name in self.metrics:
                self.metrics[name].add(round, value, self.now)
            elif len(self.metrics) < limits.METRICS:
                self.metrics.setdefault(name, Curve()).add(round, value, self.now)

    def mark(self, kind: MarkKind, text: str, round: int) -> None:
        self.marks[kind] = [*self.marks.get(kind, [])[1 - _MOST_MARKS :], Mark(kind, text, self.now, round)]

    def add_record(self, who: str, record: Record) -> None:
        self.records[who] = self.records.get(who, Record()) + record

    def forget_rows(self, who: str) -> None:
        """What a lost server held is counted by the servers that take over."""
        if record := self.records.get(who):
            evictions = {name: (0, evicted) for name, (_, evicted) in record.tables.get(who, {}).items()}
            self.records[who] = structs.replace(record, parameters={}, disk={}, tables={who: evictions})

    def summary(self, status: control.Status, now: float, unsaved: bool) -> control.Summary:
        age = max(now - self.marks["checkpoint"][-1].time, 0) if "checkpoint" in self.marks else None
        latest = {name: curve.latest for name, curve in self.metrics.items()}
        return control.Summary(status, sum(self.steps.values()), latest, age, unsaved)

    def record(self) -> Record:
        counters: dict[str, dict[CounterName, int]] = {"driver": {"rounds": self.rounds}} if self.rounds else {}
        for rank, steps in self.steps.items():
            counters[f"worker {rank}"] = {"steps": steps, "steps_dropped": self.dropped.get(rank, 0)}
        metrics = {name: curve.copy() for name, curve in self.metrics.items()}
        marks = [mark for each in self.marks.values() for mark in each]
        return sum(self.records.values(), Record()) + Record(counters=counters, metrics=metrics, marks=marks)
