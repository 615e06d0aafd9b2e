"""The one state machine behind every sync mode. It has no socket, thread or clock: calls return what must happen.

Ranks form groups of `group_size`. A group's round closes once it has a step from each member but `backups`. BSP is one
group; SSP and ASP are groups of one. `max_lag` drops late steps, and `staleness` holds back ranks that lead.
Each call takes constant time for each step that it settles or releases, however many ranks there are.
"""

import collections
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from paramhub._settings import BSP, SSP, ClusterConfig

Step = TypeVar("Step")  # whatever the caller wants back


@dataclass
class Outcome(Generic[Step]):
    """In this order: rounds to apply (each in the order of ranks), late steps, steps whose rank may go on."""

    rounds: list[list[Step]] = field(default_factory=list)
    dropped: list[Step] = field(default_factory=list)
    released: list[Step] = field(default_factory=list)
    past_barrier: list[int] = field(default_factory=list)


class _Offer(NamedTuple, Generic[Step]):
    step: Step
    began: int  # the rounds that had closed


@dataclass
class _Group(Generic[Step]):
    members: set[int] = field(default_factory=set)  # active ranks, and those that left a step behind
    steps: dict[int, Step] = field(default_factory=dict)


class Rounds(Generic[Step]):
    """Every rank is live at first."""

    def __init__(self, config: ClusterConfig) -> None:
        self._group_size, self._max_lag = config.group_size, config.max_lag
        self._backups = config.sync.backups if isinstance(config.sync, BSP) else 0
        self._staleness = config.sync.staleness if isinstance(config.sync, SSP) else None
        self._groups: collections.defaultdict[int, _Group[Step]] = collections.defaultdict(_Group)
        self._closed = 0
        self._began: dict[int, int] = {}
        self._queued: dict[int, collections.deque[_Offer[Step]]] = {}  # behind a step from before a restart
        self._at_barrier: set[int] = set()
        self._clocks: dict[int, int] = {}  # of the active ranks: live, and not at the barrier
        self._at_clock: collections.Counter[int] = collections.Counter()
        self._slowest = 0
        self._leading: dict[int, Step] = {}  # held back; all are at the same clock
        for rank in range(config.workers):
            self.enter(rank)

    def enter(self, rank: int) -> None:
        """Makes a rank live, level with the slowest."""
        if rank not in self._clocks:
            self._clocks[rank] = self._slowest
            self._at_clock[self._slowest] += 1
            self._group(rank).members.add(rank)

    def begin(self, rank: int) -> None:
        self._began[rank] = self._closed

    def commit(self, rank: int, step: Step) -> Outcome[Step]:
        outcome: Outcome[Step] = Outcome()
        self._offer(rank, _Offer(step, self._began.pop(rank, self._closed)), outcome)
        self._close_if_full(self._group(rank), outcome)
        return outcome

    def leave(self, rank: int) -> Outcome[Step]:
        """A rank returned or died. A step that it committed still counts."""
        self._at_barrier.discard(rank)
        self._began.pop(rank, None)
        return self._deactivate(rank)

    def barrier(self, rank: int) -> Outcome[Step]:
        self._at_barrier.add(rank)
        return self._deactivate(rank)

    def unsettled(self) -> list[Step]:
        waiting = [step for group in self._groups.values() for step in group.steps.values()]
        return waiting + [offer.step for offers in self._queued.values() for offer in offers]

    def _group(self, rank: int) -> _Group[Step]:
        return self._groups[rank // self._group_size]

    def _offer(self, rank: int, offer: _Offer[Step], outcome: Outcome[Step]) -> None:
        if rank in self._group(rank).steps:
            self._queued.setdefault(rank, collections.deque()).append(offer)
        elif self._max_lag is not None and self._closed - offer.began > self._max_lag:
            outcome.dropped.append(offer.step)
        else:
            self._group(rank).steps[rank] = offer.step
            self._group(rank).members.add(rank)

    def _close_if_full(self, group: _Group[Step], outcome: Outcome[Step]) -> None:
        while group.steps and len(group.steps) >= len(group.members) - self._backups:
            steps, group.steps = sorted(group.steps.items()), {}
            self._closed += 1
            outcome.rounds.append([step for _, step in steps])
            for rank, step in steps:
                self._advance(rank, step, outcome)
                if rank not in self._clocks:
                    group.members.discard(rank)
                for offer in self._queued.pop(rank, ()):
                    self._offer(rank, offer, outcome)

    def _advance(self, rank: int, step: Step, outcome: Outcome[Step]) -> None:
        if self._staleness is None or rank not in self._clocks:
            outcome.released.append(step)
            return
        clock = self._clocks[rank] = self._clocks[rank] + 1
        self._at_clock[clock] += 1
        self._vacate(clock - 1, outcome)
        if clock - self._slowest > self._staleness:
            self._leading[rank] = step
        else:
            outcome.released.append(step)

    def _vacate(self, clock: int, outcome: Outcome[Step]) -> None:
        self._at_clock[clock] -= 1
        if self._at_clock[clock]:
            return
        del self._at_clock[clock]
        if clock == self._slowest and self._at_clock:
            while self._slowest not in self._at_clock:
                self._slowest += 1
            outcome.released += self._leading.values()
            self._leading.clear()

    def _deactivate(self, rank: int) -> Outcome[Step]:
        outcome: Outcome[Step] = Outcome()
        group = self._group(rank)
        self._leading.pop(rank, None)
        if rank in self._clocks:
            self._vacate(self._clocks.pop(rank), outcome)
        if rank not in group.steps:
            group.members.discard(rank)
        self._close_if_full(group, outcome)
        if not self._clocks:
            outcome.past_barrier, self._at_barrier = sorted(self._at_barrier), set()
            for waiting in outcome.past_barrier:
                self.enter(waiting)
        return outcome
