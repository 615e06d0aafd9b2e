"""The public view of a record."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from paramhub._stats.record import PUBLIC_COUNTERS, PUBLIC_KEYS, Record, TableStats


class Span(NamedTuple):
    """One stretch of time in one process.

    Attributes:
        who: The process, such as "driver", "worker 3" or "server 0".
        start: In seconds since the epoch, by that process's clock.
        duration: In seconds.
    """

    who: str
    start: float
    duration: float


@dataclass(frozen=True)
class Series:
    """The time spent under one key of `Stats`.

    Attributes:
        count: The number of spans, over all processes.
        total: Their seconds.
        spans: Each process's first 128 and latest 128 spans, in the order of their starts.
    """

    count: int
    total: float
    spans: list[Span] = field(repr=False)


class Stats(Mapping[str, Series]):
    """Where a cluster's time went: a mapping from a key such as "worker.pull" to its series.

    An unused key has count 0, and an unknown one is a `KeyError`. `a + b` merges keys, counters and metrics.
    `str(stats)` is a table.
    """

    def __init__(self, record: Record | None = None) -> None:
        self._record = Record() if record is None else record
        self._series: dict[str, Series] = {}

    @property
    def counters(self) -> Mapping[str, int]:
        """`rounds`, `steps`, `steps_dropped`, `bytes_pulled`, `bytes_pushed`, `epochs` and `batches`.

        Each is summed over all processes. Only `fit` counts the last two.
        """
        return {name: self._record.counted(name) for name in PUBLIC_COUNTERS}

    @property
    def metrics(self) -> Mapping[str, tuple[NDArray[np.int64], NDArray[np.float64]]]:
        """The rounds and values of each name given to `worker.log`. A value is the mean over a round's workers.

        Past 1,000 points, neighbouring rounds are averaged. The last point is always the latest round alone.
        """
        return {name: curve.arrays() for name, curve in self._record.metrics.items()}

    @property
    def tables(self) -> Mapping[str, TableStats]:
        """Each table's `rows`, `evictions`, bytes of `memory` and of `disk`, and `hit_rate`, over all servers.

        The bytes include replicas. `hit_rate` is the share of the ids that were read without the disk, and is None
        without a `spill_dir`. Each table also has the `bytes_pulled`, `bytes_pushed` and `seconds` of all workers.
        """
        return self._record.table_stats()

    def __getitem__(self, key: str) -> Series:
        if key not in PUBLIC_KEYS:
            raise KeyError(f"no statistic is named {key!r}; the keys are {', '.join(PUBLIC_KEYS)}")
        if key not in self._series:
            phases = self._record.phases_of(key)
            spans = [Span(who, *span) for who, phase in phases.items() for span in phase.spans.tolist()]
            self._series[key] = Series(
                count=sum(phase.count for phase in phases.values()),
                total=math.fsum(phase.total for phase in phases.values()),
                spans=sorted(spans, key=lambda span: (span.start, span.who)),
            )
        return self._series[key]

    def __iter__(self) -> Iterator[str]:
        return iter(PUBLIC_KEYS)

    def __len__(self) -> int:
        return len(PUBLIC_KEYS)

    def __eq__(self, other: object) -> bool:
        return self._record == other._record if isinstance(other, Stats) else NotImplemented

    def __add__(self, other: Stats) -> Stats:
        return Stats(self._record + other._record) if isinstance(other, Stats) else NotImplemented

    def __repr__(self) -> str:
        return f"<Stats {' '.join(f'{name}={amount}' for name, amount in self.counters.items())}>"

    def __str__(self) -> str:
        from paramhub._stats.export import as_table

        return as_table(self._record)

    def to_csv(self, path: str | PathLike[str]) -> None:
        """Writes one CSV file, with rows for phases, counters, parameters, tables, metrics, events and spans.

        Args:
            path: The file to write.
        """
        from paramhub._stats.export import as_csv

        Path(path).write_text(as_csv(self._record), encoding="utf-8", newline="")

    def to_trace(self, path: str | PathLike[str]) -> None:
        """Writes the kept spans, the metrics and the events in the Trace Event format (JSON), which Perfetto opens.

        Args:
            path: The file to write.
        """
        from paramhub._stats.export import as_trace

        Path(path).write_text(as_trace(self._record), encoding="utf-8")

    def to_html(self, path: str | PathLike[str]) -> None:
        """Writes a report in one file that loads nothing and runs no script.

        Args:
            path: The file to write.
        """
        from paramhub._stats.report import as_html

        Path(path).write_text(as_html(self._record), encoding="utf-8")
