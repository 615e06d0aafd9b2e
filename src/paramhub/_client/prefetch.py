"""Reads that a worker sends ahead, for the pulls of its next step."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from paramhub._client.fetch import UNKNOWN, Fetch, TensorCopy, room_for
from paramhub._client.plan import ReadPlan, TableList, TensorLayout, TensorRead
from paramhub._client.reader import ServerReader
from paramhub._client.router import Router
from paramhub._protocol import control
from paramhub._protocol.queries import ReadAhead, Section
from paramhub._store import moves
from paramhub._store.arrays import Floats, Ids
from paramhub._store.merge import Merge
from paramhub._transport.link import Response, ShardRequest
from paramhub._transport.memory import Buffer


def uptime() -> float:
    """Seconds on a clock that goes on while the machine is suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class _Rows(NamedTuple):
    tables: TableList
    merge: Merge
    routed: Floats
    spent: set[int]  # the tables whose rows may not be used again


class Prefetch:
    """Read plans in flight, and then their answer with the log position that it has.

    Outside BSP, other workers' rounds go on unseen. An exact answer then serves one pull, so that a worker that pulls
    again and again sees those rounds.
    """

    def __init__(self, router: Router, stale: bool) -> None:
        self._router, self.stale = router, stale
        self._reusable = stale or router.member.config.in_lockstep
        self.after = 0  # Servers hold the read until this worker's stage of this number is settled.
        self.position, self.uses_disk = UNKNOWN, False
        self.plans: list[ReadPlan] = []
        self._layouts: dict[object, TensorLayout] = {}
        self._rows: dict[object, list[_Rows]] = {}  # by `TableList.key`
        self._tensors: dict[object, tuple[TensorCopy, Floats]] = {}  # by `TensorLayout.key`

    def add(self, plans: Sequence[ReadPlan], tensors: Sequence[TensorRead]) -> None:
        for plan in plans:  # They are merged once the commit is on its way, when the worker would only wait.
            plan.ids = plan.ids.copy()
        self.plans += plans
        self._layouts.update((layout.key, layout) for layout, _ in tensors)

    def requests(self, shards: int) -> list[ShardRequest]:
        buffers, merges = self._router.buffers, [(plan.tables, plan.merged(shards)) for plan in self.plans]
        rows = [(tables, merge, room_for(merge, buffers.next_step)) for tables, merge in merges]
        copies = [buffers.copy_of(layout, shards) for layout in self._layouts.values()]
        self._fetch, self.position = Fetch(rows, copies, shards, buffers.next_step, True, self.after), UNKNOWN
        return self._fetch.requests

    def finish(self, responses: list[Response]) -> None:
        self._router.member.recorder.count("bytes_pulled", self._fetch.finish(responses))
        self._rows = {}
        for tables, merge, routed in self._fetch.rows:
            self._rows.setdefault(tables.key, []).append(_Rows(tables, merge, routed.array, set()))
        for key, copy in zip(self._layouts, self._fetch.copies, strict=True):
            # A later pull would bring the worker's own copy up to date.
            self._tensors[key] = copy, copy.values.copy() if self.stale else copy.values
        self.position, self.uses_disk = self._fetch.position, self._fetch.uses_disk

    def take_rows(self, plan: ReadPlan) -> bool:
        """Fills a read that was hinted as a whole, and says whether it was."""
        for rows in reversed(self._rows.get(plan.tables.key, ())):
            if not rows.spent and rows.merge.describes(plan.ids, plan.sizes):
                rows.spent.update(() if self._reusable else range(len(plan.sizes)))
                plan.deliver(rows.merge, rows.routed)
                return True
        return False

    def take_table(self, name: str, zeros: bool, ids: Ids) -> Callable[[Floats], None] | None:
        """Returns a function that writes one table's rows, if they were hinted together with any other tables."""
        for rows in (rows for each in reversed(self._rows.values()) for rows in reversed(each)):
            for k, key in enumerate(zip(*rows.tables.key, strict=True) if name in rows.tables.names else ()):
                if key == (name, zeros) and k not in rows.spent and np.array_equal(rows.merge.ids_of(k), ids):
                    rows.spent.update(() if self._reusable else [k])
                    return lambda out: rows.merge.expand_table(k, rows.routed, out)
        return None

    def supersede(self, earlier: "Prefetch") -> None:
        """Makes an earlier prefetch forget the tensors that this one reads too, so that no pull goes back to them."""
        for key in self._tensors:
            earlier._tensors.pop(key, None)

    def take_tensor(self, layout: TensorLayout, out: Floats) -> bool:
        copy, values = self._tensors.get(layout.key) or (None, out)
        if not (copy and (self.stale or copy is self._router.buffers.copies.get(layout.key))):
            return False
        if not self._reusable:
            del self._tensors[layout.key]
        moves.copy(values, out)
        return True


