"""Remembers the changes that each rank made before its first step, so that a restarted rank does not make them again.

A rank's first set-up is kept for as long as its parameter exists. A call that a later process added is kept for as long
as each new process repeats it, so the record of a job that deletes other rows every day does not grow.
"""

import copy

from msgspec import Struct

from paramhub._core import limits
from paramhub._protocol import control
from paramhub._protocol.saved import SetUp

_OVERFLOW = ""  # This stands for the digests of all the calls that were past the limit.


class SetUpState(Struct):
    calls: SetUp = {}
    count: int = 0


class SetUpRecord:
    def __init__(self, state: SetUpState) -> None:
        self._state = state

    def copy(self) -> SetUp:
        return copy.deepcopy(self._state.calls)

    def restore(self, calls: SetUp) -> None:
        self._state.calls = copy.deepcopy(calls)
        self._recount()

    def forget(self, name: str) -> None:
        """The parameter is gone or starts afresh, so its set-up is due again."""
        if self._state.calls.pop(name, None):
            self._recount()

    def has(self, call: control.SetUpCall, rank: int) -> bool:
        return call.digest in self._state.calls.get(call.name, {}).get(rank, {})

    def is_due(self, call: control.SetUpCall, rank: int, steps: int, restarted: bool, round: int) -> bool:
        """Notes a call that a process makes before its first step, and says whether it is to be performed."""
        state = self._state
        by_rank = state.calls.get(call.name, {})
        if earlier := by_rank.get(rank, {}).get(call.digest):
            by_rank[rank][call.digest] = earlier[0], earlier[1] and steps
            return not restarted
        if restarted and steps and _OVERFLOW in by_rank.get(rank, {}):
            raise ValueError(
                f"this job made over {limits.SET_UP_CALLS:,} changes before its first step, which are too many to "
                f"tell whether this change of {call.name!r} is a repeat; make them only `if not worker.restarted`, or "
                "in larger calls"
            )
        # A rank may die before its copy of a call that all ranks make. By its restart, the others have trained on.
        others = (calls[call.digest][0] for calls in by_rank.values() if call.digest in calls)
        first = min(others, default=round) if restarted and call.idempotent else round
        digest = call.digest if state.count < limits.SET_UP_CALLS else _OVERFLOW
        calls = state.calls.setdefault(call.name, {}).setdefault(rank, {})
        state.count += digest not in calls
        calls[digest] = first, steps
        return first == round

    def end(self, rank: int, steps: int) -> None:
        """A restarted process takes its first step. It began at `steps`."""
        for by_rank in self._state.calls.values():
            calls = by_rank.get(rank, {})
            for digest in [digest for digest, (_, seen_at) in calls.items() if seen_at not in (0, steps)]:
                del calls[digest]
                self._state.count -= 1

    def _recount(self) -> None:
        self._state.count = sum(len(calls) for by_rank in self._state.calls.values() for calls in by_rank.values())
