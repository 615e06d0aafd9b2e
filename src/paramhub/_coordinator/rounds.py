"""The one state machine behind every sync mode. It has no socket, thread or clock: calls return what must happen.

Ranks form groups of `group_size`. A group's round closes once it has a step from each member but `backups`. BSP is one
group; SSP and ASP are groups of one. `max_lag` drops late steps, and `staleness` holds back ranks that lead.
Each call takes constant time for each step that it settles or releases, however many ranks there are.
"""

from collections.abc import Iterable
from itertools import chain
from typing import Generic, TypeVar

from msgspec import Struct

from paramhub._core.settings import BSP, SSP, ClusterConfig

StepT = TypeVar("StepT")  # whatever the caller wants back


class Outcome(Struct, Generic[StepT]):
    """In this order: rounds to apply (each in the order of ranks), late steps, steps whose rank may go on."""

    rounds: list[list[StepT]] = []
    dropped: list[StepT] = []
    released: list[StepT] = []


class _Group(Struct, Generic[StepT]):
    members: set[int] = set()  # active ranks, and those that left a step behind
    steps: dict[int, tuple[StepT, int]] = {}  # each with the rounds that had closed when it began


class RoundsState(Struct, Generic[StepT]):
    groups: list[_Group[StepT]] = []
    closed: int = 0
    began: dict[int, int] = {}
    queued: dict[int, list[tuple[StepT, int]]] = {}  # behind a step from before a restart
    suspended: set[int] = set()  # out of the rounds, but a barrier waits for them
    missing: set[int] = set()  # dead, or yet to be started again
    clocks: dict[int, int] = {}  # of the active ranks: live, and neither suspended nor at a barrier
    at_clock: dict[int, int] = {}
    slowest: int = 0
    leading: dict[int, StepT] = {}  # held back; all are at the same clock


class Rounds(Generic[StepT]):
    """With a new state, every rank is live."""

    def __init__(self, config: ClusterConfig, state: RoundsState[StepT] | None = None) -> None:
        self._group_size, self._max_lag = config.group_size, config.max_lag
        self._backups = config.sync.backups if isinstance(config.sync, BSP) else 0
        least = config.sync.min_workers if isinstance(config.sync, BSP) else 1
        self._most_missing = config.workers - (least if least > 1 else 0)
        self._staleness = config.sync.staleness if isinstance(config.sync, SSP) else None
        self._state = state or RoundsState()
        if not self._state.groups:
            self._state.groups = [_Group() for _ in range(0, config.workers, self._group_size)]
            for rank in range(config.workers):
                self.enter(rank)

    @property
    def active(self) -> list[int]:
        return list(self._state.clocks)

    @property
    def live(self) -> Iterable[int]:
        """The ranks that a barrier waits for: all live ones that are not at a barrier themselves."""
        return chain(self._state.clocks, self._state.suspended)

    @property
    def closed(self) -> int:
        return self._state.closed

    @property
    def lacks_workers(self) -> bool:
        """Whether `min_workers` holds the rounds back."""
        return len(self._state.missing) > self._most_missing

    def active_beside(self, rank: int) -> bool:
        return any(other != rank for other in self._state.clocks)

    def enter(self, rank: int) -> None:
        """Makes a rank active, level with the slowest."""
        state = self._state
        state.suspended.discard(rank)
        state.missing.discard(rank)
        if rank not in state.clocks:
            self._set_clock(rank, state.slowest)
            self._group(rank).members.add(rank)

    def begin(self, rank: int) -> None:
        self._state.began[rank] = self._state.closed

    def commit(self, rank: int, step: StepT) -> Outcome[StepT]:
        outcome: Outcome[StepT] = Outcome()
        self._offer(rank, (step, self._state.began.pop(rank, self._state.closed)), outcome)
        self._close_if_full(self._group(rank), outcome)
        return outcome

    def leave(self, rank: int, returns: bool = False, died: bool = False) -> Outcome[StepT]:
        """A rank returned or died. A step that it committed still counts. If it `returns`, a barrier waits for it."""
        (self._state.missing.add if died else self._state.missing.discard)(rank)
        self._state.began.pop(rank, None)
        self._state.suspended.discard(rank)
        return self.suspend(rank) if returns else self._deactivate(rank)

    def suspend(self, rank: int) -> Outcome[StepT]:
        self._state.suspended.add(rank)
        return self._deactivate(rank)

    def barrier(self, rank: int) -> Outcome[StepT]:
        """Takes a rank out of the rounds, until it enters them again."""
        return self._deactivate(rank)

    def unsettled(self) -> list[StepT]:
        waiting = [step for group in self._state.groups for step, _ in group.steps.values()]
        return waiting + [step for offers in self._state.queued.values() for step, _ in offers]

    def withdraw(self) -> list[StepT]:
        """Takes back all unsettled steps, as if they were not committed yet. All their ranks must be active."""
        steps = self.unsettled()
        for group in self._state.groups:
            self._state.began |= {rank: began for rank, (_, began) in group.steps.items()}
            group.steps = {}
        return steps

    def _group(self, rank: int) -> _Group[StepT]:
        return self._state.groups[rank // self._group_size]

    def _set_clock(self, rank: int, clock: int) -> None:
        self._state.clocks[rank] = clock
        self._state.at_clock[clock] = self._state.at_clock.get(clock, 0) + 1

    def _offer(self, rank: int, offer: tuple[StepT, int], outcome: Outcome[StepT]) -> None:
        group, (step, began) = self._group(rank), offer
        if rank in group.steps:
            self._state.queued.setdefault(rank, []).append(offer)
        elif self._max_lag is not None and self._state.closed - began > self._max_lag:
            outcome.dropped.append(step)
        else:
            group.steps[rank] = offer
            group.members.add(rank)

    def _close_if_full(self, group: _Group[StepT], outcome: Outcome[StepT]) -> None:
        state = self._state
        while group.steps and len(group.steps) >= len(group.members) - self._backups and not self.lacks_workers:
            steps, group.steps = sorted(group.steps.items()), {}
            state.closed += 1
            outcome.rounds.append([step for _, (step, _) in steps])
            for rank, (step, _) in steps:
                self._advance(rank, step, outcome)
                if rank not in state.clocks:
                    group.members.discard(rank)
                for offer in state.queued.pop(rank, ()):
                    self._offer(rank, offer, outcome)

    def _advance(self, rank: int, step: StepT, outcome: Outcome[StepT]) -> None:
        state = self._state
        if self._staleness is None or rank not in state.clocks:
            outcome.released.append(step)
            return
        self._set_clock(rank, clock := state.clocks[rank] + 1)
        self._vacate(clock - 1, outcome)
        if clock - state.slowest > self._staleness:
            state.leading[rank] = step
        else:
            outcome.released.append(step)

    def _vacate(self, clock: int, outcome: Outcome[StepT]) -> None:
        state = self._state
        state.at_clock[clock] -= 1
        if state.at_clock[clock]:
            return
        del state.at_clock[clock]
        if clock == state.slowest and state.at_clock:
            while state.slowest not in state.at_clock:
                state.slowest += 1
            outcome.released += state.leading.values()
            state.leading.clear()

    def _deactivate(self, rank: int) -> Outcome[StepT]:
        outcome: Outcome[StepT] = Outcome()
        state, group = self._state, self._group(rank)
        state.leading.pop(rank, None)
        if rank in state.clocks:
            self._vacate(state.clocks.pop(rank), outcome)
        if rank not in group.steps:
            group.members.discard(rank)
        self._close_if_full(group, outcome)
        return outcome