class _ReadAhead:
    """Has the servers start to read the rows of an exact prefetch from their disks, long before it is sent."""

    stale = False

    def __init__(self, plans: Sequence[ReadPlan]) -> None:
        self._plans = plans

    def requests(self, shards: int) -> list[ShardRequest]:
        merges, requests = [(plan.tables, plan.merged(shards)) for plan in self._plans], []
        for shard in range(shards):
            sections = [
                Section(tables.names, merge.by_shard[shard].tobytes(), (), tables.zeros) for tables, merge in merges
            ]
            ids = [Buffer(merge.routed[slice(*merge.id_edges[shard : shard + 2])]) for _, merge in merges]
            requests.append(ShardRequest(shard, ReadAhead(sections), ids))
        return requests

    def finish(self, responses: list[Response]) -> None:
        pass


class Prefetcher:
    """Serves a worker's pulls from its prefetches where they are valid, and otherwise from the servers.

    A stale prefetch is sent at once. Exact hints go out together right behind the step's commit, and the servers answer
    them once they have applied its round.
    """

    def __init__(self, reader: ServerReader) -> None:
        self._reader, self._router, self._member = reader, reader.router, reader.router.member
        self._current: list[Prefetch] = []  # for this step's pulls, with the latest first
        self._has_rows = False  # whether any of them has rows, and not only tensors
        self._stale: list[Prefetch] = []  # for the next step's, as is `_exact`
        self._exact: Prefetch | None = None
        self._leased_at = 0.0  # when this worker last sent a call that showed it to be a member; see `control.Renew`

    @property
    def has_hints(self) -> bool:
        return bool(self._stale or self._exact)

    def hint(self, plans: Sequence[ReadPlan], tensors: Sequence[TensorRead], stale: bool) -> None:
        if stale:
            self._stale.insert(0, prefetch := Prefetch(self._router, True))
            prefetch.add(plans, tensors)
            self._router.send_now(prefetch)
        else:
            self._exact = self._exact or Prefetch(self._router, False)
            self._exact.add(plans, tensors)
            if plans and self._reader.uses_disk:
                self._router.send_now(_ReadAhead(plans))

    def before_commit(self, stage: int) -> Callable[[], None] | None:
        """Returns a function that sends the exact hints, to be called once the commit is on its way."""
        self._leased_at = uptime()
        if not self._exact:
            return None
        self._exact.after = stage
        return functools.partial(self._router.send_once, self._exact)

    def end_step(self, committed: bool) -> None:
        """A step's hints count only with its commit, which is how the coordinator learns to invalidate them."""
        if self._current or self._stale or self._exact:
            self._current = [each for each in (self._exact, *self._stale) if each and committed]
            self._has_rows = any(each.plans for each in self._current)
            self._stale, self._exact = [], None
            self._router.buffers.turn_over()

    def pull(self, plans: Sequence[ReadPlan], tensors: Sequence[TensorRead]) -> None:
        may_serve = self._current and (tensors or self._has_rows)
        if not (may_serve and (valid := self._valid_prefetches(bool(tensors)))):
            self._member.recorder.count("bytes_pulled", self._reader.fetch(plans, tensors))
            return
        for prefetch in valid:
            tensors = [(layout, out) for layout, out in tensors if not prefetch.take_tensor(layout, out)]
            plans = [plan for plan in plans if not prefetch.take_rows(plan)]
        found = [(plan, _take_tables(plan, valid)) for plan in plans]
        for plan, tables in found:
            plan.use_routed = None if tables else plan.use_routed  # Its rows are put together in `out`.
        if (plans := [plan for plan, tables in found if len(tables) < len(plan.sizes)]) or tensors:
            self._member.recorder.count("bytes_pulled", self._reader.fetch(plans, tensors))
        for write, out in (table for _, tables in found for table in tables):
            write(out)

    def _valid_prefetches(self, reads_tensors: bool) -> list[Prefetch]:
        router = self._router
        # Any read in flight may be writing to the worker's copies of tensors.
        if router.in_flight and (reads_tensors or router.in_flight[0] in self._current):
            router.settle()
        self._reader.uses_disk = self._current[0].uses_disk
        for earlier in self._current[1:] if reads_tensors else ():
            self._current[0].supersede(earlier)
        if (now := uptime()) > self._leased_at + self._member.config.tick:
            self._member.call(control.Renew(), control.Reached)
            self._leased_at = now
        return [each for each in self._current if each.position >= router.position.earliest_valid(each.stale)]


def _take_tables(plan: ReadPlan, prefetches: list[Prefetch]) -> list[tuple[Callable[[Floats], None], Floats]]:
    """For a read that groups its tables otherwise than the hints did: each table that some hint has, and its output."""
    found = []
    for name, zeros, ids, out in plan.by_table():
        if write := next(filter(None, (each.take_table(name, zeros, ids) for each in prefetches)), None):
            found.append((write, out))
    return found
