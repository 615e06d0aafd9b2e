"""Decides which ranks may pass the barriers that they wait at.

A numbered barrier has a point, and opens once every live rank has reached that point or a later one. A barrier without
a point opens once every live rank waits at one. That matches such barriers by count, which a restart can put in doubt:
the new process may skip a barrier that the old one never reached, or repeat one that it had passed.
"""

from itertools import chain
from typing import Any

from msgspec import Struct

from paramhub._coordinator.rounds import Rounds
from paramhub._core.errors import BarrierInDoubt, Failure
from paramhub._protocol.control import Point

COUNTED: Point = ()  # This stands for the point of a barrier that has none.
_CURE = "give each barrier a point that grows, as in worker.barrier(at=(epoch, 0))"


class BarriersState(Struct):
    waiting: dict[Point, set[int]] = {}
    reached: dict[int, Point] = {}  # each rank's latest point
    inherited: set[int] = set()  # the ranks whose latest point is that of a process that has ended
    opened: Point = COUNTED  # the highest point that any rank has gone on from
    # The rest is about the counted barriers.
    passed: int = 0
    in_set_up: int = 0  # how many of those were passed before the first round
    rounds_at_last: int = 0  # the rounds that had closed when the last one was passed
    to_repeat: dict[int, int] = {}  # by rank: how many the others have passed that its process will call too
    unsure: dict[int, bool] = {}  # the ranks that were restarted in training; True if they may have missed one
    matched_unsure: bool = False  # such a rank has come to one since


class Barriers:
    def __init__(self, state: BarriersState, rounds: Rounds[Any]) -> None:
        self._state, self._rounds = state, rounds

    def join(self, rank: int, first: bool, restarted: bool, steps: int) -> None:
        """A process takes a rank. `first` says that the rank has had none in this run."""
        state = self._state
        for other in state.inherited - {rank}:  # Both ranks start again, so both may repeat what came before.
            del state.reached[other]
        state.inherited &= {rank}
        missed = state.passed > state.in_set_up
        if restarted and (steps or missed):
            state.to_repeat[rank], state.unsure[rank] = state.in_set_up, missed
        elif first or restarted:
            state.to_repeat[rank] = state.passed

    def leave(self, rank: int) -> None:
        state = self._state
        state.to_repeat.pop(rank, None)
        state.unsure.pop(rank, None)
        if rank in state.reached:
            state.inherited.add(rank)
        for point in [point for point, ranks in state.waiting.items() if rank in ranks]:
            state.waiting[point].remove(rank)
            if not state.waiting[point]:
                del state.waiting[point]

    def end_set_up(self, rank: int) -> None:
        """A restarted process takes its first step, so it will not repeat any more of the set-up's barriers."""
        self._state.to_repeat.pop(rank, None)

    def arrive(self, rank: int, point: Point, joins: bool = False) -> bool:
        """Returns True if the others have gone on from this barrier already. Otherwise the rank now waits at it.

        A rank that `joins` also waits if any other does, so that they leave together.
        """
        state = self._state
        if point == COUNTED:
            if state.to_repeat.get(rank):
                state.to_repeat[rank] -= 1
                return True
            self._check_count(rank)
        else:
            state.reached[rank] = point
            state.inherited.discard(rank)
            has_company = joins and point in state.waiting
            if not has_company and self._rounds.active_beside(rank) and self._all_have_reached(point):
                return True
        state.waiting.setdefault(point, set()).add(rank)
        return False

    def open(self) -> tuple[list[int], Point, Failure | None]:
        """Takes out the ranks that wait no longer, with their point. They may get an error."""
        state = self._state
        lowest = min((point for point in state.waiting if point != COUNTED), default=None)
        if lowest is not None and self._all_have_reached(lowest):
            return sorted(state.waiting.pop(lowest)), lowest, None
        if COUNTED not in state.waiting or any(True for _ in self._rounds.live):
            return [], COUNTED, None
        ranks = sorted(state.waiting.pop(COUNTED))
        if lowest is not None:
            text = f"this barrier has no point, while other workers wait at the barrier {lowest}; {_CURE}"
            return ranks, COUNTED, Failure.of(BarrierInDoubt(text))
        state.passed, state.rounds_at_last = state.passed + 1, self._rounds.closed
        state.in_set_up += not self._rounds.closed
        return ranks, COUNTED, None

    def go_on_from(self, point: Point) -> bool:
        """Notes that some ranks do so, and returns whether others have done it before them."""
        is_repeat, self._state.opened = COUNTED != point <= self._state.opened, max(self._state.opened, point)
        return is_repeat

    def _all_have_reached(self, point: Point) -> bool:
        earlier = (ranks for other, ranks in self._state.waiting.items() if other < point)
        return all(self._state.reached.get(rank, COUNTED) >= point for rank in chain(self._rounds.live, *earlier))

    def _check_count(self, rank: int) -> None:
        """A job's only barriers after training need no count. Those in a loop do, and so does one that was missed."""
        state = self._state
        alone = not state.waiting and all(other == rank for other in self._rounds.live)
        in_loop = state.passed > state.in_set_up and self._rounds.closed > state.rounds_at_last
        if (state.unsure.get(rank) and not alone) or (state.matched_unsure and in_loop):
            raise BarrierInDoubt(
                f"after a restart or a resume, the workers' barriers cannot be matched by their count; {_CURE}"
            )
        state.matched_unsure |= rank in state.unsure and not alone
