"""The statistics of all runs. Steps are counted here, so that a killed worker takes none with it."""

import functools
import operator
from typing import Literal

from msgspec import Struct

from paramhub import _limits
from paramhub._stats.record import CounterName, Mark, Record
from paramhub._stats.series import Series

_MOST_MARKS = 1000


class Tally(Struct):
    now: float = 0.0  # the wall-clock time that came with the latest input
    rounds: int = 0
    steps: dict[int, int] = {}
    dropped: dict[int, int] = {}
    records: dict[str, Record] = {}
    metrics: dict[str, Series] = {}
    marks: list[Mark] = []

    def count_step(self, rank: int, applied: bool) -> None:
        self.steps[rank] = self.steps.get(rank, 0) + 1
        if not applied:
            self.dropped[rank] = self.dropped.get(rank, 0) + 1

    def log(self, round: int, values: dict[str, float]) -> None:
        """Workers keep to the limit on names, but together they may pass it. Names past it are not kept."""
        for name, value in values.items():
            if name in self.metrics or len(self.metrics) < _limits.METRICS:
                (self.metrics.get(name) or self.metrics.setdefault(name, Series())).add(round, value)

    def mark(self, kind: Literal["death", "rebuild", "resize", "checkpoint"], text: str, round: int) -> None:
        self.marks = [*self.marks[1 - _MOST_MARKS :], Mark(kind, text, self.now, round)]

    def add_record(self, who: str, record: Record) -> None:
        self.records[who] = self.records.get(who, Record()) + record

    def forget_rows(self, who: str) -> None:
        """A lost server's rows are counted by the servers that take over."""
        if record := self.records.get(who):
            self.records[who] = Record(record.phases, record.counters, record.parameters)

    def record(self) -> Record:
        counters: dict[str, dict[CounterName, int]] = {"driver": {"rounds": self.rounds}} if self.rounds else {}
        for rank, steps in self.steps.items():
            counters[f"worker {rank}"] = {"steps": steps, "steps_dropped": self.dropped.get(rank, 0)}
        metrics = {name: series.copy() for name, series in self.metrics.items()}
        own = Record(counters=counters, metrics=metrics, marks=self.marks)
        return functools.reduce(operator.add, self.records.values(), Record()) + own
